//! The one way to a sandbox.
//!
//! An authenticated [`Caller`] becomes a [`Call`] on a session, the call's [`Action`] is limited, decided and recorded,
//! and only then is there a [`Permit`], which alone reaches a daemon for a caller. Its fields are private to this
//! module. The one other way is `daemon_for_storage`, for saving and restoring on the operator's word.

mod approval;
mod links;
mod lookup;
mod notices;
mod permit;
mod readiness;
mod standing;

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use kube::ResourceExt;
use thimble_audit::{Kind, Record};
use thimble_model::{
    entitlements::Entitlements,
    resources::{AskingRule, Role, SandboxSession},
};
use thimble_policy::{Ask, Decision, Limits, Policies, ToolInfo, Verdict};
use thimble_proto::{
    Reason,
    v1::{CallOptions, issue_token_request::Operation},
};
use thimble_runtime::metrics;

use super::{
    Gateway,
    auth::{Caller, Member},
    brakes::{Trouble, Used},
};

pub use self::{
    links::{Daemon, Links, close_idle_links},
    lookup::parse_thread,
    permit::Permit,
    readiness::CATCH_UP,
};

const MAX_INTENT: usize = 2 << 10;

/// An agent's call on a live session.
#[derive(Clone)]
pub struct Call {
    pub gateway: Arc<Gateway>,
    pub member: Member,
    pub session: Arc<SandboxSession>,
    pub terms: Option<Arc<Entitlements>>,
    pub policies: Policies,
    pub limits: Limits,
    pub options: CallOptions,
}

/// What a call wants done.
pub struct Action<'a> {
    /// Judges it, or an approver's replacement for it, under the given policies.
    pub judge: &'a (dyn Fn(&Policies, Option<&str>) -> tonic::Result<Decision> + Sync),
    /// With what is particular to the action. Its `call` must be unique, but for a retry with the same request id.
    pub record: Record,
    /// Stands for the exact request. It is worked out only if an approval is needed.
    pub fingerprint: &'a (dyn Fn() -> String + Sync),
    pub env: &'a BTreeMap<String, String>,
    /// The input or content, for an approver.
    pub stdin: &'a (dyn Fn() -> Vec<u8> + Sync),
    pub cost: Used,
    /// A tool has a rate and a cap of its own.
    pub tool: Option<&'a ToolInfo>,
}

impl Gateway {
    /// Authorizes a call, and counts it against its tenant's rate.
    pub fn admit(&self, caller: Caller, tenant: &str, roles: &[Role]) -> tonic::Result<Member> {
        let member = self.authorize(caller, tenant, roles)?;
        member.caller.buffers.assign(&member.account.name_any(), &member.tenant);
        self.brakes.pass_tenant(&member)?;
        Ok(member)
    }

    /// For what only a backend may do, never its sub-agents.
    pub fn admit_backend(&self, caller: Caller, tenant: &str) -> tonic::Result<Member> {
        let member = self.admit(caller, tenant, &[Role::Agent])?;
        member.check_not_sub_agent()?;
        Ok(member)
    }

    /// `operation` is what a sub-agent's token must allow.
    pub fn enter(
        self: &Arc<Self>,
        member: Member,
        thread: &str,
        options: Option<CallOptions>,
        operation: Option<Operation>,
    ) -> tonic::Result<Call> {
        let (session, options) = (self.find_live_session(&member, thread)?, options.unwrap_or_default());
        if options.intent.len() > MAX_INTENT {
            return Err(Reason::TooLarge.because(format!("options.intent: must be at most {MAX_INTENT} bytes.")));
        }
        let (terms, extra) = (
            self.cluster.entitlements(&session).map(Arc::new),
            member.scope().map_or(&[][..], |scope| &scope.restrict),
        );
        let policies = self.policies_of(&session, terms.as_deref().map_err(|problem| problem.message.as_str()), extra);
        let call = Call {
            gateway: self.clone(),
            limits: policies.limits(),
            terms: terms.ok(),
            member,
            session,
            policies,
            options,
        };
        operation.map(|operation| call.require(operation)).transpose()?;
        Ok(call)
    }
}

