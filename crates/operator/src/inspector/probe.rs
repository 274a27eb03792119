//! The inspector's calls to a pod's daemon.
//!
//! To show that it is isolated, a daemon connects to two ports of each egress proxy: the proxy's own, which its
//! NetworkPolicy allows, and a *canary* port, which it forbids. It must reach the first and not the second.

use std::{
    net::{IpAddr, SocketAddr},
    sync::Arc,
    time::Duration,
};

use anyhow::{Context, ensure};
use thimble_model::{
    install::proxy,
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

pub struct Prober {
    pub dialer: Dialer,
    pub proxies: Arc<Cache<ReadyPods>>,
    /// Skips the probe, so that every daemon which answers passes.
    pub allow_unisolated: bool,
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
        match result {
            Ok((inspection, Finding::Isolated)) => Ok(inspection),
            Ok((_, Finding::CanaryReached)) => Err(Cause::NotIsolated.because(format!(
                "Pod {} reached an address that its NetworkPolicy forbids, so no command will run in it. The cluster's \
                 network plugin must enforce NetworkPolicy, and no other policy may open a sandbox's egress.",
                pod.name
            ))),
            Ok(_) => Err(not_yet("it cannot reach every egress proxy")),
            Err(error) => Err(not_yet(&error.to_string())),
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

    async fn probe(&self, pod: &SandboxPod, address: IpAddr) -> anyhow::Result<(Inspection, Finding)> {
        let Connection { mut daemon, certificate } =
            self.connect(pod, address).await.context("its daemon does not answer")?;
        // Another certificate means that the daemon has restarted, which in a claimed pod may have killed processes.
        let earlier = pod.inspection.as_ref().filter(|_| pod.claim.is_some());
        let interrupted = earlier.is_some_and(|earlier| earlier.interrupted || earlier.certificate != certificate);
        let inspection = Inspection { address, restarts: pod.restarts, certificate, valid: true, interrupted };
        if self.allow_unisolated {
            return Ok((inspection, Finding::Isolated));
        }
        let targets = self.targets(address).await?;
        let reply = daemon.probe(ProbeRequest { targets }).await?.into_inner();
        Ok((inspection, reply.finding()))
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
        ensure!(!targets.is_empty(), "no egress proxy is ready");
        Ok(targets)
    }
}
