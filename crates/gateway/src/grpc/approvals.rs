//! `ApprovalService`.

use thimble_core::services::Approvals;
use thimble_proto::{
    streams::{GrpcReplies, to_grpc},
    v1::{self, approval_service_server::ApprovalService},
};
use tonic::{Request, Response, Result};

use super::{Grpc, unpack};

#[tonic::async_trait]
impl ApprovalService for Grpc<Approvals> {
    type WatchApprovalsStream = GrpcReplies<v1::Approval>;

    async fn list_approvals(
        &self,
        request: Request<v1::ListApprovalsRequest>,
    ) -> Result<Response<v1::ListApprovalsResponse>> {
        let (caller, request) = unpack(request)?;
        Ok(Response::new(self.0.list_approvals(caller, &request)?))
    }

    async fn watch_approvals(
        &self,
        request: Request<v1::ListApprovalsRequest>,
    ) -> Result<Response<Self::WatchApprovalsStream>> {
        let (caller, request) = unpack(request)?;
        Ok(Response::new(to_grpc(self.0.watch_approvals(caller, request)?)))
    }

    async fn list_grants(
        &self,
        request: Request<v1::ListGrantsRequest>,
    ) -> Result<Response<v1::ListApprovalsResponse>> {
        let (caller, request) = unpack(request)?;
        Ok(Response::new(self.0.list_grants(caller, &request)?))
    }

    async fn get_approval(&self, request: Request<v1::GetApprovalRequest>) -> Result<Response<v1::Approval>> {
        let (caller, request) = unpack(request)?;
        Ok(Response::new(self.0.get_approval(caller, request).await?))
    }

    async fn decide_approval(&self, request: Request<v1::DecideApprovalRequest>) -> Result<Response<v1::Approval>> {
        let (caller, request) = unpack(request)?;
        Ok(Response::new(self.0.decide_approval(caller, request).await?))
    }

    async fn revoke_approval(&self, request: Request<v1::RevokeApprovalRequest>) -> Result<Response<v1::Approval>> {
        let (caller, request) = unpack(request)?;
        Ok(Response::new(self.0.revoke_approval(caller, request).await?))
    }

    async fn reset_breaker(
        &self,
        request: Request<v1::ResetBreakerRequest>,
    ) -> Result<Response<v1::ResetBreakerResponse>> {
        let (caller, request) = unpack(request)?;
        Ok(Response::new(self.0.reset_breaker(caller, request).await?))
    }
}
