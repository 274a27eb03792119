//! The operator: all reconciling, done by one leader.

mod admission;
mod approvals;
mod certificates;
mod inspector;
mod lease;
mod manifests;
mod pool;
mod queue;
mod routing;
mod session;
mod statuses;
pub mod uninstall;

use std::{collections::HashMap, sync::Arc, time::Duration};

use futures::future::try_join_all;
use k8s_openapi::apiextensions_apiserver::pkg::apis::apiextensions::v1::CustomResourceDefinition;
use kube::{
    Api, ResourceExt,
    api::{Patch, PatchParams},
    runtime::{events::Recorder, watcher::Config},
};
use parking_lot::Mutex;
use serde_json::json;
use thimble_audit::AuditSender;
use thimble_model::{
    install::{MANAGED, annotation, secret},
    names::random_id,
    resources::{self, SandboxApproval, SandboxSession},
};
use thimble_proto::{internal::storage_service_client::StorageServiceClient, transport::Part};
use thimble_runtime::{
    cluster::{ApiError, Cache, Cluster, CompiledPolicy, Install, Key, Kubernetes, ReadyPods, SandboxPod},
    link::Dialer,
    metrics,
    service::Service,
};
use tokio::{sync::Semaphore, task::JoinSet};
use tonic::transport::Channel;

use self::{
    admission::Ledger,
    inspector::Findings,
    lease::Lease,
    manifests::{PodSettings, Policy},
    routing::Queues,
};

#[derive(Clone, clap::Args)]
pub struct Args {
    #[command(flatten)]
    install: Install,
    #[command(flatten)]
    pods: PodSettings,
    #[command(flatten)]
    certificates: certificates::Settings,
    #[command(flatten)]
    webhook: approvals::Webhook,
    /// This replica's name in the lease
    #[arg(long, env = "HOSTNAME")]
    identity: String,
    /// Use pods that were never seen to be isolated
    #[arg(long)]
    allow_unisolated_sandboxes: bool,
}

/// The leader's state, for one term.
struct Operator {
    args: Args,
    term: String,
    cluster: Cluster,
    network_policies: Arc<Cache<Policy>>,
    command_policies: Arc<Cache<CompiledPolicy>>,
    approvals: Arc<Cache<SandboxApproval>>,
    proxies: Arc<Cache<ReadyPods>>,
    dialer: Dialer,
    storage: StorageServiceClient<Channel>,
    http: reqwest::Client,
    audit: AuditSender,
    events: Recorder,
    ledger: Ledger,
    findings: Findings,
    upkeep: Mutex<HashMap<String, session::Upkeep>>,
    /// Bounds the calls that can wait, so that a restart with many sessions does not crowd out claims.
    chores: Semaphore,
    /// For asking daemons, which must not queue behind saves.
    questions: Semaphore,
    saves: Semaphore,
    queues: Queues,
}

/// The ways to the other parts. They outlast a term, so that its last audit records are still delivered.
#[derive(Clone)]
struct Outside {
    dialer: Dialer,
    storage: StorageServiceClient<Channel>,
    audit: AuditSender,
}

pub async fn run(args: Args) -> anyhow::Result<()> {
    let service = Service::start().await?;
    let kubernetes = Kubernetes::connect().await?;
    let mut lease = Lease::new(&kubernetes, &args.install.namespace, &args.identity);
    let (identity, mut tasks) = (Cache::named(&kubernetes, &args.install.namespace, secret::OPERATOR), JoinSet::new());
    tasks.spawn(identity.clone().watch());
    let dialer = Dialer(identity);
    let storage = StorageServiceClient::new(dialer.part(Part::Gateway, args.install.gateway_host()));
    let outside = Outside { audit: AuditSender::start(storage.clone(), &mut tasks), dialer, storage };
    metrics::LEADER.set(0);
    service.set_ready();
    let terms = async {
        loop {
            let fenced = kubernetes.until_deadline(lease.acquire().await);
            tracing::info!("leading");
            metrics::LEADER.set(1);
            tokio::select! {
                () = lease.hold() => tracing::warn!("lost the lease"),
                Err(error) = lead(fenced, args.clone(), outside.clone()) => tracing::error!(error = format!("{error:#}"), "cannot lead"),
            }
            metrics::LEADER.set(0);
            statuses::forget_gauges();
            tokio::time::sleep(Duration::from_secs(1)).await;
        }
    };
    service.stopping.run_until_cancelled(Box::pin(terms)).await;
    lease.release().await;
    outside.audit.flush().await;
    Ok(())
}

