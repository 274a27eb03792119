//! A watched, indexed copy of one kind of object. Writes go through it, so that it never lags behind its own.

use std::{
    collections::HashMap,
    fmt::Debug,
    sync::Arc,
    time::{Duration, Instant},
};

use futures::{StreamExt, future::join_all};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::ObjectMeta;
use kube::{
    Resource,
    api::{DeleteParams, GetParams, Patch, PatchParams, PostParams, Preconditions},
    core::Request,
    runtime::{watcher, watcher::Event},
};
use parking_lot::RwLock;
use serde::{Serialize, de::DeserializeOwned};
use serde_json::Value;
use tokio::sync::watch;

use super::kubernetes::{ApiError, Kubernetes, Scope};
use crate::{metrics, text::with_causes};

/// A watch is begun again this often, which bounds how long a stalled one goes unnoticed.
const WATCH_SECONDS: u32 = 20;

/// The form in which a kind is kept.
pub trait Cached: Sized + Send + Sync + 'static {
    type Source: Resource<DynamicType = (), Scope: Scope> + Clone + Debug + DeserializeOwned + Send + 'static;

    /// Whether an edit that cannot be read leaves the last version in force, rather than none.
    const OUTLIVES_BAD_EDIT: bool = false;

    fn read(source: Self::Source) -> Result<Self, String>;

    /// The terms by which it can be found.
    fn index(&self) -> Vec<String> {
        Vec::new()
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
    /// For each namespace that has been listed, the latest resource version that its watch has given.
    watched: HashMap<String, u64>,
}

struct Entry<T> {
    uid: Option<String>,
    version: u64,
    seen: Instant,
    /// We deleted it, and the watch may still bring older news of it.
    buried: bool,
    object: Option<Arc<T>>,
    unreadable: Option<String>,
}

