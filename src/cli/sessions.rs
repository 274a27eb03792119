//! The verbs about sessions.

use thimble_model::text::visible;
use thimble_proto::v1::{self, issue_token_request::Operation};

use super::{
    Remote,
    connection::request,
    exec::variable,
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
        #[arg(long, value_delimiter = ',', value_parser = operation)]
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
    #[arg(short, long, value_name = "NAME=VALUE", value_parser = variable)]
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
    fn wire(self) -> Option<v1::Egress> {
        let hosts = (!self.host.is_empty()).then(|| v1::EgressRule { hosts: self.host, ..Default::default() });
        let cidrs = (!self.cidr.is_empty()).then(|| v1::EgressRule { cidrs: self.cidr, ..Default::default() });
        Some(v1::Egress { rules: hosts.into_iter().chain(cidrs).collect() })
            .filter(|egress| self.no_egress || !egress.rules.is_empty())
    }
}

fn operation(text: &str) -> Result<Operation, &'static str> {
    Operation::from_str_name(&format!("OPERATION_{}", text.to_uppercase().replace('-', "_"))).ok_or("no such operation")
}

fn note(session: &v1::Session) -> String {
    if session.save_error.is_empty() {
        return session.message.clone();
    }
    format!("{} Files are not being saved: {}", session.message, session.save_error).trim_start().to_owned()
}

fn show(sessions: &[v1::Session]) -> String {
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

pub async fn run(verb: Verb, remote: &Remote) -> anyhow::Result<()> {
    let (mut api, output) = (remote.client.sessions(), remote.output);
    let session = match verb {
        Verb::Open(open) => return open.run(remote).await,
        Verb::Close { thread } => {
            return output.message(api.close_session(remote.session(thread)).await?.get_ref(), |_| "Closed.".into());
        }
        Verb::Sessions { thread: None } => {
            let mut all = v1::ListSessionsResponse::default();
            loop {
                let page = api
                    .list_sessions(request!(
                        remote,
                        ListSessionsRequest { page_size: 1000, page_token: all.next_page_token }
                    ))
                    .await?
                    .into_inner();
                all.sessions.extend(page.sessions);
                all.next_page_token = page.next_page_token;
                if all.next_page_token.is_empty() {
                    all.sessions.sort_by(|a, b| a.thread.cmp(&b.thread));
                    return output.message(&all, |all| show(&all.sessions));
                }
            }
        }
        Verb::Sessions { thread: Some(thread) } => api.get_session(remote.session(thread)).await?,
        Verb::Suspend { thread } => {
            api.update_session(request!(remote, UpdateSessionRequest { thread, suspend: true })).await?
        }
        Verb::KeepAlive { thread } => api.keep_alive(remote.session(thread)).await?,
        Verb::Update { thread, ttl, restrict, egress } => {
            api.update_session(request!(
                remote,
                UpdateSessionRequest { thread, ttl: ttl.unwrap_or_default(), restrict, egress: egress.wire() }
            ))
            .await?
        }
        Verb::Token { thread, agent, ttl, restrict, operation, tool } => {
            let (ttl, operations) = (ttl.unwrap_or_default(), operation.into_iter().map(i32::from).collect());
            let issued = api
                .issue_token(request!(
                    remote,
                    IssueTokenRequest { thread, agent, ttl, restrict, operations, tools: tool }
                ))
                .await?;
            return output.message(issued.get_ref(), |issued| issued.token.clone());
        }
        Verb::RevokeTokens { thread, agent, .. } => {
            let request = request!(remote, RevokeTokensRequest { thread, agent: agent.unwrap_or_default() });
            return output.message(api.revoke_tokens(request).await?.get_ref(), |_| "Revoked.".into());
        }
        Verb::Credential { thread, slot } => {
            let value = std::io::read_to_string(std::io::stdin())?;
            return output.message(
                api.set_credential(request!(remote, SetCredentialRequest { thread, slot, value })).await?.get_ref(),
                |_| String::new(),
            );
        }
        Verb::Blocked { thread } => {
            let row = |blocked: &v1::BlockedHost| {
                [
                    time(blocked.time),
                    blocked.host.clone(),
                    if blocked.port == 0 { "DNS".into() } else { blocked.port.to_string() },
                    blocked.reason.clone(),
                ]
            };
            return output.message(api.list_blocked_hosts(remote.session(thread)).await?.get_ref(), |all| {
                table(["TIME", "HOST", "PORT", "REASON"], all.hosts.iter().map(row))
            });
        }
    };
    output.message(session.get_ref(), |session| show(std::slice::from_ref(session)))
}

impl Open {
    async fn run(self, remote: &Remote) -> anyhow::Result<()> {
        let [template, ttl, idle_timeout, snapshot, cpu, memory, disk] =
            [self.template, self.ttl, self.idle_timeout, self.snapshot, self.cpu, self.memory, self.disk]
                .map(Option::unwrap_or_default);
        let resources = Some(v1::Resources { cpu, memory, disk, processes: self.processes.unwrap_or(0) });
        let (thread, env, egress, restrict) =
            (self.thread, self.env.into_iter().collect(), self.egress.wire(), self.restrict);
        let request = request!(
            remote,
            OpenSessionRequest { thread, template, ttl, idle_timeout, resources, env, egress, restrict, snapshot }
        );
        remote.output.message(remote.client.sessions().open_session(request).await?.get_ref(), |opened| {
            let session = opened.session.clone().unwrap_or_default();
            format!(
                "{} {}, until {}.",
                if opened.created { "Opened" } else { "Found" },
                visible(&session.thread),
                time(session.expires_at)
            )
        })
    }
}
