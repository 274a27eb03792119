//! The gRPC adapter of the public file service, whose calls the gateway forwards to the daemon.

use std::{io::Write, sync::Arc};

use bytes::Bytes;
use futures::StreamExt;
use thimble_files::{Files, Guard};
use thimble_proto::{
    streams::{self, GrpcReplies, Piece, Upload},
    v1::{self, file_service_server::FileService},
};
use tonic::{Request, Response, Result, Streaming};

use crate::{
    activity::Work,
    fault::blocking,
    journal::{CallKind, JournalGuard},
    sandbox::{Call, Sandbox},
    service::{ReadFailure, begin_call},
};

const READS: Option<CallKind> = None;
const WRITES: Option<CallKind> = Some(CallKind::Attached);

fn begin_in_journal(call: &Call, kind: CallKind) -> JournalGuard {
    call.sandbox.journal.begin(kind, &call.context.call, &call.context.description)
}

pub struct FileApi {
    pub sandbox: Arc<Sandbox>,
}

impl FileApi {
    /// Serves a call with one request and one reply. `operation` runs on a thread that may block.
    async fn unary<In: Send + 'static, Out: Send + 'static>(
        &self,
        request: Request<In>,
        change: Option<CallKind>,
        operation: fn(&Files, &dyn Guard, &In) -> thimble_files::Result<Out>,
    ) -> Result<Response<Out>> {
        let call = begin_call(&self.sandbox, request.metadata())?;
        let work_guard = self.sandbox.activity.begin(if change.is_some() { Work::Writing } else { Work::Reading })?;
        let journal_guard = change.map(|kind| begin_in_journal(&call, kind));
        let reply = blocking(move || {
            let _journal_guard = journal_guard;
            let outcome = operation(&call.sandbox.files, &call, request.get_ref());
            work_guard.check_not_restored()?;
            Ok(outcome?)
        });
        Ok(Response::new(reply.await?))
    }

    /// Serves an upload. `operation` gets the first request, and a reader of the data in all of them.
    async fn receive<In: Send + 'static, Out: Send + 'static>(
        &self,
        request: Request<Streaming<In>>,
        piece_of: fn(&In) -> Piece,
        operation: fn(&Files, &Call, &In, Upload<'_, In>) -> thimble_files::Result<Out>,
    ) -> Result<Response<Out>> {
        let (metadata, _, requests) = request.into_parts();
        let (mut requests, failure) = ReadFailure::watch(requests);
        let first = streams::first(&mut requests).await.map_err(|refusal| failure.status_for(refusal))?;
        let call = begin_call(&self.sandbox, &metadata)?;
        let work_guard = self.sandbox.activity.begin(Work::Writing)?;
        let journal_guard = begin_in_journal(&call, CallKind::Attached);
        let reply = blocking(move || {
            let _journal_guard = journal_guard;
            // A restore cuts the upload off. It would otherwise wait for the sender, only to delete what was sent.
            let restore_begun = Box::pin(work_guard.restores.clone().restore_begun());
            let mut rest = requests.take_until(restore_begun);
            let data = Upload::new(&first, &mut rest, piece_of);
            let outcome = operation(&call.sandbox.files, &call, &first, data);
            work_guard.check_not_restored()?;
            Ok(outcome?)
        });
        Ok(Response::new(reply.await?))
    }

    /// Serves a download. `message` wraps each piece that `operation` writes, and what it returns is the last reply.
    fn send<In: Send + 'static, Out: Send + 'static>(
        &self,
        request: Request<In>,
        message: fn(Bytes) -> Out,
        operation: fn(&Files, &Call, &In, &mut dyn Write) -> thimble_files::Result<Out>,
    ) -> Result<Response<GrpcReplies<Out>>> {
        let call = begin_call(&self.sandbox, request.metadata())?;
        let work_guard = self.sandbox.activity.begin(Work::Reading)?;
        let replies = streams::download(message, move |out| {
            let outcome = operation(&call.sandbox.files, &call, request.get_ref(), out);
            work_guard.check_not_restored()?;
            Ok(Some(outcome?))
        });
        Ok(Response::new(streams::to_grpc(replies)))
    }
}

#[tonic::async_trait]
impl FileService for FileApi {
    type DownloadStream = GrpcReplies<v1::DownloadResponse>;
    type DownloadDirectoryStream = GrpcReplies<v1::DownloadDirectoryResponse>;
    type DiffStream = GrpcReplies<v1::DiffResponse>;

