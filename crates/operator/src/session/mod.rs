//! Reconciles a SandboxSession: observes, plans one step, takes it and reports.

mod acquire;
mod claim;
mod plan;
mod report;
mod saving;

use std::{sync::Arc, time::Duration};

use jiff::Timestamp;
use k8s_openapi::api::core::v1::{PersistentVolumeClaim, Secret};
use kube::{Api, Resource, ResourceExt, api::DeleteParams};
use thimble_model::{
    entitlements::Entitlements,
    resources::{Cause, Phase, Problem, SandboxSession, SandboxSessionStatus},
};
use thimble_runtime::cluster::{ApiError, Key, SandboxPod};

use self::plan::Step;
use super::{
    Operator, manifests,
    queue::Outcome,
    statuses::{ignore_gone, report_unreadable},
};

pub use self::{plan::needs_evacuation, saving::Upkeep};

/// How long an expired session that the API made stays, to tell callers why it is refused.
const KEEP_EXPIRED: Duration = Duration::from_mins(10);
/// The gateway does not wait for the status, and writing it would compete with the first command.
const STATUS_AFTER_CLAIM: Duration = Duration::from_millis(15);

/// One reconcile of one session.
struct Pass<'a> {
    operator: &'a Operator,
    session: Arc<SandboxSession>,
    terms: Result<Entitlements, Problem>,
    /// What the status will be.
    status: SandboxSessionStatus,
    /// What its `Saved` condition will say.
    save_problem: Option<Problem>,
    look_again_in: Duration,
}

pub async fn reconcile(operator: Arc<Operator>, key: Key) -> Outcome {
    let cluster = &operator.cluster;
    let is_unreadable = report_unreadable(&cluster.sessions, &key).await?;
    let Some(session) = cluster.sessions.get(&key) else { return Ok(None) };
    let (pod, now, expires_at) = (cluster.pod_of(&session), Timestamp::now(), cluster.expiry(&session));
    let step = plan::plan(&session, pod.as_deref(), expires_at, now);
    let mut pass = Pass {
        operator: &operator,
        terms: cluster.entitlements(&session),
        status: SandboxSessionStatus { expires_at: Some(expires_at), ..session.state().clone() },
        save_problem: session.save_problem(),
        look_again_in: expires_at.duration_since(now).try_into().unwrap_or(KEEP_EXPIRED),
        session,
    };
    if step != Step::Expire && is_unreadable {
        pass.grant_egress().await?;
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
    let reported = async {
        let refusal = pass.grant_egress().await?;
        pass.report(problem.as_ref(), refusal).await
    };
    if let Err(error) = reported.await {
        // A checkpoint that is not in the status was not taken.
        pass.upkeep(Upkeep::forget_checkpoint);
        return Err(error.into());
    }
    Ok(Some(pass.look_again_in))
}

impl Drop for Pass<'_> {
    /// The session may have closed during the pass, which then made its entry again.
    fn drop(&mut self) {
        if self.operator.cluster.session(self.session.id()).is_none() {
            self.operator.upkeep.lock().remove(self.session.id());
        }
    }
}

impl Pass<'_> {
    fn look_within(&mut self, delay: Duration) {
        self.look_again_in = self.look_again_in.min(delay);
    }

    fn upkeep<T>(&self, change: impl FnOnce(&mut Upkeep) -> T) -> T {
        change(self.operator.upkeep.lock().entry(self.session.id().to_owned()).or_default())
    }

    fn note_pod(&mut self, pod: Option<&SandboxPod>) {
        self.status.pod_name = pod.map(|pod| pod.name.clone());
        let Some((pod, claim)) = pod.and_then(|pod| Some((pod, pod.claim.as_ref()?))) else { return };
        self.operator.ledger.release(self.session.id());
        self.status.template = Some(pod.template.clone());
        if pod.is_leaving() {
            self.upkeep(|upkeep| upkeep.fate = pod.end_message.clone().or(upkeep.fate.take()));
        }
        // From its inspection on, commands may have run in it.
        if pod.inspection.is_some() && self.status.pod_uid.as_ref() != Some(&pod.uid) {
            self.status.pod_uid = Some(pod.uid.clone());
            self.status.image = Some(claim.image.clone());
            self.status.incarnation = Some(claim.incarnation.clone());
            self.status.durable = claim.durable.then_some(true);
            self.status.loss = claim.loss.clone().or(self.status.loss.take());
            self.status.notices = Some(claim.notices()).filter(|notices| !notices.is_empty());
            self.status.filling = (claim.durable && claim.origin.is_some()).then_some(true);
            self.status.suspending = None;
            self.save_problem = None;
        }
    }

    async fn expire(&mut self, pod: Option<&SandboxPod>, expired_at: Timestamp) -> anyhow::Result<Problem> {
        let (operator, session) = (self.operator, self.session.clone());
        operator.ledger.release(session.id());
        if let Some(pod) = pod {
            operator.delete_pod(pod).await?;
        }
        if session.state().phase != Phase::Expired {
            self.delete_child::<Secret>().await?;
            self.delete_child::<PersistentVolumeClaim>().await?;
            for approval in
                operator.approvals.find(&thimble_model::resources::SandboxApproval::of_session(session.id()))
            {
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
        let api = Api::<K>::namespaced(kubernetes.client().clone(), self.session.namespace_name());
        ignore_gone(kubernetes.call(api.delete(&self.session.child_name(), &DeleteParams::default())).await)
    }

    /// Writes the NetworkPolicy for the session's rules as they are now. Returns the API server's objection, if any.
    async fn grant_egress(&self) -> Result<Option<Problem>, ApiError> {
        let cluster = &self.operator.cluster;
        let now =
            cluster.session(self.session.id()).filter(|now| cluster.is_live(now) && self.status.pod_name.is_some());
        let grants = &now.and_then(|now| cluster.entitlements(&now).ok()).map(|terms| terms.grants).unwrap_or_default();
        let wanted = manifests::session_policy(&self.session, grants, &self.operator.cluster.protected);
        let (policies, key) =
            (&self.operator.network_policies, Key::new(self.session.namespace_name(), &self.session.child_name()));
        match manifests::ensure_policy(policies, &key, wanted).await {
            // Earlier rules must not stay in force for it.
            Err(error) if error.code() == Some(422) => manifests::ensure_policy(policies, &key, None)
                .await
                .map(|()| Some(Cause::Invalid.because(format!("egress: {error}")))),
            outcome => outcome.map(|()| None),
        }
    }
}
