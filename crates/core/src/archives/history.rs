//! A session's checkpoints: which are kept, and which one an undo returns to.

use std::collections::HashSet;

use futures::{StreamExt, TryStreamExt, stream};
use jiff::{SignedDuration, Timestamp};
use thimble_model::resources::SandboxSession;
use thimble_proto::Result;
use thimble_runtime::cluster::sandbox::Origin;
use thimble_store::unavailable;

use super::{Archive, Archives, Stored, of_session, time_of_id};

/// So many of the latest undo points are kept whatever their age, and so many of the latest overlapped checkpoints.
const LATEST_POINTS: usize = 30;
const LATEST_OVERLAPPED: usize = 5;
/// Up to each age, one undo point is kept for each period. Each period is a multiple of the one before, so a point that
/// is kept at one age has not been dropped at an earlier one.
const PERIODS: [(SignedDuration, SignedDuration); 3] = [
    (SignedDuration::from_hours(1), SignedDuration::from_mins(5)),
    (SignedDuration::from_hours(24), SignedDuration::from_hours(1)),
    (SignedDuration::from_hours(30 * 24), SignedDuration::from_hours(24)),
];

/// How much of a session's history to delete. The checkpoints that it would be restored from always stay.
#[derive(Clone, Copy, Debug)]
pub enum Pruning {
    ByAge,
    OlderHalf,
    All,
    /// The same, and the latest checkpoint too if the files are on a volume claim.
    AllThatIsACopy,
}

pub struct Checkpoint {
    pub archive: Archive,
    pub is_overlapped: bool,
    /// The checkpoint that it counts its commands and changes from is gone.
    pub follows_gap: bool,
}

impl Checkpoint {
    fn may_differ_from_previous(&self) -> bool {
        self.follows_gap || self.archive.manifest.changes.as_ref().is_none_or(|changes| changes.count > 0)
    }
}

/// The place of the last undo point before the latest change.
pub fn undo_point(history: &[Checkpoint]) -> Option<usize> {
    let latest_change = history.iter().rposition(Checkpoint::may_differ_from_previous)?;
    history[..latest_change].iter().rposition(|checkpoint| !checkpoint.is_overlapped)
}

/// Takes one session's whole archives, oldest first.
fn unwanted(history: &[Stored], pruning: Pruning, now: Timestamp) -> Vec<&Stored> {
    let earlier = &history[..history.len().saturating_sub(1)];
    match pruning {
        Pruning::ByAge => {
            let kept = kept_by_age(history, now);
            earlier.iter().filter(|stored| !kept.contains(stored.id())).collect()
        }
        Pruning::OlderHalf => history[..history.len() / 2].iter().collect(),
        Pruning::All => earlier.iter().collect(),
        Pruning::AllThatIsACopy => history.iter().collect(),
    }
}

/// A tar shares nothing with other archives, so none is kept as history.
fn kept_by_age(history: &[Stored], now: Timestamp) -> HashSet<&str> {
    let chunked = history.iter().filter(|stored| stored.has_tree);
    let points = chunked.clone().filter(|stored| !stored.is_overlapped);
    let overlapped = chunked.filter(|stored| stored.is_overlapped);
    let mut periods_served = HashSet::new();
    let is_first_of_its_period = |stored: &&Stored| {
        let Some(time) = time_of_id(stored.id()) else { return false };
        let Some((_, period)) = PERIODS.iter().find(|(age, _)| now.duration_since(time) < *age) else { return false };
        periods_served.insert((*period, time.as_second() / period.as_secs()))
    };
    let spaced = points.clone().filter(is_first_of_its_period);
    let latest = points.rev().take(LATEST_POINTS).chain(overlapped.rev().take(LATEST_OVERLAPPED));
    spaced.chain(latest).map(Stored::id).collect()
}

impl Archives {
    /// A session that has lost its template keeps what it has.
    pub fn keeps_history(&self, session: &SandboxSession) -> bool {
        self.cluster.entitlements(session).ok().is_none_or(|granted| granted.keeps_history)
    }

    /// The session's whole archives, oldest first.
    pub(super) async fn list_history(&self, session: &SandboxSession) -> Result<Vec<Stored>> {
        let mut history = self.list(&of_session(&session.spec.tenant, session.id())).await.map_err(unavailable)?;
        history.retain(|stored| stored.is_whole);
        Ok(history)
    }

    /// The session's checkpoints of format 2, oldest first.
    pub async fn read_history(&self, session: &SandboxSession) -> Result<Vec<Checkpoint>> {
        let listed = self.list_history(session).await?.into_iter().filter(|stored| stored.has_tree);
        let read = async |stored: Stored| Ok((self.read_archive(&stored.folder).await?, stored.is_overlapped));
        let found: Result<Vec<_>> = stream::iter(listed.map(read).collect::<Vec<_>>()).buffered(16).try_collect().await;
        let mut history = Vec::<Checkpoint>::new();
        for (archive, is_overlapped) in found? {
            // It has been thinned out since it was listed.
            let Some(archive) = archive else { continue };
            let previous = history.last().map(|previous| previous.archive.id());
            let follows_gap = archive.manifest.parent.as_deref() != previous;
            history.push(Checkpoint { archive, is_overlapped, follows_gap });
        }
        Ok(history)
    }

