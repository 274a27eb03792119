//! A client of the gateway, for the CLI and the benchmark.

use std::time::Duration;

use anyhow::Context;
use hyper_util::rt::TokioIo;
use thimble_model::entitlements::ranges;
use thimble_proto::{
    Socket, transport,
    v1::{
        approval_service_client::ApprovalServiceClient, audit_service_client::AuditServiceClient,
        exec_service_client::ExecServiceClient, file_service_client::FileServiceClient,
        session_service_client::SessionServiceClient, snapshot_service_client::SnapshotServiceClient,
        tenant_service_client::TenantServiceClient,
    },
};
use tokio::net::TcpStream;
use tonic::{
    body::Body,
    metadata::AsciiMetadataValue,
    service::{Interceptor, interceptor::InterceptedService},
    transport::{Certificate, Channel, ClientTlsConfig, Endpoint},
};
use tower::util::MapResponse;

use crate::proxy::Proxy;

const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);

#[derive(Clone)]
pub struct Client {
    channel: Channel,
    bearer: Bearer,
    /// Sees the headers of every reply.
    inspect: Inspector,
}

/// A function that is shown each response before its body is read.
pub type Inspector = fn(http::Response<Body>) -> http::Response<Body>;
type Transport = InterceptedService<MapResponse<Channel, Inspector>, Bearer>;

/// Adds the `authorization` header to every call.
#[derive(Clone)]
pub struct Bearer(AsciiMetadataValue);

impl Bearer {
    fn new(token: &str) -> anyhow::Result<Self> {
        let text = format!("Bearer {}", token.trim());
        let mut header: AsciiMetadataValue = text.parse().context("the token has characters that no token has")?;
        header.set_sensitive(true);
        Ok(Self(header))
    }
}

impl Interceptor for Bearer {
    fn call(&mut self, mut request: tonic::Request<()>) -> tonic::Result<tonic::Request<()>> {
        request.metadata_mut().insert("authorization", self.0.clone());
        Ok(request)
    }
}

/// Defines a method for each service, which returns its gRPC client.
macro_rules! services {
    ($($name:ident: $client:ident,)+) => {$(
        pub fn $name(&self) -> $client<Transport> {
            $client::new(self.transport())
        }
    )+};
}

impl Client {
    /// With no CA, the system's are trusted. `server_name` is for an address that is not the gateway's own.
    pub async fn connect(
        address: &str,
        ca_pem: Option<&[u8]>,
        server_name: Option<&str>,
        token: &str,
    ) -> anyhow::Result<Self> {
        let mut tls = match ca_pem {
            Some(pem) => ClientTlsConfig::new().ca_certificate(Certificate::from_pem(pem)),
            None => ClientTlsConfig::new().with_native_roots(),
        };
        if let Some(name) = server_name {
            tls = tls.domain_name(name);
        }
        let url = format!("https://{}", address.trim().trim_start_matches("https://"));
        let endpoint = Endpoint::from_shared(url).with_context(|| format!("{address:?} is not HOST:PORT"))?;
        let endpoint = transport::with_http2_settings(endpoint.tls_config(tls)?).connect_timeout(CONNECT_TIMEOUT);
        let connected = endpoint.connect_with_connector(tower::service_fn(connect_tcp)).await;
        // A malformed token is reported in preference to a failure to connect.
        let bearer = Bearer::new(token)?;
        let channel = connected.with_context(|| format!("cannot connect to the gateway at {address}"))?;
        Ok(Self { channel, bearer, inspect: |response| response })
    }

    fn transport(&self) -> Transport {
        let inspected = MapResponse::new(self.channel.clone(), self.inspect);
        InterceptedService::new(inspected, self.bearer.clone())
    }

    #[must_use]
    pub fn inspecting(self, inspect: Inspector) -> Self {
        Self { inspect, ..self }
    }

    services! {
        sessions: SessionServiceClient,
        exec: ExecServiceClient,
        files: FileServiceClient,
        approvals: ApprovalServiceClient,
        audit: AuditServiceClient,
        snapshots: SnapshotServiceClient,
        tenants: TenantServiceClient,
    }
}

async fn connect_tcp(uri: http::Uri) -> anyhow::Result<TokioIo<Socket>> {
    if let Some(proxy) = Proxy::from_environment(&uri)? {
        return Ok(TokioIo::new(Socket::from(proxy.connect(uri).await?)));
    }
    // A URI has brackets around an IPv6 address.
    let host = uri.host().unwrap_or_default().trim_matches(['[', ']']);
    let port = uri.port_u16().unwrap_or(443);
    let tcp = TcpStream::connect((host, port)).await?;
    if tcp.peer_addr().is_ok_and(|peer| ranges::is_private(peer.ip())) {
        transport::without_bbr(&tcp);
    }
    tcp.set_nodelay(true)?;
    Ok(TokioIo::new(Socket::from(tcp)))
}
