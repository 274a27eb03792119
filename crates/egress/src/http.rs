//! HTTP that the proxy reads: requests to the proxy itself, plain requests, and those inside TLS that it has ended.
//! Every request is judged, since one connection can name many hosts.

use std::{convert::Infallible, net::IpAddr, sync::Arc, time::Duration};

use bytes::Bytes;
use http::{HeaderMap, HeaderValue, Method, Request, Response, StatusCode, Uri, header, uri::Authority};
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
use thimble_model::{entitlements::is_plain_path, names::Host, text::clip};
use thimble_policy::Verdict;
use thimble_proto::pod::{DIRECT_PATH, WHOAMI_PATH};
use tokio::{
    io::{AsyncRead, AsyncWrite},
    net::TcpStream,
};

use super::{
    Egress,
    flow::{Counted, Flow, Opened, Purpose},
    tunnel::{self, Inbound},
    visitor::{Refusal, Target, Visitor},
};

type Reply = Response<Either<Incoming, Full<Bytes>>>;

const HOP_BY_HOP: [&str; 7] =
    ["connection", "proxy-connection", "keep-alive", "proxy-authorization", "proxy-authenticate", "te", "upgrade"];
/// With these, a server can be told to read a request as another method, path or host.
const OVERRIDES: [&str; 6] = [
    "x-http-method-override",
    "x-http-method",
    "x-method-override",
    "x-original-url",
    "x-rewrite-url",
    "x-forwarded-host",
];

/// The one host that a tunnel's requests may name.
#[derive(Clone)]
pub struct Binding {
    pub host: Host,
    pub port: u16,
    pub is_tls: bool,
}

/// One connection of a sandbox.
struct Conversation {
    egress: Arc<Egress>,
    peer: IpAddr,
    binding: Option<Binding>,
    /// The connection to the last host, for the next request.
    server: Mutex<Option<Server>>,
    /// What the connection becomes, once HTTP has let go of it.
    sequel: Mutex<Option<Sequel>>,
}

struct Server {
    target: Target,
    flow: Arc<Flow>,
    requests: SendRequest<Incoming>,
}

enum Sequel {
    Tunnel(OnUpgrade, Visitor, Target, Option<Opened>),
    WebSocket(OnUpgrade, OnUpgrade, Arc<Flow>),
}

/// Port 80 is served alike, since a plain request differs from one to a proxy only in where it names its host.
pub async fn serve_proxy(egress: Arc<Egress>, tcp: TcpStream, peer: IpAddr) {
    match converse(egress, peer, None, tcp).await {
        Some(Sequel::Tunnel(upgrade, visitor, target, opened)) => {
            if let Some(parts) = upgrade.await.ok().and_then(|upgraded| upgraded.downcast::<TokioIo<TcpStream>>().ok())
            {
                tunnel::serve_connect(
                    visitor,
                    target,
                    Inbound { tcp: parts.io.into_inner(), read: parts.read_buf.into() },
                    opened,
                )
                .await;
            }
        }
        sequel => bridge(sequel).await,
    }
}

pub async fn serve_bound(
    visitor: Visitor,
    binding: Binding,
    stream: impl AsyncRead + AsyncWrite + Unpin + Send + 'static,
) {
    bridge(converse(visitor.egress, visitor.address, Some(binding), stream).await).await;
}

async fn converse(
    egress: Arc<Egress>,
    peer: IpAddr,
    binding: Option<Binding>,
    stream: impl AsyncRead + AsyncWrite + Unpin + Send + 'static,
) -> Option<Sequel> {
    let conversation =
        Arc::new(Conversation { egress, peer, binding, server: Mutex::default(), sequel: Mutex::default() });
    let shared = conversation.clone();
    let service = service_fn(move |request| {
        let conversation = shared.clone();
        async move {
            Ok::<_, Infallible>(
                conversation.answer(request).await.unwrap_or_else(|Refusal(status, text)| reply(status, text)),
            )
        }
    });
    let mut server = http1::Builder::new();
    server
        .timer(TokioTimer::new())
        .header_read_timeout(Duration::from_mins(2))
        .preserve_header_case(true)
        .auto_date_header(false);
    server.serve_connection(TokioIo::new(stream), service).with_upgrades().await.ok()?;
    conversation.sequel.lock().take()
}

async fn bridge(sequel: Option<Sequel>) {
    if let Some(Sequel::WebSocket(sandbox, server, flow)) = sequel
        && let Ok((sandbox, server)) = tokio::try_join!(sandbox, server)
    {
        flow.carry(tokio::io::copy_bidirectional(&mut TokioIo::new(sandbox), &mut TokioIo::new(server))).await;
    }
}

