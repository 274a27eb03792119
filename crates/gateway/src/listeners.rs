//! The gateway's listeners. Callers are authenticated before their request's body is parsed.

use std::{sync::Arc, time::Duration};

use axum::{
    body::to_bytes,
    extract::{Request, State},
    middleware::{self, Next},
    response::{IntoResponse, Response},
};
use futures::TryStreamExt;
use http::{HeaderValue, StatusCode, header};
use thimble_core::{Authenticator, Buffers, Connection, Services};
use thimble_model::{entitlements::ranges, install::GATEWAY_PORT};
use thimble_proto::{
    Reason,
    internal::storage_service_server::StorageServiceServer,
    transport,
    v1::{
        approval_service_server::ApprovalServiceServer, audit_service_server::AuditServiceServer,
        exec_service_server::ExecServiceServer, file_service_server::FileServiceServer,
        session_service_server::SessionServiceServer, snapshot_service_server::SnapshotServiceServer,
        tenant_service_server::TenantServiceServer,
    },
};
use thimble_runtime::{
    cluster::{self, Cache},
    link,
    pki::ServingCertificate,
    service::listen,
};
use tokio::{
    task::{JoinHandle, JoinSet},
    time::timeout,
};
use tonic::{Status, server::NamedService, service::Routes};

use crate::{
    Args, Started,
    bodies::{meter_request, meter_response},
    closable::Closable,
    grpc::Grpc,
    mcp,
    traces::Traces,
};

/// Above the limit of every field, so that an oversized one is refused by its name.
pub const MAX_REQUEST: usize = 16 << 20;
const MCP_PATHS: [&str; 2] = ["/mcp", "/mcp/"];

/// Starts both servers. The handle is the public one's, which ends once it has drained.
pub async fn serve(
    started: &Started,
    args: &Args,
    tasks: &mut JoinSet<()>,
) -> anyhow::Result<JoinHandle<Result<(), tonic::transport::Error>>> {
    let Started { core, kubernetes, identity } = started;
    let storage = StorageServiceServer::new(Grpc(core.storage.clone())).max_decoding_message_size(4 * MAX_REQUEST);
    link::serve_internal(identity.clone(), Routes::new(storage), tasks).await?;

    let certificate: Arc<Cache<ServingCertificate>> =
        cluster::watch(Cache::named(kubernetes, &args.core.install.namespace, &args.serving_secret), tasks).await;
    tracing::info!(secret = args.serving_secret, "waiting for a certificate");
    certificate.first().await;
    let clients = transport::accept_tls(listen(GATEWAY_PORT).await?, move |tcp| {
        if tcp.peer_addr().is_ok_and(|peer| ranges::is_private(peer.ip())) {
            transport::without_bbr(tcp);
        }
        Some(certificate.only()?.0.clone())
    });
    let clients = clients.map_ok(Closable::new);
    let public = transport::server()
        .accept_http1(true)
        // Keeps load balancers from taking a silent command for an idle connection.
        .http2_keepalive_interval(Some(Duration::from_secs(25)))
        .add_routes(routes(&core.services, args)?)
        .serve_with_incoming_shutdown(clients, core.background.draining.clone().cancelled_owned());
    Ok(tokio::spawn(public))
}

fn routes(services: &Services, args: &Args) -> anyhow::Result<Routes> {
    let mut guarded = Routes::builder();
    let mut names = Vec::new();
    // The servers share these methods, but no trait that has them.
    macro_rules! add {
        ($server:ident, $service:expr) => {
            guarded.add_service($server::new(Grpc($service.clone())).max_decoding_message_size(MAX_REQUEST));
            names.push($server::<()>::NAME);
        };
    }
    add!(SessionServiceServer, services.sessions);
    add!(ExecServiceServer, services.commands);
    add!(FileServiceServer, services.files);
    add!(ApprovalServiceServer, services.approvals);
    add!(SnapshotServiceServer, (services.snapshots.clone(), services.history.clone()));
    add!(AuditServiceServer, services.audit);
    add!(TenantServiceServer, services.tenants);
    let mcp = mcp::service(services);
    let guard = Arc::new(Guard {
        authenticator: services.authenticator.clone(),
        buffers: services.buffers.clone(),
        traces: Traces::new(args.otlp_endpoint.as_deref())?,
    });
    let mut guarded = guarded.routes().into_axum_router();
    for path in MCP_PATHS {
        guarded = guarded.route_service(path, mcp.clone());
    }
    let guarded = guarded.route_layer(middleware::from_fn_with_state(guard, authenticate));

    let reflection = || {
        let descriptors = tonic_reflection::server::Builder::configure()
            .register_encoded_file_descriptor_set(thimble_proto::DESCRIPTORS)
            .register_encoded_file_descriptor_set(tonic_health::pb::FILE_DESCRIPTOR_SET)
            .register_encoded_file_descriptor_set(tonic_types::pb::FILE_DESCRIPTOR_SET);
        names
            .iter()
            .chain(&["grpc.health.v1.Health"])
            .fold(descriptors, |builder, name| builder.with_service_name(*name))
    };
    let (_, health) = tonic_health::server::health_reporter();
    let all = Routes::from(guarded)
        .add_service(health)
        .add_service(reflection().build_v1()?)
        .add_service(reflection().build_v1alpha()?);
    let origins: Arc<[String]> =
        args.allowed_origins.iter().map(|origin| origin.trim_end_matches('/').into()).collect();
    Ok(all.into_axum_router().layer(middleware::from_fn_with_state(origins, check_origin_and_path)).into())
}

