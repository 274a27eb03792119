//! The pipeline's step for the verdict `ask`.
//!
//! An approval is named after its exact request, so asking twice, even on two replicas, gives one. Using it is a write
//! with a precondition, so it is used once.

use std::{collections::BTreeSet, sync::Arc, time::Duration};

use jiff::Timestamp;
use kube::ResourceExt;
use prost::Message;
use serde_json::json;
use thimble_audit::Record;
use thimble_model::{
    names::short_hash,
    resources::{ApprovalState, SandboxApproval, SandboxApprovalSpec},
    text::clip,
};
use thimble_policy::{Decision, Verdict};
use thimble_proto::{Reason, Refusal, Result, v1};
use thimble_runtime::{cluster::Key, service::without_stalling};
use tokio::time::{Instant, timeout_at};

use super::{
    Action, Call,
    standing::{Standing, standing},
};
use crate::disclosure;

/// An approver must see all of a request, and it must fit a Kubernetes object.
const MAX_SHOWN: usize = 256 << 10;
const MAX_PENDING: usize = 50;

/// What the session's approvals say of a request.
struct Lookup {
    standing: Standing,
    fingerprint: String,
    /// The number that a new approval of it would get.
    next_number: u64,
    pending: usize,
    /// Stands for this call, if it can be retried.
    user: String,
}

impl Call {
    /// Returns the call as it stands after the wait, and the decision to act on.
    pub(super) async fn obtain_approval(
        self,
        action: &Action<'_>,
        mut decision: Decision,
        record: &mut Record,
    ) -> Result<(Self, Decision)> {
        let mut call = self;
        let deadline = Instant::now() + Duration::from_secs(call.options.approval_wait_seconds.into());
        while decision.verdict == Verdict::Ask {
            let lookup = call.look_up(action, &decision).await?;
            match &lookup.standing {
                Standing::Granted(grants) => {
                    record.grants = grants.iter().map(|grant| grant.name_any()).collect();
                    if let Some(grant) = grants.last() {
                        record_approver(record, grant);
                    }
                    break;
                }
                Standing::Approved(approval) | Standing::Retried(approval) => {
                    let edit = call.edit_of(approval)?;
                    let approved =
                        if edit.is_empty() { decision } else { (action.judge)(&call.policies, Some(&edit))? };
                    let is_unused = matches!(lookup.standing, Standing::Approved(_));
                    let needs_using_up = is_unused && approved.verdict != Verdict::Deny;
                    let may_go_on =
                        if needs_using_up { call.use_up(approval, action, record, &lookup.user).await? } else { true };
                    if may_go_on {
                        record_approver(record, approval);
                        record.edited_command = edit;
                        return Ok((call, approved));
                    }
                }
                Standing::Rejected(approval) => {
                    if approval.decision().delivered_at.is_none() {
                        call.mark(approval, json!({"deliveredAt": Timestamp::now()})).await?;
                    }
                    let record = Record { approval: approval.name_any(), ..record.clone() };
                    return Err(call.refuse_as_denial(record, rejection(approval)));
                }
                Standing::Pending(approval) => call.await_decision(approval, &decision, deadline, record).await?,
                Standing::Unasked => call.ask(action, &decision, &lookup).await?,
            }
            // Access and policies may have changed during the wait, and a deny still wins.
            (call, decision) = call.judge_when_ready(action).await?;
        }
        Ok((call, decision))
    }

    /// The decision that `decide` would act on now, and the approval that it rests on. It changes nothing.
    pub(super) async fn predict(&self, action: &Action<'_>) -> Result<(Decision, String)> {
        let decision = (action.judge)(&self.policies, None)?;
        if decision.verdict != Verdict::Ask {
            return Ok((decision, String::new()));
        }
        let standing = self.look_up(action, &decision).await?.standing;
        let (verdict, reason, approval) = match &standing {
            Standing::Unasked => return Ok((decision, String::new())),
            Standing::Pending(approval) => return Ok((decision, approval.name_any())),
            Standing::Rejected(approval) => (Verdict::Deny, rejection(approval).message, approval.name_any()),
            Standing::Granted(grants) => {
                let grant = grants.last().map(|grant| grant.name_any()).unwrap_or_default();
                (Verdict::Allow, "An approver has allowed its rules for this session.".to_owned(), grant)
            }
            Standing::Approved(approval) | Standing::Retried(approval) => {
                let edit = self.edit_of(approval)?;
                if edit.is_empty() {
                    (Verdict::Allow, "An approver has approved it.".to_owned(), approval.name_any())
                } else {
                    let edited = (action.judge)(&self.policies, Some(&edit))?;
                    if edited.verdict == Verdict::Deny {
                        return Ok((edited, approval.name_any()));
                    }
                    (Verdict::Allow, format!("An approver has approved this instead: {edit}"), approval.name_any())
                }
            }
        };
        Ok((Decision { verdict, reason, ..decision }, approval))
    }

