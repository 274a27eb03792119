//! The status of tenants and policies, and the operator's gauges.

use std::{collections::HashMap, sync::Arc, time::Duration};

use jiff::Timestamp;
use serde_json::json;
use thimble_model::resources::{
    ApprovalState, Cause, CommandPolicyStatus, Condition, Phase, READY, SandboxTenant, SandboxTenantStatus,
};
use thimble_runtime::{
    cluster::{ApiError, Cache, Cached, Key, SandboxPod},
    metrics,
};

use super::{
    Operator,
    admission::{Usage, counted},
    queue::Outcome,
};

pub fn ignore_gone<T>(outcome: Result<T, ApiError>) -> Result<(), ApiError> {
    outcome.map(drop).or_else(|error| if error.is_not_found() { Ok(()) } else { Err(error) })
}

/// Tells the author of an object that passed the schema but cannot be read. The time is fixed, so that writing it
/// again changes nothing.
pub async fn report_unreadable<T: Cached>(cache: &Cache<T>, key: &Key) -> Result<bool, ApiError> {
    let Some(error) = cache.unreadable(key) else { return Ok(false) };
    let condition = Condition::new(READY, Some(&Cause::Invalid.because(error)), None, &[], Timestamp::UNIX_EPOCH);
    match cache.patch_status(key, &json!({"status": {"conditions": [condition]}})).await {
        Err(ApiError::Unreadable(_)) => Ok(true),
        outcome => ignore_gone(outcome).map(|()| true),
    }
}

pub async fn reconcile_policy(operator: Arc<Operator>, key: Key) -> Outcome {
    report_unreadable(&operator.command_policies, &key).await?;
    let Some(found) = operator.command_policies.get(&key) else { return Ok(None) };
    let (problem, generation) =
        (found.policy.as_ref().err().map(|error| Cause::Invalid.because(error)), found.metadata.generation);
    let status = CommandPolicyStatus {
        version: found.policy.as_ref().ok().map(|policy| policy.version().to_owned()),
        observed_generation: generation,
        conditions: vec![Condition::new(
            READY,
            problem.as_ref(),
            generation,
            &found.status.conditions,
            Timestamp::now(),
        )],
    };
    if status != found.status {
        ignore_gone(operator.command_policies.patch_status(&key, &json!({"status": status})).await)?;
    }
    Ok(None)
}

pub async fn reconcile_tenant(operator: Arc<Operator>, key: Key) -> Outcome {
    let cluster = &operator.cluster;
    report_unreadable(&cluster.tenants, &key).await?;
    let Some(tenant) = cluster.tenants.get(&key) else { return Ok(None) };
    let namespace = cluster.namespace_of(&tenant);
    let problem = if cluster.watches(&tenant) {
        let shared = tenant.ids().into_iter().find(|id| cluster.tenants.find(&SandboxTenant::with_id(id)).len() > 1);
        shared
            .map(|id| Cause::TenantAmbiguous.because(format!("Another SandboxTenant also has the id {id}.")))
            .or_else(|| tenant.spec.templates.iter().find_map(|name| cluster.template(namespace, name).err()))
    } else {
        Some(Cause::Invalid.because(format!("namespace: {namespace} is not among the chart's sandboxes.namespaces.")))
    };
    let (old, generation) = (tenant.status.clone().unwrap_or_default(), tenant.metadata.generation);
    let status = SandboxTenantStatus {
        sessions: Some(
            Usage::of(counted(cluster, &cluster.pods.find(&SandboxPod::of_account(&key.1)))).sessions.into(),
        ),
        observed_generation: generation,
        conditions: vec![Condition::new(READY, problem.as_ref(), generation, &old.conditions, Timestamp::now())],
    };
    if status != old {
        let _turn = operator.chores.acquire().await;
        ignore_gone(cluster.tenants.patch_status(&key, &json!({"status": status})).await)?;
    }
    Ok(None)
}

pub async fn keep_gauges(operator: Arc<Operator>) {
    let count = |found: usize| i64::try_from(found).unwrap_or(i64::MAX);
    let cluster = &operator.cluster;
    metrics::start_at_zero(&metrics::CLAIMS, &["warm", "cold"]);
    std::sync::LazyLock::force(&metrics::TIME_TO_READY);
    loop {
        let (sessions, pods, now) = (cluster.sessions.all(), cluster.pods.all(), Timestamp::now());
        for phase in [Phase::Pending, Phase::Ready, Phase::Suspended, Phase::Expired, Phase::Failed] {
            let found = sessions.iter().filter(|session| session.state().phase == phase).count();
            metrics::SESSIONS.with_label_values(&[format!("{phase:?}")]).set(count(found));
        }
        metrics::WARM_PODS
            .set(count(pods.iter().filter(|pod| pod.claim.is_none() && pod.is_usable() && !pod.is_faulty()).count()));
        metrics::UNISOLATED_PODS.set(count(operator.findings.unisolated()));
        let approvals = operator.approvals.all();
        metrics::APPROVALS_WAITING
            .set(count(approvals.iter().filter(|approval| approval.state(now) == ApprovalState::Pending).count()));

        let mut by_tenant = HashMap::<&str, Vec<_>>::new();
        counted(cluster, &pods).for_each(|claim| by_tenant.entry(&claim.tenant).or_default().push(claim));
        metrics::QUOTA_USE.reset();
        for (id, claims) in by_tenant {
            let share =
                cluster.tenant(id).map_or(0.0, |tenant| Usage::of(claims.into_iter()).fullest_share(tenant.quota()));
            let gauge = metrics::QUOTA_USE.with_label_values(&[metrics::tenant_label(id)]);
            gauge.set(gauge.get().max(share));
        }
        drop((sessions, approvals));
        drop(pods);
        tokio::time::sleep(Duration::from_secs(2)).await;
    }
}

/// Only the leader reports the state of the cluster, so that sums over replicas are right.
pub fn forget_gauges() {
    metrics::SESSIONS.reset();
    metrics::QUOTA_USE.reset();
    for gauge in [&metrics::WARM_PODS, &metrics::UNISOLATED_PODS, &metrics::APPROVALS_WAITING] {
        gauge.set(0);
    }
}
