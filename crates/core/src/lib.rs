//! The gateway: the API. Any replica serves any call, from watch caches.
//!
//! Every call passes one [`pipeline`]: authenticate, limit, decide, record, forward.

mod api;
mod archives;
mod auth;
mod brakes;
mod buffers;
mod disclosure;
mod front;
mod janitor;
mod mcp;
mod pipeline;
mod sealing;
mod shipping;
mod traces;
mod transfers;

use std::{
    sync::Arc,
    time::{Duration, SystemTime},
};

use anyhow::Context;
use kube::runtime::watcher::Config;
use thimble_model::{
    install::{key, secret},
    resources::{Quantity, SandboxApproval},
};
use thimble_policy::Span;
use thimble_runtime::{
    cluster::{self, Cache, Cluster, CompiledPolicy, Install, Kubernetes, SecretData},
    link::Dialer,
    metrics,
    service::Service,
};
use thimble_store::{
    self, Store,
    trail::{Spool, Trail},
};
use tokio::{task::JoinSet, time::timeout};
use tokio_util::sync::CancellationToken;

use self::{api::Proxies, auth::Authenticator, brakes::Brakes, buffers::Buffers, pipeline::Links, sealing::Sealer};

pub const PORT: u16 = 8443;
/// Resolves to every gateway that is ready.
const INTERNAL_SERVICE: &str = "thimble-gateway-internal";

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    install: Install,
    #[command(flatten)]
    store: store::Settings,
    /// The Secret with the certificate that clients see
    #[arg(long, default_value = secret::SERVING)]
    serving_secret: String,
    /// OIDC issuers, as a JSON list
    #[arg(long, default_value = "[]")]
    oidc_issuers: String,
    #[arg(long, default_value = "365d")]
    audit_retention: Span,
    /// Unset keeps snapshots until they are deleted
    #[arg(long)]
    snapshot_retention: Option<Span>,
    /// While the store is away, work is refused once the spool has this size
    #[arg(long, default_value = "512Mi")]
    spool_limit: Quantity,
    /// The container's limit, of which calls may hold a third
    #[arg(long, env = "THIMBLE_MEMORY_LIMIT", default_value = "2Gi")]
    memory_limit: Quantity,
    /// The web origins from which a browser may call
    #[arg(long, value_delimiter = ',')]
    allowed_origins: Vec<String>,
    /// Where to send traces, by OTLP over gRPC
    #[arg(long)]
    otlp_endpoint: Option<String>,
    /// How long to go on serving after SIGTERM, while other replicas take over
    #[arg(long)]
    handover: Option<Span>,
}

pub struct Gateway {
    cluster: Cluster,
    policies: Arc<Cache<CompiledPolicy>>,
    approvals: Arc<Cache<SandboxApproval>>,
    proxies: Proxies,
    authenticator: Authenticator,
    sealer: Sealer,
    brakes: Brakes,
    buffers: Buffers,
    links: Links,
    spool: Spool,
    trail: Trail,
    store: Store,
    transfers: transfers::Transfers,
    /// Cancelled once no new call is taken.
    draining: CancellationToken,
}

pub fn internal_host(install: &Install) -> String {
    format!("{INTERNAL_SERVICE}.{}.svc", install.namespace)
}