    async fn look_up(&self, action: &Action<'_>, decision: &Decision) -> Result<Lookup> {
        let approvals = &self.pipeline.catalog.approvals;
        let record = &action.record;
        let unkeyed =
            short_hash([self.session.id(), self.member.agent(), record.kind.as_str(), &(action.fingerprint)()]);
        let fingerprint = self.pipeline.sealer.hash(&unkeyed);
        // An approval that is not sealed has its request in the open, and a fingerprint that needs no key.
        let is_for_it = |approval: &&Arc<SandboxApproval>| {
            let expected = if approval.spec.sealed.is_empty() { &unkeyed } else { &fingerprint };
            approval.spec.fingerprint == *expected
        };
        let all = approvals.find(&SandboxApproval::of_session(self.session.id()));
        let mut latest = all.iter().filter(is_for_it).max_by_key(|approval| sequence_number(approval)).cloned();
        let next_number = latest.as_deref().map_or(0, sequence_number) + 1;
        // It may just have been decided, through another replica.
        if let Some(pending) = latest.take_if(|latest| latest.decision().state == ApprovalState::Pending) {
            latest = approvals.refresh(&Key::of(&pending.metadata)).await?;
        }
        // The daemon runs a request id once, but only within one incarnation.
        let is_retriable = !record.request_id.is_empty();
        let user = if is_retriable { short_hash([&record.call, &self.incarnation()]) } else { String::new() };
        let now = Timestamp::now();
        Ok(Lookup {
            standing: standing(latest.as_ref(), &all, decision, &user, now),
            pending: all.iter().filter(|approval| approval.state(now) == ApprovalState::Pending).count(),
            fingerprint,
            next_number,
            user,
        })
    }

    fn edit_of(&self, approval: &SandboxApproval) -> Result<String> {
        disclosure::exact_edit(approval, &self.pipeline.sealer).ok_or_else(|| {
            Reason::ApprovalClosed.because("The approver's edit cannot be read. Have it revoked, and ask again.")
        })
    }

    /// False if another call used it first. All else that could refuse the call comes before, so that the approval is
    /// still there once that has been mended.
    async fn use_up(
        &self,
        approval: &SandboxApproval,
        action: &Action<'_>,
        record: &Record,
        user: &str,
    ) -> Result<bool> {
        self.await_pod().await?;
        self.pipeline.spool.check_room()?;
        let affordable =
            self.pipeline.brakes.check_budget(&self.member, &self.session, &self.limits.brakes, action.cost);
        affordable.map_err(|refusal| self.refuse(record.clone(), refusal))?;
        let used = json!({"state": ApprovalState::Used, "deliveredAt": Timestamp::now(), "usedBy": user});
        Ok(self.mark(approval, used).await?.is_some())
    }

    /// `None` if another call changed it first.
    async fn mark(
        &self,
        approval: &SandboxApproval,
        status: serde_json::Value,
    ) -> Result<Option<Arc<SandboxApproval>>> {
        let key = Key::of(&approval.metadata);
        let version = approval.resource_version().unwrap_or_default();
        Ok(self.pipeline.catalog.approvals.patch_unchanged(&key, &version, json!({"status": status})).await?)
    }

    async fn await_decision(
        &self,
        approval: &SandboxApproval,
        decision: &Decision,
        deadline: Instant,
        record: &Record,
    ) -> Result<()> {
        let pipeline = &self.pipeline;
        let key = Key::of(&approval.metadata);
        let id = approval.name_any();
        let state = || pipeline.catalog.approvals.get(&key).map(|current| current.state(Timestamp::now()));
        let is_settled = || (state() != Some(ApprovalState::Pending)).then_some(());
        let settled = pipeline.catalog.cluster.changes_to(self.session.id()).until(is_settled);
        let waited = pipeline.draining.run_until_cancelled(timeout_at(deadline, settled)).await;
        let has_expired = state() == Some(ApprovalState::Expired);
        let record = Record { approval: id.clone(), ..record.clone() };
        if has_expired {
            let refusal = Reason::ApprovalClosed
                .because("Nobody decided in time. Repeat the call to ask again.")
                .with("approval", &id);
            return Err(self.refuse(record, refusal));
        }
        if matches!(waited, Some(Ok(()))) {
            return Ok(());
        }
        let reasons: Vec<_> = decision.asks.iter().map(|ask| ask.reason.as_str()).collect();
        let message = format!(
            "Nothing was done: this needs a person's approval (id {id}). {} Repeat the same call once it is decided.",
            reasons.join(" ")
        );
        let spec = &approval.spec;
        let refusal = Reason::ApprovalRequired
            .because(message)
            .with("approval", &id)
            .with("policy", &spec.policy)
            .with("rule", &spec.rule)
            .with("rules", record.asking_rules.join(","))
            .with("alternative", &spec.alternative);
        Err(self.refuse(Record { message: decision.summary.clone(), ..record }, refusal))
    }

