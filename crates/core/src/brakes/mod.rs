//! Stops agents that run away. Rates and concurrency count on each replica. Budgets and the circuit breaker's pause
//! are saved to the session, off the path of a command.

mod anomalies;
mod throttle;
mod usage;

use std::{
    collections::HashMap,
    num::NonZeroU32,
    sync::Arc,
    time::{Duration, Instant},
};

use futures::StreamExt;
use jiff::Timestamp;
use parking_lot::Mutex;
use thimble_model::resources::SandboxSession;
use thimble_policy::{Rate, Span, ToolInfo};
use thimble_proto::{Reason, Refusal, Result};
use thimble_runtime::{
    cluster::{ApiError, Cluster},
    metrics,
};

use self::{anomalies::Anomalies, throttle::Throttle, usage::Ledger};
use crate::auth::{Member, ScopeLimits};

pub use self::{
    anomalies::MEASURES,
    throttle::Slot,
    usage::{Incident, Used},
};

const TENANT_RATE: Rate = Rate { calls: NonZeroU32::new(120_000).unwrap(), per: Span::from_secs(60) };
const TENANT_CONCURRENCY: u32 = 512;
/// They have a cap of their own, so that a tenant's agents cannot keep out its approvers.
const TENANT_WATCHES: u32 = 128;
const MAX_TENANTS: usize = 50_000;
const MAX_AGENTS: usize = 512;
const BETWEEN_RECORDS: Duration = Duration::from_secs(5);

#[derive(Default)]
pub struct Brakes {
    tenants: Mutex<HashMap<String, Throttle>>,
    /// By session UID.
    sessions: Mutex<HashMap<String, Arc<Meter>>>,
    pub anomalies: Anomalies,
    urgent: tokio::sync::Notify,
}

/// One session's brakes. In each map, the empty name is the session as a whole.
#[derive(Default)]
pub struct Meter {
    throttles: Mutex<HashMap<String, Throttle>>,
    ledger: Mutex<Ledger>,
    saving: tokio::sync::Mutex<()>,
    last_record: Mutex<Option<Instant>>,
}

impl Meter {
    /// Whether this refusal is one for the audit trail.
    pub fn is_record_due(&self) -> bool {
        let mut last = self.last_record.lock();
        let is_due = last.is_none_or(|last| last.elapsed() >= BETWEEN_RECORDS);
        if is_due {
            *last = Some(Instant::now());
        }
        is_due
    }
}

pub(super) fn refuse(reason: Reason, message: &str, retry_after: Option<Duration>) -> Refusal {
    metrics::REFUSALS.with_label_values(&[reason.as_str()]).inc();
    retry_after.map_or_else(|| reason.because(message), |delay| reason.because(message).retry_after(delay))
}

impl Brakes {
    fn with_tenant<T>(&self, member: &Member, act: impl FnOnce(&mut Throttle) -> T) -> T {
        let mut tenants = self.tenants.lock();
        if tenants.len() >= MAX_TENANTS && !tenants.contains_key(&*member.tenant) {
            tenants.retain(|_, throttle| throttle.is_busy());
        }
        act(tenants.entry(member.tenant.to_string()).or_default())
    }

    pub fn pass_tenant(&self, member: &Member) -> Result<()> {
        self.with_tenant(member, |throttle| {
            throttle.pass(member.account.spec.limits.rate.unwrap_or(TENANT_RATE), "This tenant")
        })
    }

    pub fn meter(&self, session: &SandboxSession) -> Arc<Meter> {
        self.sessions.lock().entry(session.id().to_owned()).or_default().clone()
    }

    pub fn forget(&self, session_uid: &str) {
        self.sessions.lock().remove(session_uid);
    }

    /// Lets one piece of work begin. It counts against the caps until the slots are dropped.
    pub fn admit(
        &self,
        member: &Member,
        session: &SandboxSession,
        limits: &thimble_policy::Brakes,
        tool: Option<&ToolInfo>,
    ) -> Result<Vec<Slot>> {
        let meter = self.meter(session);
        let agent = member.agent();
        if let Some(wait) = meter.ledger.lock().pause(session, agent, Timestamp::now()) {
            let message = "Work is paused after too many denials, timeouts or failures. Do not repeat what failed: change \
                           your approach, or tell the user what blocks you. An approver can end the pause.";
            return Err(refuse(Reason::BreakerOpen, message, Some(wait)));
        }
        let mut slots = Vec::new();
        let mut throttles = meter.throttles.lock();
        if let Some(own) = member.scope().map(|scope| scope.limits) {
            if throttles.len() >= MAX_AGENTS && !throttles.contains_key(agent) {
                let message = format!("A session may have {MAX_AGENTS} sub-agent names.");
                return Err(refuse(Reason::BudgetSpent, &message, None));
            }
            let rate = NonZeroU32::new(own.calls_per_minute).map(|calls| Rate { calls, per: Span::from_secs(60) });
            let most = Some(own.concurrency).filter(|&most| most > 0);
            slots.extend(throttles.entry(agent.to_owned()).or_default().admit(rate, most, "This sub-agent")?);
        }
        if let Some(tool) = tool {
            let name = format!("The tool {}", tool.name);
            let most = tool.concurrency.map(NonZeroU32::get);
            slots.extend(throttles.entry(name.clone()).or_default().admit(tool.rate, most, &name)?);
        }
        let whole = throttles.entry(String::new()).or_default();
        slots.extend(whole.admit(Some(limits.rate), Some(limits.concurrency), "This session")?);
        drop(throttles);
        slots.push(self.occupy_tenant(member)?);
        Ok(slots)
    }

