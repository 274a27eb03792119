//! Decides what a session's next pod starts from, and what its agent must be told. It does no I/O.

use kube::ResourceExt;
use thimble_model::{
    entitlements::{Entitlements, Size},
    resources::{SandboxSession, SaveCause},
};
use thimble_runtime::cluster::sandbox::{Claim, Origin};

/// How many undelivered notices of earlier pods are carried over to the next.
const MAX_UNDELIVERED: usize = 6;

/// What has happened that the session's status does not say.
#[derive(Clone, Copy, Default)]
pub struct History<'a> {
    /// Why the last pod ended, if Kubernetes said.
    pub pod_end_message: Option<&'a str>,
    /// The volume claim that held the files is gone.
    pub is_volume_lost: bool,
}

/// The claim for the session's next pod. It has `fresh_incarnation` if the session is new or has lost files.
pub fn next(
    session: &SandboxSession,
    entitlements: &Entitlements,
    cost: Size,
    fresh_incarnation: String,
    history: History<'_>,
) -> Claim {
    let status = session.state();
    let loss = loss(session, history);
    let undelivered = undelivered_notices(session);
    let kept_incarnation = if loss.is_none() { status.incarnation.clone() } else { None };
    let notice = kept_incarnation.is_some().then(|| move_notice(session, history, !undelivered.is_empty()));
    Claim {
        session: session.name_any(),
        session_uid: session.id().to_owned(),
        tenant: session.spec.tenant.to_string(),
        account: entitlements.tenant.name_any(),
        image: status.image.clone().unwrap_or_else(|| entitlements.template.spec.image.clone()),
        size: entitlements.size,
        cost,
        incarnation: kept_incarnation.unwrap_or(fresh_incarnation),
        durable: entitlements.volume.is_some(),
        origin: origin(session),
        loss,
        notice,
        untold: undelivered,
    }
}

/// What must be restored into the pod before its first command.
fn origin(session: &SandboxSession) -> Option<Origin> {
    if let Some(snapshot) = session.needed_snapshot() {
        return Some(Origin::Snapshot(snapshot.to_owned()));
    }
    let status = session.state();
    let is_on_volume = status.durable == Some(true) && status.filling.is_none();
    let saved = status.saved.as_ref().filter(|saved| !saved.archive.is_empty() && !is_on_volume)?;
    Some(Origin::Archive(saved.archive.clone()))
}

/// Why files that the session had are not in its next pod.
fn loss(session: &SandboxSession, history: History<'_>) -> Option<String> {
    let status = session.state();
    // A session that has never started has had no files.
    status.incarnation.as_ref()?;
    if history.is_volume_lost {
        return Some("The sandbox's volume claim was deleted. Its files, /tmp and all processes are gone.".to_owned());
    }
    if status.durable == Some(true) {
        return None;
    }
    let saved = status.saved.as_ref().filter(|saved| !saved.archive.is_empty());
    let left_out = saved.and_then(|saved| saved.left_out.as_ref());
    if saved.is_some() && session.final_save().is_some() {
        return left_out.map(|paths| {
            format!(
                "The sandbox was moved to another pod, without /tmp, its processes, and what could not be read: \
                 {paths}."
            )
        });
    }
    let restored = match (saved, &session.spec.snapshot) {
        (Some(saved), _) => format!("Files were restored as of {:.0}", saved.at),
        (None, Some(id)) => format!("No checkpoint had been saved, so the files are again those of snapshot {id}"),
        (None, None) => "No checkpoint had been saved".to_owned(),
    };
    let lacking = left_out.map(|paths| format!(", without {paths}")).unwrap_or_default();
    Some(format!(
        "The sandbox's pod was lost ({}). {restored}{lacking}; later changes, /tmp and all processes are gone.",
        why_pod_ended(history)
    ))
}

/// The notice of a move that lost no files. If it follows other notices, which may tell of a loss, it does not call the
/// files intact.
fn move_notice(session: &SandboxSession, history: History<'_>, follows_others: bool) -> String {
    let files =
        if follows_others { "That did not change its workspace or home" } else { "Its workspace and home are intact" };
    match session.final_save() {
        Some(saved) => format!(
            "The sandbox was {}. {files}, /tmp was emptied, and {} processes were stopped.",
            if saved.cause == SaveCause::Eviction { "moved to another pod" } else { "suspended and resumed" },
            saved.stopped_processes,
        ),
        None => format!(
            "The sandbox's pod was lost ({}). {files}; /tmp and all processes are gone.",
            why_pod_ended(history)
        ),
    }
}

