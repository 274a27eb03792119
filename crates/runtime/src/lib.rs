//! What the operator, the gateway and the egress proxy each run on: watch caches of the cluster, certificates,
//! connections to one another, metrics, logs and probes.

pub mod cluster;
pub mod https;
pub mod link;
pub mod metrics;
pub mod pki;
pub mod service;
