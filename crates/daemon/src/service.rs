//! The gRPC adapter of the daemon's own service, which the gateway and the operator call.

use std::{sync::Arc, time::Duration};

use futures::{Stream, TryStreamExt};
use parking_lot::Mutex;
use prost::Message;
use thimble_proto::{
    Refusal,
    internal::{
        AbandonRequest, ArchiveRequest, Chunk, Context, Empty, FreezeRequest, FreezeResponse, HelloResponse, Outcome,
        ProbeRequest, ProbeResponse, Report, RestoreRequest, RunRequest, StatusResponse, TransferReply,
        TransferRequest, daemon_service_server::DaemonService,
    },
    pod::{CONTEXT_HEADER, UID_VARIABLE},
    streams::{self, GrpcReplies},
    v1::{
        AttachProcessRequest, ControlProcessRequest, ForwardRequest, ForwardResponse, ListProcessesResponse, Process,
        WaitProcessRequest,
    },
};
use tonic::{Request, Response, Result, Status, Streaming, metadata::MetadataMap};

use crate::{
    activity::Work,
    archive,
    exec::{self, Started},
    fault::fault,
    forward,
    journal::CallKind,
    probe,
    process::{self, Reader},
    restore_markers,
    sandbox::{Call, Sandbox},
    transfer,
};

/// Admits a call with the context that the gateway put in its headers.
pub fn begin_call(sandbox: &Arc<Sandbox>, headers: &MetadataMap) -> Result<Call, Refusal> {
    let encoded = headers.get_bin(CONTEXT_HEADER).and_then(|header| header.to_bytes().ok());
    let context = encoded.and_then(|bytes| Context::decode(bytes).ok()).ok_or_else(|| fault("no context"))?;
    sandbox.begin_call(context)
}

/// The gRPC error with which a stream of requests failed, if it did.
///
/// A call that ends on such an error answers with it unchanged. Turning it into a [`Refusal`] and back would change its
/// code, and give it a reason that it did not have.
#[derive(Clone, Default)]
pub struct ReadFailure(Arc<Mutex<Option<Status>>>);

impl ReadFailure {
    /// Returns the requests with errors turned into refusals, and the place where the original error is recorded.
    pub fn watch<T>(requests: Streaming<T>) -> (impl Stream<Item = Result<T, Refusal>> + Send + Unpin, Self) {
        let failure = Self::default();
        let recorder = failure.clone();
        (requests.map_err(move |status| recorder.record(status)), failure)
    }

    fn record(&self, status: Status) -> Refusal {
        *self.0.lock() = Some(status.clone());
        Refusal::from(status)
    }

    /// The stream's own error if `refusal` was made from it, and otherwise the status of `refusal`.
    pub fn status_for(&self, refusal: Refusal) -> Status {
        match self.0.lock().take() {
            Some(status) if Refusal::from(status.clone()) == refusal => status,
            _ => refusal.into(),
        }
    }
}

pub struct Daemon {
    pub sandbox: Arc<Sandbox>,
}

impl Daemon {
    fn begin_call<T>(&self, request: &Request<T>) -> Result<Call, Refusal> {
        begin_call(&self.sandbox, request.metadata())
    }

    fn reader(&self, process: Arc<process::Process>, replayed: bool) -> Reader {
        Reader::new(process, self.sandbox.processes.notices.clone(), replayed)
    }
}

fn pod_uid() -> Result<String, Refusal> {
    std::env::var(UID_VARIABLE).map_err(fault)
}

#[tonic::async_trait]
impl DaemonService for Daemon {
    type StreamStream = GrpcReplies<Report>;
    type AttachStream = GrpcReplies<Report>;
    type ForwardStream = GrpcReplies<ForwardResponse>;
    type TransferStream = GrpcReplies<TransferReply>;
    type ArchiveStream = GrpcReplies<Chunk>;

