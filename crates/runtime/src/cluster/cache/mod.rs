//! A watched, indexed copy of one kind of object.
//!
//! Writes go through the cache, which stores their replies, so a read always sees this process's own writes. `state`
//! decides how those replies are ordered against the watch.

mod state;
#[cfg(test)]
mod tests;
mod writes;

use std::{
    any::TypeId,
    collections::HashMap,
    fmt::Debug,
    sync::Arc,
    time::{Duration, Instant},
};

use futures::{StreamExt, future::join_all};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::ObjectMeta;
use kube::{
    Resource,
    runtime::watcher::{self, Event},
};
use parking_lot::RwLock;
use serde::de::DeserializeOwned;
use thimble_model::{entitlements::Size, lenient::Lenient, text::with_causes};
use tokio::sync::watch;

use self::state::{Observation, Origin, State, Update, version_of};
use super::{
    Subscription, Topic,
    kubernetes::{Kubernetes, Scope},
};
use crate::metrics;

/// A watch is restarted this often, which bounds how long a stalled one goes unnoticed.
const WATCH_SECONDS: u32 = 20;

/// The form in which a kind of object is cached. It is made from `Source`, which the API server sends.
pub trait Cached: Sized + Send + Sync + 'static {
    type Source: Resource<DynamicType = (), Scope: Scope> + Clone + Debug + DeserializeOwned + Send + 'static;

    /// Whether an edit that cannot be read leaves the last version in force, rather than none.
    const KEEPS_LAST_READABLE: bool = false;

    fn read(source: Self::Source) -> Result<Self, String>;

    /// Whether an object that is being deleted counts as gone. Someone's finalizer can keep it there for ever.
    fn is_gone(_: &ObjectMeta) -> bool {
        false
    }

    /// The topics whose subscribers a change wakes.
    fn topics(_: &Change<'_, Self>) -> Vec<Topic> {
        Vec::new()
    }

    /// The index terms by which [`Cache::find`] finds it.
    fn index(&self) -> Vec<String> {
        Vec::new()
    }

    /// The resources that it adds to [`Cache::tally`] for each of its index terms.
    fn weight(&self) -> Option<Size> {
        None
    }
}

/// A namespace, which is empty for cluster-scoped kinds, and a name.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Key(pub String, pub String);

impl Key {
    pub fn new(namespace: &str, name: &str) -> Self {
        Self(namespace.to_owned(), name.to_owned())
    }

    pub fn of(metadata: &ObjectMeta) -> Self {
        Self::new(metadata.namespace.as_deref().unwrap_or_default(), metadata.name.as_deref().unwrap_or_default())
    }
}

pub struct Change<'a, T> {
    pub key: &'a Key,
    pub old: Option<&'a T>,
    pub new: Option<&'a T>,
}

impl<T> Change<'_, T> {
    /// The old and the new version, where they exist.
    pub fn both(&self) -> impl Iterator<Item = &T> {
        self.old.into_iter().chain(self.new)
    }
}

