//! A watched, indexed copy of one kind of object. Writes go through it, so that it never lags behind its own.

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

use super::{
    Subscription, Topic,
    kubernetes::{Kubernetes, Scope},
};
use crate::metrics;

/// A watch is begun again this often, which bounds how long a stalled one goes unnoticed.
const WATCH_SECONDS: u32 = 20;

/// The form in which a kind is kept.
pub trait Cached: Sized + Send + Sync + 'static {
    type Source: Resource<DynamicType = (), Scope: Scope> + Clone + Debug + DeserializeOwned + Send + 'static;

    /// Whether an edit that cannot be read leaves the last version in force, rather than none.
    const OUTLIVES_BAD_EDIT: bool = false;

    fn read(source: Self::Source) -> Result<Self, String>;

    /// Whether an object that is being deleted counts as gone. Someone's finalizer can keep it there for ever.
    fn is_gone(_: &ObjectMeta) -> bool {
        false
    }

    /// Whom a change concerns.
    fn topics(_: &Change<'_, Self>) -> Vec<Topic> {
        Vec::new()
    }

    /// The terms by which it can be found.
    fn index(&self) -> Vec<String> {
        Vec::new()
    }

    /// What it adds to the tally of each of its terms.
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

struct State<T> {
    entries: HashMap<Key, Entry<T>>,
    index: HashMap<String, HashMap<Key, Arc<T>>>,
    weights: HashMap<String, Size>,
    /// For each namespace that has been listed, the latest resource version that its watch has given.
    watched: HashMap<String, u64>,
}

struct Entry<T> {
    uid: Option<String>,
    version: u64,
    seen: Instant,
    /// We deleted it, and the watch may still bring older news of it.
    buried: bool,
    /// It counts as gone, but a finalizer still holds its name.
    held: bool,
    object: Option<Arc<T>>,
    unreadable: Option<String>,
}

impl<T: Cached> Cache<T> {
    pub fn new(kubernetes: &Kubernetes, namespaces: &[String], config: watcher::Config) -> Arc<Self> {
        Arc::new(Self {
            kubernetes: kubernetes.clone(),
            namespaces: namespaces.to_vec(),
            config: config.timeout(WATCH_SECONDS),
            state: RwLock::new(State {
                entries: HashMap::new(),
                index: HashMap::new(),
                weights: HashMap::new(),
                watched: HashMap::new(),
            }),
            listeners: RwLock::default(),
            listed: watch::Sender::new(false),
        })
    }

    /// Watches one object.
    pub fn named(kubernetes: &Kubernetes, namespace: &str, name: &str) -> Arc<Self> {
        Self::new(
            kubernetes,
            &[namespace.to_owned()],
            watcher::Config::default().fields(&format!("metadata.name={name}")),
        )
    }

    pub fn get(&self, key: &Key) -> Option<Arc<T>> {
        self.state.read().entries.get(key)?.object.clone()
    }

    /// Why the object's latest version could not be read.
    pub fn unreadable(&self, key: &Key) -> Option<String> {
        self.state.read().entries.get(key)?.unreadable.clone()
    }

