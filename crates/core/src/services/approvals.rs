//! What approvers do: see, decide and revoke approvals, and end a pause.

use std::{collections::HashMap, sync::Arc};

use futures::{StreamExt, TryStreamExt, stream};
use jiff::Timestamp;
use kube::ResourceExt;
use serde_json::{Value, json};
use thimble_audit::{Kind, Record, redact};
use thimble_model::{
    names::ObjectName,
    resources::{ApprovalState, Role, SandboxApproval, SandboxApprovalStatus},
};
use thimble_policy::{Command, Stdin, Verdict};
use thimble_proto::{Reason, Refusal, Replies, Result, v1};
use thimble_runtime::cluster::{Cluster, Key, Subscription, Topic};
use thimble_store::trail::Spool;

use super::{page, wire_time};
use crate::{
    auth::{Admission, Caller, Member},
    brakes::{Brakes, Slot},
    catalog::Catalog,
    disclosure,
    fields::{at_most, invalid},
    sealing::Sealer,
};

#[derive(Clone)]
pub struct Approvals {
    pub(crate) admission: Arc<Admission>,
    pub(crate) catalog: Arc<Catalog>,
    pub(crate) cluster: Arc<Cluster>,
    pub(crate) spool: Arc<Spool>,
    pub(crate) brakes: Arc<Brakes>,
    pub(crate) sealer: Arc<Sealer>,
}

impl Approvals {
    pub fn list_approvals(
        &self,
        caller: Caller,
        request: &v1::ListApprovalsRequest,
    ) -> Result<v1::ListApprovalsResponse> {
        let member = self.admission.admit(caller, &request.tenant, &[Role::Approver])?;
        let wanted = self
            .approvals_of(&member, &request.thread)
            .into_iter()
            .filter(|(_, approval)| request.all || is_pending(approval));
        let (approvals, next_page_token) = page(wanted, &request.page_token, 200, |approval| self.show(&approval));
        Ok(v1::ListApprovalsResponse { approvals, next_page_token })
    }

    pub fn watch_approvals(&self, caller: Caller, request: v1::ListApprovalsRequest) -> Result<Replies<v1::Approval>> {
        let member = self.admission.admit(caller, &request.tenant, &[Role::Approver])?;
        let watch = Watch {
            _slot: self.brakes.occupy_watch(&member)?,
            changes: self.cluster.kubernetes.subscribe([Topic::Approvals(member.tenant.to_string())]),
            service: self.clone(),
            given: None,
            member,
            request,
        };
        let service = self.clone();
        let news = stream::try_unfold(watch, async |mut watch| Ok::<_, Refusal>(Some((watch.next().await?, watch))));
        let news = news.map_ok(|approvals| stream::iter(approvals).map(Ok)).try_flatten();
        Ok(news.map_ok(move |approval| service.show(&approval)).boxed())
    }

    pub fn list_grants(&self, caller: Caller, request: &v1::ListGrantsRequest) -> Result<v1::ListApprovalsResponse> {
        let member = self.admission.admit(caller, &request.tenant, &[Role::Approver])?;
        let mut grants = self.approvals_of(&member, &request.thread);
        grants.retain(|(_, approval)| !approval.granted_rules().is_empty());
        let (approvals, next_page_token) = page(grants, &request.page_token, 200, |approval| self.show(&approval));
        Ok(v1::ListApprovalsResponse { approvals, next_page_token })
    }

    pub async fn get_approval(&self, caller: Caller, request: v1::GetApprovalRequest) -> Result<v1::Approval> {
        let roles: &[_] = if request.reveal { &[Role::Approver] } else { &[Role::Approver, Role::Agent] };
        let member = self.admission.admit(caller, &request.tenant, roles)?;
        let approval = self.find_approval(&member, &request.id).await?;
        if !request.reveal {
            return Ok(self.show(&approval));
        }
        let exact = self.exact(&approval)?;
        self.spool.record(record_of(&member, &approval, "revealed", "")).await?;
        let edited_command = disclosure::exact_edit(&approval, &self.sealer).unwrap_or_default();
        Ok(v1::Approval { edited_command, ..describe(&approval, exact) })
    }

