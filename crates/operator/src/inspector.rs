//! Makes pods usable, by seeing that they are isolated and pinning their daemon's certificate; and ends those that
//! are no longer needed.

use std::{
    collections::HashMap,
    net::{IpAddr, SocketAddr},
    sync::Arc,
    time::Duration,
};

use anyhow::{Context, ensure};
use jiff::Timestamp;
use parking_lot::Mutex;
use serde_json::json;
use thimble_model::{
    install::{annotation, proxy},
    resources::{Cause, Problem},
};
use thimble_proto::{
    internal::{
        Empty, ProbeRequest, daemon_service_client::DaemonServiceClient, probe_request::Target, probe_response::Finding,
    },
    pod::PROXY_PORT,
};
use thimble_runtime::{
    cluster::{Change, Key, SandboxPod, sandbox::Inspection},
    link::Pin,
};
use tokio::{
    net::TcpStream,
    time::{Instant, sleep, timeout},
};
use tonic::transport::Channel;

use super::{Operator, queue::Outcome};

/// Plugins take a moment to isolate a new pod, so a failure is reported only after this long.
const PATIENCE: Duration = Duration::from_secs(6);
/// For this long, a dead pod's rules may still be what isolates its address.
const ADDRESS_COOLING: Duration = Duration::from_secs(5);
const RECHECK_EVERY: Duration = Duration::from_secs(2);
const CALL_TIMEOUT: Duration = Duration::from_secs(15);
/// After its grace period and this, a pod's node is taken to be gone.
const NODE_PATIENCE: Duration = Duration::from_secs(30);

#[derive(Default)]
pub struct Findings {
    /// By pod UID: since when its inspection has been failing, and why.
    failures: Mutex<HashMap<String, (Instant, Problem)>>,
    /// When each address is safe to inspect at.
    cooling: Mutex<HashMap<IpAddr, Instant>>,
}

impl Findings {
    pub fn problem(&self, pod: &SandboxPod) -> Option<Problem> {
        let failures = self.failures.lock();
        let (since, problem) = failures.get(&pod.uid)?;
        // One that was isolated before has no excuse.
        let relapsed = pod.daemon().is_some() && problem.cause == Cause::NotIsolated;
        (relapsed || since.elapsed() > PATIENCE).then(|| problem.clone())
    }

    pub fn unisolated(&self) -> usize {
        self.failures
            .lock()
            .values()
            .filter(|(since, problem)| problem.cause == Cause::NotIsolated && since.elapsed() > PATIENCE)
            .count()
    }

    pub fn note_change(&self, change: &Change<'_, SandboxPod>) {
        let (old, new) = (change.old.and_then(|old| old.address), change.new.and_then(|new| new.address));
        let (now, mut cooling) = (Instant::now(), self.cooling.lock());
        if old != new {
            cooling.retain(|_, until| *until > now);
            // The new holder's own rules are as late as the removal of the old one's.
            let inherited = new.filter(|address| cooling.contains_key(address));
            cooling.extend(old.into_iter().chain(inherited).map(|address| (address, now + ADDRESS_COOLING)));
        }
        if let (Some(old), None) = (change.old, change.new) {
            self.failures.lock().remove(&old.uid);
        }
    }
}

