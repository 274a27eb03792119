//! What every part knows of the cluster, from watches.

mod cache;
mod changes;
mod kinds;
mod kubernetes;
pub mod sandbox;

use std::{net::IpAddr, sync::Arc};

use ipnet::IpNet;
use jiff::Timestamp;
use k8s_openapi::{api::core::v1::Service, apimachinery::pkg::apis::meta::v1::OwnerReference};
use kube::{Api, ResourceExt, runtime::watcher::Config};
use thimble_model::{
    entitlements::{self, Entitlements, Protected},
    resources::{Cause, Problem, SandboxSession, SandboxTemplate, SandboxTenant},
};
use tokio::task::JoinSet;

pub use self::{
    cache::{Cache, Cached, Change, Key},
    changes::{Subscription, Topic},
    kinds::{CompiledPolicy, ReadyPods, SecretData},
    kubernetes::{ApiError, Kubernetes},
    sandbox::SandboxPod,
};

pub const EGRESS_SERVICE: &str = "thimble-egress";

/// The settings that all parts share.
#[derive(Clone, Debug, clap::Args)]
pub struct Install {
    /// The namespace of Thimble's own parts
    #[arg(long)]
    pub namespace: String,
    /// The namespaces of sandboxes; the first is the default
    #[arg(long, value_delimiter = ',', required = true)]
    pub sandbox_namespaces: Vec<String>,
    /// The cluster's pod, Service and node ranges
    #[arg(long, value_delimiter = ',')]
    pub cluster_cidrs: Vec<IpNet>,
}

impl Install {
    /// Resolves to every gateway that is ready, for calls from the other parts.
    pub fn gateway_host(&self) -> String {
        format!("thimble-gateway-internal.{}.svc", self.namespace)
    }
}

pub struct Cluster {
    pub kubernetes: Kubernetes,
    pub install: Install,
    pub protected: Protected,
    pub sessions: Arc<Cache<SandboxSession>>,
    pub templates: Arc<Cache<SandboxTemplate>>,
    pub tenants: Arc<Cache<SandboxTenant>>,
    pub pods: Arc<Cache<SandboxPod>>,
    /// Where sandboxes reach the egress proxy and its DNS.
    pub egress_address: IpAddr,
}

/// The owner references that make Kubernetes delete an object with `owner`. Thimble uses no finalizers, as they would
/// hang a namespace's deletion after an uninstall.
pub fn owned_by<K: kube::Resource<DynamicType = ()>>(owner: &K) -> Option<Vec<OwnerReference>> {
    let reference = owner.owner_ref(&())?;
    Some(vec![OwnerReference { controller: Some(true), ..reference }])
}

/// Starts watching, for as long as `tasks` lives. Returns once the objects have been listed.
pub async fn watch<T: Cached>(cache: Arc<Cache<T>>, tasks: &mut JoinSet<()>) -> Arc<Cache<T>> {
    tasks.spawn(cache.clone().watch());
    cache.listed().await;
    cache
}

pub async fn watch_proxies(kubernetes: &Kubernetes, namespace: &str, tasks: &mut JoinSet<()>) -> Arc<Cache<ReadyPods>> {
    let config = Config::default().labels(&format!("kubernetes.io/service-name={EGRESS_SERVICE}"));
    watch(Cache::new(kubernetes, &[namespace.to_owned()], config), tasks).await
}

impl Cluster {
    /// Returns once everything has been listed.
    pub async fn watch(kubernetes: Kubernetes, install: Install, tasks: &mut JoinSet<()>) -> Self {
        let namespaces = &install.sandbox_namespaces;
        let cluster_scope = [String::new()];
        // Pods are listed in the background while the other kinds are.
        let sandbox_pods = Config::default().labels(thimble_model::install::label::SANDBOX);
        let pods = Cache::new(&kubernetes, namespaces, sandbox_pods);
        tasks.spawn(pods.clone().watch());
        let sessions = watch(Cache::new(&kubernetes, namespaces, Config::default()), tasks).await;
        let templates = watch(Cache::new(&kubernetes, namespaces, Config::default()), tasks).await;
        let tenants = watch(Cache::new(&kubernetes, &cluster_scope, Config::default()), tasks).await;
        let egress_address = wait_for_egress_address(&kubernetes, &install.namespace).await;
        let cluster = Self {
            sessions,
            templates,
            tenants,
            pods,
            egress_address,
            protected: Protected {
                cluster_cidrs: install.cluster_cidrs.clone(),
                system_namespace: install.namespace.clone(),
            },
            kubernetes,
            install,
        };
        cluster.pods.listed().await;
        cluster
    }

