//! Records that are not yet in the store, in files that outlive the process.

use std::{
    fs::{self, File},
    io::{self, Write},
    path::{Path, PathBuf},
    time::{Duration, Instant},
};

use parking_lot::Mutex;
use thimble_proto::{Reason, internal::AdoptRequest};

use super::Record;
use crate::{metrics, names::random_id};

const MAX_FILE: u64 = 4 << 20;
/// Beyond the bound, there is this much room for the results of work that was already allowed.
const RESERVE: u64 = 64 << 20;
const MAX_UNPRINTED: usize = 16 << 20;

const FULL: &str = "the store is not taking records, and the spool is full";
const CLOSED: &str = "this gateway is shutting down";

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
    /// What it held after it last adopted a file, which may be more than the limit.
    swollen_to: u64,
    is_closed: bool,
}

impl State {
    fn new_name(&mut self, rest: &str) -> String {
        self.next_order += 1;
        format!("{:020}-{rest}", self.next_order - 1)
    }
}

/// One file of the spool, named `ORDER-ID.jsonl`, or `ORDER-WRITER+NAME` if it was first another spool's.
#[derive(Clone)]
pub struct Batch {
    pub name: String,
    bytes: u64,
    begun: Instant,
}

impl Batch {
    /// The writer that may have shipped a part of it, and its name there.
    fn origin(&self) -> Option<(&str, &str)> {
        self.name.split_once('-')?.1.split_once('+')
    }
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
        state.swollen_to = state.bytes;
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
        self.append(record, |_| self.limit).map_err(refusal)
    }

    /// Whether it takes the records of other parts.
    pub fn check_room(&self) -> tonic::Result<()> {
        let state = self.state.lock();
        let obstacle = state.is_closed.then_some(CLOSED).or((state.bytes >= self.limit).then_some(FULL));
        obstacle.map_or(Ok(()), |cause| Err(refusal(cause)))
    }

    /// From now on, other parts must take their records to another gateway.
    pub fn close(&self) {
        self.state.lock().is_closed = true;
    }

    /// For a record of what has already happened.
    pub fn note(&self, record: Record) {
        if let Err(error) = self.append(record, |state| self.limit.max(state.swollen_to) + RESERVE) {
            metrics::AUDIT_DROPPED.with_label_values(&["spool"]).inc();
            tracing::error!(%error, "a record was lost");
        }
    }

    fn append(&self, record: Record, limit: impl Fn(&State) -> u64) -> io::Result<()> {
        let line = record.into_line() + "\n";
        let (mut state, length) = (self.state.lock(), line.len() as u64);
        if state.bytes + length > limit(&state) {
            return Err(io::Error::other(FULL));
        }
        let (mut file, mut batch) = if let Some(open) = state.open.take() {
            open
        } else {
            let name = state.new_name(&format!("{}.jsonl", random_id()));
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

    /// The writer whose chains a file's records join, and the name that those chains know it by.
    pub fn identify<'a>(&'a self, batch: &'a Batch) -> (&'a str, &'a str) {
        batch.origin().unwrap_or((&self.writer, &batch.name))
    }

    /// A file as another spool can adopt it. One that may be partly in the store stays in its writer's chains, so that
    /// shipping it again adds nothing. The others become the adopter's, so that no chain is extended from two places.
    pub fn parcel(&self, batch: &Batch, was_tried: bool) -> io::Result<AdoptRequest> {
        let (writer, name) = if was_tried { self.identify(batch) } else { batch.origin().unwrap_or_default() };
        Ok(AdoptRequest { writer: writer.into(), name: name.into(), lines: fs::read(self.path_of(batch))?.into() })
    }

    /// Takes a file from a gateway that is going away, even beyond the limit: refusing would lose it.
    pub fn adopt(&self, parcel: &AdoptRequest) -> io::Result<()> {
        let rest = match parcel.writer.as_str() {
            "" => format!("{}.jsonl", random_id()),
            writer => format!("{writer}+{}", parcel.name),
        };
        if rest.contains('/') {
            return Err(io::ErrorKind::InvalidFilename.into());
        }
        let mut file = tempfile::NamedTempFile::new_in(&self.directory)?;
        file.write_all(&parcel.lines)?;
        let mut state = self.state.lock();
        if state.is_closed {
            return Err(io::Error::other(CLOSED));
        }
        // Files are shipped in the order of their names, after a restart too.
        if let Some((_, own)) = state.open.take() {
            state.sealed.push(own);
        }
        let batch = Batch { name: state.new_name(&rest), bytes: parcel.lines.len() as u64, begun: Instant::now() };
        file.persist(self.path_of(&batch))?;
        state.bytes += batch.bytes;
        state.swollen_to = state.bytes;
        state.sealed.push(batch);
        Ok(())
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
