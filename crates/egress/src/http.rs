//! HTTP that the proxy reads: requests to the proxy itself, plain requests, and those inside TLS that it has
//! terminated. Every request is judged, since one connection can name many hosts.

use std::{convert::Infallible, net::IpAddr, sync::Arc, time::Duration};

use bytes::Bytes;
use http::{HeaderMap, HeaderValue, Method, Request, Response, StatusCode, Uri, header};
use http_body_util::{Either, Full};
use hyper::{
    body::Incoming,
    client::conn::http1::{SendRequest, handshake},
    server::conn::http1,
    service::service_fn,
    upgrade::OnUpgrade,
};
use hyper_util::rt::{TokioIo, TokioTimer};
use parking_lot::Mutex;
use thimble_audit::Record;
use thimble_model::text::clip;
use thimble_policy::Verdict;
use thimble_proto::pod::{DIRECT_PATH, WHOAMI_PATH};
use tokio::{
    io::{AsyncRead, AsyncWrite},
    net::TcpStream,
};

use super::{
    Egress,
    checks::{RequestHosts, RequestVerdict, Target, TunnelHost},
    flow::{CountingStream, Flow, Outbound, Purpose},
    sandbox::{ErrorReply, Sandbox},
    tunnel::{self, Inbound},
};

type Reply = Response<Either<Incoming, Full<Bytes>>>;

const HEADER_READ_TIMEOUT: Duration = Duration::from_mins(2);
/// Headers that concern one connection, and are not passed on.
const HOP_BY_HOP_HEADERS: [&str; 7] =
    ["connection", "proxy-connection", "keep-alive", "proxy-authorization", "proxy-authenticate", "te", "upgrade"];
/// With these, a server can be told to read a request as another method, path or host.
const OVERRIDE_HEADERS: [&str; 6] = [
    "x-http-method-override",
    "x-http-method",
    "x-method-override",
    "x-original-url",
    "x-rewrite-url",
    "x-forwarded-host",
];

/// One connection from a sandbox.
struct HttpConnection {
    egress: Arc<Egress>,
    peer: IpAddr,
    /// Set if the connection is inside a tunnel, and unset if its requests are addressed to the proxy.
    tunnel: Option<TunnelHost>,
    /// The connection that served the last request, kept for reuse.
    last_server: Mutex<Option<ServerConnection>>,
    /// Set by a request that turns the connection into something other than HTTP.
    upgrade: Mutex<Option<Upgrade>>,
}

struct ServerConnection {
    target: Target,
    flow: Arc<Flow>,
    requests: SendRequest<Incoming>,
}

/// What a connection becomes after its last HTTP request.
enum Upgrade {
    Tunnel { client: OnUpgrade, sandbox: Sandbox, target: Target, outbound: Option<Outbound> },
    WebSocket { client: OnUpgrade, server: OnUpgrade, flow: Arc<Flow> },
}

/// Serves the proxy's port and port 80. A plain request differs from one to a proxy only in where it names its host.
pub async fn serve_proxy(egress: Arc<Egress>, tcp: TcpStream, peer: IpAddr) {
    match serve_requests(egress, peer, None, tcp).await {
        Some(Upgrade::Tunnel { client, sandbox, target, outbound }) => {
            let Ok(upgraded) = client.await else { return };
            let Ok(parts) = upgraded.downcast::<TokioIo<TcpStream>>() else { return };
            let inbound = Inbound { tcp: parts.io.into_inner(), read: parts.read_buf.into() };
            tunnel::serve_connect(sandbox, target, inbound, outbound).await;
        }
        Some(Upgrade::WebSocket { client, server, flow }) => relay_websocket(client, server, flow).await,
        None => {}
    }
}

/// Serves the requests inside a tunnel, where no further tunnel can be opened.
pub async fn serve_in_tunnel(
    sandbox: Sandbox,
    tunnel: TunnelHost,
    stream: impl AsyncRead + AsyncWrite + Unpin + Send + 'static,
) {
    let upgrade = serve_requests(sandbox.egress, sandbox.address, Some(tunnel), stream).await;
    if let Some(Upgrade::WebSocket { client, server, flow }) = upgrade {
        relay_websocket(client, server, flow).await;
    }
}

/// Answers requests until the connection closes or is upgraded.
async fn serve_requests(
    egress: Arc<Egress>,
    peer: IpAddr,
    tunnel: Option<TunnelHost>,
    stream: impl AsyncRead + AsyncWrite + Unpin + Send + 'static,
) -> Option<Upgrade> {
    let connection =
        Arc::new(HttpConnection { egress, peer, tunnel, last_server: Mutex::default(), upgrade: Mutex::default() });
    let shared = connection.clone();
    let service = service_fn(move |request| {
        let connection = shared.clone();
        async move {
            let answer = connection.answer(request).await;
            let response = answer.unwrap_or_else(|refusal| reply(refusal.status, refusal.message));
            Ok::<_, Infallible>(response)
        }
    });
    let mut server = http1::Builder::new();
    server
        .timer(TokioTimer::new())
        .header_read_timeout(HEADER_READ_TIMEOUT)
        .preserve_header_case(true)
        .auto_date_header(false);
    server.serve_connection(TokioIo::new(stream), service).with_upgrades().await.ok()?;
    connection.upgrade.lock().take()
}

