//! Writes a session's status, and announces a change of its readiness in the audit trail and as a Kubernetes event.

use std::{sync::Arc, time::Duration};

use jiff::Timestamp;
use kube::{
    Resource,
    runtime::events::{Event, EventType, Recorder},
};
use serde_json::json;
use thimble_audit::{AuditSender, Record};
use thimble_model::{
    resources::{ACCEPTED, Cause, Condition, Phase, Problem, READY, SAVED, SandboxSession, SandboxSessionStatus},
    text::clip,
};
use thimble_runtime::{
    cluster::{ApiError, Cache, CompiledPolicy, Key},
    metrics,
};
use tokio::sync::Semaphore;

use super::pass::Pass;
use crate::policies::policy_problem;

/// Events are published late, so that they do not compete with the session's first command.
const EVENT_DELAY: Duration = Duration::from_millis(100);
/// The API server refuses an event whose note is over 1 KiB.
const MAX_EVENT_NOTE: usize = 1000;

#[derive(Clone)]
pub struct StatusWriter {
    pub sessions: Arc<Cache<SandboxSession>>,
    pub command_policies: Arc<Cache<CompiledPolicy>>,
    pub background_writes: Arc<Semaphore>,
    pub audit: AuditSender,
    pub events: Recorder,
}

impl StatusWriter {
    /// Writes the pass's status if it has changed. `problem` is why the session is not Ready, and `egress_problem` is
    /// the API server's objection to its NetworkPolicy.
    pub(super) async fn write(
        &self,
        pass: &mut Pass<'_>,
        problem: Option<&Problem>,
        egress_problem: Option<Problem>,
    ) -> Result<(), ApiError> {
        let session = pass.session.clone();
        let now = Timestamp::now();
        let spec_problem = egress_problem.or_else(|| self.spec_problem(pass));
        let old = session.state();
        let generation = session.metadata.generation;
        pass.status.conditions = vec![
            Condition::new(READY, problem, generation, &old.conditions, now),
            Condition::new(ACCEPTED, spec_problem.as_ref(), generation, &old.conditions, now),
            Condition::new(SAVED, pass.save_problem.as_ref(), generation, &old.conditions, now),
        ];
        pass.status.phase = problem.map_or(Phase::Ready, |problem| problem.cause.phase());
        pass.status.observed_generation = generation;
        if pass.status == *old {
            return Ok(());
        }

        let permit = self.background_writes.acquire().await;
        // The UID is a precondition, which keeps the status off a new session of the same name.
        let mut patch = json!({"metadata": {"uid": session.id()}, "status": pass.status});
        // Gateways write these too, and may have done so during this pass.
        let unchanged = [
            ("saved", pass.status.saved == old.saved),
            ("checkpointDue", pass.status.checkpoint_due == old.checkpoint_due),
        ];
        if let Some(fields) = patch["status"].as_object_mut() {
            fields.retain(|name, _| !unchanged.contains(&(name.as_str(), true)));
        }
        match self.sessions.patch_status(&Key::of(&session.metadata), &patch).await {
            Ok(written) => {
                pass.status.saved.clone_from(&written.state().saved);
                pass.status.checkpoint_due = written.state().checkpoint_due;
                pass.session = written;
            }
            Err(error) if error.is_not_found() || error.is_conflict() => return Ok(()),
            Err(error) => return Err(error),
        }
        drop(permit);
        if ready_reason(&pass.status) != ready_reason(old) || pass.status.pod_uid != old.pod_uid {
            self.announce(pass, problem);
        }
        Ok(())
    }

    /// The first thing that the session's spec asks for and does not get.
    fn spec_problem(&self, pass: &Pass<'_>) -> Option<Problem> {
        let entitlements = match &pass.entitlements {
            Ok(entitlements) => entitlements,
            Err(problem) => return Some(problem.clone()),
        };
        if let Some(refused) = &entitlements.refused {
            return Some(refused.clone());
        }
        let check = |name: &str| policy_problem(&self.command_policies, pass.session.namespace_name(), name);
        check(&entitlements.template.spec.policy)
            .or_else(|| pass.session.spec.restrict.iter().find_map(|name| check(name)))
    }

    fn announce(&self, pass: &Pass<'_>, problem: Option<&Problem>) {
        let reason = problem.map_or(READY.to_owned(), |problem| format!("{:?}", problem.cause));
        let note = match problem {
            Some(problem) => problem.message.clone(),
            None => format!("Commands can run in pod {}.", pass.status.pod_name.as_deref().unwrap_or_default()),
        };
        if problem.is_none()
            && let Some(since) = pass.with_memory(|memory| memory.needs_pod_since.take())
        {
            metrics::TIME_TO_READY.observe(since.elapsed().as_secs_f64());
        }
        self.audit.send(Record::lifecycle(&pass.session, &reason.to_lowercase(), &note));

        let is_normal =
            problem.is_none_or(|problem| matches!(problem.cause, Cause::Starting | Cause::Suspended | Cause::Expired));
        let event = Event {
            type_: if is_normal { EventType::Normal } else { EventType::Warning },
            reason,
            note: Some(clip(&note, MAX_EVENT_NOTE)),
            action: "Reconcile".into(),
            secondary: None,
        };
        let events = self.events.clone();
        let session = pass.session.object_ref(&());
        tokio::spawn(async move {
            tokio::time::sleep(EVENT_DELAY).await;
            events.publish(&event, &session).await
        });
    }
}

/// Ready is the first of the conditions.
fn ready_reason(status: &SandboxSessionStatus) -> Option<&str> {
    status.conditions.first().map(|ready| ready.reason.as_str())
}
