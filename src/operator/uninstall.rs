//! The chart's pre-delete hook: saves every session's files and removes the sandbox pods, while the parts that can
//! do so are still there. Sessions, stored data and the isolating NetworkPolicy stay.

use std::time::Duration;

use k8s_openapi::api::apps::v1::Deployment;
use kube::{
    Api,
    api::{Patch, PatchParams},
};
use serde_json::json;
use tokio::{task::JoinSet, time::timeout};

use super::statuses::ignore_gone;
use crate::{
    cluster::{Cluster, Install, Key, Kubernetes},
    resources::Phase,
};

const SAVE_PATIENCE: Duration = Duration::from_mins(4);

pub async fn run(install: Install) -> anyhow::Result<()> {
    let (kubernetes, mut tasks) = (Kubernetes::connect().await?, JoinSet::new());
    let cluster = Cluster::watch(kubernetes.clone(), install, &mut tasks).await;
    let unsaved = || {
        cluster.sessions.all().into_iter().filter(|session| {
            session.state().pod_uid.is_some()
                && session.final_save().is_none()
                && cluster.pod_of(session).is_some_and(|pod| pod.is_usable())
        })
    };
    let suspend_all = async {
        // A call resumes a session, so this repeats until it finds none awake.
        while unsaved().next().is_some() {
            for session in
                unsaved().filter(|session| !session.spec.suspended && session.state().phase != Phase::Expired)
            {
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
    let (params, none) = (PatchParams::default(), Patch::Merge(json!({"spec": {"replicas": 0}})));
    ignore_gone(kubernetes.call(deployments.patch_scale("thimble-operator", &params, &none)).await)?;
    let mut quiet_rounds = 0;
    // The operator refills pools until it has stopped.
    while quiet_rounds < 3 {
        let pods = cluster.pods.all();
        for pod in &pods {
            cluster.pods.delete(&pod.key(), &pod.uid, Some(1)).await?;
        }
        quiet_rounds = if pods.is_empty() { quiet_rounds + 1 } else { 0 };
        tokio::time::sleep(Duration::from_secs(1)).await;
    }
    Ok(())
}
