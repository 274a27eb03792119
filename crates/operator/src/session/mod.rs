//! Reconciles a SandboxSession: observes it, plans one step, takes that step and writes the status.
//!
//! `plan`, `claim` and `schedule` hold the decisions, and do no I/O. `acquire`, `saving`, `backup`, `egress` and
//! `status` carry them out, each adding to the `Pass` that holds the state of the reconcile.

mod acquire;
mod backup;
mod claim;
mod egress;
mod memory;
mod pass;
mod plan;
mod saving;
mod schedule;
mod status;

use std::{fmt::Debug, sync::Arc, time::Duration};

use jiff::Timestamp;
use k8s_openapi::{
    NamespaceResourceScope,
    api::core::v1::{PersistentVolumeClaim, Secret},
};
use kube::{Api, Resource, ResourceExt, api::DeleteParams};
use serde::de::DeserializeOwned;
use thimble_model::resources::{Phase, Problem, SandboxApproval, SandboxSession, SandboxSessionStatus};
use thimble_runtime::cluster::{ApiError, Cache, Cluster, Key, SandboxPod};
use tokio::time::Instant;

use self::{acquire::Acquisition, memory::Memory, pass::Pass, plan::Step};
pub use self::{
    acquire::PodAcquirer, egress::EgressWriter, memory::Memories, plan::needs_evacuation, saving::Saver,
    status::StatusWriter,
};
use crate::{
    admission::Ledger,
    api::{delete_pod, ignore_not_found, report_unreadable},
    inspector::Findings,
    queue::{Outcome, Reconciler},
};

/// How long an expired session that was opened through the API stays, to tell callers why they are refused.
const EXPIRED_RETENTION: Duration = Duration::from_mins(10);
/// The gateway does not wait for the status of a session that it opened, and writing the status right after the claim
/// would compete with the first command.
const STATUS_DELAY_AFTER_CLAIM: Duration = Duration::from_millis(15);

pub struct SessionReconciler {
    pub cluster: Arc<Cluster>,
    pub approvals: Arc<Cache<SandboxApproval>>,
    pub ledger: Arc<Ledger>,
    pub findings: Arc<Findings>,
    pub memories: Arc<Memories>,
    pub acquirer: PodAcquirer,
    pub saver: Saver,
    pub egress: EgressWriter,
    pub status: StatusWriter,
}

impl Reconciler for SessionReconciler {
    const KIND: &'static str = "session";

    async fn reconcile(&self, key: &Key) -> Outcome {
        let cluster = &self.cluster;
        let is_unreadable = report_unreadable(&cluster.sessions, key).await?;
        let Some(session) = cluster.sessions.get(key) else { return Ok(None) };
        let pod = cluster.pod_of(&session);
        let now = Timestamp::now();
        let expires_at = cluster.expiry(&session);
        let step = plan::plan(&session, pod.as_deref(), expires_at, now);
        let mut pass = Pass {
            entitlements: cluster.entitlements(&session),
            status: SandboxSessionStatus { expires_at: Some(expires_at), ..session.state().clone() },
            save_problem: session.save_problem(),
            requeue_after: expires_at.duration_since(now).try_into().unwrap_or(EXPIRED_RETENTION),
            memories: &self.memories,
            session,
        };
        let result = if is_unreadable && step != Step::Expire {
            // The cache holds the last version that could be read. Its egress rules and its TTL stay in force.
            self.egress.write(&pass).await.map(drop)
        } else {
            self.take_step(&mut pass, step, pod.as_deref(), expires_at).await
        };
        // If the session was closed meanwhile, this pass may have made its memory again after the router dropped it.
        if cluster.session(pass.session.id()).is_none() {
            self.memories.forget(pass.session.id());
        }
        result?;
        Ok(Some(pass.requeue_after))
    }
}

