//! `SessionService`.

use thimble_core::services::Sessions;
use thimble_proto::v1::{self, session_service_server::SessionService};
use tonic::{Request, Response, Result};

use super::{Grpc, unpack};

#[tonic::async_trait]
impl SessionService for Grpc<Sessions> {
    async fn open_session(
        &self,
        request: Request<v1::OpenSessionRequest>,
    ) -> Result<Response<v1::OpenSessionResponse>> {
        let (caller, request) = unpack(request)?;
        Ok(Response::new(self.0.open_session(caller, request).await?))
    }

    async fn get_session(&self, request: Request<v1::SessionRef>) -> Result<Response<v1::Session>> {
        let (caller, request) = unpack(request)?;
        Ok(Response::new(self.0.get_session(caller, &request)?))
    }

    async fn list_sessions(
        &self,
        request: Request<v1::ListSessionsRequest>,
    ) -> Result<Response<v1::ListSessionsResponse>> {
        let (caller, request) = unpack(request)?;
        Ok(Response::new(self.0.list_sessions(caller, &request)?))
    }

    async fn update_session(&self, request: Request<v1::UpdateSessionRequest>) -> Result<Response<v1::Session>> {
        let (caller, request) = unpack(request)?;
        Ok(Response::new(self.0.update_session(caller, request).await?))
    }

    async fn close_session(&self, request: Request<v1::SessionRef>) -> Result<Response<v1::CloseSessionResponse>> {
        let (caller, request) = unpack(request)?;
        Ok(Response::new(self.0.close_session(caller, request).await?))
    }

    async fn keep_alive(&self, request: Request<v1::SessionRef>) -> Result<Response<v1::Session>> {
        let (caller, request) = unpack(request)?;
        Ok(Response::new(self.0.keep_alive(caller, request).await?))
    }

    async fn issue_token(&self, request: Request<v1::IssueTokenRequest>) -> Result<Response<v1::IssueTokenResponse>> {
        let (caller, request) = unpack(request)?;
        Ok(Response::new(self.0.issue_token(caller, request).await?))
    }

    async fn revoke_tokens(
        &self,
        request: Request<v1::RevokeTokensRequest>,
    ) -> Result<Response<v1::RevokeTokensResponse>> {
        let (caller, request) = unpack(request)?;
        Ok(Response::new(self.0.revoke_tokens(caller, request).await?))
    }

    async fn set_credential(
        &self,
        request: Request<v1::SetCredentialRequest>,
    ) -> Result<Response<v1::SetCredentialResponse>> {
        let (caller, request) = unpack(request)?;
        Ok(Response::new(self.0.set_credential(caller, request).await?))
    }

    async fn list_blocked_hosts(
        &self,
        request: Request<v1::SessionRef>,
    ) -> Result<Response<v1::ListBlockedHostsResponse>> {
        let (caller, request) = unpack(request)?;
        Ok(Response::new(self.0.list_blocked_hosts(caller, request).await?))
    }
}
