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
pub(crate) enum IfExists {
    Replace,
    Fail,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum FileMode {
    Exactly(u32),
    LessUmask(u32),
}

/// A file or link under a temporary name. It is removed on drop, unless it has been renamed into place.
pub(crate) struct TempEntry {
    dir: Arc<Dir>,
    name: Option<OsString>,
}

impl TempEntry {
    /// A name that no other process can guess.
    pub fn random_name() -> OsString {
        format!(".thimble-{:016x}.tmp", RandomState::new().hash_one(())).into()
    }

    fn make<T>(dir: &Arc<Dir>, make: impl FnOnce(&OsStr) -> io::Result<T>) -> io::Result<(Self, T)> {
        let name = Self::random_name();
        let value = make(&name)?;
        Ok((Self { dir: dir.clone(), name: Some(name) }, value))
    }

    pub fn link(dir: &Arc<Dir>, target: &Path) -> io::Result<Self> {
        let (link, ()) = Self::make(dir, |name| dir.make_link(name, target))?;
        Ok(link)
    }

    pub fn persist(mut self, dir: &Dir, name: &OsStr, if_exists: IfExists) -> io::Result<()> {
        if let Some(own_name) = &self.name {
            self.dir.rename(own_name, dir, name, if_exists)?;
        }
        self.name = None;
        Ok(())
    }
}

impl Drop for TempEntry {
    fn drop(&mut self) {
        if let Some(name) = &self.name {
            let _ = self.dir.remove(name, Kind::File);
        }
    }
}

/// A file being written. Where the file system allows it has no name yet, so not even a crash leaves it behind.
pub(crate) struct StagedFile<'a> {
    scope: &'a Scope<'a>,
    file: File,
    temporary: Option<TempEntry>,
}

impl<'a> StagedFile<'a> {
    /// `dir` is on the file system where the file will go.
    pub fn new(scope: &'a Scope<'a>, dir: &Arc<Dir>, mode: FileMode) -> io::Result<Self> {
        let (FileMode::Exactly(bits) | FileMode::LessUmask(bits)) = mode;
        let staged = if let Some(file) = dir.create_unnamed(bits) {
            Self { scope, file, temporary: None }
        } else {
            let (temporary, file) = TempEntry::make(dir, |name| dir.create_file(name, bits))?;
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
        for chunk in content.chunks(limits::CHUNK_BYTES) {
            self.scope.reserve(chunk.len())?;
            self.file.write_all(chunk)?;
        }
        Ok(())
    }

    /// Leaves a hole if the content is all zeros.
    pub fn write_sparse(&mut self, content: &[u8]) -> io::Result<()> {
        if !is_all_zeros(content) {
            return self.write(content);
        }
        let end = self.file.stream_position()? + content.len() as u64;
        self.file.set_len(end)?;
        self.file.seek(SeekFrom::Start(end)).map(drop)
    }

    /// Gives the file its final name, in one step.
    pub fn persist(self, dir: &Arc<Dir>, name: &OsStr, if_exists: IfExists) -> io::Result<()> {
        let temporary = match self.temporary {
            Some(temporary) => temporary,
            None if if_exists == IfExists::Fail => return dir.name_file(&self.file, name),
            None => {
                // `linkat` cannot replace a file, so the file gets a temporary name and is then renamed.
                let (temporary, ()) = TempEntry::make(dir, |name| dir.name_file(&self.file, name))?;
                temporary
            }
        };
        temporary.persist(dir, name, if_exists)
    }
}

pub(crate) fn is_all_zeros(content: &[u8]) -> bool {
    // Comparing a page at a time is faster than a byte at a time.
    const ZERO_PAGE: &[u8] = &[0; 4096];
    content.chunks(ZERO_PAGE.len()).all(|page| page == &ZERO_PAGE[..page.len()])
}
