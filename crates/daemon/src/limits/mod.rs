//! Holds commands to the session's limits, before the kernel or the kubelet takes the whole sandbox for them.

mod confinement;
mod disk;
mod memory;

use std::{collections::HashMap, io, sync::Arc, thread, time::Duration};

use rustix::process::{Pid, Signal, kill_process};

pub use self::{confinement::Confinement, disk::Disk, memory::Memory};
use crate::{
    process::{Stop, tree},
    sandbox::Sandbox,
    sys,
};

/// Faster than a command can fill memory or a disk.
const BYTES_PER_MILLISECOND: u64 = 4 << 20;

pub fn watch(sandbox: &Arc<Sandbox>) -> io::Result<()> {
    let mut unborn = None;
    repeat("memory", sandbox, move |sandbox| {
        // A child that is still between clone and exec was stopped there by a command, and the daemon with it.
        let (before, now) = (unborn, sys::unborn_child());
        unborn = now;
        if let Some(pid) = now.filter(|&pid| before == Some(pid) && is_stopped(pid)) {
            let _ = kill_process(pid, Signal::KILL);
        }
        let headroom = sandbox.memory.headroom();
        if headroom == 0 {
            stop_worst(sandbox, Stop::Memory, memory::held_by);
        }
        headroom
    })?;
    repeat("disk", sandbox, |sandbox| {
        if sandbox.disk.is_overflowing() && !stop_worst(sandbox, Stop::Disk, disk::write_rate) {
            sandbox.processes.notices.add("The sandbox's disk is full. Delete files now, or it may be evicted.".into());
        }
        sandbox.disk.headroom()
    })
}

/// Calls `check` while there are children, the more often the less headroom it reports.
fn repeat(
    name: &str,
    sandbox: &Arc<Sandbox>,
    mut check: impl FnMut(&Sandbox) -> u64 + Send + 'static,
) -> io::Result<()> {
    let sandbox = sandbox.clone();
    let watcher = move || {
        let mut headroom = 0;
        loop {
            sandbox.children.await_any();
            thread::sleep(Duration::from_millis((headroom / BYTES_PER_MILLISECOND).clamp(10, 250)));
            headroom = check(&sandbox);
        }
    };
    thread::Builder::new().name(name.to_owned()).spawn(watcher).map(drop)
}

/// Kills the command whose processes weigh most, and says whether there was one.
fn stop_worst(sandbox: &Sandbox, why: Stop, weigh: fn(Pid) -> Option<u64>) -> bool {
    let mut weights = HashMap::<u64, u64>::new();
    for (tag, weight) in tree::all().filter_map(|pid| sys::tag_of(pid).zip(weigh(pid))) {
        *weights.entry(tag).or_default() += weight;
    }
    let Some((tag, _)) = weights.into_iter().filter(|&(_, weight)| weight > 0).max_by_key(|&(_, weight)| weight) else {
        return false;
    };
    sandbox.processes.blame(tag, why);
    // What it held takes a moment to come free, and the next command must not pay for it.
    tree::kill_and_wait(tag);
    true
}

fn is_stopped(pid: Pid) -> bool {
    proc_file(pid, "status").is_some_and(|status| status.contains("\nState:\tT"))
}

fn proc_file(pid: Pid, name: &str) -> Option<String> {
    std::fs::read(format!("/proc/{}/{name}", pid.as_raw_pid())).ok().map(|bytes| String::from_utf8_lossy(&bytes).into())
}

/// The number after `name` in a file of the kernel's with one name and number to a line.
fn field(text: &str, name: &str) -> Option<u64> {
    text.lines()
        .map(str::split_whitespace)
        .find_map(|mut words| (words.next()? == name).then(|| words.next()?.parse().ok())?)
}
