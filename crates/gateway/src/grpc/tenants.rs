//! `TenantService`.

use thimble_core::services::Tenants;
use thimble_proto::v1::{self, tenant_service_server::TenantService};
use tonic::{Request, Response, Result};

use super::{Grpc, unpack};

#[tonic::async_trait]
impl TenantService for Grpc<Tenants> {
    async fn purge_tenant(
        &self,
        request: Request<v1::PurgeTenantRequest>,
    ) -> Result<Response<v1::PurgeTenantResponse>> {
        let (caller, request) = unpack(request)?;
        Ok(Response::new(self.0.purge_tenant(caller, request).await?))
    }
}
