//! What the watch caches say of a session: which one a call names, its policies, its pod and its notices.

mod notices;
mod readiness;

use std::{sync::Arc, time::Duration};

use jiff::Timestamp;
use thimble_model::{
    entitlements::Entitlements,
    resources::{SandboxApproval, SandboxSession},
};
use thimble_policy::{Policies, Policy};
use thimble_proto::{Reason, Result};
use thimble_runtime::cluster::{Cache, Cluster, CompiledPolicy, Key};

use crate::{
    auth::Member,
    fields::{invalid, parse_thread},
};

pub use self::readiness::CATCH_UP;

pub struct Catalog {
    pub cluster: Arc<Cluster>,
    pub policies: Arc<Cache<CompiledPolicy>>,
    pub approvals: Arc<Cache<SandboxApproval>>,
    /// How long a call waits for a node with room, which an autoscaler may be starting.
    pub scheduling_timeout: Duration,
}

impl Catalog {
    /// The thread's session, live or not. A sub-agent need not name its thread.
    pub fn find_session(&self, member: &Member, thread: &str) -> Result<Arc<SandboxSession>> {
        let namespace = self.cluster.namespace_of(&member.account);
        let session = match member.scope() {
            Some(scope) => {
                self.cluster.session(&scope.session_uid).filter(|_| thread.is_empty() || thread == scope.thread)
            }
            None => self.cluster.session_of_thread(namespace, &member.tenant, &parse_thread(thread)?),
        };
        let session = session.filter(|session| session.namespace_name() == namespace);
        session.ok_or_else(|| Reason::SessionNotFound.because("This thread has no session. Open it first."))
    }

    pub fn find_live_session(&self, member: &Member, thread: &str) -> Result<Arc<SandboxSession>> {
        let session = self.find_session(member, thread)?;
        self.check_unexpired(&session)?;
        Ok(session)
    }

    fn check_unexpired(&self, session: &SandboxSession) -> Result<()> {
        let end = self.cluster.expiry(session);
        if Timestamp::now() < end { Ok(()) } else { Err(SandboxSession::expired(end).into()) }
    }

    /// Refuses an unknown name in `restrict`. A misspelt one would deny everything for the rest of the session.
    pub fn check_policies_exist<'a>(&self, namespace: &str, mut names: impl Iterator<Item = &'a str>) -> Result<()> {
        let missing = names.find(|name| self.policies.get(&Key::new(namespace, name)).is_none());
        missing
            .map_or(Ok(()), |name| Err(invalid("restrict", format!("there is no CommandPolicy {name} in {namespace}"))))
    }

    /// What is missing or invalid denies everything, and says why.
    pub fn policies_of(
        &self,
        session: &SandboxSession,
        entitlements: Result<&Entitlements, &str>,
        extra: &[String],
    ) -> Policies {
        let named = |name: &str| {
            self.policies
                .usable(session.namespace_name(), name)
                .unwrap_or_else(|why| Arc::new(Policy::refusing(name, &why)))
        };
        let base = entitlements.map_or_else(
            |why| Arc::new(Policy::refusing("of this session", why)),
            |entitlements| named(&entitlements.template.spec.policy),
        );
        let restrictions = session.spec.restrict.iter().map(|name| &**name).chain(extra.iter().map(String::as_str));
        Policies::new(base, restrictions.map(named).collect())
    }
}
