//! A process whose result the gateway awaits. The result is recorded even if the caller has gone away.

use std::{sync::Arc, time::Duration};

use futures::{StreamExt, stream};
use thimble_audit::{Kind, Record};
use thimble_model::text::clip;
use thimble_proto::{
    Reason, Replies, Result,
    internal::{Report, RunRequest},
    v1::{ExecResponse, ProcessEvent, process_event::Event},
};
use thimble_runtime::{cluster::SandboxPod, metrics};

use super::Commands;
use crate::{
    brakes::Incident,
    pipeline::{DaemonStream, Mode, Permit, Receipt, absolute},
};

const MAX_RECORDED_FILES: usize = 200;
const MAX_CORES: f64 = 1024.0;
/// How many seconds a retry has to come after the caller of a command with a request id has gone away.
const RETRY_GRACE: u32 = 30;

pub struct Running {
    commands: Commands,
    pub receipt: Arc<Receipt>,
    /// How long to wait for the result.
    pub limit: Duration,
    /// What to do if this is dropped before the result has come.
    on_drop: Option<OnDrop>,
}

#[derive(Clone, Copy)]
enum OnDrop {
    /// End the process after so many seconds, and record its result.
    AbandonAfter(u32),
    /// Let it run, and record its result.
    Follow,
}

impl Running {
    /// A process that this call is about to start.
    pub fn started(commands: &Commands, permit: &Permit<RunRequest>, mode: Mode) -> Self {
        let receipt = permit.receipt();
        let on_drop = match mode {
            Mode::Detached => OnDrop::Follow,
            Mode::Attached if receipt.record.request_id.is_empty() => OnDrop::AbandonAfter(0),
            Mode::Attached => OnDrop::AbandonAfter(RETRY_GRACE),
        };
        Self { commands: commands.clone(), receipt, limit: permit.max_wait(), on_drop: Some(on_drop) }
    }

    /// A process that another call started.
    pub fn watched(commands: &Commands, receipt: Arc<Receipt>) -> Self {
        Self { commands: commands.clone(), receipt, limit: Duration::from_hours(365 * 24), on_drop: None }
    }

    /// Records a failure to start or to hear the result.
    pub fn check<T>(&mut self, outcome: Result<T>) -> Result<T> {
        if let Err(refusal) = &outcome
            && self.on_drop.take().is_some()
        {
            self.receipt.record_failure(refusal);
        }
        outcome
    }

    pub async fn finish(&mut self, report: Report) -> Result<ExecResponse> {
        let Some(Event::Result(mut result)) = report.event.and_then(|event| event.event) else {
            return self.check(Err(Reason::SandboxFault.because("The sandbox sent no result.")));
        };
        self.on_drop = None;
        let receipt = &self.receipt;
        let pod = self.receipt.pod();
        // The daemon's figures are not trusted, and must not overflow a budget.
        let bounded =
            |seconds: f64| Duration::try_from_secs_f64(seconds).unwrap_or_default().min(self.limit).as_secs_f64();
        result.duration_seconds = bounded(result.duration_seconds);
        result.cpu_seconds = bounded(result.cpu_seconds / MAX_CORES) * MAX_CORES;
        result.process_id.clone_from(&receipt.record.call);
        result.edited_command.clone_from(&receipt.record.edited_command);
        if matches!(receipt.record.kind, Kind::Command | Kind::Tool) && !result.replayed {
            result.rule = receipt.record.rule.clone();
            result.policy_version = receipt.record.policy_version.clone();
        }
        if let Some(claim) = &pod.claim {
            result.incarnation.clone_from(&claim.incarnation);
        }
        if report.first_since_start {
            result.notices.splice(..0, self.events_since_last_result(&pod));
        }
        result.notices.extend(self.commands.catalog.warnings(receipt.call.session().id()));
        if report.first_delivery || result.replayed {
            self.record(&result, report.first_delivery);
        }
        result.blocked_hosts.clear();
        if result.exit_code != 0 {
            let within = Duration::from_secs_f64(result.duration_seconds) + Duration::from_millis(50);
            let proxies = &self.commands.proxies;
            let max_wait = Duration::from_millis(200);
            result.blocked_hosts = proxies.blocked_hosts(receipt.call.session(), Some(within), max_wait).await;
        }
        Ok(result)
    }

    /// For a daemon's first result: how the session came to its pod, and why there is a new daemon in it.
    fn events_since_last_result(&self, pod: &SandboxPod) -> Vec<String> {
        let mut events = self.commands.catalog.take_untold_events(pod);
        if pod.inspection.as_ref().is_some_and(|daemon| daemon.interrupted) {
            let files = if events.is_empty() { "Its files are intact" } else { "That did not change its files" };
            events.push(format!("Every process of the sandbox was lost: {}. {files}.", pod.describe_restart()));
        }
        events
    }

