//! An open directory, and everything that can be done to one name in it.

use std::{
    ffi::{OsStr, OsString},
    fs::{self, File},
    io,
    os::{
        fd::OwnedFd,
        unix::{
            ffi::{OsStrExt, OsStringExt},
            fs::DirBuilderExt,
        },
    },
    path::{Path, PathBuf},
    sync::Arc,
};

use rustix::{
    fs::{AtFlags, CWD, FileType, Mode, OFlags, RenameFlags, Timespec, Timestamps, UTIME_OMIT},
    io::Errno,
};

use super::{Identity, IfExists, Kind, Meta, sys};
use crate::limits;

/// A failure that has no error number. It travels inside an [`io::Error`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{self:?}")]
pub(crate) enum ConfineError {
    Reserved,
    NotAFile,
    Changed,
    TooDeep,
    TooWide,
    TooManyLinks,
}

impl ConfineError {
    pub fn of(error: &io::Error) -> Option<Self> {
        error.get_ref()?.downcast_ref().copied()
    }
}

impl From<ConfineError> for io::Error {
    fn from(refusal: ConfineError) -> Self {
        Self::other(refusal)
    }
}

/// An open directory. It is never on procfs and never the reserved directory, which holds the daemon's own state:
/// [`Dir::enter`] refuses both.
pub(crate) struct Dir {
    fd: OwnedFd,
    path: PathBuf,
    identity: Identity,
    /// `..` is answered from here, since the kernel's answer changes when the directory is moved.
    parent: Option<Arc<Dir>>,
    depth: usize,
    reserved_identity: Option<Identity>,
}

impl Dir {
    pub(super) fn root(reserved_identity: Option<Identity>) -> io::Result<Arc<Self>> {
        Self::open_trusted("/".into(), reserved_identity)
    }

    /// Opens a directory of the daemon's own, making it if need be.
    pub fn make_private(path: &Path) -> io::Result<Arc<Self>> {
        fs::DirBuilder::new().recursive(true).mode(0o700).create(path)?;
        Self::open_trusted(fs::canonicalize(path)?, None)
    }

