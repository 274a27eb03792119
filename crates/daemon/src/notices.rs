//! What the daemon has to tell the agent, until a result takes it along.

use std::{
    fs::{self, File},
    io::{Read, Write},
    path::{Path, PathBuf},
    sync::atomic::{AtomicBool, Ordering},
};

use parking_lot::Mutex;
use rustix::fs::{Mode, OFlags};
use thimble_proto::pod::KEPT_DIR;

const MAX_NOTICES: usize = 8;
const MAX_KEPT_BYTES: u64 = 4096;

pub struct Notices {
    waiting: Mutex<Vec<String>>,
    any_result_given: AtomicBool,
    has_restarted: bool,
}

/// It goes wherever the session's files go.
fn kept_path() -> PathBuf {
    Path::new(KEPT_DIR).join("notices")
}

pub fn forget_kept() {
    let _ = fs::remove_file(kept_path());
}

impl Notices {
    pub fn new(has_restarted: bool) -> Self {
        let notices = Self { waiting: Mutex::default(), any_result_given: AtomicBool::new(false), has_restarted };
        notices.take_over();
        notices
    }

    pub fn add(&self, notice: String) {
        let mut waiting = self.waiting.lock();
        if waiting.len() < MAX_NOTICES && !waiting.contains(&notice) {
            waiting.push(notice);
        }
    }

    /// The notices not yet given, and whether no result has been given before.
    pub fn take(&self) -> (Vec<String>, bool) {
        (std::mem::take(&mut self.waiting.lock()), !self.any_result_given.swap(true, Ordering::Relaxed))
    }

    /// Writes down what no result has told yet, since this pod is about to give no more.
    pub fn keep_for_next_pod(&self) {
        let mut untold = self.waiting.lock().clone();
        // The gateway tells of a restart with the first result, and only while the pod lasts.
        if self.has_restarted && !self.any_result_given.load(Ordering::Relaxed) {
            untold.push("Before that, the sandbox's container had restarted, and every process was lost.".to_owned());
        }
        forget_kept();
        if !untold.is_empty()
            && let Ok(mut file) = File::create_new(kept_path())
        {
            let _ = file.write_all(untold.join("\n").as_bytes());
        }
    }

    /// Adds the notices that the session's last pod kept.
    pub fn take_over(&self) {
        // A command may have put anything there, such as a pipe that would block.
        let flags = OFlags::RDONLY | OFlags::NONBLOCK | OFlags::NOFOLLOW | OFlags::CLOEXEC;
        let Ok(file) = rustix::fs::open(kept_path(), flags, Mode::empty()) else { return };
        let text = std::io::read_to_string(File::from(file).take(MAX_KEPT_BYTES)).unwrap_or_default();
        text.lines().for_each(|notice| self.add(notice.to_owned()));
        forget_kept();
    }
}
