//! Knows whether the sandbox is in use, and closes it to work while it is saved.

use std::{
    sync::Arc,
    time::{Duration, Instant, SystemTime},
};

use thimble_proto::Reason;
use tokio::sync::watch;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Work {
    /// Holds off idleness.
    Looking,
    /// Must also end before the files can be saved.
    Changing,
}

struct State {
    looking: usize,
    changing: usize,
    last: Instant,
    changes: u64,
    frozen: bool,
}

pub struct Activity {
    state: watch::Sender<State>,
    started: SystemTime,
    /// An earlier daemon of this pod may have changed files.
    restarted: bool,
}

/// Work that is under way until this is dropped.
pub struct Busy(Arc<Activity>, Work);

impl Activity {
    pub fn new(restarted: bool) -> Arc<Self> {
        let state = State { looking: 0, changing: 0, last: Instant::now(), changes: 0, frozen: false };
        Arc::new(Self { state: watch::Sender::new(state), started: SystemTime::now(), restarted })
    }

    pub fn begin(self: &Arc<Self>, work: Work) -> tonic::Result<Busy> {
        let begun = self.state.send_if_modified(|state| {
            *state.count(work) += usize::from(!state.frozen);
            !state.frozen
        });
        if !begun {
            return Err(Reason::Suspending.because("The session is being suspended. Call again to resume it."));
        }
        Ok(Busy(self.clone(), work))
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
    fn count(&mut self, work: Work) -> &mut usize {
        match work {
            Work::Looking => &mut self.looking,
            Work::Changing => &mut self.changing,
        }
    }

    fn idle_for(&self) -> Duration {
        if self.looking + self.changing > 0 { Duration::ZERO } else { self.last.elapsed() }
    }
}

impl Drop for Busy {
    fn drop(&mut self) {
        self.0.state.send_modify(|state| {
            *state.count(self.1) -= 1;
            state.last = Instant::now();
            state.changes += u64::from(self.1 == Work::Changing);
        });
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn work_under_way_prevents_an_idle_freeze_and_a_freeze_prevents_work() {
        let activity = Activity::new(false);
        let busy = activity.begin(Work::Looking).unwrap();
        assert!(!activity.freeze_if_idle(Duration::from_nanos(1)));
        drop(busy);
        assert!(activity.freeze_if_idle(Duration::ZERO));
        assert_eq!(activity.begin(Work::Looking).err().as_ref().and_then(Reason::of), Some(Reason::Suspending));
        activity.thaw();
        assert!(activity.begin(Work::Looking).is_ok());
    }

    #[test]
    fn the_revision_moves_only_when_files_may_have_changed() {
        let activity = Activity::new(false);
        let first = activity.revision(false);
        drop(activity.begin(Work::Looking));
        assert_eq!(activity.revision(false), first);
        drop(activity.begin(Work::Changing));
        assert_ne!(activity.revision(false), first);
        let with_children = activity.revision(true);
        assert_ne!(activity.revision(false), with_children);
    }
}
