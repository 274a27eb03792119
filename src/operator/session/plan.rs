//! Decides a session's next step from what is observed, with no I/O.

use jiff::Timestamp;
use kube::ResourceExt;

use crate::{
    cluster::{
        Sandbox,
        sandbox::{Claim, Origin},
    },
    resources::{Cause, Problem, SandboxSession, SaveCause},
    terms::{Size, Terms},
};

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

pub fn plan(session: &SandboxSession, pod: Option<&Sandbox>, expires_at: Timestamp, now: Timestamp) -> Step {
    let suspended = || Cause::Suspended.because("Its files are saved, and the next call resumes it.");
    if now >= expires_at {
        return Step::Expire;
    }
    let Some(pod) = pod else {
        return if session.is_resting() { Step::Wait(suspended()) } else { Step::Acquire };
    };
    let is_saved = session.has_spent(&pod.uid);
    if needs_evacuation(session, pod) {
        Step::Evacuate
    } else if session.is_resting() && (is_saved || pod.inspection.is_none()) {
        Step::Release(suspended())
    } else if is_saved || pod.is_leaving() {
        Step::Release(Cause::Starting.because(format!("Waiting for pod {} to end.", pod.name)))
    } else if pod.is_usable() {
        Step::Serve
    } else {
        Step::Wait(
            pod.trouble.clone().unwrap_or_else(|| Cause::Starting.because(format!("Pod {} is starting.", pod.name))),
        )
    }
}

pub fn needs_evacuation(session: &SandboxSession, pod: &Sandbox) -> bool {
    pod.deleted_at.is_some() && !pod.ended && pod.daemon().is_some() && !session.has_spent(&pod.uid)
}

/// What the session's next pod starts from, and what its agent must be told. `fate` is why the last pod ended.
pub fn claim(
    session: &SandboxSession,
    terms: &Terms,
    cost: Size,
    fresh_incarnation: String,
    fate: Option<&str>,
) -> Claim {
    let (status, durable) = (session.state(), terms.template.spec.workspace.volume_claim.is_some());
    let had_files = status.incarnation.is_some();
    let archive = status.saved.as_ref().filter(|saved| !saved.archive.is_empty());
    let on_volume = durable && had_files && status.durable == Some(true);
    let fate = fate.unwrap_or("it was deleted, or its node went away");
    let is_whole = on_volume || session.final_save().is_some_and(|saved| !saved.archive.is_empty());
    let loss = (had_files && !is_whole).then(|| {
        let restored = archive.map_or("No checkpoint had been saved".into(), |saved| {
            format!("Files were restored as of {:.0}", saved.at)
        });
        format!(
            "The sandbox's pod was lost ({}). {restored}; later changes, /tmp and all processes are gone.",
            fate.trim_end_matches('.')
        )
    });
    let notice = match session.final_save() {
        _ if loss.is_some() || !had_files => None,
        Some(saved) => Some(format!(
            "The sandbox was {}. Its workspace and home are intact, /tmp was emptied, and {} processes were stopped.",
            if saved.cause == SaveCause::Eviction { "moved to another pod" } else { "suspended and resumed" },
            saved.stopped_processes,
        )),
        None => Some(format!(
            "The sandbox's pod was lost ({fate}). Its workspace and home are intact; /tmp and all processes are gone."
        )),
    };
    let snapshot = session.spec.snapshot.as_ref().map(|id| Origin::Snapshot(id.to_string()));
    Claim {
        session: session.name_any(),
        session_uid: session.id().to_owned(),
        tenant: session.spec.tenant.to_string(),
        account: terms.tenant.name_any(),
        image: status.image.clone().unwrap_or_else(|| terms.template.spec.image.clone()),
        size: terms.size,
        cost,
        incarnation: status.incarnation.clone().filter(|_| loss.is_none()).unwrap_or(fresh_incarnation),
        durable,
        origin: archive.map(|saved| Origin::Archive(saved.archive.clone())).or(snapshot).filter(|_| !on_volume),
        loss,
        notice,
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{
        cluster::sandbox::Inspection,
        terms::tests::{session, terms},
    };

    fn saved(cause: &str, pod: &str) -> String {
        format!(
            "incarnation: old, podUid: p, saved: {{archive: a, at: '2027-01-01T01:00:00Z', podUid: {pod}, cause: {cause}, stoppedProcesses: 0}}"
        )
    }

    #[test]
    fn files_are_saved_before_a_pod_is_let_go() {
        let address = [10, 0, 0, 1].into();
        let inspection = Some(Inspection { address, restarts: 0, certificate: String::new(), valid: true });
        let pod = Sandbox { uid: "p".into(), running: true, address: Some(address), inspection, ..Sandbox::default() };
        let evicted = Sandbox { deleted_at: Some(Timestamp::MAX), ..pod.clone() };
        let restarted = Sandbox { restarts: 1, ..pod.clone() };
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

    #[test]
    fn the_incarnation_changes_exactly_when_files_were_lost() {
        let next = |status: &str, offer| {
            let claim = claim(&session("", status), &terms("", offer), Size::default(), "new".into(), None);
            (claim.incarnation, claim.origin.is_some(), claim.loss.is_some())
        };
        assert_eq!(next("", ""), ("new".into(), false, false));
        assert_eq!(next(&saved("Idle", "p"), ""), ("old".into(), true, false));
        assert_eq!(next(&saved("Checkpoint", "p"), ""), ("new".into(), true, true));
        assert_eq!(next(&saved("Idle", "earlier"), ""), ("new".into(), true, true));
        let volume = "workspace: {volumeClaim: {}}";
        assert_eq!(next("incarnation: old, podUid: p, durable: true", volume), ("old".into(), false, false));
        assert_eq!(next(&saved("Idle", "p"), volume), ("old".into(), true, false));
    }
}
