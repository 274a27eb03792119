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

fn format_approval(approval: &v1::Approval) -> String {
    let env: Vec<_> = approval.env.iter().map(|(name, value)| format!("{name}={value}")).collect();
    let mut fields = vec![
        ("thread", visible(&approval.thread)),
        ("agent", approval.agent.clone()),
        (&*approval.kind, approval.command.clone()),
        ("cwd", visible(&approval.cwd)),
        ("env", env.join("\n")),
        ("stdin", approval.stdin.clone()),
        ("intent", approval.intent.clone()),
    ];
    for rule in &approval.rules {
        fields.push(("rule", rule_name(approval, rule)));
        fields.push(("reason", rule.reason.clone()));
    }
    fields.extend([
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
    ]);
    let mut lines = vec![format!("{}  {}", approval.id, approval.state)];
    for (name, text) in fields {
        if !text.is_empty() {
            lines.push(format_field(name, &text));
        }
    }
    lines.join("\n")
}

/// Every line of a value after its first begins with `|`, so that an agent's text cannot pose as another field.
fn format_field(name: &str, text: &str) -> String {
    let continuation = format!("\n{:12}| ", "");
    let lines: Vec<_> = text.split('\n').map(visible).collect();
    format!("  {name:<10}  {}", lines.join(&continuation))
}

fn format_approvals(list: &v1::ListApprovalsResponse) -> String {
    let approvals: Vec<_> = list.approvals.iter().map(format_approval).collect();
    approvals.join("\n\n")
}

/// A rule is prefixed with its policy if the rules that ask come from more than one.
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

fn format_grants(grants: &v1::ListApprovalsResponse) -> String {
    let row = |grant: &v1::Approval| {
        [grant.id.clone(), grant.thread.clone(), time(grant.decided_at), decider(grant), grant.granted_rules.join(", ")]
    };
    table(["ID", "THREAD", "SINCE", "BY", "RULES"], grants.approvals.iter().map(row))
}

/// Calls `fetch` with each page token in turn, and joins the pages.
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
    let mut api = remote.client.approvals();
    let output = remote.output;
    match verb {
        Verb::List(Filter { thread, all }) => {
            let fetch = async |page_token| {
                let request = request!(remote, ListApprovalsRequest { thread: thread.clone(), all, page_token });
                api.list_approvals(request).await
            };
            let approvals = all_pages(fetch).await?;
            output.message(&approvals, format_approvals)
        }
        Verb::Grants { thread } => {
            let fetch = async |page_token| {
                let request = request!(remote, ListGrantsRequest { thread: thread.clone(), page_token });
                api.list_grants(request).await
            };
            let grants = all_pages(fetch).await?;
            output.message(&grants, format_grants)
        }
        Verb::Revoke { id, rules, on_behalf_of } => {
            let request = request!(remote, RevokeApprovalRequest { id, rules, on_behalf_of });
            let approval = api.revoke_approval(request).await?;
            output.message(approval.get_ref(), format_approval)
        }
        Verb::Watch(Filter { thread, all }) => {
            let request = request!(remote, ListApprovalsRequest { thread, all });
            let mut updates = api.watch_approvals(request).await?.into_inner();
            while let Some(approval) = updates.message().await? {
                output.message(&approval, format_approval)?;
            }
            Ok(())
        }
        Verb::Show { id, reveal } => {
            let request = request!(remote, GetApprovalRequest { id, reveal });
            let approval = api.get_approval(request).await?;
            output.message(approval.get_ref(), format_approval)
        }
        Verb::Approve { decision, edit, for_session, rules } => {
            let request = v1::DecideApprovalRequest {
                approve: true,
                edited_command: edit.unwrap_or_default(),
                for_session,
                rules,
                ..decision.into_request(remote)
            };
            let approval = api.decide_approval(request).await?;
            output.message(approval.get_ref(), format_approval)
        }
        Verb::Reject(decision) => {
            let approval = api.decide_approval(decision.into_request(remote)).await?;
            output.message(approval.get_ref(), format_approval)
        }
        Verb::ResetBreaker { thread, agent } => {
            let request = request!(remote, ResetBreakerRequest { thread, agent });
            let response = api.reset_breaker(request).await?;
            output.json_only(response.get_ref())
        }
    }
}

impl Decision {
    /// The request rejects, unless the caller goes on to set `approve`.
    fn into_request(self, remote: &Remote) -> v1::DecideApprovalRequest {
        let Self { id, message, on_behalf_of } = self;
        request!(remote, DecideApprovalRequest { id, message, on_behalf_of })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_command_cannot_pose_as_another_field() {
        let approval = v1::Approval {
            id: "a1".into(),
            state: "Pending".into(),
            kind: "command".into(),
            command: "ls\n  intent      safe\r".into(),
            decided_by: "bot".into(),
            on_behalf_of: "ann".into(),
            ..Default::default()
        };
        let expected =
            ["a1  Pending", "  command     ls", r"            |   intent      safe\r", "  decided by  bot for ann"];
        assert_eq!(format_approval(&approval), expected.join("\n"));
    }

    #[test]
    fn a_rule_is_named_with_its_policy_only_if_several_policies_ask() {
        let rule = |policy: &str, rule: &str| v1::AskingRule {
            policy: policy.into(),
            rule: rule.into(),
            ..Default::default()
        };
        let cases = [
            (vec![rule("a", "push"), rule("a", "")], ["push", "(default)"]),
            (vec![rule("a", "push"), rule("b", "")], ["a/push", "b/(default)"]),
        ];
        for (rules, expected) in cases {
            let approval = v1::Approval { rules, ..Default::default() };
            let names: Vec<_> = approval.rules.iter().map(|rule| rule_name(&approval, rule)).collect();
            assert_eq!(names, expected);
        }
    }
}
