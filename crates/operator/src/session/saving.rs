//! Decides when a session's files are saved: for a checkpoint, a suspension or an eviction. The gateway does the saving.

use std::time::Duration;

use jiff::Timestamp;
use thimble_model::{
    entitlements::DEFAULT_CHECKPOINT_INTERVAL,
    resources::{ApprovalState, Cause, Phase, Problem, SandboxApproval, SaveCause, Saved},
};
use thimble_proto::internal::{
    Empty, FreezeRequest, SaveRequest, SessionUid, StatusResponse, daemon_service_client::DaemonServiceClient,
};
use thimble_runtime::{cluster::SandboxPod, metrics};
use tokio::time::{Instant, timeout};

use super::Pass;

const RETRY: Duration = Duration::from_secs(3);
const MAX_RETRY: Duration = Duration::from_mins(5);
/// Keeps a tiny idle timeout from becoming a busy loop.
const MIN_PAUSE: Duration = Duration::from_millis(500);
/// Longer than any session lasts, and short enough to add to a clock.
const NEVER: Duration = Duration::from_hours(100 * 365 * 24);
const CALL_TIMEOUT: Duration = Duration::from_secs(10);
const TRANSFER_TIMEOUT: Duration = Duration::from_mins(30);

/// What the leader remembers of a session between passes. Losing it costs at most an early checkpoint.
#[derive(Default)]
pub struct Upkeep {
    pub needed_since: Option<Instant>,
    /// Why its last pod ended.
    pub fate: Option<String>,
    /// When and how long after the last failure to try again.
    retry: Option<(Instant, Duration)>,
    pod_uid: String,
    /// Until when it is known to have been in use, and when a checkpoint was last considered.
    clocks: Option<(Instant, Instant)>,
    saved_revision: String,
}

impl Upkeep {
    pub fn forget_checkpoint(&mut self) {
        self.saved_revision.clear();
    }
}

