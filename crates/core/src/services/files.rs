//! Reads and changes a sandbox's files.

use std::{sync::Arc, time::Duration};

use futures::TryStreamExt;
use thimble_audit::Record;
use thimble_model::resources::Role;
use thimble_proto::{Reason, Refusal, Replies, Result, streams};
use thimble_store::trail::Spool;
use tokio::sync::mpsc;
use tokio_stream::wrappers::ReceiverStream;

use super::Requests;
use crate::{
    auth::{Authenticator, Caller},
    brakes::Used,
    catalog::Catalog,
    pipeline::{DaemonStream, FileAction, MAX_RECORDED_PATHS, Permit, Pipeline, Receipt, UploadParts},
};

const MAX_WAIT: Duration = Duration::from_mins(10);

#[derive(Clone)]
pub struct Files {
    pub(crate) authenticator: Arc<Authenticator>,
    pub(crate) catalog: Arc<Catalog>,
    pub(crate) pipeline: Arc<Pipeline>,
    pub(crate) spool: Arc<Spool>,
}

impl Files {
    /// Any call that is one request, such as `v1::ReadRequest`.
    pub async fn call<Q: FileAction<Sent = Q>>(&self, caller: Caller, request: Q) -> FileOutcome<Q::Reply> {
        self.send(caller, request, |_, reply| reply).await
    }

    /// A call whose reply comes in parts.
    pub async fn download<Q, P>(&self, caller: Caller, request: Q) -> FileOutcome<Replies<P>>
    where
        Q: FileAction<Sent = Q, Reply = DaemonStream<P>>,
        P: Send + 'static,
    {
        self.send(caller, request, Receipt::relay).await
    }

    /// A call whose request comes in parts. The first names the file.
    pub async fn upload<Q>(&self, caller: Caller, mut parts: impl Requests<Q>) -> FileOutcome<Q::Reply>
    where
        Q: FileAction<Sent = UploadParts<Q>>,
    {
        let first = match streams::first(&mut parts).await {
            Ok(first) => first,
            Err(refusal) => return FileOutcome::refused(refusal),
        };
        let mut bytes = first.payload() as u64;
        let (permit, changed) = match self.permit(caller, first).await {
            Ok(permitted) => permitted,
            Err(refusal) => return FileOutcome::refused(refusal),
        };
        let receipt = permit.receipt();
        let (sender, rest) = mpsc::channel(2);
        // If this fails, the stream ends without `done`, and the daemon keeps the old file.
        let meter = async {
            while let Some(part) = parts.try_next().await? {
                let bytes_written = part.payload() as u64;
                bytes += bytes_written;
                receipt.call.spend(Used { bytes_written, ..Used::default() })?;
                if sender.send(part).await.is_err() {
                    break;
                }
            }
            drop(sender);
            tokio::time::sleep(MAX_WAIT).await;
            Err(Reason::OutcomeUnknown.because("The sandbox did not answer in time."))
        };
        let result = tokio::select! {
            result = permit.upload(ReceiverStream::new(rest)) => result,
            failure = meter => failure,
        };
        self.conclude::<Q, _>(&receipt, changed, bytes, result)
    }

    /// The session's notices, for a front that is certain to show them to the agent. They count as told.
    pub fn take_notices(&self, caller: Caller, tenant: &str, thread: &str) -> Vec<String> {
        let member = self.authenticator.authorize(caller, tenant, &[Role::Agent]);
        let Ok(session) = member.and_then(|member| self.catalog.find_live_session(&member, thread)) else {
            return Vec::new();
        };
        let events = self.catalog.cluster.working_pod(&session).map(|pod| self.catalog.take_untold_events(&pod));
        events.into_iter().flatten().chain(self.catalog.warnings(session.id())).collect()
    }

    async fn permit<Q: FileAction>(&self, caller: Caller, request: Q) -> Result<(Permit<Q>, Vec<String>)> {
        self.pipeline.enter(caller, &request)?.permit_file(request).await
    }

    async fn send<Q: FileAction<Sent = Q>, R>(
        &self,
        caller: Caller,
        request: Q,
        finish: impl FnOnce(Arc<Receipt>, Q::Reply) -> R,
    ) -> FileOutcome<R> {
        let bytes = request.payload() as u64;
        let (permit, changed) = match self.permit(caller, request).await {
            Ok(permitted) => permitted,
            Err(refusal) => return FileOutcome::refused(refusal),
        };
        let receipt = permit.receipt();
        let result = permit.send(MAX_WAIT).await.map(|reply| finish(receipt.clone(), reply));
        self.conclude::<Q, _>(&receipt, changed, bytes, result)
    }

    /// Records how the call ended. A read that works has only its decision on record.
    fn conclude<Q: FileAction, R>(
        &self,
        receipt: &Receipt,
        changed_files: Vec<String>,
        bytes_sent: u64,
        result: Result<R>,
    ) -> FileOutcome<R> {
        match &result {
            Ok(_) if changed_files.is_empty() => {}
            Ok(_) => self.spool.note(Record {
                changes_complete: changed_files.len() < MAX_RECORDED_PATHS && Q::NAMES_ALL_CHANGES,
                changed_files,
                bytes_sent,
                event: "done".into(),
                ..receipt.result_record()
            }),
            Err(refusal) => receipt.record_failure(refusal),
        }
        let mut notices = self.catalog.warnings(receipt.call.session().id());
        notices.extend(self.catalog.untold_events(&receipt.pod()));
        FileOutcome { result, notices }
    }
}

pub struct FileOutcome<T> {
    pub result: Result<T>,
    /// What the agent should be told. A failure needs them most: the file that is not found may be one that was lost.
    pub notices: Vec<String>,
}

impl<T> FileOutcome<T> {
    fn refused(refusal: Refusal) -> Self {
        Self { result: Err(refusal), notices: Vec::new() }
    }
}
