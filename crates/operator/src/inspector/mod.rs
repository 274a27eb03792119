//! Reconciles sandbox pods. It makes a pod usable by *inspecting* it: seeing that it is isolated, and pinning its
//! daemon's certificate in an annotation. It also ends pods that are no longer needed.

mod findings;
mod probe;

use std::{sync::Arc, time::Duration};

use jiff::Timestamp;
use serde_json::json;
use thimble_model::{install::annotation, resources::Cause};
use thimble_runtime::cluster::{ApiError, Cluster, Key, SandboxPod, sandbox::Inspection};
use tokio::time::{Instant, sleep};

pub use self::{
    findings::Findings,
    probe::{Prober, Settings},
};
use crate::{
    api::delete_pod,
    nodes::abandon,
    queue::{Outcome, Queue, Reconciler},
    session::needs_evacuation,
};

/// A failed inspection is retried after a quarter of the time that it has been failing for, within these bounds.
const MIN_RETRY: Duration = Duration::from_millis(20);
const MAX_RETRY: Duration = Duration::from_secs(2);
const RECHECK_INTERVAL: Duration = Duration::from_secs(2);
/// If a deleted pod is still there this long after its grace period, its node is taken to be gone.
const ABANDON_AFTER: Duration = Duration::from_secs(30);

pub struct Inspector {
    pub cluster: Arc<Cluster>,
    pub prober: Prober,
    pub findings: Arc<Findings>,
    pub session_queue: Queue,
    pub pool_queue: Queue,
    pub term: String,
}

impl Reconciler for Inspector {
    const KIND: &'static str = "pod";

    async fn reconcile(&self, key: &Key) -> Outcome {
        let Some(pod) = self.cluster.pods.get(key) else { return Ok(None) };
        if let Some(grace_ends_at) = pod.deleted_at {
            return self.finish_deletion(&pod, grace_ends_at).await;
        }
        // Such a pod was not counted against any quota by this leader.
        let is_from_deposed_leader = pod.inspection.is_none() && pod.term != self.term;
        if is_from_deposed_leader || self.is_orphan(&pod).await? {
            delete_pod(&self.cluster.pods, &pod).await?;
            return Ok(None);
        }
        let needs_inspection = pod.running && !pod.ended && !pod.is_usable();
        let Some(address) = pod.address.filter(|_| needs_inspection) else { return Ok(None) };
        if pod.inspection.is_none()
            && let Some(wait) = self.findings.cooldown_left(address, Instant::now())
        {
            return Ok(Some(wait));
        }
        match self.prober.inspect(&pod, address).await {
            Ok(inspection) => {
                self.findings.clear_failure(&pod);
                self.write_inspection(&pod, &inspection).await?;
                Ok(None)
            }
            Err(problem) => {
                tracing::debug!(pod = pod.name, problem.message, "not usable yet");
                let failing_for = self.findings.record_failure(&pod, problem, Instant::now());
                // The status of the pod's session or template reports the failure.
                match &pod.claim {
                    Some(claim) => self.session_queue.add(Key::new(&pod.namespace, &claim.session)),
                    None => self.pool_queue.add(Key::new(&pod.namespace, &pod.template)),
                }
                Ok(Some((failing_for / 4).clamp(MIN_RETRY, MAX_RETRY)))
            }
        }
    }
}

impl Inspector {
    /// Whether the pod's session is gone. The garbage collector would delete the pod too, but later. The watch of
    /// sessions may lag behind that of pods, so a session that is not in the cache is looked up on the API server.
    async fn is_orphan(&self, pod: &SandboxPod) -> Result<bool, ApiError> {
        let Some(claim) = &pod.claim else { return Ok(false) };
        if self.cluster.session(&claim.session_uid).is_some() {
            return Ok(false);
        }
        let key = Key::new(&pod.namespace, &claim.session);
        if self.cluster.sessions.unreadable(&key).is_some() {
            return Ok(false);
        }
        let session = self.cluster.sessions.refresh(&key).await?;
        Ok(session.is_none_or(|session| session.id() != claim.session_uid))
    }

    /// Shuts down a deleted pod's daemon once its files are saved, rather than waiting out the grace period.
    async fn finish_deletion(&self, pod: &SandboxPod, grace_ends_at: Timestamp) -> Outcome {
        // A volume's files may still be written by the node, until Kubernetes says otherwise.
        let has_volume = pod.claim.as_ref().is_some_and(|claim| claim.durable);
        if Timestamp::now() > grace_ends_at + ABANDON_AFTER && !has_volume {
            abandon(&self.cluster.pods, pod).await?;
            return Ok(None);
        }
        let session = pod.claim.as_ref().and_then(|claim| self.cluster.session(&claim.session_uid));
        if session.is_some_and(|session| self.cluster.is_live(&session) && needs_evacuation(&session, pod)) {
            return Ok(Some(Duration::from_secs(1)));
        }
        if pod.running
            && let Some(address) = pod.address
        {
            self.prober.shut_down(pod, address).await;
        }
        Ok(Some(Duration::from_secs(2)))
    }

    /// The kubelet often writes to the pod meanwhile, so a conflict is retried, unless the pod now has another daemon
    /// or belongs to another leader's term.
    async fn write_inspection(&self, inspected: &SandboxPod, inspection: &Inspection) -> Result<(), ApiError> {
        let key = inspected.key();
        let is_as_inspected = |current: &Arc<SandboxPod>| {
            current.uid == inspected.uid
                && current.term == inspected.term
                && current.address == inspected.address
                && current.restarts == inspected.restarts
        };
        while let Some(current) = self.cluster.pods.get(&key).filter(is_as_inspected) {
            let patch = json!({"metadata": {"annotations": {annotation::INSPECTION: json!(inspection).to_string()}}});
            if self.cluster.pods.patch_unchanged(&key, &current.version, patch).await?.is_some() {
                break;
            }
        }
        Ok(())
    }

    /// A network plugin can stop enforcing NetworkPolicy. So the warm pods are probed again in turn, and if one is not
    /// isolated, every pod of its node must pass a new inspection.
    pub async fn keep_rechecking_isolation(self: Arc<Self>) {
        for round in 0_usize.. {
            sleep(RECHECK_INTERVAL).await;
            let mut warm = self.cluster.pods.all();
            warm.retain(|pod| pod.claim.is_none() && pod.is_usable());
            if warm.is_empty() || self.prober.settings.allow_unisolated_sandboxes {
                continue;
            }
            let pod = &warm[round % warm.len()];
            let Some(address) = pod.address else { continue };
            let result = self.prober.inspect(pod, address).await;
            if result.is_err_and(|problem| problem.cause == Cause::NotIsolated) {
                tracing::error!(pod = pod.name, node = pod.node, "NetworkPolicy is no longer enforced");
                self.withdraw_inspections(pod.node.as_deref()).await;
            }
        }
    }

    async fn withdraw_inspections(&self, node: Option<&str>) {
        let mut pods = self.cluster.pods.all();
        pods.retain(|pod| pod.node.as_deref() == node && pod.is_usable());
        for pod in pods {
            let Some(inspection) = pod.daemon() else { continue };
            let withdrawn = Inspection { valid: false, ..inspection.clone() };
            if let Err(error) = self.write_inspection(&pod, &withdrawn).await {
                tracing::warn!(pod = pod.name, %error, "cannot withdraw an inspection");
            }
        }
    }
}
