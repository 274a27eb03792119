//! Waits until a session has a pod that can work, resuming it if need be.

use std::{sync::Arc, time::Duration};

use serde_json::json;
use thimble_model::resources::{Cause, Phase, Problem, Quota, SandboxSession};
use thimble_proto::{Reason, Refusal, Result};
use thimble_runtime::cluster::{Key, SandboxPod};
use tokio::time::{Instant, timeout_at};

use super::Catalog;

/// An image may have to be pulled first.
const MAX_WAIT: Duration = Duration::from_mins(3);
/// A node may be on its way, but the caller should not have to guess why nothing happens.
const SCHEDULING_TIMEOUT: Duration = Duration::from_secs(8);

/// How long an object that was just applied may take to reach the watch caches.
pub const CATCH_UP: Duration = Duration::from_millis(1500);

enum Readiness {
    Ready(Arc<SandboxPod>),
    Suspended(Arc<SandboxSession>),
    Stuck(Refusal),
}

impl Catalog {
    pub async fn await_pod(&self, session_uid: &str) -> Result<Arc<SandboxPod>> {
        let began = Instant::now();
        // The usual case needs no subscription.
        if let Some(Readiness::Ready(pod)) = self.readiness(session_uid, Duration::ZERO) {
            return Ok(pod);
        }
        loop {
            let look = || self.readiness(session_uid, began.elapsed());
            let tick = (Instant::now() + Duration::from_secs(1)).min(began + MAX_WAIT);
            match timeout_at(tick, self.cluster.changes_to(session_uid).until(look)).await {
                Ok(Readiness::Ready(pod)) => return Ok(pod),
                Ok(Readiness::Stuck(refusal)) => return Err(refusal),
                Ok(Readiness::Suspended(session)) => self.wake(&session).await?,
                Err(_) if began.elapsed() < MAX_WAIT => {}
                Err(_) => {
                    let problem = self.cluster.session(session_uid).and_then(|session| session.problem());
                    let why = problem.map_or("The operator has not given it a pod; is it running?".into(), |problem| {
                        problem.message
                    });
                    return Err(Reason::SessionNotReady.because(format!("The session is not ready yet. {why}")));
                }
            }
        }
    }

    /// `None` while waiting may help. It looks at the pod first, so a warm open need not wait for the session's status.
    fn readiness(&self, session_uid: &str, waited: Duration) -> Option<Readiness> {
        let Some(session) = self.cluster.session(session_uid) else {
            return Some(Readiness::Stuck(Reason::SessionNotFound.because("The session was closed.")));
        };
        if let Err(refusal) = self.check_unexpired(&session) {
            Some(Readiness::Stuck(refusal))
        } else if let Some(pod) = self.cluster.working_pod(&session) {
            Some(Readiness::Ready(pod))
        } else if session.is_suspended() {
            (session.state().phase == Phase::Suspended).then_some(Readiness::Suspended(session))
        } else if let Err(problem) = self.check_room(&session) {
            Some(Readiness::Stuck(problem.into()))
        } else {
            let is_final = |cause| match cause {
                Cause::Starting | Cause::Suspended | Cause::RestoreFailed => false,
                Cause::Unschedulable => waited > SCHEDULING_TIMEOUT,
                // A container that has crashed before is started again after a pause.
                Cause::PodFailed => session.state().incarnation.is_none() || waited > SCHEDULING_TIMEOUT * 4,
                // Each kind has a watch of its own, so the operator may not yet have seen what was just applied.
                Cause::TenantNotFound | Cause::TemplateNotFound | Cause::NotGranted => waited > CATCH_UP,
                _ => true,
            };
            session.problem().filter(|problem| is_final(problem.cause)).map(|problem| Readiness::Stuck(problem.into()))
        }
    }

    /// The operator decides who gets a pod. But where others hold every place, its refusal need not be waited for.
    pub fn check_room(&self, session: &SandboxSession) -> Result<(), Problem> {
        let cluster = &self.cluster;
        let tenant = &session.spec.tenant;
        let most = cluster.tenant(tenant).ok().and_then(|account| account.quota().sessions);
        let term = SandboxPod::of_tenant(tenant);
        let holds_place = |pod: &&Arc<SandboxPod>| {
            let holder = pod.claim.as_ref().and_then(|claim| cluster.session(&claim.session_uid));
            holder.is_some_and(|holder| {
                holder.spec.thread != session.spec.thread && cluster.is_live(&holder) && !holder.is_suspended()
            })
        };
        let is_full = |&most: &u32| {
            cluster.pods.count(&term) >= most as usize
                && cluster.pod_of(session).is_none()
                && cluster.pods.find(&term).iter().filter(holds_place).count() >= most as usize
        };
        most.filter(is_full).map_or(Ok(()), |most| Err(Quota::exceeded_problem(tenant, "quota", "sessions", most)))
    }

    async fn wake(&self, session: &SandboxSession) -> Result<()> {
        let annotations = json!({SandboxSession::WAKE: session.state().pod_uid});
        let patch = json!({"metadata": {"uid": session.id(), "annotations": annotations}, "spec": {"suspended": null}});
        self.cluster.sessions.patch(&Key::of(&session.metadata), &patch).await?;
        Ok(())
    }

    /// Reads the pod's claim first, because the operator writes that before the session's status.
    pub fn incarnation_of(&self, session: &SandboxSession) -> String {
        let claimed = self.cluster.pod_of(session).and_then(|pod| Some(pod.claim.as_ref()?.incarnation.clone()));
        claimed.or_else(|| session.state().incarnation.clone()).unwrap_or_default()
    }
}
