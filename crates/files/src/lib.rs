//! Thimble's file operations, safe to run beside hostile processes of the same user.
//!
//! [`Files`] has one method for each call of `thimble.v1.FileService`. A [`Guard`] decides which real locations a call
//! may touch. Nothing here opens a file by its full path: `confine` walks to it on directory descriptors, asks the
//! guard about the place it reached, and acts there.

mod archive;
pub mod chunked;
mod confine;
mod edit;
mod error;
mod evidence;
mod inspect;
pub mod limits;
mod patch;
pub mod path;
mod read;
mod reply;
mod search;
mod stream;
mod text;
mod tree;
mod write;

use std::{
    path::{Path, PathBuf},
    sync::{Arc, OnceLock},
};

use parking_lot::Mutex;
pub use thimble_policy::Operation;

pub use crate::{
    archive::{PackOptions, Packed, pack, restore, unpack},
    error::{Error, Result},
    evidence::Observation,
    patch::patch_targets,
};
use crate::{
    confine::{Dir, FinalLink, Scope},
    error::At,
    evidence::Tracker,
};

/// The rules that one call runs under.
pub trait Guard: Send + Sync {
    /// `real_path` is absolute and passes through no link. It need not exist.
    fn allows(&self, access: Operation, real_path: &Path) -> bool;

    /// Asked before each piece is written. False means that the session's disk is full.
    fn reserve(&self, bytes: u64) -> bool;
}

/// The guard for work that no policy governs.
struct Unrestricted;

impl Guard for Unrestricted {
    fn allows(&self, _: Operation, _: &Path) -> bool {
        true
    }

    fn reserve(&self, _: u64) -> bool {
        true
    }
}

/// The files of one sandbox.
pub struct Files {
    workspace: PathBuf,
    state_path: PathBuf,
    /// Held open, so that renaming the directory or its parents neither exposes nor replaces it.
    state: OnceLock<Arc<Dir>>,
    /// Held from reading a file to replacing it, so that concurrent calls lose no update. One lock for all files also
    /// means that only one edit or patch holds files in memory at a time.
    write_lock: Mutex<()>,
    tracker: Mutex<Tracker>,
    /// The most threads that one grep uses, the caller's among them.
    grep_threads: usize,
}

impl Files {
    /// Both paths are absolute. `state_dir` is made if it is missing, and no call can reach into it.
    pub fn new(workspace: PathBuf, state_dir: PathBuf) -> Self {
        let files = Self {
            workspace,
            state_path: state_dir,
            state: OnceLock::new(),
            write_lock: Mutex::default(),
            tracker: Mutex::new(Tracker::new(limits::STORE_BYTES)),
            grep_threads: limits::GREP_THREADS,
        };
        // The calls that need the directory try again, and report the failure.
        let _ = files.state();
        files
    }

    /// Makes every call do all of its work on the caller's thread.
    #[must_use]
    pub fn starting_no_threads(self) -> Self {
        Self { grep_threads: 1, ..self }
    }

    /// Bounds the copies of text files that evidence keeps under `state_dir`, in place of [`limits::STORE_BYTES`].
    /// Call it before the first scan.
    pub fn limit_store(&self, bytes: u64) {
        *self.tracker.lock() = Tracker::new(bytes);
    }

    /// The file that opening `path` for writing would reach. Links are followed, even one whose target is missing.
    pub fn real_path(&self, path: &Path) -> Result<PathBuf> {
        let scope = self.scope(&Unrestricted)?;
        let resolved = scope.resolve(path, FinalLink::Follow, Operation::Write)?;
        Ok(resolved.real_path)
    }

    fn state(&self) -> Result<&Arc<Dir>> {
        if let Some(state) = self.state.get() {
            return Ok(state);
        }
        let state = Dir::make_private(&self.state_path).at(&self.state_path)?;
        Ok(self.state.get_or_init(|| state))
    }

    fn scope<'a>(&'a self, guard: &'a dyn Guard) -> Result<Scope<'a>> {
        let state = self.state.get();
        let reserved_path = state.map_or(self.state_path.as_path(), |state| state.path());
        Scope::new(guard, Some(reserved_path), state.map(|state| state.identity()))
    }

    /// The absolute path that a request means by `text`. Links and `..` are left for [`Scope::resolve`].
    fn absolute(&self, text: &str) -> Result<PathBuf> {
        Ok(path::join(&self.workspace, &path::parse(text)?))
    }
}
