//! What admission reads of the cluster. The caches answer in production, and plain lists in tests.
//!
//! It is a trait rather than a snapshot because a snapshot would copy all of a tenant's sessions and pods for every
//! claim, where a count from an index usually settles the matter.

use std::{collections::HashMap, sync::Arc};

use thimble_model::{
    entitlements::Size,
    resources::{Quantity, SandboxSession, SandboxTenant},
};
use thimble_runtime::cluster::{Cluster, Key, SandboxPod};

/// An `index_term` is one of the terms by which the caches find objects, such as `SandboxPod::of_tenant(id)`.
pub trait ClusterView {
    fn find_sessions(&self, index_term: &str) -> Vec<Arc<SandboxSession>>;

    fn count_sessions(&self, index_term: &str) -> usize;

    /// The sessions of every tenant id that the SandboxTenant serves.
    fn sessions_of_account(&self, account: &Arc<SandboxTenant>) -> Vec<Arc<SandboxSession>>;

    /// Whether its TTL has yet to end.
    fn is_live(&self, session: &SandboxSession) -> bool;

    /// Whether it has a pod, or has ever had one.
    fn has_started(&self, session: &SandboxSession) -> bool;

    /// The size of its volume claim, if its files are on one.
    fn volume_size(&self, session: &SandboxSession) -> Option<Quantity>;

    fn find_pods(&self, index_term: &str) -> Vec<Arc<SandboxPod>>;

    /// The number of those pods, and the sum of their claims' costs.
    fn tally_pods(&self, index_term: &str) -> (usize, Size);

    /// Whether a finalizer keeps a deleted pod of this name in existence.
    fn is_pod_name_held(&self, key: &Key) -> bool;
}

impl ClusterView for Cluster {
    fn find_sessions(&self, index_term: &str) -> Vec<Arc<SandboxSession>> {
        self.sessions.find(index_term)
    }

    fn count_sessions(&self, index_term: &str) -> usize {
        self.sessions.count(index_term)
    }

    fn sessions_of_account(&self, account: &Arc<SandboxTenant>) -> Vec<Arc<SandboxSession>> {
        let all = self.sessions.all();
        // Finding an id's SandboxTenant tries every prefix of the id, so it is done once for each.
        let mut is_served_by_id = HashMap::new();
        let mut sessions = Vec::new();
        for session in &all {
            let id: &str = &session.spec.tenant;
            let is_served = || self.tenant(id).is_ok_and(|found| Arc::ptr_eq(&found, account));
            if *is_served_by_id.entry(id).or_insert_with(is_served) {
                sessions.push(session.clone());
            }
        }
        sessions
    }

    fn is_live(&self, session: &SandboxSession) -> bool {
        Cluster::is_live(self, session)
    }

    fn has_started(&self, session: &SandboxSession) -> bool {
        Cluster::has_started(self, session)
    }

    fn volume_size(&self, session: &SandboxSession) -> Option<Quantity> {
        let entitlements = self.entitlements(session).ok()?;
        Some(entitlements.volume?.size.unwrap_or(entitlements.size.disk))
    }

    fn find_pods(&self, index_term: &str) -> Vec<Arc<SandboxPod>> {
        self.pods.find(index_term)
    }

    fn tally_pods(&self, index_term: &str) -> (usize, Size) {
        self.pods.tally(index_term)
    }

    fn is_pod_name_held(&self, key: &Key) -> bool {
        self.pods.is_held(key)
    }
}
