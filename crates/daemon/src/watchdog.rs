//! Kills the command that is using up the session's memory or disk, before the kernel or the kubelet kills the whole
//! sandbox for it.

use std::{
    collections::HashMap,
    io,
    sync::Arc,
    thread,
    time::{Duration, Instant, SystemTime},
};

use rustix::process::{Pid, Signal, kill_process};

use crate::{
    limits::{
        disk, gvisor_memory, memory,
        open_files::{self, Growth},
        procfs,
    },
    process::{StopCause, tree},
    sandbox::Sandbox,
    sys,
};

/// Faster than a command can fill memory or a disk.
const BYTES_PER_MILLISECOND: u64 = 4 << 20;
/// How long open files are watched to see whose are growing. With many processes, the fewest looks take longer.
const WATCH_TIME: Duration = Duration::from_millis(100);
const MIN_LOOKS: usize = 3;
const BETWEEN_LOOKS: Duration = Duration::from_millis(5);
/// A command whose files grow by less in that time is spared: it is only keeping a log.
const MIN_GROWTH: u64 = 16 << 10;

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
        if sys::is_gvisor() {
            free_memory_under_gvisor(sandbox);
        } else {
            kill_heaviest_command(sandbox, StopCause::Memory, sum_by_tag(memory::held_by));
        }
    }
    headroom
}

/// Files in /dev/shm outlive their writer. If they hold most, killing one command after another frees nothing.
fn free_memory_under_gvisor(sandbox: &Sandbox) {
    let mut held = sum_by_tag(gvisor_memory::meter());
    held.retain(|_, bytes| *bytes >= gvisor_memory::SMALL_COMMAND);
    let most = held.values().copied().max().unwrap_or(gvisor_memory::SMALL_COMMAND);
    if gvisor_memory::clear_shared_memory_above(most) {
        sandbox
            .processes
            .notices
            .add("The files in /dev/shm were deleted because the sandbox ran out of memory.".into());
    } else {
        kill_heaviest_command(sandbox, StopCause::Memory, held);
    }
}

fn check_disk(sandbox: &Sandbox) -> u64 {
    if sandbox.disk.is_overflowing() {
        stop_fastest_writer(sandbox);
    }
    sandbox.disk.headroom()
}

fn stop_fastest_writer(sandbox: &Sandbox) {
    let writers = if sys::is_gvisor() {
        let growth = file_growth_by_tag();
        // That took a while, in which one command may have made room and another begun to use it.
        if !sandbox.disk.is_over_limit() {
            return;
        }
        growth
    } else {
        sum_by_tag(disk::write_rate)
    };
    let killed_one = kill_heaviest_command(sandbox, StopCause::Disk, writers);
    if !killed_one {
        sandbox.processes.notices.add("The sandbox's disk is full. Delete files now, or it may be evicted.".into());
    }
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

/// The sum of `usage_of` over the processes of each command.
fn sum_by_tag(usage_of: impl Fn(Pid) -> Option<u64>) -> HashMap<u64, u64> {
    let mut usage_by_tag = HashMap::<u64, u64>::new();
    for (tag, usage) in tree::all().filter_map(|pid| sys::tag_of(pid).zip(usage_of(pid))) {
        *usage_by_tag.entry(tag).or_default() += usage;
    }
    usage_by_tag
}

/// Watches for a moment how much each command adds to the files that it has open.
fn file_growth_by_tag() -> HashMap<u64, u64> {
    let mut growth = Growth::new(SystemTime::now());
    let begun = Instant::now();
    let mut looks = 0;
    while looks < MIN_LOOKS || begun.elapsed() < WATCH_TIME {
        looks += 1;
        let tagged = tree::all().filter_map(|pid| Some((sys::tag_of(pid)?, pid)));
        growth.look(
            tagged.flat_map(|(tag, pid)| open_files::written_by(pid, disk::is_on_volume).map(move |file| (tag, file))),
        );
        thread::sleep(BETWEEN_LOOKS);
    }
    growth.by_tag.retain(|_, bytes| *bytes >= MIN_GROWTH);
    growth.by_tag
}

/// Kills the command with the highest usage, and says whether there was one.
fn kill_heaviest_command(sandbox: &Sandbox, cause: StopCause, usage_by_tag: HashMap<u64, u64>) -> bool {
    let heaviest = usage_by_tag.into_iter().filter(|&(_, usage)| usage > 0).max_by_key(|&(_, usage)| usage);
    let Some((tag, _)) = heaviest else { return false };
    sandbox.processes.record_kill(tag, cause);
    // What it held takes a moment to be freed. Without the wait, the next check would kill another command for it.
    tree::kill_and_wait(tag);
    true
}
