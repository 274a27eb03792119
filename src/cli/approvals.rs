//! `approvals`.

use thimble_proto::v1;

use super::{Remote, connection::request, output::time};
use crate::text::visible;

#[derive(clap::Args)]
pub struct Filter {
    #[arg(long, default_value = "", hide_default_value = true)]
    thread: String,
    /// Also those that are no longer pending
    #[arg(long)]
    all: bool,
}

#[derive(clap::Args)]
pub struct Decision {
    id: String,
    /// For the agent
    #[arg(short, long, default_value = "", hide_default_value = true)]
    message: String,
    /// The person who decided, if it is not the credential's holder
    #[arg(long, default_value = "", hide_default_value = true)]
    on_behalf_of: String,
}

#[derive(clap::Subcommand)]
pub enum Verb {
    List(Filter),
    /// Print approvals as they come and change
    Watch(Filter),
    Show {
        id: String,
    },
    Approve {
        #[command(flatten)]
        decision: Decision,
        /// Run this instead
        #[arg(long, value_name = "COMMAND")]
        edit: Option<String>,
        /// Approve the rule for the rest of the session
        #[arg(long, conflicts_with = "edit")]
        for_session: bool,
    },
    Reject(Decision),
    /// Let a session or sub-agent go on that the circuit breaker has paused
    ResetBreaker {
        thread: String,
        #[arg(long, default_value = "", hide_default_value = true)]
        agent: String,
    },
}

/// Shows all of a request. Each of its lines has a mark before it, so that none can pose as a field.
fn show(approval: &v1::Approval) -> String {
    let env: Vec<_> = approval.env.iter().map(|(name, value)| format!("{name}={value}")).collect();
    let fields = [
        ("thread", visible(&approval.thread)),
        ("agent", approval.agent.clone()),
        (&*approval.kind, approval.command.clone()),
        ("cwd", visible(&approval.cwd)),
        ("env", env.join("\n")),
        ("stdin", approval.stdin.clone()),
        ("intent", approval.intent.clone()),
        ("rule", approval.rule.clone()),
        ("reason", approval.reason.clone()),
        ("instead", approval.alternative.clone()),
        ("may hide", approval.hidden_denials.join(", ")),
        ("files", approval.files.join("\n")),
        ("hosts", approval.hosts.join(", ")),
        ("expires", time(approval.expires_at)),
        ("decided by", format!("{} {}", approval.decided_by, approval.on_behalf_of).trim().to_owned()),
        ("edited to", approval.edited_command.clone()),
        ("message", approval.message.clone()),
    ];
    let field = |(name, text): &(&str, String)| {
        format!("  {name:<10}  {}", text.split('\n').map(visible).collect::<Vec<_>>().join(&format!("\n{:12}| ", "")))
    };
    let lines = fields.iter().filter(|(_, text)| !text.is_empty()).map(field);
    std::iter::once(format!("{}  {}", approval.id, approval.state)).chain(lines).collect::<Vec<_>>().join("\n")
}

pub async fn run(verb: Verb, remote: &Remote) -> anyhow::Result<()> {
    let (mut api, output) = (remote.client.approvals(), remote.output);
    let decide =
        |Decision { id, message, on_behalf_of }| request!(remote, DecideApprovalRequest { id, message, on_behalf_of });
    let approval = match verb {
        Verb::List(Filter { thread, all }) => {
            let (mut request, mut found) =
                (request!(remote, ListApprovalsRequest { thread, all }), v1::ListApprovalsResponse::default());
            loop {
                let page = api.list_approvals(request.clone()).await?.into_inner();
                found.approvals.extend(page.approvals);
                request.page_token = page.next_page_token;
                if request.page_token.is_empty() {
                    return output
                        .message(&found, |found| found.approvals.iter().map(show).collect::<Vec<_>>().join("\n\n"));
                }
            }
        }
        Verb::Watch(Filter { thread, all }) => {
            let mut news =
                api.watch_approvals(request!(remote, ListApprovalsRequest { thread, all })).await?.into_inner();
            while let Some(approval) = news.message().await? {
                output.message(&approval, show)?;
            }
            return Ok(());
        }
        Verb::Show { id } => api.get_approval(request!(remote, GetApprovalRequest { id })).await?,
        Verb::Approve { decision, edit, for_session } => {
            api.decide_approval(v1::DecideApprovalRequest {
                approve: true,
                edited_command: edit.unwrap_or_default(),
                for_session,
                ..decide(decision)
            })
            .await?
        }
        Verb::Reject(decision) => api.decide_approval(decide(decision)).await?,
        Verb::ResetBreaker { thread, agent } => {
            return output.message(
                api.reset_breaker(request!(remote, ResetBreakerRequest { thread, agent })).await?.get_ref(),
                |_| String::new(),
            );
        }
    };
    output.message(approval.get_ref(), show)
}
