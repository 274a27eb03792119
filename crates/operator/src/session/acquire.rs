//! Gets a session its pod.

use std::time::Duration;

use k8s_openapi::api::core::v1::PersistentVolumeClaim;
use kube::{Api, Resource, ResourceExt, api::PostParams};
use serde_json::json;
use thimble_model::{
    entitlements::Entitlements,
    names::random_id,
    resources::{Cause, Problem},
};
use thimble_runtime::{
    cluster::{ApiError, Key},
    metrics,
};
use tokio::time::Instant;

use super::{
    Pass,
    claim::{self, Past},
};
use crate::{
    admission::Reservation,
    manifests::{self, Blueprint, Shape},
    pool::rejection,
};

const RETRY_REJECTED: Duration = Duration::from_secs(5);

enum Volume {
    AsLeft,
    BeingDeleted,
    Lost,
}

impl Pass<'_> {
    /// Claims a warm pod, or makes one.
    pub(super) async fn acquire(&mut self) -> anyhow::Result<Result<(), Problem>> {
        let (operator, session) = (self.operator, self.session.clone());
        let fate = self.upkeep(|upkeep| {
            upkeep.needed_since.get_or_insert_with(Instant::now);
            upkeep.fate.clone()
        });
        if session.state().incarnation.is_none() {
            // A session keeps its first image, and the first place of its files, for life.
            operator.cluster.refresh_settings(&session).await?;
            self.terms = operator.cluster.entitlements(&session);
        }
        let is_volume_lost = match self.check_volume().await? {
            Volume::AsLeft => false,
            Volume::Lost => true,
            Volume::BeingDeleted => {
                self.look_within(Duration::from_secs(1));
                return Ok(Err(Cause::Starting.because("Waiting for its volume claim, which was deleted, to go.")));
            }
        };
        let admit = || {
            let terms = self.terms.as_ref().map_err(Clone::clone)?;
            if let Some(refused) = terms.refused.as_ref().filter(|_| session.state().incarnation.is_none()) {
                return Err(refused.clone());
            }
            let image = session.state().image.as_ref().unwrap_or(&terms.template.spec.image);
            let shape = Shape { image, size: terms.size, durable: terms.volume.is_some() };
            let blueprint = operator.blueprint(&terms.template, shape)?;
            let past = Past { fate: fate.as_deref(), is_volume_lost };
            let claim = claim::next(&session, terms, blueprint.cost, random_id(), past);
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
            None => self.make_pod(terms, &blueprint, &reservation).await,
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

    /// Whether the volume claim, if the session has had one, still holds its files.
    async fn check_volume(&self) -> Result<Volume, ApiError> {
        let status = self.session.state();
        if status.durable != Some(true) {
            return Ok(Volume::AsLeft);
        }
        let kubernetes = &self.operator.cluster.kubernetes;
        let claims =
            Api::<PersistentVolumeClaim>::namespaced(kubernetes.client().clone(), self.session.namespace_name());
        Ok(match kubernetes.call(claims.get_metadata_opt(&self.session.child_name())).await? {
            Some(found) if found.metadata.deletion_timestamp.is_some() => Volume::BeingDeleted,
            Some(found) if found.annotations().get(manifests::MADE_AFTER_POD) != status.pod_uid.as_ref() => {
                Volume::AsLeft
            }
            _ => Volume::Lost,
        })
    }

    /// Says whether it made the pod now.
    async fn make_pod(
        &self,
        terms: &Entitlements,
        blueprint: &Blueprint,
        reservation: &Reservation,
    ) -> Result<bool, ApiError> {
        let (cluster, session) = (&self.operator.cluster, &self.session);
        if let Some(volume) = &terms.volume {
            let request =
                kube::core::Request::new(PersistentVolumeClaim::url_path(&(), Some(session.namespace_name())));
            let body = manifests::volume_claim(session, volume, terms.size).to_string().into_bytes();
            match cluster.kubernetes.send::<serde_json::Value>(request.create(&PostParams::default(), body)?).await {
                Err(error) if !error.is_conflict() => return Err(error),
                _ => {}
            }
        }
        let pod = blueprint.session_pod(&reservation.pod_name, session, &reservation.claim, &self.operator.term);
        match cluster.pods.create(session.namespace_name(), &pod).await {
            Err(error) if error.is_conflict() => {
                cluster.pods.refresh(&Key::new(session.namespace_name(), &reservation.pod_name)).await.map(|_| false)
            }
            outcome => outcome.map(|_| true),
        }
    }
}
