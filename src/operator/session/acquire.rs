//! Gets a session its pod.

use std::time::Duration;

use k8s_openapi::api::core::v1::PersistentVolumeClaim;
use kube::{Resource, api::PostParams};
use serde_json::json;
use tokio::time::Instant;

use super::{Pass, plan};
use crate::{
    cluster::{ApiError, Key, sandbox::Claim},
    metrics,
    names::random_id,
    operator::{
        manifests::{self, Blueprint},
        pool::rejection,
    },
    resources::Problem,
    terms::Terms,
};

const RETRY_REJECTED: Duration = Duration::from_secs(5);

impl Pass<'_> {
    /// Claims a warm pod, or makes one.
    pub(super) async fn acquire(&mut self) -> anyhow::Result<Result<(), Problem>> {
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
                let patch = json!({"metadata": manifests::claim_metadata(&session, &reservation.claim)});
                // The pod may have changed, perhaps by an earlier attempt at this very write.
                operator.cluster.pods.patch_unchanged(&pod.key(), &pod.version, patch).await.map(|pod| pod.is_some())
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
    async fn make_pod(&self, terms: &Terms, blueprint: &Blueprint, claim: &Claim) -> Result<bool, ApiError> {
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
}
