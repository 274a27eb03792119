//! Runs a command. `launch` checks the request and starts the program that `program` describes, and `supervise` follows
//! it until it has a result.

mod launch;
mod program;
mod supervise;

pub use self::launch::{Started, start};
