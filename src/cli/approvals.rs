//! `approvals`.

use thimble_model::text::visible;
use thimble_proto::v1;

use super::{
    Remote,
    connection::request,
    output::{table, time},
};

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
        /// Show its secrets too. This is recorded
        #[arg(long)]
        reveal: bool,
    },
    Approve {
        #[command(flatten)]
        decision: Decision,
        /// Run this instead
        #[arg(long, value_name = "COMMAND")]
        edit: Option<String>,
        /// Also allow every rule that asked, for the rest of the session
        #[arg(long, conflicts_with = "edit")]
        for_session: bool,
        /// Allow only this one of them
        #[arg(long = "rule", value_name = "RULE", requires = "for_session")]
        rules: Vec<String>,
    },
    Reject(Decision),
    /// List the rules that have been allowed for whole sessions
    Grants {
        #[arg(long, default_value = "", hide_default_value = true)]
        thread: String,
    },
    /// Take back what an approval grants
    Revoke {
        id: String,
        /// Take back only this rule
        #[arg(long = "rule", value_name = "RULE")]
        rules: Vec<String>,
        /// The person who decided, if it is not the credential's holder
        #[arg(long, default_value = "", hide_default_value = true)]
        on_behalf_of: String,
    },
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
    ];
    let rules =
        approval.rules.iter().flat_map(|rule| [("rule", rule_name(approval, rule)), ("reason", rule.reason.clone())]);
    let rest = [
        ("instead", approval.alternative.clone()),
        ("may hide", approval.hidden_denials.join(", ")),
        ("files", approval.files.join("\n")),
        ("hosts", approval.hosts.join(", ")),
        ("expires", time(approval.expires_at)),
        ("decided by", decider(approval)),
        ("grants", approval.granted_rules.join(", ")),
        ("revoked by", approval.revoked_by.clone()),
        ("edited to", approval.edited_command.clone()),
        ("message", approval.message.clone()),
    ];
    let field = |(name, text): (&str, String)| {
        format!("  {name:<10}  {}", text.split('\n').map(visible).collect::<Vec<_>>().join(&format!("\n{:12}| ", "")))
    };
    let lines = fields.into_iter().chain(rules).chain(rest).filter(|(_, text)| !text.is_empty()).map(field);
    std::iter::once(format!("{}  {}", approval.id, approval.state)).chain(lines).collect::<Vec<_>>().join("\n")
}

/// The policy is named where the rule's name alone would not say which asks.
fn rule_name(approval: &v1::Approval, rule: &v1::AskingRule) -> String {
    let name = if rule.rule.is_empty() { "(default)" } else { &rule.rule };
    let has_one_policy = approval.rules.iter().all(|other| other.policy == rule.policy);
    if has_one_policy { name.to_owned() } else { format!("{}/{name}", rule.policy) }
}

fn decider(approval: &v1::Approval) -> String {
    match approval.on_behalf_of.as_str() {
        "" => approval.decided_by.clone(),
        person => format!("{} for {person}", approval.decided_by),
    }
}

fn show_grants(grants: &v1::ListApprovalsResponse) -> String {
    let row = |grant: &v1::Approval| {
        [grant.id.clone(), grant.thread.clone(), time(grant.decided_at), decider(grant), grant.granted_rules.join(", ")]
    };
    table(["ID", "THREAD", "SINCE", "BY", "RULES"], grants.approvals.iter().map(row))
}

async fn all_pages(
    mut fetch: impl AsyncFnMut(String) -> tonic::Result<tonic::Response<v1::ListApprovalsResponse>>,
) -> tonic::Result<v1::ListApprovalsResponse> {
    let mut all = v1::ListApprovalsResponse::default();
    loop {
        let page = fetch(all.next_page_token).await?.into_inner();
        all.approvals.extend(page.approvals);
        all.next_page_token = page.next_page_token;
        if all.next_page_token.is_empty() {
            return Ok(all);
        }
    }
}

pub async fn run(verb: Verb, remote: &Remote) -> anyhow::Result<()> {
    let (mut api, output) = (remote.client.approvals(), remote.output);
    let decide =
        |Decision { id, message, on_behalf_of }| request!(remote, DecideApprovalRequest { id, message, on_behalf_of });
    let approval = match verb {
        Verb::List(Filter { thread, all }) => {
            let list = async |page_token| {
                api.list_approvals(request!(remote, ListApprovalsRequest { thread: thread.clone(), all, page_token }))
                    .await
            };
            let show_all =
                |found: &v1::ListApprovalsResponse| found.approvals.iter().map(show).collect::<Vec<_>>().join("\n\n");
            return output.message(&all_pages(list).await?, show_all);
        }
        Verb::Grants { thread } => {
            let list = async |page_token| {
                api.list_grants(request!(remote, ListGrantsRequest { thread: thread.clone(), page_token })).await
            };
            return output.message(&all_pages(list).await?, show_grants);
        }
        Verb::Revoke { id, rules, on_behalf_of } => {
            api.revoke_approval(request!(remote, RevokeApprovalRequest { id, rules, on_behalf_of })).await?
        }
        Verb::Watch(Filter { thread, all }) => {
            let mut news =
                api.watch_approvals(request!(remote, ListApprovalsRequest { thread, all })).await?.into_inner();
            while let Some(approval) = news.message().await? {
                output.message(&approval, show)?;
            }
            return Ok(());
        }
        Verb::Show { id, reveal } => api.get_approval(request!(remote, GetApprovalRequest { id, reveal })).await?,
        Verb::Approve { decision, edit, for_session, rules } => {
            api.decide_approval(v1::DecideApprovalRequest {
                approve: true,
                edited_command: edit.unwrap_or_default(),
                for_session,
                rules,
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
