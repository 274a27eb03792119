//! The audit trail.
//!
//! A record is appended to the gateway's [`Spool`] before the work that it allows. About once a second the spool is
//! shipped to the store, where each tenant's records of each writer form a signed chain.

mod chain;
mod follow;
mod query;
mod report;
mod segment;
mod shipping;
mod spool;
mod spool_files;
#[cfg(test)]
mod tests;
mod verify;

pub use self::{
    follow::Follower,
    query::{Entry, Query},
    report::Report,
    shipping::Trail,
    spool::Spool,
};
