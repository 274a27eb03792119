//! The calls that may have changed files since the last save, and whether any overlapped a scan.

use std::{
    collections::{BTreeMap, VecDeque},
    sync::Arc,
    time::{Duration, SystemTime},
};

use parking_lot::Mutex;
use thimble_proto::internal::transfer_reply::{Call, Scanned};

const MAX_FINISHED: usize = 100;
/// A process that changed a file this shortly before a scan is taken to be in the middle of its work.
const STILL_WRITING: Duration = Duration::from_secs(1);

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum CallKind {
    /// A file call, or a command whose caller waits for it.
    Attached,
    Detached,
    /// Changes only the daemon's own files.
    Mark,
}

struct Listed {
    call: Call,
    kind: CallKind,
}

#[derive(Default)]
pub struct Journal(Mutex<State>);

#[derive(Default)]
struct State {
    /// Advances whenever a call begins or ends.
    clock: u64,
    /// By when they began.
    running: BTreeMap<u64, Listed>,
    /// With when they ended, oldest first.
    finished: VecDeque<(u64, Call)>,
    /// How many more have ended since the last commit.
    dropped: u64,
    last_begun: u64,
    last_mark_ended: u64,
    last_ended_at: Option<SystemTime>,
    last_commit: Option<Commit>,
}

struct Commit {
    archive: String,
    of: Moment,
}

/// The state of the journal when a scan began or a restore ended.
#[derive(Clone, Copy)]
pub struct Moment {
    clock: u64,
    dropped: u64,
    is_busy: bool,
    has_processes: bool,
    pub at: SystemTime,
}

/// A call that is under way until this is dropped.
pub struct JournalGuard {
    journal: Arc<Journal>,
    began: u64,
}

impl Journal {
    pub fn begin(self: &Arc<Self>, kind: CallKind, id: &str, description: &str) -> JournalGuard {
        let mut state = self.0.lock();
        state.clock += 1;
        let began = state.clock;
        state.last_begun = began;
        let call = Call { id: id.to_owned(), description: description.to_owned() };
        state.running.insert(began, Listed { call, kind });
        JournalGuard { journal: self.clone(), began }
    }

    pub fn has_attached_call(&self) -> bool {
        self.0.lock().has_attached_call()
    }

    pub fn is_busy(&self) -> bool {
        self.0.lock().is_busy()
    }

    pub fn has_commit(&self) -> bool {
        self.0.lock().last_commit.as_ref().is_some_and(|commit| !commit.archive.is_empty())
    }

    /// The archive of the last commit, if nothing has run since its scan began.
    pub fn settled_on(&self) -> Option<String> {
        let state = self.0.lock();
        let is_settled =
            |commit: &&Commit| commit.of.clock == state.clock && !commit.of.has_processes && !commit.of.is_busy;
        state.last_commit.as_ref().filter(is_settled).map(|commit| commit.archive.clone())
    }

    pub fn now(&self, has_processes: bool) -> Moment {
        let state = self.0.lock();
        Moment {
            clock: state.clock,
            dropped: state.dropped,
            is_busy: state.is_busy(),
            has_processes,
            at: SystemTime::now(),
        }
    }

    /// What a scan that began at `start` says of the calls. `last_change` is when any of its files last changed.
    pub fn describe_scan(&self, start: Moment, last_change: SystemTime) -> Scanned {
        let state = self.0.lock();
        let recently = (start.at - STILL_WRITING).max(state.last_ended_at.unwrap_or(SystemTime::UNIX_EPOCH));
        let is_being_written = start.has_processes && last_change > recently;
        let overlapped = start.is_busy || state.last_begun > start.clock || is_being_written;
        let committed = state.last_commit.as_ref().map_or(0, |commit| commit.of.clock);
        // A server that runs for hours would otherwise stand in every checkpoint.
        let running = state.running.iter().filter(|&(&began, _)| overlapped || began > committed);
        let finished = state.finished.iter().map(|(_, call)| call);
        Scanned {
            calls: finished.chain(running.map(|(_, listed)| &listed.call)).cloned().collect(),
            earlier_calls: state.dropped,
            overlapped,
            marked: state.last_mark_ended > committed,
            left_out: Vec::new(),
        }
    }

