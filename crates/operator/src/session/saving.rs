//! Has a session's files restored into a new pod, and saved for a checkpoint, a suspension or an eviction. The gateway
//! moves the files, and `schedule` says when.

use std::{sync::Arc, time::Duration};

use jiff::Timestamp;
use thimble_model::resources::{ApprovalState, Cause, Phase, Problem, SandboxApproval, SaveCause, Saved};
use thimble_proto::internal::{
    Empty, FreezeRequest, SaveRequest, SaveResponse, SessionUid, StatusResponse,
    daemon_service_client::DaemonServiceClient, storage_service_client::StorageServiceClient,
};
use thimble_runtime::{
    cluster::{ApiError, Cache, Cluster, SandboxPod},
    link::Dialer,
    metrics,
};
use tokio::{
    sync::Semaphore,
    time::{Instant, sleep, timeout},
};
use tonic::transport::Channel;

use super::{
    backup,
    egress::EgressWriter,
    pass::Pass,
    schedule::{Intervals, Observation, Retry, Schedule},
    status::StatusWriter,
};
use crate::queue::Queue;

const RESTORE_RETRY: Duration = Duration::from_secs(3);
/// Keeps a tiny idle timeout from becoming a busy loop.
const MIN_CHECK_INTERVAL: Duration = Duration::from_millis(500);
/// How often a pass that waits for a transfer looks for an eviction, and for changes to the session's egress rules.
const POLL_INTERVAL: Duration = Duration::from_millis(500);
/// Gives the status time to record an evicted pod's final save before the inspector looks at the pod again.
const SHUTDOWN_DELAY: Duration = Duration::from_millis(50);
const DAEMON_TIMEOUT: Duration = Duration::from_secs(10);
const TRANSFER_TIMEOUT: Duration = Duration::from_mins(30);

pub struct Saver {
    pub cluster: Arc<Cluster>,
    pub approvals: Arc<Cache<SandboxApproval>>,
    pub dialer: Dialer,
    pub storage: StorageServiceClient<Channel>,
    pub egress: EgressWriter,
    pub status: StatusWriter,
    pub pod_queue: Queue,
    /// Limits the status calls to daemons that are under way at once.
    pub daemon_calls: Semaphore,
    /// Limits the saves that are under way at once.
    pub saves: Semaphore,
}

impl Saver {
    /// For a session whose pod is usable. Returns why the session is not ready, if it is not.
    pub(super) async fn serve(&self, pass: &mut Pass<'_>, pod: &SandboxPod) -> Result<Option<Problem>, ApiError> {
        let written = pass.session.state();
        let is_reported_ready = written.phase == Phase::Ready && written.pod_uid.as_ref() == Some(&pod.uid);
        if !is_reported_ready {
            // Nothing is saved before the status says Ready. Writing it queues the next pass.
            return Ok(self.restore(pass, pod).await.err());
        }
        if let Some(cause) = self.due_save(pass, pod).await {
            if cause != SaveCause::Checkpoint && pass.status.suspending.is_none() {
                // Written first, so that a leader who takes over midway knows to look for a frozen daemon.
                pass.status.suspending = Some(true);
                self.status.write(pass, None, None).await?;
            }
            self.save(pass, pod, cause).await;
        }
        Ok(None)
    }

    /// For a session whose pod is being deleted and has unsaved files. Returns why the session is not ready.
    pub(super) async fn evacuate(&self, pass: &mut Pass<'_>, pod: &SandboxPod) -> Problem {
        match backoff_left(pass) {
            Some(wait) => pass.requeue_within(wait),
            None => self.save(pass, pod, SaveCause::Eviction).await,
        }
        self.pod_queue.add_after(pod.key(), SHUTDOWN_DELAY);
        Cause::Starting.because(format!("Pod {} is being deleted, and its files are moving to another.", pod.name))
    }

    /// Has the gateway give the session the archives of its earlier UID. Returns why the session is not ready.
    pub(super) async fn inherit(&self, pass: &mut Pass<'_>) -> Problem {
        let wants_volume = match &pass.entitlements {
            Ok(entitlements) => entitlements.template.spec.workspace.volume_claim.is_some(),
            // Its tenant and template may be restored after it.
            Err(problem) => return problem.clone(),
        };
        let mut storage = self.storage.clone();
        let request = SessionUid { uid: pass.session.id().to_owned() };
        let _permit = self.saves.acquire().await;
        match self.transfer(pass, storage.inherit(request)).await {
            Ok(found) => {
                backup::inherit(&mut pass.status, &pass.session, found, wants_volume);
                Cause::Starting.because("It has been restored from a backup.")
            }
            Err(message) => {
                pass.requeue_within(RESTORE_RETRY);
                Cause::RestoreFailed.because(message)
            }
        }
    }

