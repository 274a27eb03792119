//! Which changes concern which reconciler.

use std::{sync::Arc, time::Duration};

use kube::ResourceExt;
use thimble_model::resources::{self, SandboxSession};
use thimble_runtime::cluster::{self, Cache, CompiledPolicy, Key, SandboxPod};

use super::{Operator, queue::Queue};

/// A new pod's start would compete with the first command of the session that took the last.
const REFILL_DELAY: Duration = Duration::from_millis(100);
const STATUS_DELAY: Duration = Duration::from_secs(1);

#[derive(Clone, Default)]
pub struct Queues {
    pub sessions: Queue,
    pub pods: Queue,
    pub pools: Queue,
    pub tenants: Queue,
    pub policies: Queue,
    pub approvals: Queue,
    pub namespaces: Queue,
}

impl Operator {
    /// Also gives each reconciler a first look at everything.
    pub(super) fn route_changes(self: &Arc<Self>) {
        fn route<T: cluster::Cached>(
            operator: &Arc<Operator>,
            cache: &Cache<T>,
            handle: fn(&Operator, &cluster::Change<'_, T>),
        ) {
            let weak = Arc::downgrade(operator);
            cache.on_change(move |change| drop(weak.upgrade().inspect(|operator| handle(operator, change))));
            for key in cache.keys() {
                handle(operator, &cluster::Change { key: &key, old: None, new: cache.get(&key).as_deref() });
            }
        }
        route(self, &self.cluster.sessions, Self::session_changed);
        route(self, &self.cluster.pods, Self::pod_changed);
        route(self, &self.cluster.templates, |operator, change| {
            operator.queues.pools.now(change.key.clone());
            if change.old.map(|old| &old.spec) != change.new.map(|new| &new.spec) {
                operator.revisit_sessions(|session| {
                    session.state().template.as_ref().is_none_or(|name| *name == change.key.1)
                });
            }
            if change.old.is_none() || change.new.is_none() {
                let tenants = operator.cluster.tenants.all();
                for tenant in tenants.iter().filter(|tenant| tenant.spec.templates.contains(&change.key.1)) {
                    operator.queues.tenants.now(Key::of(&tenant.metadata));
                }
            }
        });
        route(self, &self.cluster.tenants, |operator, change| {
            operator.queues.tenants.now(change.key.clone());
            if change.old.map(|old| &old.spec) != change.new.map(|new| &new.spec) {
                for id in change.both().flat_map(resources::SandboxTenant::ids) {
                    operator.tenant_id_changed(&id);
                }
            }
        });
        route(self, &self.command_policies, Self::policy_changed);
        route(self, &self.approvals, |operator, change| operator.queues.approvals.now(change.key.clone()));
        route(self, &self.network_policies, |operator, change| {
            match change.both().find_map(|policy| policy.session.as_ref()) {
                Some(session) => operator.queues.sessions.now(Key::new(&change.key.0, session)),
                None => operator.queues.namespaces.now(Key::new(&change.key.0, "")),
            }
        });
    }

    fn session_changed(&self, change: &cluster::Change<'_, SandboxSession>) {
        self.queues.sessions.now(change.key.clone());
        let Some(old) = change.old else { return };
        let is_gone = change.gone().is_some();
        if is_gone {
            self.upkeep.lock().remove(old.id());
            self.ledger.release(old.id());
            self.audit_lifecycle(old, "closed", "");
            for pod in self.cluster.pods.find(&SandboxPod::of_session(old.id())) {
                self.queues.pods.now(pod.key());
            }
        }
        if (is_gone || change.new.is_some_and(|new| new.state().phase == resources::Phase::Expired))
            && let Ok(account) = self.cluster.tenant(&old.spec.tenant)
        {
            self.wake_waiting(&account.name_any());
        }
        if is_gone || change.new.is_some_and(|new| new.state().phase != old.state().phase) {
            for rival in self.cluster.sessions.find(&old.of_same_thread()) {
                self.queues.sessions.now(Key::of(&rival.metadata));
            }
        }
    }

    fn policy_changed(&self, change: &cluster::Change<'_, CompiledPolicy>) {
        self.queues.policies.now(change.key.clone());
        let [old, new] = [change.old, change.new].map(|found| found.map(|found| found.policy.as_ref().err()));
        if old == new && old.is_some() {
            return;
        }
        let Key(namespace, name) = change.key;
        let mut templates = self.cluster.templates.all();
        templates.retain(|template| template.spec.policy == *name && template.namespace().as_ref() == Some(namespace));
        for template in &templates {
            self.queues.pools.now(Key::of(&template.metadata));
        }
        self.revisit_sessions(|session| {
            templates.iter().any(|template| template.metadata.name == session.state().template)
                || session.spec.restrict.iter().any(|restriction| **restriction == **name)
        });
    }

    fn pod_changed(&self, change: &cluster::Change<'_, SandboxPod>) {
        self.queues.pods.now(change.key.clone());
        self.findings.note_change(change);
        for pod in change.both() {
            match &pod.claim {
                Some(claim) => {
                    self.queues.sessions.now(Key::new(&pod.namespace, &claim.session));
                    self.queues.tenants.after(Key::new("", &claim.account), STATUS_DELAY);
                }
                None => self.queues.pools.after(Key::new(&pod.namespace, &pod.template), REFILL_DELAY),
            }
        }
        if change.new.is_none_or(SandboxPod::is_leaving)
            && let Some(claim) = change.old.and_then(|old| old.claim.as_ref())
        {
            self.wake_waiting(&claim.account);
        }
    }

    /// After a moment, so that a session which has just lost its pod gets its own place back first.
    pub(super) fn wake_waiting(&self, account: &str) {
        for key in self.ledger.take_waiting(account) {
            self.queues.sessions.after(key, Duration::from_millis(50));
        }
    }

    fn tenant_id_changed(&self, id: &str) {
        for tenant in self.cluster.tenants.find(&resources::SandboxTenant::with_id(id)) {
            self.queues.tenants.now(Key::of(&tenant.metadata));
        }
        match id.strip_suffix('*') {
            Some(prefix) => self.revisit_sessions(|session| session.spec.tenant.starts_with(prefix)),
            None => self
                .cluster
                .sessions
                .find(&SandboxSession::of_tenant(id))
                .iter()
                .for_each(|session| self.queues.sessions.now(Key::of(&session.metadata))),
        }
    }

    fn revisit_sessions(&self, concerns: impl Fn(&SandboxSession) -> bool) {
        for session in self.cluster.sessions.all().iter().filter(|session| concerns(session)) {
            self.queues.sessions.now(Key::of(&session.metadata));
        }
    }
}
