//! Gives sessions their pods: one decision at a time, so that quotas are exact and no pod is promised twice.
//!
//! What a tenant uses is its claimed pods, and the reservations of claims that are being written.

use std::{
    collections::{HashMap, HashSet},
    sync::Arc,
};

use parking_lot::Mutex;
use thimble_model::{
    entitlements::{Entitlements, Size},
    resources::{Cause, Problem, Quantity, Quota, SandboxSession, SandboxTenant},
};
use thimble_runtime::cluster::{Cluster, Key, SandboxPod, sandbox::Claim};

use super::manifests::session_pod_name;

#[derive(Default)]
pub struct Ledger {
    /// By session UID.
    reservations: Mutex<HashMap<String, Reservation>>,
    /// By SandboxTenant: the sessions that wait for room.
    waiting: Mutex<HashMap<String, HashSet<Key>>>,
}

/// It stays until the write has a definite answer, so that a retry repeats the same write.
#[derive(Clone)]
pub struct Reservation {
    pub claim: Claim,
    /// The pod to claim. Without one, a pod named `pod_name` is to be made.
    pub warm: Option<Arc<SandboxPod>>,
    pub pod_name: String,
}

#[derive(Clone, Copy, Default)]
pub struct Usage {
    pub sessions: u32,
    size: Size,
}

impl Ledger {
    pub fn admit(
        &self,
        cluster: &Cluster,
        session: &SandboxSession,
        terms: &Entitlements,
        claim: Claim,
        revision: &str,
    ) -> Result<Reservation, Problem> {
        let mut reservations = self.reservations.lock();
        if let Some(earlier) = reservations.get(session.id()) {
            return Ok(earlier.clone());
        }
        let rivals = cluster.sessions.find(&session.of_same_thread());
        let holds_thread = |other: &SandboxSession| {
            cluster.is_live(other) && (cluster.has_started(other) || reservations.contains_key(other.id()))
        };
        if let Some(holder) = rivals.iter().find(|other| other.id() != session.id() && holds_thread(other)) {
            return Err(Cause::ThreadInUse
                .because(format!("The session {} already serves this thread.", Key::of(&holder.metadata).1)));
        }

        // Listed first, so that room which comes free during the check is not missed.
        let key = Key::of(&session.metadata);
        self.waiting.lock().entry(claim.account.clone()).or_default().insert(key.clone());
        let check = |term: String, shares: &dyn Fn(&Claim) -> bool, quota, owner: &str, field| {
            let reserved = reservations.values().map(|reservation| &reservation.claim).filter(|other| shares(other));
            let (unwritten, (pods, size)) = (Usage::of(reserved.chain([&claim])), cluster.pods.tally(&term));
            // The tally also has pods that no longer count, so each pod is looked at only where it is too large.
            let at_most = unwritten + Usage { sessions: pods.try_into().unwrap_or(u32::MAX), size };
            at_most.check(quota, owner, field).or_else(|_| {
                let pods = cluster.pods.find(&term);
                let written = counted(cluster, &pods).filter(|other| !reservations.contains_key(&other.session_uid));
                (unwritten + Usage::of(written)).check(quota, owner, field)
            })
        };
        let (quota, total) = (terms.tenant.quota(), terms.tenant.spec.total_quota);
        let (tenant, account) = (&claim.tenant, &claim.account);
        check(SandboxPod::of_tenant(tenant), &|other| other.tenant == *tenant, quota, tenant, "quota")?;
        check(SandboxPod::of_account(account), &|other| other.account == *account, total, account, "totalQuota")?;
        if !cluster.has_started(session) {
            let begun = |other: &&Arc<SandboxSession>| other.id() == session.id() || holds_thread(other);
            let may_exceed = |quota: Quota, sessions: usize| {
                quota.storage.is_some() && claim.durable || quota.threads.is_some_and(|most| sessions > most as usize)
            };
            let own = SandboxSession::of_tenant(tenant);
            if may_exceed(quota, cluster.sessions.count(&own)) {
                check_lasting(cluster, &cluster.sessions.find(&own), begun, claim.durable, quota, (tenant, "quota"))?;
            }
            if may_exceed(total, usize::MAX) {
                let all = sessions_of_account(cluster, &terms.tenant);
                check_lasting(cluster, &all, begun, claim.durable, total, (account, "totalQuota"))?;
            }
        }
        self.waiting.lock().entry(claim.account.clone()).or_default().remove(&key);

        let is_promised = |pod: &SandboxPod| {
            reservations.values().any(|other| other.warm.as_ref().is_some_and(|warm| warm.uid == pod.uid))
        };
        let pool = cluster.pods.find(&SandboxPod::in_pool(&Key::of(&terms.template.metadata))).into_iter();
        // One that is still starting is further along than a new one would be.
        let warm = pool
            .filter(|pod| pod.revision == revision && !pod.is_leaving() && !pod.is_faulty() && !is_promised(pod))
            .min_by_key(|pod| (!pod.is_usable(), pod.start_problem.is_some(), pod.created_at));
        let is_free = |name: &str| !cluster.pods.is_held(&Key::new(session.namespace_name(), name));
        let reservation = Reservation { claim, warm, pod_name: session_pod_name(session, is_free) };
        reservations.insert(session.id().to_owned(), reservation.clone());
        Ok(reservation)
    }

