//! What `stat` says about a file, in types that are the same on every platform.

use std::{io, os::fd::AsFd};

use rustix::fs::{FileType, Stat};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Kind {
    File,
    Directory,
    Link,
    Other,
}

impl From<FileType> for Kind {
    fn from(kind: FileType) -> Self {
        match kind {
            FileType::RegularFile => Self::File,
            FileType::Directory => Self::Directory,
            FileType::Symlink => Self::Link,
            _ => Self::Other,
        }
    }
}

/// Tells files apart whatever their names.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Identity {
    pub device: u64,
    pub inode: u64,
}

/// The parts of `stat` that change when a file is written or replaced. A second write within one tick of the kernel's
/// clock can leave them the same.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Stamp {
    pub inode: u64,
    pub size: u64,
    pub modified_nanos: i64,
    /// The time of the last change to the inode, which no process can set back.
    pub changed_nanos: i64,
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Meta {
    pub kind: Kind,
    /// Permission bits only.
    pub mode: u32,
    pub identity: Identity,
    pub has_hard_links: bool,
    pub stamp: Stamp,
}

impl Meta {
    pub fn of(file: impl AsFd) -> io::Result<Self> {
        Ok(rustix::fs::fstat(file)?.into())
    }

    pub fn size(&self) -> u64 {
        self.stamp.size
    }
}

impl From<Stat> for Meta {
    // The fields of `Stat` differ in width and sign between platforms.
    #[allow(clippy::unnecessary_cast, clippy::cast_sign_loss, clippy::cast_possible_wrap, clippy::cast_lossless)]
    fn from(stat: Stat) -> Self {
        let nanos = |seconds: i64, nanos: i64| seconds.saturating_mul(1_000_000_000).saturating_add(nanos);
        Self {
            kind: FileType::from_raw_mode(stat.st_mode).into(),
            mode: stat.st_mode as u32 & 0o7777,
            identity: Identity { device: stat.st_dev as u64, inode: stat.st_ino as u64 },
            has_hard_links: stat.st_nlink > 1,
            stamp: Stamp {
                inode: stat.st_ino as u64,
                size: stat.st_size as u64,
                modified_nanos: nanos(stat.st_mtime as i64, stat.st_mtime_nsec as i64),
                changed_nanos: nanos(stat.st_ctime as i64, stat.st_ctime_nsec as i64),
            },
        }
    }
}
