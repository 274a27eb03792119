//! What the gateway does for the operator, the egress proxy and other gateways.

use std::{sync::Arc, time::Duration};

use jiff::Timestamp;
use thimble_audit::Record;
use thimble_model::resources::SandboxSession;
use thimble_proto::{
    Reason, Result,
    internal::{AdoptRequest, InheritResponse, RecordRequest, SaveRequest, SaveResponse, SessionUid},
};
use thimble_runtime::cluster::{Cluster, SandboxPod};
use thimble_store::trail::Spool;
use tokio::time::timeout;

use super::wire_time;
use crate::{
    archives::{self, Archives, Occasion, Sandbox, SaveOutcome, history::Pruning},
    catalog::CATCH_UP,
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
        if !reply.saved || claim.durable && !self.archives.keeps_history(&session) {
            return Ok(reply);
        }
        let sandbox = Sandbox::new(session, &pod, daemon);
        let must_be_whole = request.freeze.is_some() && !pod.is_terminating_or_ended() && !claim.durable;
        let occasion = if request.freeze.is_some() { Occasion::Last { must_be_whole } } else { Occasion::Routine };
        let outcome = self.archives.save(&sandbox, occasion).await;
        let archive = match outcome {
            // The files are safe on their volume, and only their history has a gap.
            _ if claim.durable => None,
            Ok(SaveOutcome::Current(archive)) => archive,
            Ok(SaveOutcome::Busy | SaveOutcome::Unsupported) => {
                let folder =
                    archives::of_session(&claim.tenant, &claim.session_uid).join(archives::new_id(Timestamp::now()));
                Some(self.archives.save_tars(&sandbox, &folder, "", must_be_whole).await?)
            }
            Err(refusal) => return Err(refusal),
        };
        if let Some(archive) = archive {
            archive.id().clone_into(&mut reply.archive);
            reply.left_out = archive.manifest.left_out.join(", ");
        }
        // The janitor tries again.
        let _ = self.archives.prune(&sandbox.session, Pruning::ByAge).await;
        Ok(reply)
    }

    pub async fn prepare(&self, request: SessionUid) -> Result<()> {
        let (_, pod) = self.session_and_pod(&request.uid).await?;
        self.links.for_archives(&pod).await?;
        Ok(())
    }

    pub async fn inherit(&self, request: SessionUid) -> Result<InheritResponse> {
        let session =
            timeout(CATCH_UP, self.cluster.changes_to(&request.uid).until(|| self.cluster.session(&request.uid))).await;
        let session =
            session.map_err(|_| Reason::SessionNotReady.because("The gateway has not seen the session yet."))?;
        let Some(latest) = self.archives.inherit(&session).await? else { return Ok(InheritResponse::default()) };
        Ok(InheritResponse {
            archive: latest.id().to_owned(),
            saved_at: Some(wire_time(latest.manifest.created_at)),
            left_out: latest.manifest.left_out.join(", "),
            image: latest.manifest.image,
        })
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
