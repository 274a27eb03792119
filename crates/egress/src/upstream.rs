//! Reaches the outside: directly, or through a company's proxy.

use std::{
    collections::HashMap,
    io,
    net::{IpAddr, SocketAddr},
    sync::Arc,
    time::{Duration, Instant},
};

use anyhow::Context;
use http::HeaderValue;
use hyper_util::rt::TokioIo;
use parking_lot::Mutex;
use rustls::pki_types::ServerName;
use thimble_model::names::Host;
use thimble_proto::transport;
use tokio::{
    io::{AsyncRead, AsyncWrite},
    net::TcpStream,
    time::timeout,
};
use tokio_rustls::{TlsConnector, client::TlsStream};

use super::credentials::basic;

const RESOLVED_FOR: Duration = Duration::from_secs(5);
const MAX_RESOLVED: usize = 10_000;
/// For each of a name's addresses.
const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);

#[derive(clap::Args)]
#[group(id = "upstream")]
pub struct Settings {
    /// A proxy to go through, as `http://[USER:PASSWORD@]HOST:PORT`
    #[arg(long, env = "THIMBLE_UPSTREAM_PROXY", hide_env_values = true)]
    upstream_proxy: Option<String>,
    /// The hosts to reach without it
    #[arg(long, value_delimiter = ',')]
    upstream_bypass: Vec<Host>,
    /// More CAs for the servers whose TLS the proxy ends, in PEM
    #[arg(long, allow_hyphen_values = true)]
    extra_ca: Option<String>,
}

pub struct Parent {
    address: String,
    pub authorization: Option<HeaderValue>,
}

pub struct Upstream {
    parent: Option<Parent>,
    bypass: Vec<Host>,
    tls: TlsConnector,
    resolved: Mutex<HashMap<Host, (Instant, Vec<IpAddr>)>>,
}

impl Upstream {
    pub fn new(settings: Settings) -> anyhow::Result<Self> {
        let mut roots = transport::roots(settings.extra_ca.unwrap_or_default().as_bytes()).context("egress.extraCa")?;
        roots.add_parsable_certificates(rustls_native_certs::load_native_certs().certs);
        let tls = Arc::new(transport::client_config()?.with_root_certificates(roots).with_no_client_auth()).into();
        let parent = settings
            .upstream_proxy
            .as_deref()
            .map(str::trim)
            .filter(|url| !url.is_empty())
            .map(Parent::parse)
            .transpose()?;
        Ok(Self { parent, bypass: settings.upstream_bypass, tls, resolved: Mutex::default() })
    }

    pub fn parent_for(&self, host: &Host) -> Option<&Parent> {
        self.parent.as_ref().filter(|_| !self.bypass.iter().any(|direct| direct.covers(host)))
    }

    /// With a final dot, so that no search domain is tried.
    pub async fn resolve(&self, host: &Host) -> io::Result<Vec<IpAddr>> {
        if let Some((_, addresses)) = self.resolved.lock().get(host).filter(|(at, _)| at.elapsed() < RESOLVED_FOR) {
            return Ok(addresses.clone());
        }
        let addresses: Vec<_> =
            tokio::net::lookup_host((format!("{host}."), 0)).await?.map(|found| found.ip()).collect();
        let mut resolved = self.resolved.lock();
        if resolved.len() >= MAX_RESOLVED {
            resolved.clear();
        }
        resolved.insert(host.clone(), (Instant::now(), addresses.clone()));
        Ok(addresses)
    }

    /// Verifies the server as the sandbox would have.
    pub async fn secure<T: AsyncRead + AsyncWrite + Unpin>(&self, host: &Host, stream: T) -> io::Result<TlsStream<T>> {
        let name = ServerName::try_from(host.to_string()).map_err(io::Error::other)?;
        timeout(CONNECT_TIMEOUT * 2, self.tls.connect(name, stream)).await?
    }
}

pub async fn dial(addresses: &[IpAddr], port: u16) -> io::Result<TcpStream> {
    let mut failure = io::Error::other("it has no address");
    for &address in addresses.iter().take(4) {
        match connect(SocketAddr::new(address, port)).await {
            Ok(tcp) => return Ok(tcp),
            Err(error) => failure = error,
        }
    }
    Err(failure)
}

async fn connect(address: impl tokio::net::ToSocketAddrs) -> io::Result<TcpStream> {
    let tcp = timeout(CONNECT_TIMEOUT, TcpStream::connect(address)).await??;
    tcp.set_nodelay(true).map(|()| tcp)
}

impl Parent {
    fn parse(text: &str) -> anyhow::Result<Self> {
        let url = reqwest::Url::parse(text)
            .ok()
            .filter(|url| url.scheme() == "http")
            .context("the upstream proxy must be an http:// URL")?;
        let decode = |text: &str| percent_encoding::percent_decode_str(text).collect::<Vec<_>>();
        let authorization =
            url.password().map(|password| basic(&decode(url.username()), &decode(password))).map(HeaderValue::try_from);
        let address = format!("{}:{}", url.host_str().unwrap_or_default(), url.port_or_known_default().unwrap_or(80));
        Ok(Self { address, authorization: authorization.transpose()? })
    }

    pub async fn connect(&self) -> io::Result<TcpStream> {
        connect(self.address.as_str()).await
    }

    /// Also returns what the server has already said.
    pub async fn tunnel(&self, host: &Host, port: u16) -> io::Result<(TcpStream, bytes::Bytes)> {
        let exchange = async {
            let (mut sender, connection) =
                hyper::client::conn::http1::handshake(TokioIo::new(self.connect().await?)).await?;
            tokio::spawn(connection.with_upgrades());
            let mut request = http::Request::connect(format!("{host}:{port}"))
                .header(http::header::HOST, format!("{host}:{port}"))
                .body(String::new())?;
            request
                .headers_mut()
                .extend(self.authorization.clone().map(|value| (http::header::PROXY_AUTHORIZATION, value)));
            let response = sender.send_request(request).await?;
            anyhow::ensure!(response.status().is_success(), "the upstream proxy answered {}", response.status());
            let parts =
                hyper::upgrade::on(response).await?.downcast::<TokioIo<TcpStream>>().ok().context("no tunnel")?;
            Ok((parts.io.into_inner(), parts.read_buf))
        };
        timeout(CONNECT_TIMEOUT * 4, exchange).await?.map_err(io::Error::other)
    }
}
