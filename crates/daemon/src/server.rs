//! Starts the daemon, and lets only the gateway and the operator in.

use std::{fs, io, path::Path, sync::Arc};

use futures::{StreamExt, future};
use rustls::{
    ServerConfig,
    pki_types::PrivateKeyDer,
    sign::{CertifiedKey, SingleCertAndKey},
};
use thimble_proto::{
    internal::daemon_service_server::DaemonServiceServer,
    pod::{DAEMON_PORT, INTERNAL_CA, TRUST_DIR},
    transport::{self, Part},
    v1::file_service_server::FileServiceServer,
};
use tokio::net::TcpStream;

use crate::{connect_filter, files::FileApi, sandbox::Sandbox, service::Daemon, sys, threads, watchdog};

/// A public request at its limit, with the session's variables added.
const MAX_REQUEST: usize = 24 << 20;
/// The context header holds the file rules of every policy in force.
const MAX_HEADERS: u32 = 1 << 20;

pub async fn serve(proxy: std::net::IpAddr) -> io::Result<()> {
    if std::process::id() != 1 {
        return Err(io::Error::other("must be PID 1, or commands could kill it"));
    }
    sys::protect_self()?;
    sys::keep_transfer_buffers();
    let sandbox = Sandbox::start()?;
    watchdog::start(&sandbox)?;
    if sys::is_gvisor() {
        threads::start_all_and_shield()?;
    } else {
        // gVisor cannot hold a call for the daemon to look at.
        connect_filter::start(proxy)?;
    }
    sys::ignore_signals();
    sys::yield_to_commands();
    let identity = identity().map_err(io::Error::other)?;
    let listener = transport::without_bbr(transport::listen(DAEMON_PORT).await?);
    let handshakes = transport::accept_tls(listener, move |tcp| {
        if is_from_inside(tcp) {
            return None;
        }
        tls_config(identity.clone()).inspect_err(|error| eprintln!("TLS: {error}")).ok()
    });
    let connections = handshakes.filter(|tls| {
        let chain = tls.as_ref().ok().and_then(|tls| tls.get_ref().1.peer_certificates()).unwrap_or_default();
        future::ready(Part::Gateway.matches_certificate(chain) || Part::Operator.matches_certificate(chain))
    });
    let daemon_service = DaemonServiceServer::new(Daemon { sandbox: sandbox.clone() });
    let file_service = FileServiceServer::new(FileApi { sandbox });
    transport::server()
        .http2_max_header_list_size(MAX_HEADERS)
        .add_service(daemon_service.max_decoding_message_size(MAX_REQUEST))
        .add_service(file_service.max_decoding_message_size(MAX_REQUEST))
        .serve_with_incoming(connections)
        .await
        .map_err(io::Error::other)
}

/// The key exists only in this process. The operator pins its certificate before any command has run.
fn identity() -> Result<Arc<SingleCertAndKey>, Box<dyn std::error::Error + Send + Sync>> {
    let generated = rcgen::generate_simple_self_signed(["thimbled".to_owned()])?;
    let key = PrivateKeyDer::Pkcs8(generated.signing_key.serialize_der().into());
    let chain = vec![generated.cert.der().clone()];
    let certified_key = CertifiedKey::from_der(chain, key, &transport::PROVIDER)?;
    Ok(Arc::new(certified_key.into()))
}

/// Reads the CA each time, so that it can be replaced.
fn tls_config(identity: Arc<SingleCertAndKey>) -> io::Result<Arc<ServerConfig>> {
    let ca = fs::read(Path::new(TRUST_DIR).join(INTERNAL_CA))?;
    let verifier = transport::client_verifier(&ca)?;
    let mut config = transport::server_config()?.with_client_cert_verifier(verifier).with_cert_resolver(identity);
    config.alpn_protocols = vec![b"h2".to_vec()];
    config.send_tls13_tickets = 0;
    Ok(Arc::new(config))
}

/// Connections from the pod itself are dropped before TLS, or commands could take up every slot for a handshake.
fn is_from_inside(tcp: &TcpStream) -> bool {
    let Ok(peer) = tcp.peer_addr() else { return true };
    let Ok(own) = tcp.local_addr() else { return true };
    peer.ip() == own.ip() || [peer, own].iter().any(|end| end.ip().to_canonical().is_loopback())
}
