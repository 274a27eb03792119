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

const REMEMBERED: usize = 32;
/// Each connection and refusal is a record, so these bound what one session can put into the audit trail.
const NEW_CONNECTIONS: Quota =
    Quota::per_second(NonZeroU32::new(500).unwrap()).allow_burst(NonZeroU32::new(5000).unwrap());
const REFUSALS: Quota = Quota::per_second(NonZeroU32::new(20).unwrap()).allow_burst(NonZeroU32::new(1000).unwrap());

#[derive(Clone)]
pub struct Guestbook(Arc<Pages>);

struct Pages {
    max_connections: usize,
    /// By session UID.
    sessions: Mutex<HashMap<String, Guest>>,
    sockets: Mutex<HashMap<IpAddr, Arc<()>>>,
}

struct Guest {
    connections: Arc<()>,
    new_connections: DefaultDirectRateLimiter,
    refusals: DefaultDirectRateLimiter,
    blocked: VecDeque<(SystemTime, BlockedHost)>,
}

impl Guestbook {
    pub fn new(max_connections: usize) -> Self {
        Self(Arc::new(Pages { max_connections, sessions: Mutex::default(), sockets: Mutex::default() }))
    }

    fn with_guest<T>(&self, session_uid: &str, act: impl FnOnce(&mut Guest) -> T) -> T {
        let arrive = || Guest {
            connections: Arc::default(),
            new_connections: RateLimiter::direct(NEW_CONNECTIONS),
            refusals: RateLimiter::direct(REFUSALS),
            blocked: VecDeque::new(),
        };
        act(self.0.sessions.lock().entry(session_uid.to_owned()).or_insert_with(arrive))
    }

    pub fn forget(&self, session_uid: &str) {
        self.0.sessions.lock().remove(session_uid);
        self.0.sockets.lock().retain(|_, held| Arc::strong_count(held) > 1);
    }

    /// A place for a connection from a sandbox, or a lookup, held until it is dropped. There are more of these than
    /// of connections to the outside, so that one too many of those can still be told why it is refused.
    pub fn take_socket(&self, peer: IpAddr) -> Option<Arc<()>> {
        let mut sockets = self.0.sockets.lock();
        Some(sockets.entry(peer).or_default())
            .filter(|held| Arc::strong_count(held) <= 2 * self.0.max_connections + 64)
            .cloned()
    }

    /// A place for a connection to the outside.
    pub fn take_connection(&self, session_uid: &str) -> Result<Arc<()>, String> {
        self.with_guest(session_uid, |guest| {
            if Arc::strong_count(&guest.connections) > self.0.max_connections {
                return Err(format!("the session has {} connections open", self.0.max_connections));
            }
            guest
                .new_connections
                .check()
                .map(|()| guest.connections.clone())
                .map_err(|_| "the session opens connections too fast".into())
        })
    }

    /// Says whether to record it. A lookup comes twice, once for each family of addresses.
    pub fn note_blocked(&self, session_uid: &str, host: &str, port: u16, reason: &str) -> bool {
        let now = SystemTime::now();
        self.with_guest(session_uid, |guest| {
            let is_same = |known: &BlockedHost| known.host == host && known.port == u32::from(port);
            let is_echo = port == 0
                && guest.blocked.iter().any(|(time, known)| is_same(known) && *time + Duration::from_millis(100) > now);
            guest.blocked.retain(|(_, known)| !is_same(known));
            guest.blocked.push_front((
                now,
                BlockedHost { host: host.into(), port: port.into(), reason: reason.into(), time: Some(now.into()) },
            ));
            guest.blocked.truncate(REMEMBERED);
            !is_echo && guest.refusals.check().is_ok()
        })
    }
}

#[tonic::async_trait]
impl EgressService for Guestbook {
    async fn list_blocked(
        &self,
        request: Request<ListBlockedRequest>,
    ) -> tonic::Result<Response<ListBlockedHostsResponse>> {
        thimble_runtime::link::require(&request, Part::Gateway)?;
        let (request, sessions) = (request.get_ref(), self.0.sessions.lock());
        let is_recent = |time: &SystemTime| {
            request.within_seconds == 0.0 || time.elapsed().unwrap_or_default().as_secs_f64() <= request.within_seconds
        };
        let blocked = sessions.get(&request.session_uid).into_iter().flat_map(|guest| &guest.blocked);
        Ok(ListBlockedHostsResponse {
            hosts: blocked.filter(|(time, _)| is_recent(time)).map(|(_, host)| host.clone()).collect(),
        }
        .into())
    }
}
