//! The `thimble` command, and the client of the gateway that it uses.

pub mod cli;
pub mod client;
mod proxy;
