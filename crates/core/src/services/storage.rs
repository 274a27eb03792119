//! What the gateway does for the operator, the egress proxy and other gateways.

use std::{sync::Arc, time::Duration};

use thimble_audit::Record;
use thimble_model::resources::SandboxSession;
use thimble_proto::{
    Reason, Result,
    internal::{AdoptRequest, RecordRequest, SaveRequest, SaveResponse, SessionUid},
};
use thimble_runtime::cluster::{Cluster, SandboxPod};
use thimble_store::{trail::Spool, unavailable};
use tokio::time::timeout;

use crate::{
    archives::{self, Archives},
    fields::invalid,
    pipeline::Links,
};

#[derive(Clone)]
pub struct Storage {
    pub(crate) cluster: Arc<Cluster>,
    pub(crate) spool: Arc<Spool>,
    pub(crate) links: Arc<Links>,
    pub(crate) archives: Arc<Archives>,
}

impl Storage {
    pub async fn record(&self, request: RecordRequest) -> Result<()> {
        // All or none, since the sender repeats the whole request after an error.
        self.spool.check_open()?;
        self.spool.check_room()?;
        for line in &request.records {
            match serde_json::from_str::<Record>(line) {
                Ok(record) => self.spool.note(record),
                Err(error) => tracing::error!(%error, "a part sent a record that cannot be read"),
            }
        }
        // The sender forgets them once it has this answer.
        self.spool.flush().await.map_err(|error| Reason::AuditUnavailable.because(error.to_string()))?;
        Ok(())
    }

    pub async fn adopt(&self, request: AdoptRequest) -> Result<()> {
        let adopted = self.spool.adopt(request).await;
        adopted.map_err(|error| Reason::AuditUnavailable.because(error.to_string()))
    }

    pub async fn save(&self, request: SaveRequest) -> Result<SaveResponse> {
        let (session, pod) = self.session_and_pod(&request.session_uid).await?;
        let claim = pod.claim.as_ref().filter(|_| pod.uid == request.pod_uid);
        let claim = claim.ok_or_else(|| invalid("pod_uid", "is not the session's pod"))?;
        let daemon = self.links.for_archives(&pod).await?;
        let mut reply = SaveResponse { saved: true, ..SaveResponse::default() };
        if let Some(freeze) = request.freeze {
            let frozen = timeout(Duration::from_mins(1), daemon.freeze(freeze)).await;
            let frozen = frozen.unwrap_or_else(|_| Err("it does not answer".to_owned()));
            let frozen = frozen
                .map_err(|why| Reason::Interrupted.because(format!("The sandbox could not be stopped: {why}")))?;
            reply.saved = frozen.frozen;
            reply.stopped_processes = frozen.stopped_processes;
        }
        if reply.saved && !claim.durable {
            reply.archive = archives::new_id();
            let path = archives::of_session(&claim.tenant, session.id()).join(reply.archive.as_str());
            // A pod that stays keeps what cannot be saved. From one that is going, most is better than nothing.
            let must_be_whole = request.freeze.is_some() && !pod.is_terminating_or_ended();
            let manifest =
                self.archives.save_archive(&daemon, claim, &path, (&session.spec.thread, ""), must_be_whole).await?;
            reply.left_out = manifest.left_out.join(", ");
            // If the session ended during the save, its archives were deleted before this one was there.
            if self.cluster.session(session.id()).is_none_or(|now| !self.cluster.is_live(&now)) {
                self.archives.store.delete_all(&path).await.map_err(unavailable)?;
            }
        }
        Ok(reply)
    }

    pub async fn prepare(&self, request: SessionUid) -> Result<()> {
        let (_, pod) = self.session_and_pod(&request.uid).await?;
        self.links.for_archives(&pod).await?;
        Ok(())
    }

    /// Our caches may be a moment behind the operator's.
    async fn session_and_pod(&self, uid: &str) -> Result<(Arc<SandboxSession>, Arc<SandboxPod>)> {
        let cluster = &self.cluster;
        let find = || {
            let session = cluster.session(uid)?;
            let pod = cluster.pod_of(&session).filter(|pod| pod.daemon().is_some())?;
            Some((session, pod))
        };
        timeout(Duration::from_secs(3), cluster.changes_to(uid).until(find))
            .await
            .map_err(|_| Reason::SessionNotReady.because("The session has no pod that works."))
    }
}