async fn relay_websocket(client: OnUpgrade, server: OnUpgrade, flow: Arc<Flow>) {
    let Ok((client, server)) = tokio::try_join!(client, server) else { return };
    let mut client = TokioIo::new(client);
    let mut server = TokioIo::new(server);
    flow.run_while_allowed(tokio::io::copy_bidirectional(&mut client, &mut server)).await;
}

fn reply(status: StatusCode, text: String) -> Reply {
    let mut response = Response::new(Either::Right(Full::from(text)));
    *response.status_mut() = status;
    response
}

impl HttpConnection {
    async fn answer(&self, request: Request<Incoming>) -> Result<Reply, ErrorReply> {
        // The daemon's own questions to the proxy are told apart by having no Host header.
        if self.tunnel.is_none() && !request.headers().contains_key(header::HOST) {
            let question = request.uri().to_string();
            if let Some(answer) = self.answer_daemon(&question).await? {
                return Ok(reply(StatusCode::OK, answer));
            }
        }
        let Some(sandbox) = self.egress.sandbox_at(self.peer).await else {
            return Err(ErrorReply {
                status: StatusCode::FORBIDDEN,
                message: "This address is no session's.\n".into(),
            });
        };
        if request.method() == Method::CONNECT {
            return self.open_tunnel(sandbox, request).await;
        }
        let target = self.target(&sandbox, &request)?;
        self.forward(&sandbox, target, request).await
    }

    /// A daemon asks which pod the proxy takes it for, or whether a direct connection could succeed. Returns `None` if
    /// the path is neither question.
    async fn answer_daemon(&self, path: &str) -> Result<Option<String>, ErrorReply> {
        if path == WHOAMI_PATH {
            let uid = self.egress.pod_at(self.peer).map(|pod| pod.uid.clone());
            return Ok(Some(uid.unwrap_or_default()));
        }
        let Some(address) = path.strip_prefix(DIRECT_PATH) else { return Ok(None) };
        let Ok(address) = address.parse() else { return Ok(None) };
        if let Some(sandbox) = self.egress.sandbox_at(self.peer).await {
            sandbox.check_direct(address)?;
        }
        Ok(Some(String::new()))
    }

    async fn open_tunnel(&self, sandbox: Sandbox, mut request: Request<Incoming>) -> Result<Reply, ErrorReply> {
        let authority = match request.uri().authority() {
            Some(authority) if self.tunnel.is_none() => authority,
            _ => return Err(sandbox.refuse("", 80, "a tunnel cannot be opened here")),
        };
        let target = sandbox.target(authority.host(), authority.port_u16().unwrap_or(443))?;
        // Where the proxy reads the requests, it connects only once it has allowed one.
        let will_read_requests = target.needs_inspection() || target.port == 80;
        let outbound = if will_read_requests { None } else { Some(sandbox.open(&target, Purpose::Tunnel).await?) };
        let client = hyper::upgrade::on(&mut request);
        *self.upgrade.lock() = Some(Upgrade::Tunnel { client, sandbox, target, outbound });
        Ok(reply(StatusCode::OK, String::new()))
    }

    /// The URL, the Host header and the tunnel must all name one host, and the session must be allowed to reach it.
    fn target(&self, sandbox: &Sandbox, request: &Request<Incoming>) -> Result<Target, ErrorReply> {
        let hosts = RequestHosts::of(request, self.tunnel.as_ref());
        let (name, port) = hosts.destination();
        let target = sandbox.target(name, port)?;
        hosts.check_agreement(&target).map_err(|reason| sandbox.refuse(name, port, reason))?;
        Ok(target)
    }

    async fn forward(
        &self,
        sandbox: &Sandbox,
        target: Target,
        mut request: Request<Incoming>,
    ) -> Result<Reply, ErrorReply> {
        let is_tls = self.tunnel.as_ref().is_some_and(|tunnel| tunnel.is_tls);
        // What is sent over a WebSocket cannot be checked, so a target that needs inspection gets none.
        let allows_websocket = !target.needs_inspection() && asks_for_websocket(request.headers());
        strip_hop_by_hop(request.headers_mut(), allows_websocket);
        if target.needs_inspection() {
            inspect(sandbox, &target, &mut request, is_tls).await?;
        }
        self.address_request(sandbox, &target, &mut request, is_tls)?;

        let client_upgrade = hyper::upgrade::on(&mut request);
        let mut server = self.connect(sandbox, &target, is_tls).await?;
        let sent = server.requests.send_request(request).await;
        let mut response = sent.map_err(|error| sandbox.unreachable(&target, &error))?;
        let is_switching = response.status() == StatusCode::SWITCHING_PROTOCOLS;
        strip_hop_by_hop(response.headers_mut(), is_switching && allows_websocket);
        if !is_switching {
            *self.last_server.lock() = Some(server);
        } else if allows_websocket {
            let server_upgrade = hyper::upgrade::on(&mut response);
            *self.upgrade.lock() =
                Some(Upgrade::WebSocket { client: client_upgrade, server: server_upgrade, flow: server.flow });
        }
        Ok(response.map(Either::Left))
    }

