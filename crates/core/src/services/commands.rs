//! Runs commands and tools, follows processes, and forwards ports.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use futures::{StreamExt, TryStreamExt};
use thimble_model::text::clip;
use thimble_proto::{
    Reason, Replies, Result, streams,
    v1::{
        self, Control, ControlProcessRequest, ExecRequest, ExecResponse, ProcessEvent, control,
        interact_request::Message,
    },
};
use thimble_runtime::metrics;
use thimble_store::trail::Spool;
use tokio_util::sync::CancellationToken;

use super::{Requests, running::Running, wire_verdict};
use crate::{
    auth::Caller,
    brakes::Brakes,
    catalog::Catalog,
    fields::{at_most, invalid},
    pipeline::{CheckedCommand, ControlVia, Mode, Pipeline, Receipt, output_cap, process_of},
    proxies::Proxies,
    spec::port_of,
};

#[derive(Clone)]
pub struct Commands {
    pub(crate) catalog: Arc<Catalog>,
    pub(crate) pipeline: Arc<Pipeline>,
    pub(crate) spool: Arc<Spool>,
    pub(crate) proxies: Arc<Proxies>,
    pub(crate) brakes: Arc<Brakes>,
    pub(crate) draining: CancellationToken,
}

impl Commands {
    pub async fn exec(&self, caller: Caller, request: ExecRequest) -> Result<ExecResponse> {
        let call = self.pipeline.enter(caller, &request)?;
        self.run(CheckedCommand::command(call, request)?).await
    }

    pub async fn call_tool(&self, caller: Caller, request: v1::CallToolRequest) -> Result<ExecResponse> {
        let call = self.pipeline.enter(caller, &request)?;
        self.run(CheckedCommand::tool(call, request)?).await
    }

    pub async fn exec_stream(&self, caller: Caller, request: ExecRequest) -> Result<Replies<ProcessEvent>> {
        let (_, events) = self.stream(caller, request).await?;
        Ok(events)
    }

    pub async fn interact(
        &self,
        caller: Caller,
        mut requests: impl Requests<v1::InteractRequest>,
    ) -> Result<Replies<ProcessEvent>> {
        let Some(Message::Start(start)) = streams::first(&mut requests).await?.message else {
            return Err(invalid("start", "must be the first message"));
        };
        let (receipt, events) = self.stream(caller, start).await?;
        Ok(until_failure(events, forward_input(receipt, requests)))
    }

    pub async fn check(&self, caller: Caller, request: ExecRequest) -> Result<v1::CheckResponse> {
        let call = self.pipeline.enter(caller, &request)?;
        let policy_version = call.policies().version();
        let (decision, approval) = CheckedCommand::command(call, request)?.predict().await?;
        let part = |part: thimble_policy::Part| v1::check_response::Part {
            text: clip(&part.text, 1024),
            verdict: wire_verdict(part.verdict),
            rule: part.rule.unwrap_or_default(),
            reason: clip(&part.reason, 1024),
        };
        Ok(v1::CheckResponse {
            verdict: wire_verdict(decision.verdict),
            policy: decision.policy,
            rule: decision.rule.unwrap_or_default(),
            reason: decision.reason,
            alternative: decision.alternative.unwrap_or_default(),
            policy_version,
            parts: decision.parts.into_iter().take(1000).map(part).collect(),
            approval,
        })
    }

    pub async fn start_process(&self, caller: Caller, request: ExecRequest) -> Result<v1::Process> {
        let call = self.pipeline.enter(caller, &request)?;
        let permit = CheckedCommand::command(call, request)?.permit(Mode::Detached).await?;
        let mut running = Running::started(self, &permit, Mode::Detached);
        running.check(permit.start().await)
    }

    pub async fn list_processes(&self, caller: Caller, request: v1::SessionRef) -> Result<v1::ListProcessesResponse> {
        self.pipeline.enter(caller, &request)?.list_processes().await
    }

    pub async fn control_process(
        &self,
        caller: Caller,
        request: ControlProcessRequest,
    ) -> Result<v1::ControlProcessResponse> {
        let call = self.pipeline.enter(caller, &request)?;
        let control = request.control.unwrap_or_default();
        at_most("process_id", request.process_id.len(), 64, "bytes")?;
        let id =
            if request.request_id.is_empty() { request.process_id } else { process_of(&call, &request.request_id) };
        call.control(&id, control, ControlVia::Call).await?;
        Ok(v1::ControlProcessResponse {})
    }

    pub async fn wait_process(&self, caller: Caller, request: v1::WaitProcessRequest) -> Result<ExecResponse> {
        let call = self.pipeline.enter(caller, &request)?;
        let may_have_changes = true;
        let max_output_bytes = output_cap(&call, request.max_output_bytes, may_have_changes);
        let permit = call.permit_wait(v1::WaitProcessRequest { max_output_bytes, ..request }).await?;
        let mut running = Running::watched(self, permit.receipt());
        let report = permit.wait(running.limit).await?;
        running.finish(report).await
    }

