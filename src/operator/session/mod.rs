//! Reconciles a SandboxSession: observes, plans one step, takes it and reports.

mod plan;
mod saving;

use std::{sync::Arc, time::Duration};

use jiff::Timestamp;
use k8s_openapi::api::core::v1::{PersistentVolumeClaim, Secret};
use kube::{
    Api, Resource, ResourceExt,
    api::{DeleteParams, PostParams},
    runtime::events::{Event, EventType},
};
use serde_json::json;
use tokio::time::Instant;

use self::plan::Step;
pub use self::{plan::needs_evacuation, saving::Upkeep};
use super::{
    Operator,
    manifests::{self, Blueprint},
    pool::rejection,
    queue::Outcome,
    statuses::{ignore_gone, report_unreadable},
};
use crate::{
    cluster::{ApiError, Key, Sandbox},
    metrics,
    names::random_id,
    resources::{ACCEPTED, Cause, Condition, Phase, Problem, READY, SAVED, SandboxSession, SandboxSessionStatus},
    terms::Terms,
};

/// How long an expired session that the API made stays, to tell callers why it is refused.
const KEEP_EXPIRED: Duration = Duration::from_mins(10);
/// The gateway does not wait for the status, and writing it would compete with the first command.
const STATUS_AFTER_CLAIM: Duration = Duration::from_millis(15);
const RETRY_REJECTED: Duration = Duration::from_secs(5);

/// One reconcile of one session.
struct Pass<'a> {
    operator: &'a Operator,
    session: Arc<SandboxSession>,
    terms: Result<Terms, Problem>,
    /// What the status will be.
    status: SandboxSessionStatus,
    look_again_in: Duration,
}

pub async fn reconcile(operator: Arc<Operator>, key: Key) -> Outcome {
    let cluster = &operator.cluster;
    let is_unreadable = report_unreadable(&cluster.sessions, &key).await?;
    let Some(session) = cluster.sessions.get(&key).filter(|session| session.metadata.deletion_timestamp.is_none())
    else {
        return Ok(None);
    };
    let (pod, now, expires_at) = (cluster.pod_of(&session), Timestamp::now(), cluster.expiry(&session));
    let step = plan::plan(&session, pod.as_deref(), expires_at, now);
    let mut pass = Pass {
        operator: &operator,
        terms: cluster.terms(&session),
        status: SandboxSessionStatus { expires_at: Some(expires_at), ..session.state().clone() },
        look_again_in: expires_at.duration_since(now).try_into().unwrap_or(KEEP_EXPIRED),
        session,
    };
    if step != Step::Expire && is_unreadable {
        return Ok(Some(pass.look_again_in));
    }
    pass.note_pod(pod.as_deref());
    let problem = match (step, &pod) {
        (Step::Expire, _) => Some(pass.expire(pod.as_deref(), expires_at).await?),
        (Step::Acquire, _) => match pass.acquire().await? {
            // The pod's arrival brings the next pass, which writes the status once rather than twice.
            Ok(()) => {
                if pass.session.labels().contains_key(SandboxSession::OPENED_BY_API) {
                    tokio::time::sleep(STATUS_AFTER_CLAIM).await;
                }
                return Ok(Some(pass.look_again_in));
            }
            Err(problem) => Some(problem),
        },
        (Step::Serve, Some(pod)) => pass.serve(pod).await?,
        (Step::Evacuate, Some(pod)) => Some(pass.evacuate(pod).await),
        (Step::Release(problem), Some(pod)) => {
            operator.delete_pod(pod).await?;
            Some(problem)
        }
        (Step::Wait(problem), pod) => {
            Some(pod.as_ref().and_then(|pod| operator.findings.problem(pod)).unwrap_or(problem))
        }
        (Step::Serve | Step::Evacuate | Step::Release(_), None) => None,
    };
    let refusal = pass.grant_egress().await?;
    pass.report(problem.as_ref(), refusal).await?;
    Ok(Some(pass.look_again_in))
}

