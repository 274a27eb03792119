//! What the leader remembers of each session between reconciles. It is lost when the leader changes, which costs at
//! most an early checkpoint.

use std::collections::HashMap;

use parking_lot::Mutex;
use tokio::time::Instant;

use super::schedule::{Retry, Schedule};

/// By session UID.
#[derive(Default)]
pub struct Memories(Mutex<HashMap<String, Memory>>);

#[derive(Default)]
pub struct Memory {
    /// Since when the session has been waiting for a usable pod.
    pub needs_pod_since: Option<Instant>,
    /// Why its last pod ended, if Kubernetes said.
    pub pod_end_message: Option<String>,
    /// Set while saving its files fails.
    pub retry: Option<Retry>,
    pub schedule: Option<Schedule>,
}

impl Memories {
    pub(super) fn with<T>(&self, session_uid: &str, access: impl FnOnce(&mut Memory) -> T) -> T {
        access(self.0.lock().entry(session_uid.to_owned()).or_default())
    }

    pub fn forget(&self, session_uid: &str) {
        self.0.lock().remove(session_uid);
    }
}

impl Memory {
    /// The schedule of this pod. For a pod that has none yet, all that is remembered of earlier pods is dropped.
    pub fn schedule_of(&mut self, pod_uid: &str, start: impl FnOnce() -> Schedule) -> Schedule {
        if self.schedule.as_ref().is_none_or(|schedule| schedule.pod_uid != pod_uid) {
            *self = Self::default();
        }
        self.schedule.get_or_insert_with(start).clone()
    }

    pub fn forget_checkpoint(&mut self) {
        if let Some(schedule) = &mut self.schedule {
            schedule.forget_checkpoint();
        }
    }
}
