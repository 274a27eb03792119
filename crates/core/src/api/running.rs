//! A process whose result the gateway awaits. The result is recorded even if the caller has gone away.

use std::{sync::Arc, time::Duration};

use futures::{StreamExt, stream};
use thimble_audit::{Kind, Record};
use thimble_model::text::clip;
use thimble_proto::{
    Reason, Replies,
    internal::{AbandonRequest, Report},
    v1::{ExecResponse, ProcessEvent, WaitProcessRequest, process_event::Event},
};
use thimble_runtime::{cluster::SandboxPod, metrics};
use tokio::time::{Instant, timeout_at};
use tonic::Streaming;

use super::{command::absolute, exec::QUICK};
use crate::{brakes::Trouble, pipeline::Permit};

/// Beyond a command's timeout, for ending it and listing its changes.
const SLACK: Duration = Duration::from_mins(2);
const MAX_RECORDED_FILES: usize = 200;

pub struct Running {
    pub permit: Arc<Permit>,
    /// How long to wait for the result.
    pub limit: Duration,
    /// What to do if this is dropped before the result has come.
    farewell: Option<Farewell>,
}

#[derive(Clone, Copy)]
enum Farewell {
    AbandonAfter(u32),
    Follow,
}

impl Running {
    /// With no grace, the process is meant to outlive the call.
    pub fn started(permit: Arc<Permit>, timeout: Duration, grace: Option<u32>) -> Self {
        Self { permit, limit: timeout + SLACK, farewell: Some(grace.map_or(Farewell::Follow, Farewell::AbandonAfter)) }
    }

    /// A process that another call started.
    pub fn watched(mut permit: Permit, process_id: &str) -> Self {
        permit.record.call = clip(process_id, 64);
        Self { limit: Duration::from_hours(365 * 24), permit: Arc::new(permit), farewell: None }
    }

    /// Records a failure to start or to hear the result.
    pub fn check<T>(&mut self, outcome: tonic::Result<T>) -> tonic::Result<T> {
        if let Err(status) = &outcome
            && self.farewell.take().is_some()
        {
            self.permit.record_failure(status);
        }
        outcome
    }

    pub async fn settle(&mut self, report: Report) -> tonic::Result<ExecResponse> {
        let Some(Event::Result(mut result)) = report.event.and_then(|event| event.event) else {
            return self.check(Err(Reason::SandboxFault.because("The sandbox sent no result.")));
        };
        self.farewell = None;
        let (permit, pod) = (&self.permit, self.permit.pod());
        let seconds =
            |claimed: f64| Duration::try_from_secs_f64(claimed).unwrap_or_default().min(self.limit).as_secs_f64();
        (result.duration_seconds, result.cpu_seconds) =
            (seconds(result.duration_seconds), seconds(result.cpu_seconds / 1024.0) * 1024.0);
        result.process_id.clone_from(&permit.record.call);
        result.edited_command.clone_from(&permit.record.edited_command);
        if matches!(permit.record.kind, Kind::Command | Kind::Tool) && !result.replayed {
            (result.rule, result.policy_version) = (permit.record.rule.clone(), permit.record.policy_version.clone());
        }
        if let Some(claim) = &pod.claim {
            result.incarnation.clone_from(&claim.incarnation);
        }
        if report.first_since_start {
            result.notices.splice(..0, self.events_since_last_result(&pod));
        }
        result.notices.extend(permit.call.gateway.warnings(permit.call.session.id()));
        if report.first_delivery || result.replayed {
            self.record(&result, report.first_delivery);
        }
        result.blocked_hosts.clear();
        if result.exit_code != 0 {
            let within = Duration::from_secs_f64(result.duration_seconds) + Duration::from_millis(50);
            result.blocked_hosts =
                permit.call.gateway.blocked_hosts(&permit.call.session, Some(within), Duration::from_millis(200)).await;
        }
        Ok(result)
    }

