//! Knows whether the sandbox is in use, and closes it to work while its files are saved or replaced.

use std::{
    sync::Arc,
    time::{Duration, Instant, SystemTime},
};

use thimble_proto::{Reason, Result};
use tokio::sync::watch;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Work {
    /// Holds off idleness.
    Looking,
    /// Must also end before the files can be saved.
    Changing,
    /// A restore, beside which nothing else may read or change files.
    Replacing,
}

struct State {
    looking: usize,
    changing: usize,
    last: Instant,
    changes: u64,
    frozen: bool,
    /// A restore has begun to replace the files, and has not finished.
    torn: bool,
    replacing: bool,
    /// How many restores have begun.
    restores: u64,
}

pub struct Activity {
    state: watch::Sender<State>,
    started: SystemTime,
    /// An earlier daemon of this pod may have changed files.
    restarted: bool,
}

/// Work that is under way until this is dropped.
pub struct Busy {
    pub restores: RestoreWatch,
    work: Work,
}

/// Tells whether a restore has begun since this was made.
#[derive(Clone)]
pub struct RestoreWatch {
    activity: Arc<Activity>,
    before: u64,
}

impl RestoreWatch {
    /// What was read across a restore is a mix of two sets of files, and what was written is gone.
    pub fn check_none(&self) -> Result<()> {
        if self.activity.state.borrow().restores == self.before {
            return Ok(());
        }
        Err(Reason::Interrupted.because("A snapshot was restored during the call, which replaced the files."))
    }

    pub async fn next(self) {
        let _ = self.activity.state.subscribe().wait_for(|state| state.restores != self.before).await;
    }
}

impl Activity {
    pub fn new(restarted: bool, torn: bool) -> Arc<Self> {
        let state = State {
            looking: 0,
            changing: 0,
            last: Instant::now(),
            changes: 0,
            frozen: false,
            torn,
            replacing: false,
            restores: 0,
        };
        Arc::new(Self { state: watch::Sender::new(state), started: SystemTime::now(), restarted })
    }

    pub fn begin(self: &Arc<Self>, work: Work) -> Result<Busy> {
        let mut outcome = Ok(());
        self.state.send_if_modified(|state| {
            outcome = state.check_open(work);
            if outcome.is_ok() {
                *state.count(work) += 1;
                state.replacing |= work == Work::Replacing;
                state.restores += u64::from(work == Work::Replacing);
            }
            outcome.is_ok()
        });
        outcome.map(|()| Busy { restores: self.watch_restores(), work })
    }

    pub fn watch_restores(self: &Arc<Self>) -> RestoreWatch {
        RestoreWatch { activity: self.clone(), before: self.state.borrow().restores }
    }

    pub fn check_open(&self, work: Work) -> Result<()> {
        self.state.borrow().check_open(work)
    }

    /// Half of a snapshot must be neither worked on nor saved.
    pub fn check_whole(&self) -> Result<()> {
        self.state.borrow().check_whole()
    }

    pub fn set_torn(&self, torn: bool) {
        self.state.send_modify(|state| state.torn = torn);
    }

    pub fn idle_for(&self) -> Duration {
        self.state.borrow().idle_for()
    }

    pub fn is_frozen(&self) -> bool {
        self.state.borrow().frozen
    }

    /// Freezes unless there was work within `idle`, and says whether the sandbox is now frozen.
    pub fn freeze_if_idle(&self, idle: Duration) -> bool {
        self.state.send_modify(|state| state.frozen |= state.idle_for() >= idle);
        self.is_frozen()
    }

    pub fn thaw(&self) {
        self.state.send_modify(|state| state.frozen = false);
    }

    pub async fn changes_ended(&self) {
        let _ = self.state.subscribe().wait_for(|state| state.changing == 0).await;
    }

    /// For a restore, which counts as a change itself.
    pub async fn other_changes_ended(&self) {
        let _ = self.state.subscribe().wait_for(|state| state.changing <= 1).await;
    }

