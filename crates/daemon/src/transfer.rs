//! Saves and restores the files in archive format 2, step by step as the gateway asks.

use std::{collections::HashSet, path::Path, time::Duration};

use bytes::Bytes;
use futures::{Stream, StreamExt};
use thimble_files::chunked::{self, ChunkId, FILE_ROOTS, Restorer, ScanOptions, Scanner};
use thimble_proto::{
    Reason, Replies, Result,
    internal::{
        Root, TransferReply, TransferRequest,
        transfer_reply::{Ready, Step as Reply},
        transfer_request::{Enter, Purpose, Step},
    },
    streams,
};
use tokio::{
    runtime::Handle,
    sync::{OwnedMutexGuard, mpsc},
    time::timeout,
};
use tokio_stream::wrappers::ReceiverStream;

use crate::{
    activity::{Work, WorkGuard},
    archive,
    fault::{blocking, fault},
    journal::Moment,
    mappings, restore_markers,
    sandbox::{Call, SaveMemory},
    sys,
};

/// A gateway that has stalled must not keep others from saving for good.
const MAX_SILENCE: Duration = Duration::from_mins(3);

/// Waits for its turn, answers the first request, and serves the others on a thread that may block.
pub async fn transfer(
    call: Call,
    mut requests: impl Stream<Item = Result<TransferRequest>> + Send + Unpin + 'static,
) -> Result<Replies<TransferReply>> {
    let Some(Step::Begin(purpose)) = streams::first(&mut requests).await?.step else {
        return Err(fault("a transfer did not begin"));
    };
    let purpose = Purpose::try_from(purpose).map_err(fault)?;
    let sandbox = &call.sandbox;
    let memory = sandbox.transfer_lock.clone().lock_owned().await;
    let journal = &sandbox.journal;
    let ready = Ready {
        busy: if purpose == Purpose::Undo { journal.has_attached_call() } else { journal.is_busy() },
        settled_on: journal.settled_on(),
        torn: restore_markers::is_incomplete(),
        filled: restore_markers::is_restored(),
        committed: journal.has_commit(),
    };
    let is_declined = purpose == Purpose::Undo && ready.busy || purpose == Purpose::FirstFiles && ready.filled;
    let first_reply = futures::stream::iter([Ok(TransferReply { step: Some(Reply::Ready(ready)) })]);
    if is_declined {
        return Ok(first_reply.boxed());
    }
    let mut paused = None;
    let work_guard = match purpose {
        Purpose::Unspecified => return Err(fault("a transfer has no purpose")),
        Purpose::Save => sandbox.activity.check_restore_complete().map(|()| None)?,
        Purpose::Undo => {
            let work_guard = sandbox.activity.begin(Work::Restoring)?;
            paused = Some(Paused::all());
            Some(work_guard)
        }
        Purpose::Restore => Some(archive::make_way_for_restore(sandbox, false).await?),
        Purpose::FirstFiles => Some(archive::make_way_for_restore(sandbox, true).await?),
    };
    let (sender, replies) = mpsc::channel(2);
    let mut transfer = Transfer {
        gateway: Gateway { requests: Box::new(requests), replies: sender.clone() },
        purpose,
        known: HashSet::new(),
        moment: None,
        restorer: None,
        has_restored_kept: false,
        call,
        paused,
        _work_guard: work_guard,
        memory,
    };
    tokio::spawn(async move {
        let outcome = blocking(move || {
            let outcome = transfer.serve();
            drop(transfer);
            sys::release_free_memory();
            outcome
        });
        if let Err(refusal) = outcome.await {
            let _ = sender.send(Err(refusal)).await;
        }
    });
    Ok(first_reply.chain(ReceiverStream::new(replies)).boxed())
}

/// The fields are dropped in this order: writing ends, processes go on, calls are taken, and the next transfer begins.
struct Transfer {
    gateway: Gateway,
    purpose: Purpose,
    known: HashSet<ChunkId>,
    /// When the last scan began, or the last restore ended.
    moment: Option<Moment>,
    /// Of the root that is being changed.
    restorer: Option<Restorer>,
    has_restored_kept: bool,
    call: Call,
    paused: Option<Paused>,
    _work_guard: Option<WorkGuard>,
    memory: OwnedMutexGuard<SaveMemory>,
}

impl Transfer {
    fn serve(&mut self) -> Result<()> {
        let out_of_turn = || fault("a step of a transfer came out of turn");
        while let Some(step) = self.gateway.receive()? {
            match step {
                Step::Known(ids) => self.known.extend(ChunkId::all_in(&ids)),
                Step::Scan(scan) => self.scan(scan.must_be_whole)?,
                Step::Commit(archive) => {
                    self.call.sandbox.journal.commit(archive, self.moment.ok_or_else(out_of_turn)?)
                }
                Step::Enter(enter) if self.purpose != Purpose::Save => self.enter(enter)?,
                Step::Remove(path) => self.restorer.as_mut().ok_or_else(out_of_turn)?.remove(&path)?,
                Step::Put(put) => {
                    let mut contents = std::iter::repeat_with(|| self.gateway.receive_content());
                    self.restorer.as_mut().ok_or_else(out_of_turn)?.put(&put, &mut contents)?;
                }
                Step::Finish(_) if self.purpose != Purpose::Save => self.finish_restore()?,
                Step::Begin(_) | Step::Enter(_) | Step::Content(_) | Step::Finish(_) => return Err(out_of_turn()),
            }
        }
        Ok(())
    }

