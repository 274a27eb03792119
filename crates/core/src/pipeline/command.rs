//! Takes a command or a tool call through the pipeline, and builds what the daemon is to run.

use std::{collections::BTreeMap, time::Duration};

use prost::Message;
use thimble_audit::{Kind, Record};
use thimble_model::{
    entitlements::proxy_variables,
    names::{random_id, short_hash},
    text::clip,
};
use thimble_policy::{Command, Decision, Operation, Policies, Run, Span, Stdin, ToolError, WORKSPACE};
use thimble_proto::{
    Reason, Result,
    internal::{RunRequest, run_request::Redirection},
    v1::{CallToolRequest, ExecRequest, issue_token_request},
};
use thimble_runtime::service::without_stalling;

use super::{Action, Call, Permit};
use crate::{
    brakes::Used,
    fields::{at_most, invalid},
    spec::env_of,
};

const MAX_COMMAND: usize = 1 << 20;
const MAX_STDIN: usize = 8 << 20;

/// Whether the call waits for its command.
#[derive(Clone, Copy, PartialEq)]
pub enum Mode {
    Attached,
    Detached,
}

/// A request that its caller may make, and whose fields have been checked.
pub struct CheckedCommand {
    call: Call,
    request: ExecRequest,
    cwd: String,
    /// The session's variables and the request's, which the policy judges.
    env: BTreeMap<String, String>,
    /// The tool's name and arguments, in place of a command.
    tool: Option<(String, serde_json::Value)>,
}

/// Without `.` and `..`, so that the daemon is given the very path that was judged.
pub fn absolute(path: &str) -> String {
    thimble_policy::resolve_path(WORKSPACE, path)
}

impl CheckedCommand {
    pub fn command(call: Call, request: ExecRequest) -> Result<Self> {
        call.require(issue_token_request::Operation::Exec)?;
        if request.command.trim().is_empty() == request.argv.is_empty() {
            return Err(invalid("command", "give either a command or argv"));
        }
        at_most("command", request.command.len(), MAX_COMMAND, "bytes")?;
        at_most("argv", request.argv.iter().map(|word| word.len() + 1).sum(), MAX_COMMAND, "bytes")?;
        at_most("cwd", request.cwd.len(), 4096, "bytes")?;
        at_most("stdin", request.stdin.len(), MAX_STDIN, "bytes; stream it, or upload it as a file")?;
        let words = request.argv.iter().map(|word| ("argv", word));
        for (field, text) in words.chain([("command", &request.command), ("cwd", &request.cwd)]) {
            if text.contains('\0') {
                return Err(invalid(field, "must not hold a NUL"));
            }
        }
        Self::new(call, request, None)
    }

    pub fn tool(call: Call, request: CallToolRequest) -> Result<Self> {
        call.require(issue_token_request::Operation::Tools)?;
        at_most("arguments_json", request.arguments_json.len(), MAX_COMMAND, "bytes")?;
        at_most("name", request.name.len(), 128, "bytes")?;
        if call.member.scope().is_some_and(|scope| !scope.allows_tool(&request.name)) {
            return Err(call.out_of_scope(&format!("the tool {:?}", request.name)));
        }
        let json = Some(request.arguments_json.as_str()).filter(|json| !json.trim().is_empty()).unwrap_or("{}");
        let arguments = serde_json::from_str(json).map_err(|error| invalid("arguments_json", error))?;
        let CallToolRequest { name, request_id, max_output_bytes, report_changes, .. } = request;
        Self::new(
            call,
            ExecRequest { request_id, max_output_bytes, report_changes, ..ExecRequest::default() },
            Some((name, arguments)),
        )
    }

