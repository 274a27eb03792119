//! How much of its disk the session uses.
//!
//! Only a walk of the volumes can tell. The growth of the node's file system, which one call gives, is an upper bound
//! on the session's, so a walk is needed only when that bound nears the limit.

use std::{
    collections::HashSet,
    fs::{self, Metadata},
    os::unix::fs::MetadataExt,
    path::Path,
    sync::atomic::{AtomicU64, Ordering},
    time::{Duration, Instant},
};

use parking_lot::Mutex;
use rustix::process::Pid;
use thimble_policy::{HOME, WORKSPACE};

use super::procfs::{field, proc_file};
use crate::sys;

const VOLUMES: [&str; 3] = [WORKSPACE, "/tmp", HOME];
/// Deletions by other pods can hide growth, so the bound is trusted only for so long.
const MAX_AGE: Duration = Duration::from_secs(30);
/// Over the limit, commands that write less than this are spared: they may be the ones that clean up.
const TOLERANCE: u64 = 1 << 20;

#[derive(Default)]
pub struct Disk {
    limit: AtomicU64,
    usage: Mutex<Option<Usage>>,
}

struct Usage {
    /// The bytes that the last walk found.
    walked: u64,
    walked_at: Instant,
    walk_took: Duration,
    /// At most this much has been added since the walk.
    growth: u64,
    /// What each volume's file system had free at the last check.
    free: [u64; 3],
}

impl Disk {
    pub fn set_limit(&self, bytes: u64) {
        self.limit.store(bytes, Ordering::Relaxed);
    }

    fn limit(&self) -> u64 {
        self.limit.load(Ordering::Relaxed)
    }

    pub fn headroom(&self) -> u64 {
        let limit = self.limit();
        let used = self.usage.lock().as_ref().map_or(0, Usage::upper_bound);
        limit.saturating_sub(used)
    }

    /// Whether the session is over its limit and still growing.
    pub fn is_overflowing(&self) -> bool {
        let mut usage = self.usage.lock();
        let usage = usage.get_or_insert_with(Usage::measure);
        usage.note_growth();
        let may_be_over = usage.upper_bound() > self.limit() && usage.growth > TOLERANCE;
        let age = usage.walked_at.elapsed();
        // Both waits grow with the time that a walk takes, so that a large tree is not walked without pause.
        let needs_check = may_be_over && age > usage.walk_took * 2;
        let is_stale = age > MAX_AGE + usage.walk_took * 20;
        if !needs_check && !is_stale {
            return false;
        }
        let before = usage.walked;
        *usage = Usage::measure();
        usage.walked > self.limit() && usage.walked > before.saturating_add(TOLERANCE / 2)
    }

    /// Whether the session is over its limit at this moment.
    pub fn is_over_limit(&self) -> bool {
        let usage = Usage::measure();
        usage.walked > self.limit()
    }

    /// Whether the daemon itself may write so many more bytes.
    pub fn reserve(&self, bytes: u64) -> bool {
        let mut usage = self.usage.lock();
        let usage = usage.get_or_insert_with(Usage::measure);
        if usage.upper_bound().saturating_add(bytes) > self.limit() {
            *usage = Usage::measure();
        }
        let fits = usage.upper_bound().saturating_add(bytes) <= self.limit();
        if fits {
            usage.growth += bytes;
        }
        fits
    }
}

impl Usage {
    fn measure() -> Self {
        let begun = Instant::now();
        let free = free_bytes();
        // A file with several hard links counts once.
        let mut seen_inodes = HashSet::new();
        let entries = VOLUMES.iter().flat_map(|volume| walkdir::WalkDir::new(volume).same_file_system(true));
        let walked = entries
            .filter_map(|entry| entry.ok()?.metadata().ok())
            .chain(unfinished_uploads())
            .filter(|found| found.is_dir() || found.nlink() <= 1 || seen_inodes.insert((found.dev(), found.ino())))
            .map(|found| bytes_on_disk(&found))
            .sum();
        Self { walked, walked_at: Instant::now(), walk_took: begun.elapsed(), growth: 0, free }
    }

    fn upper_bound(&self) -> u64 {
        self.walked + self.growth
    }

    fn note_growth(&mut self) {
        let before = std::mem::replace(&mut self.free, free_bytes());
        for (free_before, free_now) in before.into_iter().zip(self.free) {
            self.growth += free_before.saturating_sub(free_now);
        }
    }
}

fn bytes_on_disk(file: &Metadata) -> u64 {
    let bytes = file.blocks() * 512;
    // gVisor works the blocks out from the length, but the node gives even the smallest file a whole one of its own.
    if sys::is_gvisor() { bytes.next_multiple_of(4096) } else { bytes }
}

/// An upload has no name until it is complete, so a walk misses it. It is found among the open descriptors.
fn unfinished_uploads() -> impl Iterator<Item = Metadata> {
    let descriptors = fs::read_dir("/proc/self/fd").into_iter().flatten().flatten().map(|entry| entry.path());
    descriptors
        .filter(|link| fs::read_link(link).is_ok_and(|path| is_on_volume(&path)))
        .filter_map(|link| fs::metadata(link).ok().filter(|found| found.nlink() == 0))
}

/// Whether a file there counts against the limit.
pub fn is_on_volume(path: &Path) -> bool {
    VOLUMES.iter().any(|volume| path.starts_with(volume))
}

fn free_bytes() -> [u64; 3] {
    VOLUMES.map(|volume| rustix::fs::statvfs(volume).map_or(0, |found| found.f_bfree * found.f_frsize))
}

/// Bytes per clock tick over a process's life, so that a quiet old server is not taken for the one filling the disk.
pub fn write_rate(pid: Pid) -> Option<u64> {
    let written = field(&proc_file(pid, "io")?, "write_bytes:")?;
    if written <= TOLERANCE / 2 {
        return None;
    }
    let stat = proc_file(pid, "stat")?;
    // The program's name, in parentheses, may hold spaces. `starttime` is the twentieth field after it.
    let (_, after_name) = stat.rsplit_once(')')?;
    let start_tick: u64 = after_name.split_whitespace().nth(19)?.parse().ok()?;
    let uptime_seconds = rustix::time::clock_gettime(rustix::time::ClockId::Boottime).tv_sec.unsigned_abs() + 1;
    let current_tick = uptime_seconds * rustix::param::clock_ticks_per_second();
    let age_in_ticks = current_tick.saturating_sub(start_tick).max(1);
    Some(1 + written / age_in_ticks)
}
