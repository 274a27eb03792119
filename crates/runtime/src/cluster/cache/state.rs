//! What a cache holds, and which of two reports about an object is the newer. Nothing here does I/O or reads the clock.
//!
//! Reports come from lists, from the watch, and from the replies to our own requests. The watch is in order, but a
//! reply can be ahead of it or behind it.

use std::{collections::HashMap, sync::Arc, time::Instant};

use k8s_openapi::apimachinery::pkg::apis::meta::v1::ObjectMeta;
use kube::Resource;
use thimble_model::{entitlements::Size, lenient::Lenient};

use super::{Cached, Key};

pub(super) struct State<T> {
    pub entries: HashMap<Key, Entry<T>>,
    /// The objects that have each index term.
    pub index: HashMap<String, HashMap<Key, Arc<T>>>,
    /// The sum of [`Cached::weight`] over the objects that have each index term.
    pub weights: HashMap<String, Size>,
    /// For each namespace that has been listed, the latest resource version that its list or watch has given.
    pub watch_versions: HashMap<String, u64>,
}

pub(super) struct Entry<T> {
    pub uid: Option<String>,
    version: u64,
    stored_at: Instant,
    /// We deleted the object. The entry stays so that older watch events, still on their way, do not bring it back.
    is_tombstone: bool,
    /// The object counts as gone, but a finalizer still holds its name.
    pub is_held: bool,
    pub object: Option<Arc<T>>,
    /// Why its latest version could not be read.
    pub read_error: Option<String>,
}

/// One version of an object, as the API server reported it.
pub(super) struct Observation<T> {
    pub key: Key,
    uid: Option<String>,
    version: u64,
    pub is_held: bool,
    pub parsed: Result<Arc<T>, String>,
}

/// Where an observation came from.
#[derive(Clone, Copy)]
pub(super) enum Origin {
    List {
        began: Instant,
    },
    Watch,
    /// The reply to one of our own reads or writes.
    Reply,
}

/// What readers got for a key before and after its entry changed.
pub(super) struct Update<T> {
    pub old: Option<Arc<T>>,
    pub new: Option<Arc<T>>,
}

impl<T: Cached> Observation<T> {
    pub fn new(mut source: Lenient<T::Source>) -> Self {
        // These two can each be as large as the object, and nothing reads them.
        source.meta_mut().managed_fields = None;
        if let Some(annotations) = &mut source.meta_mut().annotations {
            annotations.remove("kubectl.kubernetes.io/last-applied-configuration");
        }
        Self {
            key: Key::of(source.meta()),
            uid: source.meta().uid.clone(),
            version: version_of(source.meta()),
            is_held: T::is_gone(source.meta()),
            parsed: source.into_result().and_then(T::read).map(Arc::new),
        }
    }
}

/// Each method that returns an [`Update`] returns `None` if it left the entry as it was.
impl<T: Cached> State<T> {
    pub fn new() -> Self {
        Self { entries: HashMap::new(), index: HashMap::new(), weights: HashMap::new(), watch_versions: HashMap::new() }
    }

    /// Stores an observation, unless something newer is already known.
    pub fn store(&mut self, observation: &Observation<T>, origin: Origin, now: Instant) -> Option<Update<T>> {
        let key = &observation.key;
        if matches!(origin, Origin::Watch) {
            self.watch_versions.insert(key.0.clone(), observation.version);
        }
        if !self.is_newer(observation, origin) {
            return None;
        }
        let mut entry = Entry {
            uid: observation.uid.clone(),
            version: observation.version,
            stored_at: now,
            is_tombstone: false,
            is_held: observation.is_held,
            object: None,
            read_error: None,
        };
        if !observation.is_held {
            match &observation.parsed {
                Ok(object) => entry.object = Some(object.clone()),
                Err(error) => {
                    entry.read_error = Some(error.clone());
                    if T::KEEPS_LAST_READABLE {
                        // An entry with another UID is of an object whose deletion the watch missed.
                        let same_object = self.entries.get(key).filter(|known| known.uid == observation.uid);
                        entry.object = same_object.and_then(|known| known.object.clone());
                    }
                }
            }
        }
        Some(self.replace(key, entry))
    }

