//! Tells the operator of checkpoints, through the session's status.

use serde_json::{Value, json};
use thimble_model::resources::{Cause, SandboxSession, SaveCause, Saved};
use thimble_runtime::cluster::{Cluster, Key};

use super::Archive;

const MAX_CONFLICTS: usize = 5;

/// How a checkpoint of one pod went.
pub struct News {
    pod_uid: String,
    /// The archive that has the files as they are, if there is one.
    saved: Option<Saved>,
    /// What the `Saved` condition should say.
    problem: Option<Cause>,
}

impl News {
    pub fn saved(pod_uid: &str, archive: Option<&Archive>) -> Self {
        let saved = archive.map(|archive| Saved {
            archive: archive.id().to_owned(),
            at: archive.manifest.created_at,
            pod_uid: pod_uid.to_owned(),
            cause: SaveCause::Checkpoint,
            stopped_processes: 0,
            left_out: Some(archive.manifest.left_out.join(", ")).filter(|paths| !paths.is_empty()),
        });
        let problem = saved.as_ref().and_then(|saved| saved.left_out.as_ref()).map(|_| Cause::SaveIncomplete);
        Self { pod_uid: pod_uid.to_owned(), saved, problem }
    }

    pub fn failed(pod_uid: &str) -> Self {
        Self { pod_uid: pod_uid.to_owned(), saved: None, problem: Some(Cause::SaveFailed) }
    }

    /// The fields of the status that must change. The operator owns the conditions, so it is asked to try a save itself
    /// when they are out of date.
    fn patch_for(&self, session: &SandboxSession) -> Option<Value> {
        let status = session.state();
        let mut patch = serde_json::Map::new();
        let is_newer = |saved: &&Saved| status.saved.as_ref().is_none_or(|recorded| recorded.archive < saved.archive);
        if let Some(saved) = self.saved.as_ref().filter(is_newer) {
            patch.insert("saved".into(), json!(saved));
        }
        if self.problem != session.save_problem().map(|problem| problem.cause) && status.checkpoint_due.is_none() {
            patch.insert("checkpointDue".into(), true.into());
        }
        (!patch.is_empty() && status.durable != Some(true)).then(|| json!({"status": patch}))
    }

    /// Returns whether it wrote anything, or `None` if it must be tried again.
    pub async fn record(&self, cluster: &Cluster, session_uid: &str) -> Option<bool> {
        for _ in 0..MAX_CONFLICTS {
            let Some(session) = cluster.session(session_uid) else { return Some(false) };
            // A pod that has had its last save, or was given up, has no more say.
            if cluster.working_pod(&session).is_none_or(|pod| pod.uid != self.pod_uid) {
                return Some(false);
            }
            // The operator has yet to note that this pod holds the files.
            session.state().pod_uid.as_ref().filter(|uid| **uid == self.pod_uid)?;
            let Some(patch) = self.patch_for(&session) else { return Some(false) };
            let version = session.metadata.resource_version.as_deref().unwrap_or_default();
            if cluster.sessions.patch_unchanged(&Key::of(&session.metadata), version, patch).await.ok()?.is_some() {
                return Some(true);
            }
        }
        None
    }
}

#[cfg(test)]
mod tests {
    use thimble_model::testing::session;

    use super::*;
    use crate::archives::{Manifest, snapshots};

    #[test]
    fn the_status_moves_only_to_a_later_archive_and_the_operator_is_asked_only_if_its_condition_is_wrong() {
        let archive = Archive { folder: snapshots("t").join("b"), manifest: Manifest::default() };
        let saved = |id| {
            format!("saved: {{archive: {id}, at: '2027-01-01T00:00:00Z', podUid: p, cause: Idle, stoppedProcesses: 0}}")
        };
        let failing = "conditions: [{type: Saved, status: 'False', reason: SaveFailed, message: m, \
                       lastTransitionTime: '2027-01-01T00:00:00Z'}]";
        for (news, status, expected) in [
            (News::saved("p", Some(&archive)), saved("a"), vec!["saved"]),
            (News::saved("p", Some(&archive)), saved("b"), vec![]),
            (News::saved("p", Some(&archive)), saved("c"), vec![]),
            (News::saved("p", Some(&archive)), "durable: true".into(), vec![]),
            (News::saved("p", None), failing.into(), vec!["checkpointDue"]),
            (News::failed("p"), String::new(), vec!["checkpointDue"]),
            (News::failed("p"), failing.into(), vec![]),
        ] {
            let patch = news.patch_for(&session("", &status)).unwrap_or_default();
            let fields: Vec<_> = patch["status"].as_object().into_iter().flat_map(|fields| fields.keys()).collect();
            assert_eq!(fields, expected, "{status}");
        }
    }
}
