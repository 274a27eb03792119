//! Sends a permitted command, and the calls about processes that start nothing and so need no verdict.

use std::time::Duration;

use thimble_audit::{Kind, Record};
use thimble_proto::{
    Result,
    internal::{AbandonRequest, Empty, Report, RunRequest},
    v1::{
        AttachProcessRequest, Control, ControlProcessRequest, ListProcessesResponse, Process, WaitProcessRequest,
        control::Action, issue_token_request::Operation,
    },
};

use super::{Call, DaemonStream, Permit, Receipt, links::Daemon};
use crate::fields::invalid;

/// For a call that the daemon answers at once.
const QUICK_CALL_TIMEOUT: Duration = Duration::from_secs(30);
/// Beyond a command's timeout, for ending it and listing its changes.
const RESULT_GRACE: Duration = Duration::from_mins(2);

#[derive(Clone, Copy, PartialEq)]
pub enum ControlVia {
    /// A call of its own.
    Call,
    /// The stream that started the process. Its input is not recorded piece by piece, as that could be every key.
    Stream,
}

impl Permit<RunRequest> {
    /// How long to wait for the command's result.
    pub fn max_wait(&self) -> Duration {
        Duration::from_secs_f64(self.request.timeout_seconds) + RESULT_GRACE
    }

    /// Runs the command to its end.
    pub async fn run(self) -> Result<Report> {
        let send = async |daemon: Daemon| daemon.processes().run(self.request.clone()).await;
        Ok(self.receipt.forward(self.max_wait(), send).await?.report.unwrap_or_default())
    }

    /// Starts the command, whose output and result then come as a stream.
    pub async fn stream(self) -> Result<DaemonStream<Report>> {
        let send = async |daemon: Daemon| daemon.processes().stream(self.request.clone()).await;
        self.receipt.forward(self.max_wait(), send).await.map(DaemonStream)
    }

    /// Starts the command in the background.
    pub async fn start(self) -> Result<Process> {
        let send = async |daemon: Daemon| daemon.processes().start(self.request.clone()).await;
        self.receipt.forward(self.max_wait(), send).await
    }
}

impl Permit<WaitProcessRequest> {
    pub async fn wait(self, max_wait: Duration) -> Result<Report> {
        let send = async |daemon: Daemon| daemon.processes().wait(self.request.clone()).await;
        Ok(self.receipt.forward(max_wait, send).await?.report.unwrap_or_default())
    }
}

impl Permit<AttachProcessRequest> {
    pub async fn attach(self) -> Result<DaemonStream<Report>> {
        let send = async |daemon: Daemon| daemon.processes().attach(self.request.clone()).await;
        self.receipt.forward(QUICK_CALL_TIMEOUT, send).await.map(DaemonStream)
    }
}

impl Call {
    pub(crate) async fn permit_wait(self, request: WaitProcessRequest) -> Result<Permit<WaitProcessRequest>> {
        Ok(Permit::new(self.admit_reading(&request.process_id).await?, request))
    }

    pub(crate) async fn permit_attach(self, request: AttachProcessRequest) -> Result<Permit<AttachProcessRequest>> {
        Ok(Permit::new(self.admit_reading(&request.process_id).await?, request))
    }

    pub(crate) async fn list_processes(self) -> Result<ListProcessesResponse> {
        self.require(Operation::Exec)?;
        let send = async |daemon: Daemon| daemon.processes().list(Empty {}).await;
        self.admit_unjudged(None).await?.forward(QUICK_CALL_TIMEOUT, send).await
    }

    /// Tells the daemon that the session is in use, resuming it if need be.
    pub(crate) async fn touch(self) -> Result<()> {
        let send = async |daemon: Daemon| daemon.processes().touch(Empty {}).await;
        self.admit_unjudged(None).await?.forward(QUICK_CALL_TIMEOUT, send).await.map(drop)
    }

    /// Sends input, a signal or a new size to a process that is running.
    pub(crate) async fn control(self, process_id: &str, control: Control, via: ControlVia) -> Result<()> {
        self.require(Operation::Exec)?;
        let record = record_of_control(process_id, &control, via)?;
        let request = ControlProcessRequest {
            process_id: process_id.to_owned(),
            control: Some(control),
            ..ControlProcessRequest::default()
        };
        // Input waits for the process to read it.
        let max_wait = self.max_timeout() + QUICK_CALL_TIMEOUT;
        let send = async |daemon: Daemon| daemon.processes().control(request.clone()).await;
        self.admit_unjudged(record).await?.forward(max_wait, send).await.map(drop)
    }
}

impl Receipt {
    /// Has this receipt's process ended, unless a retry of its call comes within the grace.
    pub(crate) async fn abandon(&self, grace_seconds: u32) -> Result<()> {
        let request = AbandonRequest { process_id: self.record.call.clone(), grace_seconds };
        let send = async |daemon: Daemon| daemon.processes().abandon(request.clone()).await;
        self.forward(QUICK_CALL_TIMEOUT, send).await.map(drop)
    }

    /// Waits for the result of this receipt's process, without its output.
    pub(crate) async fn await_result(&self, max_wait: Duration) -> Result<Report> {
        let request = WaitProcessRequest { process_id: self.record.call.clone(), ..WaitProcessRequest::default() };
        let send = async |daemon: Daemon| daemon.processes().wait(request.clone()).await;
        Ok(self.forward(max_wait, send).await?.report.unwrap_or_default())
    }
}

fn record_of_control(process_id: &str, control: &Control, via: ControlVia) -> Result<Option<Record>> {
    let record =
        |event: &str| Record { event: event.into(), call: process_id.into(), ..Record::new(Kind::Lifecycle, "") };
    Ok(match &control.action {
        Some(Action::Cancel(false) | Action::CloseStdin(false)) => {
            return Err(invalid("control", "cancel and close_stdin can only be true"));
        }
        Some(Action::Stdin(data)) if via == ControlVia::Call => {
            Some(Record { stdin_bytes: data.len() as u64, ..record("stdin") })
        }
        Some(Action::Signal(number)) => Some(Record { signal: *number, ..record("signal") }),
        Some(Action::Cancel(_)) => Some(record("cancel")),
        Some(Action::Stdin(_) | Action::CloseStdin(_) | Action::Resize(_)) | None => None,
    })
}