    /// Has the gateway put in the pod the archive or snapshot that its claim names, if any.
    async fn restore(&self, pass: &mut Pass<'_>, pod: &SandboxPod) -> Result<(), Problem> {
        if pod.claim.as_ref().is_some_and(|claim| claim.origin.is_some()) {
            let mut storage = self.storage.clone();
            let request = SessionUid { uid: pass.session.id().to_owned() };
            if let Err(message) = self.transfer(pass, storage.prepare(request)).await {
                pass.requeue_within(RESTORE_RETRY);
                return Err(Cause::RestoreFailed.because(message));
            }
        }
        pass.status.filling = None;
        Ok(())
    }

    async fn due_save(&self, pass: &mut Pass<'_>, pod: &SandboxPod) -> Option<SaveCause> {
        let is_requested = pass.session.spec.suspended;
        let is_spec_new = pass.session.state().observed_generation != pass.session.metadata.generation;
        // A new request to suspend is tried at once, even if earlier saves have failed.
        // So is a checkpoint that a gateway asks for.
        let is_checkpoint_due = pass.status.checkpoint_due.take().is_some();
        let skips_backoff = is_requested && is_spec_new || is_checkpoint_due;
        if !skips_backoff && let Some(wait) = backoff_left(pass) {
            pass.requeue_within(wait);
            return None;
        }
        if is_requested {
            return Some(SaveCause::Request);
        }
        let scheduled = self.scheduled_save(pass, pod).await;
        scheduled.or(is_checkpoint_due.then_some(SaveCause::Checkpoint))
    }

    /// The daemon sees the calls of every gateway, so it is asked about activity, and no gateway has to record any.
    async fn scheduled_save(&self, pass: &mut Pass<'_>, pod: &SandboxPod) -> Option<SaveCause> {
        let intervals = Intervals::of(pass.entitlements.as_ref().ok());
        let last_save_failed = pass.save_problem.as_ref().is_some_and(|problem| problem.cause == Cause::SaveFailed);
        let now = Instant::now();
        let new_schedule = || {
            // Random, so that a new leader does not checkpoint every pod at once.
            let head_start = intervals.checkpoint.mul_f64(rand::random_range(0.0..0.5));
            Schedule::new(&pod.uid, head_start, now)
        };
        let mut schedule = pass.with_memory(|memory| memory.schedule_of(&pod.uid, new_schedule));
        let mut due = None;
        if pass.status.suspending.is_some() || last_save_failed || now >= schedule.next_check(intervals) {
            let Some(daemon) = self.daemon_status(pod).await else {
                self.back_off(pass, "The operator cannot reach the sandbox to save its files.");
                return None;
            };
            let observation =
                Observation { daemon, awaits_approval: self.awaits_approval(pass.session.id()), last_save_failed };
            due = schedule.advance(intervals, &observation, now);
            if due == Some(SaveCause::Idle) {
                return due;
            }
            pass.status.suspending = None;
            pass.with_memory(|memory| memory.schedule = Some(schedule.clone()));
            if last_save_failed && due.is_none() {
                // Nothing needs saving any more, so the failure is over.
                pass.save_problem = None;
                pass.with_memory(|memory| memory.retry = None);
            }
        }
        let until_next_check = schedule.next_check(intervals).saturating_duration_since(now);
        pass.requeue_within(until_next_check.max(MIN_CHECK_INTERVAL));
        due
    }

    async fn save(&self, pass: &mut Pass<'_>, pod: &SandboxPod, cause: SaveCause) {
        let idle_timeout = pass.entitlements.as_ref().map_or(Duration::ZERO, |granted| granted.idle_timeout);
        let freeze = match cause {
            SaveCause::Checkpoint => None,
            SaveCause::Idle => Some(FreezeRequest { idle_seconds: idle_timeout.as_secs_f64() }),
            SaveCause::Request | SaveCause::Eviction => Some(FreezeRequest::default()),
        };
        let request = SaveRequest { session_uid: pass.session.id().to_owned(), pod_uid: pod.uid.clone(), freeze };
        let mut storage = self.storage.clone();
        let started_at = Timestamp::now();
        let call = async {
            // An evicted pod has only its grace period, so it does not wait for a permit.
            let _permit = tokio::select! {
                permit = self.saves.acquire() => Some(permit),
                () = self.wait_for_eviction(pod) => None,
            };
            storage.save(request).await
        };
        let result = tokio::select! {
            biased;
            // An eviction cancels a checkpoint, which leaves the grace period for the final save.
            () = self.wait_for_eviction(pod), if cause == SaveCause::Checkpoint => return,
            result = self.transfer(pass, call) => result,
        };
        let outcome = if result.is_ok() { "ok" } else { "error" };
        metrics::SAVES.with_label_values(&[format!("{cause:?}").as_str(), outcome]).inc();
        match result {
            Ok(reply) => {
                let latest = self.cluster.session(pass.session.id()).and_then(|session| session.state().saved.clone());
                record_save(pass, pod, cause, started_at, reply, latest.as_ref());
            }
            // The files are safe on their volume, and only their history has a gap.
            Err(_) if cause == SaveCause::Checkpoint && pass.status.durable.is_some() => {}
            Err(message) => {
                // The pod stays, and must go on working.
                if freeze.is_some() && self.thaw(pod).await {
                    pass.status.suspending = None;
                }
                self.back_off(pass, &message);
            }
        }
    }

