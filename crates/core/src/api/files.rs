//! `FileService`. The daemon has the same service, so a call that the pipeline allows is passed on as it is.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use thimble_audit::{Kind, Record};
use thimble_model::{
    names::{random_id, short_hash},
    text::clip,
};
use thimble_policy::{Decision, Operation, Policies};
use thimble_proto::{
    NOTICE_HEADER, Reason, Replies, streams,
    v1::{self, file_service_server::FileService, issue_token_request},
};
use tokio::sync::mpsc;
use tokio_stream::wrappers::ReceiverStream;
use tonic::{Request, Response, Result, Status, Streaming, metadata::MetadataValue};

use super::{Api, at_most, file_actions::FileAction, invalid, unwrap};
use crate::{
    auth::Caller,
    brakes::Used,
    pipeline::{Action, Daemon, Permit},
};

const PATIENCE: Duration = Duration::from_mins(10);
const MAX_RECORDED_PATHS: usize = 200;
/// Many clients accept only 8 KiB of headers, and an error needs its share.
const MAX_NOTICE_BYTES: usize = 2000;

type Touches = [(Operation, String)];

fn judge(policies: &Policies, name: &str, touches: &Touches) -> Result<Decision> {
    if touches.is_empty() {
        return Err(invalid("patch", "changes no file"));
    }
    let mut paths: Vec<_> = touches
        .iter()
        .map(|(operation, path)| {
            if *operation == Operation::Delete && name == "patch" { format!("(deletes) {path}") } else { path.clone() }
        })
        .collect();
    paths.dedup();
    Ok(Decision { normalized: format!("{name} {}", paths.join(" ")), ..policies.judge_files(touches) })
}

impl Api {
    /// Returns the permit, and the paths that the call changes.
    async fn permit_file<Q: FileAction>(
        &self,
        caller: Caller,
        request: &Q,
        detail: &str,
    ) -> Result<(Permit, Vec<String>)> {
        let call = self.enter(caller, request, None)?;
        let touches = request.touches()?;
        touches.iter().try_for_each(|(_, path)| at_most("path", path.len(), 16 << 10, "bytes"))?;
        let changed: Vec<_> = touches
            .iter()
            .filter(|(operation, _)| *operation != Operation::Read)
            .map(|(_, path)| clip(path, 512))
            .take(MAX_RECORDED_PATHS)
            .collect();
        call.require(if changed.is_empty() {
            issue_token_request::Operation::ReadFiles
        } else {
            issue_token_request::Operation::WriteFiles
        })?;
        let name = [Q::NAME, detail].concat();
        let action = Action {
            judge: &|policies, _| judge(policies, &name, &touches),
            fingerprint: &|| short_hash([Q::NAME.as_bytes(), &request.essence().encode_to_vec()]),
            record: Record { call: random_id(), ..Record::new(Kind::File, "") },
            env: &BTreeMap::new(),
            stdin: &|| request.preview(),
            cost: Used { bytes_written: request.payload() as u64, ..Used::default() },
            tool: None,
        };
        let (permit, _) = call.permit(action).await?;
        Ok((if Q::NAME == v1::MoveRequest::NAME { permit.for_move() } else { permit }, changed))
    }

    async fn unary<Q: FileAction, R, F>(
        &self,
        request: Request<Q>,
        detail: &str,
        send: impl Fn(Daemon, Q) -> F,
    ) -> Result<(Permit, Response<R>)>
    where
        F: Future<Output = Result<Response<R>>>,
    {
        let (caller, mut request) = unwrap(request)?;
        request.expand_home();
        let (permit, changed) = self.permit_file(caller, &request, detail).await?;
        let outcome = permit.forward(PATIENCE, |daemon| send(daemon, request.clone())).await;
        let reply = conclude::<Q, _>(&permit, changed, request.payload() as u64, outcome)?;
        Ok((permit, reply))
    }

    async fn upload_stream<Q: FileAction + 'static, R, F>(
        &self,
        request: Request<Streaming<Q>>,
        send: impl FnOnce(Daemon, ReceiverStream<Q>) -> F,
    ) -> Result<Response<R>>
    where
        F: Future<Output = Result<Response<R>>>,
    {
        let (caller, mut rest) = unwrap(request)?;
        let mut first = streams::first(&mut rest).await?;
        first.expand_home();
        let (permit, changed) = self.permit_file(caller, &first, "").await?;
        let ((sender, parts), mut bytes) = (mpsc::channel(2), first.payload() as u64);
        // If this fails, the stream ends without `done`, and the daemon keeps the old file.
        let meter = async {
            let mut next = Some(first);
            while let Some(part) = next
                && sender.send(part).await.is_ok()
            {
                next = rest.message().await?;
                let bytes_written = next.as_ref().map_or(0, |part| part.payload() as u64);
                bytes += bytes_written;
                permit.call.spend(Used { bytes_written, ..Used::default() })?;
            }
            drop(sender);
            tokio::time::sleep(PATIENCE).await;
            Err(Reason::OutcomeUnknown.because("The sandbox did not answer in time."))
        };
        let outcome = tokio::select! {
            outcome = permit.forward_once(|daemon| send(daemon, ReceiverStream::new(parts))) => outcome,
            failure = meter => failure,
        };
        conclude::<Q, _>(&permit, changed, bytes, outcome)
    }
}