fn reply(status: StatusCode, text: String) -> Reply {
    let mut response = Response::new(Either::Right(Full::from(text)));
    *response.status_mut() = status;
    response
}

impl Conversation {
    async fn answer(&self, mut request: Request<Incoming>) -> Result<Reply, Refusal> {
        let (egress, is_to_proxy) = (&self.egress, self.binding.is_none());
        if is_to_proxy && !request.headers().contains_key(header::HOST) {
            let question = request.uri().to_string();
            if question == WHOAMI_PATH {
                let uid = egress.pod_at(self.peer).map(|pod| pod.uid.clone());
                return Ok(reply(StatusCode::OK, uid.unwrap_or_default()));
            }
            if let Some(Ok(to)) = question.strip_prefix(DIRECT_PATH).map(str::parse) {
                egress.visitor(self.peer).await.map(|visitor| visitor.check_direct(to)).transpose()?;
                return Ok(reply(StatusCode::OK, String::new()));
            }
        }
        let visitor = egress
            .visitor(self.peer)
            .await
            .ok_or_else(|| Refusal(StatusCode::FORBIDDEN, "This address is no session's.\n".into()))?;
        if request.method() != Method::CONNECT {
            let target = self.target(&visitor, &request)?;
            return self.forward(&visitor, target, request).await;
        }
        let authority = request
            .uri()
            .authority()
            .filter(|_| is_to_proxy)
            .ok_or_else(|| visitor.refuse("", 80, "a tunnel cannot be opened here"))?;
        let target = visitor.target(authority.host(), authority.port_u16().unwrap_or(443))?;
        let opened = if target.needs_inspection() || target.port == 80 {
            None
        } else {
            Some(visitor.open(&target, Purpose::Tunnel).await?)
        };
        *self.sequel.lock() = Some(Sequel::Tunnel(hyper::upgrade::on(&mut request), visitor, target, opened));
        Ok(reply(StatusCode::OK, String::new()))
    }

    /// The URL, the Host header and the tunnel must all name one host.
    fn target(&self, visitor: &Visitor, request: &Request<Incoming>) -> Result<Target, Refusal> {
        let (in_url, binding) = (request.uri().authority(), self.binding.as_ref());
        let headers: Vec<_> = request
            .headers()
            .get_all(header::HOST)
            .iter()
            .map(|value| Authority::try_from(value.as_bytes()).ok())
            .collect();
        let named = in_url.or(headers.first().and_then(Option::as_ref));
        let (host, port) = binding.map_or(
            (named.map_or("", Authority::host), named.and_then(Authority::port_u16).unwrap_or(80)),
            |binding| (&binding.host, binding.port),
        );
        let target = visitor.target(host, port)?;
        let agrees = |given: Option<&Authority>| {
            given.is_some_and(|given| {
                Host::exact(given.host()).as_ref() == Some(&target.host)
                    && given.port_u16().is_none_or(|given| given == port)
            })
        };
        if !headers.iter().map(Option::as_ref).chain(in_url.map(Some)).all(agrees) {
            return Err(visitor.refuse(host, port, "the Host header differs from the host that was allowed"));
        }
        if binding.is_none() && request.uri().scheme_str().is_some_and(|scheme| scheme != "http") {
            return Err(visitor.refuse(host, port, "HTTPS goes through a proxy with CONNECT"));
        }
        Ok(target)
    }

