//! Bounds the memory that calls hold, fairly among tenants.
//!
//! Flow control bounds one stream, but not a thousand whose client has stopped reading. So each call counts what it
//! holds, and the counts are added up ten times a second. A tenant that holds more than is left for all the others gets
//! no new work. If memory runs short all the same, the connection that holds most for the largest holder is closed,
//! which is the only way to take back what is queued for a client.

mod connection;

use std::{
    collections::{HashMap, HashSet},
    hash::Hash,
    sync::{
        Arc, OnceLock, Weak,
        atomic::{AtomicBool, AtomicU64, Ordering::Relaxed},
    },
    time::Duration,
};

use parking_lot::{Mutex, RwLock};
use thimble_proto::{
    Reason, Result,
    transport::{CHUNK, STREAM_WINDOW},
};

use super::brakes::refuse;

pub use self::connection::Connection;

const INTERVAL: Duration = Duration::from_millis(100);
/// What piles up on the way from a daemon while a client does not read.
const RELAY_BYTES: u64 = STREAM_WINDOW as u64 + 3 * CHUNK as u64;
/// A tenant may always hold one part in so many of the budget.
const SMALL_SHARE: u64 = 64;

pub struct Buffers {
    /// The container's.
    memory_limit: u64,
    calls: Mutex<Vec<Weak<CallBuffers>>>,
    over_share: RwLock<HashSet<String>>,
}

/// What one call holds.
#[derive(Default)]
pub struct CallBuffers {
    connection: Connection,
    owner: OnceLock<Owner>,
    bytes: AtomicU64,
    relays: AtomicBool,
    /// The client has not made room for the next part of the reply.
    is_waiting: AtomicBool,
}

#[derive(Clone, Default)]
struct Owner {
    /// The SandboxTenant, whose credential may be able to make up any number of ids.
    account: String,
    tenant: String,
}

/// Counts as held by a call until it is dropped.
pub struct Held {
    call: Arc<CallBuffers>,
    bytes: u64,
}

impl CallBuffers {
    pub(crate) fn assign(&self, account: &str, tenant: &str) {
        self.owner.get_or_init(|| Owner { account: account.to_owned(), tenant: tenant.to_owned() });
    }

    /// Its reply is a daemon's stream.
    pub(crate) fn note_relay(&self) {
        self.relays.store(true, Relaxed);
    }

    /// Whether the reply's next part waits for the client to make room.
    pub fn set_waiting(&self, is_waiting: bool) {
        self.is_waiting.store(is_waiting, Relaxed);
    }

    pub fn hold(self: &Arc<Self>, bytes: usize) -> Held {
        self.bytes.fetch_add(bytes as u64, Relaxed);
        Held { call: self.clone(), bytes: bytes as u64 }
    }

    fn estimate(&self) -> u64 {
        let is_backed_up = self.relays.load(Relaxed) && self.is_waiting.load(Relaxed);
        self.bytes.load(Relaxed) + if is_backed_up { RELAY_BYTES } else { 0 }
    }

    fn owner(&self) -> &Owner {
        static NOT_YET_KNOWN: Owner = Owner { account: String::new(), tenant: String::new() };
        self.owner.get().unwrap_or(&NOT_YET_KNOWN)
    }
}

impl Drop for Held {
    fn drop(&mut self) {
        self.call.bytes.fetch_sub(self.bytes, Relaxed);
    }
}

impl Buffers {
    pub(crate) fn new(memory_limit: u64) -> Self {
        Self { memory_limit, calls: Mutex::default(), over_share: RwLock::default() }
    }

    /// The rest is for caches, saves and the allocator's slack.
    fn budget(&self) -> u64 {
        self.memory_limit / 3
    }

    pub fn open_call(&self, connection: Connection) -> Arc<CallBuffers> {
        let call = Arc::new(CallBuffers { connection, ..CallBuffers::default() });
        self.calls.lock().push(Arc::downgrade(&call));
        call
    }

    pub(crate) fn check_share(&self, tenant: &str) -> Result<()> {
        if !self.over_share.read().contains(tenant) {
            return Ok(());
        }
        let message = "This tenant's calls hold too much of the gateway's memory. Read or cancel those under way.";
        Err(refuse(Reason::TooManyAtOnce, message, Some(Duration::from_secs(1))))
    }

    pub(crate) async fn keep_bounded(&self) {
        loop {
            tokio::time::sleep(INTERVAL).await;
            self.enforce(resident_bytes);
        }
    }

