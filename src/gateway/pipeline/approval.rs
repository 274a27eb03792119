//! The pipeline's step for the verdict `ask`.
//!
//! An approval is named after its exact request, so asking twice, even on two replicas, gives one. Using it is a write
//! with a precondition, so it is used once.

use std::{collections::BTreeSet, sync::Arc, time::Duration};

use jiff::Timestamp;
use kube::ResourceExt;
use serde_json::json;
use thimble_policy::{Decision, Verdict};
use thimble_proto::Reason;
use tokio::time::{Instant, timeout_at};

use super::{Action, Call};
use crate::{
    audit::Record,
    cluster::Key,
    names::short_hash,
    resources::{ApprovalState, SandboxApproval, SandboxApprovalSpec},
    text::{clip, visible},
};

/// An approver must see all of a request, and it must fit a Kubernetes object.
const MAX_SHOWN: usize = 256 << 10;
const MAX_PENDING: usize = 50;
/// After an agent has learned of a rejection, this long passes before it may ask the same again.
const REJECTION_STANDS: Duration = Duration::from_mins(1);

impl Call {
    /// Returns the call as it stands after the wait, and the decision to act on.
    pub(super) async fn obtain_approval(
        self,
        action: &Action<'_>,
        decision: Decision,
        record: &mut Record,
    ) -> tonic::Result<(Self, Decision)> {
        let (mut call, mut decision) = (self, decision);
        let deadline = Instant::now() + Duration::from_secs(call.options.approval_wait_seconds.into());
        let fingerprint =
            short_hash([call.session.id(), call.member.agent(), record.kind.as_str(), &(action.fingerprint)()]);
        while decision.verdict == Verdict::Ask {
            let all = call.gateway.approvals.find(&SandboxApproval::of_session(call.session.id()));
            let latest = call.latest(&all, &fingerprint).await?;
            let (now, status) =
                (Timestamp::now(), latest.as_deref().map(SandboxApproval::decision).unwrap_or_default());
            let state = latest.as_ref().map(|approval| approval.state(now));
            // The daemon runs a request id once, but only within one incarnation.
            let user = if record.request_id.is_empty() {
                String::new()
            } else {
                short_hash([&record.call, &call.incarnation()])
            };
            let used = match (latest, state) {
                (Some(approval), Some(ApprovalState::Used)) if !user.is_empty() && status.used_by == user => {
                    Some(approval)
                }
                (Some(approval), Some(ApprovalState::Approved)) => {
                    call.mark(&approval, json!({"state": ApprovalState::Used, "deliveredAt": now, "usedBy": user}))
                        .await?
                }
                (Some(approval), Some(ApprovalState::Rejected))
                    if status.delivered_at.is_none_or(|at| now < at + REJECTION_STANDS) =>
                {
                    if status.delivered_at.is_none() {
                        call.mark(&approval, json!({"deliveredAt": now})).await?;
                    }
                    let message = format!("An approver rejected this. Do not try to get around it. {}", status.message);
                    let status = Reason::ApprovalRejected
                        .with(message.trim(), &[("approval", &approval.name_any()), ("message", &status.message)]);
                    return Err(call.refuse(Record { approval: approval.name_any(), ..record.clone() }, status, true));
                }
                _ if let Some(standing) = standing_approval(&all, &decision) => {
                    credit(record, standing);
                    break;
                }
                (Some(approval), Some(ApprovalState::Pending)) => {
                    call.await_decision(&approval, deadline, record).await?;
                    None
                }
                (last, _) => {
                    let number = last.as_deref().map_or(0, sequence) + 1;
                    call.ask(action, &decision, record, &fingerprint, number, &all).await?;
                    None
                }
            };
            // Access and policies may have changed during the wait, and a deny still wins.
            call = call.refreshed().await?;
            decision = (action.judge)(&call.policies, None)?;
            if let Some(approval) = used {
                credit(record, &approval);
                record.edited_command = approval.decision().edited_command;
                if !record.edited_command.is_empty() {
                    decision = (action.judge)(&call.policies, Some(&record.edited_command))?;
                }
                break;
            }
        }
        Ok((call, decision))
    }

    /// The newest approval for a request. One that is not used up is read afresh, as it may just have been decided.
    async fn latest(
        &self,
        all: &[Arc<SandboxApproval>],
        fingerprint: &str,
    ) -> tonic::Result<Option<Arc<SandboxApproval>>> {
        match all
            .iter()
            .filter(|approval| approval.spec.fingerprint == fingerprint)
            .max_by_key(|approval| sequence(approval))
        {
            Some(known) if known.decision().state == ApprovalState::Pending => {
                Ok(self.gateway.approvals.refresh(&Key::of(&known.metadata)).await?)
            }
            known => Ok(known.cloned()),
        }
    }

    /// `None` if another call changed it first.
    async fn mark(
        &self,
        approval: &SandboxApproval,
        status: serde_json::Value,
    ) -> tonic::Result<Option<Arc<SandboxApproval>>> {
        let (key, version) = (Key::of(&approval.metadata), approval.resource_version().unwrap_or_default());
        Ok(self.gateway.approvals.patch_unchanged(&key, &version, json!({"status": status})).await?)
    }

