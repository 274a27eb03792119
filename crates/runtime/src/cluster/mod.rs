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

/// Owner references rather than finalizers, which would hang a namespace's deletion after an uninstall.
pub fn owned_by<K: kube::Resource<DynamicType = ()>>(owner: &K) -> Option<Vec<OwnerReference>> {
    Some(vec![OwnerReference { controller: Some(true), ..owner.owner_ref(&())? }])
}

/// Starts watching, for as long as `tasks` lives.
pub async fn watch<T: Cached>(cache: Arc<Cache<T>>, tasks: &mut JoinSet<()>) -> Arc<Cache<T>> {
    tasks.spawn(cache.clone().watch());
    cache.listed().await;
    cache
}

impl Cluster {
    /// Returns once everything has been listed.
    pub async fn watch(kubernetes: Kubernetes, install: Install, tasks: &mut JoinSet<()>) -> Self {
        let (namespaces, all) = (&install.sandbox_namespaces, Config::default);
        let pods = Cache::new(&kubernetes, namespaces, all().labels(thimble_model::install::label::SANDBOX));
        tasks.spawn(pods.clone().watch());
        let cluster = Self {
            sessions: watch(Cache::new(&kubernetes, namespaces, all()), tasks).await,
            templates: watch(Cache::new(&kubernetes, namespaces, all()), tasks).await,
            tenants: watch(Cache::new(&kubernetes, &[String::new()], all()), tasks).await,
            pods,
            egress_address: egress_address(&kubernetes, &install.namespace).await,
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
    pub async fn watch_too<T: Cached>(&self, config: Config, tasks: &mut JoinSet<()>) -> Arc<Cache<T>> {
        watch(Cache::new(&self.kubernetes, &self.install.sandbox_namespaces, config), tasks).await
    }

    pub async fn watch_proxies(&self, tasks: &mut JoinSet<()>) -> Arc<Cache<ReadyPods>> {
        let config = Config::default().labels(&format!("kubernetes.io/service-name={EGRESS_SERVICE}"));
        watch(Cache::new(&self.kubernetes, std::slice::from_ref(&self.install.namespace), config), tasks).await
    }

    /// Wakes when the session, one of its pods or one of its approvals changes, or the settings that it is under.
    pub fn changes_to(&self, session_uid: &str) -> Subscription {
        self.kubernetes.subscribe([Topic::Session(session_uid.to_owned()), Topic::Settings])
    }

    /// An exact id beats the longest pattern.
    pub fn tenant(&self, id: &str) -> Result<Arc<SandboxTenant>, Problem> {
        let patterns = (0..=id.len()).rev().filter_map(|length| Some(format!("{}*", id.get(..length)?)));
        let mut matches =
            std::iter::once(id.to_owned()).chain(patterns).map(|id| self.tenants.find(&SandboxTenant::with_id(&id)));
        match matches.find(|found| !found.is_empty()).as_deref() {
            Some([tenant]) => Ok(tenant.clone()),
            Some(_) => Err(Cause::TenantAmbiguous
                .because(format!("Several SandboxTenants serve the id {id}; remove it from all but one."))),
            None => Err(Cause::TenantNotFound.because(format!("No SandboxTenant serves the id {id}."))),
        }
    }

    pub fn namespace_of<'a>(&'a self, tenant: &'a SandboxTenant) -> &'a str {
        tenant
            .spec
            .namespace
            .as_deref()
            .or(self.install.sandbox_namespaces.first().map(String::as_str))
            .unwrap_or_default()
    }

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
        let (tenant, id) = (self.tenant(&session.spec.tenant)?, &session.spec.tenant);
        let namespace = self.namespace_of(&tenant);
        if namespace != session.namespace_name() {
            return Err(
                Cause::NotGranted.because(format!("The sessions of tenant {id} belong in the namespace {namespace}."))
            );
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
        let keys = || {
            let tenant = self.tenant(&session.spec.tenant).ok()?;
            Some((Key::of(&tenant.metadata), Key::new(session.namespace_name(), template_name(session, &tenant))))
        };
        let Some((tenant, template)) = keys() else { return Ok(()) };
        tokio::try_join!(self.tenants.catch_up(&tenant), self.templates.catch_up(&template))?;
        match keys() {
            Some((_, now)) if now != template => self.templates.catch_up(&now).await,
            _ => Ok(()),
        }
    }

    pub fn expiry(&self, session: &SandboxSession) -> Timestamp {
        entitlements::expiry(
            session,
            self.tenant_and_template(session).ok().as_ref().map(|(_, template)| &template.spec),
        )
    }

    pub fn is_live(&self, session: &SandboxSession) -> bool {
        Timestamp::now() < self.expiry(session)
    }

    pub fn session(&self, uid: &str) -> Option<Arc<SandboxSession>> {
        self.sessions.find(&SandboxSession::with_uid(uid)).pop()
    }

    /// Of the sessions that name a thread, the one that holds it or is next to.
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
        self.pod_of(session).filter(|pod| pod.is_usable() && !session.is_done_with_pod(&pod.uid))
    }

    /// A session has one pod. Only a deposed leader can have made another, which is never inspected.
    pub fn pod_of(&self, session: &SandboxSession) -> Option<Arc<SandboxPod>> {
        let pods = self
            .pods
            .find(&SandboxPod::of_session(session.id()))
            .into_iter()
            .filter(|pod| pod.namespace == session.namespace_name());
        pods.min_by_key(|pod| (pod.inspection.is_none(), pod.is_leaving(), pod.created_at))
    }
}

fn template_name<'a>(session: &'a SandboxSession, tenant: &'a SandboxTenant) -> &'a str {
    let own = session.spec.template.as_deref().or(session.state().template.as_deref());
    own.or(tenant.spec.templates.first().map(String::as_str)).unwrap_or_default()
}

async fn egress_address(kubernetes: &Kubernetes, namespace: &str) -> IpAddr {
    let services = Api::<Service>::namespaced(kubernetes.client().clone(), namespace);
    loop {
        match kubernetes.call(services.get(EGRESS_SERVICE)).await.map(|service| service.spec?.cluster_ip?.parse().ok())
        {
            Ok(Some(address)) => return address,
            outcome => tracing::warn!(?outcome, "the Service {EGRESS_SERVICE} has no address yet"),
        }
        tokio::time::sleep(std::time::Duration::from_secs(1)).await;
    }
}
