//! The one store, on a volume or in a bucket, and the chunks and the audit trail in it. Only the gateway touches them.

mod bucket;
mod check;
pub mod chunks;
mod store;
pub mod trail;
mod unfinished;

pub use self::{
    check::{CheckFailure, check},
    store::{PART_BYTES, Result, Settings, Store, unavailable},
};
