//! Follows a running command: collects its output, ends it when it must, and writes its result.

use std::{future::pending, io, sync::Arc, time::Duration};

use thimble_files::Observation;
use thimble_proto::{internal::RunRequest, v1::ExecResponse};
use tokio::{
    sync::oneshot,
    time::{Instant, sleep, timeout},
};

use crate::{
    activity::WorkGuard,
    fault::blocking,
    journal::JournalGuard,
    process::{Pipe, Process, STDERR, STDOUT, StopCause, tree},
    sandbox::Call,
    sys::Exit,
};

/// How far output may run ahead of the caller that streams it.
const MAX_UNREAD_BYTES: u64 = 2 << 20;
/// How long a command has between SIGTERM and SIGKILL.
const TERMINATION_GRACE: Duration = Duration::from_millis(500);
/// The most that a pipe can hold. Whatever comes after it was written by something left in the background.
const MAX_DRAIN: usize = 1 << 20;
const MAX_DIFF: usize = 512 << 10;

/// What the supervisor needs of a child that has started.
pub struct Child {
    pub exit: oneshot::Receiver<Exit>,
    /// Stdout and stderr.
    pub outputs: [Option<Arc<Pipe>>; 2],
    pub stdin: Option<Arc<Pipe>>,
}

/// A program that could not be started.
pub struct StartFailure {
    pub name: String,
    pub error: io::Error,
}

pub struct Supervisor {
    pub call: Call,
    pub process: Arc<Process>,
    /// The workspace before the command, if its changes are to be reported.
    pub observation: Option<Observation>,
    /// Whether Landlock binds the command.
    pub confined: bool,
    /// How many processes the kernel's OOM killer had killed before the command started.
    pub oom_kills_before: u64,
    /// Taken before the spawn, since the child may run for a while before the daemon does again.
    pub started_at: Instant,
    pub work_guard: WorkGuard,
    pub journal_guard: JournalGuard,
}

impl Supervisor {
    /// Supervises the command in a task of its own, which outlives the call that started it.
    pub fn begin(self, mut request: RunRequest, mut child: Result<Child, StartFailure>) {
        if let Ok(child) = &mut child
            && let Some(stdin) = child.stdin.take()
        {
            let stays_open = request.open_stdin || request.terminal.is_some();
            self.process.clone().feed_stdin(stdin, std::mem::take(&mut request.stdin), stays_open);
        }
        tokio::spawn(async move {
            let limit = Duration::try_from_secs_f64(request.timeout_seconds).unwrap_or_default();
            let (exit, stop) = match child {
                Ok(child) => self.watch(child, limit).await,
                Err(StartFailure { name, error }) => (self.report_start_failure(&name, &error), None),
            };
            // A shell reports a child that a signal killed by exiting with 128 plus its number.
            let hit_file_size_limit = exit.signal == libc::SIGXFSZ || exit.code == 128 + libc::SIGXFSZ;
            let killed_by_kernel = exit.code != 0 && self.call.sandbox.memory.oom_kills() > self.oom_kills_before;
            let result = ExecResponse {
                exit_code: exit.code,
                signal: exit.signal,
                timed_out: stop == Some(StopCause::Timeout),
                cancelled: stop == Some(StopCause::Cancelled),
                out_of_memory: stop == Some(StopCause::Memory) || killed_by_kernel,
                out_of_disk: stop == Some(StopCause::Disk) || hit_file_size_limit,
                duration_seconds: self.started_at.elapsed().as_secs_f64(),
                cpu_seconds: exit.cpu.as_secs_f64(),
                peak_memory_bytes: exit.peak_memory_bytes,
                process_id: request.process_id,
                rule: request.rule,
                policy_version: self.process.policy_version.clone(),
                confined: self.confined,
                ..ExecResponse::default()
            };
            self.finish(result).await;
        });
    }

