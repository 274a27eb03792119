//! Thimble gives each tenant's agent thread its own sandbox on Kubernetes, and decides what may run there.

mod audit;
pub mod cli;
pub mod client;
mod cluster;
mod egress;
mod gateway;
mod link;
mod metrics;
mod names;
mod operator;
mod pki;
mod resources;
mod service;
mod store;
mod terms;
mod text;
