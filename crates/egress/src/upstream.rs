//! Reaches the outside: directly, or through a company's proxy.

use std::{
    io,
    net::{IpAddr, SocketAddr},
    sync::Arc,
    time::Duration,
};

use anyhow::Context;
use bytes::Bytes;
use hickory_proto::rr::{Name, RData, RecordType};
use hickory_resolver::{TokioResolver, config::LookupIpStrategy, net::NetError};
use http::{HeaderValue, header};
use hyper_util::rt::TokioIo;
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

/// Answers are kept this long whatever their TTL, so that a burst of connections costs one lookup.
const DNS_CACHE_TTL: Duration = Duration::from_secs(5);
/// For a name that has no address of a family.
const DNS_NEGATIVE_CACHE_TTL: Duration = Duration::from_secs(1);
const DNS_CACHE_CAPACITY: u64 = 20_000;
/// For a sandbox's query. Its resolver waits five seconds, and should get an answer before then.
const LOOKUP_TIMEOUT: Duration = Duration::from_secs(4);
/// Of each family.
const MAX_ADDRESSES_TRIED: usize = 4;
/// For each of a name's addresses.
const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);
const TLS_HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(10);
const PARENT_TUNNEL_TIMEOUT: Duration = Duration::from_secs(20);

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

/// The company's proxy, through which this one reaches the outside.
pub struct ParentProxy {
    address: String,
    pub authorization: Option<HeaderValue>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum LookupFailure {
    NoSuchName,
    /// The name servers timed out or failed, so the name may well exist.
    NoAnswer,
}

pub struct Upstream {
    parent: Option<ParentProxy>,
    bypass: Vec<Host>,
    tls: TlsConnector,
    resolver: TokioResolver,
}

impl Upstream {
    pub fn new(settings: Settings) -> anyhow::Result<Self> {
        let extra_ca = settings.extra_ca.unwrap_or_default();
        let mut roots = transport::roots(extra_ca.as_bytes()).context("egress.extraCa")?;
        roots.add_parsable_certificates(rustls_native_certs::load_native_certs().certs);
        let config = transport::client_config()?.with_root_certificates(roots).with_no_client_auth();
        let parent_url = settings.upstream_proxy.as_deref().unwrap_or_default().trim();
        let parent = if parent_url.is_empty() { None } else { Some(ParentProxy::parse(parent_url)?) };
        Ok(Self {
            parent,
            bypass: settings.upstream_bypass,
            tls: TlsConnector::from(Arc::new(config)),
            resolver: resolver().context("cannot read /etc/resolv.conf")?,
        })
    }

    /// The proxy through which to reach the host, or `None` to connect directly.
    pub fn parent_for(&self, host: &Host) -> Option<&ParentProxy> {
        let parent = self.parent.as_ref()?;
        let is_bypassed = self.bypass.iter().any(|pattern| pattern.covers(host));
        if is_bypassed { None } else { Some(parent) }
    }

    pub async fn resolve(&self, host: &Host) -> io::Result<Vec<IpAddr>> {
        let name = absolute_name(host).map_err(io::Error::other)?;
        let found = self.resolver.lookup_ip(name).await.map_err(io::Error::other)?;
        Ok(found.iter().collect())
    }

    /// The name's records of one type, with any alias followed and left out.
    pub async fn records(&self, host: &Host, kind: RecordType) -> Result<Vec<RData>, LookupFailure> {
        let lookup = async {
            let found = self.resolver.lookup(absolute_name(host)?, kind).await?;
            let of_kind = found.answers().iter().filter(|record| record.record_type() == kind);
            Ok(of_kind.map(|record| record.data.clone()).collect())
        };
        let lookup = async {
            let outcome = lookup.await.or_else(|error| no_records_or_failure(&error));
            // Some servers say NXDOMAIN for a type that a name lacks, and a resolver would then drop its addresses too.
            if outcome == Err(LookupFailure::NoSuchName) && self.resolve(host).await.is_ok() {
                return Ok(Vec::new());
            }
            outcome
        };
        timeout(LOOKUP_TIMEOUT, lookup).await.unwrap_or(Err(LookupFailure::NoAnswer))
    }

