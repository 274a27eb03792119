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
    flow::{Opened, Purpose},
    http::{self, Binding},
    relay::relay,
    visitor::{Target, Visitor},
};

const FIRST_WORD_TIMEOUT: Duration = Duration::from_secs(30);
const MAX_HELLO: usize = 64 << 10;
const TLS_HANDSHAKE: u8 = 0x16;
/// A fatal "access denied".
const TLS_REFUSAL: [u8; 7] = [0x15, 3, 3, 0, 2, 2, 49];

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
            _ if self.read.len() > MAX_HELLO => Err(io::ErrorKind::InvalidData.into()),
            _ => Ok(()),
        }
    }

    /// The name in the TLS hello, which is empty if it has none.
    async fn tls_name(&mut self) -> io::Result<String> {
        let (mut acceptor, mut given) = (Acceptor::default(), 0);
        loop {
            while given < self.read.len() {
                given += acceptor.read_tls(&mut &self.read[given..])?;
                if let Some(hello) = acceptor.accept().map_err(|(error, _)| io::Error::other(error))? {
                    return Ok(hello.client_hello().server_name().unwrap_or_default().to_owned());
                }
            }
            timeout(FIRST_WORD_TIMEOUT, self.read_more()).await??;
        }
    }

    /// The connection as if nothing had been read.
    fn rewound(self) -> impl AsyncRead + AsyncWrite + Unpin + Send {
        let (reader, writer) = self.tcp.into_split();
        tokio::io::join(Cursor::new(self.read).chain(reader), writer)
    }

    async fn refuse_tls(mut self) {
        let _ = self.tcp.write_all(&TLS_REFUSAL).await;
    }
}

/// Port 443, for tools that ignore the proxy variables.
pub async fn serve_transparent(egress: Arc<Egress>, tcp: TcpStream, peer: IpAddr) {
    let (Some(visitor), mut inbound) = (egress.visitor(peer).await, Inbound { tcp, read: Vec::new() }) else { return };
    let name = inbound.tls_name().await.unwrap_or_default();
    if name.is_empty() {
        visitor.refuse("", 443, "a connection to port 443 must be TLS, and name its host");
        return inbound.refuse_tls().await;
    }
    match visitor.target(&name, 443) {
        Ok(target) => carry_tls(visitor, target, inbound, None).await,
        Err(_) => inbound.refuse_tls().await,
    }
}

/// What follows a `CONNECT`. `opened` is unset if the proxy is to read the requests.
pub async fn serve_connect(visitor: Visitor, target: Target, mut inbound: Inbound, opened: Option<Opened>) {
    let is_web = matches!(target.port, 80 | 443);
    // On other ports the server may speak first, as with SSH.
    if inbound.read.is_empty() {
        let server_speaks = async {
            match opened.as_ref().filter(|_| !is_web) {
                Some(opened) if opened.early.is_empty() => drop(opened.tcp.peek(&mut [0]).await),
                Some(_) => {}
                None => std::future::pending().await,
            }
        };
        tokio::select! {
            read = timeout(FIRST_WORD_TIMEOUT, inbound.read_more()) => if !matches!(read, Ok(Ok(()))) { return },
            () = server_speaks => {}
        }
    }
    if inbound.read.first() == Some(&TLS_HANDSHAKE) {
        if inbound.tls_name().await.is_ok_and(|name| name.trim_end_matches('.').eq_ignore_ascii_case(&target.host)) {
            return carry_tls(visitor, target, inbound, opened).await;
        }
        visitor.refuse(&target.host, target.port, "the TLS name differs from the host that was allowed");
        return inbound.refuse_tls().await;
    }
    match opened {
        Some(opened) if !is_web && !looks_like_http(&inbound.read) => splice(inbound, opened).await,
        _ => {
            http::serve_bound(
                visitor,
                Binding { host: target.host, port: target.port, is_tls: false },
                inbound.rewound(),
            )
            .await
        }
    }
}

fn looks_like_http(start: &[u8]) -> bool {
    let line = start.trim_ascii_start().split(|&byte| byte == b'\n').next().unwrap_or_default();
    line.windows(6).any(|window| window == b" HTTP/")
        || ["GET ", "POST ", "PUT ", "HEAD "].iter().any(|method| line.starts_with(method.as_bytes()))
}

async fn carry_tls(visitor: Visitor, target: Target, inbound: Inbound, opened: Option<Opened>) {
    if target.needs_inspection() {
        let Some(acceptor) = visitor.egress.leaves.acceptor(&target.host) else { return inbound.refuse_tls().await };
        if let Ok(Ok(tls)) = timeout(FIRST_WORD_TIMEOUT, acceptor.accept(inbound.rewound())).await {
            http::serve_bound(visitor, Binding { host: target.host, port: target.port, is_tls: true }, tls).await;
        }
        return;
    }
    let opened = if opened.is_some() { opened } else { visitor.open(&target, Purpose::Tunnel).await.ok() };
    match opened {
        Some(opened) => splice(inbound, opened).await,
        None => inbound.refuse_tls().await,
    }
}

async fn splice(Inbound { mut tcp, read }: Inbound, Opened { flow, tcp: mut server, early }: Opened) {
    let copy = async {
        server.write_all(&read).await?;
        tcp.write_all(&early).await?;
        flow.sent.fetch_add(read.len() as u64, Ordering::Relaxed);
        flow.received.fetch_add(early.len() as u64, Ordering::Relaxed);
        relay(&tcp, &server, &flow).await
    };
    flow.carry(copy).await;
}
