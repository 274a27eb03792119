//! The way to the daemon for work that has been allowed and recorded. All that a daemon sends back is taken as hostile.

use std::{collections::BTreeSet, sync::Arc, time::Duration};

use futures::{StreamExt, TryStreamExt};
use jiff::Timestamp;
use parking_lot::Mutex;
use thimble_audit::{Kind, Record};
use thimble_model::{
    resources::SandboxApproval,
    text::{visible, with_causes},
};
use thimble_policy::Decision;
use thimble_proto::{
    Reason, Refusal, Replies, Result,
    internal::{Context, Empty},
};
use thimble_runtime::{cluster::SandboxPod, link::never_connected};
use tokio::time::{Instant, sleep, timeout};
use tonic::Status;

use super::{Call, DaemonStream, links::Daemon, standing::grants_for};
use crate::brakes::{Incident, Slot};

/// How long a call waits for a daemon that is restarting or being saved.
const MAX_WAIT: Duration = Duration::from_mins(2);
/// Longer than Kubernetes takes to report a restart. Beyond it the node may be lost, and the caller should know that
/// nothing was done before its own deadline hides that.
const MAX_UNREACHABLE: Duration = Duration::from_secs(8);
/// A verdict that is older than this when its work is sent is confirmed first.
const FRESH: Duration = Duration::from_millis(5);
/// How long Kubernetes has to say why a daemon went silent.
const DIAGNOSIS_TIMEOUT: Duration = Duration::from_secs(4);

/// The reasons that a daemon may give. With any other it could pose as the gateway, as in asking for an approval.
const DAEMON_REASONS: [Reason; 25] = [
    Reason::InvalidArgument,
    Reason::RequestIdReused,
    Reason::TooLarge,
    Reason::PolicyDenied,
    Reason::FilePermission,
    Reason::ProcessNotFound,
    Reason::FileNotFound,
    Reason::FileExists,
    Reason::NoShell,
    Reason::NoConfinement,
    Reason::NoInput,
    Reason::PortClosed,
    Reason::NotAFile,
    Reason::NotADirectory,
    Reason::DirectoryNotEmpty,
    Reason::HashMismatch,
    Reason::NoMatch,
    Reason::AmbiguousMatch,
    Reason::PatchFailed,
    Reason::TooManyAtOnce,
    Reason::BudgetSpent,
    Reason::DiskFull,
    Reason::OutcomeUnknown,
    Reason::Interrupted,
    Reason::SandboxFault,
];

/// Stands for one piece of allowed work while it lasts. Outside the pipeline it can follow that work, and start none.
pub struct Receipt {
    pub(crate) call: Call,
    /// The record of the decision.
    pub(crate) record: Record,
    context: Context,
    pod: Mutex<Arc<SandboxPod>>,
    /// When the policy judged it, until the daemon has taken it.
    judged_at: Mutex<Option<Instant>>,
    /// A checkpoint follows its end.
    may_change_files: bool,
    _slots: Vec<Slot>,
}

impl Receipt {
    pub(super) fn new(call: Call, pod: Arc<SandboxPod>, record: Record, slots: Vec<Slot>) -> Self {
        let context = Context {
            agent: call.member.agent().to_owned(),
            file_rules: call.policies.file_rules().to_json(),
            policy_version: call.policies.version(),
            ..Context::default()
        };
        Self {
            call,
            record,
            context,
            pod: Mutex::new(pod),
            judged_at: Mutex::new(None),
            may_change_files: false,
            _slots: slots,
        }
    }

    /// For work that rests on this decision.
    pub(super) fn judged(mut self, decision: &Decision) -> Self {
        self.judged_at = Mutex::new(Some(Instant::now()));
        if !self.record.approval.is_empty() {
            let rules = self.call.policies.file_rules();
            let asking = decision.files.iter().flat_map(|(operation, path)| rules.asking(*operation, path.as_ref()));
            self.context.approved_rules = asking.collect::<BTreeSet<_>>().into_iter().collect();
            self.context.approved = true;
        }
        self
    }

    /// Work that had to wait for a resume or a restore starts only if all that allowed it still stands.
    async fn confirm(&self) -> Result<()> {
        if self.judged_at.lock().is_none_or(|at| at.elapsed() < FRESH) {
            return Ok(());
        }
        let now = Box::pin(self.call.refreshed()).await?;
        let approvals = now.pipeline.catalog.approvals.find(&SandboxApproval::of_session(now.session.id()));
        let is_granted = self.record.grants.is_empty() || grants_for(&self.record.asking_rules, &approvals).is_some();
        let is_same =
            now.policies.version() == self.context.policy_version && now.session.spec.env == self.call.session.spec.env;
        if is_same && is_granted {
            return Ok(());
        }
        Err(Reason::SessionNotReady.because(
            "Nothing was done: the policy or a grant changed while the call waited for the sandbox. Call again.",
        ))
    }

