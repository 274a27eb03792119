//! Writes a session's status, and announces what changed.

use std::time::Duration;

use jiff::Timestamp;
use kube::{
    Resource,
    runtime::events::{Event, EventType},
};
use serde_json::json;
use thimble_model::resources::{ACCEPTED, Cause, Condition, Phase, Problem, READY, SAVED, SandboxSessionStatus};
use thimble_runtime::{
    cluster::{ApiError, Key},
    metrics,
};

use super::Pass;

impl Pass<'_> {
    pub(super) async fn report(
        &mut self,
        problem: Option<&Problem>,
        objection: Option<Problem>,
    ) -> Result<(), ApiError> {
        let (session, now) = (self.session.clone(), Timestamp::now());
        let refusal = objection.or_else(|| {
            self.terms.as_ref().map_or_else(|problem| Some(problem.clone()), |terms| terms.refused.clone())
        });
        let refusal = refusal.or_else(|| self.check_policies().err());
        let (old, generation) = (session.state(), session.metadata.generation);
        let conditions = [(READY, problem), (ACCEPTED, refusal.as_ref()), (SAVED, self.save_problem.as_ref())];
        self.status.conditions =
            conditions.map(|(kind, problem)| Condition::new(kind, problem, generation, &old.conditions, now)).into();
        self.status.phase = problem.map_or(Phase::Ready, |problem| problem.cause.phase());
        self.status.observed_generation = generation;
        if self.status == *old {
            return Ok(());
        }
        let turn = self.operator.chores.acquire().await;
        // The UID keeps it off a new session of the same name.
        let patch = json!({"metadata": {"uid": session.id()}, "status": self.status});
        match self.operator.cluster.sessions.patch_status(&Key::of(&session.metadata), &patch).await {
            Ok(written) => self.session = written,
            Err(error) if matches!(error.code(), Some(404 | 409)) => return Ok(()),
            Err(error) => return Err(error),
        }
        drop(turn);
        let reason = |status: &SandboxSessionStatus| status.conditions.first().map(|ready| ready.reason.clone());
        if reason(&self.status) != reason(old) || self.status.pod_uid != old.pod_uid {
            self.announce(problem);
        }
        Ok(())
    }

    fn check_policies(&self) -> Result<(), Problem> {
        let base = self.terms.iter().map(|terms| terms.template.spec.policy.as_str());
        let mut names = base.chain(self.session.spec.restrict.iter().map(|name| &**name));
        names.try_for_each(|name| self.operator.check_policy(self.session.namespace_name(), name))
    }

    fn announce(&self, problem: Option<&Problem>) {
        let reason = problem.map_or(READY.to_owned(), |problem| format!("{:?}", problem.cause));
        let note = problem.map_or_else(
            || format!("Commands can run in pod {}.", self.status.pod_name.as_deref().unwrap_or_default()),
            |problem| problem.message.clone(),
        );
        if let Some(since) = self.upkeep(|upkeep| upkeep.needed_since.take_if(|_| problem.is_none())) {
            metrics::TIME_TO_READY.observe(since.elapsed().as_secs_f64());
        }
        self.operator.audit_lifecycle(&self.session, &reason.to_lowercase(), &note);
        let is_normal =
            problem.is_none_or(|problem| matches!(problem.cause, Cause::Starting | Cause::Suspended | Cause::Expired));
        let type_ = if is_normal { EventType::Normal } else { EventType::Warning };
        let event = Event {
            type_,
            reason,
            note: Some(thimble_model::text::clip(&note, 1000)),
            action: "Reconcile".into(),
            secondary: None,
        };
        let (events, about) = (self.operator.events.clone(), self.session.object_ref(&()));
        tokio::spawn(async move {
            // Not while the caller is waiting for its first command.
            tokio::time::sleep(Duration::from_millis(100)).await;
            events.publish(&event, &about).await
        });
    }
}
