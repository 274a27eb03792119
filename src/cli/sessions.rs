//! The verbs about sessions.

use thimble_model::text::visible;
use thimble_proto::v1::{self, issue_token_request::Operation};

use super::{
    Remote,
    connection::request,
    exec::parse_variable,
    output::{table, time},
};

#[derive(clap::Subcommand)]
pub enum Verb {
    /// Get or create a thread's sandbox
    Open(Box<Open>),
    /// Destroy a thread's sandbox and its files
    Close { thread: String },
    /// List the tenant's sessions, or show one
    Sessions { thread: Option<String> },
    /// Save a sandbox's files and release its pod, until the next call
    Suspend { thread: String },
    /// Hold off suspension
    KeepAlive { thread: String },
    /// Extend or tighten a session
    Update {
        thread: String,
        /// Counted from the session's creation
        #[arg(long)]
        ttl: Option<String>,
        /// A policy to add
        #[arg(long, value_name = "POLICY")]
        restrict: Vec<String>,
        #[command(flatten)]
        egress: Egress,
    },
    /// Make a sub-agent's token
    Token {
        thread: String,
        /// Its name, as approvers and the audit trail see it
        #[arg(long)]
        agent: String,
        /// How long the token lasts, such as 15m
        #[arg(long)]
        ttl: Option<String>,
        /// Hold it to this policy too
        #[arg(long, value_name = "POLICY")]
        restrict: Vec<String>,
        /// Allow only these: exec, read-files, write-files, tools, forward
        #[arg(long, value_delimiter = ',', value_parser = parse_operation)]
        operation: Vec<Operation>,
        /// Allow only this tool
        #[arg(long)]
        tool: Vec<String>,
    },
    /// End the tokens that a sub-agent has been given so far
    RevokeTokens {
        thread: String,
        #[arg(long, required_unless_present = "all", value_parser = clap::builder::NonEmptyStringValueParser::new())]
        agent: Option<String>,
        /// Those of every sub-agent
        #[arg(long, conflicts_with = "agent")]
        all: bool,
    },
    /// Fill a credential slot with what is on stdin
    Credential { thread: String, slot: String },
    /// List the hosts that a sandbox was recently refused
    Blocked { thread: String },
}

#[derive(clap::Args)]
pub struct Open {
    thread: String,
    #[arg(long)]
    template: Option<String>,
    #[arg(long)]
    ttl: Option<String>,
    #[arg(long)]
    idle_timeout: Option<String>,
    #[arg(long)]
    cpu: Option<String>,
    #[arg(long)]
    memory: Option<String>,
    #[arg(long)]
    disk: Option<String>,
    #[arg(long)]
    processes: Option<u32>,
    #[arg(short, long, value_name = "NAME=VALUE", value_parser = parse_variable)]
    env: Vec<(String, String)>,
    /// A further policy
    #[arg(long, value_name = "POLICY")]
    restrict: Vec<String>,
    /// Start with a snapshot's files
    #[arg(long, value_name = "ID")]
    snapshot: Option<String>,
    #[command(flatten)]
    egress: Egress,
}

#[derive(clap::Args)]
pub struct Egress {
    /// A host to reach, in place of the template's egress
    #[arg(long)]
    host: Vec<String>,
    /// An address range to reach, in place of the template's egress
    #[arg(long)]
    cidr: Vec<String>,
    /// Reach nothing
    #[arg(long, conflicts_with_all = ["host", "cidr"])]
    no_egress: bool,
}

impl Egress {
    /// `None` leaves the egress as it is, whereas an empty list of rules allows nothing.
    fn into_proto(self) -> Option<v1::Egress> {
        let mut rules = Vec::new();
        if !self.host.is_empty() {
            rules.push(v1::EgressRule { hosts: self.host, ..Default::default() });
        }
        if !self.cidr.is_empty() {
            rules.push(v1::EgressRule { cidrs: self.cidr, ..Default::default() });
        }
        if rules.is_empty() && !self.no_egress { None } else { Some(v1::Egress { rules }) }
    }
}

fn parse_operation(text: &str) -> Result<Operation, &'static str> {
    let name = format!("OPERATION_{}", text.to_uppercase().replace('-', "_"));
    Operation::from_str_name(&name).ok_or("no such operation")
}

/// The NOTE column: the session's message, and any failure to save its files.
fn note(session: &v1::Session) -> String {
    if session.save_error.is_empty() {
        return session.message.clone();
    }
    let note = format!("{} Files are not being saved: {}", session.message, session.save_error);
    note.trim_start().to_owned()
}

fn format_sessions(sessions: &[v1::Session]) -> String {
    let row = |session: &v1::Session| {
        [
            session.thread.clone(),
            session.phase.clone(),
            session.template.clone(),
            time(session.expires_at),
            note(session),
        ]
    };
    table(["THREAD", "PHASE", "TEMPLATE", "EXPIRES", "NOTE"], sessions.iter().map(row))
}

fn format_blocked(list: &v1::ListBlockedHostsResponse) -> String {
    let row = |blocked: &v1::BlockedHost| {
        let port = if blocked.port == 0 { "DNS".into() } else { blocked.port.to_string() };
        [time(blocked.time), blocked.host.clone(), port, blocked.reason.clone()]
    };
    table(["TIME", "HOST", "PORT", "REASON"], list.hosts.iter().map(row))
}

