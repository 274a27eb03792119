//! Decides which reconcilers a change in the caches concerns, and adds keys to their queues.

use std::{sync::Arc, time::Duration};

use kube::ResourceExt;
use thimble_audit::{AuditSender, Record};
use thimble_model::resources::{Phase, SandboxApproval, SandboxSession, SandboxTemplate, SandboxTenant};
use thimble_runtime::cluster::{Cache, Cached, Change, Cluster, CompiledPolicy, Key, SandboxPod};
use tokio::time::Instant;

use crate::{
    admission::Ledger, inspector::Findings, network_policies::ManagedPolicy, nodes::NodeHealth, queue::Queue,
    session::Memories,
};

/// A pool is not refilled at once, because the new pod's start would compete with the first command of the session
/// that has just taken a warm one.
const REFILL_DELAY: Duration = Duration::from_millis(100);
/// Changes to a tenant's pods within this time lead to one write of its status.
const TENANT_STATUS_DELAY: Duration = Duration::from_secs(1);

#[derive(Clone, Default)]
pub struct Queues {
    pub sessions: Queue,
    pub pods: Queue,
    /// Keyed by template.
    pub pools: Queue,
    pub tenants: Queue,
    pub policies: Queue,
    pub approvals: Queue,
    /// Keyed by namespace, with an empty name.
    pub namespaces: Queue,
    pub nodes: Queue,
}

/// Besides queueing keys, it drops what the leader holds in memory for a session or pod that is gone.
pub struct Router {
    pub cluster: Arc<Cluster>,
    pub queues: Queues,
    pub ledger: Arc<Ledger>,
    pub findings: Arc<Findings>,
    pub memories: Arc<Memories>,
    pub audit: AuditSender,
}

impl Router {
    /// Starts routing changes. Every object that is already cached is routed as if it were new.
    pub fn subscribe(
        self: &Arc<Self>,
        command_policies: &Cache<CompiledPolicy>,
        approvals: &Cache<SandboxApproval>,
        network_policies: &Cache<ManagedPolicy>,
        nodes: &Cache<NodeHealth>,
    ) {
        self.route(&self.cluster.sessions, Self::session_changed);
        self.route(&self.cluster.pods, Self::pod_changed);
        self.route(&self.cluster.templates, Self::template_changed);
        self.route(&self.cluster.tenants, Self::tenant_changed);
        self.route(command_policies, Self::command_policy_changed);
        self.route(approvals, Self::approval_changed);
        self.route(network_policies, Self::network_policy_changed);
        self.route(nodes, Self::node_changed);
    }

