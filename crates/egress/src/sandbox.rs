//! Which session is at an address, and what it may reach now.

use std::{
    net::{IpAddr, SocketAddr},
    sync::Arc,
    time::Duration,
};

use thimble_audit::{Kind, Record};
use thimble_model::{
    entitlements::Grant,
    names::Host,
    resources::SandboxSession,
    text::{clip, visible},
};
use thimble_policy::Verdict;
use thimble_runtime::{
    cluster::{SandboxPod, Topic},
    metrics,
};
use tokio::time::timeout;

use super::{
    Egress,
    checks::{self, Target},
};

/// How long to wait for an unknown address to become a session's. A pod's first packet can arrive before the watch
/// reports that a session has claimed the pod.
const WATCH_LAG_TIMEOUT: Duration = Duration::from_secs(2);
/// The port that is recorded for a DNS lookup.
pub const LOOKUP_PORT: u16 = 0;

/// The pod that a connection or a query came from, and its session.
#[derive(Clone)]
pub struct Sandbox {
    pub egress: Arc<Egress>,
    pub address: IpAddr,
    pod: Arc<SandboxPod>,
    pub session: Arc<SandboxSession>,
}

/// The reply to a connection or request that is not passed on. Whoever makes one also does any recording of it.
pub struct ErrorReply {
    pub status: http::StatusCode,
    pub message: String,
}

impl Egress {
    /// A terminating pod does not count, as its address may already be another's. If two pods have the address,
    /// neither counts until Kubernetes has settled which is right.
    pub fn pod_at(&self, address: IpAddr) -> Option<Arc<SandboxPod>> {
        let mut pods = self.cluster.pods.find(&SandboxPod::at(address));
        pods.retain(|pod| !pod.is_terminating_or_ended());
        if pods.len() == 1 { pods.pop() } else { None }
    }

    fn cached_sandbox_at(self: &Arc<Self>, address: IpAddr) -> Option<Sandbox> {
        let pod = self.pod_at(address)?;
        let claim = pod.claim.as_ref()?;
        let session = self.cluster.session(&claim.session_uid)?;
        if session.namespace_name() != pod.namespace {
            return None;
        }
        Some(Sandbox { egress: self.clone(), address, pod, session })
    }

    /// The sandbox that has the address. If none is known, this waits briefly for the watches to report one.
    pub async fn sandbox_at(self: &Arc<Self>, address: IpAddr) -> Option<Sandbox> {
        if let Some(known) = self.cached_sandbox_at(address) {
            return Some(known);
        }
        let claiming_session = || {
            let pod = self.pod_at(address)?;
            let claim = pod.claim.as_ref()?;
            Some(claim.session_uid.clone())
        };
        let wait_for_sandbox = async {
            let kubernetes = &self.cluster.kubernetes;
            let session_uid = kubernetes.subscribe([Topic::Address(address)]).until(claiming_session).await;
            self.cluster.changes_to(&session_uid).until(|| self.cached_sandbox_at(address)).await
        };
        timeout(WATCH_LAG_TIMEOUT, wait_for_sandbox).await.ok()
    }
}

impl Sandbox {
    /// What the session may reach at this moment. It is empty once the pod or the session is gone.
    pub fn grants(&self) -> Vec<Grant> {
        let cluster = &self.egress.cluster;
        let Some(current) = self.egress.cached_sandbox_at(self.address) else { return Vec::new() };
        if current.pod.uid != self.pod.uid || !cluster.is_live(&current.session) {
            return Vec::new();
        }
        cluster.entitlements(&current.session).map(|entitlements| entitlements.grants).unwrap_or_default()
    }

    pub fn grants_for(&self, host: &Host, port: u16) -> Vec<Grant> {
        checks::grants_for(host, port, self.grants())
    }

    /// Checks a name and port against the session's grants, and records a refusal.
    pub fn target(&self, name: &str, port: u16) -> Result<Target, ErrorReply> {
        Target::check(name, port, self.grants()).map_err(|denial| self.refuse(&denial.host, port, denial.reason))
    }

    /// Refuses a connection that the NetworkPolicy is certain to drop, so that the daemon can fail it at once.
    pub fn check_direct(&self, to: SocketAddr) -> Result<(), ErrorReply> {
        let cluster = &self.egress.cluster;
        let verdict = checks::check_direct(to, cluster.egress_address, &self.grants(), &cluster.protected);
        verdict.map_err(|reason| self.refuse(&to.ip().to_string(), to.port(), reason))
    }

    /// The fields that all audit records of this sandbox's connections have.
    pub fn record(&self, verdict: Verdict, host: &str, port: u16) -> Record {
        Record {
            verdict: Some(verdict),
            pod: self.pod.name.clone(),
            host: host.to_owned(),
            port,
            ..Record::about(Kind::Connection, &self.session)
        }
    }

    /// Counts and records a refusal, and returns the reply to it.
    pub fn refuse(&self, host: &str, port: u16, reason: &str) -> ErrorReply {
        // Both can hold text that the sandbox chose.
        let host = visible(&clip(host, 255));
        let reason = visible(&clip(reason, 500));
        let is_lookup = port == LOOKUP_PORT;
        let counter = if is_lookup { &metrics::LOOKUPS } else { &metrics::CONNECTIONS };
        counter.with_label_values(&["deny"]).inc();
        let should_audit = self.egress.usage.note_blocked(self.session.id(), &host, port, &reason);
        if should_audit {
            let event = if is_lookup { "lookup" } else { "" };
            let record = self.record(Verdict::Deny, &host, port);
            self.egress.audit.send(Record { event: event.to_owned(), message: reason.clone(), ..record });
        }
        ErrorReply {
            status: http::StatusCode::FORBIDDEN,
            message: format!("Thimble blocked {host}:{port}: {reason}.\n"),
        }
    }
}
