//! Keeps the status of each CommandPolicy.

use std::sync::Arc;

use jiff::Timestamp;
use serde_json::json;
use thimble_model::resources::{Cause, CommandPolicyStatus, Condition, Problem, READY};
use thimble_runtime::cluster::{Cache, CompiledPolicy, Key};

use crate::{
    api::{ignore_not_found, report_unreadable},
    queue::{Outcome, Reconciler},
};

pub struct PolicyReconciler {
    pub command_policies: Arc<Cache<CompiledPolicy>>,
}

impl Reconciler for PolicyReconciler {
    const KIND: &'static str = "policy";

    async fn reconcile(&self, key: &Key) -> Outcome {
        report_unreadable(&self.command_policies, key).await?;
        let Some(compiled) = self.command_policies.get(key) else { return Ok(None) };
        let problem = compiled.policy.as_ref().err().map(|error| Cause::Invalid.because(error));
        let generation = compiled.metadata.generation;
        let ready = Condition::new(READY, problem.as_ref(), generation, &compiled.status.conditions, Timestamp::now());
        let status = CommandPolicyStatus {
            version: compiled.policy.as_ref().ok().map(|policy| policy.version().to_owned()),
            observed_generation: generation,
            conditions: vec![ready],
        };
        if status != compiled.status {
            ignore_not_found(self.command_policies.patch_status(key, &json!({"status": status})).await)?;
        }
        Ok(None)
    }
}

/// A policy that is missing or invalid denies every call. The templates and sessions that name it report this problem.
pub fn policy_problem(policies: &Cache<CompiledPolicy>, namespace: &str, name: &str) -> Option<Problem> {
    let why = policies.usable(namespace, name).err()?;
    Some(Cause::PolicyUnusable.because(format!("The policy {name} denies every call: {why}.")))
}