    async fn await_decision(
        &self,
        approval: &SandboxApproval,
        deadline: Instant,
        record: &Record,
    ) -> tonic::Result<()> {
        let (gateway, key, id) = (&self.gateway, Key::of(&approval.metadata), approval.name_any());
        let is_settled = || {
            gateway
                .approvals
                .get(&key)
                .is_none_or(|now| now.state(Timestamp::now()) != ApprovalState::Pending)
                .then_some(())
        };
        let waited = gateway
            .draining
            .run_until_cancelled(timeout_at(deadline, gateway.cluster.kubernetes.until(is_settled)))
            .await;
        let has_expired =
            gateway.approvals.get(&key).is_some_and(|now| now.state(Timestamp::now()) == ApprovalState::Expired);
        let record = Record { approval: id.clone(), ..record.clone() };
        if has_expired {
            let status = Reason::ApprovalClosed
                .with("Nobody decided in time. Repeat the call to ask again.", &[("approval", &id)]);
            return Err(self.refuse(record, status, false));
        }
        if matches!(waited, Some(Ok(()))) {
            return Ok(());
        }
        let spec = &approval.spec;
        let message = format!(
            "Nothing was done: this needs a person's approval (id {id}). {} Repeat the same call once it is decided.",
            spec.reason
        );
        let metadata =
            [("approval", &*id), ("policy", &spec.policy), ("rule", &spec.rule), ("alternative", &spec.alternative)];
        Err(self.refuse(record, Reason::ApprovalRequired.with(message, &metadata), false))
    }

    async fn ask(
        &self,
        action: &Action<'_>,
        decision: &Decision,
        record: &Record,
        fingerprint: &str,
        number: u64,
        all: &[Arc<SandboxApproval>],
    ) -> tonic::Result<()> {
        let (now, gateway) = (Timestamp::now(), &self.gateway);
        if all.iter().filter(|approval| approval.state(now) == ApprovalState::Pending).count() >= MAX_PENDING {
            return Err(Reason::TooManyAtOnce.because(format!(
                "{MAX_PENDING} approvals of this session are waiting. Wait for them to be decided."
            )));
        }
        let stdin = (action.stdin)();
        if decision.normalized.len() + stdin.len() + action.env.values().map(String::len).sum::<usize>() > MAX_SHOWN {
            let message = format!(
                "This needs approval, and an approver can be shown only {MAX_SHOWN} bytes of command, env and stdin. Write the data to a file first."
            );
            return Err(Reason::TooLarge.because(message));
        }
        let few = |items: &mut dyn Iterator<Item = &String>| items.take(100).map(|item| clip(item, 1024)).collect();
        let spec = SandboxApprovalSpec {
            tenant: self.member.tenant.to_string(),
            thread: self.session.spec.thread.to_string(),
            session_uid: self.session.id().to_owned(),
            fingerprint: fingerprint.to_owned(),
            kind: record.kind.as_str().to_owned(),
            command: decision.normalized.clone(),
            summary: clip(&visible(&clip(&decision.normalized, 80)), 80),
            cwd: record.cwd.clone(),
            env: action.env.clone(),
            stdin: String::from_utf8_lossy(&stdin).into_owned(),
            policy: decision.policy.clone(),
            rule: decision.rule.clone().unwrap_or_default(),
            reason: decision.reason.clone(),
            alternative: decision.alternative.clone().unwrap_or_default(),
            asking_rules: decision.asking_rules().unwrap_or_default(),
            hidden_denials: few(&mut decision.hidden_denials.iter()),
            files: few(&mut decision
                .files
                .iter()
                .map(|(_, path)| path)
                .chain(&decision.paths)
                .collect::<BTreeSet<_>>()
                .into_iter()),
            hosts: few(&mut decision.hosts.iter()),
            caller: self.member.name.clone(),
            holder: self.member.holder(),
            agent: self.member.agent().to_owned(),
            intent: self.options.intent.clone(),
            expires_at: now.checked_add(self.limits.approval_timeout).unwrap_or(Timestamp::MAX),
        };
        let mut approval = SandboxApproval::new(&format!("a-{}-{number}", &fingerprint[..16]), spec);
        approval.metadata.owner_references = crate::cluster::owned_by(&*self.session);
        match gateway.approvals.create(self.session.home(), &approval).await {
            Ok(made) => gateway.spool.note(self.sign(Record::approval(&made, "requested"))),
            Err(error) if error.is_conflict() => {
                let other = gateway.approvals.refresh(&Key::new(self.session.home(), &approval.name_any())).await?;
                if other.is_some_and(|other| other.spec.fingerprint != fingerprint) {
                    return Err(error.into());
                }
            }
            Err(error) => return Err(error.into()),
        }
        Ok(())
    }
}

fn sequence(approval: &SandboxApproval) -> u64 {
    approval.name_any().rsplit('-').next().and_then(|number| number.parse().ok()).unwrap_or(0)
}

/// An approval for the session that, with others like it, covers every rule that asks.
fn standing_approval<'a>(all: &'a [Arc<SandboxApproval>], decision: &Decision) -> Option<&'a Arc<SandboxApproval>> {
    let covering = |rule: &String| {
        all.iter().find(|approval| {
            approval.status.as_ref().is_some_and(|status| status.for_session)
                && approval.spec.asking_rules.contains(rule)
        })
    };
    decision.asking_rules()?.iter().map(covering).collect::<Option<Vec<_>>>()?.pop()
}

fn credit(record: &mut Record, approval: &SandboxApproval) {
    let decision = approval.decision();
    (record.approval, record.approver, record.on_behalf_of) =
        (approval.name_any(), decision.decided_by, decision.on_behalf_of);
}
