//! Knows whether the sandbox is in use, and closes it to work while its files are saved or replaced.

use std::{
    sync::Arc,
    time::{Duration, Instant, SystemTime},
};

use thimble_proto::{Reason, Result};
use tokio::sync::watch;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Work {
    /// Changes no file, but keeps the sandbox from being idle.
    Reading,
    /// May change files, so it must end before they can be saved.
    Writing,
    /// A restore, beside which nothing else may read or change files.
    Restoring,
}

struct State {
    /// How much work of each kind is under way. A restore counts as writing.
    readers: usize,
    writers: usize,
    last_work_ended: Instant,
    /// Grows whenever files may have changed.
    changes: u64,
    /// New work is refused, because the files are being saved for a suspension.
    frozen: bool,
    /// A restore has begun to replace the files, and has not finished.
    restore_incomplete: bool,
    /// A restore is under way.
    restoring: bool,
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
pub struct WorkGuard {
    pub restores: RestoreWatch,
    work: Work,
}

/// Tells whether a restore has begun since this was made.
#[derive(Clone)]
pub struct RestoreWatch {
    activity: Arc<Activity>,
    restores_at_start: u64,
}

impl RestoreWatch {
    /// What was read across a restore is a mix of two sets of files, and what was written is gone.
    pub fn check_not_restored(&self) -> Result<()> {
        if self.activity.state.borrow().restores == self.restores_at_start {
            return Ok(());
        }
        Err(Reason::Interrupted.because("A restore or an undo replaced the files during the call."))
    }

    /// Waits for a restore to begin.
    pub async fn restore_begun(self) {
        let _ = self.activity.state.subscribe().wait_for(|state| state.restores != self.restores_at_start).await;
    }
}

impl Activity {
    pub fn new(restarted: bool, restore_incomplete: bool) -> Arc<Self> {
        let state = State {
            readers: 0,
            writers: 0,
            last_work_ended: Instant::now(),
            changes: 0,
            frozen: false,
            restore_incomplete,
            restoring: false,
            restores: 0,
        };
        Arc::new(Self { state: watch::Sender::new(state), started: SystemTime::now(), restarted })
    }

    pub fn begin(self: &Arc<Self>, work: Work) -> Result<WorkGuard> {
        let mut outcome = Ok(());
        self.state.send_if_modified(|state| {
            outcome = state.check_accepts(work);
            if outcome.is_err() {
                return false;
            }
            *state.count(work) += 1;
            if work == Work::Restoring {
                state.restoring = true;
                state.restores += 1;
            }
            true
        });
        outcome.map(|()| WorkGuard { restores: self.watch_restores(), work })
    }

    pub fn watch_restores(self: &Arc<Self>) -> RestoreWatch {
        RestoreWatch { activity: self.clone(), restores_at_start: self.state.borrow().restores }
    }

    pub fn check_accepts(&self, work: Work) -> Result<()> {
        self.state.borrow().check_accepts(work)
    }

    /// Fails during a restore and after one that broke off: half of a snapshot must be neither worked on nor saved.
    pub fn check_restore_complete(&self) -> Result<()> {
        self.state.borrow().check_restore_complete()
    }

    pub fn set_restore_incomplete(&self, restore_incomplete: bool) {
        self.state.send_modify(|state| state.restore_incomplete = restore_incomplete);
    }

    pub fn idle_for(&self) -> Duration {
        self.state.borrow().idle_for()
    }

    pub fn is_frozen(&self) -> bool {
        self.state.borrow().frozen
    }

    /// Freezes unless there was work within `idle`, and says whether the sandbox is now frozen.
    pub fn freeze_if_idle(&self, idle: Duration) -> bool {
        self.state.send_modify(|state| {
            if state.idle_for() >= idle {
                state.frozen = true;
            }
        });
        self.is_frozen()
    }

    pub fn thaw(&self) {
        self.state.send_modify(|state| state.frozen = false);
    }

    pub async fn writers_ended(&self) {
        let _ = self.state.subscribe().wait_for(|state| state.writers == 0).await;
    }

    /// Waits until the only writer is the caller, which is a restore.
    pub async fn other_writers_ended(&self) {
        let _ = self.state.subscribe().wait_for(|state| state.writers <= 1).await;
    }