    /// Starts watching another kind in the sandbox namespaces.
    pub async fn watch_in_sandbox_namespaces<T: Cached>(
        &self,
        config: Config,
        tasks: &mut JoinSet<()>,
    ) -> Arc<Cache<T>> {
        watch(Cache::new(&self.kubernetes, &self.install.sandbox_namespaces, config), tasks).await
    }

    pub async fn watch_proxies(&self, tasks: &mut JoinSet<()>) -> Arc<Cache<ReadyPods>> {
        watch_proxies(&self.kubernetes, &self.install.namespace, tasks).await
    }

    /// Wakes when the session, one of its pods or one of its approvals changes, or the settings that it is under.
    pub fn changes_to(&self, session_uid: &str) -> Subscription {
        self.kubernetes.subscribe([Topic::Session(session_uid.to_owned()), Topic::Settings])
    }

    /// The SandboxTenant that serves a tenant id. An exact id beats a pattern, and a longer pattern beats a shorter.
    pub fn tenant(&self, id: &str) -> Result<Arc<SandboxTenant>, Problem> {
        let prefixes = (0..=id.len()).rev().filter_map(|length| id.get(..length));
        let patterns = prefixes.map(|prefix| format!("{prefix}*"));
        for candidate in std::iter::once(id.to_owned()).chain(patterns) {
            match self.tenants.find(&SandboxTenant::with_id(&candidate)).as_slice() {
                [] => {}
                [tenant] => return Ok(tenant.clone()),
                _ => {
                    let message = format!("Several SandboxTenants serve the id {id}; remove it from all but one.");
                    return Err(Cause::TenantAmbiguous.because(message));
                }
            }
        }
        Err(Cause::TenantNotFound.because(format!("No SandboxTenant serves the id {id}.")))
    }

    pub fn namespace_of<'a>(&'a self, tenant: &'a SandboxTenant) -> &'a str {
        let default = self.install.sandbox_namespaces.first().map(String::as_str);
        tenant.spec.namespace.as_deref().or(default).unwrap_or_default()
    }

    /// Whether the tenant's namespace is one of the install's sandbox namespaces.
    pub fn watches(&self, tenant: &SandboxTenant) -> bool {
        self.install.sandbox_namespaces.iter().any(|listed| listed == self.namespace_of(tenant))
    }

    pub fn entitlements(&self, session: &SandboxSession) -> Result<Entitlements, Problem> {
        let (tenant, template) = self.tenant_and_template(session)?;
        Ok(Entitlements::new(session, tenant, template, &self.protected))
    }

    fn tenant_and_template(
        &self,
        session: &SandboxSession,
    ) -> Result<(Arc<SandboxTenant>, Arc<SandboxTemplate>), Problem> {
        let id = &session.spec.tenant;
        let tenant = self.tenant(id)?;
        let namespace = self.namespace_of(&tenant);
        if namespace != session.namespace_name() {
            let message = format!("The sessions of tenant {id} belong in the namespace {namespace}.");
            return Err(Cause::NotGranted.because(message));
        }
        let offered = &tenant.spec.templates;
        let name = template_name(session, &tenant);
        if !offered.iter().any(|offer| offer == name) {
            let message =
                format!("template: {name} is not one of the templates of tenant {id}: {}.", offered.join(", "));
            return Err(Cause::TemplateNotFound.because(message));
        }
        let template = self.template(namespace, name)?;
        Ok((tenant, template))
    }

    pub fn template(&self, namespace: &str, name: &str) -> Result<Arc<SandboxTemplate>, Problem> {
        let key = Key::new(namespace, name);
        self.templates.get(&key).ok_or_else(|| match self.templates.unreadable(&key) {
            Some(error) => Cause::TemplateInvalid.because(format!("Template {name} cannot be read: {error}.")),
            None => {
                Cause::TemplateNotFound.because(format!("template: there is no SandboxTemplate {name} in {namespace}."))
            }
        })
    }

