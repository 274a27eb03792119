//! gRPC connections from one part to another, and to daemons.

use std::{
    io,
    net::{IpAddr, SocketAddr},
    sync::{Arc, OnceLock},
    time::Duration,
};

use futures::FutureExt;
use hyper_util::rt::TokioIo;
use rustix::net::sockopt;
use rustls::{
    ClientConfig, ClientConnection, DigitallySignedStruct, Error, SignatureScheme,
    client::{
        Resumption,
        danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier},
    },
    crypto::WebPkiSupportedAlgorithms,
    pki_types::{CertificateDer, ServerName, UnixTime},
};
use thimble_model::names::sha256;
use thimble_proto::{
    Reason, Socket,
    internal::{RecordRequest, storage_service_client::StorageServiceClient},
    pod::DAEMON_PORT,
    transport::{self, Part, TLS_BUFFER},
};
use tokio::{
    net::{TcpStream, ToSocketAddrs},
    task::JoinSet,
};
use tokio_rustls::TlsConnector;
use tonic::{
    service::Routes,
    transport::{Channel, Endpoint},
};

use crate::{
    cluster::{Cache, sandbox::Inspection},
    pki::Identity,
    service::listen,
};

/// Where the gateway and the egress proxy serve the other parts.
const INTERNAL_PORT: u16 = 8444;
const CONNECT_TIMEOUT: Duration = Duration::from_secs(3);

/// Connects at the first call, and again whenever the connection is lost, with the certificate of that time.
#[derive(Clone)]
pub struct Dialer(pub Arc<Cache<Identity>>);

/// The hash of the one certificate that a daemon may show. If unset, the first that is shown sets it.
pub type Pin = Arc<OnceLock<String>>;

/// For code that must reach no daemon.
#[derive(Clone)]
pub struct PartDialer(Dialer);

impl PartDialer {
    pub fn part(&self, part: Part, host: String) -> Channel {
        self.0.part(part, host)
    }
}

impl Dialer {
    pub fn parts_only(&self) -> PartDialer {
        PartDialer(self.clone())
    }

    pub fn part(&self, part: Part, host: String) -> Channel {
        self.channel((host, INTERNAL_PORT), part.name(), |identity| Ok(identity.client.clone()))
    }

    /// A channel to a daemon, which must show the certificate that it had when it was inspected.
    pub fn inspected(&self, daemon: &Inspection) -> Channel {
        self.daemon(daemon.address, Arc::new(daemon.certificate.clone().into()))
    }

    pub fn daemon(&self, address: IpAddr, pin: Pin) -> Channel {
        let algorithms = transport::PROVIDER.signature_verification_algorithms;
        let verifier = Arc::new(PinnedVerifier { pin, algorithms });
        self.channel(SocketAddr::new(address, DAEMON_PORT), "thimbled", move |identity| {
            let builder = transport::client_config()?.dangerous().with_custom_certificate_verifier(verifier.clone());
            let mut config = builder.with_client_cert_resolver(identity.certificate.clone());
            config.alpn_protocols = vec![b"h2".to_vec()];
            config.resumption = Resumption::disabled();
            Ok(Arc::new(config))
        })
    }

    fn channel(
        &self,
        address: impl ToSocketAddrs + Clone + Send + Sync + 'static,
        name: &'static str,
        configure: impl Fn(&Identity) -> io::Result<Arc<ClientConfig>> + Send + 'static,
    ) -> Channel {
        let identities = self.0.clone();
        let connector = tower::service_fn(move |_| {
            let config = match identities.only() {
                Some(identity) => configure(&identity),
                None => Err(io::Error::other("the operator has not issued a certificate yet")),
            };
            let address = address.clone();
            let connect = async move {
                let config = config?;
                let address = tokio::net::lookup_host(address).await?.next().ok_or(io::ErrorKind::NotFound)?;
                let (tcp, _) = transport::connect_with_fast_retries(address).await?;
                tcp.set_nodelay(true)?;
                probe_when_idle(&tcp)?;
                let name = ServerName::try_from(name).map_err(io::Error::other)?;
                let enlarge_buffer = |tls: &mut ClientConnection| tls.set_buffer_limit(TLS_BUFFER);
                TlsConnector::from(config).connect_with(name, Socket::from(tcp), enlarge_buffer).await.map(TokioIo::new)
            };
            // The endpoint's own timeout would not give a `ConnectError`, by which `never_connected` knows it.
            async move { tokio::time::timeout(CONNECT_TIMEOUT, connect).await? }
        });
        // Pings go out only while a call is open, so an idle daemon is never woken.
        transport::with_http2_settings(Endpoint::from_static("http://thimble.internal"))
            .http2_keep_alive_interval(Duration::from_secs(10))
            .keep_alive_timeout(Duration::from_secs(20))
            .connect_with_connector_lazy(connector)
    }
}