    /// A value that differs from earlier ones if files may have changed, as any living process can do unseen.
    pub fn revision(&self, has_children: bool) -> String {
        self.state.send_modify(|state| state.changes += u64::from(has_children || state.changing > 0));
        let started = self.started.duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default();
        let changes = self.state.borrow().changes;
        if has_children {
            // They can write once more and end before the next look.
            self.state.send_modify(|state| state.changes += 1);
        }
        if changes == 0 && !self.restarted { String::new() } else { format!("{}-{changes}", started.as_millis()) }
    }
}

impl State {
    fn check_open(&self, work: Work) -> Result<()> {
        if self.frozen {
            return Err(Reason::Suspending.because("The session is being suspended. Call again to resume it."));
        }
        if work == Work::Changing || self.replacing { self.check_whole() } else { Ok(()) }
    }

    fn check_whole(&self) -> Result<()> {
        if self.replacing {
            Err(Reason::SessionNotReady.because("A snapshot is being restored. Call again."))
        } else if self.torn {
            Err(Reason::Interrupted.because(
                "Nothing was done: a restore broke off, and left only some of the files. Restore the snapshot again.",
            ))
        } else {
            Ok(())
        }
    }

    fn count(&mut self, work: Work) -> &mut usize {
        match work {
            Work::Looking => &mut self.looking,
            Work::Changing | Work::Replacing => &mut self.changing,
        }
    }

    fn idle_for(&self) -> Duration {
        if self.looking + self.changing > 0 { Duration::ZERO } else { self.last.elapsed() }
    }
}

impl Busy {
    /// Fails if a restore has begun since this work did.
    pub fn check_not_restored(&self) -> Result<()> {
        self.restores.check_none()
    }
}

impl Drop for Busy {
    fn drop(&mut self) {
        self.restores.activity.state.send_modify(|state| {
            *state.count(self.work) -= 1;
            state.last = Instant::now();
            state.changes += u64::from(self.work != Work::Looking);
            state.replacing &= self.work != Work::Replacing;
        });
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn work_under_way_prevents_an_idle_freeze_and_a_freeze_prevents_work() {
        let activity = Activity::new(false, false);
        let busy = activity.begin(Work::Looking).unwrap();
        assert!(!activity.freeze_if_idle(Duration::from_nanos(1)));
        drop(busy);
        assert!(activity.freeze_if_idle(Duration::ZERO));
        assert_eq!(activity.begin(Work::Looking).err().map(|refusal| refusal.reason), Some(Reason::Suspending));
        activity.thaw();
        assert!(activity.begin(Work::Looking).is_ok());
    }

    #[test]
    fn nothing_changes_files_from_the_start_of_a_restore_until_one_has_finished() {
        let activity = Activity::new(false, false);
        let refusal = |work| activity.begin(work).err().map(|refusal| refusal.reason);
        let restore = activity.begin(Work::Replacing).unwrap();
        assert_eq!([Work::Changing, Work::Looking].map(refusal), [Some(Reason::SessionNotReady); 2]);
        activity.set_torn(true);
        drop(restore);
        assert_eq!(
            [Work::Changing, Work::Looking, Work::Replacing].map(refusal),
            [Some(Reason::Interrupted), None, None]
        );
        activity.set_torn(false);
        assert_eq!(refusal(Work::Changing), None);
    }

    #[test]
    fn a_restore_waits_for_changes_under_way_which_learn_of_it() {
        use futures::FutureExt;

        let activity = Activity::new(false, false);
        let upload = activity.begin(Work::Changing).unwrap();
        assert!(upload.restores.check_none().is_ok() && upload.restores.clone().next().now_or_never().is_none());
        let _restore = activity.begin(Work::Replacing).unwrap();
        assert!(upload.restores.check_none().is_err() && upload.restores.clone().next().now_or_never().is_some());
        assert!(activity.other_changes_ended().now_or_never().is_none());
        drop(upload);
        assert!(activity.other_changes_ended().now_or_never().is_some());
    }

    #[test]
    fn the_revision_moves_only_when_files_may_have_changed() {
        let activity = Activity::new(false, false);
        let first = activity.revision(false);
        drop(activity.begin(Work::Looking));
        assert_eq!(activity.revision(false), first);
        drop(activity.begin(Work::Changing));
        assert_ne!(activity.revision(false), first);
        let with_children = activity.revision(true);
        assert_ne!(activity.revision(false), with_children);
    }
}
