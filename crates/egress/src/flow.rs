//! One connection to the outside: checked, counted, closed when it is no longer allowed, and recorded at its end.

use std::{
    io,
    pin::Pin,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering},
    },
    task::{Context, Poll, ready},
    time::{Duration, Instant},
};

use bytes::Bytes;
use thimble_audit::Record;
use thimble_policy::Verdict;
use thimble_runtime::{cluster::Topic, metrics};
use tokio::{
    io::{AsyncRead, AsyncWrite, ReadBuf},
    net::TcpStream,
};
use tokio_util::task::task_tracker::TaskTrackerToken;

use super::{
    checks::Target,
    sandbox::{ErrorReply, Sandbox},
    upstream,
    usage::Slot,
};

/// A flow's grants are checked again after each change in the cluster, but no more often than this.
const MIN_RECHECK_INTERVAL: Duration = Duration::from_millis(200);
/// They are also checked after this long without a change, because nothing announces the end of a session's TTL.
const MAX_WAIT_FOR_CHANGE: Duration = Duration::from_secs(5);

/// The accounts of one connection. Dropping it writes the audit record.
pub struct Flow {
    sandbox: Sandbox,
    target: Target,
    began: Instant,
    pub sent: AtomicU64,
    pub received: AtomicU64,
    /// Counts against the session's limit on connections.
    _slot: Slot,
    /// Makes shutdown wait for this flow's record.
    _shutdown_guard: TaskTrackerToken,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Purpose {
    Tunnel,
    /// A company's proxy takes these as requests, and often refuses a tunnel to port 80.
    PlainHttp,
}

/// An open connection to a server.
pub struct Outbound {
    pub flow: Arc<Flow>,
    pub tcp: TcpStream,
    /// Bytes from the server that were read along with a parent proxy's reply.
    pub already_read: Bytes,
}

impl Sandbox {
    /// Resolves the name once, checks the addresses, and dials those very addresses, so that a second answer from DNS
    /// cannot lead elsewhere. A parent proxy is given the name, and resolves it again itself.
    pub async fn open(&self, target: &Target, purpose: Purpose) -> Result<Outbound, ErrorReply> {
        let egress = &self.egress;
        let host = &target.host;
        let port = target.port;
        let refuse = |reason: &str| self.refuse(host, port, reason);
        if egress.audit.is_backed_up() {
            return Err(refuse("connections cannot be recorded now"));
        }
        let slot = egress.usage.reserve_connection(self.session.id()).map_err(|reason| refuse(&reason))?;
        let resolved = egress.upstream.resolve(host).await;
        let parent = egress.upstream.parent_for(host);
        if let Ok(addresses) = &resolved
            && let Some(address) = target.forbidden_address(addresses, &egress.cluster.protected)
        {
            // The address goes to the log only, so that the sandbox does not learn it.
            tracing::info!(%host, %address, "an allowed name resolves to a protected range");
            return Err(refuse(
                "it resolves to a private or cluster address, which the rule's allowRanges do not grant",
            ));
        }
        let connected = match (parent, resolved) {
            (Some(parent), _) if purpose == Purpose::PlainHttp => parent.connect().await.map(|tcp| (tcp, Bytes::new())),
            (Some(parent), _) => parent.tunnel(host, port).await,
            (None, Ok(addresses)) => upstream::dial(&addresses, port).await.map(|tcp| (tcp, Bytes::new())),
            (None, Err(_)) => Err(io::Error::other("its name does not resolve")),
        };
        metrics::CONNECTIONS.with_label_values(&["allow"]).inc();
        let (tcp, already_read) = connected.map_err(|error| self.unreachable(target, &error))?;
        let flow = Flow {
            sandbox: self.clone(),
            target: target.clone(),
            began: Instant::now(),
            sent: 0.into(),
            received: 0.into(),
            _slot: slot,
            _shutdown_guard: egress.flows.token(),
        };
        Ok(Outbound { flow: Arc::new(flow), tcp, already_read })
    }

    /// Records that an allowed target could not be reached, and returns the reply to the sandbox.
    pub fn unreachable(&self, target: &Target, error: &dyn std::error::Error) -> ErrorReply {
        let host = &target.host;
        let port = target.port;
        let message = thimble_model::text::with_causes(error);
        let refusal = ErrorReply {
            status: http::StatusCode::BAD_GATEWAY,
            message: format!("Thimble allows {host}:{port}, but cannot reach it: {message}.\n"),
        };
        self.egress.audit.send(Record {
            event: "unreachable".into(),
            message,
            ..self.record(Verdict::Allow, host, port)
        });
        refusal
    }
}

impl Flow {
    /// Runs `work` until it ends, a grant that allowed the flow is changed or removed, or the proxy shuts down.
    pub async fn run_while_allowed(&self, work: impl Future) {
        tokio::select! {
            _ = work => {}
            () = self.revoked() => {}
            () = self.sandbox.egress.closing.cancelled() => {}
        }
    }

    /// Returns once the flow is no longer allowed.
    async fn revoked(&self) {
        let sandbox = &self.sandbox;
        let topics =
            [Topic::Session(sandbox.session.id().to_owned()), Topic::Address(sandbox.address), Topic::Settings];
        let changes = sandbox.egress.cluster.kubernetes.subscribe(topics);
        loop {
            tokio::time::sleep(MIN_RECHECK_INTERVAL).await;
            let current = sandbox.grants_for(&self.target.host, self.target.port);
            if !self.target.is_still_allowed(&current) {
                return;
            }
            let _ = tokio::time::timeout(MAX_WAIT_FOR_CHANGE, changes.changed()).await;
        }
    }
}

impl Drop for Flow {
    fn drop(&mut self) {
        let bytes_sent = *self.sent.get_mut();
        let bytes_received = *self.received.get_mut();
        metrics::EGRESS_BYTES.with_label_values(&["sent"]).inc_by(bytes_sent);
        metrics::EGRESS_BYTES.with_label_values(&["received"]).inc_by(bytes_received);
        let record = self.sandbox.record(Verdict::Allow, &self.target.host, self.target.port);
        self.sandbox.egress.audit.send(Record {
            bytes_sent,
            bytes_received,
            duration_seconds: self.began.elapsed().as_secs_f64(),
            ..record
        });
    }
}

/// The flow's socket, counting what passes.
pub struct CountingStream {
    pub flow: Arc<Flow>,
    pub tcp: TcpStream,
}

impl AsyncRead for CountingStream {
    fn poll_read(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        let before = buffer.filled().len();
        ready!(Pin::new(&mut self.tcp).poll_read(context, buffer))?;
        let read = buffer.filled().len() - before;
        self.flow.received.fetch_add(read as u64, Ordering::Relaxed);
        Poll::Ready(Ok(()))
    }
}

impl AsyncWrite for CountingStream {
    fn poll_write(mut self: Pin<&mut Self>, context: &mut Context<'_>, data: &[u8]) -> Poll<io::Result<usize>> {
        let written = ready!(Pin::new(&mut self.tcp).poll_write(context, data))?;
        self.flow.sent.fetch_add(written as u64, Ordering::Relaxed);
        Poll::Ready(Ok(written))
    }

    fn poll_flush(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.tcp).poll_flush(context)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.tcp).poll_shutdown(context)
    }
}
