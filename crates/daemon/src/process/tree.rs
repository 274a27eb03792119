//! Finds and kills all the processes that a command started.

use std::{collections::HashSet, time::Duration};

use rustix::process::{Pid, Signal, kill_process, kill_process_group};

use crate::{limits::procfs, sys};

/// Every process of the sandbox but the daemon.
pub fn all() -> impl Iterator<Item = Pid> {
    procfs::pids().filter(|pid| !pid.is_init())
}

/// The processes that descend from the command with this tag.
fn members(tag: u64) -> impl Iterator<Item = Pid> {
    all().filter(move |&pid| sys::tag_of(pid) == Some(tag))
}

/// Sends SIGTERM to the leader's process group, and to each of the command's processes that has left it.
pub fn terminate(tag: u64, leader: Pid) {
    let _ = kill_process_group(leader, Signal::TERM);
    for pid in members(tag).filter(|&pid| rustix::process::getpgid(Some(pid)) != Ok(leader)) {
        let _ = kill_process(pid, Signal::TERM);
    }
}

/// All are stopped before any is killed, or a fork loop would replace them as fast as they die.
fn kill_now(tag: u64) {
    let mut stopped = HashSet::new();
    loop {
        let known = stopped.len();
        for pid in members(tag) {
            let _ = kill_process(pid, Signal::STOP);
            stopped.insert(pid);
        }
        if stopped.len() == known {
            break;
        }
    }
    for pid in stopped {
        let _ = kill_process(pid, Signal::KILL);
    }
}

/// Returns once the tree is gone, or has had a few seconds to go.
pub fn kill_and_wait(tag: u64) {
    for _ in 0..300 {
        kill_now(tag);
        if members(tag).next().is_none() {
            break;
        }
        std::thread::sleep(Duration::from_millis(10));
    }
}

/// Kills the leader's process group at once, and then does [`kill_and_wait`] on a thread that may block.
pub async fn kill(tag: u64, leader: Option<Pid>) {
    if let Some(leader) = leader {
        let _ = kill_process_group(leader, Signal::KILL);
    }
    let _ = tokio::task::spawn_blocking(move || kill_and_wait(tag)).await;
}
