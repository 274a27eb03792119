//! Gets a session its pod, by claiming a warm one or creating one.

use std::{sync::Arc, time::Duration};

use k8s_openapi::api::core::v1::PersistentVolumeClaim;
use kube::{Api, Resource, ResourceExt, api::PostParams, core::Request};
use serde_json::{Value, json};
use thimble_model::{
    entitlements::Entitlements,
    names::random_id,
    resources::{Cause, Problem, SandboxSession},
};
use thimble_runtime::{
    cluster::{ApiError, Cluster, Key, SandboxPod},
    metrics,
};
use tokio::time::Instant;

use super::{
    claim::{self, History},
    pass::Pass,
};
use crate::{
    admission::{Ledger, Reservation},
    api::pod_rejection,
    manifests::{self, Blueprint, PodSettings, Shape},
};

const RETRY_AFTER_CONFLICT: Duration = Duration::from_millis(1);
const RETRY_AFTER_REJECTION: Duration = Duration::from_secs(5);
const VOLUME_POLL_INTERVAL: Duration = Duration::from_secs(1);

pub struct PodAcquirer {
    pub cluster: Arc<Cluster>,
    pub ledger: Arc<Ledger>,
    pub pod_settings: PodSettings,
    pub term: String,
}

pub enum Acquisition {
    /// The claim was written, or met a conflict and is about to be tried again.
    UnderWay,
    Blocked(Problem),
}

#[derive(PartialEq)]
enum Volume {
    /// It holds the files that the last pod left, or the session has never had one.
    Intact,
    BeingDeleted,
    /// It is gone, or was created again after the last pod.
    Lost,
}

struct Admitted<'a> {
    entitlements: &'a Entitlements,
    blueprint: Blueprint,
    reservation: Reservation,
}

impl PodAcquirer {
    pub(super) async fn acquire(&self, pass: &mut Pass<'_>) -> Result<Acquisition, ApiError> {
        let session = pass.session.clone();
        let pod_end_message = pass.with_memory(|memory| {
            memory.needs_pod_since.get_or_insert_with(Instant::now);
            memory.pod_end_message.clone()
        });
        if is_first_pod(&session) {
            // A session keeps its first image and its first kind of storage for life, so these must not be stale.
            self.cluster.refresh_settings(&session).await?;
            pass.entitlements = self.cluster.entitlements(&session);
        }
        let volume = self.check_volume(&session).await?;
        if volume == Volume::BeingDeleted {
            pass.requeue_within(VOLUME_POLL_INTERVAL);
            let problem = Cause::Starting.because("Waiting for its volume claim, which was deleted, to go.");
            return Ok(Acquisition::Blocked(problem));
        }
        let history = History { pod_end_message: pod_end_message.as_deref(), is_volume_lost: volume == Volume::Lost };
        let admitted = match self.admit(pass, history) {
            Ok(admitted) => admitted,
            Err(problem) => return Ok(Acquisition::Blocked(problem)),
        };
        let policy = manifests::session_policy(&session, &admitted.entitlements.grants, &self.cluster.protected);
        let metadata = manifests::claim_metadata(&session, &admitted.reservation.claim, policy.is_some());
        let written = match &admitted.reservation.warm_pod {
            Some(pod) => self.claim_warm_pod(pod, &metadata).await,
            None => self.create_pod(&session, &admitted, &metadata).await,
        };
        let reservation = admitted.reservation;
        match written {
            Ok(true) => {
                self.ledger.release(session.id());
                let start = if reservation.warm_pod.is_some_and(|pod| pod.is_usable()) { "warm" } else { "cold" };
                metrics::CLAIMS.with_label_values(&[start]).inc();
                Ok(Acquisition::UnderWay)
            }
            Ok(false) => {
                self.ledger.release(session.id());
                pass.requeue_within(RETRY_AFTER_CONFLICT);
                Ok(Acquisition::UnderWay)
            }
            Err(error) if error.is_definite_failure() => {
                self.ledger.release(session.id());
                self.ledger.wake_waiting(&reservation.claim.account);
                pass.requeue_within(RETRY_AFTER_REJECTION);
                Ok(Acquisition::Blocked(pod_rejection(&error)))
            }
            // The write may have happened. The reservation stays, so that the retry repeats the same write.
            Err(error) => Err(error),
        }
    }

