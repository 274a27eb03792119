//! What the agent must be told of its sandbox: what was lost, and what is in danger.

use std::time::Duration;

use jiff::Timestamp;
use serde_json::json;
use thimble_model::resources::{Cause, SandboxSession};
use thimble_runtime::cluster::{Key, SandboxPod};

use super::Catalog;

/// Longer than a command's default timeout, so that the warning comes before the last command begins.
const TTL_WARNING: Duration = Duration::from_mins(15);

impl Catalog {
    /// How the session came to this pod, unless the agent has been told.
    pub fn untold_events(&self, pod: &SandboxPod) -> Vec<String> {
        let Some(claim) = &pod.claim else { return Vec::new() };
        let events = claim.notices();
        let notices_were_delivered =
            || self.cluster.session(&claim.session_uid).is_some_and(|session| session.notices_were_delivered(&pod.uid));
        if events.is_empty() || notices_were_delivered() { Vec::new() } else { events }
    }

    /// The same, for a reply that is certain to show them. Otherwise the session's next pod would repeat them.
    pub fn take_untold_events(&self, pod: &SandboxPod) -> Vec<String> {
        let events = self.untold_events(pod);
        if let Some(claim) = pod.claim.as_ref().filter(|_| !events.is_empty()) {
            let key = Key::new(&pod.namespace, &claim.session);
            let patch = json!({"metadata": {"uid": claim.session_uid, "annotations": {SandboxSession::TOLD: pod.uid}}});
            let sessions = self.cluster.sessions.clone();
            // Off the command's path. If it fails, the agent hears the same twice.
            tokio::spawn(async move { sessions.patch(&key, &patch).await });
        }
        events
    }

    /// What may cost the session its files, as it stands now.
    pub fn warnings(&self, session_uid: &str) -> Vec<String> {
        let Some(session) = self.cluster.session(session_uid) else { return Vec::new() };
        warnings(&session, self.cluster.expiry(&session), Timestamp::now())
    }
}

fn warnings(session: &SandboxSession, expires_at: Timestamp, now: Timestamp) -> Vec<String> {
    let unsaved = session.save_problem().map(|problem| {
        let what = if problem.cause == Cause::SaveIncomplete { "Some of the sandbox's" } else { "The sandbox's" };
        format!("{what} files are not being saved, and would be lost with its pod. {}", problem.message)
    });
    let life = expires_at.duration_since(session.created_at()).unsigned_abs();
    let is_near = Duration::try_from(expires_at.duration_since(now)).unwrap_or_default() < TTL_WARNING.min(life / 2);
    let ending = is_near.then(|| {
        format!(
            "The session's TTL ends at {expires_at:.0}, in {} seconds. That stops its commands and destroys its files. \
             Finish, copy out what is needed, or have the TTL raised.",
            expires_at.duration_since(now).as_secs().max(0)
        )
    });
    unsaved.into_iter().chain(ending).collect()
}

#[cfg(test)]
mod tests {
    use super::*;
    use thimble_model::testing::session;

    #[test]
    fn the_ttl_is_announced_for_its_last_quarter_of_an_hour_or_its_second_half() {
        let session = session("", "");
        let at = |minutes| session.created_at() + Duration::from_mins(minutes);
        for (ttl, now, warns) in [(600, 584, false), (600, 586, true), (10, 4, false), (10, 6, true)] {
            assert_eq!(warnings(&session, at(ttl), at(now)).len(), usize::from(warns), "{now} of {ttl}");
        }
    }
}
