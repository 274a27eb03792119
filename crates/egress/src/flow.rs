//! One connection to the outside: checked, counted, closed when it is no longer allowed, and recorded at its end.

use std::{
    io,
    pin::Pin,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering},
    },
    task::{Context, Poll},
    time::{Duration, Instant},
};

use bytes::Bytes;
use thimble_audit::Record;
use thimble_model::entitlements::ranges;
use thimble_policy::Verdict;
use thimble_runtime::{cluster::Topic, metrics};
use tokio::{
    io::{AsyncRead, AsyncWrite, ReadBuf},
    net::TcpStream,
};
use tokio_util::task::task_tracker::TaskTrackerToken;

use super::{
    upstream,
    visitor::{Refusal, Target, Visitor},
};

/// The rules are checked again at most this often, and at least this often, which is what notices a TTL.
const RECHECK: (Duration, Duration) = (Duration::from_millis(200), Duration::from_secs(5));

pub struct Flow {
    visitor: Visitor,
    target: Target,
    began: Instant,
    pub sent: AtomicU64,
    pub received: AtomicU64,
    _held: (Arc<()>, TaskTrackerToken),
}

#[derive(Clone, Copy, PartialEq)]
pub enum Purpose {
    Tunnel,
    /// A company's proxy takes these as requests, and often refuses a tunnel to port 80.
    PlainHttp,
}

pub struct Opened {
    pub flow: Arc<Flow>,
    pub tcp: TcpStream,
    /// What the server has already sent.
    pub early: Bytes,
}

impl Visitor {
    /// Resolves the name once, checks the addresses, and dials those very addresses.
    pub async fn open(&self, target: &Target, purpose: Purpose) -> Result<Opened, Refusal> {
        let (egress, Target { host, port, grants }) = (&self.egress, target);
        let refuse = |why: &str| self.refuse(host, *port, why);
        if egress.audit.is_backed_up() {
            return Err(refuse("connections cannot be recorded now"));
        }
        let place = egress.guestbook.take_connection(self.session.id()).map_err(|why| refuse(&why))?;
        let (resolved, parent) = (egress.upstream.resolve(host).await, egress.upstream.parent_for(host));
        let granted = || grants.iter().flat_map(|grant| &grant.allow_ranges).map(|range| range.0.trunc());
        if let Some(address) = resolved
            .iter()
            .flatten()
            .find(|&&address| !ranges::may_dial(address, granted(), &egress.cluster.protected.cluster_cidrs))
        {
            // The sandbox need not learn the address.
            tracing::info!(%host, %address, "an allowed name resolves to a protected range");
            return Err(refuse(
                "it resolves to a private or cluster address, which the rule's allowRanges do not grant",
            ));
        }
        let connected = match (parent, resolved) {
            (Some(parent), _) if purpose == Purpose::PlainHttp => parent.connect().await.map(|tcp| (tcp, Bytes::new())),
            (Some(parent), _) => parent.tunnel(host, *port).await,
            (None, Ok(addresses)) => upstream::dial(&addresses, *port).await.map(|tcp| (tcp, Bytes::new())),
            (None, Err(_)) => Err(io::Error::other("its name does not resolve")),
        };
        metrics::CONNECTIONS.with_label_values(&["allow"]).inc();
        let (tcp, early) = connected.map_err(|error| self.unreachable(target, &error))?;
        let flow = Flow {
            visitor: self.clone(),
            target: target.clone(),
            began: Instant::now(),
            sent: 0.into(),
            received: 0.into(),
            _held: (place, egress.flows.token()),
        };
        Ok(Opened { flow: Arc::new(flow), tcp, early })
    }

    pub fn unreachable(&self, Target { host, port, .. }: &Target, error: &dyn std::error::Error) -> Refusal {
        let message = thimble_model::text::with_causes(error);
        let refusal = Refusal(
            http::StatusCode::BAD_GATEWAY,
            format!("Thimble allows {host}:{port}, but cannot reach it: {message}.\n"),
        );
        self.egress.audit.send(Record {
            event: "unreachable".into(),
            message,
            ..self.record(Verdict::Allow, host, *port)
        });
        refusal
    }
}

impl Flow {
    /// Runs `work` for as long as every rule that allowed the flow stands as it was.
    pub async fn carry(&self, work: impl Future) {
        let (egress, target) = (&self.visitor.egress, &self.target);
        let revoked = async {
            let session = Topic::Session(self.visitor.session.id().to_owned());
            let changes =
                egress.cluster.kubernetes.subscribe([session, Topic::Address(self.visitor.address), Topic::Settings]);
            loop {
                tokio::time::sleep(RECHECK.0).await;
                let now = Target { grants: self.visitor.grants_for(&target.host, target.port), ..target.clone() };
                if !target.is_covered_by(&now) {
                    break;
                }
                let _ = tokio::time::timeout(RECHECK.1, changes.changed()).await;
            }
        };
        tokio::select! {
            _ = work => {}
            () = revoked => {}
            () = egress.closing.cancelled() => {}
        }
    }
}

impl Target {
    /// A rule counts as the same if only its hosts or ports have changed, as it still names this one.
    fn is_covered_by(&self, now: &Self) -> bool {
        let stands = |old: &thimble_model::entitlements::Grant| {
            now.grants.iter().any(|new| {
                (&new.methods, &new.paths, &new.credential, &new.allow_ranges)
                    == (&old.methods, &old.paths, &old.credential, &old.allow_ranges)
            })
        };
        self.grants.iter().all(stands)
    }
}

impl Drop for Flow {
    fn drop(&mut self) {
        let (bytes_sent, bytes_received) = (*self.sent.get_mut(), *self.received.get_mut());
        metrics::EGRESS_BYTES.with_label_values(&["sent"]).inc_by(bytes_sent);
        metrics::EGRESS_BYTES.with_label_values(&["received"]).inc_by(bytes_received);
        let record = self.visitor.record(Verdict::Allow, &self.target.host, self.target.port);
        self.visitor.egress.audit.send(Record {
            bytes_sent,
            bytes_received,
            duration_seconds: self.began.elapsed().as_secs_f64(),
            ..record
        });
    }
}

/// The flow's socket, counting what passes.
pub struct Counted(pub Arc<Flow>, pub TcpStream);

impl AsyncRead for Counted {
    fn poll_read(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        let before = buffer.filled().len();
        Pin::new(&mut self.1)
            .poll_read(context, buffer)
            .map_ok(|()| _ = self.0.received.fetch_add((buffer.filled().len() - before) as u64, Ordering::Relaxed))
    }
}

impl AsyncWrite for Counted {
    fn poll_write(mut self: Pin<&mut Self>, context: &mut Context<'_>, data: &[u8]) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.1).poll_write(context, data).map_ok(|written| {
            self.0.sent.fetch_add(written as u64, Ordering::Relaxed);
            written
        })
    }

    fn poll_flush(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.1).poll_flush(context)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.1).poll_shutdown(context)
    }
}