    async fn hello(&self, _: Request<Empty>) -> Result<Response<HelloResponse>> {
        Ok(Response::new(HelloResponse { pod_uid: pod_uid()? }))
    }

    async fn probe(&self, request: Request<ProbeRequest>) -> Result<Response<ProbeResponse>> {
        let finding = probe::probe(request.get_ref(), &pod_uid()?).await;
        Ok(Response::new(ProbeResponse { finding: finding.into() }))
    }

    async fn status(&self, _: Request<Empty>) -> Result<Response<StatusResponse>> {
        let activity = &self.sandbox.activity;
        Ok(Response::new(StatusResponse {
            idle_seconds: activity.idle_for().as_secs_f64(),
            revision: activity.revision(self.sandbox.children.exist()),
            frozen: activity.is_frozen(),
            restored: restore_markers::is_restored(),
        }))
    }

    async fn shutdown(&self, _: Request<Empty>) -> Result<Response<Empty>> {
        tokio::spawn(async {
            // Long enough for the last replies to leave.
            tokio::time::sleep(Duration::from_millis(20)).await;
            std::process::exit(0)
        });
        Ok(Response::new(Empty {}))
    }

    async fn touch(&self, request: Request<Empty>) -> Result<Response<Empty>> {
        self.begin_call(&request)?;
        // Work that ends at once still resets the idle time.
        drop(self.sandbox.activity.begin(Work::Reading)?);
        Ok(Response::new(Empty {}))
    }

    async fn run(&self, request: Request<RunRequest>) -> Result<Response<Outcome>> {
        let call = self.begin_call(&request)?;
        let max_output_bytes = request.get_ref().max_output_bytes;
        let Started { process, replayed } = exec::start(call, request.into_inner(), CallKind::Attached).await?;
        let reader = self.reader(process, replayed).keeping_alive();
        let report = reader.result(max_output_bytes).await?;
        Ok(Response::new(Outcome { report: Some(report) }))
    }

    async fn stream(&self, request: Request<RunRequest>) -> Result<Response<Self::StreamStream>> {
        let call = self.begin_call(&request)?;
        let Started { process, replayed } = exec::start(call, request.into_inner(), CallKind::Attached).await?;
        let reader = self.reader(process, replayed).keeping_alive().with_backpressure();
        Ok(Response::new(streams::to_grpc(reader.events([0, 0]))))
    }

    async fn start(&self, request: Request<RunRequest>) -> Result<Response<Process>> {
        let call = self.begin_call(&request)?;
        let Started { process, .. } = exec::start(call, request.into_inner(), CallKind::Detached).await?;
        Ok(Response::new(process.describe()))
    }

    async fn list(&self, request: Request<Empty>) -> Result<Response<ListProcessesResponse>> {
        let call = self.begin_call(&request)?;
        let visible = self.sandbox.processes.visible_to(&call.context.agent);
        let processes = visible.iter().map(|process| process.describe()).collect();
        Ok(Response::new(ListProcessesResponse { processes }))
    }

    async fn control(&self, request: Request<ControlProcessRequest>) -> Result<Response<Empty>> {
        let context = self.begin_call(&request)?.context;
        let request = request.into_inner();
        let process = self.sandbox.processes.find(&context.agent, &request.process_id)?;
        process.control(request.control.unwrap_or_default(), &context.policy_version).await?;
        Ok(Response::new(Empty {}))
    }

    async fn wait(&self, request: Request<WaitProcessRequest>) -> Result<Response<Outcome>> {
        let agent = self.begin_call(&request)?.context.agent;
        let request = request.into_inner();
        let process = self.sandbox.processes.find(&agent, &request.process_id)?;
        // The gateway waits with no output for its own records, and must not take the notices that are for the agent.
        let is_for_agent = request.max_output_bytes > 0;
        let reader = self.reader(process, false).taking_notices(is_for_agent);
        let report = reader.result(request.max_output_bytes).await?;
        Ok(Response::new(Outcome { report: Some(report) }))
    }

