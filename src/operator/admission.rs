//! Gives sessions their pods: one decision at a time, so that quotas are exact and no pod is promised twice.
//!
//! What a tenant uses is its claimed pods, and the reservations of claims that are being written.

use std::{
    collections::{HashMap, HashSet},
    sync::Arc,
};

use parking_lot::Mutex;

use crate::{
    cluster::{Cluster, Key, Sandbox, sandbox::Claim},
    resources::{Cause, Problem, Quantity, Quota, SandboxSession},
    terms::{Size, Terms},
};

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
    /// The pod to claim. Without one, a pod is to be made.
    pub warm: Option<Arc<Sandbox>>,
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
        terms: &Terms,
        claim: Claim,
        revision: &str,
    ) -> Result<Reservation, Problem> {
        let mut reservations = self.reservations.lock();
        if let Some(earlier) = reservations.get(session.id()) {
            return Ok(earlier.clone());
        }
        let rivals = cluster.sessions.find(&SandboxSession::of_thread(&session.spec.tenant, &session.spec.thread));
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
        let used = |term: String, shares: &dyn Fn(&Claim) -> bool| {
            let reserved = reservations.values().map(|reservation| &reservation.claim).filter(|other| shares(other));
            let pods = cluster.pods.find(&term);
            let written = counted(cluster, &pods).filter(|other| !reservations.contains_key(&other.session_uid));
            Usage::of(written.chain(reserved).chain([&claim]))
        };
        used(Sandbox::of_tenant(&claim.tenant), &|other| other.tenant == claim.tenant).check(
            terms.tenant.quota(),
            &claim.tenant,
            "quota",
        )?;
        let total = terms.tenant.spec.total_quota;
        if total != Quota::default() {
            used(Sandbox::of_account(&claim.account), &|other| other.account == claim.account).check(
                total,
                &claim.account,
                "totalQuota",
            )?;
        }
        if !cluster.has_started(session) {
            let begun = |other: &&Arc<SandboxSession>| other.id() == session.id() || holds_thread(other);
            let own = cluster.sessions.find(&SandboxSession::of_tenant(&claim.tenant));
            check_lasting(cluster, &own, begun, claim.durable, terms.tenant.quota(), (&claim.tenant, "quota"))?;
            if total.threads.is_some() || total.storage.is_some() && claim.durable {
                let mut all = cluster.sessions.all();
                all.retain(|other| {
                    cluster.tenant(&other.spec.tenant).is_ok_and(|account| Arc::ptr_eq(&account, &terms.tenant))
                });
                check_lasting(cluster, &all, begun, claim.durable, total, (&claim.account, "totalQuota"))?;
            }
        }
        self.waiting.lock().entry(claim.account.clone()).or_default().remove(&key);

        let is_promised = |pod: &Sandbox| {
            reservations.values().any(|other| other.warm.as_ref().is_some_and(|warm| warm.uid == pod.uid))
        };
        let pool = cluster.pods.find(&Sandbox::in_pool(&Key::of(&terms.template.metadata))).into_iter();
        // One that is still starting is further along than a new one would be.
        let warm = pool
            .filter(|pod| pod.revision == revision && !pod.is_leaving() && !is_promised(pod))
            .min_by_key(|pod| (!pod.is_usable(), pod.trouble.is_some(), pod.created_at));
        let reservation = Reservation { claim, warm };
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

/// A pod that is on its way out counts only while its session is about to need another.
pub fn counted<'a>(cluster: &'a Cluster, pods: &'a [Arc<Sandbox>]) -> impl Iterator<Item = &'a Claim> {
    pods.iter().filter_map(|pod| {
        let is_wanted = |claim: &Claim| {
            cluster
                .session(&claim.session_uid)
                .is_some_and(|session| cluster.is_live(&session) && !session.is_resting())
        };
        pod.claim.as_ref().filter(|claim| !pod.is_leaving() || is_wanted(claim))
    })
}

impl Usage {
    pub fn of<'a>(claims: impl Iterator<Item = &'a Claim>) -> Self {
        claims.fold(Self::default(), |sum, claim| Self { sessions: sum.sessions + 1, size: sum.size + claim.cost })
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
        let terms = cluster.terms(session).ok()?;
        Some(terms.template.spec.workspace.volume_claim.as_ref()?.size.unwrap_or(terms.size.disk))
    };
    let claimed =
        || sessions.iter().filter(counts).filter_map(volume).fold(Quantity::default(), |sum, size| sum + size);
    quota
        .storage
        .filter(|&most| has_volume && claimed() > most)
        .map_or(Ok(()), |most| Err(Quota::no_room(tenant, field, "storage", most)))
}
