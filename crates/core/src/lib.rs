//! All that the gateway does, apart from speaking a protocol. Any replica serves any call, from watch caches.
//!
//! A front authenticates a [`Caller`] and hands it to one of the [`services`]. Whatever reaches a sandbox passes the
//! [`pipeline`]: limit, decide, record, forward.

mod archives;
mod auth;
mod brakes;
mod buffers;
mod catalog;
mod checkpoints;
mod disclosure;
mod fields;
mod janitor;
pub mod pipeline;
mod proxies;
mod sealing;
pub mod services;
mod shipping;
mod spec;
mod start;

pub use self::{
    auth::{Authenticator, Caller},
    buffers::{Buffers, CallBuffers, Connection, Held},
    start::{Background, Config, Core, Services, start},
};