    /// Whether the name is taken by an object that counts as gone.
    pub fn is_held(&self, key: &Key) -> bool {
        self.state.read().entries.get(key).is_some_and(|entry| entry.held)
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

    /// How many objects have the term and what they weigh together, at one moment and without a look at each.
    pub fn tally(&self, term: &str) -> (usize, Size) {
        let state = self.state.read();
        (state.index.get(term).map_or(0, HashMap::len), state.weights.get(term).copied().unwrap_or_default())
    }

    pub fn unreadable_uids(&self) -> Vec<String> {
        let state = self.state.read();
        state
            .entries
            .values()
            .filter(|entry| entry.unreadable.is_some())
            .filter_map(|entry| entry.uid.clone())
            .collect()
    }

    pub fn all(&self) -> Vec<Arc<T>> {
        self.state.read().entries.values().filter_map(|entry| entry.object.clone()).collect()
    }

    pub fn only(&self) -> Option<Arc<T>> {
        self.state.read().entries.values().find_map(|entry| entry.object.clone())
    }

    pub fn keys(&self) -> Vec<Key> {
        self.state.read().entries.keys().cloned().collect()
    }

    pub fn on_change(&self, listener: impl Fn(&Change<'_, T>) + Send + Sync + 'static) {
        self.listeners.write().push(Box::new(listener));
    }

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
        let (mut list_began, mut newest) = (Instant::now(), 0);
        while let Some(event) = events.next().await {
            match event {
                Ok(Event::Init) => (list_began, newest) = (Instant::now(), 0),
                Ok(Event::InitApply(source)) => {
                    newest = newest.max(version_of(source.meta()));
                    drop(self.store(source, Origin::List(list_began)));
                }
                Ok(Event::InitDone) => self.finish_list(namespace, list_began, newest),
                Ok(Event::Apply(source)) => drop(self.store(source, Origin::Watch)),
                Ok(Event::Delete(source)) => {
                    let version = version_of(source.meta());
                    self.state.write().watched.insert(namespace.to_owned(), version);
                    self.remove(&Key::of(source.meta()), |entry| entry.version <= version);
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

    fn finish_list(&self, namespace: &str, began: Instant, newest: u64) {
        for key in self.keys().iter().filter(|key| key.0 == namespace) {
            self.remove(key, |entry| entry.seen < began);
        }
        let mut state = self.state.write();
        state.watched.insert(namespace.to_owned(), newest);
        self.listed.send_replace(state.watched.len() == self.namespaces.len());
    }

    fn store(&self, mut source: Lenient<T::Source>, origin: Origin) -> Result<Arc<T>, String> {
        source.meta_mut().managed_fields = None;
        if let Some(annotations) = &mut source.meta_mut().annotations {
            annotations.remove("kubectl.kubernetes.io/last-applied-configuration");
        }
        let (key, version) = (Key::of(source.meta()), version_of(source.meta()));
        let uid = source.meta().uid.clone();
        let held = T::is_gone(source.meta());
        let read = source.into_result().and_then(T::read).map(Arc::new);
        let mut state = self.state.write();
        let known = state.entries.get(&key);
        let is_news = match origin {
            _ if known.is_some_and(|known| known.buried && known.uid == uid) => false,
            // A list is the truth even if versions went back, as they do when etcd is restored.
            Origin::List(began) => known.is_none_or(|known| known.seen < began || known.version < version),
            Origin::Watch => known.is_none_or(|known| known.version < version),
            // What the watch has passed may since have been deleted.
            Origin::Write => known.map(|known| known.version).or(state.watched.get(&key.0).copied()) < Some(version),
        };
        if matches!(origin, Origin::Watch) {
            state.watched.insert(key.0.clone(), version);
        }
        if is_news {
            let kept = state.entries.get(&key).filter(|_| T::OUTLIVES_BAD_EDIT).and_then(|known| known.object.clone());
            let object = read.clone().ok().or(kept).filter(|_| !held);
            let unreadable = read.as_ref().err().filter(|_| !held).cloned();
            if unreadable.is_some() {
                // Without the cause, which may quote a Secret.
                tracing::warn!(kind = %T::Source::kind(&()), namespace = key.0, name = key.1, "an object cannot be read");
            }
            let entry =
                Entry { uid, version, seen: Instant::now(), buried: false, held, object: object.clone(), unreadable };
            let old = state.replace(&key, Some(entry));
            drop(state);
            self.announce(&Change { key: &key, old: old.as_deref(), new: object.as_deref() });
        }
        read
    }

    fn remove(&self, key: &Key, is_gone: impl Fn(&Entry<T>) -> bool) {
        let mut state = self.state.write();
        if state.entries.get(key).is_some_and(is_gone) {
            let old = state.replace(key, None);
            drop(state);
            self.announce(&Change { key, old: old.as_deref(), new: None });
        }
    }

    fn bury(&self, key: &Key, uid: &str) {
        let mut state = self.state.write();
        if let Some(known) = state.entries.get(key).filter(|known| known.uid.as_deref() == Some(uid)) {
            let grave = Entry { uid: known.uid.clone(), buried: true, object: None, unreadable: None, ..*known };
            let old = state.replace(key, Some(grave));
            drop(state);
            self.announce(&Change { key, old: old.as_deref(), new: None });
        }
    }

    fn announce(&self, change: &Change<'_, T>) {
        self.listeners.read().iter().for_each(|listener| listener(change));
        let mut topics = T::topics(change);
        topics.push(Topic::Kind(TypeId::of::<T>()));
        self.kubernetes.subscribers.publish(&topics);
    }
}

#[derive(Clone, Copy)]
enum Origin {
    List(Instant),
    Watch,
    Write,
}

impl<T: Cached> State<T> {
    fn replace(&mut self, key: &Key, entry: Option<Entry<T>>) -> Option<Arc<T>> {
        let old = self.entries.remove(key).and_then(|old| old.object);
        for term in old.iter().flat_map(|old| old.index()) {
            if self.index.get_mut(&term).is_some_and(|found| found.remove(key).is_some() && found.is_empty()) {
                self.index.remove(&term);
                self.weights.remove(&term);
            } else if let Some((sum, weight)) = self.weights.get_mut(&term).zip(old.as_deref().and_then(T::weight)) {
                *sum = *sum - weight;
            }
        }
        if let Some(entry) = entry {
            for (object, term) in
                entry.object.iter().flat_map(|new| new.index().into_iter().map(move |term| (new, term)))
            {
                if let Some(weight) = object.weight() {
                    let sum = self.weights.entry(term.clone()).or_default();
                    *sum = *sum + weight;
                }
                self.index.entry(term).or_default().insert(key.clone(), object.clone());
            }
            self.entries.insert(key.clone(), entry);
        }
        old
    }
}

/// The API server's versions of one kind are increasing integers.
fn version_of(metadata: &ObjectMeta) -> u64 {
    metadata.resource_version.as_deref().and_then(|version| version.parse().ok()).unwrap_or(0)
}
