//! Records that are not yet in the store, in files that outlive the process.
//!
//! Callers only add to a queue in memory. A thread of the spool's own writes all that has gathered there at once, so a
//! slow disk delays the calls that wait for a record, and nothing else.

use std::{
    fs,
    io::{self, Write},
    path::{Path, PathBuf},
    sync::Arc,
    time::Duration,
};

use parking_lot::{Condvar, Mutex};
use thimble_audit::Record;
use thimble_model::names::random_id;
use thimble_proto::{Reason, Refusal, internal::AdoptRequest};
use thimble_runtime::metrics;
use tokio::sync::oneshot;

use super::spool_files::{Batch, SpoolFiles};

/// Beyond the limit, there is this much room for the records of work that was already allowed.
const RESERVE: u64 = 64 << 20;
/// With this much waiting for the disk, new work is refused.
const MAX_QUEUED: u64 = 16 << 20;
/// With this much waiting for stdout, further records are not printed.
const MAX_UNPRINTED: usize = 16 << 20;

const FULL: &str = "the store is not taking records, and the spool is full";
const SLOW: &str = "the spool's disk is not keeping up";
const CLOSED: &str = "this gateway is shutting down";

fn refusal(cause: impl std::fmt::Display) -> Refusal {
    Reason::AuditUnavailable
        .because(format!("Nothing was done, because it could not be recorded: {cause}. Try again later."))
}

pub struct Spool {
    directory: PathBuf,
    /// Names the chains of this directory's records.
    pub writer: String,
    limit: u64,
    shared: Arc<Shared>,
}

/// Lock `files` before `queue`, and never hold `queue` while writing to the disk.
struct Shared {
    files: Mutex<SpoolFiles>,
    queue: Mutex<Queue>,
    /// Wakes the writing thread.
    queued: Condvar,
    unprinted: Mutex<Vec<u8>>,
}

#[derive(Default)]
struct Queue {
    lines: Vec<u8>,
    /// Each is told how the write of `lines` went.
    waiters: Vec<oneshot::Sender<Result<(), String>>>,
    bytes_in_files: u64,
    /// What the files held at the start or after the last adoption. If it is more than the limit, the reserve is
    /// counted from here instead.
    inherited_bytes: u64,
    /// It takes no more records from other parts.
    is_closed: bool,
    /// The [`Spool`] is gone, so the writing thread ends once the queue is empty.
    is_dropped: bool,
}

impl Queue {
    /// The error says which of the two bounds has been reached.
    fn check_bounds(&self, max_total: u64, max_queued: u64) -> Result<(), &'static str> {
        let queued = self.lines.len() as u64;
        if self.bytes_in_files + queued >= max_total {
            return Err(FULL);
        }
        if queued >= max_queued {
            return Err(SLOW);
        }
        Ok(())
    }
}

impl Shared {
    /// Writes what is queued, and then does `work` on the files.
    fn with_files<T>(&self, work: impl FnOnce(&mut SpoolFiles) -> T) -> T {
        let mut files = self.files.lock();
        self.write_queued(&mut files);
        let outcome = work(&mut files);
        self.queue.lock().bytes_in_files = files.batches().map(|batch| batch.bytes).sum();
        outcome
    }

    fn write_queued(&self, files: &mut SpoolFiles) {
        let mut queue = self.queue.lock();
        let lines = std::mem::take(&mut queue.lines);
        let waiters = std::mem::take(&mut queue.waiters);
        queue.bytes_in_files += lines.len() as u64;
        drop(queue);
        if lines.is_empty() {
            return;
        }
        let written = files.append(&lines).map_err(|error| error.to_string());
        let record_count = || lines.split_inclusive(|&byte| byte == b'\n').count() as u64;
        let mut unprinted = self.unprinted.lock();
        if let Err(error) = &written {
            // A waiter gets the error and does not do its work, so its record does not count as lost.
            report_lost(record_count() - waiters.len() as u64, error);
        } else if unprinted.len() < MAX_UNPRINTED {
            unprinted.extend_from_slice(&lines);
        } else {
            metrics::AUDIT_DROPPED.with_label_values(&["stdout"]).inc_by(record_count());
        }
        drop(unprinted);
        for waiter in waiters {
            let _ = waiter.send(written.clone());
        }
    }