    /// For a daemon's first result: how the session came to its pod, and why there is a new daemon in it.
    fn events_since_last_result(&self, pod: &SandboxPod) -> Vec<String> {
        let mut events = self.permit.call.gateway.take_untold_events(pod);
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
        self.permit.call.gateway.spool.note(Record {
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
            ..self.permit.result_record()
        });
    }

    /// Tells the metrics and the brakes, and returns the measures in which the command stands out.
    fn count(&self, result: &ExecResponse, stopped_by: Option<&str>) -> Vec<String> {
        let call = &self.permit.call;
        metrics::COMMANDS
            .with_label_values(&[stopped_by.unwrap_or(if result.exit_code == 0 { "ok" } else { "failed" })])
            .inc();
        metrics::COMMAND_DURATION.observe(result.duration_seconds);
        call.gateway.brakes.add_run_time(
            &call.member,
            &call.session,
            &call.limits.brakes,
            Duration::from_secs_f64(result.duration_seconds),
        );
        if result.timed_out {
            call.note_trouble(Trouble::Timeout);
        } else if result.exit_code != 0 && !result.cancelled {
            call.note_trouble(Trouble::Failure);
        }
        #[expect(clippy::cast_precision_loss, reason = "they are statistics")]
        let sample = [
            result.duration_seconds,
            result.cpu_seconds,
            result.peak_memory_bytes as f64,
            result.stdout_bytes.saturating_add(result.stderr_bytes) as f64,
        ];
        let flagged = call.gateway.brakes.anomalies.observe(&call.member.tenant, &clip(&result.rule, 128), sample);
        flagged
            .into_iter()
            .inspect(|measure| metrics::ANOMALIES.with_label_values(&[measure]).inc())
            .map(str::to_owned)
            .collect()
    }

    /// The daemon's events as the caller gets them. They end with the first result.
    pub fn relay(self, reports: Streaming<Report>) -> Replies<ProcessEvent> {
        self.permit.call.member.caller.buffers.note_relay();
        // A stream that has stalled is the caller's doing, so only the wait for the daemon has a limit.
        let next = |state: Option<(Self, Streaming<Report>)>| async move {
            let Some((mut running, mut reports)) = state else { return Ok(None) };
            let report = match timeout_at(Instant::now() + running.limit, reports.message()).await {
                Ok(Ok(report)) => Ok(report.unwrap_or_default()),
                Ok(Err(status)) => Err(running.permit.explain(status).await),
                Err(_) => Err(Reason::OutcomeUnknown.because("The sandbox did not answer in time.")),
            };
            let report = running.check(report)?;
            if let Some(Event::Started(_) | Event::Stdout(_) | Event::Stderr(_)) =
                report.event.as_ref().and_then(|event| event.event.as_ref())
            {
                return Ok(report.event.map(|event| (event, Some((running, reports)))));
            }
            Ok(Some((ProcessEvent { event: Some(Event::Result(running.settle(report).await?)) }, None)))
        };
        stream::try_unfold(Some((self, reports)), next).boxed()
    }

    async fn follow(mut self, farewell: Farewell) {
        let process_id = &self.permit.record.call;
        let outcome = async {
            if let Farewell::AbandonAfter(grace_seconds) = farewell {
                let request = || AbandonRequest { process_id: process_id.clone(), grace_seconds };
                self.permit.forward(QUICK, |daemon| async move { daemon.processes().abandon(request()).await }).await?;
            }
            let request = || WaitProcessRequest { process_id: process_id.clone(), ..WaitProcessRequest::default() };
            self.permit.forward(self.limit, |daemon| async move { daemon.processes().wait(request()).await }).await
        };
        match outcome.await {
            Ok(outcome) => drop(self.settle(outcome.report.unwrap_or_default()).await),
            Err(status) => self.permit.record_failure(&status),
        }
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        // A gateway that is ending must leave its callers' commands running.
        if let Some(farewell) = self.farewell.take().filter(|_| !self.permit.call.gateway.draining.is_cancelled()) {
            tokio::spawn(Self { permit: self.permit.clone(), limit: self.limit, farewell: None }.follow(farewell));
        }
    }
}
