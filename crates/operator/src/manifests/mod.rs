//! The objects that the operator makes, built by functions that need no client.

mod customize;
mod network;
mod pod;

pub use self::{
    network::{isolation_policy, session_policy},
    pod::{Blueprint, MADE_AFTER_POD, PodSettings, Shape, claim_metadata, session_pod_name, volume_claim},
};
