//! Following a path to its real location, and asking the guard about it.

use std::{
    ffi::{OsStr, OsString},
    fs::File,
    io,
    path::{Path, PathBuf},
    sync::Arc,
};

use rustix::io::Errno;

use super::{ConfineError, Dir, Identity, Kind, Meta};
use crate::{
    Error, Guard, Operation, Result, Unrestricted,
    error::At,
    limits,
    path::{self, show},
};

/// What to do with a link at the end of a path.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum FinalLink {
    Follow,
    NoFollow,
}

/// The file system as one call may see it.
pub(crate) struct Scope<'a> {
    guard: &'a dyn Guard,
    root: Arc<Dir>,
    reserved_path: Option<&'a Path>,
}

/// A path that has been followed to its real location, which the guard has allowed. Nothing need exist there.
pub(crate) struct ResolvedPath {
    /// The path as the caller knows it, for messages.
    pub display_path: PathBuf,
    /// Absolute, and through no link.
    pub real_path: PathBuf,
    /// The deepest directory on the way that exists.
    pub dir: Arc<Dir>,
    /// The directories between `dir` and `name`, which do not exist.
    missing: Vec<OsString>,
    pub name: OsString,
    /// What was there when the path was followed.
    pub meta: Option<Meta>,
}

impl<'a> Scope<'a> {
    /// The reserved directory is refused both by its path and by its identity, which a rename does not change.
    pub fn new(
        guard: &'a dyn Guard,
        reserved_path: Option<&'a Path>,
        reserved_identity: Option<Identity>,
    ) -> Result<Self> {
        Ok(Self { guard, root: Dir::root(reserved_identity).at(Path::new("/"))?, reserved_path })
    }

    pub fn unrestricted() -> Result<Self> {
        Self::new(&Unrestricted, None, None)
    }

    pub fn allows(&self, access: Operation, real_path: &Path) -> bool {
        !self.is_reserved(real_path) && self.guard.allows(access, real_path)
    }

    fn is_reserved(&self, real_path: &Path) -> bool {
        self.reserved_path.is_some_and(|reserved| real_path.starts_with(reserved))
    }

    pub fn check(&self, access: Operation, real_path: &Path, display_path: &Path) -> Result<()> {
        if self.is_reserved(real_path) {
            Err(Error::Reserved { path: show(display_path) })
        } else if self.guard.allows(access, real_path) {
            Ok(())
        } else {
            Err(Error::Denied { access, path: show(display_path) })
        }
    }

    pub fn reserve(&self, bytes: usize) -> io::Result<()> {
        if self.guard.reserve(bytes as u64) { Ok(()) } else { Err(Errno::NOSPC.into()) }
    }

    pub fn resolve(&self, path: &Path, final_link: FinalLink, access: Operation) -> Result<ResolvedPath> {
        self.resolve_as(path, path, final_link, access)
    }

    /// Errors name `display_path` instead of `path`.
    pub fn resolve_as(
        &self,
        path: &Path,
        display_path: &Path,
        final_link: FinalLink,
        access: Operation,
    ) -> Result<ResolvedPath> {
        self.resolve_in(&self.root, path, display_path, final_link, access)
    }

    /// Follows `path` from the directory `from`. An error on the way is reported only once the guard has allowed the
    /// location, so that a denied path gives the same answer whether or not it exists.
    pub fn resolve_in(
        &self,
        from: &Arc<Dir>,
        path: &Path,
        display_path: &Path,
        final_link: FinalLink,
        access: Operation,
    ) -> Result<ResolvedPath> {
        let mut resolver = PathResolver::new(&self.root, from, path);
        let meta = resolver.follow(final_link).at(display_path)?;
        let PathResolver { dir, unreached: mut missing, deferred_error, .. } = resolver;
        let name = missing.pop().unwrap_or_else(|| ".".into());
        let mut parent = dir.path().to_owned();
        for directory in &missing {
            parent.push(directory);
            if access == Operation::Write {
                self.check(access, &parent, display_path)?;
            }
        }
        let real_path = path::join(&parent, name.as_ref());
        self.check(access, &real_path, display_path)?;
        if let Some(error) = deferred_error {
            return Err(Error::from_io(display_path, error));
        }
        Ok(ResolvedPath { display_path: display_path.to_owned(), real_path, dir, missing, name, meta })
    }
}

/// Follows a path one name at a time, reading links itself.
struct PathResolver<'a> {
    root: &'a Arc<Dir>,
    dir: Arc<Dir>,
    /// Components still to follow, the next one last.
    pending: Vec<OsString>,
    /// Names below `dir` that were not entered. A `..` just removes the last, so it cannot be used to probe what
    /// exists.
    unreached: Vec<OsString>,
    /// Why the first of them was not entered, unless it is just missing or last.
    deferred_error: Option<io::Error>,
    links: usize,
}

impl<'a> PathResolver<'a> {
    fn new(root: &'a Arc<Dir>, from: &Arc<Dir>, path: &Path) -> Self {
        let mut resolver = Self {
            root,
            dir: from.clone(),
            pending: Vec::new(),
            unreached: Vec::new(),
            deferred_error: None,
            links: 0,
        };
        resolver.prepend(path);
        resolver
    }

    fn prepend(&mut self, path: &Path) {
        self.pending.extend(path.iter().rev().filter(|name| *name != ".").map(OsStr::to_owned));
    }

