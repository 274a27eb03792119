//! The objects that the operator makes, built by functions that need no client.

mod customize;
mod network;
mod pod;

use std::sync::Arc;

use thimble_model::install::ISOLATION;
use thimble_runtime::cluster::{Key, owned_by};

use super::{Operator, queue::Outcome};

pub use self::{
    network::{Policy, ensure_policy, session_policy},
    pod::{Blueprint, MADE_AFTER_POD, PodSettings, Shape, claim_metadata, session_pod_name, volume_claim},
};

/// Writes the policy that isolates every sandbox of a namespace, before any pod and again if it is changed. It has no
/// owner and is not the chart's, so an uninstall leaves it in place.
pub async fn isolate_namespace(operator: Arc<Operator>, Key(namespace, _): Key) -> Outcome {
    let wanted = network::isolation_policy(&operator.cluster.install.namespace);
    ensure_policy(&operator.network_policies, &Key::new(&namespace, ISOLATION), Some(wanted)).await?;
    Ok(None)
}
