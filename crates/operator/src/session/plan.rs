//! Decides a session's next step from what is observed. It does no I/O.

use jiff::Timestamp;
use thimble_model::resources::{Cause, Problem, SandboxSession};
use thimble_runtime::cluster::SandboxPod;

/// A `Problem` is what the session's Ready condition says meanwhile.
#[derive(Debug, PartialEq)]
pub enum Step {
    /// Its TTL has ended.
    Expire,
    /// It was made again from a backup, and has yet to get its files.
    Inherit,
    /// It has no pod, and needs one.
    Acquire,
    /// Its pod is usable.
    Serve,
    /// Its pod is being deleted, and has files that are not saved.
    Evacuate,
    /// Its pod is of no more use, and is to be deleted.
    Release(Problem),
    /// It is suspended, or its pod is not usable yet.
    Wait(Problem),
}

pub fn plan(session: &SandboxSession, pod: Option<&SandboxPod>, expires_at: Timestamp, now: Timestamp) -> Step {
    let suspended = || Cause::Suspended.because("Its files are saved, and the next call resumes it.");
    if now >= expires_at {
        return Step::Expire;
    }
    let Some(pod) = pod else {
        if awaits_inheritance(session) {
            return Step::Inherit;
        }
        return if session.is_suspended() { Step::Wait(suspended()) } else { Step::Acquire };
    };
    let has_final_save = session.has_final_save_of(&pod.uid);
    // No command can have run in a pod that was never inspected, so it has nothing to save.
    let is_unused = pod.inspection.is_none();
    if needs_evacuation(session, pod) {
        Step::Evacuate
    } else if session.is_suspended() && (has_final_save || is_unused) {
        Step::Release(suspended())
    } else if has_final_save || pod.is_terminating_or_ended() {
        Step::Release(Cause::Starting.because(format!("Waiting for pod {} to end.", pod.name)))
    } else if pod.is_usable() {
        Step::Serve
    } else if let Some(problem) = &pod.start_problem {
        Step::Wait(problem.clone())
    } else {
        Step::Wait(Cause::Starting.because(format!("Pod {} is starting.", pod.name)))
    }
}

fn awaits_inheritance(session: &SandboxSession) -> bool {
    session.earlier_uid().is_some_and(|uid| session.state().restored_from.as_deref() != Some(uid))
}

/// Whether the pod is being deleted while it has unsaved files, and its daemon is still there to save them.
pub fn needs_evacuation(session: &SandboxSession, pod: &SandboxPod) -> bool {
    pod.deleted_at.is_some() && !pod.ended && pod.daemon().is_some() && !session.has_final_save_of(&pod.uid)
}

#[cfg(test)]
mod tests {
    use thimble_model::testing::session;

    use super::*;
    use crate::testing::{saved, usable_pod};

    const SUSPEND: &str = "suspended: true";

    fn suspended() -> Problem {
        Cause::Suspended.because("Its files are saved, and the next call resumes it.")
    }

    #[test]
    fn files_are_saved_before_a_pod_is_let_go() {
        let usable = usable_pod("p");
        let evicted = SandboxPod { deleted_at: Some(Timestamp::MAX), ..usable_pod("p") };
        let ended = SandboxPod { ended: true, ..evicted.clone() };
        let uninspected = SandboxPod { inspection: None, ..usable_pod("p") };
        let ending = || Cause::Starting.because("Waiting for pod p to end.");
        for (spec, status, pod, expected) in [
            (SUSPEND, saved("Checkpoint", "p"), &usable, Step::Serve),
            (SUSPEND, saved("Request", "earlier"), &usable, Step::Serve),
            (SUSPEND, saved("Request", "p"), &usable, Step::Release(suspended())),
            (SUSPEND, String::new(), &uninspected, Step::Release(suspended())),
            (SUSPEND, saved("Checkpoint", "p"), &evicted, Step::Evacuate),
            ("", saved("Idle", "p"), &usable, Step::Release(suspended())),
            ("", saved("Request", "p"), &usable, Step::Release(ending())),
            ("", saved("Checkpoint", "p"), &evicted, Step::Evacuate),
            ("", saved("Eviction", "p"), &evicted, Step::Release(ending())),
            ("", saved("Checkpoint", "p"), &ended, Step::Release(ending())),
        ] {
            let step = plan(&session(spec, &status), Some(pod), Timestamp::MAX, Timestamp::MIN);
            assert_eq!(step, expected, "{spec} {status}");
        }
    }

    #[test]
    fn a_session_gets_a_pod_unless_it_is_suspended_and_waits_until_that_is_usable() {
        let exceeded_problem = Cause::Unschedulable.because("No room.");
        let restarted = SandboxPod { restarts: 1, ..usable_pod("p") };
        let unschedulable = SandboxPod { start_problem: Some(exceeded_problem.clone()), ..SandboxPod::default() };
        for (spec, status, pod, expected) in [
            ("", String::new(), None, Step::Acquire),
            ("", saved("Request", "p"), None, Step::Acquire),
            ("", saved("Idle", "p"), None, Step::Wait(suspended())),
            (SUSPEND, String::new(), None, Step::Wait(suspended())),
            ("", String::new(), Some(&unschedulable), Step::Wait(exceeded_problem)),
            ("", String::new(), Some(&restarted), Step::Wait(Cause::Starting.because("Pod p is starting."))),
        ] {
            assert_eq!(plan(&session(spec, &status), pod, Timestamp::MAX, Timestamp::MIN), expected, "{spec} {status}");
        }
    }

    #[test]
    fn a_session_from_a_backup_gets_its_files_once_and_before_any_pod() {
        let step = |stored_as: Option<&str>, status: &str| {
            let mut session = session("", status);
            let stored_as = stored_as.unwrap_or(session.id()).to_owned();
            session.metadata.annotations = Some([(SandboxSession::STORED_AS.to_owned(), stored_as)].into());
            plan(&session, None, Timestamp::MAX, Timestamp::MIN)
        };
        assert_eq!(step(None, ""), Step::Acquire);
        assert_eq!(step(Some("earlier"), ""), Step::Inherit);
        assert_eq!(step(Some("earlier"), &saved("Idle", "p")), Step::Inherit);
        assert_eq!(step(Some("earlier"), "restoredFrom: earlier"), Step::Acquire);
    }

    #[test]
    fn the_ttl_comes_before_everything() {
        let evicted = SandboxPod { deleted_at: Some(Timestamp::MAX), ..usable_pod("p") };
        let now = Timestamp::UNIX_EPOCH;
        for pod in [None, Some(&usable_pod("p")), Some(&evicted)] {
            assert_eq!(plan(&session(SUSPEND, ""), pod, now, now), Step::Expire);
        }
    }
}
