//! What a front can ask for. Each service owns what it needs, and knows nothing of gRPC or HTTP.

mod approvals;
mod audit;
mod commands;
mod files;
mod history;
mod open;
mod running;
mod sessions;
mod snapshots;
mod storage;
mod sub_agents;
mod tenants;

use jiff::Timestamp;
use thimble_policy::Verdict;
use thimble_proto::{Result, v1};

pub use self::{
    approvals::Approvals,
    audit::Audit,
    commands::Commands,
    files::{FileOutcome, Files},
    history::History,
    sessions::Sessions,
    snapshots::Snapshots,
    storage::Storage,
    tenants::Tenants,
};

fn wire_time(time: Timestamp) -> prost_types::Timestamp {
    prost_types::Timestamp { seconds: time.as_second(), nanos: time.subsec_nanosecond() }
}

fn wire_verdict(verdict: Verdict) -> i32 {
    match verdict {
        Verdict::Allow => v1::Verdict::Allow,
        Verdict::Ask => v1::Verdict::Ask,
        Verdict::Deny => v1::Verdict::Deny,
    }
    .into()
}

/// The items whose keys come after `token`, as many as fit, and the token of the next page.
fn page<T, M: prost::Message>(
    items: impl IntoIterator<Item = (String, T)>,
    token: &str,
    size: usize,
    message: impl Fn(T) -> M,
) -> (Vec<M>, String) {
    let mut rest: Vec<_> = items.into_iter().filter(|(key, _)| **key > *token).collect();
    rest.sort_unstable_by(|a, b| a.0.cmp(&b.0));
    let mut page = Vec::new();
    let mut bytes = 0;
    let mut last = String::new();
    for (key, item) in rest {
        if page.len() == size || bytes > 2 << 20 {
            return (page, last);
        }
        let message = message(item);
        bytes += message.encoded_len();
        last = key;
        page.push(message);
    }
    (page, String::new())
}

/// The requests of a call that streams them.
pub trait Requests<T>: futures::Stream<Item = Result<T>> + Send + Unpin + 'static {}

impl<T, S: futures::Stream<Item = Result<T>> + Send + Unpin + 'static> Requests<T> for S {}