    fn open_trusted(path: PathBuf, reserved_identity: Option<Identity>) -> io::Result<Arc<Self>> {
        let fd = rustix::fs::open(&path, sys::PATH_ONLY | OFlags::DIRECTORY | OFlags::CLOEXEC, Mode::empty())?;
        let identity = Meta::of(&fd)?.identity;
        Ok(Arc::new(Self { fd, path, identity, parent: None, depth: 0, reserved_identity }))
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    pub fn identity(&self) -> Identity {
        self.identity
    }

    pub fn parent(&self) -> Option<&Arc<Self>> {
        self.parent.as_ref()
    }

    pub fn enter(self: &Arc<Self>, name: &OsStr) -> io::Result<Arc<Self>> {
        if self.depth >= limits::DEPTH {
            return Err(ConfineError::TooDeep.into());
        }
        let (fd, meta) = self.open(name, sys::PATH_ONLY | OFlags::DIRECTORY)?;
        Ok(Arc::new(Self {
            fd,
            path: crate::path::join(&self.path, name.as_ref()),
            identity: meta.identity,
            parent: Some(self.clone()),
            depth: self.depth + 1,
            reserved_identity: self.reserved_identity,
        }))
    }

    /// Never follows a link and never waits, as opening a FIFO or a leased file otherwise would.
    fn open(&self, name: &OsStr, flags: OFlags) -> io::Result<(OwnedFd, Meta)> {
        let flags = flags | OFlags::NOFOLLOW | OFlags::NONBLOCK | OFlags::NOCTTY | OFlags::CLOEXEC;
        let fd = rustix::fs::openat(&self.fd, name, flags, Mode::empty()).map_err(|errno| match errno {
            Errno::LOOP => ConfineError::Changed.into(),
            Errno::NXIO => ConfineError::NotAFile.into(),
            errno => io::Error::from(errno),
        })?;
        let meta = Meta::of(&fd)?;
        let crosses_mount = meta.identity.device != self.identity.device;
        if self.reserved_identity == Some(meta.identity) || (crosses_mount && sys::is_procfs(&fd)?) {
            return Err(ConfineError::Reserved.into());
        }
        Ok((fd, meta))
    }

    fn open_regular(&self, name: &OsStr, flags: OFlags) -> io::Result<(File, Meta)> {
        match self.open(name, flags)? {
            (fd, meta) if meta.kind == Kind::File => Ok((fd.into(), meta)),
            _ => Err(ConfineError::NotAFile.into()),
        }
    }

    pub fn open_file(&self, name: &OsStr) -> io::Result<(File, Meta)> {
        self.open_regular(name, OFlags::RDONLY)
    }

    pub fn open_to_append(&self, name: &OsStr) -> io::Result<(File, Meta)> {
        self.open_regular(name, OFlags::WRONLY | OFlags::APPEND)
    }

    /// Fails if anything has the name, even a link that leads nowhere.
    pub fn create_file(&self, name: &OsStr, mode: u32) -> io::Result<File> {
        let flags = OFlags::RDWR | OFlags::CREATE | OFlags::EXCL | OFlags::CLOEXEC;
        Ok(rustix::fs::openat(&self.fd, name, flags, sys::mode(mode))?.into())
    }

    /// Creates a file with `O_TMPFILE`, which vanishes unless [`Dir::name_file`] gives it a name. `None` where the
    /// system cannot do that.
    pub(super) fn create_unnamed(&self, mode: u32) -> Option<File> {
        // Giving it a name later needs `/proc/self/fd`.
        sys::descriptor_links()?;
        let flags = sys::TMPFILE? | OFlags::RDWR | OFlags::CLOEXEC;
        rustix::fs::openat(&self.fd, ".", flags, sys::mode(mode)).ok().map(File::from)
    }

    pub(super) fn name_file(&self, file: &File, name: &OsStr) -> io::Result<()> {
        let source = sys::descriptor_path(file).ok_or(Errno::NOSYS)?;
        Ok(rustix::fs::linkat(CWD, source, &self.fd, name, AtFlags::SYMLINK_FOLLOW)?)
    }

    pub fn stat(&self, name: &OsStr) -> io::Result<Meta> {
        let meta = Meta::from(rustix::fs::statat(&self.fd, name, AtFlags::SYMLINK_NOFOLLOW)?);
        let crosses_mount = meta.kind == Kind::Directory && meta.identity.device != self.identity.device;
        let on_procfs = || {
            self.open(name, sys::PATH_ONLY).is_err_and(|error| ConfineError::of(&error) == Some(ConfineError::Reserved))
        };
        if self.reserved_identity == Some(meta.identity) || (crosses_mount && on_procfs()) {
            return Err(ConfineError::Reserved.into());
        }
        Ok(meta)
    }

    pub fn read_link(&self, name: &OsStr) -> io::Result<PathBuf> {
        match rustix::fs::readlinkat(&self.fd, name, Vec::new()) {
            Ok(target) => Ok(OsString::from_vec(target.into_bytes()).into()),
            Err(Errno::INVAL) => Err(ConfineError::Changed.into()),
            Err(errno) => Err(errno.into()),
        }
    }

    /// Sorted by name.
    pub fn entries(&self) -> io::Result<Vec<(OsString, Kind)>> {
        let flags = OFlags::RDONLY | OFlags::DIRECTORY | OFlags::CLOEXEC;
        let mut entries = Vec::new();
        let readable = rustix::fs::openat(&self.fd, ".", flags, Mode::empty())?;
        for entry in rustix::fs::Dir::new(readable)? {
            let entry = entry?;
            let name = OsStr::from_bytes(entry.file_name().to_bytes());
            if name == "." || name == ".." {
                continue;
            }
            if entries.len() == limits::DIRECTORY_ENTRIES {
                return Err(ConfineError::TooWide.into());
            }
            let kind = match entry.file_type() {
                FileType::Unknown => self.stat(name).map_or(Kind::Other, |meta| meta.kind),
                known => known.into(),
            };
            entries.push((name.to_owned(), kind));
        }
        entries.sort_unstable_by(|(left, _), (right, _)| left.cmp(right));
        Ok(entries)
    }

    /// Returns false if something had the name already.
    pub fn make_directory(&self, name: &OsStr, mode: u32) -> io::Result<bool> {
        match rustix::fs::mkdirat(&self.fd, name, sys::mode(mode)) {
            Ok(()) => Ok(true),
            Err(Errno::EXIST) => Ok(false),
            Err(errno) => Err(errno.into()),
        }
    }

    pub fn make_link(&self, name: &OsStr, target: &Path) -> io::Result<()> {
        Ok(rustix::fs::symlinkat(target, &self.fd, name)?)
    }

    pub fn hard_link(&self, name: &OsStr, to: &Self, second_name: &OsStr) -> io::Result<()> {
        Ok(rustix::fs::linkat(&self.fd, name, &to.fd, second_name, AtFlags::empty())?)
    }

    /// `fchmodat` would follow a link, so this goes through a descriptor.
    pub fn set_mode(&self, name: &OsStr, mode: u32) -> io::Result<()> {
        let (fd, meta) = self.open(name, sys::PATH_ONLY)?;
        match (meta.kind, sys::descriptor_path(&fd)) {
            (Kind::Link, _) => Err(ConfineError::Changed.into()),
            (Kind::Other, _) => Err(ConfineError::NotAFile.into()),
            (_, Some(path)) => Ok(rustix::fs::chmod(path, sys::mode(mode))?),
            (_, None) => {
                let (readable, _) = self.open(name, OFlags::RDONLY)?;
                Ok(rustix::fs::fchmod(readable, sys::mode(mode))?)
            }
        }
    }

    /// Of a link, this sets the link's own time.
    pub fn set_modified(&self, name: &OsStr, nanos: i64) -> io::Result<()> {
        Ok(rustix::fs::utimensat(&self.fd, name, &modified_at(nanos), AtFlags::SYMLINK_NOFOLLOW)?)
    }

    pub fn remove(&self, name: &OsStr, kind: Kind) -> io::Result<()> {
        let flags = if kind == Kind::Directory { AtFlags::REMOVEDIR } else { AtFlags::empty() };
        Ok(rustix::fs::unlinkat(&self.fd, name, flags)?)
    }

    pub fn rename(&self, name: &OsStr, to: &Self, new_name: &OsStr, if_exists: IfExists) -> io::Result<()> {
        if if_exists == IfExists::Fail {
            match rustix::fs::renameat_with(&self.fd, name, &to.fd, new_name, RenameFlags::NOREPLACE) {
                // Not every file system has the flag.
                Err(Errno::INVAL | Errno::NOSYS) if to.stat(new_name).is_ok() => return Err(Errno::EXIST.into()),
                Err(Errno::INVAL | Errno::NOSYS) => {}
                outcome => return Ok(outcome?),
            }
        }
        Ok(rustix::fs::renameat(&self.fd, name, &to.fd, new_name)?)
    }
}

pub(crate) fn set_modified(file: &File, nanos: i64) -> io::Result<()> {
    Ok(rustix::fs::futimens(file, &modified_at(nanos))?)
}

fn modified_at(nanos: i64) -> Timestamps {
    Timestamps {
        last_access: Timespec { tv_sec: 0, tv_nsec: UTIME_OMIT },
        last_modification: Timespec {
            tv_sec: nanos.div_euclid(1_000_000_000),
            tv_nsec: nanos.rem_euclid(1_000_000_000),
        },
    }
}