fn is_grpc(request: &Request) -> bool {
    request.headers().get(header::CONTENT_TYPE).is_some_and(|kind| kind.as_bytes().starts_with(b"application/grpc"))
}

/// Refuses web pages, and what is neither gRPC nor MCP. gRPC reports errors with HTTP 200, which other clients would
/// take for success.
async fn check_origin_and_path(State(origins): State<Arc<[String]>>, request: Request, next: Next) -> Response {
    let is_allowed =
        |origin: &HeaderValue| origins.iter().any(|it| it.as_bytes().eq_ignore_ascii_case(origin.as_bytes()));
    if !request.headers().get_all(header::ORIGIN).iter().all(is_allowed) {
        let message = "This Origin may not call the gateway. The chart's gateway.allowedOrigins lists those that may.";
        return refuse(request, StatusCode::FORBIDDEN, message).await;
    }
    if !is_grpc(&request) && !MCP_PATHS.contains(&request.uri().path()) {
        return refuse(request, StatusCode::NOT_FOUND, "Not found. The gateway serves gRPC, and MCP at /mcp.").await;
    }
    next.run(request).await
}

async fn refuse(request: Request, status: StatusCode, message: &str) -> Response {
    // Some HTTP/2 clients lose an answer that comes before they have sent their request.
    let _ = timeout(Duration::from_secs(1), to_bytes(request.into_body(), 64 << 10)).await;
    (status, message.to_owned()).into_response()
}

/// What every call but a health check or reflection passes before its body is read.
struct Guard {
    authenticator: Arc<Authenticator>,
    buffers: Arc<Buffers>,
    traces: Traces,
}

fn bearer_token(request: &Request) -> Option<Arc<str>> {
    let header = request.headers().get(header::AUTHORIZATION)?.to_str().ok()?;
    let (scheme, token) = header.split_once(' ')?;
    scheme.eq_ignore_ascii_case("bearer").then(|| token.into())
}

async fn authenticate(State(guard): State<Arc<Guard>>, mut request: Request, next: Next) -> Response {
    let span = guard.traces.start(request.uri().path(), request.headers());
    let is_mcp = MCP_PATHS.contains(&request.uri().path());
    let buffers = guard.buffers.open_call(request.extensions().get::<Connection>().cloned().unwrap_or_default());
    let token = bearer_token(&request);
    let response = match guard.authenticator.authenticate(token, span.trace_id(), buffers.clone()).await {
        Ok(caller) => {
            request.extensions_mut().insert(caller);
            let (head, body) = request.into_parts();
            let (body, held) = meter_request(body, buffers.clone(), !is_mcp);
            next.run(Request::from_parts(head, body)).await.map(|body| meter_response(body, buffers, held))
        }
        Err(refusal) if !is_mcp => Status::from(refusal).into_http(),
        Err(refusal) => {
            let is_refused = refusal.reason == Reason::Unauthenticated;
            let code = if is_refused { StatusCode::UNAUTHORIZED } else { StatusCode::SERVICE_UNAVAILABLE };
            let mut response = refuse(request, code, &refusal.message).await;
            response.headers_mut().insert(header::WWW_AUTHENTICATE, HeaderValue::from_static("Bearer"));
            response
        }
    };
    span.end(response.headers());
    response
}
