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
use crate::{client::Client, proxy};

pub const GATEWAY_SELECTOR: &str = "app.kubernetes.io/name=thimble,app.kubernetes.io/component=gateway";
/// Used with a kubeconfig when no credential is given.
const DEMO_SERVICE_ACCOUNT: &str = "thimble-demo";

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

/// A connection to the gateway, with the options that every verb shares.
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
    pub fn to_proto(&self) -> CallOptions {
        let approval_wait_seconds = match self.wait {
            // Zero means not to wait, so a wait of less than a second is rounded up.
            Some(wait) => wait.get().as_secs().max(1).try_into().unwrap_or(u32::MAX),
            None => 0,
        };
        CallOptions {
            incarnation: self.incarnation.clone().unwrap_or_default(),
            intent: self.intent.clone().unwrap_or_default(),
            approval_wait_seconds,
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

/// Reads a file, without the byte order mark that some editors put first.
fn read_text(path: impl AsRef<Path>) -> anyhow::Result<String> {
    let path = path.as_ref();
    let text = std::fs::read_to_string(path).with_context(|| format!("cannot read {}", path.display()))?;
    Ok(text.trim_start_matches('\u{feff}').to_owned())
}

/// Where the token comes from.
#[derive(Debug, PartialEq)]
enum TokenSource {
    Literal(String),
    File(String),
    ServiceAccount(String),
}

impl TokenSource {
    /// The first that is given. An empty value counts as not given.
    fn choose(token: Option<String>, file: Option<String>, account: Option<String>) -> Option<Self> {
        let non_empty = |value: Option<String>| value.filter(|value| !value.is_empty());
        let token = non_empty(token).map(Self::Literal);
        let file = non_empty(file).map(Self::File);
        let account = non_empty(account).map(Self::ServiceAccount);
        token.or(file).or(account)
    }

    fn from_environment() -> Option<Self> {
        let variable = |name| std::env::var(name).ok();
        Self::choose(variable("THIMBLE_TOKEN"), variable("THIMBLE_TOKEN_FILE"), variable("THIMBLE_SERVICE_ACCOUNT"))
    }
}

impl Settings {
    pub async fn connect(&self, output: Output) -> anyhow::Result<Remote> {
        let token = self.token().await?;
        let ca = self.ca_file.as_ref().map(read_text).transpose()?;
        let address = self.addr.as_deref().unwrap_or_default();
        let client = if address.is_empty() {
            let connected = self.connect_through_cluster(ca, token).await;
            connected.context("THIMBLE_ADDR is not set, and the kubeconfig leads to no gateway")?
        } else {
            let token = token.context("give a credential, with THIMBLE_TOKEN or --token")?;
            Client::connect(address, ca.as_ref().map(String::as_bytes), None, &token).await?
        };
        let client = client.inspecting(super::output::print_response_notices);
        Ok(Remote { client, tenant: self.tenant.clone(), output })
    }

    /// Any of the three flags wins over any of the three variables, which is why clap does not read the variables.
    async fn token(&self) -> anyhow::Result<Option<String>> {
        let from_flags = TokenSource::choose(self.token.clone(), self.token_file.clone(), self.service_account.clone());
        let Some(source) = from_flags.or_else(TokenSource::from_environment) else { return Ok(None) };
        let token = match source {
            TokenSource::Literal(token) => token,
            TokenSource::File(path) => read_text(path)?,
            TokenSource::ServiceAccount(account) => self.request_token(&account).await?,
        };
        Ok(Some(token))
    }

    /// Forwards a local port to a gateway pod, for one connection, and connects to that port.
    async fn connect_through_cluster(&self, ca: Option<String>, token: Option<String>) -> anyhow::Result<Client> {
        let cluster = proxy::kubernetes().await?;
        let namespace = &self.system_namespace;
        let pods = Api::<Pod>::namespaced(cluster.clone(), namespace);
        let gateways = pods.list(&ListParams::default().labels(GATEWAY_SELECTOR)).await?;
        let gateway = gateways.iter().find(|pod| is_ready(pod));
        let gateway = gateway.with_context(|| format!("no gateway is ready in the namespace {namespace}"))?;

        let config_map = Api::<ConfigMap>::namespaced(cluster, namespace).get(CA_CONFIG_MAP).await?;
        let mut published = config_map.data.unwrap_or_default();
        let ca = ca.or_else(|| published.remove(key::CA)).filter(|pem| !pem.is_empty());
        let server_name = published.get(key::SERVER_NAME).map(String::as_str);
        let token = match token {
            Some(token) => token,
            None => self.request_token(DEMO_SERVICE_ACCOUNT).await?,
        };

        let listener = TcpListener::bind("127.0.0.1:0").await?;
        let address = listener.local_addr()?.to_string();
        let mut forwarder = pods.portforward(&gateway.name_any(), &[GATEWAY_PORT]).await?;
        let mut remote = forwarder.take_stream(GATEWAY_PORT).context("the port was not forwarded")?;
        tokio::spawn(async move {
            let mut local = thimble_proto::transport::accept(&listener).await;
            tokio::io::copy_bidirectional(&mut local, &mut remote).await
        });
        Client::connect(&address, ca.as_ref().map(String::as_bytes), server_name, &token).await
    }

    /// Asks Kubernetes for a token of the service account `[NAMESPACE/]NAME`.
    async fn request_token(&self, account: &str) -> anyhow::Result<String> {
        let cluster = proxy::kubernetes().await.context("a service account's token needs a kubeconfig")?;
        let (namespace, name) = account.split_once('/').unwrap_or((&self.system_namespace, account));
        let spec = TokenRequestSpec { audiences: vec!["thimble".into()], ..TokenRequestSpec::default() };
        let request = TokenRequest { spec, ..TokenRequest::default() };
        let accounts = Api::<ServiceAccount>::namespaced(cluster, namespace);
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_token_wins_over_a_file_and_a_file_over_a_service_account() {
        let cases = [
            ("t", "f", "a", Some(TokenSource::Literal("t".into()))),
            ("", "f", "a", Some(TokenSource::File("f".into()))),
            ("", "", "a", Some(TokenSource::ServiceAccount("a".into()))),
            ("", "", "", None),
        ];
        for (token, file, account, expected) in cases {
            assert_eq!(TokenSource::choose(Some(token.into()), Some(file.into()), Some(account.into())), expected);
        }
    }

    #[test]
    fn the_wait_for_an_approval_is_sent_in_seconds() {
        for (wait, expected) in [(None, 0), (Some("1s"), 1), (Some("2m"), 120)] {
            let options = Options { wait: wait.map(|wait| wait.parse().unwrap()), ..Options::default() };
            assert_eq!(options.to_proto().approval_wait_seconds, expected, "{wait:?}");
        }
    }
}
