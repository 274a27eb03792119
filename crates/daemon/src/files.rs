//! The public file service, as the gateway forwards it.

use std::{io::Write, sync::Arc};

use bytes::Bytes;
use futures::StreamExt;
use thimble_files::Files;
use thimble_proto::{
    Replies,
    streams::{self, Piece, Upload},
    v1,
    v1::file_service_server::FileService,
};
use tonic::{Request, Response, Result, Streaming};

use crate::{
    activity::{Busy, Work},
    sandbox::{Call, Sandbox, blocking},
};

pub struct FileApi(pub Arc<Sandbox>);

type Outcome<T> = thimble_files::Result<T>;

impl FileApi {
    async fn unary<Q: Send + 'static, R: Send + 'static>(
        &self,
        request: Request<Q>,
        work: Work,
        operate: impl FnOnce(&Call, &Busy, Q) -> Outcome<R> + Send + 'static,
    ) -> Result<Response<R>> {
        let (call, busy) = (self.0.enter(&request)?, self.0.activity.begin(work)?);
        let run = move || {
            let outcome = operate(&call, &busy, request.into_inner());
            busy.restores.check_none()?;
            Ok(outcome?)
        };
        blocking(run).await.map(Response::new)
    }

    async fn receive<Q: Send + 'static, R: Send + 'static>(
        &self,
        mut request: Request<Streaming<Q>>,
        piece_of: fn(&Q) -> Piece,
        operate: fn(&Files, &Call, &Q, Upload<'_, Q>) -> Outcome<R>,
    ) -> Result<Response<R>> {
        let first = streams::first(request.get_mut()).await?;
        self.unary(request, Work::Changing, move |call, busy, rest| {
            // A restore would otherwise wait for as long as the sender takes, only to delete what it sent.
            let mut rest = rest.take_until(Box::pin(busy.restores.clone().next()));
            operate(&call.sandbox.files, call, &first, Upload::new(&first, &mut rest, piece_of))
        })
        .await
    }

    fn send<Q: Send + 'static, R: Send + 'static>(
        &self,
        request: Request<Q>,
        message: fn(Bytes) -> R,
        operate: fn(&Files, &Call, &Q, &mut dyn Write) -> Outcome<R>,
    ) -> Result<Response<Replies<R>>> {
        let (call, busy) = (self.0.enter(&request)?, self.0.activity.begin(Work::Looking)?);
        Ok(Response::new(streams::download(message, move |out| {
            let outcome = operate(&call.sandbox.files, &call, request.get_ref(), out);
            busy.restores.check_none()?;
            Ok(Some(outcome?))
        })))
    }
}

macro_rules! service {
    ({$($name:ident($request:ident) -> $response:ident = $work:ident $method:ident;)+} $($rest:tt)*) => {
        #[tonic::async_trait]
        impl FileService for FileApi {
            $(async fn $name(&self, request: Request<v1::$request>) -> Result<Response<v1::$response>> {
                self.unary(request, Work::$work, |call, _, request| call.sandbox.files.$method(call, &request)).await
            })+
            $($rest)*
        }
    };
}

service! {
    {
        stat(StatRequest) -> StatResponse = Looking stat;
        list(ListRequest) -> ListResponse = Looking list;
        read(ReadRequest) -> ReadResponse = Looking read;
        glob(GlobRequest) -> GlobResponse = Looking glob;
        grep(GrepRequest) -> GrepResponse = Looking grep;
        mark(MarkRequest) -> MarkResponse = Changing mark;
        write(WriteRequest) -> WriteResponse = Changing write;
        edit(EditRequest) -> EditResponse = Changing edit;
        apply_patch(ApplyPatchRequest) -> ApplyPatchResponse = Changing apply_patch;
        make_directory(MakeDirectoryRequest) -> MakeDirectoryResponse = Changing make_directory;
        r#move(MoveRequest) -> MoveResponse = Changing move_path;
        chmod(ChmodRequest) -> ChmodResponse = Changing chmod;
        delete(DeleteRequest) -> DeleteResponse = Changing delete;
    }

    type DownloadStream = Replies<v1::DownloadResponse>;
    type DownloadDirectoryStream = Replies<v1::DownloadDirectoryResponse>;
    type DiffStream = Replies<v1::DiffResponse>;

    async fn upload(&self, request: Request<Streaming<v1::UploadRequest>>) -> Result<Response<v1::UploadResponse>> {
        self.receive(request, |part| (part.data.clone(), part.done), |files, call, first, data| files.upload(call, first, data)).await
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
