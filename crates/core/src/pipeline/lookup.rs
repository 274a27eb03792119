//! Finds the session that a call names, and the policies that it is under.

use std::sync::Arc;

use jiff::Timestamp;
use thimble_model::{entitlements::Entitlements, names::Thread, resources::SandboxSession};
use thimble_policy::{Policies, Policy};
use thimble_proto::Reason;

use crate::{Gateway, auth::Member};

impl Gateway {
    /// The thread's session, live or not. A sub-agent need not name its thread.
    pub fn find_session(&self, member: &Member, thread: &str) -> tonic::Result<Arc<SandboxSession>> {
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

    pub fn find_live_session(&self, member: &Member, thread: &str) -> tonic::Result<Arc<SandboxSession>> {
        let session = self.find_session(member, thread)?;
        self.check_unexpired(&session)?;
        Ok(session)
    }

    pub(super) fn check_unexpired(&self, session: &SandboxSession) -> tonic::Result<()> {
        let end = self.cluster.expiry(session);
        if Timestamp::now() < end { Ok(()) } else { Err(SandboxSession::expired(end).into()) }
    }

    /// What is missing or invalid denies everything, and says why.
    pub fn policies_of(
        &self,
        session: &SandboxSession,
        terms: Result<&Entitlements, &str>,
        extra: &[String],
    ) -> Policies {
        let named = |name: &str| {
            self.policies
                .usable(session.namespace_name(), name)
                .unwrap_or_else(|why| Arc::new(Policy::refusing(name, &why)))
        };
        let base = terms.map_or_else(
            |why| Arc::new(Policy::refusing("of this session", why)),
            |terms| named(&terms.template.spec.policy),
        );
        let restrictions = session.spec.restrict.iter().map(|name| &**name).chain(extra.iter().map(String::as_str));
        Policies::new(base, restrictions.map(named).collect())
    }
}

pub fn parse_thread(thread: &str) -> tonic::Result<Thread> {
    thread.parse().map_err(|error| Reason::InvalidArgument.because(format!("thread: {error}.")))
}
