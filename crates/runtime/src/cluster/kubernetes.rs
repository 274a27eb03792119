//! The connection to the API server.

use std::{sync::Arc, time::Duration};

use k8s_openapi::{ClusterResourceScope, NamespaceResourceScope};
use kube::{Api, Client, Resource, client::ClientBuilder};
use serde::de::DeserializeOwned;
use thimble_model::text::with_causes;
use thimble_proto::{Reason, Refusal};
use tokio::{sync::watch, time::Instant};
use tower::util::MapRequestLayer;

use super::changes::{Subscribers, Subscription, Topic};
use crate::metrics;

const TIMEOUT: Duration = Duration::from_secs(10);

#[derive(Debug, thiserror::Error)]
pub enum ApiError {
    #[error("{}", .0.message)]
    Refused(Box<kube::core::Status>),
    #[error("the API server did not answer: {0}")]
    Unanswered(String),
    #[error("the object cannot be read: {0}")]
    Unreadable(String),
    #[error("this operator no longer leads")]
    LeaseExpired,
}

impl ApiError {
    pub fn code(&self) -> Option<u16> {
        if let Self::Refused(status) = self { Some(status.code) } else { None }
    }

    pub fn is_not_found(&self) -> bool {
        self.code() == Some(404)
    }

    /// The object exists already, or a precondition failed.
    pub fn is_conflict(&self) -> bool {
        self.code() == Some(409)
    }

    /// Whether the write certainly did not happen.
    pub fn is_definite_failure(&self) -> bool {
        self.code().is_some_and(|code| code < 500)
    }
}

impl From<kube::Error> for ApiError {
    fn from(error: kube::Error) -> Self {
        match error {
            kube::Error::Api(status) => Self::Refused(status),
            other => Self::Unanswered(with_causes(&other)),
        }
    }
}

impl From<kube::core::request::Error> for ApiError {
    fn from(error: kube::core::request::Error) -> Self {
        Self::Unreadable(error.to_string())
    }
}

impl From<ApiError> for Refusal {
    fn from(error: ApiError) -> Self {
        match error.code() {
            Some(400 | 413 | 422) => Reason::InvalidArgument.because(error.to_string()),
            _ => Reason::ClusterUnavailable.because(format!("Kubernetes cannot do this now: {error}. Try again.")),
        }
    }
}

#[derive(Clone)]
pub struct Kubernetes {
    client: Client,
    pub(super) subscribers: Arc<Subscribers>,
    /// When the lease runs out. A leader that was paused must not write when it wakes.
    deadline: Option<watch::Receiver<Instant>>,
}

impl Kubernetes {
    pub async fn connect() -> Result<Self, ApiError> {
        let count_writes = MapRequestLayer::new(|request: http::Request<kube::client::Body>| {
            let is_write = request.method() != http::Method::GET;
            let is_lease = request.uri().path().starts_with("/apis/coordination.k8s.io/");
            if is_write && !is_lease {
                metrics::API_WRITES.inc();
            }
            request
        });
        let config = kube::Config::infer().await.map_err(kube::Error::InferConfig)?;
        let client = ClientBuilder::try_from(config)?.with_layer(&count_writes).build();
        Ok(Self::new(client))
    }

    pub fn new(client: Client) -> Self {
        Self { client, subscribers: Arc::default(), deadline: None }
    }

    /// A connection whose calls fail with [`ApiError::LeaseExpired`] once the deadline has passed.
    #[must_use]
    pub fn until_deadline(&self, deadline: watch::Receiver<Instant>) -> Self {
        Self { deadline: Some(deadline), ..self.clone() }
    }

    pub fn client(&self) -> &Client {
        &self.client
    }

    pub async fn send<T: DeserializeOwned>(&self, request: http::Request<Vec<u8>>) -> Result<T, ApiError> {
        self.call(self.client.request(request)).await
    }

    pub async fn call<T>(&self, call: impl Future<Output = kube::Result<T>>) -> Result<T, ApiError> {
        if self.deadline.as_ref().is_some_and(|deadline| *deadline.borrow() <= Instant::now()) {
            return Err(ApiError::LeaseExpired);
        }
        match tokio::time::timeout(TIMEOUT, call).await {
            Ok(outcome) => outcome.map_err(ApiError::from),
            Err(_) => Err(ApiError::Unanswered("timed out".into())),
        }
    }

    pub fn subscribe(&self, topics: impl Into<Vec<Topic>>) -> Subscription {
        self.subscribers.subscribe(topics.into())
    }
}

/// Lets one function make the `Api` of a namespaced or a cluster-scoped kind.
pub trait Scope: Sized {
    fn api<K: Resource<DynamicType = (), Scope = Self>>(client: Client, namespace: &str) -> Api<K>;
}

impl Scope for NamespaceResourceScope {
    fn api<K: Resource<DynamicType = (), Scope = Self>>(client: Client, namespace: &str) -> Api<K> {
        Api::namespaced(client, namespace)
    }
}

impl Scope for ClusterResourceScope {
    fn api<K: Resource<DynamicType = (), Scope = Self>>(client: Client, _: &str) -> Api<K> {
        Api::all(client)
    }
}