    fn scan(&mut self, must_be_whole: bool) -> Result<()> {
        let sandbox = &self.call.sandbox;
        let start = sandbox.journal.now(sandbox.children.exist());
        let mappings = mappings::find();
        self.memory.may_miss_writes |= !mappings.is_complete;
        let reread = must_be_whole && self.memory.may_miss_writes;
        let options = ScanOptions {
            stored: std::mem::take(&mut self.known),
            must_be_whole,
            reread,
            mapped_inodes: mappings.inodes,
            spawn,
        };
        let mut send = |found| self.gateway.send(Reply::Found(found));
        let mut scanner = Scanner::new(&self.memory.cache, options, start.at, &mut send);
        // A volume claim keeps the daemon's own files, and nothing is undone in them.
        let kept = (!self.call.context.durable).then_some(Root::Kept);
        for root in FILE_ROOTS.into_iter().chain(kept) {
            scanner.scan_root(root, Path::new(chunked::directory_of(root)?))?;
        }
        let scan = scanner.finish()?;
        self.memory.cache = scan.cache;
        if reread {
            self.memory.may_miss_writes = !mappings.is_complete;
        }
        let mut scanned = sandbox.journal.describe_scan(start, scan.last_change);
        // Nothing ran during the scan, and an undo must itself be undoable.
        scanned.overlapped &= self.paused.is_none() && !sandbox.activity.is_frozen();
        scanned.left_out = scan.left_out;
        self.moment = Some(start);
        self.gateway.send(Reply::Scanned(scanned))
    }

    fn enter(&mut self, enter: Enter) -> Result<()> {
        let is_first_root = self.restorer.is_none();
        self.finish_root()?;
        if is_first_root && self.purpose != Purpose::FirstFiles {
            archive::begin_replacing(&self.call.sandbox)?;
        }
        let top = Path::new(chunked::directory_of(enter.root())?);
        if enter.clear {
            archive::remove_contents(top).map_err(fault)?;
        }
        self.has_restored_kept |= enter.root() == Root::Kept;
        self.restorer = Some(Restorer::new(enter.root(), top, spawn)?);
        Ok(())
    }

    fn finish_root(&mut self) -> Result<()> {
        if let Some(restorer) = self.restorer.take() {
            self.memory.cache.extend(restorer.finish()?);
        }
        Ok(())
    }

    fn finish_restore(&mut self) -> Result<()> {
        self.finish_root()?;
        archive::finish_restore(&self.call, self.has_restored_kept)?;
        let sandbox = &self.call.sandbox;
        self.moment = Some(sandbox.journal.now(sandbox.children.exist()));
        self.gateway.send(Reply::Restored(true))
    }
}

/// Under gVisor no thread may be started, so jobs go to the runtime's pool.
fn spawn(job: Box<dyn FnOnce() + Send>) {
    tokio::task::spawn_blocking(job);
}

/// Both directions of the call, for a thread that may block.
struct Gateway {
    requests: Box<dyn Stream<Item = Result<TransferRequest>> + Send + Unpin>,
    replies: mpsc::Sender<Result<TransferReply>>,
}

impl Gateway {
    fn receive(&mut self) -> Result<Option<Step>> {
        let request = wait_for(self.requests.next())?.transpose()?;
        request.map(|request| request.step.ok_or_else(|| fault("a step of a transfer is unknown"))).transpose()
    }

    fn receive_content(&mut self) -> Result<Bytes> {
        match self.receive()? {
            Some(Step::Content(chunk)) => Ok(chunk),
            _ => Err(Reason::Interrupted.because("The transfer broke off.")),
        }
    }

    fn send(&self, reply: Reply) -> Result<()> {
        let sent = wait_for(self.replies.send(Ok(TransferReply { step: Some(reply) })))?;
        sent.map_err(|_| Reason::Interrupted.because("The transfer broke off."))
    }
}

fn wait_for<T>(gateway: impl Future<Output = T>) -> Result<T> {
    let outcome = Handle::current().block_on(timeout(MAX_SILENCE, gateway));
    outcome.map_err(|_| Reason::Interrupted.because("The gateway went silent."))
}

/// Every process is stopped until this is dropped.
struct Paused;

impl Paused {
    fn all() -> Self {
        sys::signal_all(libc::SIGSTOP);
        Self
    }
}

impl Drop for Paused {
    fn drop(&mut self) {
        sys::signal_all(libc::SIGCONT);
    }
}
