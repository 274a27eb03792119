//! Wakes the tasks that wait for a change in the caches. Each subscribes to topics, so a change wakes only the tasks
//! that it concerns.

use std::{
    any::TypeId,
    collections::HashMap,
    net::IpAddr,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering},
    },
};

use parking_lot::Mutex;
use tokio::sync::Notify;

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Topic {
    /// The session with this UID, its pods and its approvals.
    Session(String),
    /// The pods that have or had this address.
    Address(IpAddr),
    /// The approvals of this tenant id.
    Approvals(String),
    /// The spec of any template, tenant or policy. Only administrators change these.
    Settings,
    /// Any object of the cache with this type.
    Kind(TypeId),
}

#[derive(Default)]
pub struct Subscribers {
    by_topic: Mutex<HashMap<Topic, HashMap<u64, Arc<Notify>>>>,
    next_id: AtomicU64,
}

/// Remembers a change that comes between two waits, so none is missed.
pub struct Subscription {
    subscribers: Arc<Subscribers>,
    id: u64,
    topics: Vec<Topic>,
    changed: Arc<Notify>,
}

impl Subscribers {
    pub fn subscribe(self: &Arc<Self>, topics: Vec<Topic>) -> Subscription {
        let id = self.next_id.fetch_add(1, Ordering::Relaxed);
        let changed = Arc::new(Notify::new());
        let mut by_topic = self.by_topic.lock();
        for topic in &topics {
            by_topic.entry(topic.clone()).or_default().insert(id, changed.clone());
        }
        Subscription { subscribers: self.clone(), id, topics, changed }
    }

    pub fn publish(&self, topics: &[Topic]) {
        let by_topic = self.by_topic.lock();
        for subscribed in topics.iter().filter_map(|topic| by_topic.get(topic)) {
            for changed in subscribed.values() {
                changed.notify_one();
            }
        }
    }
}

impl Subscription {
    pub async fn changed(&self) {
        self.changed.notified().await;
    }

    /// Runs `check` now and after each change, until it returns a value.
    pub async fn until<T>(self, mut check: impl FnMut() -> Option<T>) -> T {
        loop {
            if let Some(found) = check() {
                return found;
            }
            self.changed().await;
        }
    }
}

impl Drop for Subscription {
    fn drop(&mut self) {
        let mut by_topic = self.subscribers.by_topic.lock();
        for topic in &self.topics {
            let Some(subscribed) = by_topic.get_mut(topic) else { continue };
            subscribed.remove(&self.id);
            if subscribed.is_empty() {
                by_topic.remove(topic);
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use futures::FutureExt;

    use super::*;

    #[test]
    fn a_change_wakes_only_those_who_named_its_topic_and_leaves_nothing_behind() {
        let subscribers = Arc::new(Subscribers::default());
        let session = |uid: &str| Topic::Session(uid.into());
        let topics = [vec![session("a")], vec![session("b"), Topic::Settings], vec![session("a"), session("a")]];
        let waiters = topics.map(|topics| subscribers.subscribe(topics));
        let woken_by = |topic| {
            subscribers.publish(&[topic]);
            waiters.each_ref().map(|waiter| waiter.changed().now_or_never().is_some())
        };
        assert_eq!(woken_by(session("a")), [true, false, true]);
        assert_eq!(woken_by(Topic::Settings), [false, true, false]);
        assert_eq!(woken_by(session("c")), [false; 3]);
        drop(waiters);
        assert!(subscribers.by_topic.lock().is_empty());
    }
}
