//! `ExecService`.

use std::{
    collections::BTreeMap,
    sync::Arc,
    time::{Duration, Instant},
};

use futures::StreamExt;
use thimble_audit::{Kind, Record};
use thimble_model::{names::random_id, text::clip};
use thimble_proto::{
    Reason, Replies,
    internal::Empty,
    streams,
    v1::{
        self, Control, ControlProcessRequest, ExecRequest, ExecResponse, ProcessEvent, control,
        exec_service_server::ExecService, interact_request::Message, issue_token_request::Operation,
    },
};
use thimble_runtime::metrics;
use tonic::{Request, Response, Result, Streaming};

use super::{
    Api, at_most,
    command::{Mode, Order, output_cap, process_of},
    invalid,
    running::Running,
    unwrap, wire_verdict,
};
use crate::{
    auth::Caller,
    brakes::Used,
    pipeline::{Action, Call, Permit},
};

/// For a call that the daemon answers at once.
pub const QUICK: Duration = Duration::from_secs(30);
const EXEC: Option<Operation> = Some(Operation::Exec);

#[tonic::async_trait]
impl ExecService for Api {
    type ExecStreamStream = Replies<ProcessEvent>;
    type InteractStream = Replies<ProcessEvent>;
    type AttachProcessStream = Replies<ProcessEvent>;
    type ForwardStream = Replies<v1::ForwardResponse>;

    async fn exec(&self, request: Request<ExecRequest>) -> Result<Response<ExecResponse>> {
        let (caller, request) = unwrap(request)?;
        let call = self.enter(caller, &request, EXEC)?;
        run(Order::command(&call, request)?, call).await.map(Response::new)
    }

    async fn call_tool(&self, request: Request<v1::CallToolRequest>) -> Result<Response<ExecResponse>> {
        let (caller, request) = unwrap(request)?;
        let call = self.enter(caller, &request, Some(Operation::Tools))?;
        run(Order::tool(&call, request)?, call).await.map(Response::new)
    }

    async fn exec_stream(&self, request: Request<ExecRequest>) -> Result<Response<Self::ExecStreamStream>> {
        let (caller, request) = unwrap(request)?;
        Ok(self.stream(caller, request).await?.1.into())
    }

    async fn interact(
        &self,
        request: Request<Streaming<v1::InteractRequest>>,
    ) -> Result<Response<Self::InteractStream>> {
        let (caller, mut requests) = unwrap(request)?;
        let Some(Message::Start(start)) = streams::first(&mut requests).await?.message else {
            return Err(invalid("start", "must be the first message"));
        };
        let (permit, events) = self.stream(caller, start).await?;
        Ok(unless(events, feed(permit, requests)).into())
    }

    async fn check(&self, request: Request<ExecRequest>) -> Result<Response<v1::CheckResponse>> {
        let (caller, request) = unwrap(request)?;
        let call = self.enter(caller, &request, EXEC)?;
        let (decision, approval) = Order::command(&call, request)?.foresee(&call).await?;
        let part = |part: thimble_policy::Part| v1::check_response::Part {
            text: clip(&part.text, 1024),
            verdict: wire_verdict(part.verdict),
            rule: part.rule.unwrap_or_default(),
            reason: clip(&part.reason, 1024),
        };
        Ok(Response::new(v1::CheckResponse {
            verdict: wire_verdict(decision.verdict),
            policy: decision.policy,
            rule: decision.rule.unwrap_or_default(),
            reason: decision.reason,
            alternative: decision.alternative.unwrap_or_default(),
            policy_version: call.policies.version(),
            parts: decision.parts.into_iter().take(1000).map(part).collect(),
            approval,
        }))
    }

    async fn start_process(&self, request: Request<ExecRequest>) -> Result<Response<v1::Process>> {
        let (caller, request) = unwrap(request)?;
        let call = self.enter(caller, &request, EXEC)?;
        let (mut running, run) = Order::command(&call, request)?.permit(call, Mode::Detached).await?;
        let run = &run;
        let started = running
            .permit
            .forward(running.limit, |daemon| async move { daemon.processes().start(run.clone()).await })
            .await;
        running.check(started).map(Response::new)
    }

