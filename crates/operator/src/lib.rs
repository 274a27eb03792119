//! The operator. Its replicas compete for a lease, and the one that holds it runs every reconciler.
//!
//! One unbroken hold of the lease is a *term*. `leader` starts a term's caches and reconcilers, `routing` turns changes
//! in the caches into keys on the reconcilers' queues, and `queue` runs a reconciler for each key.
//!
//! | Module | Reconciles |
//! |---|---|
//! | `session` | A session's pod, saves, NetworkPolicy and status, within the quotas that `admission` enforces |
//! | `inspector` | A pod: checks its isolation before it is used, and ends it afterwards |
//! | `nodes` | A node that is not Ready: moves its sessions to others |
//! | `pool` | A template's warm pods and status |
//! | `approvals` | An approval's announcement, expiry and removal |
//! | `tenants`, `policies` | The status of tenants and of command policies |
//! | `network_policies` | The NetworkPolicy that isolates a namespace's sandboxes |
//! | `certificates` | The keys and certificates of every part |

mod admission;
mod api;
mod approvals;
mod certificates;
mod gauges;
mod inspector;
mod leader;
mod lease;
mod manifests;
mod network_policies;
mod nodes;
mod policies;
mod pool;
mod queue;
mod routing;
mod session;
mod tenants;
#[cfg(test)]
mod testing;
pub mod uninstall;
pub mod upgrade;

use std::time::Duration;

use k8s_openapi::apiextensions_apiserver::pkg::apis::apiextensions::v1::CustomResourceDefinition;
use kube::{
    Api, ResourceExt,
    api::{Patch, PatchParams},
};
use thimble_audit::AuditSender;
use thimble_model::{install::secret, resources};
use thimble_proto::{internal::storage_service_client::StorageServiceClient, transport::Part};
use thimble_runtime::{
    cluster::{ApiError, Cache, Install, Kubernetes},
    link::{Dialer, RecordSink},
    metrics,
    service::Service,
};
use tokio::task::JoinSet;

use self::{
    leader::{Clients, lead},
    lease::Lease,
    manifests::PodSettings,
};

const PAUSE_BETWEEN_TERMS: Duration = Duration::from_secs(1);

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
    #[command(flatten)]
    isolation: inspector::Settings,
}

pub async fn run(args: Args) -> anyhow::Result<()> {
    let service = Service::start().await?;
    let kubernetes = Kubernetes::connect().await?;
    let mut lease = Lease::new(&kubernetes, &args.install.namespace, &args.identity);
    let mut tasks = JoinSet::new();
    let identity = Cache::named(&kubernetes, &args.install.namespace, secret::OPERATOR);
    tasks.spawn(identity.clone().watch());
    let dialer = Dialer(identity);
    let storage = StorageServiceClient::new(dialer.part(Part::Gateway, args.install.gateway_host()));
    let audit = AuditSender::start(RecordSink(storage.clone()), &mut tasks);
    let clients = Clients { dialer, storage, audit };
    metrics::LEADER.set(0);
    service.set_ready();
    let lead_whenever_elected = async {
        loop {
            let deadline = lease.acquire().await;
            let fenced = kubernetes.until_deadline(deadline);
            tracing::info!("leading");
            metrics::LEADER.set(1);
            tokio::select! {
                () = lease.hold() => tracing::warn!("lost the lease"),
                Err(error) = lead(fenced, &args, &clients) => {
                    tracing::error!(error = format!("{error:#}"), "cannot lead");
                }
            }
            metrics::LEADER.set(0);
            gauges::reset();
            tokio::time::sleep(PAUSE_BETWEEN_TERMS).await;
        }
    };
    service.stopping.run_until_cancelled(Box::pin(lead_whenever_elected)).await;
    lease.release().await;
    clients.audit.flush().await;
    Ok(())
}

/// Applies the CustomResourceDefinitions, which Helm installs but never upgrades. Helm is named as the field manager,
/// or a later `helm install` would conflict.
async fn install_definitions(kubernetes: &Kubernetes) -> Result<(), ApiError> {
    let api = Api::<CustomResourceDefinition>::all(kubernetes.client().clone());
    let params = PatchParams::apply("helm").force();
    for definition in resources::definitions() {
        kubernetes.call(api.patch(&definition.name_any(), &params, &Patch::Apply(&definition))).await?;
    }
    Ok(())
}
