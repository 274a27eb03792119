//! The gateway's connections to daemons. Each accepts only the certificate that the operator pinned for its pod.

use std::{
    collections::HashMap,
    sync::Arc,
    time::{Duration, Instant},
};

use futures::{Stream, StreamExt, TryStreamExt, stream::BoxStream};
use parking_lot::Mutex;
use prost::Message;
use thimble_model::text::{clip, visible};
use thimble_policy::{Policies, Policy};
use thimble_proto::{
    Reason, Result,
    internal::{
        ArchiveRequest, Chunk, Context, Empty, FreezeRequest, FreezeResponse, RestoreRequest, TransferReply,
        TransferRequest, daemon_service_client::DaemonServiceClient,
    },
    pod::CONTEXT_HEADER,
    v1::file_service_client::FileServiceClient,
};
use thimble_runtime::{
    cluster::{SandboxPod, sandbox::Inspection},
    link::Dialer,
};
use tokio::sync::OnceCell;
use tokio_stream::wrappers::ReceiverStream;
use tonic::{
    metadata::BinaryMetadataValue,
    service::{Interceptor, interceptor::InterceptedService},
    transport::Channel,
};

use crate::archives::Archives;

/// Bounds the memory for connections by the sessions in use, rather than by all that there are.
const MAX_IDLE: Duration = Duration::from_mins(5);

pub struct Links {
    dialer: Dialer,
    archives: Arc<Archives>,
    /// By pod UID, with when each was last used. A warm pod's has no time, and is never closed as idle.
    open: Mutex<HashMap<String, (Arc<Link>, Option<Instant>)>>,
}

struct Link {
    daemon: Inspection,
    channel: Channel,
    /// Set once the pod is known to have its session's files.
    prepared: OnceCell<()>,
}

/// A pod's daemon, called in one context. It can do anything, so only the pipeline can use it.
#[derive(Clone)]
pub struct Daemon(InterceptedService<Channel, ContextHeader>);

#[derive(Clone)]
pub struct ContextHeader(BinaryMetadataValue);

impl Interceptor for ContextHeader {
    fn call(&mut self, mut request: tonic::Request<()>) -> tonic::Result<tonic::Request<()>> {
        request.metadata_mut().insert_bin(CONTEXT_HEADER, self.0.clone());
        Ok(request)
    }
}

impl Daemon {
    pub(super) fn processes(self) -> DaemonServiceClient<InterceptedService<Channel, ContextHeader>> {
        DaemonServiceClient::new(self.0)
    }

    pub(super) fn files(self) -> FileServiceClient<InterceptedService<Channel, ContextHeader>> {
        FileServiceClient::new(self.0)
    }
}

/// A daemon that can only be asked to save and restore its files.
#[derive(Clone)]
pub struct ArchiveLink(pub(super) Daemon);

/// Its errors are the daemon's words, made safe to show.
impl ArchiveLink {
    pub async fn is_restored(&self) -> Result<bool, String> {
        Ok(self.0.clone().processes().status(Empty {}).await.map_err(safe_text)?.into_inner().restored)
    }

    pub async fn freeze(&self, request: FreezeRequest) -> Result<FreezeResponse, String> {
        Ok(self.0.clone().processes().freeze(request).await.map_err(safe_text)?.into_inner())
    }

    /// `None` if the daemon is older than this call.
    pub async fn transfer(
        &self,
        requests: ReceiverStream<TransferRequest>,
    ) -> Result<Option<BoxStream<'static, Result<TransferReply, String>>>, String> {
        match self.0.clone().processes().transfer(requests).await {
            Err(status) if status.code() == tonic::Code::Unimplemented => Ok(None),
            replies => Ok(Some(replies.map_err(safe_text)?.into_inner().map_err(safe_text).boxed())),
        }
    }

    pub async fn archive(
        &self,
        request: ArchiveRequest,
    ) -> Result<impl Stream<Item = Result<Chunk, String>> + use<>, String> {
        let chunks = self.0.clone().processes().archive(request).await.map_err(safe_text)?;
        Ok(chunks.into_inner().map_err(safe_text))
    }

    pub async fn restore(self, pieces: ReceiverStream<RestoreRequest>) -> Result<(), String> {
        self.0.processes().restore(pieces).await.map(drop).map_err(safe_text)
    }
}

