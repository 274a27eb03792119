//! The gateway: listens, authenticates, and serves `thimble-core` through its fronts, gRPC and MCP.

mod bodies;
mod closable;
mod grpc;
mod listeners;
mod mcp;
mod traces;

use std::{sync::Arc, time::Duration};

use thimble_core::Core;
use thimble_model::install::secret;
use thimble_policy::Span;
use thimble_runtime::{
    cluster::{self, Cache, Kubernetes},
    link::Dialer,
    pki::Identity,
    service::Service,
};
use tokio::{task::JoinSet, time::timeout};

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    core: thimble_core::Config,
    /// The Secret with the certificate that clients see
    #[arg(long, default_value = secret::SERVING)]
    serving_secret: String,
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

/// The core, and what the listeners need besides.
struct Started {
    core: Core,
    kubernetes: Kubernetes,
    identity: Arc<Cache<Identity>>,
}

pub async fn run(args: Args) -> anyhow::Result<()> {
    let service = Service::start().await?;
    let mut tasks = JoinSet::new();
    let started = service.stopping.run_until_cancelled(start(&args, &mut tasks)).await;
    let Some(mut started) = started.transpose()? else { return Ok(()) };
    let serving = service.stopping.run_until_cancelled(listeners::serve(&started, &args, &mut tasks)).await;
    let Some(mut serving) = serving.transpose()? else { return started.core.background.finish().await };
    started.core.background.begin(&mut tasks);
    service.set_ready();

    tokio::select! {
        () = service.stopping.cancelled() => {}
        ended = tasks.join_next() => anyhow::bail!("a task of the gateway ended: {ended:?}"),
        ended = &mut serving => anyhow::bail!("the server ended: {ended:?}"),
    }
    tokio::time::sleep(args.handover.map(Span::get).unwrap_or_default()).await;
    started.core.background.draining.cancel();
    // Commands that are still running go on in their pods, and a retry with the request id gets the result.
    let _ = timeout(Duration::from_secs(10), serving).await;
    started.core.background.finish().await
}

async fn start(args: &Args, tasks: &mut JoinSet<()>) -> anyhow::Result<Started> {
    let kubernetes = Kubernetes::connect().await?;
    let identity = Cache::named(&kubernetes, &args.core.install.namespace, secret::GATEWAY);
    let identity: Arc<Cache<Identity>> = cluster::watch(identity, tasks).await;
    tracing::info!("waiting for the operator's keys");
    identity.first().await;
    let core = thimble_core::start(&args.core, &kubernetes, &Dialer(identity.clone()), tasks).await?;
    Ok(Started { core, kubernetes, identity })
}
