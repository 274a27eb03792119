//! Builds the services, and runs the work that they need done in the background.

use std::{
    sync::Arc,
    time::{Duration, SystemTime},
};

use anyhow::Context;
use kube::runtime::watcher;
use thimble_model::{
    install::{key, secret},
    resources::Quantity,
};
use thimble_policy::Span;
use thimble_runtime::{
    cluster::{self, Cache, Cluster, Install, Kubernetes, SecretData},
    link::Dialer,
    metrics,
};
use thimble_store::{
    Store,
    trail::{Spool, Trail},
};
use tokio::{
    task::{AbortHandle, JoinSet},
    time::timeout,
};
use tokio_util::sync::CancellationToken;

use crate::{
    archives::Archives,
    auth::{Admission, Authenticator},
    brakes::{self, Brakes},
    buffers::Buffers,
    catalog::Catalog,
    checkpoints::Checkpoints,
    janitor::{self, Janitor},
    pipeline::{Links, Pipeline, PrivateLinks},
    proxies::Proxies,
    sealing::Sealer,
    services::{Approvals, Audit, Commands, Files, History, Sessions, Snapshots, Storage, Tenants},
    shipping::{self, Shipper},
};

#[derive(clap::Args)]
pub struct Config {
    #[command(flatten)]
    pub install: Install,
    #[command(flatten)]
    store: thimble_store::Settings,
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
    /// How long a call waits for a node with room for its sandbox
    #[arg(long, default_value = "3m")]
    scheduling_timeout: Span,
    /// The container's limit, of which calls may hold a third
    #[arg(long, env = "THIMBLE_MEMORY_LIMIT", default_value = "2Gi")]
    memory_limit: Quantity,
}

pub struct Core {
    pub services: Services,
    /// It has no callers of its own, so serve it only to parts that have shown their certificate.
    pub storage: Storage,
    pub background: Background,
}

/// What a front chooses from. No service holds this, or another service.
pub struct Services {
    pub authenticator: Arc<Authenticator>,
    pub buffers: Arc<Buffers>,
    pub sessions: Sessions,
    pub commands: Commands,
    pub files: Files,
    pub approvals: Approvals,
    pub snapshots: Snapshots,
    pub history: History,
    pub audit: Audit,
    pub tenants: Tenants,
}

/// The background work, and its orderly end.
pub struct Background {
    /// Cancel it once the gateway takes no new call. That ends the calls that only wait.
    pub draining: CancellationToken,
    started_at: SystemTime,
    janitor: Janitor,
    shipper: Shipper,
    shipping: Option<AbortHandle>,
    brakes: Arc<Brakes>,
    buffers: Arc<Buffers>,
    links: Arc<Links>,
    checkpoints: Arc<Checkpoints>,
    cluster: Arc<Cluster>,
}