fn why_pod_ended(history: History<'_>) -> &str {
    history.pod_end_message.unwrap_or("it was deleted, or its node went away").trim_end_matches('.')
}

/// The last pod's notices, if no result has given them to the agent. If there are too many, the oldest are dropped, but
/// never the one about the latest loss.
fn undelivered_notices(session: &SandboxSession) -> Vec<String> {
    let status = session.state();
    if status.pod_uid.as_ref().is_none_or(|pod| session.notices_were_delivered(pod)) {
        return Vec::new();
    }
    let mut notices = status.notices.clone().unwrap_or_default();
    while notices.len() > MAX_UNDELIVERED {
        let is_oldest_the_loss = status.loss.as_ref() == notices.first();
        let oldest_expendable = usize::from(is_oldest_the_loss);
        notices.remove(oldest_expendable);
    }
    notices
}

#[cfg(test)]
mod tests {
    use thimble_model::testing::{entitlements_of, session};

    use super::*;
    use crate::testing::saved;

    const VOLUME: &str = "workspace: {volumeClaim: {}}";
    const ON_VOLUME: &str = "incarnation: old, podUid: p, durable: true";

    fn claim(session: &SandboxSession, template_spec: &str, history: History<'_>) -> Claim {
        next(session, &entitlements_of(session, template_spec), Size::default(), "new".into(), history)
    }

    #[test]
    fn the_incarnation_changes_exactly_when_files_were_lost() {
        let partly_saved = saved("Eviction", "p").replace("cause:", "leftOut: /workspace/a, cause:");
        let archive = || Some(Origin::Archive("a".into()));
        for (status, template_spec, is_volume_lost, expected) in [
            ("", "", false, ("new", None, false)),
            (&saved("Idle", "p"), "", false, ("old", archive(), false)),
            (&saved("Idle", "p"), VOLUME, false, ("old", archive(), false)),
            (&saved("Checkpoint", "p"), "", false, ("new", archive(), true)),
            (&saved("Idle", "earlier"), "", false, ("new", archive(), true)),
            (&partly_saved, "", false, ("new", archive(), true)),
            (ON_VOLUME, VOLUME, false, ("old", None, false)),
            (ON_VOLUME, "", false, ("old", None, false)),
            (ON_VOLUME, VOLUME, true, ("new", None, true)),
        ] {
            let claim = claim(&session("", status), template_spec, History { pod_end_message: None, is_volume_lost });
            assert_eq!((&*claim.incarnation, claim.origin, claim.loss.is_some()), expected, "{status}");
        }
    }

    #[test]
    fn a_fork_starts_from_its_snapshot_until_it_has_files_of_its_own() {
        let origin = |status: &str| claim(&session("snapshot: s", status), "", History::default()).origin;
        for status in ["", "incarnation: old, podUid: p", &format!("{ON_VOLUME}, filling: true")] {
            assert_eq!(origin(status), Some(Origin::Snapshot("s".into())), "{status}");
        }
        assert_eq!(origin(&saved("Checkpoint", "p")), Some(Origin::Archive("a".into())));
        assert_eq!(origin(ON_VOLUME), None);
    }

    #[test]
    fn notices_add_up_until_a_result_gives_them() {
        let status = format!("{}, loss: Lost., notices: [Lost., a, b, c, d, e, f]", saved("Idle", "p"));
        let mut session = session("", &status);
        let notices = claim(&session, "", History::default()).notices();
        assert_eq!(notices[..6], ["Lost.", "b", "c", "d", "e", "f"]);
        assert!(notices[6].starts_with("The sandbox was suspended and resumed. That did not change"), "{notices:?}");

        session.annotations_mut().insert(SandboxSession::TOLD.into(), "p".into());
        let notices = claim(&session, "", History::default()).notices();
        assert!(matches!(&notices[..], [only] if only.contains("are intact")), "{notices:?}");
    }
}