    pub async fn decide_approval(&self, caller: Caller, request: v1::DecideApprovalRequest) -> Result<v1::Approval> {
        let member = self.admission.admit(caller, &request.tenant, &[Role::Approver])?;
        at_most("message", request.message.len(), 4096, "bytes")?;
        at_most("on_behalf_of", request.on_behalf_of.len(), 256, "bytes")?;
        at_most("edited_command", request.edited_command.len(), 256 << 10, "bytes")?;
        let shown_edit = redact::command(&request.edited_command);
        loop {
            let approval = self.find_approval(&member, &request.id).await?;
            self.check_decision(&member, &approval, &request)?;
            let asking: Vec<_> = approval.spec.asking_rules.iter().map(String::as_str).collect();
            let seal_edit = || self.sealer.seal(&approval.spec.fingerprint, request.edited_command.clone().into());
            let status = SandboxApprovalStatus {
                state: if request.approve { ApprovalState::Approved } else { ApprovalState::Rejected },
                decided_by: member.name.clone(),
                on_behalf_of: request.on_behalf_of.clone(),
                decided_at: Some(Timestamp::now()),
                message: redact::prose(&request.message).into_owned(),
                edited_command: shown_edit.to_string(),
                sealed_edit: if shown_edit == request.edited_command { String::new() } else { seal_edit() },
                for_session: request.for_session,
                granted_rules: request.for_session.then(|| choose_rules(&request.rules, &asking)).transpose()?,
                ..approval.decision()
            };
            if let Some(decided) = self.change(&approval, json!(status)).await? {
                let event = match (request.for_session, request.approve) {
                    (true, _) => "approved for the session",
                    (false, true) => "approved",
                    (false, false) => "rejected",
                };
                self.spool.note(record_of(&member, &decided, event, &request.on_behalf_of));
                return Ok(self.show(&decided));
            }
        }
    }

    pub async fn revoke_approval(&self, caller: Caller, request: v1::RevokeApprovalRequest) -> Result<v1::Approval> {
        let member = self.admission.admit(caller, &request.tenant, &[Role::Approver])?;
        at_most("on_behalf_of", request.on_behalf_of.len(), 256, "bytes")?;
        loop {
            let approval = self.find_approval(&member, &request.id).await?;
            let granted = approval.granted_rules();
            let is_unused = approval.state(Timestamp::now()) == ApprovalState::Approved;
            if granted.is_empty() && !is_unused {
                return Err(closed(&approval, "grants nothing that could be revoked"));
            }
            let revoked = choose_rules(&request.rules, &granted)?;
            let left: Vec<_> = granted.into_iter().filter(|rule| !revoked.iter().any(|other| other == rule)).collect();
            let mut status = json!({
                "forSession": !left.is_empty(),
                "grantedRules": left,
                "revokedBy": member.name,
                "revokedAt": Timestamp::now(),
            });
            if is_unused && request.rules.is_empty() {
                status["state"] = json!(ApprovalState::Rejected);
                status["message"] = json!("The approval was revoked.");
            }
            if let Some(changed) = self.change(&approval, status).await? {
                let record = record_of(&member, &changed, "revoked", &request.on_behalf_of);
                self.spool.note(Record { granted_rules: revoked, ..record });
                return Ok(self.show(&changed));
            }
        }
    }

    pub async fn reset_breaker(
        &self,
        caller: Caller,
        request: v1::ResetBreakerRequest,
    ) -> Result<v1::ResetBreakerResponse> {
        let member = self.admission.admit(caller, &request.tenant, &[Role::Approver])?;
        at_most("agent", request.agent.len(), 63, "bytes")?;
        let session = self.catalog.find_live_session(&member, &request.thread)?;
        let record =
            member.attribute(Record::lifecycle(&session, "unpaused", "An approver reset the circuit breaker."));
        self.spool.record(Record { agent: request.agent.clone(), approver: member.name.clone(), ..record }).await?;
        self.brakes.reset_breaker(&self.cluster, &session, &request.agent).await?;
        Ok(v1::ResetBreakerResponse {})
    }
}

/// One call of `WatchApprovals`.
struct Watch {
    service: Approvals,
    member: Member,
    request: v1::ListApprovalsRequest,
    changes: Subscription,
    /// By UID, the state and the number of granted rules that the caller knows. `None` before the first look.
    given: Option<HashMap<Option<String>, (ApprovalState, usize)>>,
    _slot: Slot,
}

