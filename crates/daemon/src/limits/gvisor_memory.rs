//! Memory under gVisor, which enforces no limit and has no OOM killer. The node holds the pod as a whole to its limit,
//! gVisor's own memory included, and kills all of it.

use std::{
    fs::{self, File},
    io,
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
};

use rustix::process::Pid;

use super::{
    open_files,
    procfs::{self, field, proc_file, reread},
};
use crate::{sys, threads};

/// What gVisor itself takes for each process and thread, and shows nowhere. These are rounded up from the growth of a
/// pod's cgroup under systrap, its default platform, with room for what a look at the process in /proc takes. The first
/// container's limit covers what an idle sandbox takes.
const PROCESS_OVERHEAD: u64 = 512 << 10;
const THREAD_OVERHEAD: u64 = 96 << 10;
/// gVisor counts memory as resident in pieces of this size, so each thread's stack seems to take one.
const RESIDENT_PIECE: u64 = 2 << 20;
/// Up to this much of a process's resident memory is taken for its program and libraries, which are only cached.
const PROGRAM_BYTES: u64 = 16 << 20;
/// A command that holds less is not killed: it may be the one that cleans up.
pub const SMALL_COMMAND: u64 = 4 << 20;
/// gVisor lets this grow to half of the node's memory. Container runtimes on Linux stop it at 64 MiB.
const SHARED_MEMORY: &str = "/dev/shm";

pub(super) struct Usage {
    /// Tells memory with no file behind it from caches, but only for the pod as a whole.
    meminfo: File,
    /// The container's memory, caches included. It is there if gVisor mounts its stand-in for a cgroup.
    container: Option<File>,
}

impl Usage {
    pub fn open() -> io::Result<Self> {
        Ok(Self {
            meminfo: File::open("/proc/meminfo")?,
            container: File::open("/sys/fs/cgroup/memory/memory.usage_in_bytes").ok(),
        })
    }

    pub fn used_bytes(&self) -> Option<u64> {
        // Unlike Linux's, this field includes shared memory.
        let pod = field(&reread(&self.meminfo)?, "AnonPages:")? * 1024;
        let container = self.container.as_ref().and_then(|file| reread(file)?.trim().parse().ok());
        // Each figure counts more than the commands hold, so the lower is the nearer.
        let held = pod.min(container.unwrap_or(u64::MAX));
        let processes = procfs::pids().count() as u64;
        let threads = sys::thread_count().saturating_sub(threads::own_count());
        Some(held + processes * PROCESS_OVERHEAD + threads * THREAD_OVERHEAD)
    }
}

/// Makes a function that tells about how many bytes a process holds.
pub fn meter() -> impl Fn(Pid) -> Option<u64> {
    // Going through descriptors takes time in which memory keeps filling, so it is done only if it can matter.
    let meminfo = fs::read_to_string("/proc/meminfo").unwrap_or_default();
    let files_matter = field(&meminfo, "Shmem:").is_none_or(|kibibytes| kibibytes * 1024 >= SMALL_COMMAND);
    move |pid| {
        let mut held = estimate(&proc_file(pid, "status")?)?;
        if files_matter {
            held += open_files::written_by(pid, is_in_memory).map(|file| file.size).sum::<u64>();
        }
        Some(held)
    }
}

/// gVisor's `status` has one figure for all resident memory, whatever is behind it.
fn estimate(status: &str) -> Option<u64> {
    let threads = field(status, "Threads:")?;
    let private_size = field(status, "VmData:")? * 1024;
    let resident = field(status, "VmRSS:")? * 1024;
    let without_stacks = resident.saturating_sub(threads.saturating_sub(1) * RESIDENT_PIECE);
    let program = without_stacks.saturating_sub(private_size).min(PROGRAM_BYTES);
    Some(without_stacks - program + PROCESS_OVERHEAD + threads * THREAD_OVERHEAD)
}

fn is_in_memory(path: &Path) -> bool {
    path.starts_with(SHARED_MEMORY) || path.to_string_lossy().trim_start_matches('/').starts_with("memfd:")
}

/// Deletes the files in /dev/shm if together they take more than `bytes`, and says whether any went.
pub fn clear_shared_memory_above(bytes: u64) -> bool {
    let entries = walkdir::WalkDir::new(SHARED_MEMORY).same_file_system(true).into_iter().flatten();
    let mut files = Vec::<PathBuf>::new();
    let mut total = 0;
    for entry in entries.filter(|entry| entry.file_type().is_file()) {
        total += entry.metadata().map_or(0, |found| found.blocks() * 512);
        files.push(entry.into_path());
    }
    total > bytes && files.iter().filter(|path| fs::remove_file(path).is_ok()).count() > 0
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_process_is_charged_for_its_data_and_not_for_its_program_or_untouched_stacks() {
        for (case, resident_mib, private_mib, threads, expected_mib) in [
            ("a small tool", 4, 0, 1, 0),
            ("a hog", 210, 200, 1, 200),
            ("a hog of shared memory", 216, 4, 1, 200),
            ("address space that is only reserved", 20, 4000, 1, 20),
            ("a server with many idle threads", 420, 1600, 201, 39),
            ("threads with small stacks", 100, 100, 1000, 94),
        ] {
            let status =
                format!("VmRSS:\t{} kB\nVmData:\t{} kB\nThreads:\t{threads}\n", resident_mib << 10, private_mib << 10);
            assert_eq!(estimate(&status).map(|bytes| bytes >> 20), Some(expected_mib), "{case}");
        }
    }
}
