//! `ApprovalService`.

use std::{collections::HashMap, sync::Arc, time::Duration};

use futures::{StreamExt, TryStreamExt, stream};
use jiff::Timestamp;
use kube::ResourceExt;
use serde_json::json;
use thimble_policy::{Command, Stdin, Verdict};
use thimble_proto::{
    Reason, Replies,
    v1::{self, approval_service_server::ApprovalService},
};
use tonic::{Request, Response, Result};

use super::{Api, at_most, invalid, page, unwrap, wire_time};
use crate::{
    audit::{Kind, Record},
    cluster::Key,
    gateway::auth::Member,
    names::ObjectName,
    resources::{ApprovalState, Role, SandboxApproval, SandboxApprovalStatus},
};

#[tonic::async_trait]
impl ApprovalService for Api {
    type WatchApprovalsStream = Replies<v1::Approval>;

    async fn list_approvals(
        &self,
        request: Request<v1::ListApprovalsRequest>,
    ) -> Result<Response<v1::ListApprovalsResponse>> {
        let (caller, request) = unwrap(request)?;
        let member = self.0.admit(caller, &request.tenant, &[Role::Approver])?;
        let wanted = self
            .approvals_of(&member, &request.thread)
            .into_iter()
            .filter(|(_, approval)| request.all || is_pending(approval));
        let (approvals, next_page_token) = page(wanted, &request.page_token, 200, |approval| describe(&approval));
        Ok(v1::ListApprovalsResponse { approvals, next_page_token }.into())
    }

    async fn watch_approvals(
        &self,
        request: Request<v1::ListApprovalsRequest>,
    ) -> Result<Response<Self::WatchApprovalsStream>> {
        let (caller, request) = unwrap(request)?;
        let member = self.0.admit(caller, &request.tenant, &[Role::Approver])?;
        let mut states = HashMap::new();
        let (api, mut is_first) = (self.clone(), true);
        let look = move |member: Member| {
            let (mut news, before) = (Vec::new(), std::mem::take(&mut states));
            for (_, approval) in api.approvals_of(&member, &request.thread) {
                let (uid, state) = (approval.uid(), approval.state(Timestamp::now()));
                if before.get(&uid) != Some(&state) && (!is_first || request.all || state == ApprovalState::Pending) {
                    news.push(Ok(describe(&approval)));
                }
                states.insert(uid, state);
            }
            is_first = false;
            stream::iter(news)
        };
        Ok(self.ticks(member, Role::Approver, Duration::from_millis(100)).map_ok(look).try_flatten().boxed().into())
    }

    async fn get_approval(&self, request: Request<v1::GetApprovalRequest>) -> Result<Response<v1::Approval>> {
        let (caller, request) = unwrap(request)?;
        let member = self.0.admit(caller, &request.tenant, &[Role::Approver, Role::Agent])?;
        Ok(describe(&*self.find_approval(&member, &request.id).await?).into())
    }

    async fn decide_approval(&self, request: Request<v1::DecideApprovalRequest>) -> Result<Response<v1::Approval>> {
        let (caller, request) = unwrap(request)?;
        let member = self.0.admit(caller, &request.tenant, &[Role::Approver])?;
        at_most("message", request.message.len(), 4096, "bytes")?;
        at_most("on_behalf_of", request.on_behalf_of.len(), 256, "bytes")?;
        at_most("edited_command", request.edited_command.len(), 256 << 10, "bytes")?;
        loop {
            let approval = self.find_approval(&member, &request.id).await?;
            self.check_decision(&member, &approval, &request)?;
            let status = SandboxApprovalStatus {
                state: if request.approve { ApprovalState::Approved } else { ApprovalState::Rejected },
                decided_by: member.name.clone(),
                on_behalf_of: request.on_behalf_of.clone(),
                decided_at: Some(Timestamp::now()),
                message: request.message.clone(),
                edited_command: request.edited_command.clone(),
                for_session: request.for_session,
                ..approval.decision()
            };
            let (key, version) = (Key::of(&approval.metadata), approval.resource_version().unwrap_or_default());
            if let Some(decided) = self.0.approvals.patch_unchanged(&key, &version, json!({"status": status})).await? {
                let event = match (request.for_session, request.approve) {
                    (true, _) => "approved for the session",
                    (false, true) => "approved",
                    (false, false) => "rejected",
                };
                let trace_id = member.caller.trace_id.clone();
                self.0.spool.note(Record { trace_id, ..Record::approval(&decided, event) });
                return Ok(describe(&decided).into());
            }
        }
    }

