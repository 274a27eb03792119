//! Calls to the API server, and readings of its errors, that several reconcilers share.

use jiff::Timestamp;
use serde_json::json;
use thimble_model::resources::{Cause, Condition, Problem, READY};
use thimble_runtime::cluster::{ApiError, Cache, Cached, Key, SandboxPod};

pub fn ignore_not_found<T>(result: Result<T, ApiError>) -> Result<(), ApiError> {
    match result {
        Err(error) if !error.is_not_found() => Err(error),
        _ => Ok(()),
    }
}

/// If the object passed the schema but cannot be parsed, says why in its Ready condition and returns true. The
/// condition's time is fixed, so that writing it again changes nothing.
pub async fn report_unreadable<T: Cached>(cache: &Cache<T>, key: &Key) -> Result<bool, ApiError> {
    let Some(error) = cache.unreadable(key) else { return Ok(false) };
    let condition = Condition::new(READY, Some(&Cause::Invalid.because(error)), None, &[], Timestamp::UNIX_EPOCH);
    match cache.patch_status(key, &json!({"status": {"conditions": [condition]}})).await {
        // The reply to the patch is the same unreadable object.
        Err(ApiError::Unreadable(_)) => {}
        result => ignore_not_found(result)?,
    }
    Ok(true)
}

/// The grace period is one second. The daemon ignores SIGTERM, since commands can send it too, so a longer one would
/// only be waited out.
pub async fn delete_pod(pods: &Cache<SandboxPod>, pod: &SandboxPod) -> Result<(), ApiError> {
    if pod.deleted_at.is_some() {
        return Ok(());
    }
    pods.delete(&pod.key(), &pod.uid, Some(1)).await
}

/// What a status says when the API server refuses to create or change a pod.
pub fn pod_rejection(error: &ApiError) -> Problem {
    let cause = if error.to_string().contains("exceeded quota") { Cause::QuotaExceeded } else { Cause::PodRejected };
    if error.to_string().contains("security context constraint") {
        // The remedy comes first, as the rest is longer than a condition may be.
        return cause
            .because(format!("OpenShift refuses the pod. Set the chart's `openshift` to true. It says: {error}"));
    }
    cause.because(format!("Kubernetes refuses the pod: {error}"))
}
