//! The egress proxy: DNS for sandboxes, host-name allowlists, and credentials that never enter a sandbox.
//!
//! A sandbox is known by its address. An allowed name resolves to the proxy itself, so tools that ignore the proxy
//! variables arrive on ports 80 and 443, and are judged by their Host header or TLS name.
//!
//! `checks` makes the decisions. `dns`, `http` and `tunnel` serve the sandboxes, and `flow` and `upstream` connect to
//! the outside.

mod checks;
mod credentials;
mod dns;
mod flow;
mod http;
mod relay;
mod sandbox;
mod tls;
mod tunnel;
mod upstream;
mod usage;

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

use self::{tls::LeafCertificates, upstream::Upstream, usage::UsageTracker};

/// At shutdown, new connections keep coming until every node has learned that this replica is going.
const ENDPOINT_REMOVAL_DELAY: Duration = Duration::from_secs(3);
/// After that, open connections have this long to finish.
const DRAIN_TIMEOUT: Duration = Duration::from_secs(20);
/// Leaves out two common kinds of Secret that never hold a rule's credential.
const SECRET_SELECTOR: &str = "type!=helm.sh/release.v1,type!=kubernetes.io/dockerconfigjson";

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
    certificates: LeafCertificates,
    usage: UsageTracker,
    audit: AuditSender,
    /// The open connections to the outside.
    flows: TaskTracker,
    /// Cancelled at shutdown, to end the flows that have not finished in time.
    closing: CancellationToken,
}

pub async fn run(args: Args) -> anyhow::Result<()> {
    let service = Service::start().await?;
    let mut tasks = JoinSet::new();
    let started = service.stopping.run_until_cancelled(Egress::start(args, &mut tasks)).await;
    let Some(egress) = started.transpose()? else {
        return Ok(());
    };
    service.set_ready();
    tokio::select! {
        () = service.stopping.cancelled() => {}
        ended = tasks.join_next() => anyhow::bail!("a task of the proxy ended: {ended:?}"),
    }
    tokio::time::sleep(ENDPOINT_REMOVAL_DELAY).await;
    egress.flows.close();
    let _ = timeout(DRAIN_TIMEOUT, egress.flows.wait()).await;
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
        let secrets = cluster.watch_in_sandbox_namespaces(Config::default().fields(SECRET_SELECTOR), tasks).await;
        let egress = Arc::new(Self {
            secrets,
            upstream: Upstream::new(args.upstream)?,
            certificates: LeafCertificates::new(identity.clone()),
            usage: UsageTracker::new(args.max_connections),
            audit: AuditSender::start(link::RecordSink(StorageServiceClient::new(gateway)), tasks),
            flows: TaskTracker::new(),
            closing: CancellationToken::new(),
            cluster,
        });
        let usage = egress.usage.clone();
        egress.cluster.sessions.on_change(move |change| {
            if let Some(session) = change.gone() {
                usage.forget(session.id());
            }
        });
        for counter in [&metrics::CONNECTIONS, &metrics::LOOKUPS] {
            metrics::start_at_zero(counter, &["allow", "deny"]);
        }
        metrics::start_at_zero(&metrics::EGRESS_BYTES, &["sent", "received"]);

        // The canary port only accepts and closes. Sandboxes try it to test their isolation.
        egress.serve(CANARY_PORT, tasks, |_, _, _| async {}).await?;
        egress.serve(PROXY_PORT, tasks, http::serve_proxy).await?;
        egress.serve(HTTP_PORT, tasks, http::serve_proxy).await?;
        egress.serve(TLS_PORT, tasks, tunnel::serve_transparent).await?;
        egress.serve(DNS_PORT, tasks, dns::serve_tcp).await?;
        tasks.spawn(dns::serve_udp(egress.clone(), dns::bind().await?));
        let routes = Routes::new(EgressServiceServer::new(egress.usage.clone()));
        link::serve_internal(identity, routes, tasks).await?;
        Ok(egress)
    }

    /// Listens on a port, and runs `handle` in a task of its own for each connection.
    async fn serve<F>(
        self: &Arc<Self>,
        port: u16,
        tasks: &mut JoinSet<()>,
        handle: fn(Arc<Self>, TcpStream, IpAddr) -> F,
    ) -> anyhow::Result<()>
    where
        F: Future<Output = ()> + Send + 'static,
    {
        let egress = self.clone();
        let listener = transport::without_bbr(listen(port).await?);
        tasks.spawn(async move {
            loop {
                let tcp = transport::accept(&listener).await;
                let Ok(peer) = tcp.peer_addr() else { continue };
                let peer = peer.ip().to_canonical();
                // Without this limit, one sandbox could use up the file descriptors with idle connections.
                let Some(slot) = egress.usage.reserve_socket(peer) else { continue };
                let work = handle(egress.clone(), tcp, peer);
                tokio::spawn(async move {
                    work.await;
                    drop(slot);
                });
            }
        });
        Ok(())
    }
}