    async fn reset_breaker(
        &self,
        request: Request<v1::ResetBreakerRequest>,
    ) -> Result<Response<v1::ResetBreakerResponse>> {
        let (caller, request) = unwrap(request)?;
        let member = self.0.admit(caller, &request.tenant, &[Role::Approver])?;
        at_most("agent", request.agent.len(), 63, "bytes")?;
        let session = self.0.find_live_session(&member, &request.thread)?;
        let record = member.sign(Record::lifecycle(&session, "unpaused", "An approver reset the circuit breaker."));
        self.0.spool.record(Record { agent: request.agent.clone(), approver: member.name.clone(), ..record })?;
        self.0.brakes.reset_breaker(&self.0.cluster, &session, &request.agent).await?;
        Ok(v1::ResetBreakerResponse {}.into())
    }
}

impl Api {
    /// Oldest first, each with the key that sorts it so.
    fn approvals_of(&self, member: &Member, thread: &str) -> Vec<(String, Arc<SandboxApproval>)> {
        let all = self.0.approvals.find(&SandboxApproval::of_tenant(&member.tenant)).into_iter();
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
            && approval.namespace().as_deref() == Some(self.0.cluster.namespace_of(&member.account))
            && self.0.cluster.session(&spec.session_uid).is_some()
            && member.scope().is_none_or(|scope| scope.session_uid == spec.session_uid && scope.agent == spec.agent)
    }

    /// Read afresh, as another replica may have made it a moment ago.
    async fn find_approval(&self, member: &Member, id: &str) -> Result<Arc<SandboxApproval>> {
        let missing = || Reason::ApprovalNotFound.because("This tenant has no approval with that id.");
        let key =
            Key::new(self.0.cluster.namespace_of(&member.account), &id.parse::<ObjectName>().map_err(|_| missing())?);
        self.0.approvals.refresh(&key).await?.filter(|approval| self.is_visible(member, approval)).ok_or_else(missing)
    }

    fn check_decision(
        &self,
        member: &Member,
        approval: &SandboxApproval,
        request: &v1::DecideApprovalRequest,
    ) -> Result<()> {
        let (spec, state, is_edit) =
            (&approval.spec, approval.state(Timestamp::now()), !request.edited_command.is_empty());
        if state != ApprovalState::Pending {
            return Err(Reason::ApprovalClosed.with(
                format!("The approval is no longer pending: it is {state:?}."),
                &[("state", &format!("{state:?}"))],
            ));
        }
        if request.approve && member.holder() == spec.holder {
            return Err(Reason::SelfApproval
                .because("A credential cannot approve what it, or a sub-agent of its own, has asked for."));
        }
        if !request.approve && (is_edit || request.for_session) || is_edit && request.for_session {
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
        if is_edit && spec.kind != Kind::Command.as_str() {
            return Err(invalid("edited_command", "only a command can be edited"));
        }
        // It is judged again when it runs. This tells the approver while there is time to choose another.
        let Some(session) = self.0.cluster.session(&spec.session_uid).filter(|_| is_edit) else { return Ok(()) };
        let terms = self.0.cluster.terms(&session)?;
        let edit = thimble_policy::Request {
            command: Command::Text(&request.edited_command),
            env: &spec.env,
            cwd: &spec.cwd,
            stdin: Stdin::None,
        };
        let decision = self.0.policies_of(&session, Ok(&terms), &[]).judge(&edit);
        if decision.verdict == Verdict::Deny { Err(Reason::PolicyDenied.because(decision.reason)) } else { Ok(()) }
    }
}

fn is_pending(approval: &SandboxApproval) -> bool {
    approval.state(Timestamp::now()) == ApprovalState::Pending
}

fn created_at(approval: &SandboxApproval) -> Timestamp {
    approval.creation_timestamp().map(|time| time.0).unwrap_or_default()
}

fn describe(approval: &SandboxApproval) -> v1::Approval {
    let (spec, status) = (approval.spec.clone(), approval.decision());
    v1::Approval {
        id: approval.name_any(),
        tenant: spec.tenant,
        thread: spec.thread,
        state: format!("{:?}", approval.state(Timestamp::now())),
        kind: spec.kind,
        command: spec.command,
        cwd: spec.cwd,
        env: spec.env,
        stdin: spec.stdin,
        policy: spec.policy,
        rule: spec.rule,
        reason: spec.reason,
        alternative: spec.alternative,
        hidden_denials: spec.hidden_denials,
        files: spec.files,
        hosts: spec.hosts,
        caller: spec.caller,
        agent: spec.agent,
        intent: spec.intent,
        can_approve_rule: !spec.asking_rules.is_empty(),
        created_at: Some(wire_time(created_at(approval))),
        expires_at: Some(wire_time(spec.expires_at)),
        decided_by: status.decided_by,
        on_behalf_of: status.on_behalf_of,
        decided_at: status.decided_at.map(wire_time),
        message: status.message,
        edited_command: status.edited_command,
        for_session: status.for_session,
    }
}
