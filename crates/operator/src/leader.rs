//! One term as leader: starts the caches, gives each reconciler what it needs, and runs them.

use std::{convert::Infallible, sync::Arc};

use futures::future::try_join_all;
use kube::runtime::{events::Recorder, watcher::Config};
use serde_json::json;
use thimble_audit::AuditSender;
use thimble_model::{
    install::{MANAGED, annotation},
    names::random_id,
    resources::SandboxApproval,
};
use thimble_proto::internal::storage_service_client::StorageServiceClient;
use thimble_runtime::{
    cluster::{self, ApiError, Cache, Cluster, CompiledPolicy, Key, Kubernetes, ReadyPods, SandboxPod},
    link::Dialer,
};
use tokio::{sync::Semaphore, task::JoinSet};
use tonic::transport::Channel;

use crate::{
    Args,
    admission::Ledger,
    api::ignore_not_found,
    approvals::{Announcer, ApprovalReconciler},
    certificates::Certificates,
    gauges::Gauges,
    inspector::{Findings, Inspector, Prober},
    install_definitions,
    network_policies::{ManagedPolicy, NamespaceReconciler},
    nodes::{NodeHealth, NodeReconciler},
    policies::PolicyReconciler,
    pool::PoolReconciler,
    queue::Reconciler,
    routing::{Queues, Router},
    session::{EgressWriter, Memories, PodAcquirer, Saver, SessionReconciler, StatusWriter},
    tenants::TenantReconciler,
};

/// Limits the writes that nobody waits for, so that a restart with many sessions does not crowd out claims.
const MAX_BACKGROUND_WRITES: usize = 16;
/// Status calls to daemons have a limit of their own, so that they do not queue behind saves.
const MAX_DAEMON_CALLS: usize = 64;
const MAX_SAVES: usize = 8;

/// The clients for Thimble's other parts. They outlast a term, so that its last audit records are still delivered.
pub struct Clients {
    pub dialer: Dialer,
    pub storage: StorageServiceClient<Channel>,
    pub audit: AuditSender,
}

/// Lists everything afresh, so that nothing the last leader wrote is missed. Dropping the future ends all of its work.
pub async fn lead(kubernetes: Kubernetes, args: &Args, clients: &Clients) -> anyhow::Result<Infallible> {
    let mut tasks = JoinSet::new();
    install_definitions(&kubernetes).await?;
    let certificates = Certificates::new(kubernetes.clone(), args.install.clone(), args.certificates.clone());
    certificates.ensure().await?;
    tasks.spawn(certificates.keep_renewing());

    let caches = Caches::watch(kubernetes, args, &mut tasks).await;
    let announcer = Announcer::new(&args.webhook)?;
    let shared = Shared::new();
    fence_out_predecessor(&caches.cluster.pods, &shared.term, &shared.background_writes).await?;

    let namespaces = Arc::new(NamespaceReconciler {
        network_policies: caches.network_policies.clone(),
        system_namespace: args.install.namespace.clone(),
    });
    for namespace in &args.install.sandbox_namespaces {
        namespaces.reconcile(&Key::new(namespace, "")).await?;
    }

    // The caches hold the router weakly, so it routes only for as long as this binding lives.
    let router = Arc::new(Router {
        cluster: caches.cluster.clone(),
        queues: shared.queues.clone(),
        ledger: shared.ledger.clone(),
        findings: shared.findings.clone(),
        memories: shared.memories.clone(),
        audit: clients.audit.clone(),
    });
    router.subscribe(&caches.command_policies, &caches.approvals, &caches.network_policies, &caches.nodes);

    let sessions = session_reconciler(args, clients, &caches, &shared);
    let inspector = Arc::new(inspector(args, clients, &caches, &shared));
    let pools = PoolReconciler {
        cluster: caches.cluster.clone(),
        command_policies: caches.command_policies.clone(),
        findings: shared.findings.clone(),
        pod_settings: args.pods.clone(),
        term: shared.term.clone(),
    };
    let nodes = NodeReconciler::new(caches.nodes.clone(), caches.cluster.pods.clone(), clients.dialer.clone());
    let tenants = TenantReconciler { cluster: caches.cluster.clone(), background_writes: shared.background_writes };
    let policies = PolicyReconciler { command_policies: caches.command_policies };
    let approvals = ApprovalReconciler { approvals: caches.approvals.clone(), announcer, audit: clients.audit.clone() };
    let gauges = Gauges { cluster: caches.cluster, approvals: caches.approvals, findings: shared.findings };

    let queues = shared.queues;
    tasks.spawn(queues.sessions.run(Arc::new(sessions)));
    tasks.spawn(queues.pods.run(inspector.clone()));
    tasks.spawn(queues.pools.run(Arc::new(pools)));
    tasks.spawn(queues.tenants.run(Arc::new(tenants)));
    tasks.spawn(queues.policies.run(Arc::new(policies)));
    tasks.spawn(queues.approvals.run(Arc::new(approvals)));
    tasks.spawn(queues.namespaces.run(namespaces));
    tasks.spawn(queues.nodes.run(Arc::new(nodes)));
    tasks.spawn(inspector.keep_rechecking_isolation());
    tasks.spawn(gauges.keep_updating());
    let ended = tasks.join_next().await;
    anyhow::bail!("a task of the operator ended: {ended:?}")
}

