//! Lets a save read files and directories whose mode shuts out their own owner.

use std::{
    ffi::{OsStr, OsString},
    path::{Path, PathBuf},
    sync::Arc,
};

use crate::confine::{Dir, Kind, Meta};

/// A file or directory that its owner may read until this is dropped.
pub(super) struct ReadAccess {
    parent: Arc<Dir>,
    name: OsString,
    pub real_mode: u32,
    widened_mode: u32,
}

impl ReadAccess {
    /// `None` if it can be read as it is, or if its mode cannot be changed.
    pub fn grant(parent: &Arc<Dir>, name: &OsStr, meta: &Meta) -> Option<Self> {
        let needed = match meta.kind {
            Kind::File => 0o400,
            Kind::Directory => 0o500,
            Kind::Link | Kind::Other => 0,
        };
        let real_mode = meta.mode & 0o7777;
        let widened_mode = real_mode | needed;
        if widened_mode == real_mode {
            return None;
        }
        parent.set_mode(name, widened_mode).ok()?;
        Some(Self { parent: parent.clone(), name: name.to_owned(), real_mode, widened_mode })
    }
}

impl Drop for ReadAccess {
    fn drop(&mut self) {
        // A command may have set another mode meanwhile.
        if self.parent.stat(&self.name).is_ok_and(|now| now.mode & 0o7777 == self.widened_mode) {
            let _ = self.parent.set_mode(&self.name, self.real_mode);
        }
    }
}

/// The directories around a walk's current entry whose modes had to be widened, outermost first.
#[derive(Default)]
pub(super) struct EnteredDirectories(Vec<(PathBuf, ReadAccess)>);

impl EnteredDirectories {
    pub fn enter(&mut self, relative: &Path, access: Option<ReadAccess>) {
        if let Some(access) = access {
            self.0.push((relative.to_owned(), access));
        }
    }

    /// Restores the modes of the directories that the walk has left, now that it is at `relative`.
    pub fn move_to(&mut self, relative: &Path) {
        while self.0.pop_if(|(directory, _)| !relative.starts_with(directory)).is_some() {}
    }
}

impl Drop for EnteredDirectories {
    /// Innermost first, since a directory can be reached only while its parent is open.
    fn drop(&mut self) {
        while self.0.pop().is_some() {}
    }
}
