//! Forwards what the pipeline has allowed and recorded. All that a daemon sends back is taken as hostile.

use std::{sync::Arc, time::Duration};

use futures::{StreamExt, TryStreamExt};
use parking_lot::Mutex;
use thimble_proto::{
    Reason, Replies,
    internal::{Context, Empty},
};
use tokio::time::{Instant, sleep, timeout};
use tonic::{Status, Streaming};

use super::{Call, Daemon};
use crate::{
    audit::{Kind, Record},
    cluster::Sandbox,
    gateway::brakes::Slot,
    link::never_connected,
    text::visible,
};

/// How long a call waits for a daemon that is restarting or being saved.
const PATIENCE: Duration = Duration::from_mins(2);
/// How long Kubernetes has to say why a daemon went silent.
const INQUEST: Duration = Duration::from_secs(4);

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

pub struct Permit {
    pub call: Call,
    /// The record of the decision.
    pub record: Record,
    context: Context,
    pod: Mutex<Arc<Sandbox>>,
    _slots: Vec<Slot>,
}

impl Permit {
    pub(super) fn new(call: Call, pod: Arc<Sandbox>, record: Record, approved: bool, slots: Vec<Slot>) -> Self {
        let context = Context {
            agent: call.member.agent().to_owned(),
            file_rules: call.policies.file_rules().to_json(),
            policy_version: call.policies.version(),
            approved,
            ..Context::default()
        };
        Self { call, record, context, pod: Mutex::new(pod), _slots: slots }
    }

    pub fn for_move(mut self) -> Self {
        self.context.moving = true;
        self
    }

    pub fn pod(&self) -> Arc<Sandbox> {
        self.pod.lock().clone()
    }

    /// Makes a call that must begin to answer within `limit`. It is made again only if it certainly had no effect.
    pub async fn forward<T, F>(&self, limit: Duration, call: impl Fn(Daemon) -> F) -> tonic::Result<T>
    where
        F: Future<Output = tonic::Result<tonic::Response<T>>>,
    {
        let (gateway, began) = (&self.call.gateway, Instant::now());
        loop {
            let pod = self.pod();
            let status = match gateway.daemon(&pod, self.context.clone()).await {
                Ok(daemon) => match timeout(limit, call(daemon)).await {
                    Ok(Ok(response)) => return Ok(response.into_inner()),
                    Ok(Err(status)) if is_transient(&status) => status,
                    Ok(Err(status)) => return Err(self.explain(status).await),
                    Err(_) => {
                        return Err(Reason::OutcomeUnknown.because(
                            "The sandbox did not answer in time. Check what was done before repeating the call.",
                        ));
                    }
                },
                Err(status) if is_transient(&status) => status,
                Err(status) => return Err(status),
            };
            if began.elapsed() > PATIENCE {
                tracing::warn!(pod = pod.name, error = crate::text::with_causes(&status), "a daemon cannot be reached");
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
            *self.pod.lock() = next;
        }
    }

    /// A daemon that has just been seen to take work.
    pub async fn connect(&self) -> tonic::Result<Daemon> {
        self.forward(PATIENCE, |daemon| async move {
            daemon.clone().processes().touch(Empty {}).await.map(|_| tonic::Response::new(daemon))
        })
        .await
    }

    /// For a call whose request is a stream, and so can be made only once.
    pub async fn forward_once<T, F>(&self, call: impl FnOnce(Daemon) -> F) -> tonic::Result<T>
    where
        F: Future<Output = tonic::Result<tonic::Response<T>>>,
    {
        match call(self.connect().await?).await {
            Ok(response) => Ok(response.into_inner()),
            Err(status) => Err(self.explain(status).await),
        }
    }

    /// A daemon's stream as the caller gets it. The permit lives as long.
    pub fn relay<T: Send + 'static>(self: Arc<Self>, replies: Streaming<T>) -> Replies<T> {
        replies
            .or_else(move |status| {
                let permit = self.clone();
                async move { Err(permit.explain(status).await) }
            })
            .boxed()
    }

    pub async fn explain(&self, status: Status) -> Status {
        if let Some(reason) = Reason::of(&status).filter(|reason| DAEMON_REASONS.contains(reason)) {
            return reason.because(visible(&crate::text::clip(status.message(), 2000)));
        }
        if std::error::Error::source(&status).is_none()
            && !matches!(status.code(), tonic::Code::Unknown | tonic::Code::Cancelled | tonic::Code::Unavailable)
        {
            return Reason::SandboxFault
                .because(format!("The sandbox sent a reply that makes no sense ({:?}).", status.code()));
        }
        let (cluster, pod) = (&self.call.gateway.cluster, self.pod());
        let verdict = || match cluster.pods.get(&pod.key()).filter(|now| now.uid == pod.uid && !now.is_leaving()) {
            None => Some("its pod was lost or closed".to_owned()),
            Some(now) => (now.restarts > pod.restarts || !now.running)
                .then(|| format!("{}; files are intact, and all processes are gone", now.describe_restart())),
        };
        let cause = timeout(INQUEST, cluster.kubernetes.until(verdict))
            .await
            .unwrap_or_else(|_| "the connection to it broke".into());
        Reason::OutcomeUnknown.because(format!(
            "The sandbox went away during the call: {cause}. Check what was done before repeating it."
        ))
    }

    /// The start of the record of how the call ended.
    pub fn result_record(&self) -> Record {
        let decision = &self.record;
        let record = Record {
            pod: self.pod().name.clone(),
            call: decision.call.clone(),
            request_id: decision.request_id.clone(),
            ..Record::new(Kind::Result, "")
        };
        self.call.sign(record)
    }

    pub fn record_failure(&self, status: &Status) {
        let reason = Reason::of(status);
        let record = Record {
            error: reason.map(Reason::as_str).unwrap_or_default().into(),
            message: status.message().into(),
            ..self.result_record()
        };
        self.call.gateway.spool.note(record);
        // The daemon found that a link leads where the policy does not allow.
        if reason == Some(Reason::PolicyDenied) {
            self.call.note_trouble(crate::gateway::brakes::Trouble::Denial);
        }
    }
}

fn is_transient(status: &Status) -> bool {
    never_connected(status) || matches!(Reason::of(status), Some(Reason::Suspending | Reason::SessionNotReady))
}
