//! `AuditService`.

use thimble_core::services::Audit;
use thimble_proto::{
    streams::{GrpcReplies, to_grpc},
    v1::{self, audit_service_server::AuditService},
};
use tonic::{Request, Response, Result};

use super::{Grpc, unpack};

#[tonic::async_trait]
impl AuditService for Grpc<Audit> {
    type FollowRecordsStream = GrpcReplies<v1::AuditRecord>;

    async fn list_records(
        &self,
        request: Request<v1::ListRecordsRequest>,
    ) -> Result<Response<v1::ListRecordsResponse>> {
        let (caller, request) = unpack(request)?;
        Ok(Response::new(self.0.list_records(caller, request).await?))
    }

    async fn follow_records(
        &self,
        request: Request<v1::ListRecordsRequest>,
    ) -> Result<Response<Self::FollowRecordsStream>> {
        let (caller, request) = unpack(request)?;
        Ok(Response::new(to_grpc(self.0.follow_records(caller, request).await?)))
    }

    async fn verify_records(
        &self,
        request: Request<v1::VerifyRecordsRequest>,
    ) -> Result<Response<v1::VerifyRecordsResponse>> {
        let (caller, request) = unpack(request)?;
        Ok(Response::new(self.0.verify_records(caller, request).await?))
    }

    async fn get_report(&self, request: Request<v1::SessionRef>) -> Result<Response<v1::Report>> {
        let (caller, request) = unpack(request)?;
        Ok(Response::new(self.0.get_report(caller, request).await?))
    }
}