    async fn ask(&self, action: &Action<'_>, decision: &Decision, lookup: &Lookup) -> Result<()> {
        let pipeline = &self.pipeline;
        let Lookup { fingerprint, next_number: number, .. } = lookup;
        if lookup.pending >= MAX_PENDING {
            return Err(Reason::TooManyAtOnce.because(format!(
                "{MAX_PENDING} approvals of this session are waiting. Wait for them to be decided."
            )));
        }
        let exact = self.describe(action, decision)?;
        let spec = SandboxApprovalSpec {
            tenant: self.member.tenant.to_string(),
            thread: self.session.spec.thread.to_string(),
            session_uid: self.session.id().to_owned(),
            fingerprint: fingerprint.clone(),
            sealed: pipeline.sealer.seal(fingerprint, exact.encode_to_vec()),
            hidden_denials: clip_list(decision.hidden_denials.iter()),
            caller: self.member.name.clone(),
            holder: self.member.holder(),
            agent: self.member.agent().to_owned(),
            expires_at: Timestamp::now().checked_add(self.limits.approval_timeout).unwrap_or(Timestamp::MAX),
            ..without_stalling(|| disclosure::for_object(&exact, decision))
        };
        let mut approval = SandboxApproval::new(&format!("a-{}-{number}", &fingerprint[..16]), spec);
        approval.metadata.owner_references = thimble_runtime::cluster::owned_by(&*self.session);
        match pipeline.catalog.approvals.create(self.session.namespace_name(), &approval).await {
            Ok(made) => pipeline.spool.note(self.attribute(Record::approval(&made, "requested"))),
            Err(error) if error.is_conflict() => {
                // Another replica may have asked the same a moment ago.
                let key = Key::new(self.session.namespace_name(), &approval.name_any());
                let other = pipeline.catalog.approvals.refresh(&key).await?;
                if other.is_none_or(|other| other.spec.fingerprint != *fingerprint) {
                    return Err(error.into());
                }
            }
            Err(error) => return Err(error.into()),
        }
        Ok(())
    }

    /// The request as an approver may see it, secrets included.
    fn describe(&self, action: &Action<'_>, decision: &Decision) -> Result<v1::Approval> {
        let stdin = (action.stdin)();
        if decision.normalized.len() + stdin.len() + action.env.values().map(String::len).sum::<usize>() > MAX_SHOWN {
            let message = format!(
                "This needs approval, and an approver can be shown only {MAX_SHOWN} bytes of command, env and stdin. Write the data to a file first."
            );
            return Err(Reason::TooLarge.because(message));
        }
        let rule = |ask: &thimble_policy::Ask| v1::AskingRule {
            policy: ask.policy.clone(),
            rule: ask.rule.clone().unwrap_or_default(),
            reason: ask.reason.clone(),
        };
        let files: BTreeSet<_> = decision.files.iter().map(|(_, path)| path).chain(&decision.paths).collect();
        Ok(v1::Approval {
            kind: action.record.kind.as_str().to_owned(),
            command: decision.normalized.clone(),
            cwd: action.record.cwd.clone(),
            env: action.env.clone(),
            stdin: String::from_utf8_lossy(&stdin).into_owned(),
            reason: decision.reason.clone(),
            rules: decision.asks.iter().map(rule).collect(),
            files: clip_list(files.into_iter()),
            hosts: clip_list(decision.hosts.iter()),
            intent: self.options.intent.clone(),
            ..v1::Approval::default()
        })
    }
}

fn clip_list<'a>(items: impl Iterator<Item = &'a String>) -> Vec<String> {
    items.take(100).map(|item| clip(item, 1024)).collect()
}

fn rejection(approval: &SandboxApproval) -> Refusal {
    let why = approval.decision().message;
    let message = format!("An approver rejected this. Do not try to get around it. {why}");
    Reason::ApprovalRejected.because(message.trim()).with("approval", approval.name_any()).with("message", why)
}

fn sequence_number(approval: &SandboxApproval) -> u64 {
    approval.name_any().rsplit('-').next().and_then(|number| number.parse().ok()).unwrap_or(0)
}

fn record_approver(record: &mut Record, approval: &SandboxApproval) {
    let decision = approval.decision();
    record.approval = approval.name_any();
    record.approver = decision.decided_by;
    record.on_behalf_of = decision.on_behalf_of;
}
