//! Moves sessions off a node that has died or is shutting down. `health` holds the decisions.
//!
//! Kubernetes would take over five minutes to evict a dead node's pods, and then leave them terminating.

mod health;

use std::{collections::HashMap, net::SocketAddr, sync::Arc, time::Duration};

use futures::{StreamExt, stream};
use parking_lot::Mutex;
use serde_json::json;
use thimble_model::install::{annotation, label};
use thimble_proto::{
    internal::{Empty, daemon_service_client::DaemonServiceClient},
    pod::DAEMON_PORT,
};
use thimble_runtime::{
    cluster::{ApiError, Cache, Key, SandboxPod},
    link::Dialer,
};
use tokio::{
    net::TcpStream,
    time::{Instant, timeout},
};

pub use self::health::NodeHealth;
use self::health::{Pacer, is_cluster_wide_outage, silence_needed};
use crate::{
    api::ignore_not_found,
    queue::{Outcome, Reconciler},
};

const CHECK_INTERVAL: Duration = Duration::from_secs(1);
const PROBE_TIMEOUT: Duration = Duration::from_secs(2);
const PROBES_AT_ONCE: usize = 128;

pub struct NodeReconciler {
    nodes: Arc<Cache<NodeHealth>>,
    pods: Arc<Cache<SandboxPod>>,
    dialer: Dialer,
    /// By node name and then by pod UID, since when the pod has not answered.
    silent_since: Mutex<HashMap<String, HashMap<String, Instant>>>,
    pacer: Mutex<Pacer>,
}

impl Reconciler for NodeReconciler {
    const KIND: &'static str = "node";

    async fn reconcile(&self, key: &Key) -> Outcome {
        let name = &key.1;
        let earlier = self.silent_since.lock().remove(name).unwrap_or_default();
        // Kubernetes itself removes the pods of a node that was deleted.
        let Some(health) = self.nodes.get(key).filter(|health| **health != NodeHealth::Ready) else { return Ok(None) };
        let pods = self.pods.find(&SandboxPod::on_node(name));
        if *health == NodeHealth::ShuttingDown {
            self.drain(&pods).await?;
        }
        let probed_at = Instant::now();
        let mut silent_since = HashMap::new();
        let mut lost = Vec::new();
        for pod in self.silent_among(pods).await {
            let since = earlier.get(&pod.uid).copied().unwrap_or(probed_at);
            silent_since.insert(pod.uid.clone(), since);
            if silence_needed(&pod).is_some_and(|needed| since.elapsed() >= needed) {
                lost.push(pod);
            }
        }
        self.silent_since.lock().insert(name.clone(), silent_since);
        if !lost.is_empty() && self.may_abandon_pods_of(key) {
            for pod in lost {
                tracing::warn!(pod = pod.name, node = name, "giving up a pod whose node is lost");
                abandon(&self.pods, &pod).await?;
            }
        }
        Ok(Some(CHECK_INTERVAL))
    }
}

impl NodeReconciler {
    pub fn new(nodes: Arc<Cache<NodeHealth>>, pods: Arc<Cache<SandboxPod>>, dialer: Dialer) -> Self {
        Self { nodes, pods, dialer, silent_since: Mutex::default(), pacer: Mutex::default() }
    }

    /// The kubelet sends the pods SIGTERM, which the daemon must ignore, and does not delete them. Deleting them has
    /// their files saved and moved, as in a drain.
    async fn drain(&self, pods: &[Arc<SandboxPod>]) -> Result<(), ApiError> {
        for pod in pods.iter().filter(|pod| pod.deleted_at.is_none()) {
            self.pods.delete(&pod.key(), &pod.uid, None).await?;
        }
        Ok(())
    }

    async fn silent_among(&self, pods: Vec<Arc<SandboxPod>>) -> Vec<Arc<SandboxPod>> {
        let mut probes = Vec::new();
        for pod in pods {
            probes.push(async move { (!self.answers(&pod).await).then_some(pod) });
        }
        let silent: Vec<_> = stream::iter(probes).buffer_unordered(PROBES_AT_ONCE).collect().await;
        silent.into_iter().flatten().collect()
    }

    /// A refused connection counts as an answer: the node is there, with the files, and only the daemon is restarting.
    async fn answers(&self, pod: &SandboxPod) -> bool {
        let Some(inspection) = &pod.inspection else { return false };
        let probe = async {
            let connected = TcpStream::connect(SocketAddr::new(inspection.address, DAEMON_PORT)).await;
            if let Err(error) = connected {
                return error.kind() == std::io::ErrorKind::ConnectionRefused;
            }
            // The kernel of a node that hangs still accepts connections. Any certificate will do, as a daemon that has
            // restarted cannot be inspected again while its kubelet is away.
            let mut daemon = DaemonServiceClient::new(self.dialer.daemon(inspection.address, Arc::default()));
            daemon.hello(Empty {}).await.is_ok_and(|hello| hello.get_ref().pod_uid == pod.uid)
        };
        timeout(PROBE_TIMEOUT, probe).await.unwrap_or(false)
    }

    fn may_abandon_pods_of(&self, node: &Key) -> bool {
        let is_still_lost = self.nodes.get(node).is_some_and(|health| *health != NodeHealth::Ready);
        let all = self.nodes.all();
        let not_ready = all.iter().filter(|health| ***health != NodeHealth::Ready).count();
        is_still_lost
            && !is_cluster_wide_outage(not_ready, all.len())
            && self.pacer.lock().admit(&node.1, Instant::now())
    }
}

/// Has every part take the pod for gone. It is not deleted by force: should its node come back, a pod with no object
/// would run on without its NetworkPolicy until the kubelet had stopped it.
pub async fn abandon(pods: &Cache<SandboxPod>, pod: &SandboxPod) -> Result<(), ApiError> {
    // First, because nothing looks at the pod again once it has the annotation.
    pods.delete(&pod.key(), &pod.uid, Some(1)).await?;
    let patch = json!({"metadata": {
        "uid": pod.uid,
        "annotations": {annotation::ABANDONED: "true"},
        // Its session's direct egress is then closed to it.
        "labels": {label::SESSION: null, label::SESSION_UID: null},
    }});
    ignore_not_found(pods.patch(&pod.key(), &patch).await)
}