impl Call {
    /// Adds who is calling, on what and why, and the time: the call may have waited for an approval.
    pub fn sign(&self, record: Record) -> Record {
        let (spec, intent) = (&self.session.spec, self.options.intent.clone());
        self.member.sign(Record {
            tenant: spec.tenant.to_string(),
            thread: spec.thread.to_string(),
            session: self.session.name_any(),
            intent,
            time: chrono::Utc::now(),
            ..record
        })
    }

    /// The same call, as access, the session and its policies now stand.
    pub async fn refreshed(&self) -> tonic::Result<Self> {
        let member = self.gateway.reauthorize(&self.member, Role::Agent).await?;
        let call = self.gateway.enter(member, &self.session.spec.thread, Some(self.options.clone()), None)?;
        let is_same = call.session.id() == self.session.id();
        if is_same { Ok(call) } else { Err(Reason::SessionNotFound.because("The session was closed during the call.")) }
    }

    pub fn require(&self, operation: Operation) -> tonic::Result<()> {
        if self.member.scope().is_none_or(|scope| scope.allows(operation)) {
            Ok(())
        } else {
            Err(self.out_of_scope(operation.as_str_name()))
        }
    }

    pub fn out_of_scope(&self, what: &str) -> tonic::Status {
        let record =
            Record { verdict: Some(Verdict::Deny), command: what.to_owned(), ..Record::new(Kind::Authentication, "") };
        self.refuse(record, Reason::OutOfScope.because(format!("This sub-agent's token does not allow {what}.")), true)
    }

    /// Limits, decides and records. Returns the decision that stands, which is another if an approver edited.
    pub async fn permit(self, action: Action<'_>) -> tonic::Result<(Permit, Decision)> {
        let gateway = self.gateway.clone();
        gateway.buffers.check_share(&self.member.tenant)?;
        let admitted = gateway.brakes.admit(&self.member, &self.session, &self.limits.brakes, action.tool);
        let slots = admitted.map_err(|status| self.hold_back(&action, status))?;
        let mut decision = (action.judge)(&self.policies, None)?;
        let mut call = self;
        if decision.verdict != Verdict::Deny && !gateway.can_work_now(&call.session) {
            (call, decision) = Box::pin(call.judge_when_ready(&action)).await?;
        }
        let labels =
            [metrics::tenant_label(&call.member.tenant), action.record.kind.as_str(), &decision.verdict.to_string()];
        metrics::DECISIONS.with_label_values(&labels).inc();
        let mut record =
            Record { command: decision.normalized.clone(), ..call.judged(action.record.clone(), &decision) };
        if decision.verdict == Verdict::Ask {
            (call, decision) = Box::pin(call.obtain_approval(&action, decision, &mut record)).await?;
            record = call.judged(record, &decision);
        }
        if decision.verdict == Verdict::Deny {
            return Err(call.deny(record, &decision));
        }
        let pod = call.await_pod().await?;
        // Using up an approval has checked it already, and must not have been in vain.
        if record.approval.is_empty() || !record.grants.is_empty() {
            gateway.spool.check_room()?;
        }
        if action.cost != Used::default() {
            call.spend(action.cost).map_err(|status| call.refuse(record.clone(), status, false))?;
        }
        record.pod.clone_from(&pod.name);
        let record = call.sign(record);
        gateway.spool.record_checked(record.clone()).await?;
        Ok((Permit::new(call, pod, record, slots).judged(&decision), decision))
    }

    /// A resume can take minutes, and a verdict must be as fresh as the start of the work.
    async fn judge_when_ready(self, action: &Action<'_>) -> tonic::Result<(Self, Decision)> {
        let pod = self.await_pod().await?;
        match self.gateway.daemon_for_storage(&pod).await {
            // Forwarding waits for a daemon that is restarting.
            Err(status) if !permit::is_transient(&status) => return Err(status),
            _ => {}
        }
        let call = self.refreshed().await?;
        let decision = (action.judge)(&call.policies, None)?;
        Ok((call, decision))
    }

