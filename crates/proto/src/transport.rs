//! TLS and HTTP/2 settings that the parts share.

use std::{
    convert::Infallible,
    io,
    net::{IpAddr, SocketAddr},
    os::fd::AsFd,
    sync::{Arc, LazyLock},
    time::{Duration, Instant},
};

use rustls::{
    ClientConfig, ConfigBuilder, RootCertStore, ServerConfig, WantsVerifier,
    crypto::CryptoProvider,
    pki_types::{CertificateDer, ServerName, pem::PemObject},
    server::{ParsedCertificate, WebPkiClientVerifier, danger::ClientCertVerifier},
};
use socket2::{SockRef, TcpKeepalive};
use tokio::{
    net::{TcpListener, TcpSocket, TcpStream},
    sync::{Semaphore, mpsc},
};
use tokio_rustls::{TlsAcceptor, server::TlsStream};
use tokio_stream::wrappers::ReceiverStream;
use tonic::transport::Endpoint;

use crate::Socket;

/// Large enough for a transfer to fill the link, and the bound on what a stalled stream holds in memory.
pub const STREAM_WINDOW: u32 = 1 << 20;
/// Stalled streams must not use up the window of the others on their connection.
pub const CONNECTION_WINDOW: u32 = 1 << 28;
/// An HTTP/2 frame holds a whole [`CHUNK`] with its headers.
pub const FRAME_SIZE: u32 = 1 << 19;
/// The size of the pieces in which output and files travel.
pub const CHUNK: usize = 1 << 18;

/// Lets a whole [`CHUNK`] go to the kernel in one write.
pub const TLS_BUFFER: Option<usize> = Some(CHUNK + (16 << 10));

/// Without keepalive, a call whose caller's node has died would wait for ever. The kernel sends TCP's probes itself, so
/// they do not wake an idle daemon.
const KEEPALIVE: TcpKeepalive =
    TcpKeepalive::new().with_time(Duration::from_secs(15)).with_interval(Duration::from_secs(5)).with_retries(4);
const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(10);
const MAX_HANDSHAKES: usize = 4096;

/// One of Thimble's own parts, as its certificate names it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Part {
    Operator,
    Gateway,
    Egress,
}

impl Part {
    pub fn name(self) -> &'static str {
        match self {
            Self::Operator => "operator.thimble.internal",
            Self::Gateway => "gateway.thimble.internal",
            Self::Egress => "egress.thimble.internal",
        }
    }

    /// Whether a chain, which the handshake has verified, is this part's.
    pub fn matches_certificate(self, chain: &[CertificateDer<'_>]) -> bool {
        let Some(leaf) = chain.first() else { return false };
        let Ok(leaf) = ParsedCertificate::try_from(leaf) else { return false };
        let Ok(name) = ServerName::try_from(self.name()) else { return false };
        rustls::client::verify_server_name(&leaf, &name).is_ok()
    }
}

pub static PROVIDER: LazyLock<Arc<CryptoProvider>> =
    LazyLock::new(|| Arc::new(rustls::crypto::aws_lc_rs::default_provider()));

pub fn server_config() -> io::Result<ConfigBuilder<ServerConfig, WantsVerifier>> {
    ServerConfig::builder_with_provider(PROVIDER.clone())
        .with_safe_default_protocol_versions()
        .map_err(io::Error::other)
}

pub fn client_config() -> io::Result<ConfigBuilder<ClientConfig, WantsVerifier>> {
    ClientConfig::builder_with_provider(PROVIDER.clone())
        .with_safe_default_protocol_versions()
        .map_err(io::Error::other)
}

pub fn roots(pem: &[u8]) -> io::Result<RootCertStore> {
    let mut roots = RootCertStore::empty();
    for certificate in CertificateDer::pem_slice_iter(pem) {
        roots.add(certificate.map_err(io::Error::other)?).map_err(io::Error::other)?;
    }
    Ok(roots)
}

/// Requires a client certificate from the given CA.
pub fn client_verifier(ca_pem: &[u8]) -> io::Result<Arc<dyn ClientCertVerifier>> {
    WebPkiClientVerifier::builder_with_provider(roots(ca_pem)?.into(), PROVIDER.clone())
        .build()
        .map_err(io::Error::other)
}