    async fn check_volume(&self, session: &SandboxSession) -> Result<Volume, ApiError> {
        let status = session.state();
        // A session from a backup has had no volume yet.
        let is_restored = status.filling.is_some() && status.saved.is_some() && status.restored_from.is_some();
        if status.durable != Some(true) || is_restored {
            return Ok(Volume::Intact);
        }
        let kubernetes = &self.cluster.kubernetes;
        let api = Api::<PersistentVolumeClaim>::namespaced(kubernetes.client().clone(), session.namespace_name());
        let Some(volume) = kubernetes.call(api.get_metadata_opt(&session.owned_object_name())).await? else {
            return Ok(Volume::Lost);
        };
        if volume.metadata.deletion_timestamp.is_some() {
            return Ok(Volume::BeingDeleted);
        }
        let is_newer_than_last_pod = volume.annotations().get(manifests::MADE_AFTER_POD) == status.pod_uid.as_ref();
        Ok(if is_newer_than_last_pod { Volume::Lost } else { Volume::Intact })
    }

    fn admit<'a>(&self, pass: &'a Pass<'_>, history: History<'_>) -> Result<Admitted<'a>, Problem> {
        let cluster = &*self.cluster;
        let session = &pass.session;
        let entitlements = pass.entitlements.as_ref().map_err(Clone::clone)?;
        // A session that has started goes on without what it is refused.
        if is_first_pod(session)
            && let Some(refused) = &entitlements.refused
        {
            return Err(refused.clone());
        }
        let template = &entitlements.template;
        let shape = Shape {
            image: session.state().image.as_ref().unwrap_or(&template.spec.image),
            size: entitlements.size,
            durable: entitlements.volume.is_some(),
        };
        let blueprint =
            Blueprint::new(template, shape, &self.pod_settings, &cluster.protected, cluster.egress_address)?;
        let claim = claim::next(session, entitlements, blueprint.cost, random_id(), history);
        let reservation = self.ledger.admit(cluster, session, entitlements, claim, &blueprint.revision)?;
        Ok(Admitted { entitlements, blueprint, reservation })
    }

    /// False if the pod has changed since it was reserved, perhaps by an earlier attempt at this very write.
    async fn claim_warm_pod(&self, pod: &SandboxPod, metadata: &Value) -> Result<bool, ApiError> {
        let patch = json!({"metadata": metadata});
        let patched = self.cluster.pods.patch_unchanged(&pod.key(), &pod.version, patch).await?;
        Ok(patched.is_some())
    }

    /// False if a pod of that name exists already. The cache then has it.
    async fn create_pod(
        &self,
        session: &SandboxSession,
        admitted: &Admitted<'_>,
        metadata: &Value,
    ) -> Result<bool, ApiError> {
        let Admitted { entitlements, blueprint, reservation } = admitted;
        let namespace = session.namespace_name();
        if let Some(volume) = &entitlements.volume {
            self.ensure_volume_claim(namespace, &manifests::volume_claim(session, volume, entitlements.size)).await?;
        }
        let pod = blueprint.session_pod(&reservation.new_pod_name, session, metadata, &self.term);
        match self.cluster.pods.create(namespace, &pod).await {
            Ok(_) => Ok(true),
            Err(error) if error.is_conflict() => {
                self.cluster.pods.refresh(&Key::new(namespace, &reservation.new_pod_name)).await?;
                Ok(false)
            }
            Err(error) => Err(error),
        }
    }

    async fn ensure_volume_claim(&self, namespace: &str, manifest: &Value) -> Result<(), ApiError> {
        let path = PersistentVolumeClaim::url_path(&(), Some(namespace));
        let request = Request::new(path).create(&PostParams::default(), manifest.to_string().into_bytes())?;
        match self.cluster.kubernetes.send::<Value>(request).await {
            Err(error) if !error.is_conflict() => Err(error),
            _ => Ok(()),
        }
    }
}

fn is_first_pod(session: &SandboxSession) -> bool {
    session.state().incarnation.is_none()
}