    /// For reading a process's output or result, which can wait long and so counts against the tenant's cap.
    pub async fn permit_reading(self) -> tonic::Result<Permit> {
        self.gateway.buffers.check_share(&self.member.tenant)?;
        let slot = self.gateway.brakes.occupy_tenant(&self.member)?;
        let pod = self.await_pod().await?;
        let record = self.sign(Record::default());
        Ok(Permit::new(self, pod, record, vec![slot]))
    }

    /// For what starts nothing new, such as a signal, or is the backend's own business.
    pub async fn permit_unjudged(self, record: Option<Record>) -> tonic::Result<Permit> {
        let pod = self.await_pod().await?;
        let is_recorded = record.is_some();
        let record = self.sign(Record { pod: pod.name.clone(), ..record.unwrap_or_default() });
        if is_recorded {
            self.gateway.spool.record(record.clone()).await?;
        }
        Ok(Permit::new(self, pod, record, Vec::new()))
    }

    pub fn spend(&self, amount: Used) -> tonic::Result<()> {
        self.gateway.brakes.spend(&self.member, &self.session, &self.limits.brakes, amount)
    }

    pub fn note_trouble(&self, trouble: Trouble) {
        if self.gateway.brakes.note_trouble(&self.member, &self.session, &self.limits.brakes, trouble) {
            let message = format!("Paused for {:?} by the circuit breaker.", self.limits.brakes.cooldown);
            self.gateway.spool.note(self.sign(Record::lifecycle(&self.session, "paused", &message)));
        }
    }

    /// The longest that a command may run.
    pub fn max_timeout(&self) -> Duration {
        let own = self.member.scope().and_then(|scope| Duration::try_from_secs_f64(scope.limits.timeout_seconds).ok());
        own.filter(|own| !own.is_zero()).unwrap_or(Duration::MAX).min(self.limits.max_timeout)
    }

    fn judged(&self, record: Record, decision: &Decision) -> Record {
        let name = |ask: &Ask| {
            AskingRule { policy: ask.policy.clone(), rule: ask.rule.clone().unwrap_or_default(), reason: String::new() }
                .full_name()
        };
        Record {
            asking_rules: decision.asks.iter().map(name).collect(),
            verdict: Some(decision.verdict),
            policy: decision.policy.clone(),
            policy_version: self.policies.version(),
            rule: decision.rule.clone().unwrap_or_default(),
            ..record
        }
    }

    fn deny(&self, record: Record, decision: &Decision) -> tonic::Status {
        let alternative = decision.alternative.as_deref().unwrap_or_default();
        let metadata = [
            ("policy", &*decision.policy),
            ("rule", &record.rule),
            ("policy_version", &record.policy_version),
            ("alternative", alternative),
        ];
        let status = Reason::PolicyDenied.with(&decision.reason, &metadata);
        self.refuse(Record { message: decision.summary.clone(), ..record }, status, true)
    }

    /// A brake's refusal has no verdict. Only some are recorded, as a runaway agent makes thousands.
    fn hold_back(&self, action: &Action<'_>, status: tonic::Status) -> tonic::Status {
        if !self.gateway.brakes.meter(&self.session).is_record_due() {
            return status;
        }
        let command = (action.judge)(&self.policies, None).map(|decision| decision.normalized).unwrap_or_default();
        self.refuse(Record { command, ..action.record.clone() }, status, false)
    }

    fn refuse(&self, record: Record, status: tonic::Status, is_denial: bool) -> tonic::Status {
        let error = Reason::of(&status).map(Reason::as_str).unwrap_or_default().to_owned();
        // A policy's reason quotes the values of variables, so its record comes with a message of its own.
        let message = if record.message.is_empty() { status.message().to_owned() } else { record.message.clone() };
        self.gateway.spool.note_if_room(self.sign(Record { error, message, ..record }));
        if is_denial {
            self.note_trouble(Trouble::Denial);
        }
        status
    }
}