/// Returns once the caches are filled. They stay current for as long as `tasks` lives.
#[expect(clippy::too_many_lines, reason = "it shows in one place what each service is given")]
pub async fn start(
    config: &Config,
    kubernetes: &Kubernetes,
    dialer: &Dialer,
    tasks: &mut JoinSet<()>,
) -> anyhow::Result<Core> {
    let started_at = SystemTime::now();
    let keys: Arc<Cache<SecretData>> =
        cluster::watch(Cache::named(kubernetes, &config.install.namespace, secret::KEYS), tasks).await;
    let keys = keys.first().await;
    let token_key = keys.require(key::TOKENS).map_err(anyhow::Error::msg)?;
    let audit_key = keys.require(key::AUDIT).map_err(anyhow::Error::msg)?;

    let store = Store::open(&config.store)?;
    let cluster = Arc::new(Cluster::watch(kubernetes.clone(), config.install.clone(), tasks).await);
    let catalog = Arc::new(Catalog {
        policies: cluster.watch_in_sandbox_namespaces(watcher::Config::default(), tasks).await,
        approvals: cluster.watch_in_sandbox_namespaces(watcher::Config::default(), tasks).await,
        cluster: cluster.clone(),
        scheduling_timeout: config.scheduling_timeout.get(),
    });
    let proxies = Arc::new(Proxies::new(cluster.watch_proxies(tasks).await, dialer.parts_only()));
    let spool = Spool::open(&config.store.data_dir.join("spool"), config.spool_limit.whole());
    let spool = Arc::new(spool.context("cannot open the spool")?);
    shipping::check_store(&config.store, &spool).await?;
    let trail = Trail::new(store.clone(), audit_key, config.audit_retention.get())?;
    let shipper = Shipper {
        spool: spool.clone(),
        trail: trail.clone(),
        dialer: dialer.parts_only(),
        gateway_host: config.install.gateway_host(),
        goes_with_pod: config.store.s3_bucket.is_some(),
    };
    let archives = Arc::new(Archives::new(cluster.clone(), store, spool.clone()));
    let links = Arc::new(Links::new(dialer.clone(), archives.clone()));
    let sealer = Arc::new(Sealer::new(token_key)?);
    let brakes = Arc::new(Brakes::default());
    let buffers = Arc::new(Buffers::new(config.memory_limit.whole()));
    let draining = CancellationToken::new();
    let checkpoints = Arc::new(Checkpoints::new(archives.clone(), links.clone()));
    let authenticator = Arc::new(Authenticator::new(cluster.clone(), spool.clone(), token_key, &config.oidc_issuers)?);
    let admission = Arc::new(Admission {
        authenticator: authenticator.clone(),
        brakes: brakes.clone(),
        draining: draining.clone(),
    });
    let pipeline = Arc::new(Pipeline {
        admission: admission.clone(),
        catalog: catalog.clone(),
        brakes: brakes.clone(),
        buffers: buffers.clone(),
        links: PrivateLinks::new(links.clone()),
        checkpoints: checkpoints.clone(),
        spool: spool.clone(),
        sealer: sealer.clone(),
        draining: draining.clone(),
    });
    follow_pods(&cluster, &links);
    follow_sessions(&cluster, brakes.clone(), archives.clone());
    start_metrics_at_zero();

    let services = Services {
        sessions: Sessions {
            admission: admission.clone(),
            authenticator: authenticator.clone(),
            catalog: catalog.clone(),
            cluster: cluster.clone(),
            pipeline: pipeline.clone(),
            spool: spool.clone(),
            proxies: proxies.clone(),
            archives: archives.clone(),
            checkpoints: checkpoints.clone(),
        },
        commands: Commands {
            catalog: catalog.clone(),
            pipeline: pipeline.clone(),
            spool: spool.clone(),
            proxies: proxies.clone(),
            brakes: brakes.clone(),
            draining: draining.clone(),
        },
        files: Files {
            authenticator: authenticator.clone(),
            catalog: catalog.clone(),
            pipeline: pipeline.clone(),
            spool: spool.clone(),
        },
        approvals: Approvals {
            admission: admission.clone(),
            catalog: catalog.clone(),
            cluster: cluster.clone(),
            spool: spool.clone(),
            brakes: brakes.clone(),
            sealer: sealer.clone(),
        },
        snapshots: Snapshots {
            admission: admission.clone(),
            pipeline: pipeline.clone(),
            spool: spool.clone(),
            archives: archives.clone(),
        },
        history: History {
            admission: admission.clone(),
            brakes: brakes.clone(),
            catalog: catalog.clone(),
            pipeline: pipeline.clone(),
            spool: spool.clone(),
            archives: archives.clone(),
            checkpoints: checkpoints.clone(),
        },
        audit: Audit {
            catalog: catalog.clone(),
            checkpoints: checkpoints.clone(),
            admission: admission.clone(),
            brakes: brakes.clone(),
            trail: trail.clone(),
            shipper: shipper.clone(),
        },
        tenants: Tenants {
            admission: admission.clone(),
            cluster: cluster.clone(),
            spool: spool.clone(),
            trail: trail.clone(),
            shipper: shipper.clone(),
            archives: archives.clone(),
        },
        buffers: buffers.clone(),
        authenticator,
    };
    let storage =
        Storage { cluster: cluster.clone(), spool: spool.clone(), links: links.clone(), archives: archives.clone() };
    let janitor = Janitor {
        archives,
        trail,
        spool,
        started_at: jiff::Timestamp::now(),
        snapshot_retention: config.snapshot_retention.map(Span::get),
    };
    let background = Background {
        draining,
        started_at,
        janitor,
        shipper,
        shipping: None,
        brakes,
        buffers,
        links,
        checkpoints,
        cluster,
    };
    Ok(Core { services, storage, background })
}

impl Background {
    pub fn begin(&mut self, tasks: &mut JoinSet<()>) {
        tasks.spawn(self.janitor.clone().run());
        tasks.spawn(self.links.clone().keep_closing_idle());
        tasks.spawn(brakes::keep_saved(self.brakes.clone(), self.cluster.clone()));
        let buffers = self.buffers.clone();
        tasks.spawn(async move { buffers.keep_bounded().await });
        let store = self.janitor.archives.store.clone();
        let started_at = self.started_at;
        std::thread::spawn(move || store.remove_uploads_from_before(started_at));
        self.shipping = Some(self.shipper.start(tasks));
    }

    /// Saves what is only in this replica: the checkpoints that are due, the sessions' usage, and the spool's records.
    pub async fn finish(self) -> anyhow::Result<()> {
        self.checkpoints.await_all_pending().await;
        let _ = timeout(Duration::from_secs(5), self.brakes.save(&self.cluster, true)).await;
        if let Some(shipping) = self.shipping {
            shipping.abort();
        }
        self.shipper.empty_spool().await
    }
}

fn follow_pods(cluster: &Cluster, links: &Arc<Links>) {
    let follower = links.clone();
    cluster.pods.on_change(move |change| follower.note_change(change.old, change.new));
    for pod in cluster.pods.all() {
        links.note_change(None, Some(&pod));
    }
}

fn follow_sessions(cluster: &Cluster, brakes: Arc<Brakes>, archives: Arc<Archives>) {
    cluster.sessions.on_change(move |change| {
        if let Some(gone) = change.gone() {
            brakes.forget(gone.id());
        }
        if let Some(old) = change.old {
            janitor::note_change(&archives, old, change.new.filter(|_| change.gone().is_none()));
        }
    });
}

/// An alert on a counter's increase would miss the first event of a series that did not exist before.
fn start_metrics_at_zero() {
    metrics::start_at_zero(&metrics::COMMANDS, &["ok", "failed", "timeout", "cancelled", "memory", "disk"]);
    metrics::start_at_zero(
        &metrics::REFUSALS,
        &["UNAUTHENTICATED", "RATE_LIMITED", "TOO_MANY_AT_ONCE", "BUDGET_SPENT", "BREAKER_OPEN"],
    );
    metrics::start_at_zero(&metrics::ANOMALIES, &brakes::MEASURES);
    metrics::start_at_zero(&metrics::AUDIT_DROPPED, &["spool", "stdout"]);
}
