//! Messages for the agent, which wait here until the next command's result carries them.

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
const MAX_SAVED_BYTES: u64 = 4096;

pub struct Notices {
    waiting: Mutex<Vec<String>>,
    any_result_given: AtomicBool,
    has_restarted: bool,
}

/// What one result carries to the agent.
#[derive(Default)]
pub struct Delivery {
    pub notices: Vec<String>,
    /// No earlier result of this daemon has taken the notices.
    pub is_first_result: bool,
}

/// Where notices wait for the next pod. The directory is saved and restored with the session's files.
fn saved_path() -> PathBuf {
    Path::new(KEPT_DIR).join("notices")
}

pub fn delete_saved() {
    let _ = fs::remove_file(saved_path());
}

impl Notices {
    pub fn new(has_restarted: bool) -> Self {
        let notices = Self { waiting: Mutex::default(), any_result_given: AtomicBool::new(false), has_restarted };
        notices.load_saved();
        notices
    }

    pub fn add(&self, notice: String) {
        let mut waiting = self.waiting.lock();
        if waiting.len() < MAX_NOTICES && !waiting.contains(&notice) {
            waiting.push(notice);
        }
    }

    /// Removes the waiting notices, for a result to carry.
    pub fn take(&self) -> Delivery {
        let mut waiting = self.waiting.lock();
        let is_first_result = !self.any_result_given.swap(true, Ordering::Relaxed);
        Delivery { notices: std::mem::take(&mut *waiting), is_first_result }
    }

    /// Saves the notices that no result has carried yet, since this pod is about to be suspended.
    pub fn save_for_next_pod(&self) {
        let mut undelivered = self.waiting.lock().clone();
        // The gateway tells of a restart with the first result, and only while the pod lasts.
        if self.has_restarted && !self.any_result_given.load(Ordering::Relaxed) {
            undelivered
                .push("Before that, the sandbox's container had restarted, and every process was lost.".to_owned());
        }
        delete_saved();
        if !undelivered.is_empty()
            && let Ok(mut file) = File::create_new(saved_path())
        {
            let _ = file.write_all(undelivered.join("\n").as_bytes());
        }
    }

    /// Adds the notices that the session's last pod saved.
    pub fn load_saved(&self) {
        // A command may have put anything there, such as a pipe that would block.
        let flags = OFlags::RDONLY | OFlags::NONBLOCK | OFlags::NOFOLLOW | OFlags::CLOEXEC;
        let Ok(file) = rustix::fs::open(saved_path(), flags, Mode::empty()) else { return };
        let text = std::io::read_to_string(File::from(file).take(MAX_SAVED_BYTES)).unwrap_or_default();
        for notice in text.lines() {
            self.add(notice.to_owned());
        }
        delete_saved();
    }
}