pub async fn run(verb: Verb, remote: &Remote) -> anyhow::Result<()> {
    let mut api = remote.client.sessions();
    let output = remote.output;
    let print_session =
        |session: &v1::Session| output.message(session, |session| format_sessions(std::slice::from_ref(session)));
    match verb {
        Verb::Open(open) => open.run(remote).await,
        Verb::Close { thread } => {
            let response = api.close_session(remote.session(thread)).await?;
            output.message(response.get_ref(), |_| "Closed.".into())
        }
        Verb::Sessions { thread: None } => {
            let all = list_all(remote).await?;
            output.message(&all, |all| format_sessions(&all.sessions))
        }
        Verb::Sessions { thread: Some(thread) } => {
            let session = api.get_session(remote.session(thread)).await?;
            print_session(session.get_ref())
        }
        Verb::Suspend { thread } => {
            let request = request!(remote, UpdateSessionRequest { thread, suspend: true });
            let session = api.update_session(request).await?;
            print_session(session.get_ref())
        }
        Verb::KeepAlive { thread } => {
            let session = api.keep_alive(remote.session(thread)).await?;
            print_session(session.get_ref())
        }
        Verb::Update { thread, ttl, restrict, egress } => {
            let ttl = ttl.unwrap_or_default();
            let request = request!(remote, UpdateSessionRequest { thread, ttl, restrict, egress: egress.into_proto() });
            let session = api.update_session(request).await?;
            print_session(session.get_ref())
        }
        Verb::Token { thread, agent, ttl, restrict, operation, tool } => {
            let ttl = ttl.unwrap_or_default();
            let operations = operation.into_iter().map(i32::from).collect();
            let request = request!(remote, IssueTokenRequest { thread, agent, ttl, restrict, operations, tools: tool });
            let issued = api.issue_token(request).await?;
            output.message(issued.get_ref(), |issued| issued.token.clone())
        }
        Verb::RevokeTokens { thread, agent, .. } => {
            let request = request!(remote, RevokeTokensRequest { thread, agent: agent.unwrap_or_default() });
            let response = api.revoke_tokens(request).await?;
            output.message(response.get_ref(), |_| "Revoked.".into())
        }
        Verb::Credential { thread, slot } => {
            let value = std::io::read_to_string(std::io::stdin())?;
            let request = request!(remote, SetCredentialRequest { thread, slot, value });
            let response = api.set_credential(request).await?;
            output.json_only(response.get_ref())
        }
        Verb::Blocked { thread } => {
            let blocked = api.list_blocked_hosts(remote.session(thread)).await?;
            output.message(blocked.get_ref(), format_blocked)
        }
    }
}

/// The tenant's sessions from every page, sorted by thread.
async fn list_all(remote: &Remote) -> tonic::Result<v1::ListSessionsResponse> {
    let mut api = remote.client.sessions();
    let mut request = request!(remote, ListSessionsRequest { page_size: 1000 });
    let mut all = v1::ListSessionsResponse::default();
    loop {
        let page = api.list_sessions(request.clone()).await?.into_inner();
        all.sessions.extend(page.sessions);
        if page.next_page_token.is_empty() {
            break;
        }
        request.page_token = page.next_page_token;
    }
    all.sessions.sort_by(|a, b| a.thread.cmp(&b.thread));
    Ok(all)
}

impl Open {
    async fn run(self, remote: &Remote) -> anyhow::Result<()> {
        let resources = v1::Resources {
            cpu: self.cpu.unwrap_or_default(),
            memory: self.memory.unwrap_or_default(),
            disk: self.disk.unwrap_or_default(),
            processes: self.processes.unwrap_or(0),
        };
        let request = request!(
            remote,
            OpenSessionRequest {
                thread: self.thread,
                template: self.template.unwrap_or_default(),
                ttl: self.ttl.unwrap_or_default(),
                idle_timeout: self.idle_timeout.unwrap_or_default(),
                resources: Some(resources),
                env: self.env.into_iter().collect(),
                egress: self.egress.into_proto(),
                restrict: self.restrict,
                snapshot: self.snapshot.unwrap_or_default()
            }
        );
        let opened = remote.client.sessions().open_session(request).await?;
        remote.output.message(opened.get_ref(), |opened| {
            let session = opened.session.clone().unwrap_or_default();
            let outcome = if opened.created { "Opened" } else { "Found" };
            format!("{outcome} {}, until {}.", visible(&session.thread), time(session.expires_at))
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_egress_differs_from_saying_nothing_about_egress() {
        let hosts = vec!["a.test".to_owned()];
        let cidrs = vec!["203.0.113.0/24".to_owned()];
        let host_rule = v1::EgressRule { hosts: hosts.clone(), ..Default::default() };
        let cidr_rule = v1::EgressRule { cidrs: cidrs.clone(), ..Default::default() };
        let cases = [
            (Egress { host: vec![], cidr: vec![], no_egress: false }, None),
            (Egress { host: vec![], cidr: vec![], no_egress: true }, Some(vec![])),
            (Egress { host: hosts, cidr: cidrs, no_egress: false }, Some(vec![host_rule, cidr_rule])),
        ];
        for (flags, expected) in cases {
            assert_eq!(flags.into_proto().map(|egress| egress.rules), expected);
        }
    }

    #[test]
    fn operations_are_named_with_hyphens() {
        for (text, expected) in
            [("exec", Some(Operation::Exec)), ("read-files", Some(Operation::ReadFiles)), ("read", None)]
        {
            assert_eq!(parse_operation(text).ok(), expected, "{text}");
        }
    }

    #[test]
    fn the_note_says_when_files_are_not_being_saved() {
        let cases = [
            ("Ready.", "", "Ready."),
            ("", "full", "Files are not being saved: full"),
            ("Ready.", "full", "Ready. Files are not being saved: full"),
        ];
        for (message, save_error, expected) in cases {
            let session = v1::Session { message: message.into(), save_error: save_error.into(), ..Default::default() };
            assert_eq!(note(&session), expected);
        }
    }
}