    /// Awaits a call to the gateway that moves files. It gives up at the session's TTL, which nothing may delay.
    async fn transfer<T>(
        &self,
        pass: &Pass<'_>,
        call: impl Future<Output = tonic::Result<tonic::Response<T>>>,
    ) -> Result<T, String> {
        let time_until = |end: Timestamp| Duration::try_from(end.duration_since(Timestamp::now())).ok();
        let ttl_left = pass.status.expires_at.and_then(time_until).unwrap_or(Duration::ZERO);
        // No other pass runs for the session meanwhile, and egress that is revoked must not stay open until the end.
        let keep_writing_egress = async {
            loop {
                sleep(POLL_INTERVAL).await;
                let _ = self.egress.write(pass).await;
            }
        };
        let result = tokio::select! {
            result = timeout(TRANSFER_TIMEOUT.min(ttl_left), call) => result.map_err(|_| "The transfer timed out.")?,
            never = keep_writing_egress => never,
        };
        result.map(tonic::Response::into_inner).map_err(|status| status.message().to_owned())
    }

    fn back_off(&self, pass: &mut Pass<'_>, failure: &str) {
        pass.save_problem = Some(Cause::SaveFailed.because(failure));
        let is_urgent = pass.status.suspending.is_some()
            || pass.session.spec.suspended
            || self.cluster.pod_of(&pass.session).is_some_and(|pod| pod.is_terminating_or_ended());
        let delay = pass.with_memory(|memory| {
            let retry = Retry::after_failure(memory.retry, is_urgent, Instant::now());
            memory.retry = Some(retry);
            memory.forget_checkpoint();
            retry.delay
        });
        pass.requeue_within(delay);
    }

    fn awaits_approval(&self, session_uid: &str) -> bool {
        let approvals = self.approvals.find(&SandboxApproval::of_session(session_uid));
        approvals.iter().any(|approval| approval.state(Timestamp::now()) == ApprovalState::Pending)
    }

    /// Returns once the pod is being deleted, has ended or is gone.
    async fn wait_for_eviction(&self, pod: &SandboxPod) {
        while self.cluster.pods.get(&pod.key()).is_some_and(|current| !current.is_terminating_or_ended()) {
            sleep(POLL_INTERVAL).await;
        }
    }

    fn daemon_client(&self, pod: &SandboxPod) -> Option<DaemonServiceClient<Channel>> {
        Some(DaemonServiceClient::new(self.dialer.inspected(pod.daemon()?)))
    }

    async fn daemon_status(&self, pod: &SandboxPod) -> Option<StatusResponse> {
        let call = async {
            let _permit = self.daemon_calls.acquire().await;
            self.daemon_client(pod)?.status(Empty {}).await.ok()
        };
        let reply = timeout(DAEMON_TIMEOUT, call).await.ok().flatten()?;
        Some(reply.into_inner())
    }

    /// Returns whether the daemon confirmed it.
    async fn thaw(&self, pod: &SandboxPod) -> bool {
        let Some(mut daemon) = self.daemon_client(pod) else { return false };
        matches!(timeout(DAEMON_TIMEOUT, daemon.thaw(Empty {})).await, Ok(Ok(_)))
    }
}

/// How long it is until a failed save may be retried, if that is still to come.
fn backoff_left(pass: &Pass<'_>) -> Option<Duration> {
    let retry = pass.with_memory(|memory| memory.retry)?;
    let wait = retry.at.saturating_duration_since(Instant::now());
    (!wait.is_zero()).then_some(wait)
}

/// `latest` is what the status says by now.
fn record_save(
    pass: &mut Pass<'_>,
    pod: &SandboxPod,
    cause: SaveCause,
    started_at: Timestamp,
    reply: SaveResponse,
    latest: Option<&Saved>,
) {
    pass.with_memory(|memory| memory.retry = None);
    pass.status.suspending = None;
    if !reply.saved {
        // The sandbox was not idle after all.
        return;
    }
    let left_out = Some(reply.left_out).filter(|paths| !paths.is_empty());
    pass.save_problem = left_out
        .as_ref()
        .map(|paths| Cause::SaveIncomplete.because(format!("The last save left out what cannot be read: {paths}.")));
    let is_news = !reply.archive.is_empty() && latest.is_none_or(|latest| latest.archive < reply.archive);
    if cause == SaveCause::Checkpoint && !is_news {
        return;
    }
    pass.status.saved = Some(Saved {
        archive: reply.archive,
        at: started_at,
        pod_uid: pod.uid.clone(),
        cause,
        stopped_processes: reply.stopped_processes.try_into().unwrap_or(i32::MAX),
        left_out,
    });
}