impl<T: Cached> Cache<T> {
    pub fn new(kubernetes: &Kubernetes, namespaces: &[String], config: watcher::Config) -> Arc<Self> {
        Arc::new(Self {
            kubernetes: kubernetes.clone(),
            namespaces: namespaces.to_vec(),
            config: config.timeout(WATCH_SECONDS),
            state: RwLock::new(State { entries: HashMap::new(), index: HashMap::new(), watched: HashMap::new() }),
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

    pub fn find(&self, term: &str) -> Vec<Arc<T>> {
        self.state.read().index.get(term).map(|found| found.values().cloned().collect()).unwrap_or_default()
    }

    pub fn count(&self, term: &str) -> usize {
        self.state.read().index.get(term).map_or(0, HashMap::len)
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
        let api = <T::Source as Resource>::Scope::api::<T::Source>(self.kubernetes.client().clone(), namespace);
        let mut events = watcher(api, self.config.clone()).boxed();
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

    fn store(&self, mut source: T::Source, origin: Origin) -> Result<Arc<T>, String> {
        source.meta_mut().managed_fields = None;
        if let Some(annotations) = &mut source.meta_mut().annotations {
            annotations.remove("kubectl.kubernetes.io/last-applied-configuration");
        }
        let (key, version) = (Key::of(source.meta()), version_of(source.meta()));
        let uid = source.meta().uid.clone();
        let read = T::read(source).map(Arc::new);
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
            let object = read.clone().ok().or(kept);
            let unreadable = read.as_ref().err().cloned();
            let entry = Entry { uid, version, seen: Instant::now(), buried: false, object: object.clone(), unreadable };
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
        self.kubernetes.note_change();
    }

    pub async fn create(&self, namespace: &str, object: &impl Serialize) -> Result<Arc<T>, ApiError> {
        let body = serde_json::to_vec(object).map_err(|error| ApiError::Unreadable(error.to_string()))?;
        self.send(Self::requests(namespace).create(&PostParams::default(), body)?).await
    }

    /// A merge patch. A `metadata.uid` or `metadata.resourceVersion` in it is a precondition.
    pub async fn patch(&self, key: &Key, patch: &Value) -> Result<Arc<T>, ApiError> {
        self.send_to(key, Self::requests(&key.0).patch(&key.1, &PatchParams::default(), &Patch::Merge(patch))?).await
    }

    pub async fn patch_status(&self, key: &Key, patch: &Value) -> Result<Arc<T>, ApiError> {
        let request =
            Self::requests(&key.0).patch_subresource("status", &key.1, &PatchParams::default(), &Patch::Merge(patch));
        self.send_to(key, request?).await
    }

    /// Server-side apply.
    pub async fn apply(&self, key: &Key, object: &Value) -> Result<Arc<T>, ApiError> {
        self.send(Self::requests(&key.0).patch(
            &key.1,
            &PatchParams::apply("thimble").force(),
            &Patch::Apply(object),
        )?)
        .await
    }

    /// Reads the object afresh, as after a conflict.
    pub async fn refresh(&self, key: &Key) -> Result<Option<Arc<T>>, ApiError> {
        match self.send_to(key, Self::requests(&key.0).get(&key.1, &GetParams::default())?).await {
            Err(error) if error.is_not_found() => Ok(None),
            outcome => outcome.map(Some),
        }
    }

    /// Deletes the object that has this UID. One that is already gone is no error.
    pub async fn delete(&self, key: &Key, uid: &str, grace_seconds: Option<u32>) -> Result<(), ApiError> {
        let preconditions = Some(Preconditions { uid: Some(uid.to_owned()), resource_version: None });
        self.delete_with(
            key,
            uid,
            DeleteParams { preconditions, grace_period_seconds: grace_seconds, ..DeleteParams::background() },
        )
        .await
    }

    /// Deletes the object soon, unless it has changed.
    pub async fn delete_unchanged(&self, key: &Key, uid: &str, version: &str) -> Result<(), ApiError> {
        let preconditions =
            Some(Preconditions { uid: Some(uid.to_owned()), resource_version: Some(version.to_owned()) });
        self.delete_with(
            key,
            uid,
            DeleteParams { preconditions, grace_period_seconds: Some(1), ..DeleteParams::background() },
        )
        .await
    }

    async fn delete_with(&self, key: &Key, uid: &str, params: DeleteParams) -> Result<(), ApiError> {
        match self.kubernetes.send::<Value>(Self::requests(&key.0).delete(&key.1, &params)?).await {
            Ok(reply) if is_lingering(&reply["metadata"]) => {
                drop(serde_json::from_value(reply).map(|source| self.store(source, Origin::Write)));
            }
            Err(error) if error.is_conflict() => drop(self.refresh(key).await?),
            Err(error) if !error.is_not_found() => return Err(error),
            _ => self.bury(key, uid),
        }
        Ok(())
    }

    fn requests(namespace: &str) -> Request {
        Request::new(T::Source::url_path(&(), Some(namespace).filter(|namespace| !namespace.is_empty())))
    }

    async fn send(&self, request: http::Request<Vec<u8>>) -> Result<Arc<T>, ApiError> {
        self.store(self.kubernetes.send(request).await?, Origin::Write).map_err(ApiError::Unreadable)
    }

    async fn send_to(&self, key: &Key, request: http::Request<Vec<u8>>) -> Result<Arc<T>, ApiError> {
        let began = Instant::now();
        let outcome = self.send(request).await;
        if outcome.as_ref().is_err_and(ApiError::is_not_found) {
            self.remove(key, |entry| entry.seen < began);
        }
        outcome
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
            }
        }
        if let Some(entry) = entry {
            for (object, term) in
                entry.object.iter().flat_map(|new| new.index().into_iter().map(move |term| (new, term)))
            {
                self.index.entry(term).or_default().insert(key.clone(), object.clone());
            }
            self.entries.insert(key.clone(), entry);
        }
        old
    }
}

/// Whether a deleted object still waits for its grace period or a finalizer.
fn is_lingering(metadata: &Value) -> bool {
    metadata["deletionGracePeriodSeconds"].as_u64() > Some(0) || metadata["finalizers"].is_array()
}

/// The API server's versions of one kind are increasing integers.
fn version_of(metadata: &ObjectMeta) -> u64 {
    metadata.resource_version.as_deref().and_then(|version| version.parse().ok()).unwrap_or(0)
}
