//! Lets a save read files and directories whose mode shuts out their own owner.

use std::{
    ffi::{OsStr, OsString},
    fs::File,
    io,
    path::{Path, PathBuf},
    sync::Arc,
};

use crate::confine::{Dir, Kind, Meta};

/// A file or directory that its owner may read until this is dropped.
pub(crate) struct ReadAccess {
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

/// Opens a file for reading, whatever its mode. The mode that is returned is its real one.
pub(crate) fn open_overriding_mode(dir: &Arc<Dir>, name: &OsStr) -> io::Result<(File, Meta)> {
    match dir.open_file(name) {
        Err(error) if error.kind() == io::ErrorKind::PermissionDenied => {
            let before = dir.stat(name)?;
            let access = ReadAccess::grant(dir, name, &before).ok_or(error)?;
            let (file, meta) = dir.open_file(name)?;
            Ok((file, Meta { mode: access.real_mode, ..meta }))
        }
        opened => opened,
    }
}

/// The directories around a walk's current entry whose modes had to be widened. A clone keeps them so.
#[derive(Clone, Default)]
pub(crate) struct EnteredDirectories(Option<Arc<Entered>>);

/// Its fields are dropped in this order, since a directory can be reached only while its parent is open.
struct Entered {
    relative: PathBuf,
    _access: ReadAccess,
    outer: EnteredDirectories,
}

impl EnteredDirectories {
    pub fn enter(&mut self, relative: &Path, access: Option<ReadAccess>) {
        if let Some(access) = access {
            self.0 = Some(Arc::new(Entered { relative: relative.to_owned(), _access: access, outer: self.clone() }));
        }
    }

    /// Restores the modes of the directories that the walk has left, now that it is at `relative`.
    pub fn move_to(&mut self, relative: &Path) {
        while let Some(left) = self.0.take_if(|innermost| !relative.starts_with(&innermost.relative)) {
            *self = left.outer.clone();
        }
    }
}