/// A read that works has only its decision on record.
fn conclude<Q: FileAction, R>(
    permit: &Permit,
    changed_files: Vec<String>,
    bytes_sent: u64,
    outcome: Result<R>,
) -> Result<Response<R>> {
    match &outcome {
        Ok(_) if changed_files.is_empty() => {}
        Ok(_) => permit.call.gateway.spool.note(Record {
            changes_complete: changed_files.len() < MAX_RECORDED_PATHS && Q::NAME != v1::UploadDirectoryRequest::NAME,
            changed_files,
            bytes_sent,
            event: "done".into(),
            ..permit.result_record()
        }),
        Err(status) => permit.record_failure(status),
    }
    // A failure needs them most: the file that is not found may be one that was lost.
    let mut outcome = outcome.map(Response::new);
    let headers = outcome.as_mut().map_or_else(Status::metadata_mut, Response::metadata_mut);
    let gateway = &permit.call.gateway;
    let mut room = MAX_NOTICE_BYTES;
    for notice in gateway.warnings(permit.call.session.id()).into_iter().chain(gateway.untold_events(&permit.pod())) {
        if let Some(left) = room.checked_sub(notice.len()) {
            headers.append_bin(NOTICE_HEADER, MetadataValue::from_bytes(notice.as_bytes()));
            room = left;
        }
    }
    outcome
}

macro_rules! service {
    (
        unary { $($unary:ident($unary_request:ident) -> $unary_response:ident;)+ }
        download { $($download:ident($download_request:ident) -> $stream:ident of $part:ident;)+ }
        upload { $($upload:ident($upload_request:ident) -> $upload_response:ident;)+ }
        $($rest:tt)*
    ) => {
        #[tonic::async_trait]
        impl FileService for Api {
            $(async fn $unary(&self, request: Request<v1::$unary_request>) -> Result<Response<v1::$unary_response>> {
                Ok(self.unary(request, "", |daemon, request| async { daemon.files().$unary(request).await }).await?.1)
            })+

            $(type $stream = Replies<v1::$part>;

            async fn $download(&self, request: Request<v1::$download_request>) -> Result<Response<Self::$stream>> {
                let (permit, parts) = self.unary(request, "", |daemon, request| async { daemon.files().$download(request).await }).await?;
                Ok(parts.map(|parts| Arc::new(permit).relay(parts)))
            })+

            $(async fn $upload(&self, request: Request<Streaming<v1::$upload_request>>) -> Result<Response<v1::$upload_response>> {
                self.upload_stream(request, |daemon, parts| async { daemon.files().$upload(parts).await }).await
            })+

            $($rest)*
        }
    };
}

service! {
    unary {
        stat(StatRequest) -> StatResponse;
        list(ListRequest) -> ListResponse;
        read(ReadRequest) -> ReadResponse;
        write(WriteRequest) -> WriteResponse;
        edit(EditRequest) -> EditResponse;
        apply_patch(ApplyPatchRequest) -> ApplyPatchResponse;
        glob(GlobRequest) -> GlobResponse;
        grep(GrepRequest) -> GrepResponse;
        make_directory(MakeDirectoryRequest) -> MakeDirectoryResponse;
        r#move(MoveRequest) -> MoveResponse;
        chmod(ChmodRequest) -> ChmodResponse;
        mark(MarkRequest) -> MarkResponse;
    }
    download {
        download(DownloadRequest) -> DownloadStream of DownloadResponse;
        download_directory(DownloadDirectoryRequest) -> DownloadDirectoryStream of DownloadDirectoryResponse;
        diff(DiffRequest) -> DiffStream of DiffResponse;
    }
    upload {
        upload(UploadRequest) -> UploadResponse;
        upload_directory(UploadDirectoryRequest) -> UploadDirectoryResponse;
    }

    async fn delete(&self, request: Request<v1::DeleteRequest>) -> Result<Response<v1::DeleteResponse>> {
        let detail = if request.get_ref().recursive { " recursively" } else { "" };
        Ok(self.unary(request, detail, |daemon, request| async { daemon.files().delete(request).await }).await?.1)
    }
}
