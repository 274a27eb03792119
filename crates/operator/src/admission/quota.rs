//! Counts what tenants use, and checks one more claim against their quotas.

use std::sync::Arc;

use thimble_model::{
    entitlements::Size,
    resources::{Cause, Problem, Quantity, Quota, SandboxSession, SandboxTenant},
};
use thimble_runtime::cluster::{Key, SandboxPod, sandbox::Claim};

use super::{Reservations, view::ClusterView};

/// A session that asks for a pod, and everything that the answer depends on.
pub struct Candidate<'a, V> {
    pub cluster: &'a V,
    pub reservations: &'a Reservations,
    pub session: &'a SandboxSession,
    pub claim: &'a Claim,
}

/// A quota, with the names by which a refusal refers to it.
struct NamedQuota<'a> {
    limits: Quota,
    /// A tenant id, or an account.
    owner: &'a str,
    /// The field of the SandboxTenant that sets it.
    field: &'static str,
}

impl<V: ClusterView> Candidate<'_, V> {
    /// A thread has one active session.
    pub fn check_thread(&self) -> Result<(), Problem> {
        let same_thread = self.cluster.find_sessions(&self.session.thread_index_term());
        let holder = same_thread.iter().find(|other| other.id() != self.session.id() && self.is_active(other));
        let Some(holder) = holder else { return Ok(()) };
        let Key(_, name) = Key::of(&holder.metadata);
        Err(Cause::ThreadInUse.because(format!("The session {name} already serves this thread.")))
    }

    pub fn check_quotas(&self, account: &Arc<SandboxTenant>) -> Result<(), Problem> {
        let claim = self.claim;
        let own = NamedQuota { limits: account.quota(), owner: &claim.tenant, field: "quota" };
        let total = NamedQuota { limits: account.spec.total_quota, owner: &claim.account, field: "totalQuota" };
        self.check_pods(&own, &SandboxPod::of_tenant(&claim.tenant), |other| other.tenant == claim.tenant)?;
        self.check_pods(&total, &SandboxPod::of_account(&claim.account), |other| other.account == claim.account)?;

        // A session holds its thread and its volume claim for life, so they are checked only when it starts.
        if self.cluster.has_started(self.session) {
            return Ok(());
        }
        // Listing sessions is slow for a large tenant, so it is done only if a limit could be exceeded.
        let needs_storage = |quota: &NamedQuota<'_>| claim.durable && quota.limits.storage.is_some();
        let of_tenant = SandboxSession::of_tenant(&claim.tenant);
        let session_count = self.cluster.count_sessions(&of_tenant);
        if needs_storage(&own) || own.limits.threads.is_some_and(|limit| session_count > limit as usize) {
            self.check_threads_and_storage(&own, &self.cluster.find_sessions(&of_tenant))?;
        }
        if needs_storage(&total) || total.limits.threads.is_some() {
            self.check_threads_and_storage(&total, &self.cluster.sessions_of_account(account))?;
        }
        Ok(())
    }

    /// Whether the session has started or been admitted, and has not expired.
    fn is_active(&self, session: &SandboxSession) -> bool {
        self.cluster.is_live(session)
            && (self.cluster.has_started(session) || self.reservations.contains_key(session.id()))
    }

    /// Checks the limits on sessions, CPU, memory and disk. `index_term` selects the pods that are under the quota, and
    /// `is_under_quota` the reservations.
    fn check_pods(
        &self,
        quota: &NamedQuota<'_>,
        index_term: &str,
        is_under_quota: impl Fn(&Claim) -> bool,
    ) -> Result<(), Problem> {
        let reserved = self.reservations.values().map(|other| &other.claim).filter(|other| is_under_quota(other));
        let unwritten = Usage::of(reserved.chain([self.claim]));

        // The tally is cheap, but includes pods that no longer count. If even that fits, no pod need be looked at.
        let (count, size) = self.cluster.tally_pods(index_term);
        let upper_bound = unwritten + Usage { sessions: count.try_into().unwrap_or(u32::MAX), size };
        if quota.check(upper_bound).is_ok() {
            return Ok(());
        }
        let pods = self.cluster.find_pods(index_term);
        // A claim that has just been written may still have its reservation, and must not count twice.
        let written =
            counted_claims(self.cluster, &pods).filter(|other| !self.reservations.contains_key(&other.session_uid));
        quota.check(unwritten + Usage::of(written))
    }

    fn check_threads_and_storage(
        &self,
        quota: &NamedQuota<'_>,
        sessions: &[Arc<SandboxSession>],
    ) -> Result<(), Problem> {
        let counted = || sessions.iter().filter(|other| other.id() == self.session.id() || self.is_active(other));
        if let Some(limit) = quota.limits.threads
            && sessions.len() > limit as usize
            && counted().count() > limit as usize
        {
            return Err(quota.refusal("threads", limit));
        }
        if let Some(limit) = quota.limits.storage
            && self.claim.durable
        {
            let volumes = counted().filter_map(|session| self.cluster.volume_size(session));
            if volumes.fold(Quantity::default(), |sum, size| sum + size) > limit {
                return Err(quota.refusal("storage", limit));
            }
        }
        Ok(())
    }
}

impl NamedQuota<'_> {
    fn check(&self, usage: Usage) -> Result<(), Problem> {
        match usage.against(self.limits).find(|resource| resource.used > resource.limit) {
            Some(exceeded) => Err(self.refusal(exceeded.name, exceeded.limit)),
            None => Ok(()),
        }
    }

    fn refusal(&self, resource: &str, limit: impl std::fmt::Display) -> Problem {
        Quota::exceeded_problem(self.owner, self.field, resource, limit)
    }
}

/// The claims of these pods that count against quotas. A pod that has ended or is being deleted counts only if its
/// session is about to need another, which keeps the session's place for it.
pub fn counted_claims<'a>(
    cluster: &'a impl ClusterView,
    pods: &'a [Arc<SandboxPod>],
) -> impl Iterator<Item = &'a Claim> {
    let needs_another_pod = |claim: &Claim| {
        let session = cluster.find_sessions(&SandboxSession::with_uid(&claim.session_uid)).pop();
        session.is_some_and(|session| cluster.is_live(&session) && !session.is_suspended())
    };
    pods.iter().filter_map(move |pod| {
        pod.claim.as_ref().filter(|claim| !pod.is_terminating_or_ended() || needs_another_pod(claim))
    })
}

/// What a set of claims uses together.
#[derive(Clone, Copy, Default)]
pub struct Usage {
    pub sessions: u32,
    size: Size,
}

struct LimitedResource {
    name: &'static str,
    used: Quantity,
    limit: Quantity,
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

    /// The highest ratio of use to limit among the resources that the quota limits.
    pub fn fullest_share(self, quota: Quota) -> f64 {
        self.against(quota).map(|resource| resource.used.ratio(resource.limit)).fold(0.0, f64::max)
    }

    /// Each resource that the quota sets a limit on.
    fn against(self, quota: Quota) -> impl Iterator<Item = LimitedResource> {
        let as_quantity = |sessions: u32| Quantity::millis(u128::from(sessions) * 1000);
        let resources = [
            ("sessions", as_quantity(self.sessions), quota.sessions.map(as_quantity)),
            ("cpu", self.size.cpu, quota.cpu),
            ("memory", self.size.memory, quota.memory),
            ("disk", self.size.disk, quota.disk),
        ];
        resources.into_iter().filter_map(|(name, used, limit)| Some(LimitedResource { name, used, limit: limit? }))
    }
}
