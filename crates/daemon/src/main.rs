//! `thimbled`: PID 1 of a sandbox. It runs commands and file operations for the gateway, and knows nothing of
//! Kubernetes. Commands run as its own user, so it guards itself against them.

mod activity;
mod archive;
mod dead_ends;
mod files;
mod forward;
mod install;
mod limits;
mod notices;
mod probe;
mod process;
mod sandbox;
mod server;
mod service;
mod sys;

use std::{io, process::ExitCode, time::Duration};

fn main() -> ExitCode {
    let address = std::env::args().nth(2).unwrap_or_default();
    let outcome = match std::env::args().nth(1).as_deref() {
        Some("serve") => address.parse().map_err(io::Error::other).and_then(|proxy| run(server::serve(proxy))),
        Some("install") => install::install(),
        Some("hold") => run(install::hold()),
        Some("reach") => probe::reach(&address),
        _ => Err(io::Error::other("usage: thimbled serve PROXY-ADDRESS|install|hold|reach ADDRESS")),
    };
    outcome.map_or_else(
        |error| {
            eprintln!("thimbled: {error}");
            ExitCode::FAILURE
        },
        |()| ExitCode::SUCCESS,
    )
}

/// One thread does all spawning and reaping, so a child is always registered before it can be reaped.
fn run(task: impl Future<Output = io::Result<()>>) -> io::Result<()> {
    let mut runtime = tokio::runtime::Builder::new_current_thread();
    // Spare threads count against the session's limit on processes.
    runtime.enable_all().max_blocking_threads(128).thread_keep_alive(Duration::from_millis(200)).build()?.block_on(task)
}
