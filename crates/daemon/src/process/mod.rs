//! The records of commands. A [`Process`] is one command, from its start until the [`ProcessTable`] drops it. Its
//! supervisor writes the output and the result into it, and any number of [`Reader`]s take them out.

mod children;
mod log;
mod pipe;
mod reader;
mod table;
pub mod tree;

use std::{
    path::Path,
    sync::{Arc, OnceLock},
    time::{Duration, SystemTime},
};

use bytes::Bytes;
use rustix::process::Pid;
use thimble_proto::{
    Reason, Result,
    pod::STATE_DIR,
    v1::{self, Control, ExecResponse, control::Action},
};
use tokio::sync::{Mutex, watch};

use self::log::Log;
pub use self::{children::Children, pipe::Pipe, reader::Reader, table::ProcessTable};
use crate::{fault::fault, sys};

/// Indexes of a command's two output streams, wherever they are kept as a pair.
pub const STDOUT: usize = 0;
pub const STDERR: usize = 1;

/// Why the daemon ends a command.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum StopCause {
    Timeout,
    Cancelled,
    Memory,
    Disk,
}

pub struct Process {
    id: String,
    /// Marks every operating system process that descends from the command. See [`sys::tag_of`].
    pub tag: u64,
    agent: String,
    pub policy_version: String,
    /// The command as listings show it.
    display: String,
    /// Tells a repeat of the request from another request with the same id. Empty if the caller gave no id.
    fingerprint: Bytes,
    started_at: SystemTime,
    /// Unset if the program could not be started.
    pid: OnceLock<Pid>,
    stdin: Arc<Mutex<Option<Arc<Pipe>>>>,
    terminal: parking_lot::Mutex<Option<Arc<Pipe>>>,
    stop: watch::Sender<Option<StopCause>>,
    state: watch::Sender<State>,
    /// How many bytes the caller that streams the output has read, while there is one.
    streamed_bytes: watch::Sender<Option<u64>>,
}

#[derive(Default)]
struct State {
    /// Stdout and stderr.
    logs: [Log; 2],
    result: Option<ExecResponse>,
    /// Whether any reader has taken the result.
    delivered: bool,
    /// How many readers keep the command alive if it is abandoned.
    keep_alive_readers: usize,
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
            stdout_bytes: state.logs[STDOUT].len(),
            stderr_bytes: state.logs[STDERR].len(),
        }
    }

    pub fn is_running(&self) -> bool {
        self.state.borrow().result.is_none()
    }

    fn log_bytes(&self) -> u64 {
        self.state.borrow().logs.iter().map(Log::stored_bytes).sum()
    }

    /// Asks the supervisor to end the command. If it is asked more than once, the first cause is the one reported.
    pub fn stop(&self, cause: StopCause) {
        self.stop.send_modify(|stop| *stop = stop.or(Some(cause)));
    }

    pub fn stop_cause(&self) -> Option<StopCause> {
        *self.stop.borrow()
    }

    /// Waits until [`Self::stop`] has been called.
    pub async fn stop_requested(&self) {
        let _ = self.stop.subscribe().wait_for(Option::is_some).await;
    }

    pub fn pid(&self) -> Option<Pid> {
        self.pid.get().copied()
    }

    pub fn set_pid(&self, pid: Pid) {
        self.pid.get_or_init(|| pid);
    }

    pub fn set_terminal(&self, terminal: Option<Arc<Pipe>>) {
        *self.terminal.lock() = terminal;
    }

    /// Writes the request's own input in the background. It goes first, as the lock on stdin is taken here, before any
    /// later call can write.
    pub fn feed_stdin(self: Arc<Self>, stdin: Arc<Pipe>, data: Bytes, stays_open: bool) {
        let Ok(mut slot) = self.stdin.clone().try_lock_owned() else { return };
        tokio::spawn(async move {
            tokio::select! {
                _ = stdin.write_all(&data) => *slot = stays_open.then_some(stdin),
                () = self.ended() => {}
            }
        });
    }

    pub async fn close_stdin(&self) {
        *self.stdin.lock().await = None;
    }

    /// Adds to the log of [`STDOUT`] or [`STDERR`], and returns the length of both together.
    pub fn append_output(&self, stream: usize, data: &[u8]) -> u64 {
        let mut total = 0;
        self.state.send_modify(|state| {
            state.logs[stream].append(data, Path::new(STATE_DIR));
            total = state.logs[STDOUT].len() + state.logs[STDERR].len();
        });
        total
    }

    /// Follows how many bytes the caller that streams the output has read, while there is one.
    pub fn watch_streamed_bytes(&self) -> watch::Receiver<Option<u64>> {
        self.streamed_bytes.subscribe()
    }

    /// Adds the output's sizes and hashes to the result, and wakes those who wait for it.
    pub fn set_result(&self, mut result: ExecResponse) {
        self.state.send_modify(|state| {
            let [stdout, stderr] = &state.logs;
            result.stdout_bytes = stdout.len();
            result.stdout_sha256 = stdout.sha256();
            result.stderr_bytes = stderr.len();
            result.stderr_sha256 = stderr.sha256();
            state.result = Some(result);
        });
    }

    /// Waits until the command has its result.
    pub async fn ended(&self) {
        let _ = self.state.subscribe().wait_for(|state| state.result.is_some()).await;
    }

    /// Cancels the command after `grace`, unless a reader keeps it alive by then. With no grace, it always does.
    pub async fn abandon(self: Arc<Self>, grace: Duration) {
        let _ = tokio::time::timeout(grace, self.ended()).await;
        if grace.is_zero() || self.state.borrow().keep_alive_readers == 0 {
            self.stop(StopCause::Cancelled);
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
            Action::Stdin(data) => self.write_stdin(&data).await?,
            // A terminal cannot be half closed. Ctrl-D tells the program that its input has ended.
            Action::CloseStdin(_) if self.terminal.lock().is_some() => self.write_stdin(b"\x04").await?,
            Action::CloseStdin(_) => self.close_stdin().await,
            Action::Resize(size) => {
                let terminal = self.terminal.lock().clone();
                let terminal = terminal.ok_or_else(|| Reason::NoInput.because("The process has no terminal."))?;
                terminal.resize(size).map_err(fault)?;
            }
            Action::Signal(signal) if !(1..=64).contains(&signal) => {
                return Err(Reason::InvalidArgument.because("signal: give a number from 1 to 64."));
            }
            Action::Signal(signal) => {
                // Once it has ended, another process may have its PID.
                if let Some(pid) = self.pid()
                    && self.is_running()
                {
                    let _ = sys::signal_group(pid, signal);
                }
            }
            Action::Cancel(_) => {
                self.stop(StopCause::Cancelled);
                self.ended().await;
                // What a finished command left in the background goes too.
                tree::kill(self.tag, None).await;
            }
        }
        Ok(())
    }

    async fn write_stdin(&self, data: &[u8]) -> Result<()> {
        let closed =
            || Reason::NoInput.because("The process's stdin is closed. Start it with open_stdin to write later.");
        let stdin = self.stdin.lock().await;
        let pipe = stdin.as_ref().ok_or_else(closed)?;
        tokio::select! {
            biased;
            written = pipe.write_all(data) => written.map_err(|_| closed()),
            () = self.ended() => Err(closed()),
        }
    }
}