    fn route<T: Cached>(self: &Arc<Self>, cache: &Cache<T>, handle: fn(&Self, &Change<'_, T>)) {
        // The router holds the caches, so a strong reference back would keep both alive after the term.
        let router = Arc::downgrade(self);
        cache.on_change(move |change| {
            if let Some(router) = router.upgrade() {
                handle(&router, change);
            }
        });
        for key in cache.keys() {
            handle(self, &Change { key: &key, old: None, new: cache.get(&key).as_deref() });
        }
    }

    fn session_changed(&self, change: &Change<'_, SandboxSession>) {
        self.queues.sessions.add(change.key.clone());
        let Some(old) = change.old else { return };
        let is_gone = change.gone().is_some();
        let new_phase = change.new.map(|new| new.state().phase);
        if is_gone {
            self.memories.forget(old.id());
            self.ledger.release(old.id());
            self.audit.send(Record::lifecycle(old, "closed", ""));
            for pod in self.cluster.pods.find(&SandboxPod::of_session(old.id())) {
                self.queues.pods.add(pod.key());
            }
        }
        let frees_quota = is_gone || new_phase == Some(Phase::Expired);
        if frees_quota && let Ok(account) = self.cluster.tenant(&old.spec.tenant) {
            self.ledger.wake_waiting(&account.name_any());
        }
        let may_free_thread = is_gone || new_phase.is_some_and(|phase| phase != old.state().phase);
        if may_free_thread {
            for session in self.cluster.sessions.find(&old.thread_index_term()) {
                self.queues.sessions.add(Key::of(&session.metadata));
            }
        }
    }

    fn pod_changed(&self, change: &Change<'_, SandboxPod>) {
        self.queues.pods.add(change.key.clone());
        self.findings.pod_changed(change, Instant::now());
        for pod in change.both() {
            match &pod.claim {
                Some(claim) => {
                    self.queues.sessions.add(Key::new(&pod.namespace, &claim.session));
                    self.queues.tenants.add_after(Key::new("", &claim.account), TENANT_STATUS_DELAY);
                }
                None => self.queues.pools.add_after(Key::new(&pod.namespace, &pod.template), REFILL_DELAY),
            }
        }
        let frees_quota = change.new.is_none_or(SandboxPod::is_terminating_or_ended);
        if frees_quota && let Some(claim) = change.old.and_then(|old| old.claim.as_ref()) {
            self.ledger.wake_waiting(&claim.account);
        }
    }

    fn template_changed(&self, change: &Change<'_, SandboxTemplate>) {
        let Key(_, name) = change.key;
        self.queues.pools.add(change.key.clone());
        if change.old.map(|old| &old.spec) != change.new.map(|new| &new.spec) {
            // A session whose status names no template yet may be waiting for this one.
            self.queue_sessions(|session| session.state().template.as_ref().is_none_or(|own| own == name));
        }
        let is_created_or_deleted = change.old.is_none() || change.new.is_none();
        if is_created_or_deleted {
            for tenant in self.cluster.tenants.all() {
                if tenant.spec.templates.contains(name) {
                    self.queues.tenants.add(Key::of(&tenant.metadata));
                }
            }
        }
    }

    fn tenant_changed(&self, change: &Change<'_, SandboxTenant>) {
        self.queues.tenants.add(change.key.clone());
        if change.old.map(|old| &old.spec) != change.new.map(|new| &new.spec) {
            for id in change.both().flat_map(SandboxTenant::ids) {
                self.tenant_id_changed(&id);
            }
        }
    }

    /// The id may be a pattern that ends in `*`.
    fn tenant_id_changed(&self, id: &str) {
        for tenant in self.cluster.tenants.find(&SandboxTenant::with_id(id)) {
            self.queues.tenants.add(Key::of(&tenant.metadata));
        }
        if let Some(prefix) = id.strip_suffix('*') {
            self.queue_sessions(|session| session.spec.tenant.starts_with(prefix));
        } else {
            for session in self.cluster.sessions.find(&SandboxSession::of_tenant(id)) {
                self.queues.sessions.add(Key::of(&session.metadata));
            }
        }
    }

    fn command_policy_changed(&self, change: &Change<'_, CompiledPolicy>) {
        self.queues.policies.add(change.key.clone());
        // Templates and sessions report only whether the policy exists, and its error if it does not compile.
        if let Some(old) = change.old
            && let Some(new) = change.new
            && old.policy.as_ref().err() == new.policy.as_ref().err()
        {
            return;
        }
        let Key(namespace, name) = change.key;
        let mut templates = self.cluster.templates.all();
        templates.retain(|template| template.spec.policy == *name && template.namespace().as_ref() == Some(namespace));
        for template in &templates {
            self.queues.pools.add(Key::of(&template.metadata));
        }
        self.queue_sessions(|session| {
            templates.iter().any(|template| template.metadata.name == session.state().template)
                || session.spec.restrict.iter().any(|restriction| **restriction == **name)
        });
    }

    fn approval_changed(&self, change: &Change<'_, SandboxApproval>) {
        self.queues.approvals.add(change.key.clone());
    }

    fn network_policy_changed(&self, change: &Change<'_, ManagedPolicy>) {
        let Key(namespace, _) = change.key;
        match change.both().find_map(|policy| policy.session.as_ref()) {
            Some(session) => self.queues.sessions.add(Key::new(namespace, session)),
            None => self.queues.namespaces.add(Key::new(namespace, "")),
        }
    }

    fn node_changed(&self, change: &Change<'_, NodeHealth>) {
        if change.old != change.new {
            self.queues.nodes.add(change.key.clone());
        }
    }

    fn queue_sessions(&self, is_concerned: impl Fn(&SandboxSession) -> bool) {
        for session in self.cluster.sessions.all() {
            if is_concerned(&session) {
                self.queues.sessions.add(Key::of(&session.metadata));
            }
        }
    }
}
