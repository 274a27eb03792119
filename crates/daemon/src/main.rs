//! `thimbled`: PID 1 of a sandbox. It runs commands and file operations for the gateway, and knows nothing of
//! Kubernetes. Commands run as its own user, so it guards itself against them.
//!
//! A module imports only those that come after it in this list, so there are no cycles:
//!
//! 1. `server` starts everything, and `files` and `service` adapt gRPC to the rest.
//! 2. `exec`, `transfer`, `archive`, `mappings`, `forward`, `watchdog`, `connect_filter`, `probe` and `install` do the
//!    work.
//! 3. `sandbox` holds the daemon's state.
//! 4. `process`, `limits`, `activity`, `journal`, `notices` and `restore_markers` are the parts of that state.
//! 5. `threads`, `sys` and `fault` serve all of them.

mod activity;
mod archive;
mod connect_filter;
mod exec;
mod fault;
mod files;
mod forward;
mod install;
mod journal;
mod limits;
mod mappings;
mod notices;
mod probe;
mod process;
mod restore_markers;
mod sandbox;
mod server;
mod service;
mod sys;
mod threads;
mod transfer;
mod watchdog;

use std::{io, process::ExitCode};

fn main() -> ExitCode {
    let address = std::env::args().nth(2).unwrap_or_default();
    let outcome = match std::env::args().nth(1).as_deref() {
        Some("serve") => serve(&address),
        Some("install") => install::install(),
        Some("hold") => run(install::hold()),
        Some("reach") => probe::reach(&address),
        _ => Err(io::Error::other("usage: thimbled serve PROXY-ADDRESS|install|hold|reach ADDRESS")),
    };
    if let Err(error) = outcome {
        eprintln!("thimbled: {error}");
        return ExitCode::FAILURE;
    }
    ExitCode::SUCCESS
}

fn serve(proxy_address: &str) -> io::Result<()> {
    let proxy = proxy_address.parse().map_err(io::Error::other)?;
    run(server::serve(proxy))
}

fn run(task: impl Future<Output = io::Result<()>>) -> io::Result<()> {
    threads::runtime()?.block_on(task)
}