    pub fn release(&self, session_uid: &str) {
        self.reservations.lock().remove(session_uid);
    }

    pub fn take_waiting(&self, account: &str) -> HashSet<Key> {
        self.waiting.lock().remove(account).unwrap_or_default()
    }
}

fn sessions_of_account(cluster: &Cluster, account: &Arc<SandboxTenant>) -> Vec<Arc<SandboxSession>> {
    let (all, mut is_served) = (cluster.sessions.all(), HashMap::new());
    let serves = |id: &&str| cluster.tenant(id).is_ok_and(|found| Arc::ptr_eq(&found, account));
    all.iter().filter(|session| *is_served.entry(&*session.spec.tenant).or_insert_with_key(serves)).cloned().collect()
}

/// A pod that is on its way out counts only while its session is about to need another.
pub fn counted<'a>(cluster: &'a Cluster, pods: &'a [Arc<SandboxPod>]) -> impl Iterator<Item = &'a Claim> {
    pods.iter().filter_map(|pod| {
        let is_wanted = |claim: &Claim| {
            cluster
                .session(&claim.session_uid)
                .is_some_and(|session| cluster.is_live(&session) && !session.is_suspended())
        };
        pod.claim.as_ref().filter(|claim| !pod.is_leaving() || is_wanted(claim))
    })
}

impl std::ops::Add for Usage {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        Self { sessions: self.sessions.saturating_add(other.sessions), size: self.size + other.size }
    }
}

impl Usage {
    pub fn of<'a>(claims: impl Iterator<Item = &'a Claim>) -> Self {
        claims.fold(Self::default(), |sum, claim| sum + Self { sessions: 1, size: claim.cost })
    }

    /// Each limit that is set, with its name and what is used of it.
    fn against(self, quota: Quota) -> impl Iterator<Item = (&'static str, Quantity, Quantity)> {
        let count = |sessions: u32| Quantity::millis(u128::from(sessions) * 1000);
        let limits = [
            ("sessions", count(self.sessions), quota.sessions.map(count)),
            ("cpu", self.size.cpu, quota.cpu),
            ("memory", self.size.memory, quota.memory),
            ("disk", self.size.disk, quota.disk),
        ];
        limits.into_iter().filter_map(|(name, used, limit)| Some((name, used, limit?)))
    }

    fn check(self, quota: Quota, tenant: &str, field: &str) -> Result<(), Problem> {
        let exceeded = self.against(quota).find(|(_, used, limit)| used > limit);
        exceeded.map_or(Ok(()), |(name, _, limit)| Err(Quota::no_room(tenant, field, name, limit)))
    }

    pub fn fullest_share(self, quota: Quota) -> f64 {
        self.against(quota).map(|(_, used, limit)| used.ratio(limit)).fold(0.0, f64::max)
    }
}

/// Checks what a session holds for its whole life, with or without a pod: its object and its volume claim.
fn check_lasting(
    cluster: &Cluster,
    sessions: &[Arc<SandboxSession>],
    counts: impl Fn(&&Arc<SandboxSession>) -> bool + Copy,
    has_volume: bool,
    quota: Quota,
    (tenant, field): (&str, &str),
) -> Result<(), Problem> {
    let exceeds =
        |&most: &u32| sessions.len() > most as usize && sessions.iter().filter(counts).count() > most as usize;
    if let Some(most) = quota.threads.filter(exceeds) {
        return Err(Quota::no_room(tenant, field, "threads", most));
    }
    let volume = |session: &Arc<SandboxSession>| {
        let terms = cluster.entitlements(session).ok()?;
        Some(terms.volume?.size.unwrap_or(terms.size.disk))
    };
    let claimed =
        || sessions.iter().filter(counts).filter_map(volume).fold(Quantity::default(), |sum, size| sum + size);
    quota
        .storage
        .filter(|&most| has_volume && claimed() > most)
        .map_or(Ok(()), |most| Err(Quota::no_room(tenant, field, "storage", most)))
}
