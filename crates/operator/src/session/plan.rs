//! Decides a session's next step from what is observed, with no I/O.

use jiff::Timestamp;
use thimble_model::resources::{Cause, Problem, SandboxSession};
use thimble_runtime::cluster::SandboxPod;

#[derive(Debug, PartialEq)]
pub enum Step {
    Expire,
    /// It has no pod, and needs one.
    Acquire,
    /// Its pod is working.
    Serve,
    /// Its pod is being deleted, and has files that are not saved.
    Evacuate,
    /// Its pod is of no more use.
    Release(Problem),
    Wait(Problem),
}

pub fn plan(session: &SandboxSession, pod: Option<&SandboxPod>, expires_at: Timestamp, now: Timestamp) -> Step {
    let suspended = || Cause::Suspended.because("Its files are saved, and the next call resumes it.");
    if now >= expires_at {
        return Step::Expire;
    }
    let Some(pod) = pod else {
        return if session.is_suspended() { Step::Wait(suspended()) } else { Step::Acquire };
    };
    let is_saved = session.is_done_with_pod(&pod.uid);
    if needs_evacuation(session, pod) {
        Step::Evacuate
    } else if session.is_suspended() && (is_saved || pod.inspection.is_none()) {
        Step::Release(suspended())
    } else if is_saved || pod.is_leaving() {
        Step::Release(Cause::Starting.because(format!("Waiting for pod {} to end.", pod.name)))
    } else if pod.is_usable() {
        Step::Serve
    } else {
        Step::Wait(
            pod.start_problem
                .clone()
                .unwrap_or_else(|| Cause::Starting.because(format!("Pod {} is starting.", pod.name))),
        )
    }
}

pub fn needs_evacuation(session: &SandboxSession, pod: &SandboxPod) -> bool {
    pod.deleted_at.is_some() && !pod.ended && pod.daemon().is_some() && !session.is_done_with_pod(&pod.uid)
}

#[cfg(test)]
pub mod tests {
    use super::*;
    use thimble_model::testing::session;
    use thimble_runtime::cluster::sandbox::Inspection;

    pub fn saved(cause: &str, pod: &str) -> String {
        format!(
            "incarnation: old, podUid: p, saved: {{archive: a, at: '2027-01-01T01:00:00Z', podUid: {pod}, cause: {cause}, stoppedProcesses: 0}}"
        )
    }

    #[test]
    fn files_are_saved_before_a_pod_is_let_go() {
        let address = [10, 0, 0, 1].into();
        let inspection =
            Some(Inspection { address, restarts: 0, certificate: String::new(), valid: true, interrupted: false });
        let pod =
            SandboxPod { uid: "p".into(), running: true, address: Some(address), inspection, ..SandboxPod::default() };
        let evicted = SandboxPod { deleted_at: Some(Timestamp::MAX), ..pod.clone() };
        let restarted = SandboxPod { restarts: 1, ..pod.clone() };
        let step = |spec, status: &str, pod| match plan(&session(spec, status), pod, Timestamp::MAX, Timestamp::MIN) {
            Step::Release(problem) => format!("Release {:?}", problem.cause),
            Step::Wait(problem) => format!("Wait {:?}", problem.cause),
            other => format!("{other:?}"),
        };
        assert_eq!(step("suspended: true", &saved("Checkpoint", "p"), Some(&pod)), "Serve");
        assert_eq!(step("suspended: true", &saved("Request", "p"), Some(&pod)), "Release Suspended");
        assert_eq!(step("", &saved("Checkpoint", "p"), Some(&evicted)), "Evacuate");
        assert_eq!(step("", &saved("Eviction", "p"), Some(&evicted)), "Release Starting");
        assert_eq!(step("", "", Some(&restarted)), "Wait Starting");
        assert_eq!(step("", &saved("Idle", "p"), None), "Wait Suspended");
        assert_eq!(step("", &saved("Request", "p"), None), "Acquire");
    }
}
