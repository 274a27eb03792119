//! The audit trail.
//!
//! A record is appended to the gateway's [`Spool`] before the work that it allows. About once a second the spool is
//! shipped to the store, where each tenant's records of each writer form a signed chain.
//!
//! - A *writer* is one spool directory, known by a random id.
//! - A *batch* is one file of a spool.
//! - A *chain* is the records of one tenant and writer. Each is signed, and has the hash of the one before.
//! - A *head* is the object that names the last record of a chain.
//! - A *segment* is an object that holds records of one thread, day and writer.

mod chain;
mod follow;
mod heads;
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