pub async fn reconcile(operator: Arc<Operator>, key: Key) -> Outcome {
    let Some(pod) = operator.cluster.pods.get(&key) else { return Ok(None) };
    if let Some(deadline) = pod.deleted_at {
        return see_off(&operator, &pod, deadline).await;
    }
    // A deposed leader made it, outside our count of the quota.
    let is_stray = pod.inspection.is_none() && pod.term != operator.term;
    if is_stray || is_orphan(&operator, &pod).await? {
        operator.delete_pod(&pod).await?;
        return Ok(None);
    }
    let Some(address) = pod.address.filter(|_| pod.running && !pod.ended && !pod.is_usable()) else { return Ok(None) };
    let cooling =
        operator.findings.cooling.lock().get(&address).map(|until| until.saturating_duration_since(Instant::now()));
    if let Some(wait) = cooling.filter(|wait| !wait.is_zero() && pod.inspection.is_none()) {
        return Ok(Some(wait));
    }
    match inspect(&operator, &pod, address).await {
        Ok(inspection) => {
            operator.findings.failures.lock().remove(&pod.uid);
            record(&operator, &pod, &inspection).await?;
            Ok(None)
        }
        Err(problem) => {
            tracing::debug!(pod = pod.name, problem.message, "not usable yet");
            let mut failures = operator.findings.failures.lock();
            let since = failures
                .get(&pod.uid)
                .filter(|(_, old)| old.cause == problem.cause)
                .map_or_else(Instant::now, |(since, _)| *since);
            failures.insert(pod.uid.clone(), (since, problem));
            match &pod.claim {
                Some(claim) => operator.queues.sessions.now(Key::new(&pod.namespace, &claim.session)),
                None => operator.queues.pools.now(Key::new(&pod.namespace, &pod.template)),
            }
            Ok(Some((since.elapsed() / 4).clamp(Duration::from_millis(20), Duration::from_secs(2))))
        }
    }
}

/// The garbage collector would get to it too, but later. The two watches may disagree, so the API server is asked.
async fn is_orphan(operator: &Operator, pod: &SandboxPod) -> anyhow::Result<bool> {
    let Some(claim) = pod.claim.as_ref().filter(|claim| operator.cluster.session(&claim.session_uid).is_none()) else {
        return Ok(false);
    };
    let key = Key::new(&pod.namespace, &claim.session);
    if operator.cluster.sessions.unreadable(&key).is_some() {
        return Ok(false);
    }
    Ok(operator.cluster.sessions.refresh(&key).await?.is_none_or(|session| session.id() != claim.session_uid))
}

/// Ends a deleted pod's daemon once its files are safe, rather than waiting out the grace period.
async fn see_off(operator: &Operator, pod: &SandboxPod, deadline: Timestamp) -> Outcome {
    if Timestamp::now() > deadline + NODE_PATIENCE {
        operator.cluster.pods.delete(&pod.key(), &pod.uid, Some(0)).await?;
        return Ok(None);
    }
    let session = pod.claim.as_ref().and_then(|claim| operator.cluster.session(&claim.session_uid));
    if session
        .is_some_and(|session| operator.cluster.is_live(&session) && super::session::needs_evacuation(&session, pod))
    {
        return Ok(Some(Duration::from_secs(1)));
    }
    if let Some(address) = pod.address.filter(|_| pod.running) {
        let _ = timeout(CALL_TIMEOUT, async {
            anyhow::Ok(greet(operator, pod, address).await?.0.shutdown(Empty {}).await?)
        })
        .await;
    }
    Ok(Some(Duration::from_secs(2)))
}

/// Connects, and checks that the daemon at the address is this pod's. It must know the pod's UID, which is never sent.
async fn greet(
    operator: &Operator,
    pod: &SandboxPod,
    address: IpAddr,
) -> anyhow::Result<(DaemonServiceClient<Channel>, String)> {
    let pin: Pin = Arc::new(pod.daemon().map(|seen| seen.certificate.clone().into()).unwrap_or_default());
    let mut daemon = DaemonServiceClient::new(operator.dialer.daemon(address, pin.clone()));
    ensure!(daemon.hello(Empty {}).await?.get_ref().pod_uid == pod.uid, "another pod has its address");
    Ok((daemon, pin.get().context("no certificate")?.clone()))
}