type Listener<T> = Box<dyn Fn(&Change<'_, T>) + Send + Sync>;

pub struct Cache<T> {
    kubernetes: Kubernetes,
    namespaces: Vec<String>,
    config: watcher::Config,
    state: RwLock<State<T>>,
    listeners: RwLock<Vec<Listener<T>>>,
    listed: watch::Sender<bool>,
}

impl<T: Cached> Cache<T> {
    pub fn new(kubernetes: &Kubernetes, namespaces: &[String], config: watcher::Config) -> Arc<Self> {
        Arc::new(Self {
            kubernetes: kubernetes.clone(),
            namespaces: namespaces.to_vec(),
            config: config.timeout(WATCH_SECONDS),
            state: RwLock::new(State::new()),
            listeners: RwLock::default(),
            listed: watch::Sender::new(false),
        })
    }

    /// Watches one object.
    pub fn named(kubernetes: &Kubernetes, namespace: &str, name: &str) -> Arc<Self> {
        let config = watcher::Config::default().fields(&format!("metadata.name={name}"));
        Self::new(kubernetes, &[namespace.to_owned()], config)
    }

    pub fn get(&self, key: &Key) -> Option<Arc<T>> {
        self.state.read().entries.get(key)?.object.clone()
    }

    /// Why the object's latest version could not be read.
    pub fn unreadable(&self, key: &Key) -> Option<String> {
        self.state.read().entries.get(key)?.read_error.clone()
    }

    /// Whether the name is taken by an object that counts as gone.
    pub fn is_held(&self, key: &Key) -> bool {
        self.state.read().entries.get(key).is_some_and(|entry| entry.is_held)
    }

    /// Wakes at a change to any of its objects.
    pub fn changes(&self) -> Subscription {
        self.kubernetes.subscribe([Topic::Kind(TypeId::of::<T>())])
    }

    /// Waits until there is an object.
    pub async fn first(&self) -> Arc<T> {
        self.changes().until(|| self.only()).await
    }

    pub fn find(&self, term: &str) -> Vec<Arc<T>> {
        self.state.read().index.get(term).map(|found| found.values().cloned().collect()).unwrap_or_default()
    }

    pub fn count(&self, term: &str) -> usize {
        self.state.read().index.get(term).map_or(0, HashMap::len)
    }

    /// How many objects have the term and the sum of their weights, both at the same moment and in constant time.
    pub fn tally(&self, term: &str) -> (usize, Size) {
        let state = self.state.read();
        let count = state.index.get(term).map_or(0, HashMap::len);
        let weight = state.weights.get(term).copied().unwrap_or_default();
        (count, weight)
    }

    pub fn unreadable_uids(&self) -> Vec<String> {
        let state = self.state.read();
        state
            .entries
            .values()
            .filter(|entry| entry.read_error.is_some())
            .filter_map(|entry| entry.uid.clone())
            .collect()
    }

    pub fn all(&self) -> Vec<Arc<T>> {
        self.state.read().entries.values().filter_map(|entry| entry.object.clone()).collect()
    }

    /// The object of a cache that watches just one.
    pub fn only(&self) -> Option<Arc<T>> {
        self.state.read().entries.values().find_map(|entry| entry.object.clone())
    }

    pub fn keys(&self) -> Vec<Key> {
        self.state.read().entries.keys().cloned().collect()
    }

    pub fn on_change(&self, listener: impl Fn(&Change<'_, T>) + Send + Sync + 'static) {
        self.listeners.write().push(Box::new(listener));
    }

    /// Waits until every namespace has been listed once.
    pub async fn listed(&self) {
        let _ = self.listed.subscribe().wait_for(|&listed| listed).await;
    }

    /// Keeps the cache current, and never returns. While the API server is away, the cache keeps what it has.
    pub async fn watch(self: Arc<Self>) {
        join_all(self.namespaces.iter().map(|namespace| self.watch_namespace(namespace))).await;
    }

    async fn watch_namespace(&self, namespace: &str) {
        let api =
            <T::Source as Resource>::Scope::api::<Lenient<T::Source>>(self.kubernetes.client().clone(), namespace);
        let mut events = watcher::watcher(api, self.config.clone()).boxed();
        let mut list_began = Instant::now();
        let mut newest_listed = 0;
        while let Some(event) = events.next().await {
            match event {
                Ok(Event::Init) => {
                    list_began = Instant::now();
                    newest_listed = 0;
                }
                Ok(Event::InitApply(source)) => {
                    newest_listed = newest_listed.max(version_of(source.meta()));
                    let _ = self.store(source, Origin::List { began: list_began });
                }
                Ok(Event::InitDone) => self.finish_list(namespace, list_began, newest_listed),
                Ok(Event::Apply(source)) => {
                    let _ = self.store(source, Origin::Watch);
                }
                Ok(Event::Delete(source)) => {
                    let key = Key::of(source.meta());
                    let version = version_of(source.meta());
                    self.update(&key, |state| state.apply_watched_deletion(namespace, &key, version));
                }
                Err(error) => {
                    let kind = T::Source::kind(&());
                    metrics::WATCH_ERRORS.with_label_values(&[kind.as_ref()]).inc();
                    tracing::warn!(%kind, namespace, error = with_causes(&error), "the watch failed");
                    tokio::time::sleep(Duration::from_millis(rand::random_range(500..1500))).await;
                }
            }
        }
    }

    fn finish_list(&self, namespace: &str, began: Instant, newest_version: u64) {
        let keys = self.state.read().keys_in(namespace);
        for key in &keys {
            self.update(key, |state| state.remove_missing(key, began));
        }
        let mut state = self.state.write();
        state.mark_listed(namespace, newest_version);
        self.listed.send_replace(state.watch_versions.len() == self.namespaces.len());
    }

    /// Returns the object as it was given, even if the cache keeps a newer version.
    fn store(&self, source: Lenient<T::Source>, origin: Origin) -> Result<Arc<T>, String> {
        let observation = Observation::new(source);
        let key = &observation.key;
        let was_stored = self.update(key, |state| state.store(&observation, origin, Instant::now()));
        if was_stored && !observation.is_held && observation.parsed.is_err() {
            // The cause is left out of the log, as it may quote a Secret.
            tracing::warn!(kind = %T::Source::kind(&()), namespace = key.0, name = key.1, "an object cannot be read");
        }
        observation.parsed
    }

    /// Runs `edit` under the lock, and then notifies listeners and subscribers. Returns whether the entry changed.
    fn update(&self, key: &Key, edit: impl FnOnce(&mut State<T>) -> Option<Update<T>>) -> bool {
        let mut state = self.state.write();
        let Some(update) = edit(&mut state) else { return false };
        // Listeners may read the cache.
        drop(state);

        let change = Change { key, old: update.old.as_deref(), new: update.new.as_deref() };
        for listener in self.listeners.read().iter() {
            listener(&change);
        }
        let mut topics = T::topics(&change);
        topics.push(Topic::Kind(TypeId::of::<T>()));
        self.kubernetes.subscribers.publish(&topics);
        true
    }
}