impl Pass<'_> {
    pub(super) async fn serve(&mut self, pod: &SandboxPod) -> anyhow::Result<Option<Problem>> {
        let needs_files = pod.claim.as_ref().is_some_and(|claim| claim.origin.is_some());
        let old = self.session.state();
        let is_new = old.phase != Phase::Ready || old.pod_uid.as_ref() != Some(&pod.uid);
        if is_new && needs_files {
            let mut storage = self.operator.storage.clone();
            if let Err(message) = self.transfer(storage.prepare(SessionUid { uid: self.session.id().to_owned() })).await
            {
                self.look_within(RETRY);
                return Ok(Some(Cause::RestoreFailed.because(message)));
            }
        }
        if is_new {
            self.status.filling = None;
            // The status comes first. Writing it brings the next pass.
            return Ok(None);
        }
        if let Some(cause) = self.save_that_is_due(pod).await {
            if cause != SaveCause::Checkpoint && self.status.suspending.is_none() {
                // So that a leader who takes over midway knows to look for a frozen daemon.
                self.status.suspending = Some(true);
                self.report(None, None).await?;
            }
            self.save(pod, cause).await;
        }
        Ok(None)
    }

    pub(super) async fn evacuate(&mut self, pod: &SandboxPod) -> Problem {
        if !self.is_backing_off() {
            self.save(pod, SaveCause::Eviction).await;
        }
        self.operator.queues.pods.after(pod.key(), Duration::from_millis(50));
        Cause::Starting.because(format!("Pod {} is being deleted, and its files are moving to another.", pod.name))
    }

    fn is_backing_off(&mut self) -> bool {
        let wait = self
            .upkeep(|upkeep| upkeep.retry)
            .map_or(Duration::ZERO, |(at, _)| at.saturating_duration_since(Instant::now()));
        if !wait.is_zero() {
            self.look_within(wait);
        }
        !wait.is_zero()
    }

    /// The daemon sees the calls of every gateway, so it is asked rather than having them all write down activity.
    async fn save_that_is_due(&mut self, pod: &SandboxPod) -> Option<SaveCause> {
        let is_new_request =
            self.session.spec.suspended && self.session.state().observed_generation != self.session.metadata.generation;
        if !is_new_request && self.is_backing_off() {
            return None;
        }
        if self.session.spec.suspended {
            return Some(SaveCause::Request);
        }
        // Without its template a session could not resume, so it is not suspended. Its files are still saved.
        let terms = self.terms.as_ref().ok();
        let idle_timeout = terms.map_or(NEVER, |terms| terms.idle_timeout);
        let interval = terms.map_or(DEFAULT_CHECKPOINT_INTERVAL, |terms| terms.checkpoint_interval);
        let has_failed = self.save_problem.as_ref().is_some_and(|problem| problem.cause == Cause::SaveFailed);
        let now = Instant::now();
        let (mut used_until, mut checked_at) = self.upkeep(|upkeep| {
            if upkeep.pod_uid != pod.uid {
                *upkeep = Upkeep { pod_uid: pod.uid.clone(), ..Upkeep::default() };
            }
            // Spread out, so that a new leader does not call on every pod at once.
            *upkeep
                .clocks
                .get_or_insert((now, now.checked_sub(interval.mul_f64(rand::random_range(0.0..0.5))).unwrap_or(now)))
        });
        let mut due = None;
        if self.status.suspending.is_some()
            || has_failed
            || now >= (used_until + idle_timeout).min(checked_at + interval)
        {
            let Some(daemon) = self.ask_daemon(pod).await else {
                self.back_off("The operator cannot reach the sandbox to save its files.");
                return None;
            };
            let idle_for = Duration::try_from_secs_f64(daemon.idle_seconds).unwrap_or_default();
            used_until = if self.awaits_approval() {
                now
            } else {
                used_until.max(now.checked_sub(idle_for).unwrap_or(used_until))
            };
            if daemon.frozen || now >= used_until + idle_timeout {
                return Some(SaveCause::Idle);
            }
            self.status.suspending = None;
            let is_durable = self.status.durable.is_some();
            let is_changed = self.upkeep(|upkeep| {
                let is_due = now >= checked_at + interval || has_failed;
                checked_at = if is_due { now } else { checked_at };
                upkeep.clocks = Some((used_until, checked_at));
                let was = if is_due {
                    std::mem::replace(&mut upkeep.saved_revision, daemon.revision.clone())
                } else {
                    daemon.revision.clone()
                };
                was != daemon.revision
            });
            // An empty revision means that nothing has touched the files since the pod got them.
            due = (is_changed && !is_durable && !daemon.revision.is_empty()).then_some(SaveCause::Checkpoint);
            if has_failed && due.is_none() {
                self.save_problem = None;
                self.upkeep(|upkeep| upkeep.retry = None);
            }
        }
        let next = (used_until + idle_timeout).min(checked_at + interval);
        self.look_within(next.saturating_duration_since(now).max(MIN_PAUSE));
        due
    }

    fn awaits_approval(&self) -> bool {
        let approvals = self.operator.approvals.find(&SandboxApproval::of_session(self.session.id()));
        approvals.iter().any(|approval| approval.state(Timestamp::now()) == ApprovalState::Pending)
    }

    fn daemon(&self, pod: &SandboxPod) -> Option<DaemonServiceClient<tonic::transport::Channel>> {
        Some(DaemonServiceClient::new(self.operator.dialer.inspected(pod.daemon()?)))
    }

    async fn ask_daemon(&self, pod: &SandboxPod) -> Option<StatusResponse> {
        let ask = async {
            let _turn = self.operator.questions.acquire().await;
            self.daemon(pod)?.status(Empty {}).await.ok()
        };
        Some(timeout(CALL_TIMEOUT, ask).await.ok()??.into_inner())
    }

    async fn await_eviction(&self, pod: &SandboxPod) {
        while self.operator.cluster.pods.get(&pod.key()).is_some_and(|now| !now.is_leaving()) {
            tokio::time::sleep(MIN_PAUSE).await;
        }
    }

    /// Gives up at the TTL, which nothing may delay.
    async fn transfer<T>(&self, call: impl Future<Output = tonic::Result<tonic::Response<T>>>) -> Result<T, String> {
        let left = self
            .status
            .expires_at
            .and_then(|end| end.duration_since(Timestamp::now()).try_into().ok())
            .unwrap_or(Duration::ZERO);
        // No other pass runs for the session meanwhile, and egress that is taken back cannot wait.
        let keep_granting = async {
            loop {
                tokio::time::sleep(Duration::from_millis(500)).await;
                let _ = self.grant_egress().await;
            }
        };
        let outcome = tokio::select! {
            outcome = timeout(TRANSFER_TIMEOUT.min(left), call) => outcome.map_err(|_| "The transfer timed out.")?,
            never = keep_granting => never,
        };
        outcome.map(tonic::Response::into_inner).map_err(|status| status.message().to_owned())
    }

    async fn save(&mut self, pod: &SandboxPod, cause: SaveCause) {
        let idle_timeout = self.terms.as_ref().map_or(Duration::ZERO, |terms| terms.idle_timeout);
        let freeze = match cause {
            SaveCause::Checkpoint => None,
            SaveCause::Idle => Some(FreezeRequest { idle_seconds: idle_timeout.as_secs_f64() }),
            SaveCause::Request | SaveCause::Eviction => Some(FreezeRequest::default()),
        };
        let request = SaveRequest { session_uid: self.session.id().to_owned(), pod_uid: pod.uid.clone(), freeze };
        let (mut storage, at) = (self.operator.storage.clone(), Timestamp::now());
        let transfer = self.transfer(async {
            // An evicted pod cannot wait its turn.
            let _turn = tokio::select! {
                turn = self.operator.saves.acquire() => Some(turn),
                () = self.await_eviction(pod) => None,
            };
            storage.save(request).await
        });
        let outcome = tokio::select! {
            biased;
            // The grace period is for the final save.
            () = self.await_eviction(pod), if cause == SaveCause::Checkpoint => return,
            outcome = transfer => outcome,
        };
        metrics::SAVES
            .with_label_values(&[format!("{cause:?}").as_str(), if outcome.is_ok() { "ok" } else { "error" }])
            .inc();
        match outcome {
            Ok(reply) => {
                self.upkeep(|upkeep| upkeep.retry = None);
                self.status.suspending = None;
                if reply.saved {
                    let stopped_processes = reply.stopped_processes.try_into().unwrap_or(i32::MAX);
                    let left_out = Some(reply.left_out).filter(|paths| !paths.is_empty());
                    self.save_problem = left_out.as_ref().map(|paths| {
                        Cause::SaveIncomplete.because(format!("The last save left out what cannot be read: {paths}."))
                    });
                    let pod_uid = pod.uid.clone();
                    self.status.saved =
                        Some(Saved { archive: reply.archive, at, pod_uid, cause, stopped_processes, left_out });
                }
            }
            Err(message) => {
                // If saving fails, the pod stays and goes on working.
                if let Some(mut daemon) = self.daemon(pod).filter(|_| freeze.is_some())
                    && matches!(timeout(CALL_TIMEOUT, daemon.thaw(Empty {})).await, Ok(Ok(_)))
                {
                    self.status.suspending = None;
                }
                self.back_off(&message);
            }
        }
    }

    fn back_off(&mut self, failure: &str) {
        self.save_problem = Some(Cause::SaveFailed.because(failure));
        let is_urgent = self.status.suspending.is_some()
            || self.session.spec.suspended
            || self.operator.cluster.pod_of(&self.session).is_some_and(|pod| pod.is_leaving());
        let delay = self.upkeep(|upkeep| {
            let delay = upkeep.retry.filter(|_| !is_urgent).map_or(RETRY, |(_, last)| (last * 2).min(MAX_RETRY));
            upkeep.retry = Some((Instant::now() + delay, delay));
            upkeep.forget_checkpoint();
            delay
        });
        self.look_within(delay);
    }
}
