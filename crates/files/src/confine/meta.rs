//! What `stat` says about a file, in types that are the same on every platform.

use std::{
    io,
    os::fd::AsFd,
    time::{Duration, SystemTime},
};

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

impl Stamp {
    pub fn changed_at(&self) -> SystemTime {
        SystemTime::UNIX_EPOCH + Duration::from_nanos(self.changed_nanos.try_into().unwrap_or_default())
    }

    /// File times come from a clock that moves in ticks, so a second write within one tick leaves the stamp as it was.
    /// A stamp can be trusted only if its tick had passed before the file was read.
    pub fn is_reliable(&self, read_at: SystemTime) -> bool {
        // A time with no fraction suggests a file system that keeps only seconds.
        let whole_seconds = self.changed_nanos % 1_000_000_000 == 0;
        let longest_tick = if whole_seconds { Duration::from_secs(2) } else { Duration::from_millis(50) };
        self.changed_at() + longest_tick < read_at
    }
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_stamp_is_trusted_only_after_its_tick_has_passed() {
        let stamp_is_reliable = |changed_millis: i64, read_millis| {
            let stamp = Stamp { inode: 1, size: 1, modified_nanos: 0, changed_nanos: changed_millis * 1_000_000 };
            stamp.is_reliable(SystemTime::UNIX_EPOCH + Duration::from_millis(read_millis))
        };
        let cases = [(5001, 5010), (5001, 5100), (5000, 6000), (5000, 7100), (9001, 5000)];
        assert_eq!(cases.map(|(changed, read)| stamp_is_reliable(changed, read)), [false, true, false, true, false]);
    }
}
