//! The one store, on a volume or in a bucket, and the audit trail in it. Only the gateway touches either.

mod bucket;
mod check;
mod store;
pub mod trail;
mod unfinished;

pub use self::{
    check::{CheckFailure, check},
    store::{Result, Settings, Store, unavailable},
};