    /// A value that differs from earlier ones if files may have changed, and is empty if they never have. Any living
    /// child counts as a change, since the daemon does not see what it writes.
    pub fn revision(&self, has_children: bool) -> String {
        self.state.send_modify(|state| {
            if has_children || state.writers > 0 {
                state.changes += 1;
            }
        });
        let started = self.started.duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default();
        let changes = self.state.borrow().changes;
        if has_children {
            // A child can write again and end before the next call, so the next revision must differ too.
            self.state.send_modify(|state| state.changes += 1);
        }
        if changes == 0 && !self.restarted { String::new() } else { format!("{}-{changes}", started.as_millis()) }
    }
}

impl State {
    fn check_accepts(&self, work: Work) -> Result<()> {
        if self.frozen {
            return Err(Reason::Suspending.because("The session is being suspended. Call again to resume it."));
        }
        if work == Work::Writing || self.restoring { self.check_restore_complete() } else { Ok(()) }
    }

    fn check_restore_complete(&self) -> Result<()> {
        if self.restoring {
            Err(Reason::SessionNotReady.because("The files are being restored. Call again."))
        } else if self.restore_incomplete {
            Err(Reason::Interrupted.because(
                "Nothing was done: a restore or an undo broke off, and left only some of the files. \
                 Restore the snapshot again, or undo.",
            ))
        } else {
            Ok(())
        }
    }

    fn count(&mut self, work: Work) -> &mut usize {
        match work {
            Work::Reading => &mut self.readers,
            Work::Writing | Work::Restoring => &mut self.writers,
        }
    }

    fn idle_for(&self) -> Duration {
        if self.readers + self.writers > 0 { Duration::ZERO } else { self.last_work_ended.elapsed() }
    }
}

impl WorkGuard {
    /// Fails if a restore has begun since this work did.
    pub fn check_not_restored(&self) -> Result<()> {
        self.restores.check_not_restored()
    }
}

impl Drop for WorkGuard {
    fn drop(&mut self) {
        self.restores.activity.state.send_modify(|state| {
            *state.count(self.work) -= 1;
            state.last_work_ended = Instant::now();
            if self.work != Work::Reading {
                state.changes += 1;
            }
            if self.work == Work::Restoring {
                state.restoring = false;
            }
        });
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn work_under_way_prevents_an_idle_freeze_and_a_freeze_prevents_work() {
        let activity = Activity::new(false, false);
        let work_guard = activity.begin(Work::Reading).unwrap();
        assert!(!activity.freeze_if_idle(Duration::from_nanos(1)));
        drop(work_guard);
        assert!(activity.freeze_if_idle(Duration::ZERO));
        assert_eq!(activity.begin(Work::Reading).err().map(|refusal| refusal.reason), Some(Reason::Suspending));
        activity.thaw();
        assert!(activity.begin(Work::Reading).is_ok());
    }

    #[test]
    fn nothing_changes_files_from_the_start_of_a_restore_until_one_has_finished() {
        let activity = Activity::new(false, false);
        let refusal = |work| activity.begin(work).err().map(|refusal| refusal.reason);
        let restore = activity.begin(Work::Restoring).unwrap();
        assert_eq!([Work::Writing, Work::Reading].map(refusal), [Some(Reason::SessionNotReady); 2]);
        activity.set_restore_incomplete(true);
        drop(restore);
        assert_eq!(
            [Work::Writing, Work::Reading, Work::Restoring].map(refusal),
            [Some(Reason::Interrupted), None, None]
        );
        activity.set_restore_incomplete(false);
        assert_eq!(refusal(Work::Writing), None);
    }

    #[test]
    fn a_restore_waits_for_changes_under_way_which_learn_of_it() {
        use futures::FutureExt;

        let activity = Activity::new(false, false);
        let upload = activity.begin(Work::Writing).unwrap();
        assert!(upload.check_not_restored().is_ok());
        assert!(upload.restores.clone().restore_begun().now_or_never().is_none());
        let _restore = activity.begin(Work::Restoring).unwrap();
        assert!(upload.check_not_restored().is_err());
        assert!(upload.restores.clone().restore_begun().now_or_never().is_some());
        assert!(activity.other_writers_ended().now_or_never().is_none());
        drop(upload);
        assert!(activity.other_writers_ended().now_or_never().is_some());
    }

    #[test]
    fn the_revision_moves_only_when_files_may_have_changed() {
        let activity = Activity::new(false, false);
        let first = activity.revision(false);
        drop(activity.begin(Work::Reading));
        assert_eq!(activity.revision(false), first);
        drop(activity.begin(Work::Writing));
        assert_ne!(activity.revision(false), first);
        let with_children = activity.revision(true);
        assert_ne!(activity.revision(false), with_children);
    }
}
