//! MCP over streamable HTTP. Each tool is a call of a service of the core, so it passes the same pipeline as gRPC.
//!
//! The thread comes from a sub-agent's token, the URL or a header: never from an argument, which the model chooses.

mod tools;

use std::{
    convert::Infallible,
    fmt::Write,
    sync::Arc,
    time::{Duration, Instant},
};

use rmcp::{
    ErrorData, RoleServer, ServerHandler,
    model::{
        CallToolRequestParams, CallToolResponse, CallToolResult, ContentBlock, Implementation, JsonObject,
        ListToolsResult, PaginatedRequestParams, ProgressNotificationParam, ServerCapabilities, ServerConfig, Tool,
        ToolAnnotations,
    },
    service::RequestContext,
    transport::streamable_http_server::{
        StreamableHttpServerConfig, StreamableHttpService, session::never::NeverSessionManager,
    },
};
use thimble_core::{
    Caller, Services,
    services::{Commands, Files},
};
use thimble_proto::{
    Reason, Refusal,
    v1::{self, issue_token_request::Operation},
};

use self::tools::BUILT_IN;
use crate::listeners::MAX_REQUEST;

const PROGRESS_INTERVAL: Duration = Duration::from_secs(5);

pub fn service(services: &Services) -> StreamableHttpService<Server, NeverSessionManager> {
    // A page that rebinds a name to the gateway has no bearer token, so the Host header needs no check.
    let config = StreamableHttpServerConfig::default()
        .disable_allowed_hosts()
        .with_legacy_session_mode(false)
        .with_json_response(true)
        .with_max_request_body_bytes(MAX_REQUEST);
    let server = Server { commands: services.commands.clone(), files: services.files.clone() };
    StreamableHttpService::new(move || Ok(server.clone()), Arc::default(), config)
}

#[derive(Clone)]
pub struct Server {
    commands: Commands,
    files: Files,
}

/// Who calls, and about which thread.
#[derive(Clone)]
struct Target {
    caller: Caller,
    tenant: String,
    thread: String,
}

impl Target {
    fn of(context: &RequestContext<RoleServer>) -> Result<Self, ErrorData> {
        let unknown = || ErrorData::invalid_request("The call was not authenticated.", None);
        let http = context.extensions.get::<http::request::Parts>().ok_or_else(unknown)?;
        let setting = |name: &str| {
            let mut query = form_urlencoded::parse(http.uri.query().unwrap_or_default().as_bytes());
            let header =
                || http.headers.get(format!("thimble-{name}")).map(|value| String::from_utf8_lossy(value.as_bytes()));
            query.find(|(key, _)| key == name).map(|(_, value)| value).or_else(header).unwrap_or_default().into_owned()
        };
        Ok(Self {
            caller: http.extensions.get::<Caller>().ok_or_else(unknown)?.clone(),
            tenant: setting("tenant"),
            thread: setting("thread"),
        })
    }
}

impl ServerHandler for Server {
    fn get_info(&self) -> ServerConfig {
        ServerConfig::new(ServerCapabilities::builder().enable_tools().build())
            .with_server_info(Implementation::new("thimble", env!("CARGO_PKG_VERSION")))
            .with_instructions("A Linux sandbox whose files are in /workspace. A policy judges each call; a refusal says what to do instead.")
    }

    async fn list_tools(
        &self,
        _: Option<PaginatedRequestParams>,
        context: RequestContext<RoleServer>,
    ) -> Result<ListToolsResult, ErrorData> {
        let target = Target::of(&context)?;
        let session = v1::SessionRef { tenant: target.tenant, thread: target.thread };
        let own = self.commands.list_tools(target.caller.clone(), &session);
        let own = own.map_err(|refusal| ErrorData::invalid_request(explain(&refusal), None))?.tools.into_iter();
        let own = own.filter(|tool| BUILT_IN.iter().all(|(name, ..)| *name != tool.name));
        let own = own.map(|tool| {
            Tool::new(
                tool.name,
                tool.description,
                serde_json::from_str::<JsonObject>(&tool.parameters_json).unwrap_or_default(),
            )
        });
        let allowed = BUILT_IN
            .into_iter()
            .filter(|(_, operation, _)| target.caller.scope().is_none_or(|scope| scope.allows(*operation)));
        let built_in = allowed.map(|(name, operation, describe)| {
            describe(name).annotate(ToolAnnotations::new().read_only(operation == Operation::ReadFiles))
        });
        Ok(ListToolsResult::with_all_items(built_in.chain(own).collect()))
    }

    async fn call_tool(
        &self,
        request: CallToolRequestParams,
        context: RequestContext<RoleServer>,
    ) -> Result<CallToolResponse, ErrorData> {
        let target = Target::of(&context)?;
        let call = Box::pin(self.call(target.clone(), &request.name, request.arguments.unwrap_or_default()));
        let outcome = tokio::select! {
            outcome = call => outcome,
            () = context.ct.cancelled() => Err(Reason::Interrupted.because("The call was cancelled.")),
            never = report_progress(&context) => match never {},
        };
        let mut text = outcome.as_ref().map_or_else(explain, Clone::clone);
        // A command's result has its own notices.
        if BUILT_IN.iter().any(|(name, operation, _)| *name == request.name && *operation != Operation::Exec) {
            for notice in self.files.take_notices(target.caller, &target.tenant, &target.thread) {
                let _ = write!(text, "\n[{notice}]");
            }
        }
        let content = vec![ContentBlock::text(text)];
        Ok(if outcome.is_ok() { CallToolResult::success(content) } else { CallToolResult::error(content) }.into())
    }
}

/// Tells a client that asked for progress that its call is still running, or it would give up after a minute.
async fn report_progress(context: &RequestContext<RoleServer>) -> Infallible {
    let Some(token) = context.meta.get_progress_token() else { return std::future::pending().await };
    let began = Instant::now();
    loop {
        tokio::time::sleep(PROGRESS_INTERVAL).await;
        let seconds = began.elapsed().as_secs_f64().round();
        let progress =
            ProgressNotificationParam::new(token.clone(), seconds).with_message(format!("Running for {seconds} s."));
        let _ = context.peer.notify_progress(progress).await;
    }
}

fn explain(refusal: &Refusal) -> String {
    format!("{}: {}", refusal.reason.as_str(), refusal.message)
}