    /// Writes the URL and the Host header anew from the target, in the form that the next hop expects.
    fn address_request(
        &self,
        sandbox: &Sandbox,
        target: &Target,
        request: &mut Request<Incoming>,
        is_tls: bool,
    ) -> Result<(), ErrorReply> {
        // A parent proxy sees only plain requests. TLS goes through it in a tunnel.
        let parent = if is_tls { None } else { self.egress.upstream.parent_for(&target.host) };
        let authority = target.authority(is_tls);
        let path = request.uri().path_and_query().map_or("/", |path| path.as_str());
        let uri = if parent.is_some() { format!("http://{authority}{path}") } else { path.to_owned() };
        *request.uri_mut() = Uri::try_from(uri).map_err(|error| sandbox.unreachable(target, &error))?;
        let host = HeaderValue::try_from(authority).map_err(|error| sandbox.unreachable(target, &error))?;
        request.headers_mut().insert(header::HOST, host);
        if let Some(authorization) = parent.and_then(|parent| parent.authorization.clone()) {
            request.headers_mut().insert(header::PROXY_AUTHORIZATION, authorization);
        }
        Ok(())
    }

    /// Reuses the last connection if it is still open, and was made for the same host, port and grants.
    async fn connect(&self, sandbox: &Sandbox, target: &Target, is_tls: bool) -> Result<ServerConnection, ErrorReply> {
        let reusable = self.last_server.lock().take().filter(|last| last.target == *target);
        if let Some(mut server) = reusable
            && server.requests.ready().await.is_ok()
        {
            return Ok(server);
        }
        let purpose = if is_tls { Purpose::Tunnel } else { Purpose::PlainHttp };
        let Outbound { flow, tcp, .. } = sandbox.open(target, purpose).await?;
        let stream = CountingStream { flow: flow.clone(), tcp };
        let started = if is_tls {
            let handshake = self.egress.upstream.start_tls(&target.host, stream);
            let tls = handshake.await.map_err(|error| sandbox.unreachable(target, &error))?;
            start_client(tls, flow.clone()).await
        } else {
            start_client(stream, flow.clone()).await
        };
        let requests = started.map_err(|error| sandbox.unreachable(target, &error))?;
        Ok(ServerConnection { target: target.clone(), flow, requests })
    }
}

/// Starts an HTTP client on the stream. A task drives its connection for as long as the flow is allowed.
async fn start_client(
    stream: impl AsyncRead + AsyncWrite + Unpin + Send + 'static,
    flow: Arc<Flow>,
) -> hyper::Result<SendRequest<Incoming>> {
    let (requests, connection) = handshake(TokioIo::new(stream)).await?;
    tokio::spawn(async move { flow.run_while_allowed(connection.with_upgrades()).await });
    Ok(requests)
}

/// Checks a request's method and path, and adds its credential if it has one and goes over TLS.
async fn inspect(
    sandbox: &Sandbox,
    target: &Target,
    request: &mut Request<Incoming>,
    is_tls: bool,
) -> Result<(), ErrorReply> {
    let summary = format!("{} {}", request.method(), clip(request.uri().path(), 300));
    let refuse = |reason: &str| sandbox.refuse(&target.host, target.port, reason);
    let credential = match target.check_request(request.method().as_str(), request.uri().path()) {
        RequestVerdict::Allow { credential } => credential,
        RequestVerdict::Deny => return Err(refuse(&format!("no egress rule allows {summary}"))),
    };
    for name in OVERRIDE_HEADERS {
        request.headers_mut().remove(name);
    }
    if is_tls && let Some(credential) = credential {
        let (name, value) = sandbox.header_for(credential).await.map_err(|reason| refuse(&reason))?;
        if sandbox.egress.audit.is_backed_up() {
            return Err(refuse("requests cannot be recorded now"));
        }
        sandbox.egress.audit.send(Record {
            event: "credential used".into(),
            message: summary,
            ..sandbox.record(Verdict::Allow, &target.host, target.port)
        });
        request.headers_mut().insert(name, value);
    }
    Ok(())
}

fn asks_for_websocket(headers: &HeaderMap) -> bool {
    headers.get(header::UPGRADE).is_some_and(|protocol| protocol.as_bytes().eq_ignore_ascii_case(b"websocket"))
}

fn strip_hop_by_hop(headers: &mut HeaderMap, keep_websocket: bool) {
    for name in HOP_BY_HOP_HEADERS {
        headers.remove(name);
    }
    if keep_websocket {
        headers.insert(header::CONNECTION, HeaderValue::from_static("upgrade"));
        headers.insert(header::UPGRADE, HeaderValue::from_static("websocket"));
    }
}