    pub fn occupy_tenant(&self, member: &Member) -> Result<Slot> {
        let most = member.account.spec.limits.concurrency.map_or(TENANT_CONCURRENCY, NonZeroU32::get);
        self.with_tenant(member, |throttle| throttle.occupy(most, "This tenant"))
    }

    /// For watching approvals, and for following or reading the audit trail.
    pub fn occupy_watch(&self, member: &Member) -> Result<Slot> {
        self.with_tenant(member, |throttle| throttle.occupy_watch(TENANT_WATCHES))
    }

    /// Whether `spend` would succeed.
    pub fn check_budget(
        &self,
        member: &Member,
        session: &SandboxSession,
        limits: &thimble_policy::Brakes,
        amount: Used,
    ) -> Result<()> {
        check_budgets(&mut self.meter(session).ledger.lock(), session, budgets(member, limits), amount)
    }

    /// Takes from the budgets of the session and of the sub-agent, unless one of them has too little left.
    pub fn spend(
        &self,
        member: &Member,
        session: &SandboxSession,
        limits: &thimble_policy::Brakes,
        amount: Used,
    ) -> Result<()> {
        let meter = self.meter(session);
        let mut ledger = meter.ledger.lock();
        check_budgets(&mut ledger, session, budgets(member, limits), amount)?;
        for (name, budget) in budgets(member, limits) {
            if ledger.add(name, amount, budget) {
                self.urgent.notify_one();
            }
        }
        Ok(())
    }

    /// Counts time that has already passed.
    pub fn add_run_time(
        &self,
        member: &Member,
        session: &SandboxSession,
        limits: &thimble_policy::Brakes,
        time: Duration,
    ) {
        let _ = self.spend(member, session, limits, Used { run_millis: millis(time).max(1), ..Used::default() });
    }

    /// Says whether this tripped the breaker.
    pub fn note_incident(
        &self,
        member: &Member,
        session: &SandboxSession,
        limits: &thimble_policy::Brakes,
        incident: Incident,
    ) -> bool {
        let meter = self.meter(session);
        let tripped =
            meter.ledger.lock().note_incident(member.agent(), incident, limits, Instant::now(), Timestamp::now());
        if tripped {
            self.urgent.notify_one();
        }
        tripped
    }

    pub async fn reset_breaker(
        &self,
        cluster: &Cluster,
        session: &SandboxSession,
        agent: &str,
    ) -> Result<(), ApiError> {
        self.meter(session).save(cluster, session.id(), Some(agent)).await
    }

    pub async fn save(&self, cluster: &Cluster, all: bool) {
        let due: Vec<_> = self
            .sessions
            .lock()
            .iter()
            .filter(|(_, meter)| meter.ledger.lock().is_due(all))
            .map(|(uid, meter)| (uid.clone(), meter.clone()))
            .collect();
        let save = async |(uid, meter): (String, Arc<Meter>)| {
            if cluster.session(&uid).is_none() {
                self.forget(&uid);
            } else if let Err(error) = meter.save(cluster, &uid, None).await {
                tracing::warn!(%error, "cannot save a session's usage");
            }
        };
        futures::stream::iter(due).for_each_concurrent(8, save).await;
    }
}

pub async fn keep_saved(brakes: Arc<Brakes>, cluster: Arc<Cluster>) {
    loop {
        let _ = tokio::time::timeout(Duration::from_secs(5), brakes.urgent.notified()).await;
        brakes.save(&cluster, false).await;
        tokio::time::sleep(Duration::from_millis(50)).await;
    }
}

/// The session's budget under the empty name, and a sub-agent's own.
fn budgets<'a>(member: &'a Member, limits: &thimble_policy::Brakes) -> impl Iterator<Item = (&'a str, Used)> {
    let whole =
        Used { commands: limits.commands, run_millis: millis(limits.run_time), bytes_written: limits.bytes_written };
    std::iter::once(("", whole)).chain(member.scope().map(|scope| (member.agent(), own_budget(scope.limits))))
}

fn check_budgets<'a>(
    ledger: &mut Ledger,
    session: &SandboxSession,
    budgets: impl Iterator<Item = (&'a str, Used)>,
    amount: Used,
) -> Result<()> {
    for (name, budget) in budgets {
        if let Some(what) = ledger.used(session, name).lacks(amount, budget) {
            let whose = if name.is_empty() { "session" } else { "sub-agent" };
            let message =
                format!("This {whose} has used up its budget of {what}. Stop, and report where the work stands.");
            return Err(refuse(Reason::BudgetSpent, &message, None));
        }
    }
    Ok(())
}

fn millis(time: Duration) -> u64 {
    time.as_millis().try_into().unwrap_or(u64::MAX)
}

fn own_budget(limits: ScopeLimits) -> Used {
    let unless_zero = |limit: u64| if limit == 0 { u64::MAX } else { limit };
    Used {
        commands: unless_zero(limits.commands),
        run_millis: unless_zero(limits.run_seconds.saturating_mul(1000)),
        bytes_written: unless_zero(limits.bytes_written),
    }
}
