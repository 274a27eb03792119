//! Keeps the NetworkPolicy that opens a session's direct egress.

use std::sync::Arc;

use serde_json::json;
use thimble_model::{
    entitlements::Grant,
    install::label,
    resources::{Cause, Problem, SandboxSession},
};
use thimble_runtime::cluster::{ApiError, Cache, Cluster, Key};

use super::pass::Pass;
use crate::{
    manifests,
    network_policies::{ManagedPolicy, ensure_policy},
};

#[derive(Clone)]
pub struct EgressWriter {
    pub cluster: Arc<Cluster>,
    pub network_policies: Arc<Cache<ManagedPolicy>>,
}

impl EgressWriter {
    /// Returns a problem if the API server finds the policy invalid.
    pub(super) async fn write(&self, pass: &Pass<'_>) -> Result<Option<Problem>, ApiError> {
        let session = &pass.session;
        let grants = self.current_grants(pass).unwrap_or_default();
        let wanted = manifests::session_policy(session, &grants, &self.cluster.protected);
        if wanted.is_some() {
            self.label_pod(session).await?;
        }
        let key = Key::new(session.namespace_name(), &session.owned_object_name());
        match ensure_policy(&self.network_policies, &key, wanted).await {
            Ok(()) => Ok(None),
            Err(error) if error.code() == Some(422) => {
                // The earlier rules must not stay in force in place of the invalid ones.
                ensure_policy(&self.network_policies, &key, None).await?;
                Ok(Some(Cause::Invalid.because(format!("egress: {error}"))))
            }
            Err(error) => Err(error),
        }
    }

    /// For a session that got its first direct rule after its pod.
    async fn label_pod(&self, session: &SandboxSession) -> Result<(), ApiError> {
        let Some(pod) = self.cluster.pod_of(session).filter(|pod| !pod.has_session_uid_label) else { return Ok(()) };
        // With a precondition, so that a pod which has just been given up does not get its egress back.
        let patch = json!({"metadata": {"labels": {label::SESSION_UID: session.id()}}});
        self.cluster.pods.patch_unchanged(&pod.key(), &pod.version, patch).await.map(drop)
    }

    /// Reads the session from the cache again, because its rules may have changed during a long pass. A session that is
    /// closed, expired or without a pod is granted nothing.
    fn current_grants(&self, pass: &Pass<'_>) -> Option<Vec<Grant>> {
        let session = self.cluster.session(pass.session.id())?;
        if !self.cluster.is_live(&session) || pass.status.pod_name.is_none() {
            return None;
        }
        Some(self.cluster.entitlements(&session).ok()?.grants)
    }
}
