//! What the gateway does for the operator, the egress proxy and other gateways, over mutual TLS.

use std::{sync::Arc, time::Duration};

use thimble_audit::Record;
use thimble_model::{
    resources::SandboxSession,
    text::{clip, visible},
};
use thimble_proto::{
    Reason,
    internal::{
        AdoptRequest, Empty, RecordRequest, SaveRequest, SaveResponse, SessionUid,
        storage_service_server::StorageService,
    },
    transport::Part,
};
use thimble_runtime::{cluster::SandboxPod, link::require};
use thimble_store::unavailable;
use tokio::time::timeout;
use tonic::{Request, Response, Result};

use super::{Api, invalid};
use crate::archives;

#[tonic::async_trait]
impl StorageService for Api {
    async fn record(&self, request: Request<RecordRequest>) -> Result<Response<Empty>> {
        require(&request, Part::Operator).or_else(|_| require(&request, Part::Egress))?;
        // All or none, since the sender repeats the whole request after an error.
        self.0.spool.check_open()?;
        self.0.spool.check_room()?;
        for line in &request.get_ref().records {
            match serde_json::from_str::<Record>(line) {
                Ok(record) => self.0.spool.note(record),
                Err(error) => tracing::error!(%error, "a part sent a record that cannot be read"),
            }
        }
        // The sender forgets them once it has this answer.
        self.0.spool.flush().await.map_err(|error| Reason::AuditUnavailable.because(error.to_string()))?;
        Ok(Empty {}.into())
    }

    async fn adopt(&self, request: Request<AdoptRequest>) -> Result<Response<Empty>> {
        require(&request, Part::Gateway)?;
        let adopted = self.0.spool.adopt(request.into_inner()).await;
        adopted.map(|()| Empty {}.into()).map_err(|error| Reason::AuditUnavailable.because(error.to_string()))
    }

    async fn save(&self, request: Request<SaveRequest>) -> Result<Response<SaveResponse>> {
        require(&request, Part::Operator)?;
        let request = request.into_inner();
        let (session, pod) = self.session_and_pod(&request.session_uid).await?;
        let claim = pod
            .claim
            .as_ref()
            .filter(|_| pod.uid == request.pod_uid)
            .ok_or_else(|| invalid("pod_uid", "is not the session's pod"))?;
        let (daemon, mut reply) =
            (self.0.daemon_for_storage(&pod).await?, SaveResponse { saved: true, ..SaveResponse::default() });
        if let Some(freeze) = request.freeze {
            let frozen = timeout(Duration::from_mins(1), daemon.clone().processes().freeze(freeze)).await;
            let frozen = frozen
                .map_err(|_| "it does not answer".to_owned())
                .and_then(|answer| answer.map_err(|status| visible(&clip(status.message(), 500))));
            let frozen = frozen
                .map_err(|why| Reason::Interrupted.because(format!("The sandbox could not be stopped: {why}")))?
                .into_inner();
            (reply.saved, reply.stopped_processes) = (frozen.frozen, frozen.stopped_processes);
        }
        if reply.saved && !claim.durable {
            reply.archive = archives::new_id();
            let path = archives::of_session(&claim.tenant, session.id()).join(reply.archive.as_str());
            // A pod that stays keeps what cannot be saved. From one that is going, most is better than nothing.
            let must_be_whole = request.freeze.is_some() && !pod.is_leaving();
            let manifest =
                self.0.save_archive(&daemon, claim, &path, (&session.spec.thread, ""), must_be_whole).await?;
            reply.left_out = manifest.left_out.join(", ");
            // The session may have ended meanwhile, and its files with it, but for these.
            if self.0.cluster.session(session.id()).is_none_or(|now| !self.0.cluster.is_live(&now)) {
                self.0.store.delete_all(&path).await.map_err(unavailable)?;
            }
        }
        Ok(reply.into())
    }

    async fn prepare(&self, request: Request<SessionUid>) -> Result<Response<Empty>> {
        require(&request, Part::Operator)?;
        self.0.daemon_for_storage(&self.session_and_pod(&request.get_ref().uid).await?.1).await?;
        Ok(Empty {}.into())
    }
}

impl Api {
    /// Our caches may be a moment behind the operator's.
    async fn session_and_pod(&self, uid: &str) -> Result<(Arc<SandboxSession>, Arc<SandboxPod>)> {
        let cluster = &self.0.cluster;
        let find = || {
            cluster.session(uid).and_then(|session| {
                Some((session.clone(), cluster.pod_of(&session).filter(|pod| pod.daemon().is_some())?))
            })
        };
        timeout(Duration::from_secs(3), cluster.changes_to(uid).until(find))
            .await
            .map_err(|_| Reason::SessionNotReady.because("The session has no pod that works."))
    }
}