    fn new(call: Call, request: ExecRequest, tool: Option<(String, serde_json::Value)>) -> Result<Self> {
        at_most("request_id", request.request_id.len(), 128, "bytes")?;
        let own = env_of(&request.env)?;
        let env =
            call.session.spec.env.iter().chain(&own).map(|(name, value)| (name.to_string(), value.clone())).collect();
        let cwd = absolute(&thimble_policy::expand_home(&request.cwd).unwrap_or_else(|| request.cwd.clone()));
        Ok(Self { call, request, cwd, env, tool })
    }

    /// With `edit`, judges an approver's replacement for the command.
    fn judge(&self, policies: &Policies, edit: Option<&str>) -> Result<Decision> {
        let request = &self.request;
        if let Some((name, arguments)) = &self.tool {
            return policies.call_tool(name, arguments, &self.env).map_err(|error| match error {
                ToolError::Unknown { .. } => Reason::ToolNotFound.because(error.to_string()),
                ToolError::Invalid { .. } => Reason::InvalidArgument.because(error.to_string()),
            });
        }
        let command = if edit.is_some() || request.argv.is_empty() {
            Command::Text(edit.unwrap_or(&request.command))
        } else {
            Command::Argv(&request.argv)
        };
        let stdin = match (request.terminal, request.open_stdin, &request.stdin[..]) {
            (Some(_), ..) => Stdin::Terminal,
            (_, true, _) => Stdin::Stream,
            (_, _, []) => Stdin::None,
            (_, _, bytes) => Stdin::Bytes(bytes),
        };
        let judge = || policies.judge(&thimble_policy::Request { command, env: &self.env, cwd: &self.cwd, stdin });
        // A contrived script can take a good part of a second, which other tenants' calls must not wait for.
        let is_brief = edit.is_none() && request.encoded_len() < 512 && !request.command.contains(['{', ';', '\n']);
        Ok(if is_brief { judge() } else { without_stalling(judge) })
    }

    /// Stands for all that decides what the command does.
    fn fingerprint(&self) -> String {
        let ExecRequest { command, argv, stdin, open_stdin, terminal, .. } = self.request.clone();
        let essence = ExecRequest {
            command,
            argv,
            stdin,
            open_stdin,
            cwd: self.cwd.clone(),
            env: self.env.clone(),
            ..ExecRequest::default()
        };
        short_hash([
            essence.encode_to_vec(),
            serde_json::json!([terminal.is_some(), self.tool]).to_string().into_bytes(),
        ])
    }

    fn timeout(&self, call: &Call, mode: Mode, of_tool: Option<Duration>) -> Result<Duration> {
        let asked = self.request.timeout_seconds;
        let most = call.max_timeout();
        let asked = Duration::try_from_secs_f64(asked)
            .map_err(|_| invalid("timeout_seconds", "must be a number that is not negative"))?;
        match asked {
            Duration::ZERO if mode == Mode::Detached || self.request.terminal.is_some() => Ok(most),
            Duration::ZERO => Ok(of_tool.unwrap_or(call.limits.timeout).min(most)),
            asked if asked <= most => Ok(asked),
            _ => Err(invalid("timeout_seconds", format!("the policy allows at most {}", most.as_secs_f64()))),
        }
    }

    /// The decision that `permit` would act on, and the approval that it rests on.
    pub async fn predict(&self) -> Result<(Decision, String)> {
        let call = &self.call;
        let request_id = self.request.request_id.clone();
        let action = Action {
            judge: &|policies, edit| self.judge(policies, edit),
            fingerprint: &|| self.fingerprint(),
            env: &self.env,
            stdin: &Vec::new,
            cost: Used::default(),
            record: Record { call: process_of(call, &request_id), request_id, ..Record::new(Kind::Command, "") },
            tool: None,
        };
        call.predict(&action).await
    }