async fn inspect(operator: &Operator, pod: &SandboxPod, address: IpAddr) -> Result<Inspection, Problem> {
    let attempt = async {
        let (mut daemon, certificate) = greet(operator, pod, address).await.context("its daemon does not answer")?;
        let earlier = pod.inspection.as_ref().filter(|_| pod.claim.is_some());
        let interrupted = earlier.is_some_and(|earlier| earlier.interrupted || earlier.certificate != certificate);
        let inspection = Inspection { address, restarts: pod.restarts, certificate, valid: true, interrupted };
        if operator.args.allow_unisolated_sandboxes {
            return anyhow::Ok((inspection, Finding::Isolated));
        }
        let targets = probe_targets(operator, address).await?;
        Ok((inspection, daemon.probe(ProbeRequest { targets }).await?.get_ref().finding()))
    };
    let pending =
        |cause: &str| Cause::Starting.because(format!("Pod {} is not yet seen to be isolated: {cause}.", pod.name));
    match timeout(CALL_TIMEOUT, attempt).await.map_err(|_| pending("its daemon does not answer"))? {
        Ok((inspection, Finding::Isolated)) => Ok(inspection),
        Ok((_, Finding::CanaryReached)) => Err(Cause::NotIsolated.because(format!(
            "Pod {} reached an address that its NetworkPolicy forbids, so no command will run in it. The cluster's \
             network plugin must enforce NetworkPolicy, and no other policy may open a sandbox's egress.",
            pod.name
        ))),
        Ok(_) => Err(pending("it cannot reach every egress proxy")),
        Err(error) => Err(pending(&error.to_string())),
    }
}

/// Every proxy, so that each is seen to know who now holds the address. A canary must answer us, or its silence
/// towards the sandbox would show nothing.
async fn probe_targets(operator: &Operator, pod: IpAddr) -> anyhow::Result<Vec<Target>> {
    let mut targets = Vec::new();
    for slice in operator.proxies.all() {
        for &proxy in slice.0.iter().filter(|proxy| proxy.is_ipv4() == pod.is_ipv4()) {
            let canary = SocketAddr::new(proxy, proxy::CANARY_PORT);
            let answers = matches!(timeout(Duration::from_millis(500), TcpStream::connect(canary)).await, Ok(Ok(_)));
            ensure!(answers, "the operator cannot reach the egress proxy at {canary}");
            targets
                .push(Target { control: SocketAddr::new(proxy, PROXY_PORT).to_string(), canary: canary.to_string() });
        }
    }
    ensure!(!targets.is_empty(), "no egress proxy is ready");
    Ok(targets)
}

async fn record(operator: &Operator, pod: &SandboxPod, inspection: &Inspection) -> anyhow::Result<()> {
    // The kubelet often writes meanwhile, which matters only if it is about another daemon or leader.
    let is_same = |now: &Arc<SandboxPod>| {
        (&now.uid, &now.term, now.address, now.restarts) == (&pod.uid, &pod.term, pod.address, pod.restarts)
    };
    while let Some(now) = operator.cluster.pods.get(&pod.key()).filter(is_same) {
        let patch = json!({"metadata": {"annotations": {annotation::INSPECTION: json!(inspection).to_string()}}});
        if operator.cluster.pods.patch_unchanged(&pod.key(), &now.version, patch).await?.is_some() {
            break;
        }
    }
    Ok(())
}

/// Enforcement can stop. One warm pod at a time is probed again; if it gets out, every pod of its node must pass again.
pub async fn keep_watch(operator: Arc<Operator>) {
    for round in 0_usize.. {
        sleep(RECHECK_EVERY).await;
        let pods = operator.cluster.pods.all();
        let warm: Vec<_> = pods.iter().filter(|pod| pod.claim.is_none() && pod.is_usable()).collect();
        let Some((sentinel, address)) =
            round.checked_rem(warm.len()).and_then(|index| Some((warm[index], warm[index].address?)))
        else {
            continue;
        };
        if operator.args.allow_unisolated_sandboxes
            || !inspect(&operator, sentinel, address).await.is_err_and(|problem| problem.cause == Cause::NotIsolated)
        {
            continue;
        }
        tracing::error!(pod = sentinel.name, node = sentinel.node, "NetworkPolicy is no longer enforced");
        for pod in operator.cluster.pods.all().iter().filter(|pod| pod.node == sentinel.node && pod.is_usable()) {
            let Some(seen) = pod.daemon() else { continue };
            if let Err(error) = record(&operator, pod, &Inspection { valid: false, ..seen.clone() }).await {
                tracing::warn!(pod = pod.name, %error, "cannot withdraw an inspection");
            }
        }
    }
}