pub async fn run(args: Args) -> anyhow::Result<()> {
    let started_at = SystemTime::now();
    let service = Service::start().await?;
    let mut tasks = JoinSet::new();
    let Some(gateway) = service.stopping.run_until_cancelled(Gateway::start(&args, &mut tasks)).await.transpose()?
    else {
        return Ok(());
    };
    let serving = service.stopping.run_until_cancelled(front::serve(gateway.clone(), &args, &mut tasks)).await;
    let Some(mut serving) = serving.transpose()? else { return gateway.empty_spool(&args).await };
    tasks.spawn(janitor::run(gateway.clone(), args.snapshot_retention));
    tasks.spawn(pipeline::close_idle_links(gateway.clone()));
    tasks.spawn(brakes::keep_saved(gateway.clone()));
    let bounded = gateway.clone();
    tasks.spawn(async move { bounded.buffers.keep_bounded().await });
    let store = gateway.store.clone();
    std::thread::spawn(move || store.remove_uploads_from_before(started_at));
    let shipper = shipping::start(&gateway, &mut tasks);
    service.set_ready();

    tokio::select! {
        () = service.stopping.cancelled() => {}
        ended = tasks.join_next() => anyhow::bail!("a task of the gateway ended: {ended:?}"),
        ended = &mut serving => anyhow::bail!("the server ended: {ended:?}"),
    }
    tokio::time::sleep(args.handover.map(Span::get).unwrap_or_default()).await;
    gateway.draining.cancel();
    // Commands that are still running go on in their pods, and a retry with the request id gets the result.
    let _ = timeout(Duration::from_secs(10), serving).await;
    let _ = timeout(Duration::from_secs(5), gateway.brakes.save(&gateway.cluster, true)).await;
    shipper.abort();
    gateway.empty_spool(&args).await
}

impl Gateway {
    async fn start(args: &Args, tasks: &mut JoinSet<()>) -> anyhow::Result<Arc<Self>> {
        let (kubernetes, namespace) = (Kubernetes::connect().await?, &args.install.namespace);
        let keys: Arc<Cache<SecretData>> =
            cluster::watch(Cache::named(&kubernetes, namespace, secret::KEYS), tasks).await;
        let dialer = Dialer(cluster::watch(Cache::named(&kubernetes, namespace, secret::GATEWAY), tasks).await);
        tracing::info!("waiting for the operator's keys");
        dialer.0.first().await;
        let keys = keys.first().await;
        let key = |name| keys.require(name).map_err(anyhow::Error::msg);
        let (store, cluster) =
            (Store::open(&args.store)?, Cluster::watch(kubernetes.clone(), args.install.clone(), tasks).await);
        let gateway = Arc::new(Self {
            policies: cluster.watch_too(Config::default(), tasks).await,
            approvals: cluster.watch_too(Config::default(), tasks).await,
            proxies: Proxies::new(cluster.watch_proxies(tasks).await),
            authenticator: Authenticator::new(kubernetes, key(key::TOKENS)?, &args.oidc_issuers)?,
            sealer: Sealer::new(key(key::TOKENS)?)?,
            brakes: Brakes::default(),
            buffers: Buffers::new(args.memory_limit.whole()),
            links: Links::new(dialer),
            spool: Spool::open(&args.store.data_dir.join("spool"), args.spool_limit.whole())
                .context("cannot open the spool")?,
            trail: Trail::new(store.clone(), key(key::AUDIT)?, args.audit_retention.get())?,
            draining: CancellationToken::new(),
            transfers: transfers::Transfers::default(),
            store,
            cluster,
        });
        gateway.follow_changes();
        metrics::start_at_zero(&metrics::COMMANDS, &["ok", "failed", "timeout", "cancelled", "memory", "disk"]);
        metrics::start_at_zero(
            &metrics::REFUSALS,
            &["UNAUTHENTICATED", "RATE_LIMITED", "TOO_MANY_AT_ONCE", "BUDGET_SPENT", "BREAKER_OPEN"],
        );
        metrics::start_at_zero(&metrics::ANOMALIES, &brakes::MEASURES);
        metrics::start_at_zero(&metrics::AUDIT_DROPPED, &["spool", "stdout"]);
        Ok(gateway)
    }

    fn follow_changes(self: &Arc<Self>) {
        let gateway = self.clone();
        self.cluster.pods.on_change(move |change| gateway.links.note_change(change.old, change.new));
        self.cluster.pods.all().iter().for_each(|pod| self.links.note_change(None, Some(pod)));
        let gateway = self.clone();
        self.cluster.sessions.on_change(move |change| {
            change.gone().inspect(|gone| gateway.brakes.forget(gone.id()));
            change
                .old
                .inspect(|old| janitor::note_change(&gateway, old, change.new.filter(|_| change.gone().is_none())));
        });
    }
}