    pub async fn attach_process(
        &self,
        caller: Caller,
        request: v1::AttachProcessRequest,
    ) -> Result<Replies<ProcessEvent>> {
        let permit = self.pipeline.enter(caller, &request)?.permit_attach(request).await?;
        let running = Running::watched(self, permit.receipt());
        Ok(running.relay(permit.attach().await?))
    }

    pub fn list_tools(&self, caller: Caller, request: &v1::SessionRef) -> Result<v1::ListToolsResponse> {
        let call = self.pipeline.enter(caller, request)?;
        let offered = call
            .policies()
            .tools()
            .into_iter()
            .filter(|tool| call.member().scope().is_none_or(|scope| scope.allows_tool(&tool.name)));
        let describe = |tool: thimble_policy::ToolInfo| v1::Tool {
            name: tool.name,
            description: tool.description,
            parameters_json: tool.parameters.to_string(),
            verdict: wire_verdict(tool.verdict),
        };
        Ok(v1::ListToolsResponse { tools: offered.map(describe).collect() })
    }

    pub async fn forward(
        &self,
        caller: Caller,
        mut requests: impl Requests<v1::ForwardRequest>,
    ) -> Result<Replies<v1::ForwardResponse>> {
        let first = streams::first(&mut requests).await?;
        let port = port_of("port", first.port)?;
        let permit = self.pipeline.enter(caller, &first)?.permit_port(first).await?;
        let receipt = permit.receipt();
        let replies = permit.connect(requests.filter_map(|request| std::future::ready(request.ok()))).await?;
        Ok(until_failure(replies, keep_allowed(receipt, port)))
    }

    async fn stream(&self, caller: Caller, request: ExecRequest) -> Result<(Arc<Receipt>, Replies<ProcessEvent>)> {
        let call = self.pipeline.enter(caller, &request)?;
        let permit = CheckedCommand::command(call, request)?.permit(Mode::Attached).await?;
        let mut running = Running::started(self, &permit, Mode::Attached);
        let reports = running.check(permit.stream().await)?;
        Ok((running.receipt.clone(), running.relay(reports)))
    }

    async fn run(&self, command: CheckedCommand) -> Result<ExecResponse> {
        let began = Instant::now();
        let permit = command.permit(Mode::Attached).await?;
        let mut running = Running::started(self, &permit, Mode::Attached);
        let report = running.check(permit.run().await)?;
        let result = running.finish(report).await?;
        if running.receipt.record.approval.is_empty() && !result.replayed {
            metrics::COMMAND_OVERHEAD.observe((began.elapsed().as_secs_f64() - result.duration_seconds).max(0.0));
        }
        Ok(result)
    }
}

/// Passes on an `Interact` call's input. Each message is authorized anew, so a session that is tightened stops taking it.
async fn forward_input(receipt: Arc<Receipt>, mut requests: impl Requests<v1::InteractRequest>) -> Result<()> {
    loop {
        let (control, is_last) = match requests.try_next().await?.map(|request| request.message) {
            Some(Some(Message::Control(control))) => (control, false),
            Some(_) => return Err(invalid("control", "must be every message after the first")),
            None => (Control { action: Some(control::Action::CloseStdin(true)) }, true),
        };

        let call = receipt.call.refreshed().await?;
        if let Err(refusal) = call.control(&receipt.record.call, control, ControlVia::Stream).await {
            // The command has stopped reading or has ended, and its result will say so.
            let is_over = matches!(refusal.reason, Reason::NoInput | Reason::ProcessNotFound | Reason::OutcomeUnknown);
            if !is_over {
                return Err(refusal);
            }
        }
        if is_last {
            return Ok(());
        }
    }
}

/// The replies, cut short by the error of `guard` if it fails first.
fn until_failure<T: Send + 'static>(
    replies: Replies<T>,
    guard: impl Future<Output = Result<()>> + Send + 'static,
) -> Replies<T> {
    let failure = futures::stream::once(guard).filter_map(|outcome| std::future::ready(outcome.err().map(Err)));
    // `None` marks the end of the replies, which ends the call though the guard goes on.
    let both = futures::stream::select(replies.map(Some).chain(futures::stream::iter([None])), failure.map(Some));
    tokio_stream::StreamExt::map_while(both, |reply| reply).boxed()
}

/// Fails once the caller could no longer open the connection that it has.
async fn keep_allowed(receipt: Arc<Receipt>, port: u16) -> Result<()> {
    loop {
        tokio::time::sleep(Duration::from_millis(500)).await;
        let decision = receipt.call.refreshed().await?.policies().judge_port(port);
        if decision.verdict == thimble_policy::Verdict::Deny {
            return Err(Reason::PolicyDenied.because(decision.reason));
        }
    }
}
