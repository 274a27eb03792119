//! The chart's pre-upgrade hook. It fails the upgrade, before anything has changed, if the new operator would refuse the
//! sandboxes that run now. Then it updates the definitions, which Helm never does.

use std::{collections::HashSet, sync::Arc, time::Duration};

use futures::future::join_all;
use kube::runtime::watcher::Config;
use thimble_model::{
    install::{label, secret},
    resources::{Cause, Problem},
};
use thimble_runtime::{
    cluster::{self, Cache, Install, Kubernetes, SandboxPod},
    link::Dialer,
};
use tokio::{
    task::JoinSet,
    time::{sleep, timeout},
};

use crate::{
    inspector::{Prober, Settings},
    install_definitions,
};

const MAX_NODES: usize = 5;
/// The hook has the rights of the old release, which has none in a sandbox namespace that the upgrade adds.
const LIST_TIMEOUT: Duration = Duration::from_secs(3);
/// An install that is broken must still be able to get its fix.
const CHECK_TIMEOUT: Duration = Duration::from_secs(20);

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    install: Install,
    #[command(flatten)]
    isolation: Settings,
}

pub async fn run(args: Args) -> anyhow::Result<()> {
    let kubernetes = Kubernetes::connect().await?;
    if !args.isolation.allow_unisolated_sandboxes {
        match timeout(CHECK_TIMEOUT, find_refused_pod(&kubernetes, &args)).await {
            Ok(Some(problem)) => anyhow::bail!("this upgrade would stop every session. {}", problem.message),
            Ok(None) => {}
            Err(_) => eprintln!("The sandboxes' isolation could not be checked. The new operator will check it."),
        }
    }
    Ok(install_definitions(&kubernetes).await?)
}

async fn find_refused_pod(kubernetes: &Kubernetes, args: &Args) -> Option<Problem> {
    let mut tasks = JoinSet::new();
    let namespace = &args.install.namespace;
    let pods: Arc<Cache<SandboxPod>> =
        Cache::new(kubernetes, &args.install.sandbox_namespaces, Config::default().labels(label::SANDBOX));
    tasks.spawn(pods.clone().watch());
    let _ = timeout(LIST_TIMEOUT, pods.listed()).await;
    let mut nodes = HashSet::new();
    let mut samples = pods.all();
    samples.retain(|pod| pod.is_usable() && nodes.len() < MAX_NODES && nodes.insert(pod.node.clone()));
    if samples.is_empty() {
        return None;
    }
    let prober = Prober {
        dialer: Dialer(cluster::watch(Cache::named(kubernetes, namespace, secret::OPERATOR), &mut tasks).await),
        proxies: cluster::watch_proxies(kubernetes, namespace, &mut tasks).await,
        proxy_service: cluster::wait_for_egress_address(kubernetes, namespace).await,
        settings: args.isolation,
    };
    let problems = join_all(samples.iter().map(|pod| refusal_of(&prober, &pods, pod))).await;
    problems.into_iter().flatten().next()
}

/// Tries until there is an answer, since the network plugin may take a moment to let this new pod through.
async fn refusal_of(prober: &Prober, pods: &Cache<SandboxPod>, pod: &SandboxPod) -> Option<Problem> {
    while pods.get(&pod.key()).is_some_and(|now| now.is_usable()) {
        match prober.inspect(pod, pod.address?).await {
            Ok(_) => break,
            Err(problem) if problem.cause == Cause::NotIsolated => return Some(problem),
            Err(_) => sleep(Duration::from_millis(200)).await,
        }
    }
    None
}