impl Watch {
    /// At first those that a listing would give, and then those that have changed.
    async fn next(&mut self) -> Result<Vec<Arc<SandboxApproval>>> {
        if self.given.is_some() {
            // An expiry comes with the clock, and no change announces it.
            self.member = self
                .service
                .admission
                .wait_and_reauthorize(&self.member, Role::Approver, self.changes.changed())
                .await?;
        }
        let before = self.given.take();
        let given = self.given.insert(HashMap::new());
        let mut news = Vec::new();
        for (_, approval) in self.service.approvals_of(&self.member, &self.request.thread) {
            let state = approval.state(Timestamp::now());
            let current = (state, approval.granted_rules().len());
            let is_listed = self.request.all || state == ApprovalState::Pending;
            given.insert(approval.uid(), current);
            if before.as_ref().map_or(is_listed, |before| before.get(&approval.uid()) != Some(&current)) {
                news.push(approval);
            }
        }
        Ok(news)
    }
}

impl Approvals {
    /// Without the secrets that can be recognized.
    fn show(&self, approval: &SandboxApproval) -> v1::Approval {
        let in_object = disclosure::from_object(approval);
        let exact = disclosure::exact(approval, &self.sealer).unwrap_or_else(|| in_object.clone());
        describe(approval, disclosure::without_secrets(exact, in_object))
    }

    fn exact(&self, approval: &SandboxApproval) -> Result<v1::Approval> {
        disclosure::exact(approval, &self.sealer)
            .ok_or_else(|| closed(approval, "cannot be read, as the gateway's keys have been replaced"))
    }

    /// `None` if another call changed it first.
    async fn change(&self, approval: &SandboxApproval, status: Value) -> Result<Option<Arc<SandboxApproval>>> {
        let version = approval.resource_version().unwrap_or_default();
        let key = Key::of(&approval.metadata);
        Ok(self.catalog.approvals.patch_unchanged(&key, &version, json!({"status": status})).await?)
    }

    /// Oldest first, each with the key that sorts it so.
    fn approvals_of(&self, member: &Member, thread: &str) -> Vec<(String, Arc<SandboxApproval>)> {
        let all = self.catalog.approvals.find(&SandboxApproval::of_tenant(&member.tenant)).into_iter();
        let own = all.filter(|approval| {
            self.is_visible(member, approval) && (thread.is_empty() || approval.spec.thread == thread)
        });
        let mut keyed: Vec<_> = own
            .map(|approval| (format!("{:012} {}", created_at(&approval).as_second(), approval.name_any()), approval))
            .collect();
        keyed.sort_by(|a, b| a.0.cmp(&b.0));
        keyed
    }

    fn is_visible(&self, member: &Member, approval: &SandboxApproval) -> bool {
        let spec = &approval.spec;
        spec.tenant == *member.tenant
            && approval.namespace().as_deref() == Some(self.cluster.namespace_of(&member.account))
            && self.cluster.session(&spec.session_uid).is_some()
            && member.scope().is_none_or(|scope| scope.session_uid == spec.session_uid && scope.agent == spec.agent)
    }

    /// Read afresh, as another replica may have made it a moment ago.
    async fn find_approval(&self, member: &Member, id: &str) -> Result<Arc<SandboxApproval>> {
        let missing = || Reason::ApprovalNotFound.because("This tenant has no approval with that id.");
        let name: ObjectName = id.parse().map_err(|_| missing())?;
        let key = Key::new(self.cluster.namespace_of(&member.account), &name);
        let approval = self.catalog.approvals.refresh(&key).await?;
        approval.filter(|approval| self.is_visible(member, approval)).ok_or_else(missing)
    }

