//! Following a path to its real location, and asking the guard about it.

use std::{
    ffi::{OsStr, OsString},
    fs::File,
    io,
    path::{Path, PathBuf},
    sync::Arc,
};

use rustix::io::Errno;

use super::{Dir, Identity, Kind, Meta, Refusal};
use crate::{
    Error, Guard, Operation, Result, Unrestricted,
    error::At,
    limits,
    path::{self, show},
};

/// What to do with a link at the end of a path.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Last {
    Follow,
    Keep,
}

/// The file system as one call may see it.
pub(crate) struct Scope<'a> {
    guard: &'a dyn Guard,
    root: Arc<Dir>,
    fenced_path: Option<&'a Path>,
}

/// A location that the guard has allowed.
pub(crate) struct Place {
    /// The path as the caller knows it, for messages.
    pub shown: PathBuf,
    pub real: PathBuf,
    /// The deepest directory on the way that exists.
    pub dir: Arc<Dir>,
    /// The directories between `dir` and `name`, which do not.
    missing: Vec<OsString>,
    pub name: OsString,
    /// What was there when the path was followed.
    pub meta: Option<Meta>,
}

impl<'a> Scope<'a> {
    /// The fenced directory is refused both by its path and by its identity, which a rename does not change.
    pub fn new(guard: &'a dyn Guard, fenced_path: Option<&'a Path>, fence: Option<Identity>) -> Result<Self> {
        Ok(Self { guard, root: Dir::root(fence).at(Path::new("/"))?, fenced_path })
    }

    pub fn unrestricted() -> Result<Self> {
        Self::new(&Unrestricted, None, None)
    }

    pub fn allows(&self, access: Operation, real: &Path) -> bool {
        !self.is_fenced(real) && self.guard.allows(access, real)
    }

    fn is_fenced(&self, real: &Path) -> bool {
        self.fenced_path.is_some_and(|fenced| real.starts_with(fenced))
    }

    pub fn check(&self, access: Operation, real: &Path, shown: &Path) -> Result<()> {
        if self.is_fenced(real) {
            Err(Error::Reserved { path: show(shown) })
        } else if self.guard.allows(access, real) {
            Ok(())
        } else {
            Err(Error::Denied { access, path: show(shown) })
        }
    }

    pub fn reserve(&self, bytes: usize) -> io::Result<()> {
        if self.guard.reserve(bytes as u64) { Ok(()) } else { Err(Errno::NOSPC.into()) }
    }

    pub fn resolve(&self, path: &Path, last: Last, access: Operation) -> Result<Place> {
        self.resolve_as(path, path, last, access)
    }

    /// Errors name `shown` instead of `path`.
    pub fn resolve_as(&self, path: &Path, shown: &Path, last: Last, access: Operation) -> Result<Place> {
        self.resolve_in(&self.root, path, shown, last, access)
    }

    /// Whatever stood in the way is reported only once the guard has allowed the location, so that a denied path gives
    /// the same answer whether or not it exists.
    pub fn resolve_in(
        &self,
        from: &Arc<Dir>,
        path: &Path,
        shown: &Path,
        last: Last,
        access: Operation,
    ) -> Result<Place> {
        let mut trail = Trail::new(&self.root, from, path);
        let meta = trail.follow(last).at(shown)?;
        let Trail { dir, unreached: mut missing, obstacle, .. } = trail;
        let name = missing.pop().unwrap_or_else(|| ".".into());
        let mut parent = dir.path().to_owned();
        for directory in &missing {
            parent.push(directory);
            if access == Operation::Write {
                self.check(access, &parent, shown)?;
            }
        }
        let real = path::join(&parent, name.as_ref());
        self.check(access, &real, shown)?;
        obstacle.map_or(Ok(()), Err).at(shown)?;
        Ok(Place { shown: shown.to_owned(), real, dir, missing, name, meta })
    }
}

/// A path partly followed.
struct Trail<'a> {
    root: &'a Arc<Dir>,
    dir: Arc<Dir>,
    /// Components still to follow, the next one last.
    pending: Vec<OsString>,
    /// Names below `dir` that were not entered. A `..` takes one back, so that it cannot probe what exists.
    unreached: Vec<OsString>,
    /// Why the first of them was not entered, unless it is just missing or last.
    obstacle: Option<io::Error>,
    links: usize,
}

impl<'a> Trail<'a> {
    fn new(root: &'a Arc<Dir>, from: &Arc<Dir>, path: &Path) -> Self {
        let mut trail =
            Self { root, dir: from.clone(), pending: Vec::new(), unreached: Vec::new(), obstacle: None, links: 0 };
        trail.prepend(path);
        trail
    }

