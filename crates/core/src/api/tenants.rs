//! `TenantService`.

use std::time::Duration;

use jiff::Timestamp;
use thimble_audit::{Kind, NO_TENANT, Record};
use thimble_model::resources::{Role, SandboxSession};
use thimble_proto::{
    Reason,
    v1::{self, tenant_service_server::TenantService},
};
use thimble_runtime::cluster::{Key, SandboxPod};
use thimble_store::{Store, unavailable};
use tokio::time::{sleep, timeout};
use tonic::{Request, Response, Result};

use super::{Api, unwrap};

/// Longer than a pod's grace period.
const POD_PATIENCE: Duration = Duration::from_secs(150);
/// How long after a session's end a record of it can still be made. The purge lasts as long, so that it drops no record
/// of work that comes after it.
const LAST_RECORDS: Duration = Duration::from_secs(2);
const MAX_ROUNDS: u32 = 3;

#[tonic::async_trait]
impl TenantService for Api {
    async fn purge_tenant(
        &self,
        request: Request<v1::PurgeTenantRequest>,
    ) -> Result<Response<v1::PurgeTenantResponse>> {
        let (caller, request) = unwrap(request)?;
        let (cluster, member) = (&self.0.cluster, self.0.admit(caller, &request.tenant, &[Role::Admin])?);
        self.0.spool.note(member.sign(Record {
            event: "purge".into(),
            message: member.tenant.to_string(),
            ..Record::new(Kind::Lifecycle, NO_TENANT)
        }));
        let tenant = &*member.tenant;
        let mut sessions = 0;
        for round in 1.. {
            sessions += self.end_sessions(tenant).await?;
            // What other parts and replicas have to record of those endings is dropped rather than waited for.
            self.0.trail.refuse_until(tenant, Timestamp::now() + LAST_RECORDS).await.map_err(unavailable)?;
            sleep(LAST_RECORDS).await;
            if cluster.sessions.count(&SandboxSession::of_tenant(tenant))
                + cluster.pods.count(&SandboxPod::of_tenant(tenant))
                == 0
            {
                break;
            }
            if round == MAX_ROUNDS {
                return Err(
                    Reason::Interrupted.because("The tenant keeps opening sessions. Stop its calls, and purge again.")
                );
            }
        }
        if !self.flush_spool(Duration::from_secs(30)).await {
            return Err(Reason::StorageUnavailable.because("Records are still on their way to the store. Try again."));
        }
        let objects = self.0.store.delete_all(&Store::path(tenant, &[])).await.map_err(unavailable)?;
        Ok(v1::PurgeTenantResponse { sessions, objects }.into())
    }
}

impl Api {
    /// Deletes the tenant's sessions and waits until its pods are gone. Returns how many sessions there were.
    async fn end_sessions(&self, tenant: &str) -> Result<u64> {
        let cluster = &self.0.cluster;
        let sessions = cluster.sessions.find(&SandboxSession::of_tenant(tenant));
        for session in &sessions {
            cluster.sessions.delete(&Key::of(&session.metadata), session.id(), None).await?;
        }
        let pods = || cluster.pods.count(&SandboxPod::of_tenant(tenant));
        let all_gone = cluster.pods.changes().until(|| (pods() == 0).then_some(()));
        timeout(POD_PATIENCE, all_gone).await.map_err(|_| {
            Reason::Interrupted.because(format!(
                "The purge is not done: {} of the tenant's pods still run, and nothing stored was removed. Check the \
                 operator and their nodes, stop the tenant's calls, and purge again.",
                pods()
            ))
        })?;
        Ok(sessions.len() as u64)
    }
}
