//! Removes all that a tenant has.

use std::{sync::Arc, time::Duration};

use jiff::Timestamp;
use thimble_audit::{Kind, NO_TENANT, Record};
use thimble_model::resources::{Role, SandboxSession};
use thimble_proto::{Reason, Result, v1};
use thimble_runtime::cluster::{Cluster, Key, SandboxPod};
use thimble_store::{
    Store,
    trail::{Spool, Trail},
    unavailable,
};
use tokio::time::{sleep, timeout};

use crate::{
    archives::Archives,
    auth::{Admission, Caller},
    shipping::Shipper,
};

/// Longer than a pod's grace period.
const POD_TIMEOUT: Duration = Duration::from_secs(150);
/// How long after a session's end a record of it can still be made. The purge lasts as long, so that it drops no record
/// of work that comes after it.
const LAST_RECORDS: Duration = Duration::from_secs(2);
const MAX_ROUNDS: u32 = 3;

#[derive(Clone)]
pub struct Tenants {
    pub(crate) admission: Arc<Admission>,
    pub(crate) cluster: Arc<Cluster>,
    pub(crate) spool: Arc<Spool>,
    pub(crate) trail: Trail,
    pub(crate) shipper: Shipper,
    pub(crate) archives: Arc<Archives>,
}

impl Tenants {
    pub async fn purge_tenant(
        &self,
        caller: Caller,
        request: v1::PurgeTenantRequest,
    ) -> Result<v1::PurgeTenantResponse> {
        let cluster = &self.cluster;
        let member = self.admission.admit(caller, &request.tenant, &[Role::Admin])?;
        self.spool.note(member.attribute(Record {
            event: "purge".into(),
            message: member.tenant.to_string(),
            ..Record::new(Kind::Lifecycle, NO_TENANT)
        }));
        let tenant = &*member.tenant;
        let mut sessions = 0;
        for round in 1.. {
            sessions += self.end_sessions(tenant).await?;
            // What other parts and replicas have to record of those endings is dropped rather than waited for.
            self.trail.mark_purged_until(tenant, Timestamp::now() + LAST_RECORDS).await.map_err(unavailable)?;
            sleep(LAST_RECORDS).await;
            let sessions_left = cluster.sessions.count(&SandboxSession::of_tenant(tenant));
            let pods_left = cluster.pods.count(&SandboxPod::of_tenant(tenant));
            if sessions_left == 0 && pods_left == 0 {
                break;
            }
            if round == MAX_ROUNDS {
                return Err(
                    Reason::Interrupted.because("The tenant keeps opening sessions. Stop its calls, and purge again.")
                );
            }
        }
        if !self.shipper.flush(Duration::from_secs(30)).await {
            return Err(Reason::StorageUnavailable.because("Records are still on their way to the store. Try again."));
        }
        let packs = self.archives.chunks(tenant).delete_packs().await?;
        let objects = packs + self.archives.store.delete_all(&Store::path(tenant, &[])).await.map_err(unavailable)?;
        Ok(v1::PurgeTenantResponse { sessions, objects })
    }

    /// Deletes the tenant's sessions and waits until its pods are gone. Returns how many sessions there were.
    async fn end_sessions(&self, tenant: &str) -> Result<u64> {
        let cluster = &self.cluster;
        let sessions = cluster.sessions.find(&SandboxSession::of_tenant(tenant));
        for session in &sessions {
            cluster.sessions.delete(&Key::of(&session.metadata), session.id(), None).await?;
        }
        let pods = || cluster.pods.count(&SandboxPod::of_tenant(tenant));
        let all_gone = cluster.pods.changes().until(|| (pods() == 0).then_some(()));
        timeout(POD_TIMEOUT, all_gone).await.map_err(|_| {
            Reason::Interrupted.because(format!(
                "The purge is not done: {} of the tenant's pods still run, and nothing stored was removed. Check the \
                 operator and their nodes, stop the tenant's calls, and purge again.",
                pods()
            ))
        })?;
        Ok(sessions.len() as u64)
    }
}
