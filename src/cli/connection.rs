//! How the CLI reaches a gateway: by its address or, with only a kubeconfig, through a forwarded port.

use std::path::{Path, PathBuf};

use anyhow::Context;
use k8s_openapi::api::{
    authentication::v1::{TokenRequest, TokenRequestSpec},
    core::v1::{ConfigMap, Pod, ServiceAccount},
};
use kube::{
    Api, ResourceExt,
    api::{ListParams, PostParams},
};
use thimble_model::install::{CA_CONFIG_MAP, GATEWAY_PORT, key};
use thimble_proto::v1::{CallOptions, SessionRef};
use tokio::net::TcpListener;

use super::Output;
use crate::client::Client;

#[derive(clap::Args)]
#[expect(clippy::doc_markdown, reason = "the comments are help text")]
#[command(next_help_heading = "Connection")]
pub struct Settings {
    /// The gateway's HOST:PORT. Without it, the kubeconfig is used to reach one
    #[arg(long, global = true, env = "THIMBLE_ADDR")]
    addr: Option<String>,
    /// The CA of the gateway's certificate
    #[arg(long, global = true, env = "THIMBLE_CA_FILE")]
    ca_file: Option<PathBuf>,
    /// An API key, or a service account's, OIDC or sub-agent's token [env: THIMBLE_TOKEN]
    #[arg(long, global = true)]
    token: Option<String>,
    /// A file that holds the token [env: THIMBLE_TOKEN_FILE]
    #[arg(long, global = true)]
    token_file: Option<String>,
    /// Use the kubeconfig to get a token for this [NAMESPACE/]NAME [env: THIMBLE_SERVICE_ACCOUNT]
    #[arg(long, global = true)]
    service_account: Option<String>,
    /// Needed only if the credential serves several tenants
    #[arg(long, global = true, env = "THIMBLE_TENANT", default_value = "", hide_default_value = true)]
    tenant: String,
    /// Thimble's namespace, for the kubeconfig
    #[arg(long, global = true, env = "THIMBLE_NAMESPACE", default_value = "thimble-system")]
    pub system_namespace: String,
}

pub struct Remote {
    pub client: Client,
    pub tenant: String,
    pub output: Output,
}

/// What any call that acts in a sandbox may add.
#[derive(clap::Args, Clone, Default)]
pub struct Options {
    /// Why, for approvers and the audit trail
    #[arg(long, global = true)]
    intent: Option<String>,
    /// If the policy asks, wait this long for the decision
    #[arg(long, global = true, value_name = "DURATION")]
    wait: Option<thimble_policy::Span>,
    /// Refuse if files have been lost since this incarnation
    #[arg(long, global = true)]
    incarnation: Option<String>,
}

impl Options {
    pub fn wire(&self) -> CallOptions {
        CallOptions {
            incarnation: self.incarnation.clone().unwrap_or_default(),
            intent: self.intent.clone().unwrap_or_default(),
            approval_wait_seconds: self
                .wait
                .map_or(0, |wait| wait.get().as_secs().max(1).try_into().unwrap_or(u32::MAX)),
        }
    }
}

impl Remote {
    pub fn session(&self, thread: String) -> SessionRef {
        SessionRef { tenant: self.tenant.clone(), thread }
    }
}

/// A request with its tenant, and with the defaults for every field that is not given.
macro_rules! request {
    ($remote:expr, $request:ident { $($fields:tt)* }) => {{
        #[allow(clippy::needless_update, reason = "some requests give every field")]
        let request = thimble_proto::v1::$request { tenant: $remote.tenant.clone(), $($fields)*, ..Default::default() };
        request
    }};
}
pub(super) use request;

fn read(path: impl AsRef<Path>) -> anyhow::Result<String> {
    let path = path.as_ref();
    let text = std::fs::read_to_string(path).with_context(|| format!("cannot read {}", path.display()))?;
    Ok(text.trim_start_matches('\u{feff}').to_owned())
}

