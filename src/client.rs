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

#[derive(Clone)]
pub struct Client {
    channel: Channel,
    bearer: Bearer,
    /// Sees the headers of every reply.
    inspect: Inspector,
}

pub type Inspector = fn(http::Response<Body>) -> http::Response<Body>;
type Transport = InterceptedService<MapResponse<Channel, Inspector>, Bearer>;

#[derive(Clone)]
pub struct Bearer(AsciiMetadataValue);

impl Interceptor for Bearer {
    fn call(&mut self, mut request: tonic::Request<()>) -> tonic::Result<tonic::Request<()>> {
        request.metadata_mut().insert("authorization", self.0.clone());
        Ok(request)
    }
}

macro_rules! services {
    ($($name:ident: $client:ident,)+) => {$(
        pub fn $name(&self) -> $client<Transport> {
            $client::new(InterceptedService::new(MapResponse::new(self.channel.clone(), self.inspect), self.bearer.clone()))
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
        let tls = ca_pem.map_or_else(
            || ClientTlsConfig::new().with_native_roots(),
            |pem| ClientTlsConfig::new().ca_certificate(Certificate::from_pem(pem)),
        );
        let tls = server_name.into_iter().fold(tls, ClientTlsConfig::domain_name);
        let url = format!("https://{}", address.trim().trim_start_matches("https://"));
        let endpoint =
            Endpoint::from_shared(url).with_context(|| format!("{address:?} is not HOST:PORT"))?.tls_config(tls)?;
        let connector = tower::service_fn(async |uri: http::Uri| {
            let host = uri.host().unwrap_or_default().trim_matches(['[', ']']);
            let tcp = TcpStream::connect((host, uri.port_u16().unwrap_or(443))).await?;
            if tcp.peer_addr().is_ok_and(|peer| ranges::is_near(peer.ip())) {
                transport::unpaced(&tcp);
            }
            tcp.set_nodelay(true).map(|()| TokioIo::new(Socket::from(tcp)))
        });
        let endpoint = transport::tuned(endpoint).connect_timeout(Duration::from_secs(10));
        let channel = endpoint.connect_with_connector(connector).await;
        let mut header: AsciiMetadataValue =
            format!("Bearer {}", token.trim()).parse().context("the token has characters that no token has")?;
        header.set_sensitive(true);
        let channel = channel.with_context(|| format!("cannot connect to the gateway at {address}"))?;
        Ok(Self { channel, bearer: Bearer(header), inspect: |response| response })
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