/// Lists everything afresh, so that nothing the last leader wrote is missed. Dropping this ends all of its work.
async fn lead(
    kubernetes: Kubernetes,
    args: Args,
    Outside { dialer, storage, audit }: Outside,
) -> anyhow::Result<std::convert::Infallible> {
    let mut tasks = JoinSet::new();
    install_definitions(&kubernetes).await?;
    certificates::ensure(&kubernetes, &args.install, &args.certificates).await?;
    tasks.spawn(certificates::keep_fresh(kubernetes.clone(), args.install.clone(), args.certificates.clone()));

    let cluster = Cluster::watch(kubernetes.clone(), args.install.clone(), &mut tasks).await;
    let operator = Arc::new(Operator {
        term: random_id(),
        network_policies: cluster.watch_too(Config::default().labels(MANAGED), &mut tasks).await,
        command_policies: cluster.watch_too(Config::default(), &mut tasks).await,
        approvals: cluster.watch_too(Config::default(), &mut tasks).await,
        proxies: cluster.watch_proxies(&mut tasks).await,
        audit,
        events: Recorder::new(kubernetes.client().clone(), "thimble-operator".into()),
        http: thimble_runtime::https::client(args.webhook.approval_webhook_ca.as_deref())?,
        ledger: Ledger::default(),
        findings: Findings::default(),
        upkeep: Mutex::default(),
        chores: Semaphore::new(16),
        questions: Semaphore::new(64),
        saves: Semaphore::new(8),
        queues: Queues::default(),
        args,
        cluster,
        dialer,
        storage,
    });
    operator.fence_out_predecessor().await?;
    for namespace in &operator.cluster.install.sandbox_namespaces {
        manifests::isolate_namespace(operator.clone(), Key::new(namespace, "")).await?;
    }
    operator.route_changes();

    let queues = &operator.queues;
    tasks.spawn(queues.sessions.clone().run("session", operator.clone(), session::reconcile));
    tasks.spawn(queues.pods.clone().run("pod", operator.clone(), inspector::reconcile));
    tasks.spawn(queues.pools.clone().run("template", operator.clone(), pool::reconcile));
    tasks.spawn(queues.tenants.clone().run("tenant", operator.clone(), statuses::reconcile_tenant));
    tasks.spawn(queues.policies.clone().run("policy", operator.clone(), statuses::reconcile_policy));
    tasks.spawn(queues.approvals.clone().run("approval", operator.clone(), approvals::reconcile));
    tasks.spawn(queues.namespaces.clone().run("namespace", operator.clone(), manifests::isolate_namespace));
    tasks.spawn(inspector::keep_watch(operator.clone()));
    tasks.spawn(statuses::keep_gauges(operator.clone()));
    anyhow::bail!("a task of the operator ended: {:?}", tasks.join_next().await)
}

/// Helm installs definitions but never upgrades them. They are applied in its name, or a later install would conflict.
pub async fn install_definitions(kubernetes: &Kubernetes) -> Result<(), ApiError> {
    let (api, params) =
        (Api::<CustomResourceDefinition>::all(kubernetes.client().clone()), PatchParams::apply("helm").force());
    for definition in resources::definitions() {
        kubernetes.call(api.patch(&definition.name_any(), &params, &Patch::Apply(&definition))).await?;
    }
    Ok(())
}

impl Operator {
    /// A lease does not fence. Touching every pod that is not yet a session's makes the preconditions of any write
    /// that the last leader still has in hand fail, and shows us those that got through.
    async fn fence_out_predecessor(&self) -> Result<(), ApiError> {
        let patch = json!({"metadata": {"annotations": {annotation::TERM: self.term}}});
        let open: Vec<_> =
            self.cluster.pods.all().into_iter().filter(|pod| pod.claim.is_none() || pod.inspection.is_none()).collect();
        let touch = async |pod: &Arc<SandboxPod>| {
            let _turn = self.chores.acquire().await;
            statuses::ignore_gone(self.cluster.pods.patch(&pod.key(), &patch).await)
        };
        try_join_all(open.iter().map(touch)).await.map(drop)
    }

    fn audit_lifecycle(&self, session: &SandboxSession, event: &str, message: &str) {
        self.audit.send(thimble_audit::Record::lifecycle(session, event, message));
    }

    /// The daemon ignores SIGTERM, since commands can send it too, so a longer grace would only be waited out.
    async fn delete_pod(&self, pod: &SandboxPod) -> Result<(), ApiError> {
        if pod.deleted_at.is_some() { Ok(()) } else { self.cluster.pods.delete(&pod.key(), &pod.uid, Some(1)).await }
    }
}
