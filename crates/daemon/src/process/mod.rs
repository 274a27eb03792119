//! Commands. A [`Process`] is one command from its start until its record is dropped from the [`Table`]: its
//! supervisor writes output and the result into it, and any number of [`Reader`]s take them out.

mod children;
mod launch;
mod log;
mod pipe;
mod program;
mod reader;
mod supervise;
mod table;
pub mod tree;

use std::{
    sync::{Arc, OnceLock},
    time::{Duration, SystemTime},
};

use bytes::Bytes;
use rustix::process::Pid;
use thimble_proto::{
    Reason, Result,
    v1::{self, Control, ExecResponse, control::Action},
};
use tokio::sync::{Mutex, watch};

pub use self::{children::Children, launch::start, reader::Reader, table::Table};
use self::{log::Log, pipe::Pipe};
use crate::{sandbox::fault, sys};

/// Why the daemon ends a command.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Stop {
    Timeout,
    Cancelled,
    Memory,
    Disk,
}

pub struct Process {
    id: String,
    tag: u64,
    agent: String,
    policy_version: String,
    display: String,
    fingerprint: Bytes,
    started_at: SystemTime,
    /// Unset if the program could not be started.
    pid: OnceLock<Pid>,
    stdin: Arc<Mutex<Option<Arc<Pipe>>>>,
    terminal: parking_lot::Mutex<Option<Arc<Pipe>>>,
    stop: watch::Sender<Option<Stop>>,
    state: watch::Sender<State>,
    /// How far the caller that streams the output has read, while there is one.
    pace: watch::Sender<Option<u64>>,
}

#[derive(Default)]
struct State {
    /// Stdout and stderr.
    logs: [Log; 2],
    result: Option<ExecResponse>,
    delivered: bool,
    /// The callers whose presence keeps an abandoned command alive.
    holders: usize,
}

impl Process {
    pub fn describe(&self) -> v1::Process {
        let state = self.state.borrow();
        v1::Process {
            id: self.id.clone(),
            command: self.display.clone(),
            agent: self.agent.clone(),
            started_at: Some(self.started_at.into()),
            running: state.result.is_none(),
            exit_code: state.result.as_ref().map_or(0, |result| result.exit_code),
            stdout_bytes: state.logs[0].len(),
            stderr_bytes: state.logs[1].len(),
        }
    }

    pub fn is_running(&self) -> bool {
        self.state.borrow().result.is_none()
    }

    fn log_bytes(&self) -> u64 {
        self.state.borrow().logs.iter().map(Log::stored_bytes).sum()
    }

    /// The first cause is the one reported.
    pub fn stop(&self, why: Stop) {
        self.stop.send_modify(|stop| *stop = stop.or(Some(why)));
    }

    pub async fn ended(&self) {
        let _ = self.state.subscribe().wait_for(|state| state.result.is_some()).await;
    }

    pub async fn abandon(self: Arc<Self>, grace: Duration) {
        let _ = tokio::time::timeout(grace, self.ended()).await;
        if grace.is_zero() || self.state.borrow().holders == 0 {
            self.stop(Stop::Cancelled);
        }
    }

    pub async fn control(&self, control: Control, policy_version: &str) -> Result<()> {
        let action = control.action.ok_or_else(|| Reason::InvalidArgument.because("control: give one action."))?;
        match action {
            Action::Stdin(_) if policy_version != self.policy_version => {
                return Err(Reason::PolicyDenied.because(
                    "The policy has changed since the process started, so it takes no more input. Start it again.",
                ));
            }
            Action::Stdin(data) => self.write(&data).await?,
            // A terminal has no end, only a key that means one.
            Action::CloseStdin(_) if self.terminal.lock().is_some() => self.write(b"\x04").await?,
            Action::CloseStdin(_) => *self.stdin.lock().await = None,
            Action::Resize(size) => {
                let terminal = self.terminal.lock().clone();
                terminal
                    .ok_or_else(|| Reason::NoInput.because("The process has no terminal."))?
                    .resize(size)
                    .map_err(fault)?;
            }
            Action::Signal(signal) if !(1..=64).contains(&signal) => {
                return Err(Reason::InvalidArgument.because("signal: give a number from 1 to 64."));
            }
            Action::Signal(signal) => {
                // Once it has ended, its number may be another's.
                if let Some(&pid) = self.pid.get().filter(|_| self.is_running()) {
                    let _ = sys::signal_group(pid, signal);
                }
            }
            Action::Cancel(_) => {
                self.stop(Stop::Cancelled);
                self.ended().await;
                // What a finished command left in the background goes too.
                tree::kill(self.tag, None).await;
            }
        }
        Ok(())
    }

    async fn write(&self, data: &[u8]) -> Result<()> {
        let closed =
            || Reason::NoInput.because("The process's stdin is closed. Start it with open_stdin to write later.");
        let stdin = self.stdin.lock().await;
        tokio::select! {
            biased;
            written = stdin.as_ref().ok_or_else(closed)?.write_all(data) => written.map_err(|_| closed()),
            () = self.ended() => Err(closed()),
        }
    }
}
