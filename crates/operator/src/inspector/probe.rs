//! The inspector's calls to a pod's daemon.
//!
//! To show that it is isolated, a daemon connects to two ports of each egress proxy: the proxy's own, which its
//! NetworkPolicy allows, and a *canary* port, which it forbids. It must reach the first and not the second.
//! It must also reach the proxies through their Service, and not reach its own node's kubelet.

use std::{
    net::{IpAddr, SocketAddr},
    sync::Arc,
    time::Duration,
};

use anyhow::{Context, ensure};
use thimble_model::{
    install::{KUBELET_PORT, proxy},
    resources::{Cause, Problem},
};
use thimble_proto::{
    internal::{
        Empty, ProbeRequest, daemon_service_client::DaemonServiceClient, probe_request::Target, probe_response::Finding,
    },
    pod::PROXY_PORT,
};
use thimble_runtime::{
    cluster::{Cache, ReadyPods, SandboxPod, sandbox::Inspection},
    link::{Dialer, Pin},
};
use tokio::{net::TcpStream, time::timeout};
use tonic::transport::Channel;

const CALL_TIMEOUT: Duration = Duration::from_secs(15);
const CANARY_TIMEOUT: Duration = Duration::from_millis(500);

#[derive(Clone, Copy, clap::Args)]
#[group(id = "isolation")]
pub struct Settings {
    /// Use pods that were never seen to be isolated
    #[arg(long)]
    pub allow_unisolated_sandboxes: bool,
    /// Use pods that can reach their own node, if they are otherwise isolated
    #[arg(long)]
    pub allow_node_access: bool,
}

pub struct Prober {
    pub dialer: Dialer,
    pub proxies: Arc<Cache<ReadyPods>>,
    pub proxy_service: IpAddr,
    pub settings: Settings,
}

struct Connection {
    daemon: DaemonServiceClient<Channel>,
    /// The hash of the certificate that the daemon showed.
    certificate: String,
}

impl Prober {
    pub async fn inspect(&self, pod: &SandboxPod, address: IpAddr) -> Result<Inspection, Problem> {
        let not_yet =
            |why: &str| Cause::Starting.because(format!("Pod {} is not yet seen to be isolated: {why}.", pod.name));
        let Ok(result) = timeout(CALL_TIMEOUT, self.probe(pod, address)).await else {
            return Err(not_yet("its daemon does not answer"));
        };
        let (inspection, findings) = result.map_err(|error| not_yet(&error.to_string()))?;
        match judge(findings, pod) {
            Judgement::Isolated => Ok(inspection),
            Judgement::Undecided => Err(not_yet("it cannot reach every egress proxy, and their Service")),
            Judgement::Open(how) => Err(Cause::NotIsolated.because(format!("Pod {} {how}", pod.name))),
        }
    }

    /// A failure is ignored, since the kubelet kills the daemon when the grace period ends.
    pub async fn shut_down(&self, pod: &SandboxPod, address: IpAddr) {
        let call = async {
            let mut connection = self.connect(pod, address).await?;
            connection.daemon.shutdown(Empty {}).await?;
            anyhow::Ok(())
        };
        let _ = timeout(CALL_TIMEOUT, call).await;
    }

    /// Checks that the daemon at the address is this pod's: it must know the pod's UID, which is never sent to it.
    async fn connect(&self, pod: &SandboxPod, address: IpAddr) -> anyhow::Result<Connection> {
        let pin = match pod.daemon() {
            Some(inspection) => Pin::new(inspection.certificate.clone().into()),
            None => Pin::default(),
        };
        let mut daemon = DaemonServiceClient::new(self.dialer.daemon(address, pin.clone()));
        let hello = daemon.hello(Empty {}).await?.into_inner();
        ensure!(hello.pod_uid == pod.uid, "another pod has its address");
        let certificate = pin.get().context("no certificate")?.clone();
        Ok(Connection { daemon, certificate })
    }

    async fn probe(&self, pod: &SandboxPod, address: IpAddr) -> anyhow::Result<(Inspection, Findings)> {
        let Connection { daemon, certificate } =
            self.connect(pod, address).await.context("its daemon does not answer")?;
        // Another certificate means that the daemon has restarted, which in a claimed pod may have killed processes.
        let earlier = pod.inspection.as_ref().filter(|_| pod.claim.is_some());
        let interrupted = earlier.is_some_and(|earlier| earlier.interrupted || earlier.certificate != certificate);
        let inspection = Inspection { address, restarts: pod.restarts, certificate, valid: true, interrupted };
        if self.settings.allow_unisolated_sandboxes {
            return Ok((inspection, Findings { of_network: Finding::Isolated, of_node: Finding::Isolated }));
        }
        let targets = self.targets(address).await?;
        let pod_addresses = pod.addresses.iter().map(ToString::to_string).collect();
        let of_network = ask(daemon.clone(), ProbeRequest { targets, pod_addresses });
        let of_node = ask(daemon, ProbeRequest { targets: self.node_targets(pod), ..ProbeRequest::default() });
        let (of_network, of_node) = tokio::try_join!(of_network, of_node)?;
        Ok((inspection, Findings { of_network, of_node }))
    }