#[expect(clippy::needless_pass_by_value, reason = "it is given to map_err")]
fn safe_text(status: tonic::Status) -> String {
    visible(&clip(status.message(), 500))
}

impl Links {
    pub fn new(dialer: Dialer, archives: Arc<Archives>) -> Self {
        Self { dialer, archives, open: Mutex::default() }
    }

    fn link_to(&self, pod: &SandboxPod) -> Option<Arc<Link>> {
        let daemon = pod.daemon()?;
        let mut open = self.open.lock();
        let used = pod.claim.is_some().then(Instant::now);
        match open.get_mut(&pod.uid) {
            Some((link, last)) if link.daemon.certificate == daemon.certificate => {
                *last = used;
                Some(link.clone())
            }
            _ => {
                let link = Arc::new(Link {
                    daemon: daemon.clone(),
                    channel: self.dialer.inspected(daemon),
                    prepared: OnceCell::new(),
                });
                open.insert(pod.uid.clone(), (link.clone(), used));
                Some(link)
            }
        }
    }

    /// Whether the pod is known to have the files that it was to start with.
    pub fn has_files(&self, pod: &SandboxPod) -> bool {
        pod.claim.as_ref().is_some_and(|claim| claim.origin.is_none())
            || self.open.lock().get(&pod.uid).is_some_and(|(link, _)| link.prepared.initialized())
    }

    /// Connects to warm pods ahead of need, which takes the handshake out of a warm open.
    pub fn note_change(&self, old: Option<&SandboxPod>, new: Option<&SandboxPod>) {
        match (old, new) {
            (Some(old), None) => drop(self.open.lock().remove(&old.uid)),
            (_, Some(pod)) if pod.claim.is_some() => {
                // A warm pod's connection is kept for good. From its claim on, it may be closed as idle.
                if let Some((_, last_used)) = self.open.lock().get_mut(&pod.uid) {
                    last_used.get_or_insert_with(Instant::now);
                }
            }
            (_, Some(pod)) if pod.is_usable() && !old.is_some_and(SandboxPod::is_usable) => {
                if let Some(link) = self.link_to(pod) {
                    tokio::spawn(async move { DaemonServiceClient::new(link.channel.clone()).hello(Empty {}).await });
                }
            }
            _ => {}
        }
    }

    pub async fn keep_closing_idle(self: Arc<Self>) {
        loop {
            tokio::time::sleep(MAX_IDLE / 5).await;
            self.open.lock().retain(|_, (_, used)| used.is_none_or(|used| used.elapsed() < MAX_IDLE));
        }
    }

    /// The pod's daemon, once it has the files that it is to start with. What the pod's claim says is added to
    /// `context`.
    pub(super) async fn daemon(&self, pod: &SandboxPod, context: Context) -> Result<Daemon> {
        let restarting = || Reason::SessionNotReady.because("The sandbox is restarting.");
        let link = self.link_to(pod).ok_or_else(restarting)?;
        let claim = pod.claim.as_ref().ok_or_else(restarting)?;
        let context = Context {
            session_uid: claim.session_uid.clone(),
            memory_bytes: claim.size.memory.whole(),
            disk_bytes: claim.size.disk.whole(),
            processes: claim.size.processes,
            durable: claim.durable,
            ..context
        };
        let daemon = Daemon(InterceptedService::new(
            link.channel.clone(),
            ContextHeader(BinaryMetadataValue::from_bytes(&context.encode_to_vec())),
        ));
        if let Some(origin) = &claim.origin {
            // Boxed, or every command would carry room for a restore.
            link.prepared
                .get_or_try_init(|| Box::pin(self.archives.restore_origin(ArchiveLink(daemon.clone()), claim, origin)))
                .await?;
        }
        Ok(daemon)
    }

    /// For saving and restoring on the operator's word. Its file rules deny everything.
    pub async fn for_archives(&self, pod: &SandboxPod) -> Result<ArchiveLink> {
        let policies = Policies::new(Arc::new(Policy::refusing("storage", "")), Vec::new());
        let context = Context { file_rules: policies.file_rules().to_json(), ..Context::default() };
        self.daemon(pod, context).await.map(ArchiveLink)
    }
}
