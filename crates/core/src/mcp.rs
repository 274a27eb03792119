//! MCP over streamable HTTP. Each tool is a call of the gRPC API, so it passes the same pipeline.
//!
//! The thread comes from a sub-agent's token, the URL or a header: never from an argument, which the model chooses.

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
use schemars::JsonSchema;
use serde::{Deserialize, de::DeserializeOwned};
use thimble_proto::{
    Reason,
    v1::{self, exec_service_server::ExecService, file_service_server::FileService, issue_token_request::Operation},
};

use super::{api::Api, auth::Caller, front::MAX_REQUEST};

/// What a model can usefully read at once.
const MAX_OUTPUT: u32 = 48 << 10;
const MAX_ENTRIES: u32 = 500;
const PROGRESS_INTERVAL: Duration = Duration::from_secs(5);

/// Run a bash command in the sandbox. The policy may deny it, or ask a person first.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct RunCommand {
    command: String,
    /// Default: /workspace.
    cwd: Option<String>,
    timeout_seconds: Option<f64>,
    /// Why you run it, for whoever approves or audits.
    intent: Option<String>,
}

/// Read a text file, by lines.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct ReadFile {
    path: String,
    /// How many lines to skip.
    offset: Option<u64>,
    /// Default: 2000.
    limit: Option<u64>,
}

/// Create or replace a file, and any missing directories.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct WriteFile {
    path: String,
    content: String,
}

/// Replace exact text in a file. It must occur once, unless `replace_all` is set.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct EditFile {
    path: String,
    old_text: String,
    new_text: String,
    replace_all: Option<bool>,
}

/// List a directory or, with a glob pattern, the files below it that match.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct ListFiles {
    /// Default: /workspace.
    path: Option<String>,
    /// For example `**/*.py`.
    glob: Option<String>,
}

/// Find lines in files, leaving out what .gitignore names.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct SearchFiles {
    /// Literal text, unless `regex` is set.
    pattern: String,
    /// Default: /workspace.
    path: Option<String>,
    /// Search only the files that match, such as `*.py`.
    glob: Option<String>,
    regex: Option<bool>,
    ignore_case: Option<bool>,
}

