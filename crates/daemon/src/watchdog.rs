//! Kills the command that is using up the session's memory or disk, before the kernel or the kubelet kills the whole
//! sandbox for it.

use std::{collections::HashMap, io, sync::Arc, thread, time::Duration};

use rustix::process::{Pid, Signal, kill_process};

use crate::{
    limits::{disk, memory, procfs},
    process::{StopCause, tree},
    sandbox::Sandbox,
    sys,
};

/// Faster than a command can fill memory or a disk.
const BYTES_PER_MILLISECOND: u64 = 4 << 20;

/// Starts one thread that watches memory, and one that watches the disk.
pub fn start(sandbox: &Arc<Sandbox>) -> io::Result<()> {
    let mut last_child_before_exec = None;
    spawn_watcher("memory", sandbox, move |sandbox| {
        kill_child_stopped_before_exec(&mut last_child_before_exec);
        check_memory(sandbox)
    })?;
    spawn_watcher("disk", sandbox, check_disk)
}

/// The main thread is suspended from a child's `clone` until its `execve`, so a command that stops the child there
/// stops the daemon too. Such a child is killed once two checks in a row have seen it.
fn kill_child_stopped_before_exec(last_seen: &mut Option<Pid>) {
    let current = sys::child_before_exec();
    let previous = std::mem::replace(last_seen, current);
    if let Some(pid) = current
        && previous == current
        && procfs::is_stopped(pid)
    {
        let _ = kill_process(pid, Signal::KILL);
    }
}

fn check_memory(sandbox: &Sandbox) -> u64 {
    let headroom = sandbox.memory.headroom();
    if headroom == 0 {
        kill_heaviest_command(sandbox, StopCause::Memory, memory::held_by);
    }
    headroom
}

fn check_disk(sandbox: &Sandbox) -> u64 {
    if sandbox.disk.is_overflowing() {
        let killed_one = kill_heaviest_command(sandbox, StopCause::Disk, disk::write_rate);
        if !killed_one {
            sandbox.processes.notices.add("The sandbox's disk is full. Delete files now, or it may be evicted.".into());
        }
    }
    sandbox.disk.headroom()
}

/// Calls `check` again and again while the daemon has children. `check` returns how many bytes are left under the
/// limit: the fewer there are, the sooner it is called again.
fn spawn_watcher(
    name: &str,
    sandbox: &Arc<Sandbox>,
    mut check: impl FnMut(&Sandbox) -> u64 + Send + 'static,
) -> io::Result<()> {
    let sandbox = sandbox.clone();
    let watcher = move || {
        let mut headroom = 0;
        loop {
            sandbox.children.block_until_any();
            let milliseconds_to_fill = headroom / BYTES_PER_MILLISECOND;
            thread::sleep(Duration::from_millis(milliseconds_to_fill.clamp(10, 250)));
            headroom = check(&sandbox);
        }
    };
    thread::Builder::new().name(name.to_owned()).spawn(watcher).map(drop)
}

/// Kills the command whose processes have the highest `usage_of` in sum, and says whether there was one.
fn kill_heaviest_command(sandbox: &Sandbox, cause: StopCause, usage_of: fn(Pid) -> Option<u64>) -> bool {
    let mut usage_by_tag = HashMap::<u64, u64>::new();
    for (tag, usage) in tree::all().filter_map(|pid| sys::tag_of(pid).zip(usage_of(pid))) {
        *usage_by_tag.entry(tag).or_default() += usage;
    }
    let heaviest = usage_by_tag.into_iter().filter(|&(_, usage)| usage > 0).max_by_key(|&(_, usage)| usage);
    let Some((tag, _)) = heaviest else { return false };
    sandbox.processes.record_kill(tag, cause);
    // What it held takes a moment to be freed. Without the wait, the next check would kill another command for it.
    tree::kill_and_wait(tag);
    true
}
