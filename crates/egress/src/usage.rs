//! What the proxy remembers of each session: its connections, and what it was refused.

use std::{
    collections::{HashMap, VecDeque},
    net::IpAddr,
    num::NonZeroU32,
    sync::Arc,
    time::{Duration, SystemTime},
};

use governor::{DefaultDirectRateLimiter, Quota, RateLimiter};
use parking_lot::Mutex;
use thimble_proto::{
    internal::{ListBlockedRequest, egress_service_server::EgressService},
    transport::Part,
    v1::{BlockedHost, ListBlockedHostsResponse},
};
use tonic::{Request, Response};

use super::sandbox::LOOKUP_PORT;

/// How many of a session's latest refusals can be listed.
const MAX_BLOCKED_HOSTS: usize = 32;
/// A program asks for a name's IPv4 and IPv6 addresses separately. Two lookups this close together are recorded once.
const REPEATED_LOOKUP_WINDOW: Duration = Duration::from_millis(100);
/// Each connection and refusal is a record, so these bound what one session can put into the audit trail.
const NEW_CONNECTIONS: Quota =
    Quota::per_second(NonZeroU32::new(500).unwrap()).allow_burst(NonZeroU32::new(5000).unwrap());
const REFUSALS: Quota = Quota::per_second(NonZeroU32::new(20).unwrap()).allow_burst(NonZeroU32::new(1000).unwrap());

/// Counts against a limit until it is dropped. The number in use is the `Arc`'s reference count, less the tracker's
/// own reference.
pub type Slot = Arc<()>;

#[derive(Clone)]
pub struct UsageTracker {
    max_connections: usize,
    /// By session UID.
    sessions: Arc<Mutex<HashMap<String, SessionUsage>>>,
    /// By the address of the sandbox, since a socket is counted before its session is known.
    sockets: Arc<Mutex<HashMap<IpAddr, Slot>>>,
}

struct SessionUsage {
    connections: Slot,
    connection_rate: DefaultDirectRateLimiter,
    refusal_rate: DefaultDirectRateLimiter,
    /// Newest first, with one entry for each host and port.
    blocked: VecDeque<Blocked>,
}

struct Blocked {
    time: SystemTime,
    host: BlockedHost,
}

fn slots_in_use(slot: &Slot) -> usize {
    Arc::strong_count(slot) - 1
}

impl Default for SessionUsage {
    fn default() -> Self {
        Self {
            connections: Slot::default(),
            connection_rate: RateLimiter::direct(NEW_CONNECTIONS),
            refusal_rate: RateLimiter::direct(REFUSALS),
            blocked: VecDeque::new(),
        }
    }
}

impl UsageTracker {
    pub fn new(max_connections: usize) -> Self {
        Self { max_connections, sessions: Arc::default(), sockets: Arc::default() }
    }

    /// Drops what is known of a session that is gone, and of every address that has no socket open.
    pub fn forget(&self, session_uid: &str) {
        self.sessions.lock().remove(session_uid);
        self.sockets.lock().retain(|_, slot| slots_in_use(slot) > 0);
    }

    /// Reserves a slot for a connection or a lookup from a sandbox. The limit is higher than that on connections to
    /// the outside, so that a sandbox which has reached that limit can still be told why it is refused.
    pub fn reserve_socket(&self, peer: IpAddr) -> Option<Slot> {
        let max_sockets = 2 * self.max_connections + 64;
        let mut sockets = self.sockets.lock();
        let slot = sockets.entry(peer).or_default();
        (slots_in_use(slot) < max_sockets).then(|| slot.clone())
    }

    /// Reserves a slot for a connection to the outside, or says why there is none.
    pub fn reserve_connection(&self, session_uid: &str) -> Result<Slot, String> {
        let mut sessions = self.sessions.lock();
        let usage = sessions.entry(session_uid.to_owned()).or_default();
        if slots_in_use(&usage.connections) >= self.max_connections {
            return Err(format!("the session has {} connections open", self.max_connections));
        }
        if usage.connection_rate.check().is_err() {
            return Err("the session opens connections too fast".into());
        }
        Ok(usage.connections.clone())
    }

    /// Remembers a refusal, and returns whether it should also go into the audit trail.
    pub fn note_blocked(&self, session_uid: &str, host: &str, port: u16, reason: &str) -> bool {
        let now = SystemTime::now();
        let mut sessions = self.sessions.lock();
        let usage = sessions.entry(session_uid.to_owned()).or_default();
        let is_same = |known: &Blocked| known.host.host == host && known.host.port == u32::from(port);
        let is_just_noted = |known: &Blocked| is_same(known) && known.time + REPEATED_LOOKUP_WINDOW > now;
        let is_repeated_lookup = port == LOOKUP_PORT && usage.blocked.iter().any(is_just_noted);
        usage.blocked.retain(|known| !is_same(known));
        let host = BlockedHost { host: host.into(), port: port.into(), reason: reason.into(), time: Some(now.into()) };
        usage.blocked.push_front(Blocked { time: now, host });
        usage.blocked.truncate(MAX_BLOCKED_HOSTS);
        !is_repeated_lookup && usage.refusal_rate.check().is_ok()
    }

    /// A session's refusals, newest first. A `within_seconds` of zero sets no limit on their age.
    fn blocked_hosts(&self, session_uid: &str, within_seconds: f64) -> Vec<BlockedHost> {
        let sessions = self.sessions.lock();
        let Some(usage) = sessions.get(session_uid) else { return Vec::new() };
        let is_recent = |blocked: &&Blocked| {
            let age = blocked.time.elapsed().unwrap_or_default();
            within_seconds == 0.0 || age.as_secs_f64() <= within_seconds
        };
        usage.blocked.iter().filter(is_recent).map(|blocked| blocked.host.clone()).collect()
    }
}

#[tonic::async_trait]
impl EgressService for UsageTracker {
    async fn list_blocked(
        &self,
        request: Request<ListBlockedRequest>,
    ) -> tonic::Result<Response<ListBlockedHostsResponse>> {
        thimble_runtime::link::require(&request, Part::Gateway)?;
        let request = request.get_ref();
        let hosts = self.blocked_hosts(&request.session_uid, request.within_seconds);
        Ok(Response::new(ListBlockedHostsResponse { hosts }))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_connection_counts_against_its_own_session_until_it_ends() {
        let tracker = UsageTracker::new(1);
        let first = tracker.reserve_connection("a").unwrap();
        assert_eq!(tracker.reserve_connection("a"), Err("the session has 1 connections open".into()));
        assert!(tracker.reserve_connection("b").is_ok());
        drop(first);
        assert!(tracker.reserve_connection("a").is_ok());
    }

    #[test]
    fn an_address_has_more_sockets_than_connections_but_not_unlimited_ones() {
        let tracker = UsageTracker::new(1);
        let slots: Vec<_> = (0..100).filter_map(|_| tracker.reserve_socket([10, 0, 0, 1].into())).collect();
        assert_eq!(slots.len(), 66);
    }

    #[test]
    fn refusals_are_listed_newest_first_and_once_each() {
        let tracker = UsageTracker::new(1);
        for host in ["a.test", "b.test", "a.test"] {
            assert!(tracker.note_blocked("session", host, 443, "no"));
        }
        let listed: Vec<_> = tracker.blocked_hosts("session", 0.0).into_iter().map(|blocked| blocked.host).collect();
        assert_eq!(listed, ["a.test", "b.test"]);
        tracker.forget("session");
        assert_eq!(tracker.blocked_hosts("session", 0.0), []);
    }
}