    /// The files of that moment are those of this archive, so the calls that had ended by then are accounted for.
    pub fn commit(&self, archive: String, of: Moment) {
        let mut state = self.0.lock();
        state.finished.retain(|&(ended, _)| ended > of.clock);
        state.dropped = state.dropped.saturating_sub(of.dropped);
        state.last_commit = Some(Commit { archive, of });
    }

    /// The files have been replaced by other means than a call.
    pub fn unsettle(&self) {
        self.0.lock().clock += 1;
    }
}

impl State {
    fn has_attached_call(&self) -> bool {
        self.running.values().any(|listed| listed.kind != CallKind::Detached)
    }

    /// A detached command counts until a later call begins. From then on it is taken for a server that the agent works
    /// beside, or no checkpoint of that work could be undone to.
    fn is_busy(&self) -> bool {
        self.has_attached_call() || self.running.contains_key(&self.last_begun)
    }
}

impl Drop for JournalGuard {
    fn drop(&mut self) {
        let mut state = self.journal.0.lock();
        let Some(Listed { call, kind }) = state.running.remove(&self.began) else { return };
        state.clock += 1;
        let ended = state.clock;
        state.last_ended_at = Some(SystemTime::now());
        if kind == CallKind::Mark {
            state.last_mark_ended = ended;
            return;
        }
        state.finished.push_back((ended, call));
        if state.finished.len() > MAX_FINISHED {
            state.finished.pop_front();
            state.dropped += 1;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const LONG_AGO: SystemTime = SystemTime::UNIX_EPOCH;

    /// Scans and commits. Returns the calls that are listed, and whether any overlapped.
    fn save(journal: &Journal, meanwhile: impl FnOnce()) -> (String, bool) {
        let start = journal.now(false);
        meanwhile();
        let scanned = journal.describe_scan(start, LONG_AGO);
        journal.commit("archive".into(), start);
        (scanned.calls.iter().map(|call| call.id.as_str()).collect(), scanned.overlapped)
    }

    #[test]
    fn a_call_that_overlaps_a_scan_stands_in_that_save_and_the_next() {
        let journal = Arc::new(Journal::default());
        let call = |id| journal.begin(CallKind::Attached, id, "");
        drop(call("a"));
        assert_eq!(save(&journal, || drop(call("b"))), ("ab".into(), true));
        assert_eq!(journal.settled_on(), None);
        let long = call("c");
        assert_eq!(save(&journal, || drop(long)), ("bc".into(), true));
        assert_eq!(save(&journal, || ()), ("c".into(), false));
        assert_eq!(journal.settled_on().as_deref(), Some("archive"));
        assert_eq!(save(&journal, || ()), (String::new(), false));
    }

    #[test]
    fn a_detached_command_overlaps_until_the_agent_moves_on_and_again_while_it_writes() {
        let journal = Arc::new(Journal::default());
        let _server = journal.begin(CallKind::Detached, "s", "");
        assert_eq!(save(&journal, || ()), ("s".into(), true));
        assert!(!journal.has_attached_call());
        drop(journal.begin(CallKind::Attached, "a", ""));
        assert_eq!(save(&journal, || ()), ("a".into(), false));

        let start = journal.now(true);
        assert!(!journal.describe_scan(start, LONG_AGO).overlapped);
        assert!(journal.describe_scan(start, start.at + Duration::from_millis(1)).overlapped);
    }

    #[test]
    fn calls_that_find_no_room_are_counted() {
        let journal = Arc::new(Journal::default());
        for _ in 0..MAX_FINISHED + 7 {
            drop(journal.begin(CallKind::Attached, "a", ""));
        }
        let scanned = journal.describe_scan(journal.now(false), LONG_AGO);
        assert_eq!((scanned.calls.len(), scanned.earlier_calls), (MAX_FINISHED, 7));
    }
}
