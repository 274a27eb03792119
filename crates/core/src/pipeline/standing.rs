//! Where a request that the policy asks about stands, given its session's approvals. It does no I/O.

use std::{sync::Arc, time::Duration};

use jiff::Timestamp;
use thimble_model::resources::{ApprovalState, SandboxApproval};
use thimble_policy::{Ask, Decision};

/// After an agent has learned of a rejection, this long passes before it may ask the same again.
const REJECTION_STANDS: Duration = Duration::from_mins(1);

#[derive(Debug)]
pub enum Standing {
    /// It may run once.
    Approved(Arc<SandboxApproval>),
    /// This very call has used the approval, and is being retried.
    Retried(Arc<SandboxApproval>),
    /// Together these allow every rule that asks.
    Granted(Vec<Arc<SandboxApproval>>),
    Rejected(Arc<SandboxApproval>),
    Pending(Arc<SandboxApproval>),
    Unasked,
}

/// `latest` is the newest approval for this exact request. `user` stands for a call that can be retried, or is empty.
pub fn standing(
    latest: Option<&Arc<SandboxApproval>>,
    all: &[Arc<SandboxApproval>],
    decision: &Decision,
    user: &str,
    now: Timestamp,
) -> Standing {
    let mut otherwise = Standing::Unasked;
    if let Some(approval) = latest.cloned() {
        let status = approval.decision();
        match approval.state(now) {
            ApprovalState::Used if !user.is_empty() && status.used_by == user => return Standing::Retried(approval),
            ApprovalState::Approved if showed_every_rule(&approval, decision) => return Standing::Approved(approval),
            ApprovalState::Rejected if status.delivered_at.is_none_or(|at| now < at + REJECTION_STANDS) => {
                return Standing::Rejected(approval);
            }
            ApprovalState::Pending => otherwise = Standing::Pending(approval),
            ApprovalState::Used | ApprovalState::Approved | ApprovalState::Rejected | ApprovalState::Expired => {}
        }
    }
    decision.asking_rules().and_then(|rules| grants_for(&rules, all)).map_or(otherwise, Standing::Granted)
}

/// A rule that was added after the decision has not been approved.
fn showed_every_rule(approval: &SandboxApproval, decision: &Decision) -> bool {
    let shown = approval.rules();
    let was_shown = |ask: &Ask| {
        shown.iter().any(|rule| rule.policy == ask.policy && rule.rule == ask.rule.as_deref().unwrap_or_default())
    };
    decision.asks.iter().all(was_shown)
}

/// The approvals that grant the rules. `None` unless all are granted.
pub fn grants_for(rules: &[String], all: &[Arc<SandboxApproval>]) -> Option<Vec<Arc<SandboxApproval>>> {
    let mut grants = Vec::new();
    for rule in rules {
        let grant = all.iter().find(|approval| approval.granted_rules().contains(&rule.as_str()))?;
        if !grants.iter().any(|known| Arc::ptr_eq(known, grant)) {
            grants.push(grant.clone());
        }
    }
    Some(grants)
}

#[cfg(test)]
mod tests {
    use thimble_policy::{Command, Policies, Policy, Request};

    use super::*;
    use thimble_model::testing::from_yaml;

    fn judge(command: &str) -> Decision {
        let spec = "{default: ask, shell: analyze, rules: [{name: a, verdict: ask, match: [a]}, {name: b, verdict: ask, match: [b]}]}";
        let policy = Policy::compile("p", &from_yaml(spec)).unwrap();
        Policies::new(Arc::new(policy), Vec::new()).judge(&Request::new(Command::Text(command)))
    }

    /// An approval of `a; b` that expires at two o'clock.
    fn approval(status: &str) -> Arc<SandboxApproval> {
        Arc::new(from_yaml(&format!(
            "{{metadata: {{name: x}}, status: {{{status}}}, spec: {{tenant: t, thread: t, sessionUid: u, fingerprint: f,
               kind: command, command: c, summary: c, cwd: /, policy: p, rule: a, reason: r, askingRules: [p/a, p/b],
               caller: c, holder: h, expiresAt: '2027-01-01T02:00:00Z'}}}}"
        )))
    }

    fn name(standing: &Standing) -> String {
        format!("{standing:?}").split('(').next().unwrap().to_owned()
    }

    #[test]
    fn a_request_stands_as_its_own_approval_says() {
        for (status, command, hour, expected) in [
            ("", "a; b", 1, "Pending"),
            ("", "a; b", 3, "Unasked"),
            ("state: Approved", "a; b", 1, "Approved"),
            ("state: Approved", "a; b", 3, "Unasked"),
            ("state: Approved", "a; b; asked-about-since", 1, "Unasked"),
            ("state: Used, usedBy: me", "a; b", 1, "Retried"),
            ("state: Used, usedBy: other", "a; b", 1, "Unasked"),
            ("state: Rejected", "a; b", 1, "Rejected"),
            ("state: Rejected, deliveredAt: '2027-01-01T00:59:30Z'", "a; b", 1, "Rejected"),
            ("state: Rejected, deliveredAt: '2027-01-01T00:58:00Z'", "a; b", 1, "Unasked"),
        ] {
            let approval = approval(status);
            let now = format!("2027-01-01T0{hour}:00:00Z").parse().unwrap();
            let found = standing(Some(&approval), std::slice::from_ref(&approval), &judge(command), "me", now);
            assert_eq!(name(&found), expected, "{status} for {command} at {hour}");
        }
    }

    #[test]
    fn grants_allow_a_request_only_while_they_cover_every_rule_that_asks() {
        let only_a = "state: Used, forSession: true, grantedRules: [p/a]";
        let only_b = "state: Approved, forSession: true, grantedRules: [p/b]";
        for (statuses, command, is_granted) in [
            (&["state: Used, forSession: true"][..], "b; a", true),
            (&["state: Used, forSession: true"], "a; other", false),
            (&["state: Used"], "a", false),
            (&["state: Rejected, forSession: true"], "a", false),
            (&["state: Pending, forSession: true"], "a", false),
            (&["state: Used, forSession: true, grantedRules: []"], "a", false),
            (&[only_a], "a", true),
            (&[only_a], "a; b", false),
            (&[only_a, only_b], "a; b", true),
        ] {
            let all: Vec<_> = statuses.iter().map(|status| approval(status)).collect();
            let found = standing(None, &all, &judge(command), "", Timestamp::MAX);
            assert_eq!(name(&found), if is_granted { "Granted" } else { "Unasked" }, "{statuses:?} for {command}");
        }
    }
}
