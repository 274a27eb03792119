//! `FileService`.

use thimble_core::services::{FileOutcome, Files};
use thimble_proto::{
    NOTICE_HEADER,
    streams::{GrpcReplies, from_grpc, to_grpc},
    v1::{self, file_service_server::FileService},
};
use tonic::{Request, Response, Result, Status, Streaming, metadata::MetadataValue};

use super::{Grpc, unpack};

/// Many clients accept only 8 KiB of headers, and an error needs its share.
const MAX_NOTICE_BYTES: usize = 2000;

#[tonic::async_trait]
impl FileService for Grpc<Files> {
    type DownloadStream = GrpcReplies<v1::DownloadResponse>;
    type DownloadDirectoryStream = GrpcReplies<v1::DownloadDirectoryResponse>;
    type DiffStream = GrpcReplies<v1::DiffResponse>;

    async fn stat(&self, request: Request<v1::StatRequest>) -> Result<Response<v1::StatResponse>> {
        let (caller, request) = unpack(request)?;
        respond(self.0.call(caller, request).await)
    }

    async fn list(&self, request: Request<v1::ListRequest>) -> Result<Response<v1::ListResponse>> {
        let (caller, request) = unpack(request)?;
        respond(self.0.call(caller, request).await)
    }

    async fn read(&self, request: Request<v1::ReadRequest>) -> Result<Response<v1::ReadResponse>> {
        let (caller, request) = unpack(request)?;
        respond(self.0.call(caller, request).await)
    }

    async fn glob(&self, request: Request<v1::GlobRequest>) -> Result<Response<v1::GlobResponse>> {
        let (caller, request) = unpack(request)?;
        respond(self.0.call(caller, request).await)
    }

    async fn grep(&self, request: Request<v1::GrepRequest>) -> Result<Response<v1::GrepResponse>> {
        let (caller, request) = unpack(request)?;
        respond(self.0.call(caller, request).await)
    }

    async fn mark(&self, request: Request<v1::MarkRequest>) -> Result<Response<v1::MarkResponse>> {
        let (caller, request) = unpack(request)?;
        respond(self.0.call(caller, request).await)
    }

    async fn download(&self, request: Request<v1::DownloadRequest>) -> Result<Response<Self::DownloadStream>> {
        let (caller, request) = unpack(request)?;
        Ok(respond(self.0.download(caller, request).await)?.map(to_grpc))
    }

    async fn download_directory(
        &self,
        request: Request<v1::DownloadDirectoryRequest>,
    ) -> Result<Response<Self::DownloadDirectoryStream>> {
        let (caller, request) = unpack(request)?;
        Ok(respond(self.0.download(caller, request).await)?.map(to_grpc))
    }

    async fn diff(&self, request: Request<v1::DiffRequest>) -> Result<Response<Self::DiffStream>> {
        let (caller, request) = unpack(request)?;
        Ok(respond(self.0.download(caller, request).await)?.map(to_grpc))
    }

    async fn write(&self, request: Request<v1::WriteRequest>) -> Result<Response<v1::WriteResponse>> {
        let (caller, request) = unpack(request)?;
        respond(self.0.call(caller, request).await)
    }

    async fn upload(&self, request: Request<Streaming<v1::UploadRequest>>) -> Result<Response<v1::UploadResponse>> {
        let (caller, request) = unpack(request)?;
        respond(self.0.upload(caller, from_grpc(request)).await)
    }

    async fn upload_directory(
        &self,
        request: Request<Streaming<v1::UploadDirectoryRequest>>,
    ) -> Result<Response<v1::UploadDirectoryResponse>> {
        let (caller, request) = unpack(request)?;
        respond(self.0.upload(caller, from_grpc(request)).await)
    }

    async fn edit(&self, request: Request<v1::EditRequest>) -> Result<Response<v1::EditResponse>> {
        let (caller, request) = unpack(request)?;
        respond(self.0.call(caller, request).await)
    }

    async fn apply_patch(&self, request: Request<v1::ApplyPatchRequest>) -> Result<Response<v1::ApplyPatchResponse>> {
        let (caller, request) = unpack(request)?;
        respond(self.0.call(caller, request).await)
    }

    async fn make_directory(
        &self,
        request: Request<v1::MakeDirectoryRequest>,
    ) -> Result<Response<v1::MakeDirectoryResponse>> {
        let (caller, request) = unpack(request)?;
        respond(self.0.call(caller, request).await)
    }

    async fn chmod(&self, request: Request<v1::ChmodRequest>) -> Result<Response<v1::ChmodResponse>> {
        let (caller, request) = unpack(request)?;
        respond(self.0.call(caller, request).await)
    }

    async fn delete(&self, request: Request<v1::DeleteRequest>) -> Result<Response<v1::DeleteResponse>> {
        let (caller, request) = unpack(request)?;
        respond(self.0.call(caller, request).await)
    }

    async fn r#move(&self, request: Request<v1::MoveRequest>) -> Result<Response<v1::MoveResponse>> {
        let (caller, request) = unpack(request)?;
        respond(self.0.call(caller, request).await)
    }
}

/// Notices go in the headers, where an error can have them too.
fn respond<T>(outcome: FileOutcome<T>) -> Result<Response<T>> {
    let mut response = outcome.result.map(Response::new).map_err(Status::from);
    let headers = response.as_mut().map_or_else(Status::metadata_mut, Response::metadata_mut);
    let mut room = MAX_NOTICE_BYTES;
    for notice in outcome.notices {
        if let Some(left) = room.checked_sub(notice.len()) {
            headers.append_bin(NOTICE_HEADER, MetadataValue::from_bytes(notice.as_bytes()));
            room = left;
        }
    }
    response
}
