//! A connection whose content the proxy passes on unread, once its first bytes agree with the host that was allowed.

use std::{
    io::{self, Cursor},
    net::IpAddr,
    sync::{Arc, atomic::Ordering},
    time::Duration,
};

use rustls::server::Acceptor;
use tokio::{
    io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt},
    net::TcpStream,
    time::timeout,
};

use super::{
    Egress,
    checks::{Target, TunnelHost, looks_like_http},
    flow::{Outbound, Purpose},
    http,
    relay::relay,
    sandbox::Sandbox,
};

const FIRST_BYTES_TIMEOUT: Duration = Duration::from_secs(30);
const MAX_HELLO_BYTES: usize = 64 << 10;
/// The first byte of a TLS connection.
const TLS_HANDSHAKE: u8 = 0x16;
/// A TLS record with the fatal alert "access denied".
const TLS_ACCESS_DENIED: [u8; 7] = [0x15, 3, 3, 0, 2, 2, 49];

/// A sandbox's connection, with what has been read of it so far.
pub struct Inbound {
    pub tcp: TcpStream,
    pub read: Vec<u8>,
}

impl Inbound {
    async fn read_more(&mut self) -> io::Result<()> {
        self.read.reserve(4096);
        match self.tcp.read_buf(&mut self.read).await? {
            0 => Err(io::ErrorKind::UnexpectedEof.into()),
            _ if self.read.len() > MAX_HELLO_BYTES => Err(io::ErrorKind::InvalidData.into()),
            _ => Ok(()),
        }
    }

    /// Reads the whole TLS hello, and returns its server name (SNI), which is empty if it has none.
    async fn tls_name(&mut self) -> io::Result<String> {
        let mut acceptor = Acceptor::default();
        let mut parsed = 0;
        loop {
            while parsed < self.read.len() {
                parsed += acceptor.read_tls(&mut &self.read[parsed..])?;
                let accepted = acceptor.accept().map_err(|(error, _)| io::Error::other(error))?;
                if let Some(hello) = accepted {
                    return Ok(hello.client_hello().server_name().unwrap_or_default().to_owned());
                }
            }
            timeout(FIRST_BYTES_TIMEOUT, self.read_more()).await??;
        }
    }

    /// The connection as if nothing had been read.
    fn rewound(self) -> impl AsyncRead + AsyncWrite + Unpin + Send {
        let (reader, writer) = self.tcp.into_split();
        tokio::io::join(Cursor::new(self.read).chain(reader), writer)
    }

    async fn refuse_tls(mut self) {
        let _ = self.tcp.write_all(&TLS_ACCESS_DENIED).await;
    }
}

/// Port 443, for tools that ignore the proxy variables.
pub async fn serve_transparent(egress: Arc<Egress>, tcp: TcpStream, peer: IpAddr) {
    let Some(sandbox) = egress.sandbox_at(peer).await else { return };
    let mut inbound = Inbound { tcp, read: Vec::new() };
    let name = inbound.tls_name().await.unwrap_or_default();
    if name.is_empty() {
        sandbox.refuse("", 443, "a connection to port 443 must be TLS, and name its host");
        return inbound.refuse_tls().await;
    }
    match sandbox.target(&name, 443) {
        Ok(target) => serve_tls(sandbox, target, inbound, None).await,
        Err(_) => inbound.refuse_tls().await,
    }
}

/// Serves the tunnel that follows a `CONNECT`. `outbound` is `None` if the proxy expects to read the requests, in which
/// case it connects later.
pub async fn serve_connect(sandbox: Sandbox, target: Target, mut inbound: Inbound, outbound: Option<Outbound>) {
    let is_web_port = matches!(target.port, 80 | 443);
    if inbound.read.is_empty() {
        // On ports other than the web's, the server may speak first, as with SSH.
        let may_speak_first = if is_web_port { None } else { outbound.as_ref() };
        tokio::select! {
            read = timeout(FIRST_BYTES_TIMEOUT, inbound.read_more()) => {
                if !matches!(read, Ok(Ok(()))) {
                    return;
                }
            }
            () = wait_for_server(may_speak_first) => {}
        }
    }
    if inbound.read.first() == Some(&TLS_HANDSHAKE) {
        let names_target = inbound.tls_name().await.is_ok_and(|name| target.matches_tls_name(&name));
        if names_target {
            return serve_tls(sandbox, target, inbound, outbound).await;
        }
        sandbox.refuse(&target.host, target.port, "the TLS name differs from the host that was allowed");
        return inbound.refuse_tls().await;
    }
    match outbound {
        Some(outbound) if !is_web_port && !looks_like_http(&inbound.read) => pass_through(inbound, outbound).await,
        _ => {
            let tunnel = TunnelHost { host: target.host, port: target.port, is_tls: false };
            http::serve_in_tunnel(sandbox, tunnel, inbound.rewound()).await;
        }
    }
}

/// Returns once the server has sent something or closed. With no server, it never returns.
async fn wait_for_server(outbound: Option<&Outbound>) {
    let Some(outbound) = outbound else { return std::future::pending().await };
    if outbound.already_read.is_empty() {
        let _ = outbound.tcp.peek(&mut [0]).await;
    }
}

/// Terminates TLS if the target's requests must be read, and otherwise passes it through.
async fn serve_tls(sandbox: Sandbox, target: Target, inbound: Inbound, outbound: Option<Outbound>) {
    if target.needs_inspection() {
        let Some(acceptor) = sandbox.egress.certificates.acceptor(&target.host) else {
            return inbound.refuse_tls().await;
        };
        let handshake = acceptor.accept(inbound.rewound());
        if let Ok(Ok(tls)) = timeout(FIRST_BYTES_TIMEOUT, handshake).await {
            let tunnel = TunnelHost { host: target.host, port: target.port, is_tls: true };
            http::serve_in_tunnel(sandbox, tunnel, tls).await;
        }
        return;
    }
    let outbound = match outbound {
        Some(outbound) => Ok(outbound),
        None => sandbox.open(&target, Purpose::Tunnel).await,
    };
    match outbound {
        Ok(outbound) => pass_through(inbound, outbound).await,
        Err(_) => inbound.refuse_tls().await,
    }
}

/// Gives each side what has already been read from the other, and then relays the rest.
async fn pass_through(inbound: Inbound, outbound: Outbound) {
    let Inbound { tcp: mut client, read: from_client } = inbound;
    let Outbound { flow, tcp: mut server, already_read: from_server } = outbound;
    let copy = async {
        server.write_all(&from_client).await?;
        client.write_all(&from_server).await?;
        flow.sent.fetch_add(from_client.len() as u64, Ordering::Relaxed);
        flow.received.fetch_add(from_server.len() as u64, Ordering::Relaxed);
        relay(&client, &server, &flow).await
    };
    flow.run_while_allowed(copy).await;
}