    async fn list_processes(&self, request: Request<v1::SessionRef>) -> Result<Response<v1::ListProcessesResponse>> {
        let (caller, request) = unwrap(request)?;
        let permit = self.enter(caller, &request, EXEC)?.permit_unjudged(None).await?;
        permit.forward(QUICK, |daemon| async { daemon.processes().list(Empty {}).await }).await.map(Response::new)
    }

    async fn control_process(
        &self,
        request: Request<ControlProcessRequest>,
    ) -> Result<Response<v1::ControlProcessResponse>> {
        let (caller, request) = unwrap(request)?;
        let (call, control) = (self.enter(caller, &request, EXEC)?, request.control.unwrap_or_default());
        at_most("process_id", request.process_id.len(), 64, "bytes")?;
        let id =
            if request.request_id.is_empty() { request.process_id } else { process_of(&call, &request.request_id) };
        send_control(call, &id, control, true).await?;
        Ok(v1::ControlProcessResponse {}.into())
    }

    async fn wait_process(&self, request: Request<v1::WaitProcessRequest>) -> Result<Response<ExecResponse>> {
        let (caller, request) = unwrap(request)?;
        let call = self.enter(caller, &request, EXEC)?;
        let wait =
            &v1::WaitProcessRequest { max_output_bytes: output_cap(&call, request.max_output_bytes, true), ..request };
        let mut running = Running::watched(call.permit_reading().await?, &wait.process_id);
        let report = running
            .permit
            .forward(running.limit, |daemon| async move { daemon.processes().wait(wait.clone()).await })
            .await?;
        running.settle(report.report.unwrap_or_default()).await.map(Response::new)
    }

    async fn attach_process(
        &self,
        request: Request<v1::AttachProcessRequest>,
    ) -> Result<Response<Self::AttachProcessStream>> {
        let (caller, request) = unwrap(request)?;
        let (running, request) = (
            Running::watched(self.enter(caller, &request, EXEC)?.permit_reading().await?, &request.process_id),
            &request,
        );
        let reports = running
            .permit
            .forward(QUICK, |daemon| async move { daemon.processes().attach(request.clone()).await })
            .await?;
        Ok(running.relay(reports).into())
    }

    async fn list_tools(&self, request: Request<v1::SessionRef>) -> Result<Response<v1::ListToolsResponse>> {
        let (caller, request) = unwrap(request)?;
        let call = self.enter(caller, &request, None)?;
        let offered = call
            .policies
            .tools()
            .into_iter()
            .filter(|tool| call.member.scope().is_none_or(|scope| scope.allows_tool(&tool.name)));
        let describe = |tool: thimble_policy::ToolInfo| v1::Tool {
            name: tool.name,
            description: tool.description,
            parameters_json: tool.parameters.to_string(),
            verdict: wire_verdict(tool.verdict),
        };
        Ok(v1::ListToolsResponse { tools: offered.map(describe).collect() }.into())
    }

    async fn forward(&self, request: Request<Streaming<v1::ForwardRequest>>) -> Result<Response<Self::ForwardStream>> {
        let (caller, mut requests) = unwrap(request)?;
        let first = streams::first(&mut requests).await?;
        let port = super::spec::port_of("port", first.port)?;
        let action = Action {
            judge: &|policies, _| Ok(policies.judge_port(port)),
            fingerprint: &|| port.to_string(),
            record: Record { port, call: random_id(), ..Record::new(Kind::Port, "") },
            env: &BTreeMap::new(),
            stdin: &Vec::new,
            cost: Used::default(),
            tool: None,
        };
        let permit = Arc::new(self.enter(caller, &first, Some(Operation::Forward))?.permit(action).await?.0);
        let outbound =
            futures::stream::iter([first]).chain(requests.filter_map(|request| std::future::ready(request.ok())));
        let replies = permit.forward_once(|daemon| async { daemon.processes().forward(outbound).await }).await?;
        Ok(unless(permit.clone().relay(replies), keep_allowed(permit, port)).into())
    }
}

impl Api {
    async fn stream(&self, caller: Caller, request: ExecRequest) -> Result<(Arc<Permit>, Replies<ProcessEvent>)> {
        let call = self.enter(caller, &request, EXEC)?;
        let (mut running, run) = Order::command(&call, request)?.permit(call, Mode::Attached).await?;
        let run = &run;
        let reports = running
            .permit
            .forward(running.limit, |daemon| async move { daemon.processes().stream(run.clone()).await })
            .await;
        let reports = running.check(reports)?;
        Ok((running.permit.clone(), running.relay(reports)))
    }
}

