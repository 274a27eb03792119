//! The running and recent processes, and the request ids that have been used.

use std::{
    collections::{HashSet, VecDeque},
    fs::{File, OpenOptions},
    io::{self, Read, Write},
    path::Path,
    sync::{Arc, OnceLock},
    time::SystemTime,
};

use aws_lc_rs::digest;
use parking_lot::Mutex;
use thimble_proto::{
    Reason, Result,
    internal::{Context, RunRequest},
    pod::KEPT_DIR,
};
use tokio::sync::watch;

use super::{Process, StopCause};
use crate::{fault::fault, notices::Notices};

const MAX_RUNNING: usize = 256;
const MAX_FINISHED: usize = 2 * MAX_RUNNING;
/// Logs do not count against the session's disk limit. They must fit in the storage that the pod has beyond that
/// limit, or the kubelet evicts it.
const MAX_RUNNING_LOG_BYTES: u64 = 768 << 20;
const MAX_FINISHED_LOG_BYTES: u64 = 256 << 20;
/// Results are in memory, which counts against the session, and one that reports changes can be large.
const MAX_RESULT_BYTES: usize = 16 << 20;
const MAX_REQUEST_IDS: usize = 1 << 22;

pub struct ProcessTable {
    inner: Mutex<Inner>,
    pub notices: Arc<Notices>,
}

struct Inner {
    /// Oldest first.
    running: Vec<Arc<Process>>,
    /// Oldest first.
    finished: VecDeque<Finished>,
    next_tag: u64,
    /// The [`short_hash`] of every request id that has started a command.
    used_ids: HashSet<[u8; 8]>,
    /// `used_ids`, for the daemon that comes after this one, in this pod or the next.
    journal: File,
}

struct Finished {
    process: Arc<Process>,
    log_bytes: u64,
    result_bytes: usize,
}

impl ProcessTable {
    pub fn open(has_restarted: bool) -> io::Result<Self> {
        let (journal, used_ids) = read_journal()?;
        let inner = Inner { running: Vec::new(), finished: VecDeque::new(), next_tag: 0, used_ids, journal };
        Ok(Self { inner: Mutex::new(inner), notices: Arc::new(Notices::new(has_restarted)) })
    }

    /// Takes over the request ids of the session's earlier pods.
    pub fn reload(&self) -> io::Result<()> {
        let mut inner = self.inner.lock();
        let (journal, used_ids) = read_journal()?;
        inner.journal = journal;
        inner.used_ids = used_ids;
        Ok(())
    }

    /// The process of an earlier call with the same request id.
    pub fn find_by_request_id(&self, request: &RunRequest) -> Result<Option<Arc<Process>>> {
        let inner = self.inner.lock();
        if request.fingerprint.is_empty() || !inner.used_ids.contains(&short_hash(&request.process_id)) {
            return Ok(None);
        }
        match inner.all().find(|process| process.id == request.process_id) {
            Some(process) if process.fingerprint == request.fingerprint => Ok(Some(process.clone())),
            Some(_) => {
                Err(Reason::RequestIdReused.because("request_id: another command has used this id. Use a new one."))
            }
            None => Err(Reason::OutcomeUnknown.because(
                "A command with this request id was started, but its result is gone. It was not run again. \
                 Check its effects before repeating it with a new id.",
            )),
        }
    }

    /// Registers a command that is about to start. Its request id is written down first, so that it never runs twice.
    pub fn add(&self, request: &RunRequest, context: &Context) -> Result<Arc<Process>> {
        let mut inner = self.inner.lock();
        if inner.running.len() >= MAX_RUNNING {
            return Err(Reason::TooManyAtOnce.because(format!("{MAX_RUNNING} commands are running. End some first.")));
        }
        if !request.fingerprint.is_empty() {
            if inner.used_ids.len() >= MAX_REQUEST_IDS {
                return Err(Reason::BudgetSpent.because("The sandbox has used up its request ids. Open a new one."));
            }
            let id = short_hash(&request.process_id);
            inner.journal.write_all(&id).map_err(fault)?;
            inner.used_ids.insert(id);
        }
        inner.next_tag += 1;
        let process = Arc::new(Process {
            id: request.process_id.clone(),
            tag: inner.next_tag,
            agent: context.agent.clone(),
            policy_version: context.policy_version.clone(),
            display: request.display.clone(),
            // A slice of the request would keep all of its buffer alive.
            fingerprint: request.fingerprint.to_vec().into(),
            started_at: SystemTime::now(),
            pid: OnceLock::new(),
            stdin: Arc::default(),
            terminal: Mutex::default(),
            stop: watch::Sender::default(),
            state: watch::Sender::default(),
            streamed_bytes: watch::Sender::default(),
        });
        inner.running.push(process.clone());
        Ok(process)
    }