pub fn server() -> tonic::transport::Server {
    tonic::transport::Server::builder()
        .initial_stream_window_size(STREAM_WINDOW)
        .initial_connection_window_size(CONNECTION_WINDOW)
        .max_frame_size(FRAME_SIZE)
        .max_concurrent_streams(1024)
}

/// Gives a client the windows and frames that [`server`] has.
pub fn with_http2_settings(endpoint: Endpoint) -> Endpoint {
    endpoint
        .initial_stream_window_size(STREAM_WINDOW)
        .initial_connection_window_size(CONNECTION_WINDOW)
        .max_frame_size(FRAME_SIZE)
}

/// The TLS connections to a listener. `configure` is asked for each, so certificates can change; `None` drops it.
pub fn accept_tls(
    listener: TcpListener,
    configure: impl Fn(&TcpStream) -> Option<Arc<ServerConfig>> + Send + 'static,
) -> ReceiverStream<Result<TlsStream<Socket>, Infallible>> {
    let (accepted, connections) = mpsc::channel(64);
    let handshakes = Arc::new(Semaphore::new(MAX_HANDSHAKES));
    tokio::spawn(async move {
        loop {
            let tcp = tokio::select! {
                tcp = accept(&listener) => tcp,
                () = accepted.closed() => return,
            };
            let Some(config) = configure(&tcp) else { continue };
            let Ok(permit) = handshakes.clone().try_acquire_owned() else { continue };
            let accepted = accepted.clone();
            tokio::spawn(async move {
                let _ = SockRef::from(&tcp).set_tcp_keepalive(&KEEPALIVE);
                let handshake =
                    TlsAcceptor::from(config).accept_with(tcp.into(), |tls| tls.set_buffer_limit(TLS_BUFFER));
                if let Ok(Ok(tls)) = tokio::time::timeout(HANDSHAKE_TIMEOUT, handshake).await {
                    let _ = accepted.send(Ok(tls)).await;
                }
                drop(permit);
            });
        }
    });
    ReceiverStream::new(connections)
}

/// The next connection. Errors such as a lack of file descriptors are temporary, so it waits and tries again.
pub async fn accept(listener: &TcpListener) -> TcpStream {
    loop {
        match listener.accept().await {
            Ok((tcp, _)) if tcp.set_nodelay(true).is_ok() => return tcp,
            Ok(_) => {}
            Err(_) => tokio::time::sleep(Duration::from_millis(20)).await,
        }
    }
}

/// Connects, and gives the time that the handshake took. A new pod's first packets may be dropped, and TCP would wait a
/// second to resend them, so this starts over with a new socket after a growing timeout. The caller sets the deadline.
pub async fn connect_with_fast_retries(address: SocketAddr) -> io::Result<(TcpStream, Duration)> {
    let mut wait = Duration::from_millis(15);
    loop {
        let socket = if address.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }?;
        let began = Instant::now();
        if let Ok(tcp) = tokio::time::timeout(wait, without_bbr(socket).connect(address)).await {
            return Ok((tcp?, began.elapsed()));
        }
        wait += wait / 8;
    }
}

/// Listens on every address, of both families where the host has both.
pub async fn listen(port: u16) -> io::Result<TcpListener> {
    let any_ipv6 = SocketAddr::new(IpAddr::from([0u16; 8]), port);
    let any_ipv4 = SocketAddr::new(IpAddr::from([0u8; 4]), port);
    TcpListener::bind([any_ipv6, any_ipv4].as_slice()).await
}

/// Turns off BBR congestion control, for a socket whose peers are in or near the cluster. BBR paces each packet by a
/// timer, which is meant for long paths and halves the rate on short ones.
pub fn without_bbr<T: AsFd>(socket: T) -> T {
    #[cfg(target_os = "linux")]
    {
        let options = SockRef::from(&socket);
        if options.tcp_congestion().is_ok_and(|name| name.starts_with(b"bbr")) {
            // The kernel always allows reno, but not always cubic.
            let _ = options.set_tcp_congestion(b"cubic").or_else(|_| options.set_tcp_congestion(b"reno"));
        }
    }
    socket
}