    /// Returns how many checkpoints it deleted. Their chunks stay until a sweep.
    pub async fn prune(&self, session: &SandboxSession, pruning: Pruning) -> Result<u64> {
        let history = self.list_history(session).await?;
        self.prune_listed(session.id(), &history, pruning).await.map_err(unavailable)
    }

    pub async fn prune_listed(&self, uid: &str, history: &[Stored], pruning: Pruning) -> thimble_store::Result<u64> {
        // Looked up after the listing, since what a session would be restored from only moves on to later archives.
        let Some(session) = self.cluster.session(uid) else { return Ok(0) };
        let status = session.state();
        let pruning = if self.keeps_history(&session) { pruning } else { Pruning::AllThatIsACopy };
        let pruning = match pruning {
            Pruning::AllThatIsACopy if status.durable != Some(true) || status.filling.is_some() => Pruning::All,
            other => other,
        };
        let saved = status.saved.as_ref().map(|saved| saved.archive.as_str()).filter(|id| !id.is_empty());
        let is_needed = |stored: &Stored| saved == Some(stored.id()) || self.is_being_restored(&session, stored.id());
        let mut deleted = 0;
        for stored in unwanted(history, pruning, Timestamp::now()) {
            // This gateway's cache may be behind: the status may name a later archive by now.
            let may_be_needed = saved.is_none_or(|saved| stored.id() > saved) && status.durable != Some(true);
            if !is_needed(stored) && !may_be_needed {
                self.delete(&stored.folder).await?;
                deleted += 1;
            }
        }
        Ok(deleted)
    }

    /// Whether the session has a pod that may still be waiting for this archive.
    fn is_being_restored(&self, session: &SandboxSession, id: &str) -> bool {
        let Some(pod) = self.cluster.pod_of(session) else { return false };
        let has_saved = session.state().saved.as_ref().is_some_and(|saved| saved.pod_uid == pod.uid);
        let origin = pod.claim.as_ref().and_then(|claim| claim.origin.as_ref());
        !has_saved && matches!(origin, Some(Origin::Archive(origin)) if origin == id)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::archives::{Manifest, manifest::Changes, new_id, snapshots};

    /// A letter for each checkpoint: `c` changed files, `u` changed none, `g` follows a gap. A capital is overlapped.
    fn history(letters: &str) -> Vec<Checkpoint> {
        let checkpoint = |letter: char| {
            let changes = Some(Changes { count: letter.eq_ignore_ascii_case(&'c').into(), paths: Vec::new() });
            let archive = Archive { folder: snapshots("t"), manifest: Manifest { changes, ..Manifest::default() } };
            Checkpoint { archive, is_overlapped: letter.is_uppercase(), follows_gap: letter == 'g' }
        };
        letters.chars().map(checkpoint).collect()
    }

    #[test]
    fn an_undo_returns_to_the_last_point_before_the_latest_change_that_no_command_overlapped() {
        for (letters, expected) in [
            ("", None),
            ("u", None),
            ("uu", None),
            ("uc", Some(0)),
            ("ucc", Some(1)),
            ("uccuu", Some(1)),
            ("ucCCc", Some(1)),
            ("ucCu", Some(1)),
            ("ucg", Some(1)),
            ("Cc", None),
        ] {
            assert_eq!(undo_point(&history(letters)), expected, "{letters}");
        }
    }

    fn stored(at: Timestamp, is_overlapped: bool) -> Stored {
        Stored { folder: snapshots("t").join(new_id(at)), has_tree: true, is_overlapped, ..Stored::default() }
    }

    fn thin(history: &mut Vec<Stored>, now: Timestamp) {
        let gone: Vec<_> = unwanted(history, Pruning::ByAge, now).into_iter().map(|gone| gone.folder.clone()).collect();
        history.retain(|stored| !gone.contains(&stored.folder));
    }

    #[test]
    fn a_history_that_is_thinned_as_it_grows_stays_short_and_reaches_back_to_its_start() {
        let start: Timestamp = "2027-01-01T00:00:00Z".parse().unwrap();
        let mut history = Vec::new();
        let mut now = start;
        for minute in 0..3 * 24 * 60 {
            now = start + SignedDuration::from_mins(minute);
            history.push(stored(now, false));
            thin(&mut history, now);
        }
        let ages: Vec<_> = history.iter().map(|kept| now.duration_since(time_of_id(kept.id()).unwrap())).collect();
        let count_within = |minutes| ages.iter().filter(|age| age.as_mins() < minutes).count();
        assert_eq!([30, 60, 24 * 60, 3 * 24 * 60].map(count_within), [30, 36, 59, 61]);
        assert_eq!(time_of_id(history[0].id()), Some(start));
    }

    #[test]
    fn a_long_commands_checkpoints_push_out_no_undo_point_and_a_replaced_tar_goes() {
        let now = Timestamp::now();
        let at = |second: i64| now - SignedDuration::from_secs(200 - second);
        let tar = Stored { has_tree: false, ..stored(at(0), false) };
        let mut history: Vec<_> =
            std::iter::once(tar).chain((1..200).map(|second| stored(at(second), second > 10))).collect();
        thin(&mut history, now);
        let kinds: Vec<_> = history.iter().map(|kept| (kept.has_tree, kept.is_overlapped)).collect();
        assert_eq!(kinds, [[(true, false); 10].as_slice(), &[(true, true); LATEST_OVERLAPPED]].concat());
    }
}