impl Pass<'_> {
    fn look_within(&mut self, delay: Duration) {
        self.look_again_in = self.look_again_in.min(delay);
    }

    fn upkeep<T>(&self, change: impl FnOnce(&mut Upkeep) -> T) -> T {
        change(self.operator.upkeep.lock().entry(self.session.id().to_owned()).or_default())
    }

    fn note_pod(&mut self, pod: Option<&Sandbox>) {
        self.status.pod_name = pod.map(|pod| pod.name.clone());
        let Some((pod, claim)) = pod.and_then(|pod| Some((pod, pod.claim.as_ref()?))) else { return };
        self.operator.ledger.release(self.session.id());
        self.status.template = Some(pod.template.clone());
        if pod.is_leaving() {
            self.upkeep(|upkeep| upkeep.fate = pod.fate.clone().or(upkeep.fate.take()));
        }
        // From its inspection on, commands may have run in it.
        if pod.inspection.is_some() && self.status.pod_uid.as_ref() != Some(&pod.uid) {
            self.status.pod_uid = Some(pod.uid.clone());
            self.status.image = Some(claim.image.clone());
            self.status.incarnation = Some(claim.incarnation.clone());
            self.status.durable = claim.durable.then_some(true);
            self.status.loss = claim.loss.clone().or(self.status.loss.take());
            self.status.suspending = None;
        }
    }

    async fn expire(&mut self, pod: Option<&Sandbox>, expired_at: Timestamp) -> anyhow::Result<Problem> {
        let (operator, session) = (self.operator, self.session.clone());
        operator.ledger.release(session.id());
        if let Some(pod) = pod {
            operator.delete_pod(pod).await?;
        }
        if session.state().phase != Phase::Expired {
            self.delete_child::<Secret>().await?;
            self.delete_child::<PersistentVolumeClaim>().await?;
            for approval in operator.approvals.find(&crate::resources::SandboxApproval::of_session(session.id())) {
                operator
                    .approvals
                    .delete(&Key::of(&approval.metadata), &approval.uid().unwrap_or_default(), None)
                    .await?;
            }
        }
        self.look_again_in = Duration::MAX;
        if session.labels().contains_key(SandboxSession::OPENED_BY_API) {
            match (expired_at + KEEP_EXPIRED).duration_since(Timestamp::now()).try_into() {
                Ok(wait) => self.look_within(wait),
                Err(_) => operator.cluster.sessions.delete(&Key::of(&session.metadata), session.id(), None).await?,
            }
        }
        Ok(SandboxSession::expired(expired_at))
    }

    async fn delete_child<K>(&self) -> Result<(), ApiError>
    where
        K: Resource<DynamicType = (), Scope = k8s_openapi::NamespaceResourceScope>
            + Clone
            + serde::de::DeserializeOwned
            + std::fmt::Debug,
    {
        let kubernetes = &self.operator.cluster.kubernetes;
        let api = Api::<K>::namespaced(kubernetes.client().clone(), self.session.home());
        ignore_gone(kubernetes.call(api.delete(&self.session.child_name(), &DeleteParams::default())).await)
    }

    /// Claims a warm pod, or makes one.
    async fn acquire(&mut self) -> anyhow::Result<Result<(), Problem>> {
        let (operator, session) = (self.operator, self.session.clone());
        let fate = self.upkeep(|upkeep| {
            upkeep.needed_since.get_or_insert_with(Instant::now);
            upkeep.fate.clone()
        });
        let admit = || {
            let terms = self.terms.as_ref().map_err(Clone::clone)?;
            if let Some(refused) = terms.refused.as_ref().filter(|_| session.state().incarnation.is_none()) {
                return Err(refused.clone());
            }
            let image = session.state().image.as_ref().unwrap_or(&terms.template.spec.image);
            let blueprint = operator.blueprint(&terms.template, image, terms.size)?;
            let claim = plan::claim(&session, terms, blueprint.cost, random_id(), fate.as_deref());
            Ok((
                operator.ledger.admit(&operator.cluster, &session, terms, claim, &blueprint.revision)?,
                blueprint,
                terms,
            ))
        };
        let (reservation, blueprint, terms) = match admit() {
            Ok(admitted) => admitted,
            Err(problem) => return Ok(Err(problem)),
        };
        let written = match &reservation.warm {
            Some(pod) => {
                let mut metadata = manifests::claim_metadata(&session, &reservation.claim);
                metadata["resourceVersion"] = json!(pod.version);
                match operator.cluster.pods.patch(&pod.key(), &json!({"metadata": metadata})).await {
                    // The pod changed, perhaps by an earlier attempt at this very write.
                    Err(error) if error.is_conflict() || error.is_not_found() => {
                        operator.cluster.pods.refresh(&pod.key()).await.map(|_| false)
                    }
                    outcome => outcome.map(|_| true),
                }
            }
            None => self.make_pod(terms, &blueprint, &reservation.claim).await,
        };
        if written.as_ref().is_err_and(|error| !error.is_definite()) {
            written?;
            return Ok(Ok(()));
        }
        operator.ledger.release(session.id());
        match written {
            Ok(true) => metrics::CLAIMS
                .with_label_values(&[if reservation.warm.is_some_and(|pod| pod.is_usable()) { "warm" } else { "cold" }])
                .inc(),
            Ok(false) => self.look_within(Duration::from_millis(1)),
            Err(error) => {
                operator.wake_waiting(&reservation.claim.account);
                self.look_within(RETRY_REJECTED);
                return Ok(Err(rejection(&error)));
            }
        }
        Ok(Ok(()))
    }

    /// Says whether it made the pod now.
    async fn make_pod(
        &self,
        terms: &Terms,
        blueprint: &Blueprint,
        claim: &crate::cluster::sandbox::Claim,
    ) -> Result<bool, ApiError> {
        let (cluster, session) = (&self.operator.cluster, &self.session);
        if let Some(volume) = &terms.template.spec.workspace.volume_claim {
            let request = kube::core::Request::new(PersistentVolumeClaim::url_path(&(), Some(session.home())));
            let body = manifests::volume_claim(session, volume, terms.size).to_string().into_bytes();
            match cluster.kubernetes.send::<serde_json::Value>(request.create(&PostParams::default(), body)?).await {
                Err(error) if !error.is_conflict() => return Err(error),
                _ => {}
            }
        }
        let pod = blueprint.session_pod(session, claim, &self.operator.term);
        match cluster.pods.create(session.home(), &pod).await {
            Err(error) if error.is_conflict() => cluster
                .pods
                .refresh(&Key::new(session.home(), pod["metadata"]["name"].as_str().unwrap_or_default()))
                .await
                .map(|_| false),
            outcome => outcome.map(|_| true),
        }
    }

    /// Writes the NetworkPolicy for the session's rules as they are now. Returns the API server's objection, if any.
    async fn grant_egress(&self) -> Result<Option<Problem>, ApiError> {
        let cluster = &self.operator.cluster;
        let now =
            cluster.session(self.session.id()).filter(|now| cluster.is_live(now) && self.status.pod_name.is_some());
        let grants = &now.and_then(|now| cluster.terms(&now).ok()).map(|terms| terms.grants).unwrap_or_default();
        let wanted = manifests::session_policy(&self.session, grants, &self.operator.cluster.fences);
        let (policies, key) =
            (&self.operator.network_policies, Key::new(self.session.home(), &self.session.child_name()));
        match policies.ensure(&key, wanted).await {
            // Earlier rules must not stay in force for it.
            Err(error) if error.code() == Some(422) => {
                policies.ensure(&key, None).await.map(|()| Some(Cause::Invalid.because(format!("egress: {error}"))))
            }
            outcome => outcome.map(|()| None),
        }
    }

    async fn report(&mut self, problem: Option<&Problem>, objection: Option<Problem>) -> Result<(), ApiError> {
        let (session, now) = (self.session.clone(), Timestamp::now());
        let refusal = objection.or_else(|| {
            self.terms.as_ref().map_or_else(|problem| Some(problem.clone()), |terms| terms.refused.clone())
        });
        let unsaved = self.upkeep(|upkeep| upkeep.save_problem.clone());
        let (old, generation) = (session.state(), session.metadata.generation);
        let conditions = [(READY, problem), (ACCEPTED, refusal.as_ref()), (SAVED, unsaved.as_ref())];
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
            note: Some(crate::text::clip(&note, 1000)),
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
