//! An issuer's signing keys, fetched when needed but never often.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use futures::future::BoxFuture;
use jsonwebtoken::{DecodingKey, jwk::Jwk};
use parking_lot::Mutex;
use serde_json::Value;
use thimble_runtime::metrics;

/// A key that the issuer has withdrawn is honoured for at most about this long.
const MAX_AGE: Duration = Duration::from_mins(5);
const MIN_INTERVAL: Duration = Duration::from_secs(5);

type Fetch = Box<dyn Fn() -> BoxFuture<'static, anyhow::Result<Value>> + Send + Sync>;
type Keys = Arc<Vec<(Option<String>, DecodingKey)>>;

pub struct KeySet {
    fetch: Fetch,
    keys: Mutex<Option<(Keys, Instant)>>,
    last_attempt: tokio::sync::Mutex<Option<Instant>>,
}

impl KeySet {
    pub fn new(fetch: Fetch) -> Self {
        Self { fetch, keys: Mutex::default(), last_attempt: tokio::sync::Mutex::default() }
    }

    /// The keys that could have made a signature. `None` if the issuer has never answered.
    pub async fn find(&self, id: Option<&str>) -> Option<Vec<DecodingKey>> {
        let look = || {
            let (keys, fetched) = self.keys.lock().clone()?;
            let fitting = keys.iter().filter(|(own, _)| id.is_none() || own.as_deref() == id);
            Some((fitting.map(|(_, key)| key.clone()).collect::<Vec<_>>(), fetched))
        };
        if look().is_none_or(|(keys, fetched)| keys.is_empty() || fetched.elapsed() > MAX_AGE) {
            self.refresh().await;
        }
        look().map(|(keys, _)| keys)
    }

    /// While the issuer is away, the keys last seen stay in use.
    async fn refresh(&self) {
        let mut last_attempt = self.last_attempt.lock().await;
        if last_attempt.is_some_and(|at| at.elapsed() < MIN_INTERVAL) {
            return;
        }
        // Before as well as after, since a caller that goes away cancels the fetch.
        *last_attempt = Some(Instant::now());
        metrics::IDENTITY_LOOKUPS.with_label_values(&["keys"]).inc();
        match (self.fetch)().await {
            Ok(set) => {
                let listed = set["keys"].as_array().into_iter().flatten();
                let listed = listed.filter(|key| key["use"] != "enc" && key["kty"] != "oct");
                let usable = listed.filter_map(|key| serde_json::from_value::<Jwk>(key.clone()).ok());
                let keys =
                    usable.filter_map(|key| Some((key.common.key_id.clone(), DecodingKey::from_jwk(&key).ok()?)));
                *self.keys.lock() = Some((Arc::new(keys.collect()), Instant::now()));
            }
            Err(error) => tracing::warn!(error = format!("{error:#}"), "cannot fetch an issuer's keys"),
        }
        *last_attempt = Some(Instant::now());
    }
}
