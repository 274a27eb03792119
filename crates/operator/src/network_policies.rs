//! Writes the operator's NetworkPolicies, and keeps the one that isolates each namespace's sandboxes.

use std::sync::Arc;

use k8s_openapi::api::networking::v1::NetworkPolicy;
use kube::ResourceExt;
use serde_json::{Value, json};
use thimble_model::{
    install::{ISOLATION, label},
    names::short_hash,
};
use thimble_runtime::cluster::{ApiError, Cache, Cached, Key};

use crate::{
    manifests,
    queue::{Outcome, Reconciler},
};

/// What is cached of a NetworkPolicy that the operator wrote.
pub struct ManagedPolicy {
    uid: String,
    /// The name of the session that it is for. The policy that isolates a namespace has none.
    pub session: Option<String>,
    spec_hash: String,
}

impl Cached for ManagedPolicy {
    type Source = NetworkPolicy;

    fn read(policy: NetworkPolicy) -> Result<Self, String> {
        Ok(Self {
            uid: policy.uid().unwrap_or_default(),
            session: policy.labels().get(label::SESSION).cloned(),
            spec_hash: spec_hash(&policy),
        })
    }
}

impl ManagedPolicy {
    fn has_spec_of(&self, manifest: &Value) -> bool {
        serde_json::from_value(manifest.clone()).is_ok_and(|policy| spec_hash(&policy) == self.spec_hash)
    }
}

fn spec_hash(policy: &NetworkPolicy) -> String {
    short_hash([json!(policy.spec).to_string()])
}

/// Applies the wanted NetworkPolicy unless it is already in place. If none is wanted, deletes the one that is there.
pub async fn ensure_policy(policies: &Cache<ManagedPolicy>, key: &Key, wanted: Option<Value>) -> Result<(), ApiError> {
    match (wanted, policies.get(key)) {
        (Some(wanted), Some(found)) if found.has_spec_of(&wanted) => Ok(()),
        (Some(wanted), _) => policies.apply(key, &wanted).await.map(drop),
        (None, Some(found)) => policies.delete(key, &found.uid, None).await,
        (None, None) => Ok(()),
    }
}

/// Writes the policy that isolates every sandbox of a namespace: before any pod is made, and again if someone changes
/// it. The policy has no owner and is not the chart's, so an uninstall leaves it in place.
pub struct NamespaceReconciler {
    pub network_policies: Arc<Cache<ManagedPolicy>>,
    /// Where Thimble's own parts run.
    pub system_namespace: String,
}

impl Reconciler for NamespaceReconciler {
    const KIND: &'static str = "namespace";

    async fn reconcile(&self, key: &Key) -> Outcome {
        let Key(namespace, _) = key;
        let wanted = manifests::isolation_policy(&self.system_namespace);
        ensure_policy(&self.network_policies, &Key::new(namespace, ISOLATION), Some(wanted)).await?;
        Ok(None)
    }
}
