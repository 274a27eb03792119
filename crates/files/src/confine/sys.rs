//! What only Linux offers. The CLI packs and unpacks directories on other systems too.

use rustix::fs::{Mode, RawMode};

pub(super) use self::platform::*;

#[allow(clippy::unnecessary_cast, clippy::cast_possible_truncation)] // `RawMode` is narrower on macOS.
pub(super) fn mode(bits: u32) -> Mode {
    Mode::from_raw_mode(bits as RawMode)
}

#[cfg(target_os = "linux")]
mod platform {
    use std::{
        io,
        os::fd::{AsFd, AsRawFd},
        sync::LazyLock,
    };

    use rustix::fs::{OFlags, PROC_SUPER_MAGIC};

    /// Opens a file only to refer to it, which needs no permission on it and has no effect on a device.
    pub const PATH_ONLY: OFlags = OFlags::PATH;
    /// Opens a new file that has no name yet.
    pub const TMPFILE: Option<OFlags> = Some(OFlags::TMPFILE);

    pub fn is_procfs(file: impl AsFd) -> io::Result<bool> {
        Ok(rustix::fs::fstatfs(file)?.f_type == PROC_SUPER_MAGIC)
    }

    /// The directory that has a link for each open descriptor. `None` if procfs is not mounted.
    pub fn descriptor_links() -> Option<&'static str> {
        const LINKS: &str = "/proc/self/fd";
        static MOUNTED: LazyLock<bool> =
            LazyLock::new(|| rustix::fs::statfs(LINKS).is_ok_and(|found| found.f_type == PROC_SUPER_MAGIC));
        MOUNTED.then_some(LINKS)
    }

    pub fn descriptor_path(file: impl AsFd) -> Option<String> {
        descriptor_links().map(|links| format!("{links}/{}", file.as_fd().as_raw_fd()))
    }
}

#[cfg(not(target_os = "linux"))]
#[allow(clippy::unnecessary_wraps)]
mod platform {
    use std::{io, os::fd::AsFd};

    use rustix::fs::OFlags;

    pub const PATH_ONLY: OFlags = OFlags::RDONLY;
    pub const TMPFILE: Option<OFlags> = None;

    pub fn is_procfs(_: impl AsFd) -> io::Result<bool> {
        Ok(false)
    }

    pub fn descriptor_links() -> Option<&'static str> {
        None
    }

    pub fn descriptor_path(_: impl AsFd) -> Option<String> {
        None
    }
}