    /// Moves a process to the finished ones, and drops the oldest of those that no longer fit.
    pub fn finish(&self, process: &Arc<Process>) {
        let log_bytes = process.log_bytes();
        let result_bytes = process.state.borrow().result.as_ref().map_or(0, prost::Message::encoded_len);
        let mut inner = self.inner.lock();
        inner.running.retain(|other| other.tag != process.tag);
        inner.finished.push_back(Finished { process: process.clone(), log_bytes, result_bytes });
        while inner.finished_exceed_limits() {
            inner.finished.pop_front();
        }
    }

    /// Ends the command with the largest logs, if the logs of all running commands together are over their limit.
    pub fn limit_logs(&self) {
        let inner = self.inner.lock();
        let not_stopping = inner.running.iter().filter(|process| process.stop_cause().is_none());
        let total_bytes: u64 = not_stopping.clone().map(|process| process.log_bytes()).sum();
        if total_bytes > MAX_RUNNING_LOG_BYTES
            && let Some(largest) = not_stopping.max_by_key(|process| process.log_bytes())
        {
            largest.stop(StopCause::Disk);
            self.notices.add(format!(
                "The logs of running commands passed {} MiB, so the command with the largest was killed. \
                 Make them print less.",
                MAX_RUNNING_LOG_BYTES >> 20
            ));
        }
    }

    pub fn visible_to(&self, agent: &str) -> Vec<Arc<Process>> {
        let mut visible: Vec<_> =
            self.inner.lock().all().filter(|process| is_visible_to(agent, process)).cloned().collect();
        visible.sort_by_key(|process| process.tag);
        visible
    }

    pub fn find(&self, agent: &str, id: &str) -> Result<Arc<Process>> {
        let inner = self.inner.lock();
        let found = inner.all().find(|process| process.id == id && is_visible_to(agent, process));
        found.cloned().ok_or_else(|| {
            Reason::ProcessNotFound
                .because("No such process. It may be long finished, or lost to a restart or suspension.")
        })
    }

    pub fn cancel_all(&self) {
        for process in &self.inner.lock().running {
            process.stop(StopCause::Cancelled);
        }
    }

    /// Records why the command with this tag is being killed: in its result or, if it has finished, in a notice.
    pub fn record_kill(&self, tag: u64, cause: StopCause) {
        match self.inner.lock().running.iter().find(|process| process.tag == tag) {
            Some(process) => process.stop(cause),
            None => self.notices.add(format!(
                "A background process was killed because the sandbox ran out of {}.",
                if cause == StopCause::Disk { "disk" } else { "memory" }
            )),
        }
    }
}

impl Inner {
    fn finished_exceed_limits(&self) -> bool {
        let log_bytes: u64 = self.finished.iter().map(|finished| finished.log_bytes).sum();
        let result_bytes: usize = self.finished.iter().map(|finished| finished.result_bytes).sum();
        self.finished.len() > MAX_FINISHED || log_bytes > MAX_FINISHED_LOG_BYTES || result_bytes > MAX_RESULT_BYTES
    }

    /// The running processes, and then the finished ones from the newest on.
    fn all(&self) -> impl Iterator<Item = &Arc<Process>> {
        self.running.iter().chain(self.finished.iter().rev().map(|finished| &finished.process))
    }
}

/// A caller that names no agent sees the processes of all.
fn is_visible_to(agent: &str, process: &Process) -> bool {
    agent.is_empty() || agent == process.agent
}

fn short_hash(id: &str) -> [u8; 8] {
    let hash = digest::digest(&digest::SHA256, id.as_bytes());
    hash.as_ref().first_chunk().copied().unwrap_or_default()
}

/// Opens the file of used request ids for appending, and reads those that it holds.
fn read_journal() -> io::Result<(File, HashSet<[u8; 8]>)> {
    let path = Path::new(KEPT_DIR).join("requests");
    // A command may have put anything here, and the daemon must still start.
    if path.symlink_metadata().is_ok_and(|found| !found.is_file()) {
        std::fs::remove_file(&path).or_else(|_| std::fs::remove_dir_all(&path))?;
    }
    let journal = OpenOptions::new().read(true).append(true).create(true).open(path)?;
    let mut bytes = Vec::new();
    (&journal).take(8 * MAX_REQUEST_IDS as u64).read_to_end(&mut bytes)?;
    let (ids, _partial_id) = bytes.as_chunks();
    Ok((journal, ids.iter().copied().collect()))
}
