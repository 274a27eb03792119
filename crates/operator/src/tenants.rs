//! Keeps the status of each SandboxTenant.

use std::sync::Arc;

use jiff::Timestamp;
use serde_json::json;
use thimble_model::resources::{Cause, Condition, Problem, READY, SandboxTenant, SandboxTenantStatus};
use thimble_runtime::cluster::{Cluster, Key, SandboxPod};
use tokio::sync::Semaphore;

use crate::{
    admission::{Usage, counted_claims},
    api::{ignore_not_found, report_unreadable},
    queue::{Outcome, Reconciler},
};

pub struct TenantReconciler {
    pub cluster: Arc<Cluster>,
    pub background_writes: Arc<Semaphore>,
}

impl Reconciler for TenantReconciler {
    const KIND: &'static str = "tenant";

    async fn reconcile(&self, key: &Key) -> Outcome {
        let tenants = &self.cluster.tenants;
        report_unreadable(tenants, key).await?;
        let Some(tenant) = tenants.get(key) else { return Ok(None) };
        let problem = self.problem(&tenant);
        let old = tenant.status.clone().unwrap_or_default();
        let generation = tenant.metadata.generation;
        let status = SandboxTenantStatus {
            sessions: Some(self.usage(&key.1).sessions.into()),
            observed_generation: generation,
            conditions: vec![Condition::new(READY, problem.as_ref(), generation, &old.conditions, Timestamp::now())],
        };
        if status != old {
            let _permit = self.background_writes.acquire().await;
            ignore_not_found(tenants.patch_status(key, &json!({"status": status})).await)?;
        }
        Ok(None)
    }
}

impl TenantReconciler {
    fn problem(&self, tenant: &SandboxTenant) -> Option<Problem> {
        let namespace = self.cluster.namespace_of(tenant);
        if !self.cluster.watches(tenant) {
            let message = format!("namespace: {namespace} is not among the chart's sandboxes.namespaces.");
            return Some(Cause::Invalid.because(message));
        }
        let is_ambiguous = |id: &String| self.cluster.tenants.find(&SandboxTenant::with_id(id)).len() > 1;
        if let Some(id) = tenant.ids().into_iter().find(is_ambiguous) {
            return Some(Cause::TenantAmbiguous.because(format!("Another SandboxTenant also has the id {id}.")));
        }
        tenant.spec.templates.iter().find_map(|name| self.cluster.template(namespace, name).err())
    }

    fn usage(&self, name: &str) -> Usage {
        let pods = self.cluster.pods.find(&SandboxPod::of_account(name));
        Usage::of(counted_claims(&*self.cluster, &pods))
    }
}
