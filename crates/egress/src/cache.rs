//! A bounded cache of one value for each host, whose entries expire.

use std::{
    collections::HashMap,
    time::{Duration, Instant},
};

use parking_lot::Mutex;
use thimble_model::names::Host;

pub struct HostCache<T> {
    time_to_live: Duration,
    capacity: usize,
    entries: Mutex<HashMap<Host, Entry<T>>>,
}

struct Entry<T> {
    inserted: Instant,
    value: T,
}

impl<T: Clone> HostCache<T> {
    pub fn new(time_to_live: Duration, capacity: usize) -> Self {
        Self { time_to_live, capacity, entries: Mutex::default() }
    }

    pub fn get(&self, host: &Host, now: Instant) -> Option<T> {
        let entries = self.entries.lock();
        let entry = entries.get(host)?;
        let is_fresh = now.duration_since(entry.inserted) < self.time_to_live;
        is_fresh.then(|| entry.value.clone())
    }

    /// A full cache is emptied first. Its entries are short-lived, so little is lost by not choosing among them.
    pub fn insert(&self, host: Host, value: T, now: Instant) {
        let mut entries = self.entries.lock();
        if entries.len() >= self.capacity {
            entries.clear();
        }
        entries.insert(host, Entry { inserted: now, value });
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_entry_expires_after_its_time_to_live() {
        let cache = HostCache::new(Duration::from_secs(5), 10);
        let host = Host::exact("a.test").unwrap();
        let start = Instant::now();
        cache.insert(host.clone(), 1, start);
        for (milliseconds, expected) in [(0, Some(1)), (4999, Some(1)), (5000, None)] {
            assert_eq!(cache.get(&host, start + Duration::from_millis(milliseconds)), expected, "{milliseconds}");
        }
    }

    #[test]
    fn a_full_cache_is_emptied_to_make_room() {
        let cache = HostCache::new(Duration::from_secs(5), 2);
        let hosts = ["a.test", "b.test", "c.test"].map(|name| Host::exact(name).unwrap());
        let now = Instant::now();
        for (value, host) in hosts.iter().enumerate() {
            cache.insert(host.clone(), value, now);
        }
        assert_eq!(hosts.map(|host| cache.get(&host, now)), [None, None, Some(2)]);
    }
}