    fn enforce(&self, resident_bytes: impl Fn() -> u64) {
        let mut holding = self.holding();
        let mut total: u64 = holding.iter().map(|(_, bytes)| bytes).sum();
        let share = self.budget().saturating_sub(total).max(self.budget() / SMALL_SHARE);
        let by_tenant = sum_by(holding.iter(), |call| call.owner().tenant.as_str());
        let over_share = by_tenant.into_iter().filter(|(_, bytes)| *bytes > share).map(|(tenant, _)| tenant.to_owned());
        *self.over_share.write() = over_share.collect();

        // The counts are upper bounds, and nobody is cut off for memory that is not in use.
        if total <= self.budget() || resident_bytes() < self.memory_limit / 2 {
            return;
        }
        while total > self.budget()
            && let Some((connection, owner)) = heaviest_connection(&holding)
        {
            tracing::warn!(tenant = owner.tenant, "closing a connection whose calls hold too much memory");
            connection.close();
            holding.retain(|(call, _)| !call.connection.is_closed());
            total = holding.iter().map(|(_, bytes)| bytes).sum();
        }
    }

    /// The calls that hold anything, and how much.
    fn holding(&self) -> Vec<Holding> {
        let mut calls = self.calls.lock();
        calls.retain(|call| call.strong_count() > 0);
        let open = calls.iter().filter_map(Weak::upgrade).filter(|call| !call.connection.is_closed());
        open.map(|call| (call.clone(), call.estimate())).filter(|(_, bytes)| *bytes > 0).collect()
    }
}

type Holding = (Arc<CallBuffers>, u64);

fn sum_by<'a, K: Eq + Hash>(
    calls: impl Iterator<Item = &'a Holding>,
    key: impl Fn(&'a CallBuffers) -> K,
) -> HashMap<K, u64> {
    let mut sums = HashMap::new();
    for (call, bytes) in calls {
        *sums.entry(key(call)).or_default() += bytes;
    }
    sums
}

fn heaviest_connection(holding: &[Holding]) -> Option<(Connection, Owner)> {
    let by_account = sum_by(holding.iter(), |call| &call.owner().account);
    let (account, _) = by_account.into_iter().max_by_key(|(_, bytes)| *bytes)?;
    let own = || holding.iter().filter(|(call, _)| call.owner().account == *account);
    let (id, _) = sum_by(own(), |call| call.connection.id()).into_iter().max_by_key(|(_, bytes)| *bytes)?;
    let (call, _) = own().find(|(call, _)| call.connection.id() == id)?;
    Some((call.connection.clone(), call.owner().clone()))
}

/// If it cannot be read, memory is taken to be short.
fn resident_bytes() -> u64 {
    let status = std::fs::read_to_string("/proc/self/status").unwrap_or_default();
    let kibibytes =
        status.lines().find_map(|line| line.strip_prefix("RssAnon:")?.split_whitespace().next()?.parse().ok());
    kibibytes.map_or(u64::MAX, |kibibytes: u64| kibibytes << 10)
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Each call is its account, its tenant and what it holds of a budget of 6,400, on a connection of its own.
    /// Returns whose new calls are refused, and whose connections are closed.
    fn enforce(calls: &[(&str, &'static str, usize)], resident: u64) -> (Vec<&'static str>, Vec<&'static str>) {
        let buffers = Buffers::new(3 * 6400);
        let open = |&(account, tenant, bytes): &(&str, &'static str, usize)| {
            let call = buffers.open_call(Connection::default());
            call.assign(account, tenant);
            (tenant, call.hold(bytes))
        };
        let held: Vec<_> = calls.iter().map(open).collect();
        buffers.enforce(|| resident);
        let refused = held.iter().filter(|(tenant, _)| buffers.check_share(tenant).is_err());
        let closed = held.iter().filter(|(_, held)| held.call.connection.is_closed());
        (refused.map(|(tenant, _)| *tenant).collect(), closed.map(|(tenant, _)| *tenant).collect())
    }

    #[test]
    fn a_tenant_may_hold_as_much_as_it_leaves_for_the_others() {
        assert_eq!(enforce(&[("a", "a", 3000), ("b", "b", 200)], u64::MAX), (vec![], vec![]));
        assert_eq!(enforce(&[("a", "a", 3300), ("b", "b", 1000)], u64::MAX), (vec!["a"], vec![]));
        assert_eq!(enforce(&[("a", "a", 9000), ("b", "b", 100)], 0), (vec!["a"], vec![]));
    }

    #[test]
    fn when_memory_is_short_the_largest_holder_pays_even_if_it_has_many_ids() {
        let calls = [("a", "a1", 2000), ("a", "a2", 1900), ("a", "a3", 1800), ("b", "b", 2500)];
        assert_eq!(enforce(&calls, u64::MAX).1, ["a1"]);
    }
}