impl Settings {
    pub async fn connect(&self, output: Output) -> anyhow::Result<Remote> {
        let token = self.token().await?;
        let ca = self.ca_file.as_ref().map(read).transpose()?;
        let client = if let Some(address) = self.addr.as_ref().filter(|address| !address.is_empty()) {
            Client::connect(
                address,
                ca.as_ref().map(String::as_bytes),
                None,
                &token.context("give a credential, with THIMBLE_TOKEN or --token")?,
            )
            .await?
        } else {
            self.connect_through_cluster(ca, token)
                .await
                .context("THIMBLE_ADDR is not set, and the kubeconfig leads to no gateway")?
        };
        Ok(Remote { client: client.inspecting(super::output::remark_notices), tenant: self.tenant.clone(), output })
    }

    /// Any flag wins over any variable, which is why clap does not read these variables.
    async fn token(&self) -> anyhow::Result<Option<String>> {
        let flags = [&self.token, &self.token_file, &self.service_account].map(Clone::clone);
        let variables =
            ["TOKEN", "TOKEN_FILE", "SERVICE_ACCOUNT"].map(|name| std::env::var(format!("THIMBLE_{name}")).ok());
        for given in [flags, variables] {
            match given.map(|value| value.filter(|value| !value.is_empty())) {
                [Some(token), ..] => return Ok(Some(token)),
                [_, Some(file), _] => return read(file).map(Some),
                [.., Some(account)] => return self.request_token(&account).await.map(Some),
                [None, None, None] => {}
            }
        }
        Ok(None)
    }

    async fn connect_through_cluster(&self, ca: Option<String>, token: Option<String>) -> anyhow::Result<Client> {
        let (cluster, namespace) = (kube::Client::try_default().await?, &self.system_namespace);
        let pods = Api::<Pod>::namespaced(cluster.clone(), namespace);
        let gateways = pods
            .list(&ListParams::default().labels("app.kubernetes.io/name=thimble,app.kubernetes.io/component=gateway"))
            .await?;
        let gateway = gateways
            .iter()
            .find(|pod| is_ready(pod))
            .with_context(|| format!("no gateway is ready in the namespace {namespace}"))?
            .name_any();
        let mut published =
            Api::<ConfigMap>::namespaced(cluster, namespace).get(CA_CONFIG_MAP).await?.data.unwrap_or_default();
        let ca = ca.or_else(|| published.remove(key::CA)).filter(|pem| !pem.is_empty());
        let token = match token {
            Some(token) => token,
            None => self.request_token("thimble-demo").await?,
        };
        let listener = TcpListener::bind("127.0.0.1:0").await?;
        let address = listener.local_addr()?.to_string();
        let mut forwarder = pods.portforward(&gateway, &[GATEWAY_PORT]).await?;
        let mut remote = forwarder.take_stream(GATEWAY_PORT).context("the port was not forwarded")?;
        tokio::spawn(async move {
            tokio::io::copy_bidirectional(&mut thimble_proto::transport::accept(&listener).await, &mut remote).await
        });
        Client::connect(
            &address,
            ca.as_ref().map(String::as_bytes),
            published.get(key::SERVER_NAME).map(String::as_str),
            &token,
        )
        .await
    }

    async fn request_token(&self, account: &str) -> anyhow::Result<String> {
        let cluster = kube::Client::try_default().await.context("a service account's token needs a kubeconfig")?;
        let (namespace, name) = account.split_once('/').unwrap_or((&self.system_namespace, account));
        let spec = TokenRequestSpec { audiences: vec!["thimble".into()], ..TokenRequestSpec::default() };
        let (accounts, request) =
            (Api::<ServiceAccount>::namespaced(cluster, namespace), TokenRequest { spec, ..TokenRequest::default() });
        let issued = accounts.create_token_request(name, &PostParams::default(), &request).await;
        let issued = issued.with_context(|| format!("no token can be made for {namespace}/{name}"))?;
        issued.status.map(|status| status.token).context("Kubernetes gave no token")
    }
}

pub fn is_ready(pod: &Pod) -> bool {
    let mut conditions = pod.status.iter().flat_map(|status| status.conditions.iter().flatten());
    pod.metadata.deletion_timestamp.is_none()
        && conditions.any(|condition| condition.type_ == "Ready" && condition.status == "True")
}
