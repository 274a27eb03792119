//! How much memory the container has left, from its cgroup or from gVisor.

use std::{
    fs::File,
    io,
    sync::atomic::{AtomicU64, Ordering},
};

use rustix::process::Pid;

use super::{
    gvisor_memory,
    procfs::{field, proc_file, reread},
};
use crate::sys;

/// Left for page tables, the daemon and what a command takes between two checks.
const MIN_MARGIN: u64 = 12 << 20;

struct Cgroup {
    stat: File,
    /// The field of `stat` for memory with no file behind it.
    anonymous_field: &'static str,
    /// Has the count of OOM kills.
    events: File,
}

impl Cgroup {
    fn open_v2() -> Option<Self> {
        Some(Self {
            stat: File::open("/sys/fs/cgroup/memory.stat").ok()?,
            anonymous_field: "anon",
            events: File::open("/sys/fs/cgroup/memory.events").ok()?,
        })
    }

    fn open_v1() -> Option<Self> {
        Some(Self {
            stat: File::open("/sys/fs/cgroup/memory/memory.stat").ok()?,
            anonymous_field: "rss",
            events: File::open("/sys/fs/cgroup/memory/memory.oom_control").ok()?,
        })
    }

    fn used_bytes(&self) -> Option<u64> {
        let stat = reread(&self.stat)?;
        let anonymous = field(&stat, self.anonymous_field)?;
        let shared = field(&stat, "shmem").unwrap_or(0);
        Some(anonymous + shared)
    }

    fn oom_kills(&self) -> Option<u64> {
        let events = reread(&self.events)?;
        field(&events, "oom_kill")
    }
}

enum Source {
    Cgroup(Cgroup),
    Gvisor(gvisor_memory::Usage),
    Unknown,
}

pub struct Memory {
    source: Source,
    limit: AtomicU64,
}

impl Memory {
    pub fn find() -> io::Result<Self> {
        let source = if sys::is_gvisor() {
            Source::Gvisor(gvisor_memory::Usage::open()?)
        } else {
            Cgroup::open_v2().or_else(Cgroup::open_v1).map_or(Source::Unknown, Source::Cgroup)
        };
        Ok(Self { source, limit: AtomicU64::new(u64::MAX) })
    }

    pub fn set_limit(&self, bytes: u64) {
        self.limit.store(bytes, Ordering::Relaxed);
    }

    /// The bytes that commands may still take. Caches do not count, as the kernel takes them back by itself.
    pub fn headroom(&self) -> u64 {
        let used = match &self.source {
            Source::Cgroup(cgroup) => cgroup.used_bytes(),
            Source::Gvisor(usage) => usage.used_bytes(),
            Source::Unknown => None,
        };
        let limit = self.limit.load(Ordering::Relaxed);
        let margin = (limit / 20).max(MIN_MARGIN);
        limit.saturating_sub(margin).saturating_sub(used.unwrap_or(0))
    }

    /// How many processes the kernel has killed for memory.
    pub fn oom_kills(&self) -> u64 {
        match &self.source {
            Source::Cgroup(cgroup) => cgroup.oom_kills().unwrap_or(0),
            Source::Gvisor(_) | Source::Unknown => 0,
        }
    }
}

/// The KiB that a process holds. `None` for a small one, so that a command that clears a full /dev/shm is not killed.
pub fn held_by(pid: Pid) -> Option<u64> {
    let status = proc_file(pid, "status")?;
    let kibibytes = field(&status, "RssAnon:")? + field(&status, "RssShmem:")?;
    (kibibytes > 256).then_some(kibibytes)
}
