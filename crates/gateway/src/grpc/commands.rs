//! `ExecService`.

use thimble_core::services::Commands;
use thimble_proto::{
    streams::{GrpcReplies, from_grpc, to_grpc},
    v1::{self, exec_service_server::ExecService},
};
use tonic::{Request, Response, Result, Streaming};

use super::{Grpc, unpack};

#[tonic::async_trait]
impl ExecService for Grpc<Commands> {
    type ExecStreamStream = GrpcReplies<v1::ProcessEvent>;
    type InteractStream = GrpcReplies<v1::ProcessEvent>;
    type AttachProcessStream = GrpcReplies<v1::ProcessEvent>;
    type ForwardStream = GrpcReplies<v1::ForwardResponse>;

    async fn exec(&self, request: Request<v1::ExecRequest>) -> Result<Response<v1::ExecResponse>> {
        let (caller, request) = unpack(request)?;
        Ok(Response::new(self.0.exec(caller, request).await?))
    }

    async fn call_tool(&self, request: Request<v1::CallToolRequest>) -> Result<Response<v1::ExecResponse>> {
        let (caller, request) = unpack(request)?;
        Ok(Response::new(self.0.call_tool(caller, request).await?))
    }

    async fn exec_stream(&self, request: Request<v1::ExecRequest>) -> Result<Response<Self::ExecStreamStream>> {
        let (caller, request) = unpack(request)?;
        Ok(Response::new(to_grpc(self.0.exec_stream(caller, request).await?)))
    }

    async fn interact(
        &self,
        request: Request<Streaming<v1::InteractRequest>>,
    ) -> Result<Response<Self::InteractStream>> {
        let (caller, request) = unpack(request)?;
        Ok(Response::new(to_grpc(self.0.interact(caller, from_grpc(request)).await?)))
    }

    async fn check(&self, request: Request<v1::ExecRequest>) -> Result<Response<v1::CheckResponse>> {
        let (caller, request) = unpack(request)?;
        Ok(Response::new(self.0.check(caller, request).await?))
    }

    async fn start_process(&self, request: Request<v1::ExecRequest>) -> Result<Response<v1::Process>> {
        let (caller, request) = unpack(request)?;
        Ok(Response::new(self.0.start_process(caller, request).await?))
    }

    async fn list_processes(&self, request: Request<v1::SessionRef>) -> Result<Response<v1::ListProcessesResponse>> {
        let (caller, request) = unpack(request)?;
        Ok(Response::new(self.0.list_processes(caller, request).await?))
    }

    async fn control_process(
        &self,
        request: Request<v1::ControlProcessRequest>,
    ) -> Result<Response<v1::ControlProcessResponse>> {
        let (caller, request) = unpack(request)?;
        Ok(Response::new(self.0.control_process(caller, request).await?))
    }

    async fn wait_process(&self, request: Request<v1::WaitProcessRequest>) -> Result<Response<v1::ExecResponse>> {
        let (caller, request) = unpack(request)?;
        Ok(Response::new(self.0.wait_process(caller, request).await?))
    }

    async fn attach_process(
        &self,
        request: Request<v1::AttachProcessRequest>,
    ) -> Result<Response<Self::AttachProcessStream>> {
        let (caller, request) = unpack(request)?;
        Ok(Response::new(to_grpc(self.0.attach_process(caller, request).await?)))
    }

    async fn list_tools(&self, request: Request<v1::SessionRef>) -> Result<Response<v1::ListToolsResponse>> {
        let (caller, request) = unpack(request)?;
        Ok(Response::new(self.0.list_tools(caller, &request)?))
    }

    async fn forward(&self, request: Request<Streaming<v1::ForwardRequest>>) -> Result<Response<Self::ForwardStream>> {
        let (caller, request) = unpack(request)?;
        Ok(Response::new(to_grpc(self.0.forward(caller, from_grpc(request)).await?)))
    }
}
