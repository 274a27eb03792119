//! Lets a session be made again from a backup, in which it has another UID and perhaps no status.

use jiff::Timestamp;
use kube::ResourceExt;
use serde_json::json;
use thimble_model::{
    names::random_id,
    resources::{SandboxSession, SandboxSessionStatus, SaveCause, Saved},
};
use thimble_proto::internal::InheritResponse;
use thimble_runtime::cluster::{ApiError, Cache, Key};

/// Stands for the pod that the session had in the other cluster.
const EARLIER_POD: &str = "backup";

/// Makes the status that of a session that is suspended with these files. It needs no pod until its next call.
pub fn inherit(
    status: &mut SandboxSessionStatus,
    session: &SandboxSession,
    found: InheritResponse,
    wants_volume: bool,
) {
    let saved_at = found.saved_at.and_then(|at| Timestamp::new(at.seconds, at.nanos).ok());
    let saved = saved_at.map(|at| Saved {
        archive: found.archive,
        at,
        pod_uid: EARLIER_POD.to_owned(),
        cause: SaveCause::Idle,
        stopped_processes: 0,
        left_out: Some(found.left_out).filter(|paths| !paths.is_empty()),
    });
    let notice = match &saved {
        Some(saved) => format!(
            "The sandbox was restored from a backup. Its files are as of {:.0}; later changes, /tmp and all processes \
             are gone.",
            saved.at
        ),
        None => "The sandbox was restored from a backup that has none of its files.".to_owned(),
    };
    let has_volume = wants_volume && saved.is_some();
    *status = SandboxSessionStatus {
        expires_at: status.expires_at,
        restored_from: session.earlier_uid().map(str::to_owned),
        pod_uid: Some(EARLIER_POD.to_owned()),
        image: Some(found.image).filter(|image| !image.is_empty()),
        // Without files it starts as a new session does.
        incarnation: saved.as_ref().map(|_| random_id()),
        durable: has_volume.then_some(true),
        filling: has_volume.then_some(true),
        notices: Some(vec![notice.clone()]),
        loss: Some(notice),
        saved,
        ..SandboxSessionStatus::default()
    };
}

/// Notes the session's UID on its object, once the store may have files under it.
pub async fn note_uid(sessions: &Cache<SandboxSession>, session: &SandboxSession) -> Result<(), ApiError> {
    let status = session.state();
    let has_files = status.saved.is_some() || status.durable.is_some() || status.restored_from.is_some();
    let is_noted = session.annotations().get(SandboxSession::STORED_AS).is_some_and(|uid| uid == session.id());
    if !has_files || is_noted {
        return Ok(());
    }
    let patch = json!({"metadata": {"uid": session.id(), "annotations": {SandboxSession::STORED_AS: session.id()}}});
    match sessions.patch(&Key::of(&session.metadata), &patch).await {
        Err(error) if !error.is_not_found() && !error.is_conflict() => Err(error),
        _ => Ok(()),
    }
}
