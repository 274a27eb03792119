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
/// The kubelet tries a failed pull again after 10 and 30 seconds.
const PULL_TIMEOUT: Duration = Duration::from_secs(45);
/// A container that has crashed before is started again after a pause.
const RESTART_TIMEOUT: Duration = Duration::from_secs(32);
/// What kubelets and registries say, in lower case, when another pull would fail too.
const LASTING_PULL_ERRORS: [&str; 8] = [
    "invalidimagename",
    "errimageneverpull",
    "not found",
    "manifest unknown",
    "no match for platform",
    "unauthorized",
    "forbidden",
    "denied",
];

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
        let max_wait = MAX_WAIT.max(self.scheduling_timeout + CATCH_UP);
        loop {
            let look = || self.readiness(session_uid, began.elapsed());
            let tick = (Instant::now() + Duration::from_secs(1)).min(began + max_wait);
            match timeout_at(tick, self.cluster.changes_to(session_uid).until(look)).await {
                Ok(Readiness::Ready(pod)) => return Ok(pod),
                Ok(Readiness::Stuck(refusal)) => return Err(refusal),
                Ok(Readiness::Suspended(session)) => self.wake(&session).await?,
                Err(_) if began.elapsed() < max_wait => {}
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
            let has_started = session.state().incarnation.is_some();
            let problem = session.problem()?;
            let max_wait = max_wait_for(&problem, has_started, self.scheduling_timeout)?;
            (waited >= max_wait).then(|| Readiness::Stuck(problem.into()))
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

/// How long a call waits for the problem to pass. `None` is for as long as it waits at all.
fn max_wait_for(problem: &Problem, has_started: bool, scheduling_timeout: Duration) -> Option<Duration> {
    let is_lasting_pull_error = || {
        let message = problem.message.to_lowercase();
        LASTING_PULL_ERRORS.iter().any(|words| message.contains(words))
    };
    match problem.cause {
        Cause::Starting | Cause::Suspended | Cause::RestoreFailed => None,
        Cause::Unschedulable => Some(scheduling_timeout),
        Cause::ImageUnavailable if !is_lasting_pull_error() => Some(PULL_TIMEOUT),
        Cause::PodFailed if has_started => Some(RESTART_TIMEOUT),
        // Each kind has a watch of its own, so the operator may not yet have seen what was just applied.
        Cause::TenantNotFound | Cause::TemplateNotFound | Cause::NotGranted => Some(CATCH_UP),
        _ => Some(Duration::ZERO),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_call_waits_only_for_a_problem_that_may_pass() {
        let for_node = Duration::from_secs(170);
        for (cause, message, has_started, expected) in [
            (Cause::Starting, "", false, None),
            (Cause::Unschedulable, "", false, Some(for_node)),
            (Cause::ImageUnavailable, "(ErrImagePull): 503 Service Unavailable", false, Some(PULL_TIMEOUT)),
            (Cause::ImageUnavailable, "(ErrImagePull): example.com/a:1: not found", false, Some(Duration::ZERO)),
            (Cause::ImageUnavailable, "(ImagePullBackOff): 401 Unauthorized", true, Some(Duration::ZERO)),
            (Cause::PodFailed, "", false, Some(Duration::ZERO)),
            (Cause::PodFailed, "", true, Some(RESTART_TIMEOUT)),
            (Cause::NotIsolated, "", true, Some(Duration::ZERO)),
        ] {
            assert_eq!(max_wait_for(&cause.because(message), has_started, for_node), expected, "{cause:?} {message}");
        }
    }
}