/// Ends an idle connection within 20 seconds of its peer's node dying. A call that was sent on it would have an unknown
/// outcome, while one that cannot connect has certainly done nothing. The peer's kernel answers, so no daemon wakes.
fn probe_when_idle(tcp: &TcpStream) -> io::Result<()> {
    sockopt::set_socket_keepalive(tcp, true)?;
    sockopt::set_tcp_keepidle(tcp, Duration::from_secs(10))?;
    sockopt::set_tcp_keepintvl(tcp, Duration::from_secs(2))?;
    Ok(sockopt::set_tcp_keepcnt(tcp, 5)?)
}

/// A connection to a gateway, which takes the audit records of the other parts.
pub struct RecordSink(pub StorageServiceClient<Channel>);

impl RecordSink {
    /// Each record is a line of JSON. The gateway takes all of them or none.
    pub async fn deliver(&mut self, records: Vec<String>) -> Result<(), String> {
        let outcome = self.0.record(RecordRequest { records }).await;
        outcome.map(drop).map_err(|status| status.message().to_owned())
    }
}

/// Serves the other parts, for as long as `tasks` lives. Each call must [`require`] the part that it is for.
pub async fn serve_internal(
    identity: Arc<Cache<Identity>>,
    routes: Routes,
    tasks: &mut JoinSet<()>,
) -> anyhow::Result<()> {
    let listener = transport::without_bbr(listen(INTERNAL_PORT).await?);
    let connections = transport::accept_tls(listener, move |_| Some(identity.only()?.server.clone()));
    let server = transport::server().add_routes(routes).serve_with_incoming(connections);
    tasks.spawn(server.map(|outcome| tracing::error!(?outcome, "the internal server ended")));
    Ok(())
}

/// Refuses a call unless its client certificate is that of `part`.
pub fn require<T>(request: &tonic::Request<T>, part: Part) -> tonic::Result<()> {
    let is_from_part = request.peer_certs().is_some_and(|chain| part.matches_certificate(&chain));
    if is_from_part {
        Ok(())
    } else {
        Err(Reason::RoleRequired.because(format!("Only {} may call this.", part.name())).into())
    }
}

/// Whether a call failed before anything was sent.
pub fn never_connected(status: &tonic::Status) -> bool {
    let mut causes = std::iter::successors(std::error::Error::source(status), |error| error.source());
    causes.any(<dyn std::error::Error>::is::<tonic::ConnectError>)
}

/// Accepts only the server certificate whose hash is in the [`Pin`].
#[derive(Debug)]
struct PinnedVerifier {
    pin: Pin,
    algorithms: WebPkiSupportedAlgorithms,
}

impl ServerCertVerifier for PinnedVerifier {
    fn verify_server_cert(
        &self,
        certificate: &CertificateDer<'_>,
        _: &[CertificateDer<'_>],
        _: &ServerName<'_>,
        _: &[u8],
        _: UnixTime,
    ) -> Result<ServerCertVerified, Error> {
        let shown = sha256(certificate);
        let pinned = self.pin.get_or_init(|| shown.clone());
        if *pinned == shown {
            Ok(ServerCertVerified::assertion())
        } else {
            Err(Error::General("another daemon has this address".into()))
        }
    }

    fn verify_tls12_signature(
        &self,
        _: &[u8],
        _: &CertificateDer<'_>,
        _: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        Err(Error::General("daemons speak TLS 1.3".into()))
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        rustls::crypto::verify_tls13_signature(message, certificate, signature, &self.algorithms)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.algorithms.supported_schemes()
    }
}