struct Caches {
    cluster: Arc<Cluster>,
    network_policies: Arc<Cache<ManagedPolicy>>,
    command_policies: Arc<Cache<CompiledPolicy>>,
    approvals: Arc<Cache<SandboxApproval>>,
    proxies: Arc<Cache<ReadyPods>>,
    nodes: Arc<Cache<NodeHealth>>,
}

impl Caches {
    /// Returns once everything has been listed.
    async fn watch(kubernetes: Kubernetes, args: &Args, tasks: &mut JoinSet<()>) -> Self {
        let cluster = Cluster::watch(kubernetes, args.install.clone(), tasks).await;
        let network_policies = cluster.watch_in_sandbox_namespaces(Config::default().labels(MANAGED), tasks).await;
        let command_policies = cluster.watch_in_sandbox_namespaces(Config::default(), tasks).await;
        let approvals = cluster.watch_in_sandbox_namespaces(Config::default(), tasks).await;
        let proxies = cluster.watch_proxies(tasks).await;
        let nodes = cluster::watch(Cache::new(&cluster.kubernetes, &[String::new()], Config::default()), tasks).await;
        Self { cluster: Arc::new(cluster), network_policies, command_policies, approvals, proxies, nodes }
    }
}

/// The in-memory state of a term that more than one reconciler has a handle to.
struct Shared {
    /// Identifies the term. Pods are annotated with it, so that those made by a deposed leader can be told apart.
    term: String,
    queues: Queues,
    ledger: Arc<Ledger>,
    findings: Arc<Findings>,
    memories: Arc<Memories>,
    background_writes: Arc<Semaphore>,
}

impl Shared {
    fn new() -> Self {
        let queues = Queues::default();
        Self {
            term: random_id(),
            ledger: Arc::new(Ledger::new(queues.sessions.clone())),
            queues,
            findings: Arc::default(),
            memories: Arc::default(),
            background_writes: Arc::new(Semaphore::new(MAX_BACKGROUND_WRITES)),
        }
    }
}

/// A lease does not fence. Touching every pod that is not yet a session's makes the preconditions of any write that
/// the last leader still has in hand fail, and shows us those that got through.
async fn fence_out_predecessor(pods: &Cache<SandboxPod>, term: &str, writes: &Semaphore) -> Result<(), ApiError> {
    let patch = json!({"metadata": {"annotations": {annotation::TERM: term}}});
    let mut unassigned = pods.all();
    unassigned.retain(|pod| pod.claim.is_none() || pod.inspection.is_none());
    let touch = async |pod: &Arc<SandboxPod>| {
        let _permit = writes.acquire().await;
        ignore_not_found(pods.patch(&pod.key(), &patch).await)
    };
    try_join_all(unassigned.iter().map(touch)).await?;
    Ok(())
}

fn session_reconciler(args: &Args, clients: &Clients, caches: &Caches, shared: &Shared) -> SessionReconciler {
    let cluster = &caches.cluster;
    let egress = EgressWriter { cluster: cluster.clone(), network_policies: caches.network_policies.clone() };
    let status = StatusWriter {
        sessions: cluster.sessions.clone(),
        command_policies: caches.command_policies.clone(),
        background_writes: shared.background_writes.clone(),
        audit: clients.audit.clone(),
        events: Recorder::new(cluster.kubernetes.client().clone(), "thimble-operator".into()),
    };
    let acquirer = PodAcquirer {
        cluster: cluster.clone(),
        ledger: shared.ledger.clone(),
        pod_settings: args.pods.clone(),
        term: shared.term.clone(),
    };
    let saver = Saver {
        cluster: cluster.clone(),
        approvals: caches.approvals.clone(),
        dialer: clients.dialer.clone(),
        storage: clients.storage.clone(),
        egress: egress.clone(),
        status: status.clone(),
        pod_queue: shared.queues.pods.clone(),
        daemon_calls: Semaphore::new(MAX_DAEMON_CALLS),
        saves: Semaphore::new(MAX_SAVES),
    };
    SessionReconciler {
        cluster: cluster.clone(),
        approvals: caches.approvals.clone(),
        ledger: shared.ledger.clone(),
        findings: shared.findings.clone(),
        memories: shared.memories.clone(),
        acquirer,
        saver,
        egress,
        status,
    }
}

fn inspector(args: &Args, clients: &Clients, caches: &Caches, shared: &Shared) -> Inspector {
    Inspector {
        cluster: caches.cluster.clone(),
        prober: Prober {
            dialer: clients.dialer.clone(),
            proxies: caches.proxies.clone(),
            proxy_service: caches.cluster.egress_address,
            settings: args.isolation,
        },
        findings: shared.findings.clone(),
        session_queue: shared.queues.sessions.clone(),
        pool_queue: shared.queues.pools.clone(),
        term: shared.term.clone(),
    }
}
