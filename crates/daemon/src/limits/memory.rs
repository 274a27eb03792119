//! How much memory the container has left, from its cgroup.

use std::{
    fs::File,
    os::unix::fs::FileExt,
    sync::atomic::{AtomicU64, Ordering},
};

use rustix::process::Pid;

use super::{field, proc_file};

/// For cgroup v2 and v1: the statistics, the field for memory with no file behind it, and the count of kills.
const LAYOUTS: [(&str, &str, &str); 2] = [
    ("/sys/fs/cgroup/memory.stat", "anon", "/sys/fs/cgroup/memory.events"),
    ("/sys/fs/cgroup/memory/memory.stat", "rss", "/sys/fs/cgroup/memory/memory.oom_control"),
];
/// Left for page tables, the daemon and what a command takes between two looks.
const MIN_MARGIN: u64 = 12 << 20;

pub struct Memory {
    cgroup: Option<(File, &'static str, File)>,
    limit: AtomicU64,
}

impl Memory {
    pub fn find() -> Self {
        let open = |(stat, anonymous, events)| Some((File::open(stat).ok()?, anonymous, File::open(events).ok()?));
        Self { cgroup: LAYOUTS.into_iter().find_map(open), limit: AtomicU64::new(u64::MAX) }
    }

    pub fn set_limit(&self, bytes: u64) {
        self.limit.store(bytes, Ordering::Relaxed);
    }

    /// Caches do not count, as the kernel takes them back by itself.
    pub fn headroom(&self) -> u64 {
        let used = self.cgroup.as_ref().and_then(|(stat, anonymous, _)| {
            let stat = reread(stat)?;
            Some(field(&stat, anonymous)? + field(&stat, "shmem").unwrap_or(0))
        });
        let limit = self.limit.load(Ordering::Relaxed);
        limit.saturating_sub((limit / 20).max(MIN_MARGIN)).saturating_sub(used.unwrap_or(0))
    }

    /// How many processes the kernel has killed for memory.
    pub fn kills(&self) -> u64 {
        self.cgroup.as_ref().and_then(|(_, _, events)| field(&reread(events)?, "oom_kill")).unwrap_or(0)
    }
}

/// Small commands weigh nothing, so that one can still clear a full /dev/shm.
pub fn held_by(pid: Pid) -> Option<u64> {
    let status = proc_file(pid, "status")?;
    Some(field(&status, "RssAnon:")? + field(&status, "RssShmem:")?).filter(|&kibibytes| kibibytes > 256)
}

fn reread(file: &File) -> Option<String> {
    let mut buffer = [0; 4096];
    let length = file.read_at(&mut buffer, 0).ok()?;
    Some(String::from_utf8_lossy(&buffer[..length]).into_owned())
}