    /// Collects output until the child exits, and ends it at its time limit or when a stop is requested.
    async fn watch(&self, child: Child, limit: Duration) -> (Exit, Option<StopCause>) {
        let Child { mut exit, mut outputs, .. } = child;
        let process = &self.process;
        let ending = async {
            tokio::select! {
                exit = &mut exit => return (exit.unwrap_or_default(), process.stop_cause()),
                () = sleep(limit) => process.stop(StopCause::Timeout),
                () = process.stop_requested() => {}
            }
            let leader = process.pid();
            // Out of memory or disk there is no time for SIGTERM, and the watchdog is already killing the command.
            let is_graceful = matches!(process.stop_cause(), Some(StopCause::Timeout | StopCause::Cancelled));
            if is_graceful && let Some(leader) = leader {
                tree::terminate(process.tag, leader);
            }
            let exit_within_grace = timeout(TERMINATION_GRACE, &mut exit).await;
            tree::kill(process.tag, leader).await;
            let exit = match exit_within_grace {
                Ok(exit) => exit,
                Err(_) => exit.await,
            };
            (exit.unwrap_or_default(), process.stop_cause())
        };
        let [stdout, stderr] = &mut outputs;
        let outcome = tokio::select! {
            biased;
            outcome = ending => outcome,
            never = self.collect(STDOUT, stdout) => never,
            never = self.collect(STDERR, stderr) => never,
        };
        for (stream, pipe) in outputs.into_iter().enumerate() {
            if let Some(pipe) = pipe {
                self.drain(stream, &pipe);
            }
        }
        outcome
    }

    /// Copies a pipe into its log, and empties `slot` at end of file. It never returns, so that only the command's exit
    /// ends the `select!` in [`Self::watch`].
    async fn collect<Never>(&self, stream: usize, slot: &mut Option<Arc<Pipe>>) -> Never {
        let mut streamed_bytes = self.process.watch_streamed_bytes();
        while let Some(pipe) = slot {
            let data = pipe.read().await;
            if data.is_empty() {
                *slot = None;
                break;
            }
            let written = self.append(stream, &data);
            // While this waits for a slow caller, the pipe fills and the command blocks on it.
            let caller_keeps_up = |read: &Option<u64>| read.is_none_or(|read| written <= read + MAX_UNREAD_BYTES);
            let _ = streamed_bytes.wait_for(caller_keeps_up).await;
        }
        pending().await
    }

    /// Takes what the command wrote before it ended. Its background children keep the pipe, and must not block on it.
    fn drain(&self, stream: usize, pipe: &Arc<Pipe>) {
        let mut drained = 0;
        while drained < MAX_DRAIN
            && let Some(data) = pipe.read_now()
        {
            if data.is_empty() {
                return;
            }
            drained += data.len();
            self.append(stream, &data);
        }
        let pipe = pipe.clone();
        tokio::spawn(async move { while !pipe.read().await.is_empty() {} });
    }

    /// Adds to a log, and returns the length of both logs together. Their limit is checked once for each mebibyte.
    fn append(&self, stream: usize, data: &[u8]) -> u64 {
        let total = self.process.append_output(stream, data);
        let total_before = total - data.len() as u64;
        let passed_a_mebibyte = total >> 20 != total_before >> 20;
        if passed_a_mebibyte {
            self.call.sandbox.processes.limit_logs();
        }
        total
    }

    /// Reports a program that could not be started as a shell would.
    fn report_start_failure(&self, name: &str, error: &io::Error) -> Exit {
        let missing = error.kind() == io::ErrorKind::NotFound;
        let cause = if missing { "command not found".to_owned() } else { error.to_string() };
        self.append(STDERR, format!("{name}: {cause}\n").as_bytes());
        Exit { code: if missing { 127 } else { 126 }, ..Exit::default() }
    }

    async fn finish(self, mut result: ExecResponse) {
        let Self { call, process, observation, work_guard, journal_guard, .. } = self;
        let sandbox = call.sandbox.clone();
        if let Some(observation) = observation {
            let list_changes = move || Ok(call.sandbox.files.changes(&call, observation, MAX_DIFF)?);
            match blocking(list_changes).await {
                Ok(changes) => result.changes = Some(changes),
                Err(refusal) => result.notices.push(format!("The changes could not be listed. {}", refusal.message)),
            }
        }
        process.set_result(result);
        sandbox.processes.finish(&process);
        drop(journal_guard);
        drop(work_guard);
        process.set_terminal(None);
        process.close_stdin().await;
    }
}
