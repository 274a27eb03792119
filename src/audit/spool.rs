//! Records that are not yet in the store, in files that outlive the process.

use std::{
    fs::{self, File},
    io::{self, Write},
    path::{Path, PathBuf},
    time::{Duration, Instant},
};

use parking_lot::Mutex;
use thimble_proto::Reason;

use super::Record;
use crate::{metrics, names::random_id};

const MAX_FILE: u64 = 4 << 20;
/// Beyond the bound, there is this much room for the results of work that was already allowed.
const RESERVE: u64 = 64 << 20;
const MAX_UNPRINTED: usize = 16 << 20;

const FULL: &str = "the store is not taking records, and the spool is full";

fn refusal(cause: impl std::fmt::Display) -> tonic::Status {
    Reason::AuditUnavailable
        .because(format!("Nothing was done, because it could not be recorded: {cause}. Try again later."))
}

pub struct Spool {
    directory: PathBuf,
    /// Names the chains of this directory's records.
    pub writer: String,
    limit: u64,
    state: Mutex<State>,
    unprinted: Mutex<Vec<u8>>,
}

#[derive(Default)]
struct State {
    open: Option<(File, Batch)>,
    /// Oldest first.
    sealed: Vec<Batch>,
    bytes: u64,
    next_order: u64,
}

/// One file of the spool.
#[derive(Clone)]
pub struct Batch {
    pub name: String,
    bytes: u64,
    begun: Instant,
}

impl Spool {
    pub fn open(directory: &Path, limit: u64) -> io::Result<Self> {
        fs::create_dir_all(directory)?;
        let identity = directory.join("writer");
        if fs::metadata(&identity).map_or(0, |found| found.len()) == 0 {
            fs::write(&identity, random_id())?;
        }
        let mut state = State::default();
        for entry in fs::read_dir(directory)? {
            let entry = entry?;
            let name = entry.file_name().to_string_lossy().into_owned();
            if let Some(order) = name.split_once('-').and_then(|(order, _)| order.parse::<u64>().ok()) {
                state.next_order = state.next_order.max(order + 1);
                state.sealed.push(Batch { name, bytes: entry.metadata()?.len(), begun: Instant::now() });
            }
        }
        state.sealed.sort_by(|a, b| a.name.cmp(&b.name));
        state.bytes = state.sealed.iter().map(|batch| batch.bytes).sum();
        Ok(Self {
            directory: directory.to_owned(),
            writer: fs::read_to_string(identity)?,
            limit,
            state: Mutex::new(state),
            unprinted: Mutex::default(),
        })
    }

    /// For a record without which the work must not be done.
    pub fn record(&self, record: Record) -> tonic::Result<()> {
        self.append(record, self.limit).map_err(refusal)
    }

    pub fn check_room(&self) -> tonic::Result<()> {
        if self.state.lock().bytes < self.limit { Ok(()) } else { Err(refusal(FULL)) }
    }

    /// For a record of what has already happened.
    pub fn note(&self, record: Record) {
        if let Err(error) = self.append(record, self.limit + RESERVE) {
            metrics::AUDIT_DROPPED.with_label_values(&["spool"]).inc();
            tracing::error!(%error, "a record was lost");
        }
    }

    fn append(&self, record: Record, limit: u64) -> io::Result<()> {
        let line = record.into_line() + "\n";
        let (mut state, length) = (self.state.lock(), line.len() as u64);
        if state.bytes + length > limit {
            return Err(io::Error::other(FULL));
        }
        let (mut file, mut batch) = if let Some(open) = state.open.take() {
            open
        } else {
            let name = format!("{:020}-{}.jsonl", state.next_order, random_id());
            state.next_order += 1;
            (File::create_new(self.directory.join(&name))?, Batch { name, bytes: 0, begun: Instant::now() })
        };
        // After a failure the file is sealed, so half a line can only be its last, and is ignored.
        let written = file.write_all(line.as_bytes());
        (batch.bytes, state.bytes) = (batch.bytes + length, state.bytes + length);
        if written.is_ok() && batch.bytes < MAX_FILE {
            state.open = Some((file, batch));
        } else {
            state.sealed.push(batch);
        }
        written?;
        let mut unprinted = self.unprinted.lock();
        if unprinted.len() < MAX_UNPRINTED {
            unprinted.extend_from_slice(line.as_bytes());
        } else {
            metrics::AUDIT_DROPPED.with_label_values(&["stdout"]).inc();
        }
        Ok(())
    }

    /// Copies new records to stdout. It is apart from `append`, since a slow log collector must not slow commands.
    pub fn print(&self) {
        let mut stdout = io::stdout().lock();
        let lines = std::mem::take(&mut *self.unprinted.lock());
        let _ = stdout.write_all(&lines).and_then(|()| stdout.flush());
    }

    /// The file to ship next, which takes no more records.
    pub fn oldest(&self) -> Option<Batch> {
        let mut state = self.state.lock();
        if state.sealed.is_empty() {
            let (_, batch) = state.open.take()?;
            state.sealed.push(batch);
        }
        state.sealed.first().cloned()
    }

    pub fn has_backlog(&self) -> bool {
        !self.state.lock().sealed.is_empty()
    }

    pub fn path_of(&self, batch: &Batch) -> PathBuf {
        self.directory.join(&batch.name)
    }

    pub fn remove(&self, batch: &Batch) -> io::Result<()> {
        fs::remove_file(self.path_of(batch))?;
        let mut state = self.state.lock();
        state.sealed.retain(|other| other.name != batch.name);
        state.bytes -= batch.bytes;
        Ok(())
    }

    pub fn update_gauges(&self) {
        let state = self.state.lock();
        let oldest = state.sealed.first().or(state.open.as_ref().map(|(_, batch)| batch));
        metrics::AUDIT_LAG.set(oldest.map_or(Duration::ZERO, |batch| batch.begun.elapsed()).as_secs_f64());
        metrics::AUDIT_SPOOL.set(state.bytes.try_into().unwrap_or(i64::MAX));
    }
}
