//! What changed in the workspace: during one command, or since a mark.
//!
//! A [`Snapshot`] lists every file with its hash. A scan reads only the files whose `stat` differs from the last
//! snapshot's, and copies the text files among them into the [`Store`], where a later diff finds their old lines. A
//! change whose old lines are not there becomes a binary patch, which needs only the old content's name. So a full
//! store makes a patch less readable, never incomplete.
//!
//! Snapshots serve every caller, so they are taken without a guard. The guard decides what each caller is shown.

mod compare;
mod marks;
mod scan;
mod snapshot;
mod store;

use std::{
    collections::HashSet,
    io::{self, BufWriter, Write},
    path::Path,
    sync::{Arc, Weak},
};

use thimble_proto::v1::{Changes, DiffRequest, DiffResponse, MarkRequest, MarkResponse};

use self::{
    compare::{Binary, Comparison},
    marks::Marks,
    snapshot::Snapshot,
    store::{Space, Store},
};
use crate::{
    Error, Files, Guard, Operation, Result, Unrestricted,
    confine::{Dir, Last},
    error::At,
    limits,
    reply::{Page, noted},
};

/// The workspace before a command. The old lines of its files are kept for as long as it lives.
pub struct Observation(Arc<Snapshot>);

impl Files {
    pub fn observe(&self) -> Result<Observation> {
        self.scan(None).map(Observation)
    }

    /// What has changed since `before`, among the files that the guard allows reading. The list of files takes up to
    /// [`limits::CHANGE_LIST_BYTES`] besides the diff.
    pub fn changes(&self, guard: &dyn Guard, before: Observation, max_diff_bytes: usize) -> Result<Changes> {
        let Observation(before) = before;
        let after = self.scan(Some(&before))?;
        let scope = self.scope(guard)?;
        let comparison = Comparison::new(&scope, self.store()?, self.open_workspace()?, &before, &after);
        let mut files = Page::new(0, limits::CHANGE_LIST_BYTES);
        let files_truncated = !comparison.file_changes().all(|change| files.push(change));

        let mut diff = Capped { bytes: Vec::new(), cap: max_diff_bytes };
        // Nothing but the cap can fail a patch that has no binary content.
        let diff_truncated = comparison.write_patch(&mut diff, Binary::Named).is_err();
        if diff_truncated {
            diff.bytes.truncate(memchr::memrchr(b'\n', &diff.bytes).map_or(0, |newline| newline + 1));
        }
        let unreadable = noted(&comparison.unreadable);
        Ok(Changes { files: files.items, files_truncated, diff: diff.bytes.into(), diff_truncated, unreadable })
    }

    pub fn mark(&self, guard: &dyn Guard, request: &MarkRequest) -> Result<MarkResponse> {
        let workspace = self.scope(guard)?.resolve(&self.workspace, Last::Follow, Operation::Read)?.real;
        let marks = self.marks()?;
        let snapshot = if request.forget { None } else { Some(self.scan(None)?) };
        let mut tracker = self.tracker.lock();
        tracker.space.suspect_garbage();
        let Some(snapshot) = snapshot else {
            return marks.forget(&request.name).map(|()| MarkResponse::default());
        };
        marks.save(&self.scope(guard)?, &request.name, &snapshot)?;
        let visible =
            snapshot.records.iter().filter(|record| guard.allows(Operation::Read, &workspace.join(record.path())));
        Ok(MarkResponse { files: visible.count() as u64 })
    }

    /// Writes the patch to `out`, and returns the last message of the stream.
    pub fn diff(&self, guard: &dyn Guard, request: &DiffRequest, out: impl Write) -> Result<DiffResponse> {
        let scope = self.scope(guard)?;
        let workspace = scope.resolve(&self.workspace, Last::Follow, Operation::Read)?.open_directory()?;
        let before = {
            let mut tracker = self.tracker.lock();
            tracker.pin(self.marks()?.load(&request.mark)?)
        };
        let after = self.scan(Some(&before))?;
        let comparison = Comparison::new(&scope, self.store()?, workspace, &before, &after);
        let mut out = BufWriter::with_capacity(limits::CHUNK_BYTES, out);
        comparison.write_patch(&mut out, Binary::Included)?;
        out.flush().map_err(|error| Error::interrupted(&self.workspace, error))?;
        let files = comparison.file_changes().count() as u64;
        Ok(DiffResponse { files, unreadable: noted(&comparison.unreadable), ..DiffResponse::default() })
    }

    /// The files of `baseline` are looked at even if they have been ignored since, or they would seem deleted.
    fn scan(&self, baseline: Option<&Arc<Snapshot>>) -> Result<Arc<Snapshot>> {
        let store = self.store()?;
        let mut tracker = self.tracker.lock();
        if tracker.space.is_due() {
            tracker.collect_garbage(&store, &self.marks()?).at(&self.state_path)?;
        }
        let known: Vec<_> = tracker.latest.iter().chain(baseline).cloned().collect();
        let scanner = scan::Scanner::new(&store, &mut tracker.space, &known);
        let snapshot =
            scanner.scan(&self.scope(&Unrestricted)?, &self.open_workspace()?, baseline.map(|old| &**old))?;
        let snapshot = tracker.pin(snapshot);
        tracker.latest = Some(snapshot.clone());
        Ok(snapshot)
    }

    fn open_workspace(&self) -> Result<Arc<Dir>> {
        let scope = self.scope(&Unrestricted)?;
        scope.resolve(&self.workspace, Last::Follow, Operation::Read)?.open_directory()
    }

    fn state_directory(&self, name: &str) -> Result<Arc<Dir>> {
        let state = self.state()?;
        let name = Path::new(name).as_os_str();
        state.make_directory(name, 0o700).and_then(|_| state.enter(name)).at(&self.state_path)
    }

    fn store(&self) -> Result<Store> {
        self.state_directory("store").map(Store)
    }

    fn marks(&self) -> Result<Marks> {
        self.state_directory("marks").map(Marks)
    }
}

/// What evidence keeps in memory between calls.
pub(crate) struct Tracker {
    latest: Option<Arc<Snapshot>>,
    /// Every snapshot that may still be compared, whose content must stay in the store.
    pinned: Vec<Weak<Snapshot>>,
    space: Space,
}

impl Tracker {
    pub fn new(store_limit: u64) -> Self {
        Self { latest: None, pinned: Vec::new(), space: Space::new(store_limit) }
    }

    fn pin(&mut self, snapshot: Snapshot) -> Arc<Snapshot> {
        let snapshot = Arc::new(snapshot);
        self.pinned.retain(|pinned| pinned.strong_count() > 0);
        self.pinned.push(Arc::downgrade(&snapshot));
        snapshot
    }

    fn collect_garbage(&mut self, store: &Store, marks: &Marks) -> io::Result<()> {
        let snapshots = self.pinned.iter().filter_map(Weak::upgrade).chain(marks.all()?.map(Arc::new));
        let mut live = HashSet::new();
        for snapshot in snapshots {
            live.extend(snapshot.records.iter().filter_map(|record| Some(record.content?.sha256)));
        }
        store.keep_only(&live, &mut self.space)
    }
}

/// Takes bytes up to its cap, and then fails, which stops the work of producing more.
struct Capped {
    bytes: Vec<u8>,
    cap: usize,
}

impl Write for Capped {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let taken = bytes.len().min(self.cap - self.bytes.len());
        self.bytes.extend_from_slice(&bytes[..taken]);
        Ok(taken)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