    /// Reads a session's tenant and template afresh. Each kind has a watch of its own, so a session can be seen before
    /// an edit that was made before it.
    pub async fn refresh_settings(&self, session: &SandboxSession) -> Result<(), ApiError> {
        let Ok(tenant) = self.tenant(&session.spec.tenant) else { return Ok(()) };
        let tenant_key = Key::of(&tenant.metadata);
        let old_template_key = template_key(session, &tenant);
        tokio::try_join!(self.tenants.catch_up(&tenant_key), self.templates.catch_up(&old_template_key))?;

        // The fresh tenant may have another default template.
        let Ok(tenant) = self.tenant(&session.spec.tenant) else { return Ok(()) };
        let new_template_key = template_key(session, &tenant);
        if new_template_key != old_template_key {
            self.templates.catch_up(&new_template_key).await?;
        }
        Ok(())
    }

    pub fn expiry(&self, session: &SandboxSession) -> Timestamp {
        let template = self.tenant_and_template(session).ok().map(|(_, template)| template);
        entitlements::expiry(session, template.as_ref().map(|template| &template.spec))
    }

    pub fn is_live(&self, session: &SandboxSession) -> bool {
        Timestamp::now() < self.expiry(session)
    }

    pub fn session(&self, uid: &str) -> Option<Arc<SandboxSession>> {
        self.sessions.find(&SandboxSession::with_uid(uid)).pop()
    }

    /// The session that serves a thread. Of several that name it, a live one comes first, then one that has started,
    /// then one without a problem, and then the oldest.
    pub fn session_of_thread(&self, namespace: &str, tenant: &str, thread: &str) -> Option<Arc<SandboxSession>> {
        let mut named = self.sessions.find(&SandboxSession::of_thread(namespace, tenant, thread));
        if named.len() <= 1 {
            return named.pop();
        }
        named.into_iter().min_by_key(|session| {
            (
                !self.is_live(session),
                !self.has_started(session),
                session.problem().is_some(),
                session.created_at(),
                session.name_any(),
            )
        })
    }

    pub fn has_started(&self, session: &SandboxSession) -> bool {
        session.state().incarnation.is_some() || self.pod_of(session).is_some()
    }

    /// The session's pod, if commands can run in it.
    pub fn working_pod(&self, session: &SandboxSession) -> Option<Arc<SandboxPod>> {
        self.pod_of(session).filter(|pod| pod.is_usable() && !session.has_final_save_of(&pod.uid))
    }

    /// A session has one pod. Only an operator that had lost its lease can have made a second, which is never
    /// inspected. So an inspected pod comes first, then one that is not terminating, and then the oldest.
    pub fn pod_of(&self, session: &SandboxSession) -> Option<Arc<SandboxPod>> {
        let claimed = self.pods.find(&SandboxPod::of_session(session.id()));
        let pods = claimed.into_iter().filter(|pod| pod.namespace == session.namespace_name());
        pods.min_by_key(|pod| (pod.inspection.is_none(), pod.is_terminating_or_ended(), pod.created_at))
    }
}

fn template_name<'a>(session: &'a SandboxSession, tenant: &'a SandboxTenant) -> &'a str {
    let own = session.spec.template.as_deref().or(session.state().template.as_deref());
    own.or(tenant.spec.templates.first().map(String::as_str)).unwrap_or_default()
}

fn template_key(session: &SandboxSession, tenant: &SandboxTenant) -> Key {
    Key::new(session.namespace_name(), template_name(session, tenant))
}

pub async fn wait_for_egress_address(kubernetes: &Kubernetes, namespace: &str) -> IpAddr {
    let services = Api::<Service>::namespaced(kubernetes.client().clone(), namespace);
    loop {
        let service = kubernetes.call(services.get(EGRESS_SERVICE)).await;
        match service.map(|service| service.spec?.cluster_ip?.parse().ok()) {
            Ok(Some(address)) => return address,
            outcome => tracing::warn!(?outcome, "the Service {EGRESS_SERVICE} has no address yet"),
        }
        tokio::time::sleep(std::time::Duration::from_secs(1)).await;
    }
}
