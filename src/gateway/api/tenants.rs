//! `TenantService`.

use std::time::Duration;

use thimble_proto::{
    Reason,
    v1::{self, tenant_service_server::TenantService},
};
use tonic::{Request, Response, Result};

use super::{Api, unwrap};
use crate::{
    audit::{Kind, NO_TENANT, Record},
    cluster::Key,
    resources::{Role, SandboxSession},
    store::{Store, unavailable},
};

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
        let sessions = cluster.sessions.find(&SandboxSession::of_tenant(&member.tenant));
        for session in &sessions {
            cluster.sessions.delete(&Key::of(&session.metadata), session.id(), None).await?;
        }
        // The records of those closings come from other parts and replicas, within a few seconds.
        tokio::time::sleep(Duration::from_secs(4)).await;
        if !self.flush_spool(Duration::from_secs(30)).await {
            return Err(Reason::StorageUnavailable.because("Records are still on their way to the store. Try again."));
        }
        let objects = self.0.store.delete_all(&Store::path(&member.tenant, &[])).await.map_err(unavailable)?;
        Ok(v1::PurgeTenantResponse { sessions: sessions.len() as u64, objects }.into())
    }
}
