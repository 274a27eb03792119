//! The state of one reconcile of one session.

use std::{sync::Arc, time::Duration};

use thimble_model::{
    entitlements::Entitlements,
    resources::{Problem, SandboxSession, SandboxSessionStatus},
};
use thimble_runtime::cluster::SandboxPod;

use super::memory::{Memories, Memory};

pub struct Pass<'a> {
    /// The session as it was last read or written.
    pub session: Arc<SandboxSession>,
    /// An error if its tenant or template is missing or unusable.
    pub entitlements: Result<Entitlements, Problem>,
    /// The status to be written.
    pub status: SandboxSessionStatus,
    /// What the status's `Saved` condition will say.
    pub save_problem: Option<Problem>,
    pub requeue_after: Duration,
    pub memories: &'a Memories,
}

impl Pass<'_> {
    pub fn requeue_within(&mut self, delay: Duration) {
        self.requeue_after = self.requeue_after.min(delay);
    }

    pub fn with_memory<T>(&self, access: impl FnOnce(&mut Memory) -> T) -> T {
        self.memories.with(self.session.id(), access)
    }

    /// Copies into the status what the session's pod and its claim say.
    pub fn observe_pod(&mut self, pod: Option<&SandboxPod>) {
        self.status.pod_name = pod.map(|pod| pod.name.clone());
        let Some(pod) = pod else { return };
        let Some(claim) = &pod.claim else { return };
        self.status.template = Some(pod.template.clone());
        if pod.is_terminating_or_ended()
            && let Some(message) = &pod.end_message
        {
            self.with_memory(|memory| memory.pod_end_message = Some(message.clone()));
        }
        // Commands may have run in a pod from its inspection on, so that is when it becomes the holder of the files.
        if pod.inspection.is_some() && self.status.pod_uid.as_ref() != Some(&pod.uid) {
            self.status.pod_uid = Some(pod.uid.clone());
            self.status.image = Some(claim.image.clone());
            self.status.incarnation = Some(claim.incarnation.clone());
            self.status.durable = claim.durable.then_some(true);
            self.status.loss = claim.loss.clone().or(self.status.loss.take());
            self.status.notices = Some(claim.notices()).filter(|notices| !notices.is_empty());
            self.status.filling = (claim.durable && claim.origin.is_some()).then_some(true);
            self.status.suspending = None;
            self.save_problem = None;
        }
    }
}
