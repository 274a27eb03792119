//! The one way to a sandbox.
//!
//! An authenticated caller enters the [`Pipeline`] and becomes a [`Call`] on a session. What the call wants is limited,
//! decided and recorded, and only then is there a [`Permit`]. The permit holds the request that was judged, and is the
//! only way to send it: no client of a daemon leaves this module, but for one that can only save and restore files.

mod approval;
mod command;
mod file;
mod file_actions;
mod links;
mod permit;
mod port;
mod processes;
mod receipt;
mod standing;

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use kube::ResourceExt;
use thimble_audit::{Kind, Record};
use thimble_model::{
    entitlements::Entitlements,
    resources::{AskingRule, Role, SandboxSession},
    text::clip,
};
use thimble_policy::{Ask, Decision, Limits, Policies, ToolInfo, Verdict};
use thimble_proto::{
    Addressed, Reason, Refusal, Result,
    v1::{CallOptions, issue_token_request::Operation},
};
use thimble_runtime::{cluster::SandboxPod, metrics};
use thimble_store::trail::Spool;
use tokio_util::sync::CancellationToken;

use crate::{
    auth::{Admission, Caller, Member},
    brakes::{Brakes, Incident, Used},
    buffers::Buffers,
    catalog::Catalog,
    checkpoints::Checkpoints,
    sealing::Sealer,
};

pub use self::{
    command::{CheckedCommand, Mode},
    file::{DaemonStream, FileAction, UploadParts},
    permit::Permit,
    receipt::Receipt,
};
pub(crate) use self::{
    command::{absolute, output_cap, process_of},
    file::MAX_RECORDED_PATHS,
    links::{ArchiveLink, Links},
    permit::Archiving,
    processes::ControlVia,
};

const MAX_INTENT: usize = 2 << 10;

pub struct Pipeline {
    pub(crate) admission: Arc<Admission>,
    pub(crate) catalog: Arc<Catalog>,
    pub(crate) brakes: Arc<Brakes>,
    pub(crate) buffers: Arc<Buffers>,
    pub(crate) links: PrivateLinks,
    pub(crate) checkpoints: Arc<Checkpoints>,
    pub(crate) spool: Arc<Spool>,
    pub(crate) sealer: Arc<Sealer>,
    /// Cancelled once the gateway takes no new call.
    pub(crate) draining: CancellationToken,
}

/// Keeps the connections to daemons from the services that hold the pipeline.
pub(crate) struct PrivateLinks(Arc<Links>);

impl PrivateLinks {
    pub(crate) fn new(links: Arc<Links>) -> Self {
        Self(links)
    }

    pub(crate) fn has_files(&self, pod: &SandboxPod) -> bool {
        self.0.has_files(pod)
    }
}

/// An agent's call on a live session. Its fields are private, so that no service can swap the policies that judge it.
#[derive(Clone)]
pub struct Call {
    pipeline: Arc<Pipeline>,
    member: Member,
    session: Arc<SandboxSession>,
    entitlements: Option<Arc<Entitlements>>,
    policies: Policies,
    limits: Limits,
    options: CallOptions,
}

/// What a call wants done.
struct Action<'a> {
    /// Judges it, or an approver's replacement for it, under the given policies.
    judge: &'a (dyn Fn(&Policies, Option<&str>) -> Result<Decision> + Sync),
    /// With what is particular to the action. Its `call` must be unique, but for a retry with the same request id.
    record: Record,
    /// Stands for the exact request. It is worked out only if an approval is needed.
    fingerprint: &'a (dyn Fn() -> String + Sync),
    env: &'a BTreeMap<String, String>,
    /// The input or content, for an approver.
    stdin: &'a (dyn Fn() -> Vec<u8> + Sync),
    cost: Used,
    /// A tool has a rate and a cap of its own.
    tool: Option<&'a ToolInfo>,
}

impl Pipeline {
    /// Admits an agent, which may be a sub-agent, to the session that the request names.
    pub fn enter(self: &Arc<Self>, caller: Caller, request: &impl Addressed) -> Result<Call> {
        let address = request.address();
        let member = self.admission.admit(caller, address.tenant, &[Role::Agent])?;
        self.enter_as(member, address.thread, address.options.cloned())
    }

    /// For what only a backend may do, never its sub-agents.
    pub fn enter_as_backend(self: &Arc<Self>, caller: Caller, request: &impl Addressed) -> Result<Call> {
        let address = request.address();
        let member = self.admission.admit_backend(caller, address.tenant)?;
        self.enter_as(member, address.thread, address.options.cloned())
    }

    /// Whether a call would wait neither for a pod nor for its files.
    fn can_work_now(&self, session: &SandboxSession) -> bool {
        self.catalog.cluster.working_pod(session).is_some_and(|pod| self.links.has_files(&pod))
    }