    async fn attach(&self, request: Request<AttachProcessRequest>) -> Result<Response<Self::AttachStream>> {
        let call = self.begin_call(&request)?;
        let AttachProcessRequest { process_id, stdout_offset, stderr_offset, .. } = request.into_inner();
        let process = self.sandbox.processes.find(&call.context.agent, &process_id)?;
        let reader = self.reader(process, false).keeping_alive();
        Ok(Response::new(streams::to_grpc(reader.events([stdout_offset, stderr_offset]))))
    }

    async fn abandon(&self, request: Request<AbandonRequest>) -> Result<Response<Empty>> {
        let call = self.begin_call(&request)?;
        let request = request.into_inner();
        let process = self.sandbox.processes.find(&call.context.agent, &request.process_id)?;
        tokio::spawn(process.abandon(Duration::from_secs(request.grace_seconds.into())));
        Ok(Response::new(Empty {}))
    }

    async fn forward(&self, request: Request<Streaming<ForwardRequest>>) -> Result<Response<Self::ForwardStream>> {
        self.begin_call(&request)?;
        let work_guard = self.sandbox.activity.begin(Work::Reading)?;
        let (requests, failure) = ReadFailure::watch(request.into_inner());
        let replies = forward::forward(requests, work_guard).await.map_err(|refusal| failure.status_for(refusal))?;
        Ok(Response::new(streams::to_grpc(replies)))
    }

    async fn freeze(&self, request: Request<FreezeRequest>) -> Result<Response<FreezeResponse>> {
        let idle = Duration::try_from_secs_f64(request.get_ref().idle_seconds).map_err(fault)?;
        self.begin_call(&request)?;
        Ok(Response::new(archive::freeze(&self.sandbox, idle).await?))
    }

    async fn thaw(&self, _: Request<Empty>) -> Result<Response<Empty>> {
        archive::thaw(&self.sandbox);
        Ok(Response::new(Empty {}))
    }

    async fn transfer(&self, request: Request<Streaming<TransferRequest>>) -> Result<Response<Self::TransferStream>> {
        let call = self.begin_call(&request)?;
        let replies = transfer::transfer(call, streams::from_grpc(request.into_inner())).await?;
        Ok(Response::new(streams::to_grpc(replies)))
    }

    async fn archive(&self, request: Request<ArchiveRequest>) -> Result<Response<Self::ArchiveStream>> {
        self.begin_call(&request)?;
        let chunks = archive::archive(&self.sandbox, request.into_inner())?;
        Ok(Response::new(streams::to_grpc(chunks)))
    }

    async fn restore(&self, request: Request<Streaming<RestoreRequest>>) -> Result<Response<Empty>> {
        let call = self.begin_call(&request)?;
        let (requests, failure) = ReadFailure::watch(request.into_inner());
        archive::restore(call, requests).await.map_err(|refusal| failure.status_for(refusal))?;
        Ok(Response::new(Empty {}))
    }
}

#[cfg(test)]
mod tests {
    use thimble_proto::Reason;
    use tonic::Code;

    use super::*;

    #[test]
    fn a_call_that_ends_on_a_failed_read_answers_with_the_streams_own_status() {
        let failure = ReadFailure::default();
        let refusal = failure.record(Status::out_of_range("too long"));
        let status = failure.status_for(refusal);
        assert_eq!((status.code(), status.message(), Reason::of(&status)), (Code::OutOfRange, "too long", None));
    }

    #[test]
    fn a_refusal_of_the_daemons_own_is_sent_even_after_a_failed_read() {
        let failure = ReadFailure::default();
        failure.record(Status::cancelled("gone"));
        let status = failure.status_for(Reason::Interrupted.because("The transfer broke off."));
        assert_eq!(Reason::of(&status), Some(Reason::Interrupted));
    }
}