    /// The kubelet is what listens on every node.
    fn node_targets(&self, pod: &SandboxPod) -> Vec<Target> {
        if self.settings.allow_node_access {
            return Vec::new();
        }
        let target =
            |&node| Target { control: self.service_control(), canary: SocketAddr::new(node, KUBELET_PORT).to_string() };
        pod.node_addresses.iter().map(target).collect()
    }

    fn service_control(&self) -> String {
        SocketAddr::new(self.proxy_service, PROXY_PORT).to_string()
    }

    /// Every ready proxy is a target, so that each is seen to know which pod now holds the address. The operator tries
    /// each canary first: if nothing listened there, the pod's failure to reach it would prove nothing.
    async fn targets(&self, pod_address: IpAddr) -> anyhow::Result<Vec<Target>> {
        let mut targets = Vec::new();
        for ready in self.proxies.all() {
            for &proxy in ready.0.iter().filter(|proxy| proxy.is_ipv4() == pod_address.is_ipv4()) {
                let control = SocketAddr::new(proxy, PROXY_PORT);
                let canary = SocketAddr::new(proxy, proxy::CANARY_PORT);
                let is_listening = matches!(timeout(CANARY_TIMEOUT, TcpStream::connect(canary)).await, Ok(Ok(_)));
                ensure!(is_listening, "the operator cannot reach the egress proxy at {canary}");
                targets.push(Target { control: control.to_string(), canary: canary.to_string() });
            }
        }
        let canary = targets.first().context("no egress proxy is ready")?.canary.clone();
        // Sandboxes use the Service, which some network plugins judge before they translate its address.
        targets.push(Target { control: self.service_control(), canary });
        Ok(targets)
    }
}

/// With nothing to probe there is nothing to find.
async fn ask(mut daemon: DaemonServiceClient<Channel>, request: ProbeRequest) -> anyhow::Result<Finding> {
    if request.targets.is_empty() {
        return Ok(Finding::Isolated);
    }
    Ok(daemon.probe(request).await?.into_inner().finding())
}

#[derive(Clone, Copy)]
struct Findings {
    of_network: Finding,
    of_node: Finding,
}

#[derive(Debug, PartialEq)]
enum Judgement {
    Isolated,
    Undecided,
    /// What the pod can do, and the remedy.
    Open(String),
}

/// The node is blamed only if the rest is isolated, or `allowNodeAccess` would be advised where nothing is enforced.
fn judge(findings: Findings, pod: &SandboxPod) -> Judgement {
    let how = match (findings.of_network, findings.of_node) {
        (Finding::Isolated, Finding::Isolated) => return Judgement::Isolated,
        (Finding::CanaryReached, _) => {
            "reached an address that its NetworkPolicy forbids, so no command will run in it. The cluster's network \
             plugin must enforce NetworkPolicy, and no other policy may open a sandbox's egress."
                .to_owned()
        }
        (Finding::UncoveredFamily, _) => {
            let family = if pod.address.is_some_and(|address| address.is_ipv6()) { 4 } else { 6 };
            format!(
                "has a way out by IPv{family}, which no NetworkPolicy covers, so no command will run in it. Turn that off \
                 in the network plugin. With Amazon's VPC CNI, set ENABLE_V{family}_EGRESS=false."
            )
        }
        (Finding::Isolated, Finding::CanaryReached) => {
            "reached its own node, so no command will run in it. Deny that with the network plugin's own policies or a \
             host firewall. To let sandboxes reach whatever listens on their node, set the chart's allowNodeAccess."
                .to_owned()
        }
        _ => return Judgement::Undecided,
    };
    Judgement::Open(how)
}

#[cfg(test)]
mod tests {
    use super::{
        Finding::{CanaryReached, Isolated, NoControl, UncoveredFamily, Unspecified},
        *,
    };
    use crate::testing::usable_pod;

    #[test]
    fn a_pod_passes_only_if_both_probes_do_and_the_remedy_is_for_the_widest_hole() {
        for (of_network, of_node, expected) in [
            (Isolated, Isolated, "Isolated"),
            (Isolated, NoControl, "Undecided"),
            (NoControl, CanaryReached, "Undecided"),
            (Unspecified, Isolated, "Undecided"),
            (Isolated, CanaryReached, "allowNodeAccess"),
            (CanaryReached, CanaryReached, "must enforce NetworkPolicy"),
            (UncoveredFamily, CanaryReached, "ENABLE_V6_EGRESS=false"),
        ] {
            let judgement = format!("{:?}", judge(Findings { of_network, of_node }, &usable_pod("p")));
            assert!(judgement.contains(expected), "{of_network:?} {of_node:?}: {judgement}");
        }
    }
}