impl SessionReconciler {
    async fn take_step(
        &self,
        pass: &mut Pass<'_>,
        step: Step,
        pod: Option<&SandboxPod>,
        expires_at: Timestamp,
    ) -> Result<(), ApiError> {
        if pod.is_some_and(|pod| pod.claim.is_some()) {
            // The claim has been written, so the pod counts against the quotas in place of the reservation.
            self.ledger.release(pass.session.id());
        }
        pass.observe_pod(pod);
        let is_waiting_for_files = step == Step::Inherit;
        let problem = match (step, pod) {
            (Step::Expire, _) => {
                self.expire(pass, pod, expires_at).await?;
                Some(SandboxSession::expired(expires_at))
            }
            (Step::Inherit, _) => Some(self.saver.inherit(pass).await),
            (Step::Acquire, _) => match self.acquirer.acquire(pass).await? {
                // The change to the pod queues another pass, which writes the status. That saves one write.
                Acquisition::UnderWay => {
                    if is_opened_by_api(&pass.session) {
                        tokio::time::sleep(STATUS_DELAY_AFTER_CLAIM).await;
                    }
                    return Ok(());
                }
                Acquisition::Blocked(problem) => Some(problem),
            },
            (Step::Serve, Some(pod)) => self.saver.serve(pass, pod).await?,
            (Step::Evacuate, Some(pod)) => Some(self.saver.evacuate(pass, pod).await),
            (Step::Release(problem), Some(pod)) => {
                delete_pod(&self.cluster.pods, pod).await?;
                Some(problem)
            }
            (Step::Wait(problem), _) => {
                let failed_inspection = pod.and_then(|pod| self.findings.problem(pod, Instant::now()));
                Some(failed_inspection.unwrap_or(problem))
            }
            (Step::Serve | Step::Evacuate | Step::Release(_), None) => None,
        };
        let result = self.write_egress_and_status(pass, problem.as_ref()).await;
        if result.is_err() {
            // Only a checkpoint that the status names can be restored, so one made in this pass must be made again.
            pass.with_memory(Memory::forget_checkpoint);
        }
        result?;
        if is_waiting_for_files { Ok(()) } else { backup::note_uid(&self.cluster.sessions, &pass.session).await }
    }

    async fn write_egress_and_status(&self, pass: &mut Pass<'_>, problem: Option<&Problem>) -> Result<(), ApiError> {
        let egress_problem = self.egress.write(pass).await?;
        self.status.write(pass, problem, egress_problem).await
    }

    async fn expire(
        &self,
        pass: &mut Pass<'_>,
        pod: Option<&SandboxPod>,
        expired_at: Timestamp,
    ) -> Result<(), ApiError> {
        let session = pass.session.clone();
        self.ledger.release(session.id());
        if let Some(pod) = pod {
            delete_pod(&self.cluster.pods, pod).await?;
        }
        if session.state().phase != Phase::Expired {
            self.delete_child::<Secret>(&session).await?;
            self.delete_child::<PersistentVolumeClaim>(&session).await?;
            for approval in self.approvals.find(&SandboxApproval::of_session(session.id())) {
                let uid = approval.uid().unwrap_or_default();
                self.approvals.delete(&Key::of(&approval.metadata), &uid, None).await?;
            }
        }
        pass.requeue_after = Duration::MAX;
        // A session that someone created as a Kubernetes object is theirs to delete.
        if is_opened_by_api(&session) {
            let retention_left = (expired_at + EXPIRED_RETENTION).duration_since(Timestamp::now());
            match Duration::try_from(retention_left) {
                Ok(wait) => pass.requeue_within(wait),
                Err(_negative) => self.cluster.sessions.delete(&Key::of(&session.metadata), session.id(), None).await?,
            }
        }
        Ok(())
    }

    async fn delete_child<K>(&self, session: &SandboxSession) -> Result<(), ApiError>
    where
        K: Resource<DynamicType = (), Scope = NamespaceResourceScope> + Clone + DeserializeOwned + Debug,
    {
        let kubernetes = &self.cluster.kubernetes;
        let api = Api::<K>::namespaced(kubernetes.client().clone(), session.namespace_name());
        ignore_not_found(kubernetes.call(api.delete(&session.owned_object_name(), &DeleteParams::default())).await)
    }
}

fn is_opened_by_api(session: &SandboxSession) -> bool {
    session.labels().contains_key(SandboxSession::OPENED_BY_API)
}