async fn run(order: Order, call: Call) -> Result<ExecResponse> {
    let began = Instant::now();
    let (mut running, run) = order.permit(call, Mode::Attached).await?;
    let run = &run;
    let report =
        running.permit.forward(running.limit, |daemon| async move { daemon.processes().run(run.clone()).await }).await;
    let report = running.check(report)?;
    let result = running.settle(report.report.unwrap_or_default()).await?;
    if running.permit.record.approval.is_empty() && !result.replayed {
        metrics::COMMAND_OVERHEAD.observe((began.elapsed().as_secs_f64() - result.duration_seconds).max(0.0));
    }
    Ok(result)
}

/// Passes on an `Interact` call's input. Each message is authorized anew, so a session that is tightened stops taking it.
async fn feed(permit: Arc<Permit>, mut requests: Streaming<v1::InteractRequest>) -> Result<()> {
    loop {
        let (control, is_last) = match requests.message().await?.map(|request| request.message) {
            Some(Some(Message::Control(control))) => (control, false),
            Some(_) => return Err(invalid("control", "must be every message after the first")),
            None => (Control { action: Some(control::Action::CloseStdin(true)) }, true),
        };

        match send_control(permit.call.refreshed().await?, &permit.record.call, control, false).await {
            // The command has stopped reading or has ended, and its result will say so.
            Err(status)
                if !matches!(
                    Reason::of(&status),
                    Some(Reason::NoInput | Reason::ProcessNotFound | Reason::OutcomeUnknown)
                ) =>
            {
                return Err(status);
            }
            _ if is_last => return Ok(()),
            _ => {}
        }
    }
}

/// A stream's input is not recorded piece by piece: it could be every key that is typed.
async fn send_control(call: Call, process_id: &str, control: Control, records_input: bool) -> Result<()> {
    let record = |event: String| Record { event, call: process_id.to_owned(), ..Record::new(Kind::Lifecycle, "") };
    let record = match &control.action {
        Some(control::Action::Cancel(false) | control::Action::CloseStdin(false)) => {
            return Err(invalid("control", "cancel and close_stdin can only be true"));
        }
        Some(control::Action::Stdin(data)) => {
            records_input.then(|| Record { stdin_bytes: data.len() as u64, ..record("stdin".into()) })
        }
        Some(control::Action::Signal(number)) => Some(Record { signal: *number, ..record("signal".into()) }),
        Some(control::Action::Cancel(_)) => Some(record("cancel".into())),
        Some(control::Action::CloseStdin(_) | control::Action::Resize(_)) | None => None,
    };
    let request = &ControlProcessRequest {
        process_id: process_id.to_owned(),
        control: Some(control),
        ..ControlProcessRequest::default()
    };
    let permit = call.permit_unjudged(record).await?;
    permit
        .forward(permit.call.max_timeout() + QUICK, |daemon| async move {
            daemon.processes().control(request.clone()).await
        })
        .await
        .map(drop)
}

/// The replies, cut short by the error of `guard` if it fails first.
fn unless<T: Send + 'static>(
    replies: Replies<T>,
    guard: impl Future<Output = Result<()>> + Send + 'static,
) -> Replies<T> {
    let failure = futures::stream::once(guard).filter_map(|outcome| std::future::ready(outcome.err().map(Err)));
    // `None` marks the end of the replies, which ends the call though the guard goes on.
    let both = futures::stream::select(replies.map(Some).chain(futures::stream::iter([None])), failure.map(Some));
    tokio_stream::StreamExt::map_while(both, |reply| reply).boxed()
}

/// Fails once the caller could no longer open the connection that it has.
async fn keep_allowed(permit: Arc<Permit>, port: u16) -> Result<()> {
    loop {
        tokio::time::sleep(Duration::from_millis(500)).await;
        let decision = permit.call.refreshed().await?.policies.judge_port(port);
        if decision.verdict == thimble_policy::Verdict::Deny {
            return Err(Reason::PolicyDenied.because(decision.reason));
        }
    }
}