    async fn forward(
        &self,
        visitor: &Visitor,
        target: Target,
        mut request: Request<Incoming>,
    ) -> Result<Reply, Refusal> {
        let is_tls = self.binding.as_ref().is_some_and(|binding| binding.is_tls);
        let wants_websocket = !target.needs_inspection()
            && request
                .headers()
                .get(header::UPGRADE)
                .is_some_and(|kind| kind.as_bytes().eq_ignore_ascii_case(b"websocket"));
        strip_hop_by_hop(request.headers_mut(), wants_websocket);
        let is_default_port = target.port == if is_tls { 443 } else { 80 };
        let authority =
            if is_default_port { target.host.to_string() } else { format!("{}:{}", target.host, target.port) };
        if target.needs_inspection() {
            inspect(visitor, &target, &mut request, is_tls).await?;
        }
        let (path, parent) = (
            request.uri().path_and_query().map_or("/", |path| path.as_str()),
            self.egress.upstream.parent_for(&target.host).filter(|_| !is_tls),
        );
        let uri = if parent.is_some() { format!("http://{authority}{path}") } else { path.to_owned() };
        let unreachable = |error: &dyn std::error::Error| visitor.unreachable(&target, error);
        *request.uri_mut() = Uri::try_from(uri).map_err(|error| unreachable(&error))?;
        request
            .headers_mut()
            .insert(header::HOST, HeaderValue::try_from(authority).map_err(|error| unreachable(&error))?);
        request.headers_mut().extend(
            parent.and_then(|parent| parent.authorization.clone()).map(|value| (header::PROXY_AUTHORIZATION, value)),
        );

        let upgrade = hyper::upgrade::on(&mut request);
        let mut server = self.connect(visitor, &target, is_tls).await?;
        let mut response =
            server.requests.send_request(request).await.map_err(|error| visitor.unreachable(&target, &error))?;
        let is_switching = response.status() == StatusCode::SWITCHING_PROTOCOLS;
        strip_hop_by_hop(response.headers_mut(), is_switching && wants_websocket);
        if !is_switching {
            *self.server.lock() = Some(server);
        } else if wants_websocket {
            *self.sequel.lock() = Some(Sequel::WebSocket(upgrade, hyper::upgrade::on(&mut response), server.flow));
        }
        Ok(response.map(Either::Left))
    }

    async fn connect(&self, visitor: &Visitor, target: &Target, is_tls: bool) -> Result<Server, Refusal> {
        let last = self.server.lock().take().filter(|last| {
            (&last.target.host, last.target.port, &last.target.grants) == (&target.host, target.port, &target.grants)
        });
        if let Some(mut last) = last
            && last.requests.ready().await.is_ok()
        {
            return Ok(last);
        }
        let Opened { flow, tcp, .. } =
            visitor.open(target, if is_tls { Purpose::Tunnel } else { Purpose::PlainHttp }).await?;
        let stream = Counted(flow.clone(), tcp);
        let requests = if is_tls {
            let tls = self
                .egress
                .upstream
                .secure(&target.host, stream)
                .await
                .map_err(|error| visitor.unreachable(target, &error))?;
            speak(tls, flow.clone()).await
        } else {
            speak(stream, flow.clone()).await
        };
        Ok(Server {
            target: target.clone(),
            flow,
            requests: requests.map_err(|error| visitor.unreachable(target, &error))?,
        })
    }
}

async fn speak(
    stream: impl AsyncRead + AsyncWrite + Unpin + Send + 'static,
    flow: Arc<Flow>,
) -> hyper::Result<SendRequest<Incoming>> {
    let (requests, connection) = handshake(TokioIo::new(stream)).await?;
    tokio::spawn(async move { flow.carry(connection.with_upgrades()).await });
    Ok(requests)
}

/// Holds a request to its rules' methods and paths, and adds the credential.
async fn inspect(
    visitor: &Visitor,
    target: &Target,
    request: &mut Request<Incoming>,
    is_tls: bool,
) -> Result<(), Refusal> {
    let (method, path) = (request.method().clone(), request.uri().path().to_owned());
    let what = format!("{method} {}", clip(&path, 300));
    let refuse = |why: &str| visitor.refuse(&target.host, target.port, why);
    let allowing: Vec<_> = target.grants.iter().filter(|grant| grant.allows_request(method.as_str(), &path)).collect();
    // TRACE would send the credential back.
    if allowing.is_empty() || !is_plain_path(&path) || method.as_str().eq_ignore_ascii_case("TRACE") {
        return Err(refuse(&format!("no egress rule allows {what}")));
    }
    for name in OVERRIDES {
        request.headers_mut().remove(name);
    }
    if let Some(credential) = allowing.iter().find_map(|grant| grant.credential.as_ref()).filter(|_| is_tls) {
        let (name, value) = visitor.header_for(credential).await.map_err(|why| refuse(&why))?;
        if visitor.egress.audit.is_backed_up() {
            return Err(refuse("requests cannot be recorded now"));
        }
        visitor.egress.audit.send(Record {
            event: "credential used".into(),
            message: what,
            ..visitor.record(Verdict::Allow, &target.host, target.port)
        });
        request.headers_mut().insert(name, value);
    }
    Ok(())
}

fn strip_hop_by_hop(headers: &mut HeaderMap, keep_websocket: bool) {
    for name in HOP_BY_HOP {
        headers.remove(name);
    }
    if keep_websocket {
        headers.insert(header::CONNECTION, HeaderValue::from_static("upgrade"));
        headers.insert(header::UPGRADE, HeaderValue::from_static("websocket"));
    }
}