    /// For a caller that has been admitted already.
    pub(crate) fn enter_as(
        self: &Arc<Self>,
        member: Member,
        thread: &str,
        options: Option<CallOptions>,
    ) -> Result<Call> {
        let session = self.catalog.find_live_session(&member, thread)?;
        let options = options.unwrap_or_default();
        if options.intent.len() > MAX_INTENT {
            return Err(Reason::TooLarge.because(format!("options.intent: must be at most {MAX_INTENT} bytes.")));
        }
        let entitlements = self.catalog.cluster.entitlements(&session).map(Arc::new);
        let entitlements_or_cause = entitlements.as_deref().map_err(|problem| problem.message.as_str());
        let token_restrictions = member.scope().map_or(&[][..], |scope| &scope.restrict);
        let policies = self.catalog.policies_of(&session, entitlements_or_cause, token_restrictions);
        Ok(Call {
            pipeline: self.clone(),
            limits: policies.limits(),
            entitlements: entitlements.ok(),
            member,
            session,
            policies,
            options,
        })
    }
}

impl Call {
    pub(crate) fn member(&self) -> &Member {
        &self.member
    }

    pub(crate) fn session(&self) -> &Arc<SandboxSession> {
        &self.session
    }

    pub(crate) fn policies(&self) -> &Policies {
        &self.policies
    }

    pub(crate) fn limits(&self) -> &Limits {
        &self.limits
    }

    /// Adds who is calling, on what and why, and the time: the call may have waited for an approval.
    pub(crate) fn attribute(&self, record: Record) -> Record {
        let spec = &self.session.spec;
        let intent = self.options.intent.clone();
        self.member.attribute(Record {
            tenant: spec.tenant.to_string(),
            thread: spec.thread.to_string(),
            session: self.session.name_any(),
            intent,
            time: chrono::Utc::now(),
            ..record
        })
    }

    /// The same call, as access, the session and its policies now stand.
    pub(crate) async fn refreshed(&self) -> Result<Self> {
        let member = self.pipeline.admission.authenticator.reauthorize(&self.member, Role::Agent).await?;
        let call = self.pipeline.enter_as(member, &self.session.spec.thread, Some(self.options.clone()))?;
        let is_same = call.session.id() == self.session.id();
        if is_same { Ok(call) } else { Err(Reason::SessionNotFound.because("The session was closed during the call.")) }
    }

    /// Refuses a sub-agent whose token does not allow the operation.
    fn require(&self, operation: Operation) -> Result<()> {
        if self.member.scope().is_none_or(|scope| scope.allows(operation)) {
            Ok(())
        } else {
            Err(self.out_of_scope(operation.as_str_name()))
        }
    }

    fn out_of_scope(&self, what: &str) -> Refusal {
        let record =
            Record { verdict: Some(Verdict::Deny), command: what.to_owned(), ..Record::new(Kind::Authentication, "") };
        self.refuse_as_denial(
            record,
            Reason::OutOfScope.because(format!("This sub-agent's token does not allow {what}.")),
        )
    }

    /// Limits, decides and records. Returns the decision that stands, which is another if an approver edited.
    async fn decide(self, action: Action<'_>) -> Result<(Receipt, Decision)> {
        let pipeline = self.pipeline.clone();
        pipeline.buffers.check_share(&self.member.tenant)?;
        let admitted = pipeline.brakes.admit(&self.member, &self.session, &self.limits.brakes, action.tool);
        let slots = admitted.map_err(|refusal| self.refuse_by_brake(&action, refusal))?;
        let mut decision = (action.judge)(&self.policies, None)?;
        let mut call = self;
        if decision.verdict != Verdict::Deny && !pipeline.can_work_now(&call.session) {
            (call, decision) = Box::pin(call.judge_when_ready(&action)).await?;
        }
        let labels =
            [metrics::tenant_label(&call.member.tenant), action.record.kind.as_str(), &decision.verdict.to_string()];
        metrics::DECISIONS.with_label_values(&labels).inc();
        let mut record =
            Record { command: decision.normalized.clone(), ..call.with_verdict(action.record.clone(), &decision) };
        if decision.verdict == Verdict::Ask {
            (call, decision) = Box::pin(call.obtain_approval(&action, decision, &mut record)).await?;
            record = call.with_verdict(record, &decision);
        }
        if decision.verdict == Verdict::Deny {
            return Err(call.deny(record, &decision));
        }
        let pod = call.await_pod().await?;
        // Room was checked before an approval was used up. A refusal now would waste that approval.
        let used_up_approval = !record.approval.is_empty() && record.grants.is_empty();
        if !used_up_approval {
            pipeline.spool.check_room()?;
        }
        if action.cost != Used::default() {
            call.spend(action.cost).map_err(|refusal| call.refuse(record.clone(), refusal))?;
        }
        record.pod.clone_from(&pod.name);
        let record = call.attribute(record);
        pipeline.spool.record_checked(record.clone()).await?;
        Ok((Receipt::new(call, pod, record, slots).judged(&decision), decision))
    }

    /// A resume can take minutes, and a verdict must be as fresh as the start of the work.
    async fn judge_when_ready(self, action: &Action<'_>) -> Result<(Self, Decision)> {
        let pod = self.await_pod().await?;
        match self.pipeline.links.0.for_archives(&pod).await {
            // Forwarding waits for a daemon that is restarting.
            Err(refusal) if !receipt::is_not_ready(refusal.reason) => return Err(refusal),
            _ => {}
        }
        let call = self.refreshed().await?;
        let decision = (action.judge)(&call.policies, None)?;
        Ok((call, decision))
    }

