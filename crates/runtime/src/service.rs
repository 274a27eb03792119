//! What each long-running part has around its work: logs, probes, metrics and an orderly end.

use std::{
    convert::Infallible,
    sync::{
        Arc, LazyLock,
        atomic::{AtomicBool, Ordering},
    },
};

use anyhow::Context;
use http::{Request, Response, StatusCode};
use hyper::{body::Incoming, server::conn::http1, service::service_fn};
use hyper_util::rt::{TokioIo, TokioTimer};
use thimble_proto::transport;
use tokio::{
    net::TcpListener,
    runtime::{Handle, RuntimeFlavor},
    signal::unix::{SignalKind, signal},
};
use tokio_util::sync::CancellationToken;
use tracing_subscriber::EnvFilter;

use crate::metrics;

const ADMIN_PORT: u16 = 9090;

#[derive(Clone)]
pub struct Service {
    ready: Arc<AtomicBool>,
    /// Cancelled when Kubernetes asks the part to end.
    pub stopping: CancellationToken,
}

impl Service {
    pub async fn start() -> anyhow::Result<Self> {
        // Stdout is for audit records.
        let filter = EnvFilter::try_from_env("THIMBLE_LOG").unwrap_or_else(|_| "info".into());
        tracing_subscriber::fmt()
            .json()
            .flatten_event(true)
            .with_env_filter(filter)
            .with_writer(std::io::stderr)
            .init();
        LazyLock::force(&metrics::API_WRITES);
        metrics::start_at_zero(&metrics::WATCH_ERRORS, &["SandboxSession"]);
        let service = Self { ready: Arc::default(), stopping: CancellationToken::new() };
        let mut terminate = signal(SignalKind::terminate())?;
        let stopping = service.stopping.clone();
        tokio::spawn(async move {
            terminate.recv().await;
            stopping.cancel();
        });
        let listener = listen(ADMIN_PORT).await?;
        tokio::spawn(service.clone().serve_admin(listener));
        Ok(service)
    }

    pub fn set_ready(&self) {
        self.ready.store(true, Ordering::Relaxed);
        tracing::info!("ready");
    }

    async fn serve_admin(self, listener: TcpListener) {
        loop {
            let tcp = transport::accept(&listener).await;
            let service = self.clone();
            let answer = service_fn(move |request| std::future::ready(Ok::<_, Infallible>(service.answer(&request))));
            tokio::spawn(http1::Builder::new().timer(TokioTimer::new()).serve_connection(TokioIo::new(tcp), answer));
        }
    }

    fn answer(&self, request: &Request<Incoming>) -> Response<String> {
        let is_ready = self.ready.load(Ordering::Relaxed) && !self.stopping.is_cancelled();
        let (status, body) = match request.uri().path() {
            "/metrics" => {
                (StatusCode::OK, prometheus::TextEncoder.encode_to_string(&prometheus::gather()).unwrap_or_default())
            }
            "/readyz" if !is_ready => (StatusCode::SERVICE_UNAVAILABLE, String::new()),
            "/readyz" | "/healthz" => (StatusCode::OK, String::new()),
            _ => (StatusCode::NOT_FOUND, String::new()),
        };
        let mut response = Response::new(body);
        *response.status_mut() = status;
        response
            .headers_mut()
            .insert(http::header::CONTENT_TYPE, http::HeaderValue::from_static(prometheus::TEXT_FORMAT));
        response
    }
}

pub async fn listen(port: u16) -> anyhow::Result<TcpListener> {
    transport::listen(port).await.with_context(|| format!("cannot listen on port {port}"))
}

/// Does work that may take long, while the runtime's other tasks go on in another thread.
pub fn without_stalling<T>(work: impl FnOnce() -> T) -> T {
    let has_other_threads =
        Handle::try_current().is_ok_and(|runtime| runtime.runtime_flavor() == RuntimeFlavor::MultiThread);
    if has_other_threads { tokio::task::block_in_place(work) } else { work() }
}