    /// Judges the command, and builds what the daemon is to run from the very decision that allowed it.
    pub async fn permit(self, mode: Mode) -> Result<Permit<RunRequest>> {
        let call = self.call.clone();
        let tool =
            self.tool.as_ref().and_then(|(name, _)| call.policies.tools().into_iter().find(|tool| tool.name == *name));
        let request = &self.request;
        let tool_timeout = tool.as_ref().and_then(|tool| tool.timeout).map(Span::get);
        let timeout = self.timeout(&call, mode, tool_timeout)?;
        let is_repeatable = !request.request_id.is_empty();
        let process_id = if is_repeatable { process_of(&call, &request.request_id) } else { random_id() };
        let record = Record {
            call: process_id.clone(),
            request_id: request.request_id.clone(),
            tool: self.tool.as_ref().map(|(name, _)| name.clone()).unwrap_or_default(),
            cwd: self.cwd.clone(),
            env_names: self.env.keys().cloned().collect(),
            stdin_bytes: request.stdin.len() as u64,
            timeout_seconds: timeout.as_secs_f64(),
            event: input_kind(request).to_owned(),
            ..Record::new(if self.tool.is_some() { Kind::Tool } else { Kind::Command }, "")
        };
        let action = Action {
            judge: &|policies, edit| self.judge(policies, edit),
            fingerprint: &|| self.fingerprint(),
            env: &self.env,
            stdin: &|| request.stdin.to_vec(),
            cost: Used { commands: 1, ..Used::default() },
            record,
            tool: tool.as_ref(),
        };
        let (receipt, decision) = call.decide(action).await?;

        let call = &receipt.call;
        let allowed = decision.run.ok_or_else(|| Reason::PolicyDenied.because(decision.reason))?;
        let (argv, script, needs_bash) = match allowed {
            Run::Argv(argv) => (argv, String::new(), false),
            Run::Script { text, needs_bash } => (Vec::new(), text, needs_bash),
        };
        let grants = call.entitlements.as_ref().map_or(&[][..], |entitlements| &entitlements.grants);
        let mut env = proxy_variables(grants, call.pipeline.catalog.cluster.egress_address);
        let template_env = call.entitlements.iter().flat_map(|entitlements| &entitlements.template.spec.env);
        env.extend(template_env.map(|(name, value)| (name.to_string(), value.clone())));
        env.extend(self.env.clone());
        let run = RunRequest {
            process_id,
            fingerprint: if is_repeatable { self.fingerprint().into() } else { bytes::Bytes::new() },
            display: clip(&decision.normalized, 1024),
            stdin: request.stdin.clone(),
            open_stdin: request.open_stdin,
            terminal: request.terminal,
            timeout_seconds: timeout.as_secs_f64(),
            max_output_bytes: output_cap(call, request.max_output_bytes, request.report_changes),
            report_changes: request.report_changes,
            require_confinement: call.policies.requires_confinement(),
            redirections: decision
                .files
                .into_iter()
                .map(|(operation, path)| Redirection { path, write: operation != Operation::Read })
                .collect(),
            trust_proxy: grants.iter().any(thimble_model::entitlements::Grant::needs_inspection),
            rule: decision.rule.unwrap_or_default(),
            cwd: self.cwd,
            argv,
            script,
            needs_bash,
            env,
        };
        Ok(Permit::new(receipt.changing_files(), run))
    }
}

/// What the record says of input that comes after the verdict.
fn input_kind(request: &ExecRequest) -> &'static str {
    if request.terminal.is_some() {
        "terminal"
    } else if request.open_stdin {
        "open stdin"
    } else {
        ""
    }
}

/// How many bytes of output a result may hold.
pub fn output_cap(call: &Call, asked: u32, has_changes: bool) -> u32 {
    let mut most = u32::try_from(call.limits.output_bytes).unwrap_or(u32::MAX);
    if has_changes {
        // With the changes in it, a result must still fit a message of gRPC's default size.
        most = most.min(1_000_000);
    }
    if asked == 0 { most } else { asked.min(most) }
}

/// A request id names one process of one agent, whichever gateway is asked.
pub fn process_of(call: &Call, request_id: &str) -> String {
    short_hash([call.session.id(), call.member.agent(), request_id])
}