    fn keep_writing(&self) {
        loop {
            let mut queue = self.queue.lock();
            self.queued.wait_while(&mut queue, |queue| queue.lines.is_empty() && !queue.is_dropped);
            if queue.lines.is_empty() {
                return;
            }
            drop(queue);
            // It writes what is queued.
            self.with_files(|_| ());
        }
    }
}

fn report_lost(records: u64, error: &str) {
    metrics::AUDIT_DROPPED.with_label_values(&["spool"]).inc_by(records);
    tracing::error!(error, records, "records could not be written");
}

impl Spool {
    pub fn open(directory: &Path, limit: u64) -> io::Result<Self> {
        fs::create_dir_all(directory)?;
        let writer_file = directory.join("writer");
        let has_writer = fs::metadata(&writer_file).is_ok_and(|found| found.len() > 0);
        if !has_writer {
            fs::write(&writer_file, random_id())?;
        }
        let files = SpoolFiles::open(directory)?;
        let bytes = files.batches().map(|batch| batch.bytes).sum();
        let shared = Arc::new(Shared {
            files: Mutex::new(files),
            queue: Mutex::new(Queue { bytes_in_files: bytes, inherited_bytes: bytes, ..Queue::default() }),
            queued: Condvar::new(),
            unprinted: Mutex::default(),
        });
        let for_thread = shared.clone();
        std::thread::Builder::new().name("spool".into()).spawn(move || for_thread.keep_writing())?;
        Ok(Self { directory: directory.to_owned(), writer: fs::read_to_string(writer_file)?, limit, shared })
    }

    /// Whether new work may begin.
    pub fn check_room(&self) -> thimble_proto::Result<()> {
        self.shared.queue.lock().check_bounds(self.limit, MAX_QUEUED).map_err(refusal)
    }

    /// For a record without which the work must not be done. It is in a file when this returns.
    pub async fn record(&self, record: Record) -> thimble_proto::Result<()> {
        self.check_room()?;
        self.record_checked(record).await
    }

    /// Like [`Self::record`], for a caller that called [`Self::check_room`] before a step that cannot be undone.
    pub async fn record_checked(&self, record: Record) -> thimble_proto::Result<()> {
        let (waiter, written) = oneshot::channel();
        self.enqueue(record, Some(waiter)).map_err(refusal)?;
        let outcome = written.await.map_err(refusal)?;
        outcome.map_err(refusal)
    }

    /// For a record of what has already happened. It does not wait for the disk, and may use the reserve.
    pub fn note(&self, record: Record) {
        if let Err(cause) = self.enqueue(record, None) {
            report_lost(1, cause);
        }
    }

    /// For a refusal, which stands whether or not there is room to record it.
    pub fn note_if_room(&self, record: Record) {
        if self.check_room().is_ok() {
            self.note(record);
        }
    }