    fn record(&self, result: &ExecResponse, counts: bool) {
        let causes = [
            (result.timed_out, "timeout"),
            (result.cancelled, "cancelled"),
            (result.out_of_memory, "memory"),
            (result.out_of_disk, "disk"),
        ];
        let stopped_by = causes.into_iter().find_map(|(holds, cause)| holds.then_some(cause));
        let changed = result.changes.iter().flat_map(|changes| &changes.files).take(MAX_RECORDED_FILES);
        self.commands.spool.note(Record {
            exit_code: Some(result.exit_code),
            signal: result.signal,
            stopped_by: stopped_by.unwrap_or_default().into(),
            replayed: result.replayed,
            duration_seconds: result.duration_seconds,
            cpu_seconds: result.cpu_seconds,
            peak_memory_bytes: result.peak_memory_bytes,
            stdout_bytes: result.stdout_bytes,
            stdout_sha256: clip(&result.stdout_sha256, 64),
            stderr_bytes: result.stderr_bytes,
            stderr_sha256: clip(&result.stderr_sha256, 64),
            changed_files: changed.map(|change| clip(&absolute(&change.path), 512)).collect(),
            changes_complete: result.changes.as_ref().is_some_and(|changes| {
                changes.files.len() <= MAX_RECORDED_FILES && !changes.files_truncated && changes.unreadable.is_empty()
            }),
            anomalies: if counts { self.count(result, stopped_by) } else { Vec::new() },
            ..self.receipt.result_record()
        });
    }

    /// Tells the metrics and the brakes, and returns the measures in which the command stands out.
    fn count(&self, result: &ExecResponse, stopped_by: Option<&str>) -> Vec<String> {
        let call = &self.receipt.call;
        let by_exit_code = if result.exit_code == 0 { "ok" } else { "failed" };
        metrics::COMMANDS.with_label_values(&[stopped_by.unwrap_or(by_exit_code)]).inc();
        metrics::COMMAND_DURATION.observe(result.duration_seconds);
        self.commands.brakes.add_run_time(
            call.member(),
            call.session(),
            &call.limits().brakes,
            Duration::from_secs_f64(result.duration_seconds),
        );
        if result.timed_out {
            call.note_incident(Incident::Timeout);
        } else if result.exit_code != 0 && !result.cancelled {
            call.note_incident(Incident::Failure);
        }
        #[expect(clippy::cast_precision_loss, reason = "they are statistics")]
        let sample = [
            result.duration_seconds,
            result.cpu_seconds,
            result.peak_memory_bytes as f64,
            result.stdout_bytes.saturating_add(result.stderr_bytes) as f64,
        ];
        let flagged = self.commands.brakes.anomalies.observe(&call.member().tenant, &clip(&result.rule, 128), sample);
        for measure in &flagged {
            metrics::ANOMALIES.with_label_values(&[measure]).inc();
        }
        flagged.into_iter().map(str::to_owned).collect()
    }

    /// The daemon's events as the caller gets them. They end with the first result.
    pub fn relay(self, reports: DaemonStream<Report>) -> Replies<ProcessEvent> {
        self.receipt.call.member().caller.buffers.note_relay();
        // A stream that has stalled is the caller's doing, so only the wait for the daemon has a limit.
        let next = |state: Option<(Self, DaemonStream<Report>)>| async move {
            let Some((mut running, mut reports)) = state else { return Ok(None) };
            let report = running.receipt.next_reply(&mut reports, running.limit).await;
            let report = running.check(report)?.unwrap_or_default();
            let event = report.event.as_ref().and_then(|event| event.event.as_ref());
            if matches!(event, Some(Event::Started(_) | Event::Stdout(_) | Event::Stderr(_))) {
                let next_state = Some((running, reports));
                return Ok(report.event.map(|event| (event, next_state)));
            }
            let result = running.finish(report).await?;
            Ok(Some((ProcessEvent { event: Some(Event::Result(result)) }, None)))
        };
        stream::try_unfold(Some((self, reports)), next).boxed()
    }

    async fn follow(mut self, on_drop: OnDrop) {
        let outcome = async {
            if let OnDrop::AbandonAfter(grace_seconds) = on_drop {
                self.receipt.abandon(grace_seconds).await?;
            }
            self.receipt.await_result(self.limit).await
        };
        match outcome.await {
            Ok(report) => drop(self.finish(report).await),
            Err(refusal) => self.receipt.record_failure(&refusal),
        }
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        // A gateway that is ending must leave its callers' commands running.
        if let Some(on_drop) = self.on_drop.take().filter(|_| !self.commands.draining.is_cancelled()) {
            let follower = Self {
                commands: self.commands.clone(),
                receipt: self.receipt.clone(),
                limit: self.limit,
                on_drop: None,
            };
            tokio::spawn(follower.follow(on_drop));
        }
    }
}