    /// For a command, a restore or an undo.
    pub(super) fn changing_files(mut self) -> Self {
        self.may_change_files = true;
        self
    }

    /// For a file call that changes files. The daemon lists it in the session's history by its record.
    pub(super) fn for_file_change(mut self) -> Self {
        self.context.call.clone_from(&self.record.call);
        self.context.description = thimble_model::text::clip(&self.record.command, 1024);
        self.changing_files()
    }

    pub(super) fn for_move(mut self) -> Self {
        self.context.moving = true;
        self
    }

    pub(crate) fn pod(&self) -> Arc<SandboxPod> {
        self.pod.lock().clone()
    }

    /// Makes a call that must begin to answer within `limit`. It is made again only if it certainly had no effect.
    pub(super) async fn forward<T, F>(&self, limit: Duration, call: impl Fn(Daemon) -> F) -> Result<T>
    where
        F: Future<Output = tonic::Result<tonic::Response<T>>>,
    {
        let pipeline = &self.call.pipeline;
        let began = Instant::now();
        // Since when this very daemon has not been connected to.
        let mut unreachable_since = None;
        loop {
            let pod = self.pod();
            let tried_at = Instant::now();
            let cause = match pipeline.links.0.daemon(&pod, self.context.clone()).await {
                Ok(daemon) => {
                    self.confirm().await?;
                    let judged_at = self.judged_at.lock().take();
                    match timeout(limit, call(daemon)).await {
                        Ok(Ok(response)) => return Ok(response.into_inner()),
                        Ok(Err(status)) if is_transient(&status) => {
                            *self.judged_at.lock() = judged_at;
                            unreachable_since = never_connected(&status).then(|| unreachable_since.unwrap_or(tried_at));
                            with_causes(&status)
                        }
                        Ok(Err(status)) => return Err(self.explain(status).await),
                        Err(_) => {
                            return Err(Reason::OutcomeUnknown.because(
                                "The sandbox did not answer in time. Check what was done before repeating the call.",
                            ));
                        }
                    }
                }
                Err(refusal) if is_not_ready(refusal.reason) => refusal.message,
                Err(refusal) => return Err(refusal),
            };
            let is_unreachable = unreachable_since.is_some_and(|since| since.elapsed() > MAX_UNREACHABLE);
            if is_unreachable || began.elapsed() > MAX_WAIT {
                tracing::warn!(pod = pod.name, error = cause, "a daemon cannot be reached");
                return Err(
                    Reason::SessionNotReady.because("Nothing was done: the sandbox cannot be reached. Try again.")
                );
            }
            sleep((began.elapsed() / 4).clamp(Duration::from_millis(10), Duration::from_millis(250))).await;
            let next = self.call.await_pod().await?;
            // What was approved for one set of files is not for a pod that lost them.
            if let Some(claim) = pod.claim.as_ref().filter(|_| self.context.approved) {
                self.call.check_incarnation(&next, &claim.incarnation)?;
            }
            if next.daemon() != pod.daemon() {
                unreachable_since = None;
            }
            *self.pod.lock() = next;
        }
    }

    /// A daemon that has just been seen to take work.
    pub(super) async fn connect(&self) -> Result<Daemon> {
        self.forward(MAX_WAIT, |daemon| async move {
            daemon.clone().processes().touch(Empty {}).await.map(|_| tonic::Response::new(daemon))
        })
        .await
    }

    /// For a call whose request is a stream, and so can be made only once.
    pub(super) async fn forward_once<T, F>(&self, call: impl FnOnce(Daemon) -> F) -> Result<T>
    where
        F: Future<Output = tonic::Result<tonic::Response<T>>>,
    {
        match call(self.connect().await?).await {
            Ok(response) => Ok(response.into_inner()),
            Err(status) => Err(self.explain(status).await),
        }
    }

