//! The gateway's side of a daemon's `Transfer` call. All that the daemon sends is taken as hostile.

use std::time::Duration;

use futures::{StreamExt, stream::BoxStream};
use thimble_proto::{
    Reason, Refusal, Result,
    internal::{
        TransferReply, TransferRequest,
        transfer_reply::{Ready, Step as Reply},
        transfer_request::{Purpose, Step},
    },
};
use tokio::{sync::mpsc, time::timeout};
use tokio_stream::wrappers::ReceiverStream;

use super::daemon_failed;
use crate::pipeline::ArchiveLink;

pub(super) const MAX_SILENCE: Duration = Duration::from_mins(2);
/// For what the daemon answers only after long work: another transfer, or deleting and writing files.
pub(super) const MAX_WORK: Duration = Duration::from_mins(10);
const MAX_CLOSING: Duration = Duration::from_secs(5);

pub struct Transfer {
    pub ready: Ready,
    requests: mpsc::Sender<TransferRequest>,
    replies: BoxStream<'static, Result<TransferReply, String>>,
}

impl Transfer {
    /// Waits for the daemon's earlier transfers to end. `None` if the daemon is older than format 2.
    pub async fn begin(daemon: &ArchiveLink, purpose: Purpose) -> Result<Option<Self>> {
        let (requests, to_send) = mpsc::channel(4);
        let _ = requests.try_send(TransferRequest { step: Some(Step::Begin(purpose.into())) });
        let replies = timeout(MAX_WORK, daemon.transfer(ReceiverStream::new(to_send))).await.map_err(|_| silent())?;
        let Some(replies) = replies.map_err(daemon_failed)? else { return Ok(None) };
        let mut transfer = Self { ready: Ready::default(), requests, replies };
        let Reply::Ready(ready) = transfer.receive(MAX_SILENCE).await? else { return Err(out_of_turn()) };
        transfer.ready = ready;
        Ok(Some(transfer))
    }

    /// For a step before which the daemon has nothing to say, unless it has failed.
    pub async fn send(&mut self, step: Step) -> Result<()> {
        let reply = tokio::select! {
            biased;
            Ok(()) = self.requests.send(TransferRequest { step: Some(step) }) => return Ok(()),
            reply = timeout(MAX_WORK, self.replies.next()) => reply.map_err(|_| silent())?,
        };
        Err(reply.and_then(Result::err).map_or_else(out_of_turn, daemon_failed))
    }

    pub async fn receive(&mut self, within: Duration) -> Result<Reply> {
        let reply = timeout(within, self.replies.next()).await.map_err(|_| silent())?;
        reply.transpose().map_err(daemon_failed)?.and_then(|reply| reply.step).ok_or_else(out_of_turn)
    }

    /// Returns once the daemon has taken the last step, and accepts calls again.
    pub async fn close(self) {
        let Self { requests, mut replies, .. } = self;
        drop(requests);
        let _ = timeout(MAX_CLOSING, replies.next()).await;
    }
}

pub(super) fn silent() -> Refusal {
    Reason::Interrupted.because("The sandbox went silent while its files were being transferred.")
}

pub(super) fn out_of_turn() -> Refusal {
    Reason::SandboxFault.because("The sandbox sent a reply that makes no sense while its files were being transferred.")
}
