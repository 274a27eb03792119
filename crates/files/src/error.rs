//! What can go wrong, in words that tell the caller what to do about it.

use std::{io, path::Path};

use rustix::io::Errno;
use thimble_proto::Reason;

use crate::{Operation, confine::ConfineError, limits, path::show};

pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Paths are those that the caller named, never the places that links led to.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("{path:?} does not exist; list its directory or search with glob to find the right path")]
    NotFound { path: String },
    #[error("there is no mark named {name:?}; set one with Mark before making changes")]
    NoSuchMark { name: String },
    #[error("{path:?} already exists; choose another path, or ask to replace it")]
    AlreadyExists { path: String },
    #[error("the policy does not let you {access} {path:?} or the place it leads to; use a path that it allows")]
    Denied { access: Operation, path: String },
    #[error("the policy protects something inside {path:?}, so nothing was changed; name its entries one by one")]
    DeniedInside { path: String },
    #[error("{path:?} leads into /proc or the daemon's own state, which the file API never opens; use another path")]
    Reserved { path: String },
    #[error("the archive's entry {path:?} would land outside the directory; use relative paths that stay inside it")]
    Escapes { path: String },
    #[error("{path:?} is not a regular file; stat it to see what it is, and list it if it is a directory")]
    NotAFile { path: String },
    #[error("{path:?} needs a directory where there is something else; stat the path and its parents")]
    NotADirectory { path: String },
    #[error("{path:?} is a directory that is not empty; delete it recursively if all that it holds should go")]
    DirectoryNotEmpty { path: String },
    #[error("{0}")]
    Invalid(String),
    #[error("{path:?} has changed: its hash is {actual}, not {expected}; read it again and redo the change")]
    HashMismatch { path: String, expected: String, actual: String },
    #[error("the text to replace is not in {path:?}; read the file and copy the text exactly, with its indentation")]
    NoMatch { path: String },
    #[error("the text to replace occurs {count} times in {path:?}; include more lines around it, or set replace_all")]
    AmbiguousMatch { path: String, count: usize },
    #[error("the patch does not apply to {path:?}: {cause}. Nothing was changed; read the file and make a new patch")]
    PatchFailed { path: String, cause: String },
    #[error("there is no room on the disk to write {path:?}; delete files that you no longer need and try again")]
    DiskFull { path: String },
    #[error("{path:?} is over the limit of {limit} {unit}; work on a smaller part, or use a command")]
    TooLarge { path: String, limit: u64, unit: &'static str },
    #[error("the sandbox's user may not do this to {path:?}: {source}; check its mode and its directory's")]
    PermissionDenied { path: String, source: io::Error },
    #[error("cannot save what is unreadable, nested too deep or has too many entries; fix or delete {path:?}")]
    LeftOut { path: String },
    #[error("the transfer of {path:?} broke off: {source}; try again")]
    Interrupted { path: String, source: io::Error },
    #[error("another process changed {path:?} during the call; try again")]
    Changed { path: String },
    #[error("could not use {path:?}: {source}")]
    Io { path: String, source: io::Error },
}

impl From<Error> for thimble_proto::Refusal {
    fn from(error: Error) -> Self {
        error.reason().because(error.to_string())
    }
}

impl Error {
    pub fn reason(&self) -> Reason {
        match self {
            Self::NotFound { .. } | Self::NoSuchMark { .. } => Reason::FileNotFound,
            Self::AlreadyExists { .. } => Reason::FileExists,
            Self::Denied { .. } | Self::DeniedInside { .. } | Self::Reserved { .. } | Self::Escapes { .. } => {
                Reason::PolicyDenied
            }
            Self::NotAFile { .. } => Reason::NotAFile,
            Self::NotADirectory { .. } => Reason::NotADirectory,
            Self::DirectoryNotEmpty { .. } => Reason::DirectoryNotEmpty,
            Self::Invalid(_) => Reason::InvalidArgument,
            Self::HashMismatch { .. } => Reason::HashMismatch,
            Self::NoMatch { .. } => Reason::NoMatch,
            Self::AmbiguousMatch { .. } => Reason::AmbiguousMatch,
            Self::PatchFailed { .. } => Reason::PatchFailed,
            Self::DiskFull { .. } => Reason::DiskFull,
            Self::TooLarge { .. } => Reason::TooLarge,
            Self::PermissionDenied { .. } | Self::LeftOut { .. } => Reason::FilePermission,
            Self::Interrupted { .. } | Self::Changed { .. } => Reason::Interrupted,
            Self::Io { .. } => Reason::SandboxFault,
        }
    }

    pub(crate) fn too_large(path: &Path, limit: impl TryInto<u64>, unit: &'static str) -> Self {
        Self::TooLarge { path: show(path), limit: limit.try_into().unwrap_or(u64::MAX), unit }
    }

    /// A failure of the caller's reader or writer.
    pub(crate) fn interrupted(path: &Path, source: io::Error) -> Self {
        Self::Interrupted { path: show(path), source }
    }

    /// A failure of the file system.
    pub(crate) fn from_io(at: &Path, source: io::Error) -> Self {
        let path = show(at);
        if let Some(refusal) = ConfineError::of(&source) {
            return match refusal {
                ConfineError::Reserved => Self::Reserved { path },
                ConfineError::NotAFile => Self::NotAFile { path },
                ConfineError::Changed => Self::Changed { path },
                ConfineError::TooDeep => Self::too_large(at, limits::DEPTH, "nested directories"),
                ConfineError::TooWide => Self::too_large(at, limits::DIRECTORY_ENTRIES, "entries in a directory"),
                ConfineError::TooManyLinks => {
                    Self::Invalid(format!("{path:?} leads through too many links; look for a loop with stat"))
                }
            };
        }
        match Errno::from_io_error(&source) {
            Some(Errno::NOENT) => Self::NotFound { path },
            Some(Errno::EXIST) => Self::AlreadyExists { path },
            Some(Errno::ISDIR) => Self::NotAFile { path },
            Some(Errno::NOTDIR) => Self::NotADirectory { path },
            Some(Errno::NOTEMPTY) => Self::DirectoryNotEmpty { path },
            Some(Errno::NOSPC | Errno::DQUOT) => Self::DiskFull { path },
            Some(Errno::ACCESS | Errno::PERM | Errno::ROFS) => Self::PermissionDenied { path, source },
            Some(Errno::NAMETOOLONG) => Self::Invalid(format!("a name in {path:?} is too long; use a shorter one")),
            _ => Self::Io { path, source },
        }
    }
}

/// Adds `.at(path)`, which turns the error of a file system call into an [`Error`] that names the path.
pub(crate) trait At<T> {
    fn at(self, path: &Path) -> Result<T>;
}

impl<T, E: Into<io::Error>> At<T> for Result<T, E> {
    fn at(self, path: &Path) -> Result<T> {
        self.map_err(|source| Error::from_io(path, source.into()))
    }
}
