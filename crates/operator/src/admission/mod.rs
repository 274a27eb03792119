//! Decides whether a session may have a pod, and which one. It decides for one session at a time, so that quotas are
//! exact and no pod is promised twice. It does no I/O.
//!
//! A tenant uses its claimed pods, and the reservations for claims that are still being written. Two quotas apply: the
//! `quota` of the session's tenant id, and the `totalQuota` of its *account*, which is the SandboxTenant that serves
//! that id and perhaps others.

mod quota;
#[cfg(test)]
mod tests;
mod view;

use std::{
    collections::{HashMap, HashSet},
    sync::Arc,
    time::Duration,
};

use parking_lot::Mutex;
use thimble_model::{
    entitlements::Entitlements,
    resources::{Problem, SandboxSession},
};
use thimble_runtime::cluster::{Key, SandboxPod, sandbox::Claim};

pub use self::quota::{Usage, counted_claims};
use self::{quota::Candidate, view::ClusterView};
use crate::{manifests::session_pod_name, pool::best_warm_pod, queue::Queue};

/// Waiting sessions are woken after this, so that a session which has just lost its pod gets its place back first.
const WAKE_DELAY: Duration = Duration::from_millis(50);

/// By session UID.
type Reservations = HashMap<String, Reservation>;

pub struct Ledger {
    reservations: Mutex<Reservations>,
    /// By account: the sessions that wait for room in a quota.
    waiting: Mutex<HashMap<String, HashSet<Key>>>,
    session_queue: Queue,
}

/// A claim that was admitted and is being written. It is kept until the API server has given a definite answer, so
/// that a retry repeats the same write.
#[derive(Clone)]
pub struct Reservation {
    pub claim: Claim,
    /// The pod to claim. Without one, a pod named `new_pod_name` is to be created.
    pub warm_pod: Option<Arc<SandboxPod>>,
    pub new_pod_name: String,
}

impl Ledger {
    pub fn new(session_queue: Queue) -> Self {
        Self { reservations: Mutex::default(), waiting: Mutex::default(), session_queue }
    }

    /// Reserves room for the claim, and a warm pod of `revision` if one is free.
    pub fn admit(
        &self,
        cluster: &impl ClusterView,
        session: &SandboxSession,
        entitlements: &Entitlements,
        claim: Claim,
        revision: &str,
    ) -> Result<Reservation, Problem> {
        let mut reservations = self.reservations.lock();
        if let Some(earlier) = reservations.get(session.id()) {
            return Ok(earlier.clone());
        }
        let candidate = Candidate { cluster, reservations: &reservations, session, claim: &claim };
        candidate.check_thread()?;

        // The session is listed as waiting before the check, so that room which comes free during it is not missed.
        let key = Key::of(&session.metadata);
        self.waiting.lock().entry(claim.account.clone()).or_default().insert(key.clone());
        candidate.check_quotas(&entitlements.tenant)?;
        self.waiting.lock().entry(claim.account.clone()).or_default().remove(&key);

        let is_reserved = |pod: &SandboxPod| {
            let mut reserved_pods = reservations.values().filter_map(|other| other.warm_pod.as_ref());
            reserved_pods.any(|reserved| reserved.uid == pod.uid)
        };
        let pool = cluster.find_pods(&SandboxPod::in_pool(&Key::of(&entitlements.template.metadata)));
        let warm_pod = best_warm_pod(pool.into_iter().filter(|pod| !is_reserved(pod)), revision);
        let is_free = |name: &str| !cluster.is_pod_name_held(&Key::new(session.namespace_name(), name));
        let reservation = Reservation { claim, warm_pod, new_pod_name: session_pod_name(session, is_free) };
        reservations.insert(session.id().to_owned(), reservation.clone());
        Ok(reservation)
    }

    pub fn release(&self, session_uid: &str) {
        self.reservations.lock().remove(session_uid);
    }

    /// Queues the account's waiting sessions, because room may have come free.
    pub fn wake_waiting(&self, account: &str) {
        let waiting = self.waiting.lock().remove(account).unwrap_or_default();
        for key in waiting {
            self.session_queue.add_after(key, WAKE_DELAY);
        }
    }
}