    fn check_decision(
        &self,
        member: &Member,
        approval: &SandboxApproval,
        request: &v1::DecideApprovalRequest,
    ) -> Result<()> {
        let spec = &approval.spec;
        let state = approval.state(Timestamp::now());
        let is_edit = !request.edited_command.is_empty();
        if state != ApprovalState::Pending {
            return Err(closed(approval, "is no longer pending"));
        }
        if request.approve && member.holder() == spec.holder {
            return Err(Reason::SelfApproval
                .because("A credential cannot approve what it, or a sub-agent of its own, has asked for."));
        }
        let extras = usize::from(is_edit) + usize::from(request.for_session);
        let allowed_extras = usize::from(request.approve);
        if extras > allowed_extras {
            return Err(invalid(
                "approve",
                "give at most one of edited_command and for_session, and only with an approval",
            ));
        }
        if request.for_session && spec.asking_rules.is_empty() {
            return Err(invalid(
                "for_session",
                "only a named rule can be approved for the session, never a default or undecidable verdict",
            ));
        }
        if !request.rules.is_empty() && !request.for_session {
            return Err(invalid("rules", "go with for_session"));
        }
        if request.edited_command.contains(redact::MARK) && !self.exact(approval)?.command.contains(redact::MARK) {
            return Err(invalid(
                "edited_command",
                "holds the mark of a hidden secret; reveal the request, and edit that",
            ));
        }
        if is_edit && spec.kind != Kind::Command.as_str() {
            return Err(invalid("edited_command", "only a command can be edited"));
        }
        if !request.approve {
            return Ok(());
        }
        // Nobody can approve what cannot be shown.
        let exact = self.exact(approval)?;
        // It is judged again when it runs. This tells the approver while there is time to choose another.
        let Some(session) = self.cluster.session(&spec.session_uid).filter(|_| is_edit) else { return Ok(()) };
        let entitlements = self.cluster.entitlements(&session)?;
        let edit = thimble_policy::Request {
            command: Command::Text(&request.edited_command),
            env: &exact.env,
            cwd: &spec.cwd,
            stdin: Stdin::None,
        };
        let decision = self.catalog.policies_of(&session, Ok(&entitlements), &[]).judge(&edit);
        if decision.verdict == Verdict::Deny { Err(Reason::PolicyDenied.because(decision.summary)) } else { Ok(()) }
    }
}

fn is_pending(approval: &SandboxApproval) -> bool {
    approval.state(Timestamp::now()) == ApprovalState::Pending
}

fn created_at(approval: &SandboxApproval) -> Timestamp {
    approval.creation_timestamp().map(|time| time.0).unwrap_or_default()
}

fn closed(approval: &SandboxApproval, what: &str) -> Refusal {
    let state = format!("{:?}", approval.state(Timestamp::now()));
    Reason::ApprovalClosed.because(format!("The approval {what}: it is {state}.")).with("state", state)
}

/// What `member` has done to an approval, perhaps for another person.
fn record_of(member: &Member, approval: &SandboxApproval, event: &str, on_behalf_of: &str) -> Record {
    Record {
        trace_id: member.caller.trace_id.clone(),
        approver: member.name.clone(),
        on_behalf_of: on_behalf_of.to_owned(),
        ..Record::approval(approval, event)
    }
}

/// The full names of the `chosen` among `offered`, which are POLICY/RULE. None chosen means all.
fn choose_rules(chosen: &[String], offered: &[&str]) -> Result<Vec<String>> {
    let names = |name: &str, full: &str| full == name || full.split_once('/').is_some_and(|(_, rule)| rule == name);
    for name in chosen {
        if offered.iter().filter(|full| names(name, full)).count() != 1 {
            return Err(invalid("rules", format!("{name:?} does not name exactly one of [{}]", offered.join(", "))));
        }
    }
    let is_chosen = |full: &&&str| chosen.is_empty() || chosen.iter().any(|name| names(name, full));
    Ok(offered.iter().filter(is_chosen).map(|full| (*full).to_owned()).collect())
}

/// `request` has the fields that quote the request, with as much as its reader may see.
fn describe(approval: &SandboxApproval, request: v1::Approval) -> v1::Approval {
    let spec = approval.spec.clone();
    let status = approval.decision();
    v1::Approval {
        id: approval.name_any(),
        tenant: spec.tenant,
        thread: spec.thread,
        state: format!("{:?}", approval.state(Timestamp::now())),
        policy: spec.policy,
        rule: spec.rule,
        alternative: spec.alternative,
        hidden_denials: spec.hidden_denials,
        caller: spec.caller,
        agent: spec.agent,
        can_approve_rule: !spec.asking_rules.is_empty(),
        created_at: Some(wire_time(created_at(approval))),
        expires_at: Some(wire_time(spec.expires_at)),
        decided_by: status.decided_by,
        on_behalf_of: status.on_behalf_of,
        decided_at: status.decided_at.map(wire_time),
        message: status.message,
        edited_command: status.edited_command,
        for_session: status.for_session,
        granted_rules: approval.granted_rules().into_iter().map(str::to_owned).collect(),
        revoked_by: status.revoked_by,
        revoked_at: status.revoked_at.map(wire_time),
        ..request
    }
}
