//! The gauges that describe the cluster. Only the leader reports them, so that sums over replicas are right.

use std::{
    collections::HashMap,
    sync::{Arc, LazyLock},
    time::Duration,
};

use jiff::Timestamp;
use thimble_model::resources::{ApprovalState, Phase, SandboxApproval};
use thimble_runtime::{
    cluster::{Cache, Cluster, SandboxPod},
    metrics,
};
use tokio::time::Instant;

use crate::{
    admission::{Usage, counted_claims},
    inspector::Findings,
};

const UPDATE_INTERVAL: Duration = Duration::from_secs(2);

pub struct Gauges {
    pub cluster: Arc<Cluster>,
    pub approvals: Arc<Cache<SandboxApproval>>,
    pub findings: Arc<Findings>,
}

impl Gauges {
    pub async fn keep_updating(self) {
        metrics::start_at_zero(&metrics::CLAIMS, &["warm", "cold"]);
        LazyLock::force(&metrics::TIME_TO_READY);
        loop {
            self.update(Timestamp::now());
            tokio::time::sleep(UPDATE_INTERVAL).await;
        }
    }

    fn update(&self, now: Timestamp) {
        let sessions = self.cluster.sessions.all();
        let pods = self.cluster.pods.all();
        for phase in [Phase::Pending, Phase::Ready, Phase::Suspended, Phase::Expired, Phase::Failed] {
            let in_phase = sessions.iter().filter(|session| session.state().phase == phase);
            metrics::SESSIONS.with_label_values(&[format!("{phase:?}")]).set(gauge_value(in_phase.count()));
        }

        let warm =
            pods.iter().filter(|pod| pod.claim.is_none() && pod.is_usable() && !pod.has_crashed_or_cannot_start());
        metrics::WARM_PODS.set(gauge_value(warm.count()));
        metrics::UNISOLATED_PODS.set(gauge_value(self.findings.count_unisolated(Instant::now())));

        let approvals = self.approvals.all();
        let pending = approvals.iter().filter(|approval| approval.state(now) == ApprovalState::Pending);
        metrics::APPROVALS_WAITING.set(gauge_value(pending.count()));

        self.update_quota_use(&pods);
    }

    fn update_quota_use(&self, pods: &[Arc<SandboxPod>]) {
        let mut claims_by_tenant = HashMap::<&str, Vec<_>>::new();
        for claim in counted_claims(&*self.cluster, pods) {
            claims_by_tenant.entry(&claim.tenant).or_default().push(claim);
        }
        metrics::QUOTA_USE.reset();
        for (id, claims) in claims_by_tenant {
            let usage = Usage::of(claims.into_iter());
            let share = self.cluster.tenant(id).map_or(0.0, |tenant| usage.fullest_share(tenant.quota()));
            // Tenants beyond the cap on labels share one gauge, which shows the fullest of them.
            let gauge = metrics::QUOTA_USE.with_label_values(&[metrics::tenant_label(id)]);
            gauge.set(gauge.get().max(share));
        }
    }
}

fn gauge_value(count: usize) -> i64 {
    i64::try_from(count).unwrap_or(i64::MAX)
}

/// Called when this replica stops leading.
pub fn reset() {
    metrics::SESSIONS.reset();
    metrics::QUOTA_USE.reset();
    for gauge in [&metrics::WARM_PODS, &metrics::UNISOLATED_PODS, &metrics::APPROVALS_WAITING] {
        gauge.set(0);
    }
}