    async fn stat(&self, request: Request<v1::StatRequest>) -> Result<Response<v1::StatResponse>> {
        self.unary(request, READS, Files::stat).await
    }

    async fn list(&self, request: Request<v1::ListRequest>) -> Result<Response<v1::ListResponse>> {
        self.unary(request, READS, Files::list).await
    }

    async fn read(&self, request: Request<v1::ReadRequest>) -> Result<Response<v1::ReadResponse>> {
        self.unary(request, READS, Files::read).await
    }

    async fn glob(&self, request: Request<v1::GlobRequest>) -> Result<Response<v1::GlobResponse>> {
        self.unary(request, READS, Files::glob).await
    }

    async fn grep(&self, request: Request<v1::GrepRequest>) -> Result<Response<v1::GrepResponse>> {
        self.unary(request, READS, Files::grep).await
    }

    async fn mark(&self, request: Request<v1::MarkRequest>) -> Result<Response<v1::MarkResponse>> {
        self.unary(request, Some(CallKind::Mark), Files::mark).await
    }

    async fn write(&self, request: Request<v1::WriteRequest>) -> Result<Response<v1::WriteResponse>> {
        self.unary(request, WRITES, Files::write).await
    }

    async fn edit(&self, request: Request<v1::EditRequest>) -> Result<Response<v1::EditResponse>> {
        self.unary(request, WRITES, Files::edit).await
    }

    async fn apply_patch(&self, request: Request<v1::ApplyPatchRequest>) -> Result<Response<v1::ApplyPatchResponse>> {
        self.unary(request, WRITES, Files::apply_patch).await
    }

    async fn make_directory(
        &self,
        request: Request<v1::MakeDirectoryRequest>,
    ) -> Result<Response<v1::MakeDirectoryResponse>> {
        self.unary(request, WRITES, Files::make_directory).await
    }

    async fn r#move(&self, request: Request<v1::MoveRequest>) -> Result<Response<v1::MoveResponse>> {
        self.unary(request, WRITES, Files::move_path).await
    }

    async fn chmod(&self, request: Request<v1::ChmodRequest>) -> Result<Response<v1::ChmodResponse>> {
        self.unary(request, WRITES, Files::chmod).await
    }

    async fn delete(&self, request: Request<v1::DeleteRequest>) -> Result<Response<v1::DeleteResponse>> {
        self.unary(request, WRITES, Files::delete).await
    }

    async fn upload(&self, request: Request<Streaming<v1::UploadRequest>>) -> Result<Response<v1::UploadResponse>> {
        let piece_of = |part: &v1::UploadRequest| (part.data.clone(), part.done);
        self.receive(request, piece_of, |files, call, first, data| files.upload(call, first, data)).await
    }

    async fn upload_directory(
        &self,
        request: Request<Streaming<v1::UploadDirectoryRequest>>,
    ) -> Result<Response<v1::UploadDirectoryResponse>> {
        let piece_of = |part: &v1::UploadDirectoryRequest| (part.data.clone(), part.done);
        self.receive(request, piece_of, |files, call, first, data| files.upload_directory(call, first, data)).await
    }

    async fn download(&self, request: Request<v1::DownloadRequest>) -> Result<Response<Self::DownloadStream>> {
        let message = |data| v1::DownloadResponse { data, ..Default::default() };
        self.send(request, message, |files, call, request, out| files.download(call, request, out))
    }

    async fn download_directory(
        &self,
        request: Request<v1::DownloadDirectoryRequest>,
    ) -> Result<Response<Self::DownloadDirectoryStream>> {
        let message = |data| v1::DownloadDirectoryResponse { data, transfer: None };
        self.send(request, message, |files, call, request, out| files.download_directory(call, request, out))
    }

    async fn diff(&self, request: Request<v1::DiffRequest>) -> Result<Response<Self::DiffStream>> {
        let message = |data| v1::DiffResponse { data, ..Default::default() };
        self.send(request, message, |files, call, request, out| files.diff(call, request, out))
    }
}