    fn prepend(&mut self, path: &Path) {
        self.pending.extend(path.iter().rev().filter(|name| *name != ".").map(OsStr::to_owned));
    }

    /// Ends with the final name last in `unreached`, unless the path leads to the root. Returns what has that name.
    fn follow(&mut self, last: Last) -> io::Result<Option<Meta>> {
        while let Some(name) = self.pending.pop() {
            if name == "/" {
                self.dir = self.root.clone();
            } else if name == ".." {
                self.go_up();
            } else if !self.unreached.is_empty() {
                self.unreached.push(name);
            } else if let Some(meta) = self.step(name, last)? {
                return Ok(Some(meta));
            }
        }
        if !self.unreached.is_empty() {
            return Ok(None);
        }
        let meta = self.dir.stat(".".as_ref());
        if let Some(name) = self.dir.path().file_name().map(OsStr::to_owned) {
            self.go_up();
            self.unreached.push(name);
        }
        Ok(meta.map_err(|error| self.obstacle = Some(error)).ok())
    }

    fn go_up(&mut self) {
        if self.unreached.pop().is_none()
            && let Some(parent) = self.dir.parent()
        {
            self.dir = parent.clone();
        }
        if self.unreached.is_empty() {
            self.obstacle = None;
        }
    }

    /// Takes one name in `dir`. Returns what it stands for if the path ends there.
    fn step(&mut self, name: OsString, last: Last) -> io::Result<Option<Meta>> {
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
        self.obstacle = match self.dir.stat(&name) {
            Ok(meta) if meta.kind == Kind::Link && (!is_last || last == Last::Follow) => match self.take_link(&name) {
                Ok(()) => return Ok(None),
                Err(error) => Some(error),
            },
            Ok(meta) if is_last => {
                found = Some(meta);
                None
            }
            // Another call made the directory between the two looks. Counting it as a link bounds the retries.
            Ok(meta) if meta.kind == Kind::Directory && self.links < limits::LINKS => {
                self.links += 1;
                self.pending.push(name);
                return Ok(None);
            }
            Ok(_) => not_entered,
            Err(error) if error.kind() == io::ErrorKind::NotFound => None,
            Err(error) if Refusal::of(&error) == Some(Refusal::Reserved) => return Err(error),
            Err(error) => Some(error),
        };
        self.unreached.push(name);
        Ok(found)
    }

    fn take_link(&mut self, name: &OsStr) -> io::Result<()> {
        self.links += 1;
        if self.links > limits::LINKS {
            return Err(Refusal::TooManyLinks.into());
        }
        let target = self.dir.read_link(name)?;
        self.prepend(&target);
        Ok(())
    }
}

impl Place {
    pub fn existing(&self) -> Result<Meta> {
        self.meta.ok_or_else(|| Error::NotFound { path: show(&self.shown) })
    }

    pub fn kind(&self) -> Option<Kind> {
        self.meta.map(|meta| meta.kind)
    }

    /// Looks before it opens, because merely opening a device can have an effect.
    pub fn open_file(&self) -> Result<(File, Meta)> {
        if self.existing()?.kind != Kind::File {
            return Err(Error::NotAFile { path: show(&self.shown) });
        }
        self.dir.open_file(&self.name).at(&self.shown)
    }

    pub fn open_directory(&self) -> Result<Arc<Dir>> {
        self.existing()?;
        self.dir.enter(&self.name).at(&self.shown)
    }

    /// Fails if the file has been written or replaced since `seen`.
    pub fn expect_unchanged(&self, seen: &Meta) -> Result<()> {
        match self.dir.stat(&self.name) {
            Ok(now) if now.stamp == seen.stamp => Ok(()),
            _ => Err(Error::Changed { path: show(&self.shown) }),
        }
    }

    /// The real paths of the directories that [`Place::make_parents`] would make, deepest first.
    pub fn missing_parents(&self) -> impl Iterator<Item = &Path> {
        self.real.ancestors().skip(1).take(self.missing.len())
    }

    /// Only for a place that was resolved for writing, which is when the guard is asked about these directories.
    pub fn make_parents(&mut self) -> Result<()> {
        for name in self.missing.drain(..) {
            self.dir.make_directory(&name, 0o777).at(&self.shown)?;
            self.dir = self.dir.enter(&name).at(&self.shown)?;
        }
        Ok(())
    }

    /// Opens the directory at this place, making it if it is missing.
    pub fn make_directory(&mut self, mode: u32) -> Result<Arc<Dir>> {
        if self.meta.is_none() {
            self.make_parents()?;
            self.dir.make_directory(&self.name, mode).at(&self.shown)?;
        }
        self.dir.enter(&self.name).at(&self.shown)
    }
}
