//! The chart's pre-delete hook: saves every session's files and removes the sandbox pods, while the parts that can
//! do so are still there. Sessions, stored data and the isolating NetworkPolicy stay.

use std::time::Duration;

use k8s_openapi::api::apps::v1::Deployment;
use kube::{
    Api,
    api::{Patch, PatchParams},
};
use serde_json::json;
use thimble_model::resources::SandboxSession;
use thimble_runtime::cluster::{Cluster, Install, Key, Kubernetes};
use tokio::{task::JoinSet, time::timeout};

use super::statuses::ignore_gone;

const SAVE_PATIENCE: Duration = Duration::from_mins(4);

pub async fn run(install: Install) -> anyhow::Result<()> {
    let (kubernetes, mut tasks) = (Kubernetes::connect().await?, JoinSet::new());
    let cluster = Cluster::watch(kubernetes.clone(), install, &mut tasks).await;
    // From its inspection on, commands may have run in a pod, even if none can now.
    let has_files = |session: &SandboxSession| {
        cluster.is_live(session)
            && cluster
                .pod_of(session)
                .is_some_and(|pod| pod.inspection.is_some() && !pod.ended && !session.is_done_with_pod(&pod.uid))
    };
    let unsaved = || cluster.sessions.all().into_iter().filter(|session| has_files(session));
    let suspend_all = async {
        // A call resumes a session, so this repeats until it finds none awake.
        while unsaved().next().is_some() {
            for session in unsaved().filter(|session| !session.spec.suspended) {
                ignore_gone(
                    cluster.sessions.patch(&Key::of(&session.metadata), &json!({"spec": {"suspended": true}})).await,
                )?;
            }
            tokio::time::sleep(Duration::from_millis(200)).await;
        }
        anyhow::Ok(())
    };
    timeout(SAVE_PATIENCE, suspend_all).await.map_err(|_| {
        anyhow::anyhow!(
            "{} sessions could not be saved; see their Saved condition, or delete them, and try again",
            unsaved().count()
        )
    })??;

    let deployments = Api::<Deployment>::namespaced(kubernetes.client().clone(), &cluster.install.namespace);
    let scale_operator = async |replicas: u32| {
        let (params, patch) = (PatchParams::default(), Patch::Merge(json!({"spec": {"replicas": replicas}})));
        ignore_gone(kubernetes.call(deployments.patch_scale("thimble-operator", &params, &patch)).await)
    };
    scale_operator(0).await?;
    let mut quiet_rounds = 0;
    // The operator refills pools until it has stopped.
    while quiet_rounds < 3 {
        let pods = cluster.pods.all();
        for pod in &pods {
            let session = pod.claim.as_ref().and_then(|claim| cluster.session(&claim.session_uid));
            if session.is_some_and(|session| has_files(&session)) {
                scale_operator(1).await?;
                anyhow::bail!("a session was opened or resumed during the uninstall; stop the backends, and try again");
            }
            cluster.pods.delete(&pod.key(), &pod.uid, Some(1)).await?;
        }
        quiet_rounds = if pods.is_empty() { quiet_rounds + 1 } else { 0 };
        tokio::time::sleep(Duration::from_secs(1)).await;
    }
    Ok(())
}
