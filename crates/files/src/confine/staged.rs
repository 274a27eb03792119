//! New content that takes a file's place in one step, or leaves no trace.

use std::{
    ffi::{OsStr, OsString},
    fs::{File, Permissions},
    hash::{BuildHasher, RandomState},
    io::{self, Seek, SeekFrom, Write},
    os::unix::fs::PermissionsExt,
    path::Path,
    sync::Arc,
};

use super::{Dir, Kind, Scope};
use crate::limits;

/// What to do if the name is taken.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Existing {
    Replace,
    Refuse,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum FileMode {
    Exactly(u32),
    LessUmask(u32),
}

/// A file or link under a name of its own, which is removed unless it is put in place.
pub(crate) struct Temporary {
    dir: Arc<Dir>,
    name: Option<OsString>,
}

impl Temporary {
    /// A name that no other process can guess.
    pub fn fresh_name() -> OsString {
        format!(".thimble-{:016x}.tmp", RandomState::new().hash_one(())).into()
    }

    fn make<T>(dir: &Arc<Dir>, make: impl FnOnce(&OsStr) -> io::Result<T>) -> io::Result<(Self, T)> {
        let name = Self::fresh_name();
        let value = make(&name)?;
        Ok((Self { dir: dir.clone(), name: Some(name) }, value))
    }

    pub fn link(dir: &Arc<Dir>, target: &Path) -> io::Result<Self> {
        Ok(Self::make(dir, |name| dir.make_link(name, target))?.0)
    }

    pub fn put(mut self, dir: &Dir, name: &OsStr, existing: Existing) -> io::Result<()> {
        if let Some(own_name) = &self.name {
            self.dir.rename(own_name, dir, name, existing)?;
        }
        self.name = None;
        Ok(())
    }
}

impl Drop for Temporary {
    fn drop(&mut self) {
        if let Some(name) = &self.name {
            let _ = self.dir.remove(name, Kind::File);
        }
    }
}

/// A file being written. Where the file system allows it has no name yet, so not even a crash leaves it behind.
pub(crate) struct Staged<'a> {
    scope: &'a Scope<'a>,
    file: File,
    temporary: Option<Temporary>,
}

impl<'a> Staged<'a> {
    /// `dir` is on the file system where the file will go.
    pub fn new(scope: &'a Scope<'a>, dir: &Arc<Dir>, mode: FileMode) -> io::Result<Self> {
        let (FileMode::Exactly(bits) | FileMode::LessUmask(bits)) = mode;
        let staged = if let Some(file) = dir.create_unnamed(bits) {
            Self { scope, file, temporary: None }
        } else {
            let (temporary, file) = Temporary::make(dir, |name| dir.create_file(name, bits))?;
            Self { scope, file, temporary: Some(temporary) }
        };
        if mode == FileMode::Exactly(bits) {
            staged.file.set_permissions(Permissions::from_mode(bits))?;
        }
        Ok(staged)
    }

    pub fn file(&self) -> &File {
        &self.file
    }

    pub fn write(&mut self, content: &[u8]) -> io::Result<()> {
        content.chunks(limits::CHUNK_BYTES).try_for_each(|chunk| {
            self.scope.reserve(chunk.len())?;
            self.file.write_all(chunk)
        })
    }

    /// Leaves a hole if the content is all zeros.
    pub fn write_sparse(&mut self, content: &[u8]) -> io::Result<()> {
        if content.chunks(4096).any(|page| page != &[0; 4096][..page.len()]) {
            return self.write(content);
        }
        let end = self.file.stream_position()? + content.len() as u64;
        self.file.set_len(end)?;
        self.file.seek(SeekFrom::Start(end)).map(drop)
    }

    pub fn put(self, dir: &Arc<Dir>, name: &OsStr, existing: Existing) -> io::Result<()> {
        let temporary = match self.temporary {
            Some(temporary) => temporary,
            None if existing == Existing::Refuse => return dir.name_file(&self.file, name),
            None => Temporary::make(dir, |name| dir.name_file(&self.file, name))?.0,
        };
        temporary.put(dir, name, existing)
    }
}
