//! The gateway's listeners. Callers are authenticated before their request's body is parsed.

use std::{sync::Arc, time::Duration};

use axum::{
    body::{Body, to_bytes},
    extract::{Request, State},
    middleware::{self, Next},
    response::Response,
};
use http::{HeaderValue, StatusCode, header};
use thimble_proto::{
    internal::storage_service_server::StorageServiceServer,
    transport,
    v1::{
        approval_service_server::ApprovalServiceServer, audit_service_server::AuditServiceServer,
        exec_service_server::ExecServiceServer, file_service_server::FileServiceServer,
        session_service_server::SessionServiceServer, snapshot_service_server::SnapshotServiceServer,
        tenant_service_server::TenantServiceServer,
    },
};
use tokio::{
    task::{JoinHandle, JoinSet},
    time::timeout,
};
use tonic::{server::NamedService, service::Routes};

use super::{Args, Gateway, PORT, api::Api, mcp, traces::Traces};
use crate::{
    cluster::{self, Cache},
    link,
    pki::ServingCertificate,
    service::listen,
};

/// Above the limit of every field, so that an oversized one is refused by its name.
pub const MAX_REQUEST: usize = 16 << 20;

/// Starts both servers. The handle is the public one's, which ends once it has drained.
pub async fn serve(
    gateway: Arc<Gateway>,
    args: &Args,
    tasks: &mut JoinSet<()>,
) -> anyhow::Result<JoinHandle<Result<(), tonic::transport::Error>>> {
    let (kubernetes, api) = (&gateway.cluster.kubernetes, Api(gateway.clone()));
    let storage = StorageServiceServer::new(api.clone()).max_decoding_message_size(4 * MAX_REQUEST);
    link::serve_parts(gateway.links.dialer.0.clone(), Routes::new(storage), tasks).await?;

    let certificate: Arc<Cache<ServingCertificate>> =
        cluster::watch(Cache::named(kubernetes, &args.install.namespace, &args.serving_secret), tasks).await;
    tracing::info!(secret = args.serving_secret, "waiting for a certificate");
    kubernetes.until(|| certificate.only()).await;
    let clients = transport::accept_tls(listen(PORT).await?, move |tcp| {
        link::unpace_if_near(tcp);
        Some(certificate.only()?.0.clone())
    });
    let public = transport::server()
        .accept_http1(true)
        // Keeps load balancers from taking a silent command for an idle connection.
        .http2_keepalive_interval(Some(Duration::from_secs(25)))
        .add_routes(routes(&api, Traces::new(args.otlp_endpoint.as_deref())?)?)
        .serve_with_incoming_shutdown(clients, gateway.draining.clone().cancelled_owned());
    Ok(tokio::spawn(public))
}

fn routes(api: &Api, traces: Traces) -> anyhow::Result<Routes> {
    let (mut guarded, mut names) = (Routes::builder(), Vec::new());
    macro_rules! add {
        ($($server:ident),+) => {$(
            guarded.add_service($server::new(api.clone()).max_decoding_message_size(MAX_REQUEST));
            names.push($server::<Api>::NAME);
        )+};
    }
    add!(
        SessionServiceServer,
        ExecServiceServer,
        FileServiceServer,
        ApprovalServiceServer,
        AuditServiceServer,
        SnapshotServiceServer,
        TenantServiceServer
    );
    let guarded = guarded.routes().into_axum_router().route_service("/mcp", mcp::service(api.clone()));
    let guarded = guarded.route_layer(middleware::from_fn_with_state((api.0.clone(), traces), authenticate));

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
    Ok(Routes::from(guarded)
        .add_service(health)
        .add_service(reflection().build_v1()?)
        .add_service(reflection().build_v1alpha()?))
}

async fn authenticate(
    State((gateway, traces)): State<(Arc<Gateway>, Traces)>,
    mut request: Request,
    next: Next,
) -> Response {
    let span = traces.start(request.uri().path(), request.headers());
    let response =
        match gateway.authenticate(request.headers().get(header::AUTHORIZATION).cloned(), span.trace_id()).await {
            Ok(caller) => {
                request.extensions_mut().insert(caller);
                next.run(request).await
            }
            Err(status) if request.uri().path() != "/mcp" => status.into_http(),
            Err(status) => {
                // Some HTTP/2 clients lose an answer that comes before they have sent their request.
                let _ = timeout(Duration::from_secs(1), to_bytes(request.into_body(), 64 << 10)).await;
                let mut response = Response::new(Body::from(status.message().to_owned()));
                let is_refused = status.code() == tonic::Code::Unauthenticated;
                *response.status_mut() =
                    if is_refused { StatusCode::UNAUTHORIZED } else { StatusCode::SERVICE_UNAVAILABLE };
                response.headers_mut().insert(header::WWW_AUTHENTICATE, HeaderValue::from_static("Bearer"));
                response
            }
        };
    span.end(response.headers());
    response
}
