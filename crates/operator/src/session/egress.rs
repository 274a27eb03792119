//! Keeps the NetworkPolicy that opens a session's direct egress.

use std::sync::Arc;

use thimble_model::{
    entitlements::Grant,
    resources::{Cause, Problem},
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