    fn enqueue(&self, record: Record, waiter: Option<oneshot::Sender<Result<(), String>>>) -> Result<(), &'static str> {
        let line = record.into_line() + "\n";
        let mut queue = self.shared.queue.lock();
        let max_total = self.limit.max(queue.inherited_bytes) + RESERVE;
        queue.check_bounds(max_total, RESERVE)?;
        queue.lines.extend_from_slice(line.as_bytes());
        queue.waiters.extend(waiter);
        drop(queue);
        self.shared.queued.notify_one();
        Ok(())
    }

    /// Whether it takes the records of other parts.
    pub fn check_open(&self) -> thimble_proto::Result<()> {
        if self.shared.queue.lock().is_closed { Err(refusal(CLOSED)) } else { Ok(()) }
    }

    /// From now on, other parts must take their records to another gateway.
    pub fn close(&self) {
        self.shared.queue.lock().is_closed = true;
    }

    /// Copies new records to stdout. It has a thread of its own, since a slow log collector must not slow commands.
    pub fn print(&self) {
        let mut stdout = io::stdout().lock();
        let lines = std::mem::take(&mut *self.shared.unprinted.lock());
        let _ = stdout.write_all(&lines).and_then(|()| stdout.flush());
    }

    async fn with_files<T: Send + 'static>(
        &self,
        work: impl FnOnce(&Shared, &mut SpoolFiles) -> io::Result<T> + Send + 'static,
    ) -> io::Result<T> {
        let shared = self.shared.clone();
        tokio::task::spawn_blocking(move || shared.with_files(|files| work(&shared, files))).await?
    }

    /// Returns once all that was noted before is in a file.
    pub async fn flush(&self) -> io::Result<()> {
        self.with_files(|_, _| Ok(())).await
    }

    /// The file to ship next, which takes no more records, and whether it is the last that has any.
    pub async fn oldest(&self) -> io::Result<Option<(Batch, bool)>> {
        self.with_files(|_, files| Ok(files.seal_oldest())).await
    }

    /// The writer whose chains a file's records join, and the name that those chains know it by.
    pub fn identify<'a>(&'a self, batch: &'a Batch) -> (&'a str, &'a str) {
        batch.origin().unwrap_or((&self.writer, &batch.name))
    }

    /// Packs a file for another gateway's spool to adopt. If shipping it `was_tried`, part of it may be in the store,
    /// so it keeps its writer and name, and shipping it again adds nothing. Otherwise its records join the adopter's
    /// chains, so that no chain is extended from two places.
    pub async fn pack_for_adoption(&self, batch: &Batch, was_tried: bool) -> io::Result<AdoptRequest> {
        let (writer, name) = if was_tried { self.identify(batch) } else { batch.origin().unwrap_or_default() };
        let lines = tokio::fs::read(self.path_of(batch)).await?;
        Ok(AdoptRequest { writer: writer.into(), name: name.into(), lines: lines.into() })
    }

    /// Takes a file from a gateway that is going away, even beyond the limit: refusing would lose it.
    pub async fn adopt(&self, parcel: AdoptRequest) -> io::Result<()> {
        let rest_of_name = match parcel.writer.as_str() {
            "" => format!("{}.jsonl", random_id()),
            writer => format!("{writer}+{}", parcel.name),
        };
        if rest_of_name.contains('/') {
            return Err(io::ErrorKind::InvalidFilename.into());
        }
        self.with_files(move |shared, files| {
            if shared.queue.lock().is_closed {
                return Err(io::Error::other(CLOSED));
            }
            files.add_whole(&rest_of_name, &parcel.lines)?;
            shared.queue.lock().inherited_bytes = files.batches().map(|batch| batch.bytes).sum();
            Ok(())
        })
        .await
    }

    pub fn path_of(&self, batch: &Batch) -> PathBuf {
        self.directory.join(&batch.name)
    }

    pub async fn remove(&self, batch: Batch) -> io::Result<()> {
        self.with_files(move |_, files| files.remove(&batch)).await
    }

    /// Sets the metrics of the spool's lag and size. It blocks while the disk is being written.
    pub fn update_gauges(&self) {
        let lag = self.shared.files.lock().batches().next().map_or(Duration::ZERO, |batch| batch.begun.elapsed());
        metrics::AUDIT_LAG.set(lag.as_secs_f64());
        metrics::AUDIT_SPOOL.set(self.shared.queue.lock().bytes_in_files.try_into().unwrap_or(i64::MAX));
    }
}

impl Drop for Spool {
    fn drop(&mut self) {
        self.shared.queue.lock().is_dropped = true;
        self.shared.queued.notify_one();
    }
}

#[cfg(test)]
mod tests {
    use futures::FutureExt;

    use super::*;
    use thimble_audit::Kind;

    #[tokio::test]
    async fn a_stalled_disk_blocks_no_thread_and_lets_no_work_begin() {
        let directory = tempfile::tempdir().unwrap();
        let spool = Spool::open(directory.path(), u64::MAX / 2).unwrap();
        let record = || Record { command: "x ".repeat(5000), ..Record::new(Kind::Command, "demo") };
        let mut waiting = Box::pin(spool.record(record()));
        {
            let _stalled = spool.shared.files.lock();
            assert!((&mut waiting).now_or_never().is_none());
            while spool.check_room().is_ok() {
                spool.note(record());
            }
            assert!(spool.check_room().unwrap_err().message.contains(SLOW));
        }
        waiting.await.unwrap();
        spool.check_room().unwrap();
    }
}
