//! The audit trail.
//!
//! A [`Record`] is appended to the gateway's [`Spool`] before the work that it allows. About once a second the spool
//! is shipped to the store, where each tenant's records of each writer form a signed chain.

mod chain;
mod courier;
mod follow;
mod query;
mod record;
pub mod redact;
mod report;
mod segment;
mod spool;
mod spool_files;
mod trail;
mod verify;

pub use self::{
    courier::Courier,
    query::{Entry, Query},
    record::{Kind, NO_TENANT, Record},
    report::Report,
    spool::Spool,
    trail::Trail,
};

#[cfg(test)]
mod tests;
