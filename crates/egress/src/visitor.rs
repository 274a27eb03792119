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

use super::Egress;

/// A pod's first packet can come before our watch has brought its claim.
const CATCH_UP: Duration = Duration::from_secs(2);

#[derive(Clone)]
pub struct Visitor {
    pub egress: Arc<Egress>,
    pub address: IpAddr,
    pod: Arc<SandboxPod>,
    pub session: Arc<SandboxSession>,
}

/// A host and port that the session's rules allow.
#[derive(Clone)]
pub struct Target {
    pub host: Host,
    pub port: u16,
    /// The rules that allow it.
    pub grants: Vec<Grant>,
}

impl Target {
    pub fn needs_inspection(&self) -> bool {
        self.grants.iter().any(Grant::needs_inspection)
    }
}

/// Why a connection or request is not passed on. It has been recorded.
pub struct Refusal(pub http::StatusCode, pub String);

impl Egress {
    /// A pod on its way out no longer counts, as its address may already be another's. Two that claim one address
    /// both lose it, until Kubernetes has settled which is right.
    pub fn pod_at(&self, address: IpAddr) -> Option<Arc<SandboxPod>> {
        let mut pods = self.cluster.pods.find(&SandboxPod::at(address));
        pods.retain(|pod| !pod.is_leaving());
        pods.pop().filter(|_| pods.is_empty())
    }

    fn visitor_now(self: &Arc<Self>, address: IpAddr) -> Option<Visitor> {
        let pod = self.pod_at(address)?;
        let session = self
            .cluster
            .session(&pod.claim.as_ref()?.session_uid)
            .filter(|session| session.namespace_name() == pod.namespace)?;
        Some(Visitor { egress: self.clone(), address, pod, session })
    }

    pub async fn visitor(self: &Arc<Self>, address: IpAddr) -> Option<Visitor> {
        if let Some(known) = self.visitor_now(address) {
            return Some(known);
        }
        let arrival = async {
            let kubernetes = &self.cluster.kubernetes;
            let session_uid = || Some(self.pod_at(address)?.claim.as_ref()?.session_uid.clone());
            let session_uid = kubernetes.subscribe([Topic::Address(address)]).until(session_uid).await;
            self.cluster.changes_to(&session_uid).until(|| self.visitor_now(address)).await
        };
        timeout(CATCH_UP, arrival).await.ok()
    }
}

impl Visitor {
    /// Worked out afresh each time, and empty once the pod or its session is gone.
    pub fn grants(&self) -> Vec<Grant> {
        let cluster = &self.egress.cluster;
        let now = self
            .egress
            .visitor_now(self.address)
            .filter(|now| now.pod.uid == self.pod.uid && cluster.is_live(&now.session));
        now.and_then(|now| cluster.entitlements(&now.session).ok()).map(|terms| terms.grants).unwrap_or_default()
    }

    pub fn grants_for(&self, host: &Host, port: u16) -> Vec<Grant> {
        self.grants().into_iter().filter(|grant| grant.names_host(host) && grant.ports.contains(&port)).collect()
    }

    pub fn target(&self, name: &str, port: u16) -> Result<Target, Refusal> {
        let host = Host::exact(name)
            .ok_or_else(|| self.refuse(name, port, "only host names can be allowed here, not addresses"))?;
        let grants = self.grants_for(&host, port);
        if grants.is_empty() {
            Err(self.refuse(&host, port, "no egress rule allows it"))
        } else {
            Ok(Target { host, port, grants })
        }
    }

    /// Refuses a connection that the network policy is certain to drop, so that the daemon can fail it at once.
    pub fn check_direct(&self, to: SocketAddr) -> Result<(), Refusal> {
        let cluster = &self.egress.cluster;
        let why = if to.ip() == cluster.egress_address {
            "allowed names resolve to the proxy, where ports other than 80 and 443 need CONNECT, as HTTPS_PROXY gives it"
        } else if self.grants().iter().any(|grant| grant.may_reach(to, &cluster.protected)) {
            return Ok(());
        } else {
            "no egress rule allows it"
        };
        Err(self.refuse(&to.ip().to_string(), to.port(), why))
    }

    pub fn record(&self, verdict: Verdict, host: &str, port: u16) -> Record {
        Record {
            verdict: Some(verdict),
            pod: self.pod.name.clone(),
            host: host.to_owned(),
            port,
            ..Record::about(Kind::Connection, &self.session)
        }
    }

    /// A port of zero stands for a name lookup.
    pub fn refuse(&self, host: &str, port: u16, why: &str) -> Refusal {
        let (host, why) = (visible(&clip(host, 255)), visible(&clip(why, 500)));
        if port == 0 { &metrics::LOOKUPS } else { &metrics::CONNECTIONS }.with_label_values(&["deny"]).inc();
        if self.egress.guestbook.note_blocked(self.session.id(), &host, port, &why) {
            let event = if port == 0 { "lookup" } else { "" }.to_owned();
            self.egress.audit.send(Record { event, message: why.clone(), ..self.record(Verdict::Deny, &host, port) });
        }
        Refusal(http::StatusCode::FORBIDDEN, format!("Thimble blocked {host}:{port}: {why}.\n"))
    }
}