type Describe = fn(&'static str) -> Tool;

const BUILT_IN: [(&str, Operation, Describe); 6] = [
    ("run_command", Operation::Exec, describe::<RunCommand>),
    ("read_file", Operation::ReadFiles, describe::<ReadFile>),
    ("write_file", Operation::WriteFiles, describe::<WriteFile>),
    ("edit_file", Operation::WriteFiles, describe::<EditFile>),
    ("list_files", Operation::ReadFiles, describe::<ListFiles>),
    ("search_files", Operation::ReadFiles, describe::<SearchFiles>),
];

fn describe<T: JsonSchema>(name: &'static str) -> Tool {
    let mut schema = schemars::schema_for!(T).as_object().cloned().unwrap_or_default();
    schema.remove("title");
    let description =
        schema.remove("description").and_then(|text| text.as_str().map(str::to_owned)).unwrap_or_default();
    Tool::new(name, description, schema)
}

pub fn service(api: Api) -> StreamableHttpService<Server, NeverSessionManager> {
    // A page that rebinds a name to the gateway has no bearer token, so the Host header needs no check.
    let config = StreamableHttpServerConfig::default()
        .disable_allowed_hosts()
        .with_legacy_session_mode(false)
        .with_json_response(true)
        .with_max_request_body_bytes(MAX_REQUEST);
    StreamableHttpService::new(move || Ok(Server(api.clone())), Arc::default(), config)
}

pub struct Server(Api);

/// Who calls, and about which thread.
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

    fn request<T>(&self, message: impl FnOnce(String, String) -> T) -> tonic::Request<T> {
        let mut request = tonic::Request::new(message(self.tenant.clone(), self.thread.clone()));
        request.extensions_mut().insert(self.caller.clone());
        request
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
        let own =
            ExecService::list_tools(&self.0, target.request(|tenant, thread| v1::SessionRef { tenant, thread })).await;
        let own =
            own.map_err(|status| ErrorData::invalid_request(explain(&status), None))?.into_inner().tools.into_iter();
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
        let call = Box::pin(self.call(&target, &request.name, request.arguments.unwrap_or_default()));
        let outcome = tokio::select! {
            outcome = call => outcome,
            () = context.ct.cancelled() => Err(Reason::Interrupted.because("The call was cancelled.")),
            never = report_progress(&context) => match never {},
        };
        let mut text = outcome.as_ref().map_or_else(explain, Clone::clone);
        // A command's result has its own notices.
        if BUILT_IN.iter().any(|(name, operation, _)| *name == request.name && *operation != Operation::Exec) {
            for notice in self.0.take_notices(target.caller, &target.tenant, &target.thread) {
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

impl Server {
    async fn call(&self, target: &Target, name: &str, arguments: JsonObject) -> tonic::Result<String> {
        macro_rules! call {
            ($service:ident::$method:ident, $request:ident { $($fields:tt)* }) => {
                $service::$method(&self.0, target.request(|tenant, thread| v1::$request { tenant, thread, $($fields)*, ..Default::default() })).await?.into_inner()
            };
        }
        Ok(match name {
            "run_command" => {
                let RunCommand { command, cwd, timeout_seconds, intent } = read(arguments)?;
                let options = intent.map(|intent| v1::CallOptions { intent, ..Default::default() });
                let (cwd, timeout_seconds) = (cwd.unwrap_or_default(), timeout_seconds.unwrap_or_default());
                show_result(&call!(
                    ExecService::exec,
                    ExecRequest { command, cwd, timeout_seconds, options, max_output_bytes: MAX_OUTPUT }
                ))
            }
            "read_file" => {
                let ReadFile { path, offset, limit } = read(arguments)?;
                let (line_offset, line_limit) = (offset.unwrap_or(0), limit.unwrap_or(2000).max(1));
                show_file(
                    &call!(
                        FileService::read,
                        ReadRequest { path, line_offset, line_limit, max_bytes: u64::from(MAX_OUTPUT) * 2 }
                    ),
                    line_offset,
                )
            }
            "write_file" => {
                let WriteFile { path, content } = read(arguments)?;
                format!(
                    "Wrote {} bytes.",
                    call!(FileService::write, WriteRequest { path, content: content.into() }).size
                )
            }
            "edit_file" => {
                let EditFile { path, old_text, new_text, replace_all } = read(arguments)?;
                let edit = call!(
                    FileService::edit,
                    EditRequest {
                        path,
                        old_text: old_text.into(),
                        new_text: new_text.into(),
                        replace_all: replace_all == Some(true)
                    }
                );
                format!("Replaced {} occurrence(s).", edit.replacements)
            }
            "list_files" => {
                let ListFiles { path, glob } = read(arguments)?;
                let (path, show) = (path.unwrap_or_default(), |file: &v1::FileInfo| {
                    format!("{}{}", file.path, if file.kind() == v1::FileKind::Directory { "/" } else { "" })
                });
                if let Some(pattern) = glob {
                    let found = call!(
                        FileService::glob,
                        GlobRequest { path, pattern, any_depth: true, skip_ignored: true, max_matches: MAX_ENTRIES }
                    );
                    show_list(found.matches.iter().map(show), found.truncated)
                } else {
                    let found = call!(FileService::list, ListRequest { path, max_entries: MAX_ENTRIES });
                    show_list(found.entries.iter().map(show), found.truncated)
                }
            }
            "search_files" => {
                let SearchFiles { pattern, path, glob, regex, ignore_case } = read(arguments)?;
                let (path, glob, regex, ignore_case) = (
                    path.unwrap_or_default(),
                    glob.unwrap_or_default(),
                    regex == Some(true),
                    ignore_case == Some(true),
                );
                let found = call!(
                    FileService::grep,
                    GrepRequest {
                        pattern,
                        path,
                        glob,
                        regex,
                        ignore_case,
                        skip_ignored: true,
                        max_matches: MAX_ENTRIES
                    }
                );
                let show = |found: &v1::GrepMatch| {
                    found
                        .line
                        .as_ref()
                        .map(|line| format!("{}:{}:{}", found.path, line.number, String::from_utf8_lossy(&line.text)))
                };
                show_list(found.matches.iter().filter_map(show), found.truncated)
            }
            _ => {
                let (name, arguments_json) = (name.to_owned(), serde_json::Value::Object(arguments).to_string());
                show_result(&call!(
                    ExecService::call_tool,
                    CallToolRequest { name, arguments_json, max_output_bytes: MAX_OUTPUT }
                ))
            }
        })
    }
}

fn read<T: DeserializeOwned>(arguments: JsonObject) -> tonic::Result<T> {
    serde_json::from_value(arguments.into())
        .map_err(|error| Reason::InvalidArgument.because(format!("The arguments do not fit: {error}.")))
}

fn explain(status: &tonic::Status) -> String {
    format!("{}: {}", Reason::of(status).map_or("ERROR", Reason::as_str), status.message())
}

fn show_result(result: &v1::ExecResponse) -> String {
    let mut text = String::from_utf8_lossy(&result.stdout).into_owned();
    if !result.stderr.is_empty() {
        let _ = write!(text, "\n[stderr]\n{}", String::from_utf8_lossy(&result.stderr));
    }
    for remark in crate::client::remarks(result) {
        let _ = write!(text, "\n[{remark}]");
    }
    format!("{text}\n[exit code {}]", result.exit_code)
}

fn show_file(file: &v1::ReadResponse, skipped: u64) -> String {
    if file.binary {
        return format!("[a binary file of {} bytes]", file.size);
    }
    let text = String::from_utf8_lossy(&file.content);
    if file.next_offset >= file.size {
        return text.into_owned();
    }
    format!("{text}\n[there is more: read on with offset {}]", skipped + text.lines().count() as u64)
}

fn show_list(lines: impl Iterator<Item = String>, truncated: bool) -> String {
    let lines: Vec<_> = lines.chain(truncated.then(|| "[there are more; narrow the search]".into())).collect();
    if lines.is_empty() { "[nothing found]".into() } else { lines.join("\n") }
}
