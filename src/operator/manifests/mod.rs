//! The objects that the operator makes, built by functions that need no client.

mod customize;
mod network;
mod pod;

use std::sync::Arc;

pub use self::{
    network::{ISOLATION, MANAGED, Policy, session_policy},
    pod::{Blueprint, MADE_AFTER_POD, PodSettings, Shape, claim_metadata, session_pod_name, volume_claim},
};
use super::{Operator, queue::Outcome};
use crate::cluster::{Key, owned_by};

/// Writes the policy that isolates every sandbox of a namespace, before any pod and again if it is changed. It has no
/// owner and is not the chart's, so an uninstall leaves it in place.
pub async fn isolate_namespace(operator: Arc<Operator>, Key(namespace, _): Key) -> Outcome {
    let wanted = network::isolation_policy(&operator.cluster.install.namespace);
    operator.network_policies.ensure(&Key::new(&namespace, network::ISOLATION), Some(wanted)).await?;
    Ok(None)
}
