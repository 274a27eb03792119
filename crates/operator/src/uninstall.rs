//! The chart's pre-delete hook: saves every session's files and removes the sandbox pods, while the parts that can
//! do so are still there. Sessions, stored data and the isolating NetworkPolicy stay.

use std::{sync::Arc, time::Duration};

use k8s_openapi::api::apps::v1::Deployment;
use kube::{
    Api,
    api::{Patch, PatchParams},
};
use serde_json::json;
use thimble_model::resources::SandboxSession;
use thimble_runtime::cluster::{ApiError, Cluster, Install, Key, Kubernetes};
use tokio::{
    task::JoinSet,
    time::{sleep, timeout},
};

use crate::api::ignore_not_found;

const SAVE_TIMEOUT: Duration = Duration::from_mins(4);
/// The operator refills pools until it has stopped, so there must be no pods at this many checks in a row.
const EMPTY_CHECKS: u32 = 3;

pub async fn run(install: Install) -> anyhow::Result<()> {
    let kubernetes = Kubernetes::connect().await?;
    let mut tasks = JoinSet::new();
    let cluster = Cluster::watch(kubernetes, install, &mut tasks).await;
    match timeout(SAVE_TIMEOUT, suspend_all(&cluster)).await {
        Ok(result) => result?,
        Err(_) => anyhow::bail!(
            "{} sessions could not be saved; see their Saved condition, or delete them, and try again",
            unsaved_sessions(&cluster).count()
        ),
    }
    scale_operator(&cluster, 0).await?;
    delete_all_pods(&cluster).await
}

/// Commands may have run in a pod from its inspection on, even if none can now.
fn has_unsaved_files(cluster: &Cluster, session: &SandboxSession) -> bool {
    if !cluster.is_live(session) {
        return false;
    }
    let Some(pod) = cluster.pod_of(session) else { return false };
    pod.inspection.is_some() && !pod.ended && !session.has_final_save_of(&pod.uid)
}

fn unsaved_sessions(cluster: &Cluster) -> impl Iterator<Item = Arc<SandboxSession>> {
    cluster.sessions.all().into_iter().filter(|session| has_unsaved_files(cluster, session))
}

/// A call can resume a session meanwhile, so this repeats until it finds every session saved.
async fn suspend_all(cluster: &Cluster) -> Result<(), ApiError> {
    let patch = json!({"spec": {"suspended": true}});
    while unsaved_sessions(cluster).next().is_some() {
        for session in unsaved_sessions(cluster).filter(|session| !session.spec.suspended) {
            ignore_not_found(cluster.sessions.patch(&Key::of(&session.metadata), &patch).await)?;
        }
        sleep(Duration::from_millis(200)).await;
    }
    Ok(())
}

async fn scale_operator(cluster: &Cluster, replicas: u32) -> Result<(), ApiError> {
    let kubernetes = &cluster.kubernetes;
    let deployments = Api::<Deployment>::namespaced(kubernetes.client().clone(), &cluster.install.namespace);
    let params = PatchParams::default();
    let patch = Patch::Merge(json!({"spec": {"replicas": replicas}}));
    ignore_not_found(kubernetes.call(deployments.patch_scale("thimble-operator", &params, &patch)).await)
}

/// If a pod turns out to have unsaved files, this starts the operator again and fails.
async fn delete_all_pods(cluster: &Cluster) -> anyhow::Result<()> {
    let mut empty_checks = 0;
    while empty_checks < EMPTY_CHECKS {
        let pods = cluster.pods.all();
        for pod in &pods {
            let session = pod.claim.as_ref().and_then(|claim| cluster.session(&claim.session_uid));
            if session.is_some_and(|session| has_unsaved_files(cluster, &session)) {
                scale_operator(cluster, 1).await?;
                anyhow::bail!("a session was opened or resumed during the uninstall; stop the backends, and try again");
            }
            cluster.pods.delete(&pod.key(), &pod.uid, Some(1)).await?;
        }
        empty_checks = if pods.is_empty() { empty_checks + 1 } else { 0 };
        sleep(Duration::from_secs(1)).await;
    }
    Ok(())
}