    /// Follows the whole path, and returns the metadata of what is at its end, if anything is. Afterwards the final
    /// name is the last of `unreached`, unless the path leads to the root.
    fn follow(&mut self, final_link: FinalLink) -> io::Result<Option<Meta>> {
        while let Some(name) = self.pending.pop() {
            if name == "/" {
                self.dir = self.root.clone();
            } else if name == ".." {
                self.go_up();
            } else if !self.unreached.is_empty() {
                self.unreached.push(name);
            } else if let Some(meta) = self.step(name, final_link)? {
                return Ok(Some(meta));
            }
        }
        if !self.unreached.is_empty() {
            return Ok(None);
        }
        // The path ended in a directory that was entered, as `a/..` does. Step back out, to name it from its parent.
        let meta = self.dir.stat(".".as_ref());
        if let Some(name) = self.dir.path().file_name().map(OsStr::to_owned) {
            self.go_up();
            self.unreached.push(name);
        }
        match meta {
            Ok(meta) => Ok(Some(meta)),
            Err(error) => {
                self.deferred_error = Some(error);
                Ok(None)
            }
        }
    }

    fn go_up(&mut self) {
        if self.unreached.pop().is_none()
            && let Some(parent) = self.dir.parent()
        {
            self.dir = parent.clone();
        }
        if self.unreached.is_empty() {
            self.deferred_error = None;
        }
    }

    /// Follows one name in `dir`. Returns its metadata if the path ends there.
    fn step(&mut self, name: OsString, final_link: FinalLink) -> io::Result<Option<Meta>> {
        let is_last = self.pending.is_empty();
        let mut not_entered = None;
        if !is_last {
            match self.dir.enter(&name) {
                Ok(dir) => {
                    self.dir = dir;
                    return Ok(None);
                }
                Err(error) => not_entered = Some(error),
            }
        }
        let mut found = None;
        self.deferred_error = match self.dir.stat(&name) {
            Ok(meta) if meta.kind == Kind::Link && (!is_last || final_link == FinalLink::Follow) => {
                match self.follow_link(&name) {
                    Ok(()) => return Ok(None),
                    Err(error) => Some(error),
                }
            }
            Ok(meta) if is_last => {
                found = Some(meta);
                None
            }
            // The directory appeared between `enter` and `stat`, so try again. Counting it as a link bounds the
            // retries.
            Ok(meta) if meta.kind == Kind::Directory && self.links < limits::LINKS => {
                self.links += 1;
                self.pending.push(name);
                return Ok(None);
            }
            Ok(_) => not_entered,
            Err(error) if error.kind() == io::ErrorKind::NotFound => None,
            Err(error) if ConfineError::of(&error) == Some(ConfineError::Reserved) => return Err(error),
            Err(error) => Some(error),
        };
        self.unreached.push(name);
        Ok(found)
    }

    fn follow_link(&mut self, name: &OsStr) -> io::Result<()> {
        self.links += 1;
        if self.links > limits::LINKS {
            return Err(ConfineError::TooManyLinks.into());
        }
        let target = self.dir.read_link(name)?;
        self.prepend(&target);
        Ok(())
    }
}

impl ResolvedPath {
    pub fn require_exists(&self) -> Result<Meta> {
        self.meta.ok_or_else(|| Error::NotFound { path: show(&self.display_path) })
    }

    pub fn kind(&self) -> Option<Kind> {
        self.meta.map(|meta| meta.kind)
    }

    /// Checks that it is a regular file first, because merely opening a device can have an effect.
    pub fn open_file(&self) -> Result<(File, Meta)> {
        if self.require_exists()?.kind != Kind::File {
            return Err(Error::NotAFile { path: show(&self.display_path) });
        }
        self.dir.open_file(&self.name).at(&self.display_path)
    }

    pub fn open_directory(&self) -> Result<Arc<Dir>> {
        self.require_exists()?;
        self.dir.enter(&self.name).at(&self.display_path)
    }

    /// Fails if the file has been written or replaced since `seen`.
    pub fn expect_unchanged(&self, seen: &Meta) -> Result<()> {
        match self.dir.stat(&self.name) {
            Ok(now) if now.stamp == seen.stamp => Ok(()),
            _ => Err(Error::Changed { path: show(&self.display_path) }),
        }
    }

    /// The real paths of the directories that [`ResolvedPath::make_parents`] would make, deepest first.
    pub fn missing_parents(&self) -> impl Iterator<Item = &Path> {
        self.real_path.ancestors().skip(1).take(self.missing.len())
    }

    /// Makes the missing parent directories. The path must have been resolved for writing: only then was the guard
    /// asked about them.
    pub fn make_parents(&mut self) -> Result<()> {
        for name in self.missing.drain(..) {
            self.dir.make_directory(&name, 0o777).at(&self.display_path)?;
            self.dir = self.dir.enter(&name).at(&self.display_path)?;
        }
        Ok(())
    }

    /// Opens the directory at this path, making it if it is missing.
    pub fn make_directory(&mut self, mode: u32) -> Result<Arc<Dir>> {
        if self.meta.is_none() {
            self.make_parents()?;
            self.dir.make_directory(&self.name, mode).at(&self.display_path)?;
        }
        self.dir.enter(&self.name).at(&self.display_path)
    }
}