    fn is_newer(&self, observation: &Observation<T>, origin: Origin) -> bool {
        let Some(known) = self.entries.get(&observation.key) else {
            return match origin {
                Origin::List { .. } | Origin::Watch => true,
                // If the watch has passed this version and there is no entry, the object has been deleted since.
                Origin::Reply => {
                    let watch_version = self.watch_versions.get(&observation.key.0);
                    watch_version.is_none_or(|&watch_version| watch_version < observation.version)
                }
            };
        };
        if known.is_tombstone && known.uid == observation.uid {
            return false;
        }
        let has_later_version = known.version < observation.version;
        match origin {
            // A list replaces what was stored before it began even if versions went back, as after a restore of etcd.
            Origin::List { began } => has_later_version || known.stored_at < began,
            Origin::Watch | Origin::Reply => has_later_version,
        }
    }

    /// Applies the watch's report of a deletion. An entry with a later version is a new object of the same name.
    pub fn apply_watched_deletion(&mut self, namespace: &str, key: &Key, version: u64) -> Option<Update<T>> {
        self.watch_versions.insert(namespace.to_owned(), version);
        if self.entries.get(key)?.version > version {
            return None;
        }
        Some(Update { old: self.remove(key), new: None })
    }

    /// Removes an object that a list or a request did not find, unless it was stored after that call began.
    pub fn remove_missing(&mut self, key: &Key, call_began: Instant) -> Option<Update<T>> {
        if self.entries.get(key)?.stored_at >= call_began {
            return None;
        }
        Some(Update { old: self.remove(key), new: None })
    }

    /// Records that we deleted the object with this UID.
    pub fn mark_deleted(&mut self, key: &Key, uid: &str) -> Option<Update<T>> {
        let known = self.entries.get(key)?;
        if known.uid.as_deref() != Some(uid) {
            return None;
        }
        let tombstone = Entry { uid: known.uid.clone(), is_tombstone: true, object: None, read_error: None, ..*known };
        Some(self.replace(key, tombstone))
    }

    pub fn keys_in(&self, namespace: &str) -> Vec<Key> {
        self.entries.keys().filter(|key| key.0 == namespace).cloned().collect()
    }

    pub fn mark_listed(&mut self, namespace: &str, newest_version: u64) {
        self.watch_versions.insert(namespace.to_owned(), newest_version);
    }

    fn replace(&mut self, key: &Key, entry: Entry<T>) -> Update<T> {
        let old = self.remove(key);
        let new = entry.object.clone();
        if let Some(object) = &new {
            self.add_to_index(key, object);
        }
        self.entries.insert(key.clone(), entry);
        Update { old, new }
    }

    fn remove(&mut self, key: &Key) -> Option<Arc<T>> {
        let object = self.entries.remove(key)?.object?;
        self.remove_from_index(key, &object);
        Some(object)
    }

    fn add_to_index(&mut self, key: &Key, object: &Arc<T>) {
        for term in object.index() {
            if let Some(weight) = object.weight() {
                let sum = self.weights.entry(term.clone()).or_default();
                *sum = *sum + weight;
            }
            self.index.entry(term).or_default().insert(key.clone(), object.clone());
        }
    }

    fn remove_from_index(&mut self, key: &Key, object: &T) {
        for term in object.index() {
            let Some(objects) = self.index.get_mut(&term) else { continue };
            objects.remove(key);
            if objects.is_empty() {
                self.index.remove(&term);
                self.weights.remove(&term);
            } else if let Some(weight) = object.weight()
                && let Some(sum) = self.weights.get_mut(&term)
            {
                *sum = *sum - weight;
            }
        }
    }
}

/// The API server's resource versions of one kind are increasing integers.
pub(super) fn version_of(metadata: &ObjectMeta) -> u64 {
    metadata.resource_version.as_deref().and_then(|version| version.parse().ok()).unwrap_or(0)
}