    /// A daemon's stream as the caller gets it. The receipt lives as long.
    pub(crate) fn relay<T: Send + 'static>(self: Arc<Self>, replies: DaemonStream<T>) -> Replies<T> {
        self.call.member.caller.buffers.note_relay();
        replies
            .0
            .or_else(move |status| {
                let receipt = self.clone();
                async move { Err(receipt.explain(status).await) }
            })
            .boxed()
    }

    /// The next message of a daemon's stream.
    pub(crate) async fn next_reply<T>(&self, replies: &mut DaemonStream<T>, limit: Duration) -> Result<Option<T>> {
        match timeout(limit, replies.0.message()).await {
            Ok(Ok(reply)) => Ok(reply),
            Ok(Err(status)) => Err(self.explain(status).await),
            Err(_) => Err(Reason::OutcomeUnknown.because("The sandbox did not answer in time.")),
        }
    }

    /// Turns a daemon's error into the caller's refusal. If the daemon went away, it finds out why.
    async fn explain(&self, status: Status) -> Refusal {
        if let Some(reason) = Reason::of(&status).filter(|reason| DAEMON_REASONS.contains(reason)) {
            return reason.because(visible(&thimble_model::text::clip(status.message(), 2000)));
        }
        if std::error::Error::source(&status).is_none()
            && !matches!(status.code(), tonic::Code::Unknown | tonic::Code::Cancelled | tonic::Code::Unavailable)
        {
            return Reason::SandboxFault
                .because(format!("The sandbox sent a reply that makes no sense ({:?}).", status.code()));
        }
        let cluster = &self.call.pipeline.catalog.cluster;
        let pod = self.pod();
        let session = &self.call.session;
        let expired_at =
            cluster.session(session.id()).map(|now| cluster.expiry(&now)).filter(|&end| end <= Timestamp::now());
        if let Some(end) = expired_at {
            return Reason::SessionExpired.because(format!(
                "The session's TTL ended at {end:.0}, which stopped this call and destroyed the files. Open the thread \
                 again for a fresh sandbox."
            ));
        }
        let find_cause = || {
            let same_pod =
                cluster.pods.get(&pod.key()).filter(|now| now.uid == pod.uid && !now.is_terminating_or_ended());
            match same_pod {
                None if cluster.session(session.id()).is_none() => Some("its session was closed".to_owned()),
                None => Some("its pod was lost or deleted".to_owned()),
                Some(now) if now.restarts > pod.restarts || !now.running => {
                    Some(format!("{}; files are intact, and all processes are gone", now.describe_restart()))
                }
                Some(_) => None,
            }
        };
        let cause = timeout(DIAGNOSIS_TIMEOUT, cluster.changes_to(session.id()).until(find_cause)).await;
        let cause = cause.unwrap_or_else(|_| "the connection to it broke".into());
        Reason::OutcomeUnknown.because(format!(
            "The sandbox went away during the call: {cause}. Check what was done before repeating it."
        ))
    }

    /// The start of the record of how the call ended.
    pub(crate) fn result_record(&self) -> Record {
        let decision = &self.record;
        let command = if decision.edited_command.is_empty() { &decision.command } else { &decision.edited_command };
        let record = Record {
            pod: self.pod().name.clone(),
            call: decision.call.clone(),
            request_id: decision.request_id.clone(),
            command: command.clone(),
            ..Record::new(Kind::Result, "")
        };
        self.call.attribute(record)
    }

    pub(crate) fn record_failure(&self, refusal: &Refusal) {
        // The daemon found that a link leads where the policy does not allow.
        let is_denial = refusal.reason == Reason::PolicyDenied;
        // The path that a redirection names may have been expanded from a variable.
        let quotes_values = is_denial && self.record.kind == Kind::Command;
        let message = if quotes_values { "A link leads where the file rules do not allow." } else { &refusal.message };
        let record = Record { error: refusal.reason.as_str().into(), message: message.into(), ..self.result_record() };
        self.call.pipeline.spool.note(record);
        if is_denial {
            self.call.note_incident(Incident::Denial);
        }
    }
}

impl Drop for Receipt {
    fn drop(&mut self) {
        if self.may_change_files && self.call.entitlements.as_ref().is_none_or(|granted| granted.keeps_history) {
            self.call.pipeline.checkpoints.note_work(self.call.session.id());
        }
    }
}

/// Whether a call to a daemon certainly had no effect, and may work in a moment.
fn is_transient(status: &Status) -> bool {
    never_connected(status) || Reason::of(status).is_some_and(is_not_ready)
}

pub(super) fn is_not_ready(reason: Reason) -> bool {
    matches!(reason, Reason::Suspending | Reason::SessionNotReady)
}
