//! The daemon's own gRPC service.

use std::{sync::Arc, time::Duration};

use thimble_proto::{
    Replies,
    internal::{
        AbandonRequest, ArchiveRequest, Chunk, Empty, FreezeRequest, FreezeResponse, HelloResponse, Outcome,
        ProbeRequest, ProbeResponse, Report, RestoreRequest, RunRequest, StatusResponse,
        daemon_service_server::DaemonService,
    },
    pod::UID_VARIABLE,
    v1::{
        AttachProcessRequest, ControlProcessRequest, ForwardRequest, ForwardResponse, ListProcessesResponse, Process,
        WaitProcessRequest,
    },
};
use tonic::{Request, Response, Result, Streaming};

use crate::{
    activity::Work,
    archive, forward, probe,
    process::{self, Reader},
    sandbox::{Sandbox, fault},
};

pub struct Daemon(pub Arc<Sandbox>);

#[tonic::async_trait]
impl DaemonService for Daemon {
    type StreamStream = Replies<Report>;
    type AttachStream = Replies<Report>;
    type ForwardStream = Replies<ForwardResponse>;
    type ArchiveStream = Replies<Chunk>;

    async fn hello(&self, _: Request<Empty>) -> Result<Response<HelloResponse>> {
        Ok(HelloResponse { pod_uid: std::env::var(UID_VARIABLE).map_err(fault)? }.into())
    }

    async fn probe(&self, request: Request<ProbeRequest>) -> Result<Response<ProbeResponse>> {
        let finding = probe::probe(&request.get_ref().targets, &std::env::var(UID_VARIABLE).map_err(fault)?).await;
        Ok(ProbeResponse { finding: finding.into() }.into())
    }

    async fn status(&self, _: Request<Empty>) -> Result<Response<StatusResponse>> {
        let activity = &self.0.activity;
        Ok(Response::new(StatusResponse {
            idle_seconds: activity.idle_for().as_secs_f64(),
            revision: activity.revision(self.0.children.exist()),
            frozen: activity.is_frozen(),
            restored: archive::is_restored(),
        }))
    }

    async fn shutdown(&self, _: Request<Empty>) -> Result<Response<Empty>> {
        tokio::spawn(async {
            // Long enough for the last replies to leave.
            tokio::time::sleep(Duration::from_millis(20)).await;
            std::process::exit(0)
        });
        Ok(Empty {}.into())
    }

    async fn touch(&self, request: Request<Empty>) -> Result<Response<Empty>> {
        self.0.enter(&request)?.sandbox.activity.begin(Work::Looking)?;
        Ok(Empty {}.into())
    }

    async fn run(&self, request: Request<RunRequest>) -> Result<Response<Outcome>> {
        let cap = request.get_ref().max_output_bytes;
        let (process, replayed) = process::start(self.0.enter(&request)?, request.into_inner()).await?;
        Ok(Outcome { report: Some(Reader::new(self.0.clone(), process, replayed).holding().result(cap).await?) }.into())
    }

    async fn stream(&self, request: Request<RunRequest>) -> Result<Response<Self::StreamStream>> {
        let (process, replayed) = process::start(self.0.enter(&request)?, request.into_inner()).await?;
        Ok(Reader::new(self.0.clone(), process, replayed).holding().pacing().events([0, 0]).into())
    }

    async fn start(&self, request: Request<RunRequest>) -> Result<Response<Process>> {
        let (process, _) = process::start(self.0.enter(&request)?, request.into_inner()).await?;
        Ok(process.describe().into())
    }

    async fn list(&self, request: Request<Empty>) -> Result<Response<ListProcessesResponse>> {
        let processes = self.0.processes.visible_to(&self.0.enter(&request)?.context.agent);
        Ok(ListProcessesResponse { processes: processes.iter().map(|process| process.describe()).collect() }.into())
    }

    async fn control(&self, request: Request<ControlProcessRequest>) -> Result<Response<Empty>> {
        let context = self.0.enter(&request)?.context;
        let process = self.0.processes.find(&context.agent, &request.get_ref().process_id)?;
        process.control(request.into_inner().control.unwrap_or_default(), &context.policy_version).await?;
        Ok(Empty {}.into())
    }

    async fn wait(&self, request: Request<WaitProcessRequest>) -> Result<Response<Outcome>> {
        let process = self.0.processes.find(&self.0.enter(&request)?.context.agent, &request.get_ref().process_id)?;
        let cap = request.get_ref().max_output_bytes;
        Ok(Outcome { report: Some(Reader::new(self.0.clone(), process, false).quiet(cap == 0).result(cap).await?) }
            .into())
    }

    async fn attach(&self, request: Request<AttachProcessRequest>) -> Result<Response<Self::AttachStream>> {
        let call = self.0.enter(&request)?;
        let AttachProcessRequest { process_id, stdout_offset, stderr_offset, .. } = request.into_inner();
        let process = self.0.processes.find(&call.context.agent, &process_id)?;
        Ok(Reader::new(call.sandbox, process, false).holding().events([stdout_offset, stderr_offset]).into())
    }

    async fn abandon(&self, request: Request<AbandonRequest>) -> Result<Response<Empty>> {
        let process = self.0.processes.find(&self.0.enter(&request)?.context.agent, &request.get_ref().process_id)?;
        tokio::spawn(process.abandon(Duration::from_secs(request.get_ref().grace_seconds.into())));
        Ok(Empty {}.into())
    }

    async fn forward(&self, request: Request<Streaming<ForwardRequest>>) -> Result<Response<Self::ForwardStream>> {
        let busy = self.0.enter(&request)?.sandbox.activity.begin(Work::Looking)?;
        Ok(forward::forward(request.into_inner(), busy).await?.into())
    }

    async fn freeze(&self, request: Request<FreezeRequest>) -> Result<Response<FreezeResponse>> {
        let idle = Duration::try_from_secs_f64(request.get_ref().idle_seconds).map_err(fault)?;
        Ok(archive::freeze(&self.0.enter(&request)?.sandbox, idle).await?.into())
    }

    async fn thaw(&self, _: Request<Empty>) -> Result<Response<Empty>> {
        archive::thaw(&self.0);
        Ok(Empty {}.into())
    }

    async fn archive(&self, request: Request<ArchiveRequest>) -> Result<Response<Self::ArchiveStream>> {
        Ok(archive::archive(&self.0.enter(&request)?.sandbox, request.into_inner())?.into())
    }

    async fn restore(&self, request: Request<Streaming<RestoreRequest>>) -> Result<Response<Empty>> {
        archive::restore(self.0.enter(&request)?, request.into_inner()).await?;
        Ok(Empty {}.into())
    }
}
