//! Sees a command through: collects its output, ends it when it must, and writes its result.

use std::{future::pending, io, path::Path, sync::Arc, time::Duration};

use bytes::Bytes;
use thimble_files::Observation;
use thimble_proto::{internal::RunRequest, pod::STATE_DIR, v1::ExecResponse};
use tokio::time::{Instant, sleep, timeout};

use super::{Pipe, Process, Stop, launch::Child, tree};
use crate::{
    activity::Busy,
    sandbox::{Call, blocking},
    sys::Exit,
};

/// How far output may run ahead of the caller that streams it.
const MAX_LEAD: u64 = 2 << 20;
/// How long a command has between SIGTERM and SIGKILL.
const GRACE: Duration = Duration::from_millis(500);
/// The most that a pipe can hold. Whatever comes after it was written by something left in the background.
const MAX_DRAIN: usize = 1 << 20;
const MAX_DIFF: usize = 512 << 10;

pub struct Supervisor {
    pub call: Call,
    pub process: Arc<Process>,
    pub observation: Option<Observation>,
    pub confined: bool,
    /// How often the kernel had killed for memory before the command.
    pub oom_kills: u64,
    pub busy: Busy,
}

impl Supervisor {
    pub fn begin(self, mut request: RunRequest, mut child: Result<Child, (String, io::Error)>) {
        let started = Instant::now();
        if let Some(stdin) = child.as_mut().ok().and_then(|child| child.stdin.take()) {
            let stays_open = request.open_stdin || request.terminal.is_some();
            self.feed(stdin, std::mem::take(&mut request.stdin), stays_open);
        }
        tokio::spawn(async move {
            let limit = Duration::try_from_secs_f64(request.timeout_seconds).unwrap_or_default();
            let (exit, stop) = match child {
                Ok(child) => self.watch(child, limit).await,
                Err((name, error)) => (self.explain(&name, &error), None),
            };
            let killed = [exit.signal, exit.code - 128];
            let by_kernel = exit.code != 0 && self.call.sandbox.memory.kills() > self.oom_kills;
            let result = ExecResponse {
                exit_code: exit.code,
                signal: exit.signal,
                timed_out: stop == Some(Stop::Timeout),
                cancelled: stop == Some(Stop::Cancelled),
                out_of_memory: stop == Some(Stop::Memory) || by_kernel,
                out_of_disk: stop == Some(Stop::Disk) || killed.contains(&libc::SIGXFSZ),
                duration_seconds: started.elapsed().as_secs_f64(),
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

    /// The request's own input goes first, as the lock is taken before any later call can write.
    fn feed(&self, stdin: Arc<Pipe>, data: Bytes, stays_open: bool) {
        let process = self.process.clone();
        let Ok(mut slot) = process.stdin.clone().try_lock_owned() else { return };
        tokio::spawn(async move {
            tokio::select! {
                _ = stdin.write_all(&data) => *slot = stays_open.then_some(stdin),
                () = process.ended() => {}
            }
        });
    }

    async fn watch(&self, child: Child, limit: Duration) -> (Exit, Option<Stop>) {
        let Child { mut exit, mut outputs, .. } = child;
        let process = &self.process;
        let mut stops = process.stop.subscribe();
        let ending = async {
            tokio::select! {
                exit = &mut exit => return (exit.unwrap_or_default(), *process.stop.borrow()),
                () = sleep(limit) => process.stop(Stop::Timeout),
                _ = stops.wait_for(Option::is_some) => {}
            }
            let leader = process.pid.get().copied();
            // For memory and disk there is no time to ask, and the watcher is already killing it.
            let may_ask = matches!(*process.stop.borrow(), Some(Stop::Timeout | Stop::Cancelled));
            leader.filter(|_| may_ask).inspect(|&leader| tree::ask_to_end(process.tag, leader));
            let polite = timeout(GRACE, &mut exit).await;
            tree::kill(process.tag, leader).await;
            let exit = match polite {
                Ok(exit) => exit,
                Err(_) => exit.await,
            };
            (exit.unwrap_or_default(), *process.stop.borrow())
        };
        let [stdout, stderr] = &mut outputs;
        let outcome = tokio::select! {
            biased;
            outcome = ending => outcome,
            never = self.collect(0, stdout) => never,
            never = self.collect(1, stderr) => never,
        };
        for (stream, pipe) in outputs.into_iter().enumerate() {
            pipe.inspect(|pipe| self.drain(stream, pipe));
        }
        outcome
    }

    async fn collect<Never>(&self, stream: usize, slot: &mut Option<Arc<Pipe>>) -> Never {
        let mut pace = self.process.pace.subscribe();
        while let Some(pipe) = slot {
            let data = pipe.read().await;
            if data.is_empty() {
                *slot = None;
                break;
            }
            let written = self.append(stream, &data);
            let _ = pace.wait_for(|read| read.is_none_or(|read| written <= read + MAX_LEAD)).await;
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

    /// Returns how much both streams now hold.
    fn append(&self, stream: usize, data: &[u8]) -> u64 {
        let mut total = 0;
        self.process.state.send_modify(|state| {
            state.logs[stream].append(data, Path::new(STATE_DIR));
            total = state.logs[0].len() + state.logs[1].len();
        });
        if total >> 20 != (total - data.len() as u64) >> 20 {
            self.call.sandbox.processes.limit_logs();
        }
        total
    }

    /// Reports a program that could not be started as a shell would.
    fn explain(&self, name: &str, error: &io::Error) -> Exit {
        let missing = error.kind() == io::ErrorKind::NotFound;
        let cause = if missing { "command not found".to_owned() } else { error.to_string() };
        self.append(1, format!("{name}: {cause}\n").as_bytes());
        Exit { code: if missing { 127 } else { 126 }, ..Exit::default() }
    }

    async fn finish(self, mut result: ExecResponse) {
        let Self { call, process, observation, busy, .. } = self;
        let sandbox = call.sandbox.clone();
        if let Some(observation) = observation {
            match blocking(move || call.sandbox.files.changes(&call, observation, MAX_DIFF).map_err(Into::into)).await {
                Ok(changes) => result.changes = Some(changes),
                Err(refusal) => result.notices.push(format!("The changes could not be listed. {}", refusal.message)),
            }
        }
        process.state.send_modify(|state| {
            let [stdout, stderr] = &state.logs;
            (result.stdout_bytes, result.stdout_sha256) = (stdout.len(), stdout.sha256());
            (result.stderr_bytes, result.stderr_sha256) = (stderr.len(), stderr.sha256());
            state.result = Some(result);
        });
        sandbox.processes.finish(&process);
        drop(busy);
        *process.terminal.lock() = None;
        *process.stdin.lock().await = None;
    }
}