    /// Starts TLS on the stream, and verifies the server as the sandbox would have.
    pub async fn start_tls<T: AsyncRead + AsyncWrite + Unpin>(
        &self,
        host: &Host,
        stream: T,
    ) -> io::Result<TlsStream<T>> {
        let name = ServerName::try_from(host.to_string()).map_err(io::Error::other)?;
        timeout(TLS_HANDSHAKE_TIMEOUT, self.tls.connect(name, stream)).await?
    }
}

/// The final dot keeps the resolver from trying the cluster's search domains.
fn absolute_name(host: &Host) -> Result<Name, NetError> {
    Ok(Name::from_ascii(format!("{host}."))?)
}

fn no_records_or_failure(error: &NetError) -> Result<Vec<RData>, LookupFailure> {
    if error.is_nx_domain() {
        Err(LookupFailure::NoSuchName)
    } else if error.is_no_records_found() {
        Ok(Vec::new())
    } else {
        Err(LookupFailure::NoAnswer)
    }
}

/// Asks the name servers that the kubelet gave the pod.
fn resolver() -> anyhow::Result<TokioResolver> {
    let mut builder = TokioResolver::builder_tokio()?;
    let options = builder.options_mut();
    options.ip_strategy = LookupIpStrategy::Ipv4AndIpv6;
    options.cache_size = DNS_CACHE_CAPACITY;
    options.positive_min_ttl = Some(DNS_CACHE_TTL);
    options.positive_max_ttl = Some(DNS_CACHE_TTL);
    options.negative_min_ttl = Some(DNS_NEGATIVE_CACHE_TTL);
    options.negative_max_ttl = Some(DNS_NEGATIVE_CACHE_TTL);
    Ok(builder.build()?)
}

/// Tries the addresses in turn, IPv4 first. If none answers, the error is that of the last.
pub async fn dial(addresses: &[IpAddr], port: u16) -> io::Result<TcpStream> {
    let (ipv4, ipv6): (Vec<IpAddr>, Vec<IpAddr>) = addresses.iter().partition(|address| address.is_ipv4());
    let mut failure = io::Error::other("it has no address");
    for &address in ipv4.iter().take(MAX_ADDRESSES_TRIED).chain(ipv6.iter().take(MAX_ADDRESSES_TRIED)) {
        match connect(SocketAddr::new(address, port)).await {
            Ok(tcp) => return Ok(tcp),
            Err(error) => failure = error,
        }
    }
    Err(failure)
}

async fn connect(address: impl tokio::net::ToSocketAddrs) -> io::Result<TcpStream> {
    let tcp = timeout(CONNECT_TIMEOUT, TcpStream::connect(address)).await??;
    tcp.set_nodelay(true)?;
    Ok(tcp)
}

impl ParentProxy {
    fn parse(text: &str) -> anyhow::Result<Self> {
        let url = reqwest::Url::parse(text)
            .ok()
            .filter(|url| url.scheme() == "http")
            .context("the upstream proxy must be an http:// URL")?;
        let decode = |text: &str| percent_encoding::percent_decode_str(text).collect::<Vec<_>>();
        let authorization = match url.password() {
            Some(password) => {
                let value = basic(&decode(url.username()), &decode(password));
                Some(HeaderValue::try_from(value)?)
            }
            None => None,
        };
        let host = url.host_str().unwrap_or_default();
        let port = url.port_or_known_default().unwrap_or(80);
        Ok(Self { address: format!("{host}:{port}"), authorization })
    }

    pub async fn connect(&self) -> io::Result<TcpStream> {
        connect(self.address.as_str()).await
    }

    /// Opens a tunnel with `CONNECT`. Also returns any bytes of the server's that arrived with the proxy's reply.
    pub async fn tunnel(&self, host: &Host, port: u16) -> io::Result<(TcpStream, Bytes)> {
        let outcome = timeout(PARENT_TUNNEL_TIMEOUT, self.request_tunnel(host, port)).await?;
        outcome.map_err(io::Error::other)
    }

    async fn request_tunnel(&self, host: &Host, port: u16) -> anyhow::Result<(TcpStream, Bytes)> {
        let tcp = self.connect().await?;
        let (mut sender, connection) = hyper::client::conn::http1::handshake(TokioIo::new(tcp)).await?;
        tokio::spawn(connection.with_upgrades());
        let authority = format!("{host}:{port}");
        let mut request = http::Request::connect(&authority).header(header::HOST, &authority).body(String::new())?;
        if let Some(authorization) = &self.authorization {
            request.headers_mut().insert(header::PROXY_AUTHORIZATION, authorization.clone());
        }
        let response = sender.send_request(request).await?;
        anyhow::ensure!(response.status().is_success(), "the upstream proxy answered {}", response.status());
        let upgraded = hyper::upgrade::on(response).await?;
        let parts = upgraded.downcast::<TokioIo<TcpStream>>().ok().context("no tunnel")?;
        Ok((parts.io.into_inner(), parts.read_buf))
    }
}

#[cfg(test)]
mod tests {
    use hickory_proto::op::{Query, ResponseCode};
    use hickory_resolver::net::{DnsError, NoRecords};

    use super::*;

    #[test]
    fn only_a_name_server_that_says_so_makes_a_name_not_exist() {
        let no_records = |code| NetError::Dns(DnsError::NoRecordsFound(NoRecords::new(Query::default(), code)));
        for (error, expected) in [
            (no_records(ResponseCode::NXDomain), Err(LookupFailure::NoSuchName)),
            (no_records(ResponseCode::NoError), Ok(vec![])),
            (NetError::Timeout, Err(LookupFailure::NoAnswer)),
            (NetError::NoConnections, Err(LookupFailure::NoAnswer)),
            (NetError::Dns(DnsError::ResponseCode(ResponseCode::ServFail)), Err(LookupFailure::NoAnswer)),
            (NetError::Dns(DnsError::ResponseCode(ResponseCode::Refused)), Err(LookupFailure::NoAnswer)),
        ] {
            assert_eq!(no_records_or_failure(&error), expected, "{error}");
        }
    }

    #[test]
    fn the_parent_proxy_is_an_http_url_with_an_optional_password() {
        let cases = [
            ("http://proxy.test", Some(("proxy.test:80", None))),
            ("http://me@proxy.test:3128", Some(("proxy.test:3128", None))),
            ("http://me:%61bc@proxy.test:3128", Some(("proxy.test:3128", Some("Basic bWU6YWJj")))),
            ("https://proxy.test", None),
            ("proxy.test:3128", None),
        ];
        for (url, expected) in cases {
            let parent = ParentProxy::parse(url).ok();
            let parsed = parent.as_ref().map(|parent| {
                let authorization = parent.authorization.as_ref().map(|value| value.to_str().unwrap());
                (parent.address.as_str(), authorization)
            });
            assert_eq!(parsed, expected, "{url}");
        }
    }
}
