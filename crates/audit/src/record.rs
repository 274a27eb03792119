//! One line of the audit trail. Stored records are never rewritten, so fields are only ever added.

use jiff::Timestamp;
use kube::ResourceExt;
use serde::{Deserialize, Serialize};
use thimble_model::{
    resources::{AskingRule, SandboxApproval, SandboxSession},
    text::{clip, escape_json},
};
use thimble_policy::Verdict;

use super::redact;

/// The tenant of records that belong to none, such as a failed authentication. It is not a valid tenant id.
pub const NO_TENANT: &str = "_";
const MAX_TEXT: usize = 16 << 10;
/// How much of its command a result repeats.
const MAX_REPEATED: usize = 200;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Kind {
    Command,
    Tool,
    File,
    Port,
    /// How a command or file operation ended. It has the `call` of its decision.
    Result,
    Approval,
    Connection,
    #[default]
    Lifecycle,
    Authentication,
}

impl Kind {
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Command => "command",
            Self::Tool => "tool",
            Self::File => "file",
            Self::Port => "port",
            Self::Result => "result",
            Self::Approval => "approval",
            Self::Connection => "connection",
            Self::Lifecycle => "lifecycle",
            Self::Authentication => "authentication",
        }
    }
}

/// Declares [`Record`], with each of the given fields left out of the JSON unless it is set.
macro_rules! record {
    ($($(#[$doc:meta])* $field:ident: $type:ty,)+) => {
        #[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
        #[serde(rename_all = "camelCase")]
        pub struct Record {
            pub time: chrono::DateTime<chrono::Utc>,
            pub kind: Kind,
            pub tenant: String,
            $($(#[$doc])* #[serde(default, skip_serializing_if = "thimble_model::resources::is_default")] pub $field: $type,)+
        }
    };
}

record! {
    thread: String,
    session: String,
    pod: String,
    /// What happened, for the kinds that are not a decision.
    event: String,
    caller: String,
    agent: String,
    intent: String,
    /// Joins a decision and its result. For a command it is the process id.
    call: String,
    request_id: String,
    trace_id: String,
    tool: String,
    command: String,
    /// Of the whole command, if it was too long to record.
    command_sha256: String,
    cwd: String,
    env_names: Vec<String>,
    stdin_bytes: u64,
    timeout_seconds: f64,
    policy: String,
    policy_version: String,
    rule: String,
    /// Every rule that asked, as POLICY/RULE.
    asking_rules: Vec<String>,
    verdict: Option<Verdict>,
    /// The reason of the error with which the call was refused or failed.
    error: String,
    message: String,
    approval: String,
    approver: String,
    on_behalf_of: String,
    edited_command: String,
    /// The rules that an approval grants for its session, or that were taken back.
    granted_rules: Vec<String>,
    /// The approvals whose grants allowed the call.
    grants: Vec<String>,
    exit_code: Option<i32>,
    signal: i32,
    /// timeout, cancelled, memory or disk.
    stopped_by: String,
    replayed: bool,
    duration_seconds: f64,
    cpu_seconds: f64,
    peak_memory_bytes: u64,
    stdout_bytes: u64,
    stdout_sha256: String,
    stderr_bytes: u64,
    stderr_sha256: String,
    changed_files: Vec<String>,
    /// Whether `changed_files` names all that was changed.
    changes_complete: bool,
    /// The measures in which the command was far above the usual for its rule.
    anomalies: Vec<String>,
    host: String,
    port: u16,
    bytes_sent: u64,
    bytes_received: u64,
}

impl Record {
    pub fn new(kind: Kind, tenant: &str) -> Self {
        Self { time: chrono::Utc::now(), kind, tenant: tenant.to_owned(), ..Self::default() }
    }

    pub fn about(kind: Kind, session: &SandboxSession) -> Self {
        Self {
            thread: session.spec.thread.to_string(),
            session: session.name_any(),
            ..Self::new(kind, &session.spec.tenant)
        }
    }

    pub fn lifecycle(session: &SandboxSession, event: &str, message: &str) -> Self {
        let pod = session.state().pod_name.clone().unwrap_or_default();
        Self { event: event.to_owned(), message: message.to_owned(), pod, ..Self::about(Kind::Lifecycle, session) }
    }

    pub fn approval(approval: &SandboxApproval, event: &str) -> Self {
        let asked = approval.spec.clone();
        let decision = approval.decision();
        Self {
            event: event.to_owned(),
            approval: approval.name_any(),
            thread: asked.thread,
            caller: asked.caller,
            agent: asked.agent,
            command: asked.command,
            policy: asked.policy,
            rule: asked.rule,
            asking_rules: approval.rules().iter().map(AskingRule::full_name).collect(),
            granted_rules: approval.granted_rules().into_iter().map(str::to_owned).collect(),
            approver: decision.decided_by,
            on_behalf_of: decision.on_behalf_of,
            edited_command: decision.edited_command,
            message: decision.message,
            ..Self::new(Kind::Approval, &asked.tenant)
        }
    }

    pub fn timestamp(&self) -> Timestamp {
        Timestamp::from_microsecond(self.time.timestamp_micros()).unwrap_or_default()
    }

    /// One line of JSON with no secret that we can recognize, and nothing that a terminal would act on.
    pub fn into_line(mut self) -> String {
        let max_command = if self.kind == Kind::Result { MAX_REPEATED } else { MAX_TEXT };
        if self.command.len() > MAX_TEXT {
            self.command_sha256 = thimble_model::names::sha256(self.command.as_bytes());
        }
        // Cut after redacting, or the cut could leave half a token that no longer looks like one.
        for text in [&mut self.command, &mut self.edited_command].into_iter().filter(|text| !text.is_empty()) {
            *text = clip(&redact::command(text), max_command);
        }
        for text in [&mut self.intent, &mut self.message].into_iter().filter(|text| !text.is_empty()) {
            *text = clip(&redact::prose(text), MAX_TEXT);
        }
        escape_json(serde_json::to_string(&self).unwrap_or_default())
    }

    /// The approver, and the person whose decision it passed on.
    pub fn decider(&self) -> String {
        if self.on_behalf_of.is_empty() {
            self.approver.clone()
        } else {
            format!("{} for {}", self.approver, self.on_behalf_of)
        }
    }

    /// The rules that were granted or taken back, or else those that asked.
    pub fn rules(&self) -> String {
        let rules = if self.granted_rules.is_empty() { &self.asking_rules } else { &self.granted_rules };
        if rules.is_empty() { String::new() } else { format!("({})", rules.join(", ")) }
    }

    /// A short description for people to read.
    pub fn summary(&self) -> String {
        let exit = self.exit_code.map(|code| format!("exit {code}")).unwrap_or_default();
        let target = if self.port == 0 { self.host.clone() } else { format!("{}:{}", self.host, self.port) };
        let parts =
            [&self.event, &exit, &self.stopped_by, &self.error, &self.decider(), &self.rules(), &target, &self.command];
        let parts: Vec<&str> = parts.into_iter().filter(|part| !part.is_empty()).map(String::as_str).collect();
        let message = if self.command.is_empty() { self.message.as_str() } else { "" };
        clip(format!("{} {message}", parts.join(" ")).trim(), 300)
    }
}
