//! The daemon's threads.
//!
//! gVisor lets a command kill PID 1, by the id of any of its threads. A seccomp filter can refuse that only for ids
//! that are known beforehand. So under gVisor the daemon starts all of its threads before any command, and keeps them.

use std::{fs, io, sync::Arc, time::Duration};

use parking_lot::RwLock;
use tokio::runtime::{Builder, Runtime};

use crate::sys;

const BLOCKING_THREADS: usize = 128;
/// The main thread, and those that watch memory and disk.
const STANDING_THREADS: usize = 3;
/// The pod's pause process and first container, which run as the same user.
const OTHER_CONTAINERS: usize = 2;

/// One thread does all spawning and reaping, so a child is always registered before it can be reaped.
pub fn runtime() -> io::Result<Runtime> {
    // On Linux, spare threads count against the session's limit on processes.
    let keep_alive = if sys::is_gvisor() { Duration::from_secs(u32::MAX.into()) } else { Duration::from_millis(200) };
    Builder::new_current_thread()
        .enable_all()
        .max_blocking_threads(BLOCKING_THREADS)
        .thread_keep_alive(keep_alive)
        .build()
}

/// How many threads of the pod's user are Thimble's own, in an idle sandbox.
pub fn own_count() -> u64 {
    // On Linux, one thread watches connections.
    let further = if sys::is_gvisor() { BLOCKING_THREADS } else { 1 };
    (STANDING_THREADS + further + OTHER_CONTAINERS) as u64
}

/// Fills the runtime's pool, and then puts every thread out of the commands' reach. Call it after the watchdog has
/// started. No thread may be started afterwards.
pub fn start_all_and_shield() -> io::Result<()> {
    // Each task holds its thread until the gate opens, so that the next task needs a new one.
    let gate = Arc::new(RwLock::new(()));
    let closed = gate.write();
    for _ in 0..BLOCKING_THREADS {
        let gate = gate.clone();
        tokio::task::spawn_blocking(move || drop(gate.read()));
    }
    drop(closed);

    let mut ids = Vec::<u32>::new();
    for entry in fs::read_dir("/proc/self/task")? {
        ids.push(entry?.file_name().to_string_lossy().parse().map_err(io::Error::other)?);
    }
    // The runtime puts up with a thread that fails to start, and would start it later with an id that is not shielded.
    let expected = STANDING_THREADS + BLOCKING_THREADS;
    if ids.len() != expected {
        return Err(io::Error::other(format!("has {} threads, and must have {expected} under gVisor", ids.len())));
    }
    sys::shield_threads(ids.into_iter().fold(1, u32::max))
}
