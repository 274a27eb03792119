//! The egress proxy: DNS for sandboxes, host-name allowlists, and credentials that never enter a sandbox.
//!
//! A sandbox is known by its address. An allowed name resolves to the proxy itself, so tools that ignore the proxy
//! variables arrive on ports 80 and 443, and are judged by their Host header or TLS name.

mod blocked;
mod credentials;
mod dns;
mod flow;
mod http;
mod relay;
mod tls;
mod tunnel;
mod upstream;
mod visitor;

use std::{net::IpAddr, sync::Arc, time::Duration};

use kube::runtime::watcher::Config;
use thimble_audit::AuditSender;
use thimble_model::install::{
    proxy::{CANARY_PORT, DNS_PORT, HTTP_PORT, TLS_PORT},
    secret,
};
use thimble_proto::{
    internal::{egress_service_server::EgressServiceServer, storage_service_client::StorageServiceClient},
    pod::PROXY_PORT,
    transport::{self, Part},
};
use thimble_runtime::{
    cluster::{self, Cache, Cluster, Install, Kubernetes, SecretData},
    link::{self, Dialer},
    metrics,
    service::{Service, listen},
};
use tokio::{net::TcpStream, task::JoinSet, time::timeout};
use tokio_util::{sync::CancellationToken, task::TaskTracker};
use tonic::service::Routes;

use self::{blocked::Guestbook, tls::Leaves, upstream::Upstream};

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    install: Install,
    #[command(flatten)]
    upstream: upstream::Settings,
    /// For each session, on each replica
    #[arg(long, default_value_t = 256)]
    max_connections: usize,
}

struct Egress {
    cluster: Cluster,
    secrets: Arc<Cache<SecretData>>,
    upstream: Upstream,
    leaves: Leaves,
    guestbook: Guestbook,
    audit: AuditSender,
    /// The flows to the outside, and the order to end them.
    flows: TaskTracker,
    closing: CancellationToken,
}

pub async fn run(args: Args) -> anyhow::Result<()> {
    let service = Service::start().await?;
    let mut tasks = JoinSet::new();
    let Some(egress) = service.stopping.run_until_cancelled(Egress::start(args, &mut tasks)).await.transpose()? else {
        return Ok(());
    };
    service.set_ready();
    tokio::select! {
        () = service.stopping.cancelled() => {}
        ended = tasks.join_next() => anyhow::bail!("a task of the proxy ended: {ended:?}"),
    }
    // New connections come until every node has learned that this replica is going.
    tokio::time::sleep(Duration::from_secs(3)).await;
    egress.flows.close();
    let _ = timeout(Duration::from_secs(20), egress.flows.wait()).await;
    egress.closing.cancel();
    egress.flows.wait().await;
    egress.audit.flush().await;
    Ok(())
}

impl Egress {
    async fn start(args: Args, tasks: &mut JoinSet<()>) -> anyhow::Result<Arc<Self>> {
        let kubernetes = Kubernetes::connect().await?;
        let identity = cluster::watch(Cache::named(&kubernetes, &args.install.namespace, secret::EGRESS), tasks).await;
        tracing::info!("waiting for the operator's keys");
        identity.first().await;
        let gateway = Dialer(identity.clone()).part(Part::Gateway, args.install.gateway_host());
        let cluster = Cluster::watch(kubernetes, args.install, tasks).await;
        let egress = Arc::new(Self {
            secrets: cluster
                .watch_too(
                    Config::default().fields("type!=helm.sh/release.v1,type!=kubernetes.io/dockerconfigjson"),
                    tasks,
                )
                .await,
            upstream: Upstream::new(args.upstream)?,
            leaves: Leaves::new(identity.clone()),
            guestbook: Guestbook::new(args.max_connections),
            audit: AuditSender::start(StorageServiceClient::new(gateway), tasks),
            flows: TaskTracker::new(),
            closing: CancellationToken::new(),
            cluster,
        });
        let guestbook = egress.guestbook.clone();
        egress.cluster.sessions.on_change(move |change| _ = change.gone().inspect(|gone| guestbook.forget(gone.id())));
        for counter in [&metrics::CONNECTIONS, &metrics::LOOKUPS] {
            metrics::start_at_zero(counter, &["allow", "deny"]);
        }
        metrics::start_at_zero(&metrics::EGRESS_BYTES, &["sent", "received"]);

        egress.serve(CANARY_PORT, tasks, |_, _, _| async {}).await?;
        egress.serve(PROXY_PORT, tasks, http::serve_proxy).await?;
        egress.serve(HTTP_PORT, tasks, http::serve_proxy).await?;
        egress.serve(TLS_PORT, tasks, tunnel::serve_transparent).await?;
        egress.serve(DNS_PORT, tasks, dns::serve_tcp).await?;
        tasks.spawn(dns::serve_udp(egress.clone(), dns::bind().await?));
        link::serve_parts(identity, Routes::new(EgressServiceServer::new(egress.guestbook.clone())), tasks).await?;
        Ok(egress)
    }

    async fn serve<F>(
        self: &Arc<Self>,
        port: u16,
        tasks: &mut JoinSet<()>,
        handle: fn(Arc<Self>, TcpStream, IpAddr) -> F,
    ) -> anyhow::Result<()>
    where
        F: Future<Output = ()> + Send + 'static,
    {
        let (egress, listener) = (self.clone(), transport::unpaced(listen(port).await?));
        tasks.spawn(async move {
            loop {
                let tcp = transport::accept(&listener).await;
                let Ok(peer) = tcp.peer_addr().map(|peer| peer.ip().to_canonical()) else { continue };
                // So that one sandbox cannot take every descriptor with connections that say nothing.
                let Some(place) = egress.guestbook.take_socket(peer) else { continue };
                let work = handle(egress.clone(), tcp, peer);
                tokio::spawn(async move {
                    work.await;
                    drop(place);
                });
            }
        });
        Ok(())
    }
}