    /// For reading a process's output or result, which can wait long and so counts against the tenant's cap.
    async fn admit_reading(self, process_id: &str) -> Result<Receipt> {
        self.require(Operation::Exec)?;
        self.pipeline.buffers.check_share(&self.member.tenant)?;
        let slot = self.pipeline.brakes.occupy_tenant(&self.member)?;
        let pod = self.await_pod().await?;
        let record = self.attribute(Record { call: clip(process_id, 64), ..Record::default() });
        Ok(Receipt::new(self, pod, record, vec![slot]))
    }

    /// For what starts nothing new, such as a signal, or is the backend's own business.
    async fn admit_unjudged(self, record: Option<Record>) -> Result<Receipt> {
        let pod = self.await_pod().await?;
        let is_recorded = record.is_some();
        let record = self.attribute(Record { pod: pod.name.clone(), ..record.unwrap_or_default() });
        if is_recorded {
            self.pipeline.spool.record(record.clone()).await?;
        }
        Ok(Receipt::new(self, pod, record, Vec::new()))
    }

    pub(crate) fn spend(&self, amount: Used) -> Result<()> {
        self.pipeline.brakes.spend(&self.member, &self.session, &self.limits.brakes, amount)
    }

    pub(crate) fn note_incident(&self, incident: Incident) {
        if self.pipeline.brakes.note_incident(&self.member, &self.session, &self.limits.brakes, incident) {
            let message = format!("Paused for {:?} by the circuit breaker.", self.limits.brakes.cooldown);
            self.pipeline.spool.note(self.attribute(Record::lifecycle(&self.session, "paused", &message)));
        }
    }

    /// The longest that a command may run.
    pub(crate) fn max_timeout(&self) -> Duration {
        let token_seconds = self.member.scope().map_or(0.0, |scope| scope.limits.timeout_seconds);
        match Duration::try_from_secs_f64(token_seconds) {
            Ok(of_token) if !of_token.is_zero() => of_token.min(self.limits.max_timeout),
            _ => self.limits.max_timeout,
        }
    }

    /// Also checks that the files are those that the caller expects.
    async fn await_pod(&self) -> Result<Arc<SandboxPod>> {
        let pod = self.pipeline.catalog.await_pod(self.session.id()).await?;
        if !self.options.incarnation.is_empty() {
            self.check_incarnation(&pod, &self.options.incarnation)?;
        }
        Ok(pod)
    }

    fn check_incarnation(&self, pod: &SandboxPod, expected: &str) -> Result<()> {
        let Some(claim) = pod.claim.as_ref().filter(|claim| claim.incarnation != expected) else { return Ok(()) };
        let cause = claim.loss.as_ref().or(self.session.state().loss.as_ref());
        let cause = cause
            .map_or("The thread's earlier session was closed or expired, and this one began afresh.", String::as_str);
        let message =
            format!("Nothing was done, because files were lost. {cause} Check what is there, and then go on.");
        Err(Reason::IncarnationChanged.because(message).with("incarnation", &claim.incarnation))
    }

    fn incarnation(&self) -> String {
        self.pipeline.catalog.incarnation_of(&self.session)
    }

    fn with_verdict(&self, record: Record, decision: &Decision) -> Record {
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

    fn deny(&self, record: Record, decision: &Decision) -> Refusal {
        let alternative = decision.alternative.as_deref().unwrap_or_default();
        let refusal = Reason::PolicyDenied
            .because(&decision.reason)
            .with("policy", &decision.policy)
            .with("rule", &record.rule)
            .with("policy_version", &record.policy_version)
            .with("alternative", alternative);
        self.refuse_as_denial(Record { message: decision.summary.clone(), ..record }, refusal)
    }

    /// A brake's refusal has no verdict. Only some are recorded, as a runaway agent makes thousands.
    fn refuse_by_brake(&self, action: &Action<'_>, refusal: Refusal) -> Refusal {
        if !self.pipeline.brakes.meter(&self.session).is_record_due() {
            return refusal;
        }
        let command = (action.judge)(&self.policies, None).map(|decision| decision.normalized).unwrap_or_default();
        self.refuse(Record { command, ..action.record.clone() }, refusal)
    }

    /// Records the refusal, and counts it towards the circuit breaker.
    fn refuse_as_denial(&self, record: Record, refusal: Refusal) -> Refusal {
        let refusal = self.refuse(record, refusal);
        self.note_incident(Incident::Denial);
        refusal
    }

    /// Records the refusal.
    fn refuse(&self, record: Record, refusal: Refusal) -> Refusal {
        let error = refusal.reason.as_str().to_owned();
        // A policy's reason quotes the values of variables, so its record comes with a message of its own.
        let message = if record.message.is_empty() { refusal.message.clone() } else { record.message.clone() };
        self.pipeline.spool.note_if_room(self.attribute(Record { error, message, ..record }));
        refusal
    }
}
