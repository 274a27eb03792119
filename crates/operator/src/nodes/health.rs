//! What a node's status means, and when its pods may be given up. It does no I/O.

use std::time::Duration;

use k8s_openapi::{
    api::core::v1::{Node, NodeCondition},
    apimachinery::pkg::apis::meta::v1::ObjectMeta,
};
use serde::Deserialize;
use thimble_runtime::cluster::{Cached, SandboxPod};
use tokio::time::Instant;

/// What the kubelet puts in the Ready condition during a graceful node shutdown.
const SHUTDOWN_MESSAGE: &str = "node is shutting down";
const SILENCE: Duration = Duration::from_secs(10);
/// The default rate of Kubernetes' own evictions.
const BETWEEN_NODES: Duration = Duration::from_secs(10);

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum NodeHealth {
    Ready,
    ShuttingDown,
    NotReady,
}

/// Leaves out the list of images, which is most of a node.
#[derive(kube::Resource, Clone, Debug, Deserialize)]
#[resource(inherit = "Node")]
pub struct SlimNode {
    metadata: ObjectMeta,
    #[serde(default)]
    status: SlimStatus,
}

#[derive(Clone, Debug, Default, Deserialize)]
struct SlimStatus {
    #[serde(default)]
    conditions: Vec<NodeCondition>,
}

impl Cached for NodeHealth {
    type Source = SlimNode;

    fn read(node: SlimNode) -> Result<Self, String> {
        let ready = node.status.conditions.iter().find(|condition| condition.type_ == "Ready");
        let is_shutting_down = |ready: &NodeCondition| ready.message.iter().any(|text| text.contains(SHUTDOWN_MESSAGE));
        Ok(match ready {
            Some(ready) if ready.status == "True" => Self::Ready,
            Some(ready) if is_shutting_down(ready) => Self::ShuttingDown,
            _ => Self::NotReady,
        })
    }
}

/// For how long a pod on a node that is not Ready must be silent before it is given up. `None` is never.
pub fn silence_needed(pod: &SandboxPod) -> Option<Duration> {
    match &pod.claim {
        // Its node may still be writing to the volume, so only Kubernetes can say that the pod is gone.
        Some(claim) if claim.durable => None,
        Some(_) if pod.inspection.is_some() => Some(SILENCE),
        // It holds no work, and must be gone before the node's sessions look for warm pods.
        _ => Some(Duration::ZERO),
    }
}

/// When most nodes seem lost at once, the fault is more likely the operator's own view of them.
pub fn is_cluster_wide_outage(not_ready: usize, all: usize) -> bool {
    not_ready * 2 > all
}

/// Lets the pods of one more node be given up every so often.
#[derive(Default)]
pub struct Pacer {
    /// The nodes that have had their turn, and when.
    admitted: Vec<(String, Instant)>,
}

impl Pacer {
    pub fn admit(&mut self, node: &str, now: Instant) -> bool {
        // A turn lasts until the sessions' pods, which follow the warm ones, have been silent for long enough.
        self.admitted.retain(|(_, at)| now - *at < SILENCE * 3);
        if self.admitted.iter().any(|(name, _)| name == node) {
            return true;
        }
        let is_due = self.admitted.last().is_none_or(|(_, at)| now - *at >= BETWEEN_NODES);
        if is_due {
            self.admitted.push((node.to_owned(), now));
        }
        is_due
    }
}

#[cfg(test)]
mod tests {
    use thimble_model::testing::from_yaml;
    use thimble_runtime::cluster::sandbox::Claim;

    use super::*;
    use crate::testing::usable_pod;

    #[test]
    fn a_node_is_ready_only_if_it_says_so() {
        for (conditions, expected) in [
            ("{type: DiskPressure, status: 'False'}, {type: Ready, status: 'True'}", NodeHealth::Ready),
            ("{type: Ready, status: Unknown, message: Kubelet stopped posting node status.}", NodeHealth::NotReady),
            ("{type: Ready, status: 'False', message: '[PLEG, node is shutting down]'}", NodeHealth::ShuttingDown),
            ("", NodeHealth::NotReady),
        ] {
            let node = from_yaml(&format!("{{metadata: {{name: n}}, status: {{conditions: [{conditions}]}}}}"));
            assert_eq!(NodeHealth::read(node), Ok(expected), "{conditions}");
        }
    }

    #[test]
    fn a_pod_gets_time_if_it_holds_work_and_is_never_given_up_with_a_volume() {
        let claimed = |durable| SandboxPod { claim: Some(Claim { durable, ..Claim::default() }), ..usable_pod("p") };
        for (pod, expected) in [
            (usable_pod("warm"), Some(Duration::ZERO)),
            (SandboxPod { inspection: None, ..claimed(false) }, Some(Duration::ZERO)),
            (claimed(false), Some(SILENCE)),
            (claimed(true), None),
        ] {
            assert_eq!(silence_needed(&pod), expected, "{pod:?}");
        }
    }

    #[test]
    fn nothing_is_given_up_while_more_than_half_of_the_nodes_are_not_ready() {
        let outages =
            [(1, 1), (1, 2), (2, 3), (50, 100), (51, 100)].map(|(lost, all)| is_cluster_wide_outage(lost, all));
        assert_eq!(outages, [true, false, true, false, true]);
    }

    #[test]
    fn one_more_node_has_its_turn_every_ten_seconds() {
        let start = Instant::now();
        let mut pacer = Pacer::default();
        for (node, second, expected) in [
            ("a", 0, true),
            ("b", 1, false),
            ("a", 9, true),
            ("b", 10, true),
            ("c", 19, false),
            ("a", 19, true),
            ("c", 20, true),
        ] {
            assert_eq!(pacer.admit(node, start + Duration::from_secs(second)), expected, "{node} at {second}");
        }
    }
}
