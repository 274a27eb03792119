//! What changed in the workspace: during one command, or since a mark.
//!
//! A [`Snapshot`] lists every file with its hash. A scan reads only the files whose `stat` differs from the last
//! snapshot's, and copies the text files among them into the [`Store`], where a later diff finds their old lines. A
//! change whose old lines are not there becomes a binary patch, which needs only the old content's object id. So a
//! full store makes a patch less readable, never incomplete.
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
    store::{Store, StoreUsage},
};
use crate::{
    Error, Files, Guard, Operation, Result, Unrestricted,
    confine::{Dir, FinalLink},
    error::At,
    limits,
    reply::{Page, listed_paths},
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

        let mut diff = CappedWriter { bytes: Vec::new(), cap: max_diff_bytes };
        // Nothing but the cap can fail a patch that has no binary content.
        let diff_truncated = comparison.write_patch(&mut diff, Binary::Named).is_err();
        if diff_truncated {
            let end_of_last_line = memchr::memrchr(b'\n', &diff.bytes).map_or(0, |newline| newline + 1);
            diff.bytes.truncate(end_of_last_line);
        }
        let unreadable = listed_paths(&comparison.unreadable);
        Ok(Changes { files: files.items, files_truncated, diff: diff.bytes.into(), diff_truncated, unreadable })
    }

    pub fn mark(&self, guard: &dyn Guard, request: &MarkRequest) -> Result<MarkResponse> {
        let workspace = self.scope(guard)?.resolve(&self.workspace, FinalLink::Follow, Operation::Read)?.real_path;
        let marks = self.marks()?;
        let snapshot = if request.forget { None } else { Some(self.scan(None)?) };
        let mut tracker = self.tracker.lock();
        // Replacing or forgetting a mark can leave copies in the store that nothing needs.
        tracker.usage.request_collection();
        let Some(snapshot) = snapshot else {
            marks.forget(&request.name)?;
            return Ok(MarkResponse::default());
        };
        marks.save(&self.scope(guard)?, &request.name, &snapshot)?;
        let visible =
            snapshot.records.iter().filter(|record| guard.allows(Operation::Read, &workspace.join(record.path())));
        Ok(MarkResponse { files: visible.count() as u64 })
    }

    /// Writes the patch to `out`, and returns the last message of the stream.
    pub fn diff(&self, guard: &dyn Guard, request: &DiffRequest, out: impl Write) -> Result<DiffResponse> {
        let scope = self.scope(guard)?;
        let workspace = scope.resolve(&self.workspace, FinalLink::Follow, Operation::Read)?.open_directory()?;
        let before = {
            let mut tracker = self.tracker.lock();
            let marked = self.marks()?.load(&request.mark)?;
            tracker.pin(marked)
        };
        let after = self.scan(Some(&before))?;
        let comparison = Comparison::new(&scope, self.store()?, workspace, &before, &after);
        let mut out = BufWriter::with_capacity(limits::CHUNK_BYTES, out);
        comparison.write_patch(&mut out, Binary::Included)?;
        out.flush().map_err(|error| Error::interrupted(&self.workspace, error))?;
        let files = comparison.file_changes().count() as u64;
        Ok(DiffResponse { files, unreadable: listed_paths(&comparison.unreadable), ..DiffResponse::default() })
    }

    /// Takes a snapshot. It covers the files of `baseline` even if `.gitignore` now names them, or they would seem
    /// deleted.
    fn scan(&self, baseline: Option<&Arc<Snapshot>>) -> Result<Arc<Snapshot>> {
        let store = self.store()?;
        let mut tracker = self.tracker.lock();
        if tracker.usage.is_collection_due() {
            tracker.collect_garbage(&store, &self.marks()?).at(&self.state_path)?;
        }
        let known: Vec<_> = tracker.latest.iter().chain(baseline).cloned().collect();
        let scanner = scan::Scanner::new(&store, &mut tracker.usage, &known);
        let scope = self.scope(&Unrestricted)?;
        let workspace = self.open_workspace()?;
        let snapshot = scanner.scan(&scope, &workspace, baseline.map(Arc::as_ref))?;
        let snapshot = tracker.pin(snapshot);
        tracker.latest = Some(snapshot.clone());
        Ok(snapshot)
    }

    fn open_workspace(&self) -> Result<Arc<Dir>> {
        let scope = self.scope(&Unrestricted)?;
        scope.resolve(&self.workspace, FinalLink::Follow, Operation::Read)?.open_directory()
    }

    fn state_directory(&self, name: &str) -> Result<Arc<Dir>> {
        let state = self.state()?;
        let name = Path::new(name).as_os_str();
        state.make_directory(name, 0o700).and_then(|_| state.enter(name)).at(&self.state_path)
    }

    fn store(&self) -> Result<Store> {
        Ok(Store { dir: self.state_directory("store")? })
    }

    fn marks(&self) -> Result<Marks> {
        Ok(Marks { dir: self.state_directory("marks")? })
    }
}

/// What evidence keeps in memory between calls.
pub(crate) struct Tracker {
    latest: Option<Arc<Snapshot>>,
    /// Every snapshot that may still be compared, whose content must stay in the store.
    pinned: Vec<Weak<Snapshot>>,
    usage: StoreUsage,
}

impl Tracker {
    pub fn new(store_limit: u64) -> Self {
        Self { latest: None, pinned: Vec::new(), usage: StoreUsage::new(store_limit) }
    }

    /// Keeps the snapshot's content in the store for as long as the returned `Arc` lives.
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
        store.keep_only(&live, &mut self.usage)
    }
}

/// Takes bytes up to its cap, and then fails, which stops the work of producing more.
struct CappedWriter {
    bytes: Vec<u8>,
    cap: usize,
}

impl Write for CappedWriter {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let taken = bytes.len().min(self.cap - self.bytes.len());
        self.bytes.extend_from_slice(&bytes[..taken]);
        Ok(taken)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
