//! `StorageService`, which only Thimble's other parts may call. Their certificates say which part they are.

use thimble_core::services::Storage;
use thimble_proto::{
    internal::{
        AdoptRequest, Empty, InheritResponse, RecordRequest, SaveRequest, SaveResponse, SessionUid,
        storage_service_server::StorageService,
    },
    transport::Part,
};
use thimble_runtime::link::require;
use tonic::{Request, Response, Result};

use super::Grpc;

#[tonic::async_trait]
impl StorageService for Grpc<Storage> {
    async fn record(&self, request: Request<RecordRequest>) -> Result<Response<Empty>> {
        require(&request, Part::Operator).or_else(|_| require(&request, Part::Egress))?;
        self.0.record(request.into_inner()).await?;
        Ok(Response::new(Empty {}))
    }

    async fn adopt(&self, request: Request<AdoptRequest>) -> Result<Response<Empty>> {
        require(&request, Part::Gateway)?;
        self.0.adopt(request.into_inner()).await?;
        Ok(Response::new(Empty {}))
    }

    async fn save(&self, request: Request<SaveRequest>) -> Result<Response<SaveResponse>> {
        require(&request, Part::Operator)?;
        Ok(Response::new(self.0.save(request.into_inner()).await?))
    }

    async fn inherit(&self, request: Request<SessionUid>) -> Result<Response<InheritResponse>> {
        require(&request, Part::Operator)?;
        Ok(Response::new(self.0.inherit(request.into_inner()).await?))
    }

    async fn prepare(&self, request: Request<SessionUid>) -> Result<Response<Empty>> {
        require(&request, Part::Operator)?;
        self.0.prepare(request.into_inner()).await?;
        Ok(Response::new(Empty {}))
    }
}
