//! `OpenSession`: gets or creates a thread's session.

use std::sync::Arc;

use kube::ResourceExt;
use thimble_audit::Record;
use thimble_model::{
    entitlements::Entitlements,
    resources::{Resources, SandboxSession, SandboxSessionSpec},
};
use thimble_policy::Span;
use thimble_proto::{Reason, Refusal, Result, v1::OpenSessionRequest};
use thimble_runtime::cluster::{Key, Topic};

use super::Sessions;
use crate::{auth::Member, catalog::CATCH_UP, spec::spec_of};

/// Each round either ends the call or has seen another call's write.
const MAX_ROUNDS: usize = 100;

impl Sessions {
    /// Returns the session once commands can run, and whether this call made it.
    pub(super) async fn open(
        &self,
        member: &Member,
        request: &OpenSessionRequest,
    ) -> Result<(Arc<SandboxSession>, bool)> {
        let sessions = &self.cluster.sessions;
        if member.scope().is_some() {
            let session = self.catalog.find_live_session(member, &request.thread)?;
            let with_thread = OpenSessionRequest { thread: session.spec.thread.to_string(), ..request.clone() };
            self.check_agrees(&session, &spec_of(member, &with_thread)?)?;
            self.catalog.await_pod(session.id()).await?;
            return Ok((session, false));
        }
        let wanted = spec_of(member, request)?;
        for _ in 0..MAX_ROUNDS {
            let (session, created) = match self.catalog.find_live_session(member, &request.thread) {
                Ok(session) => self.check_agrees(&session, &wanted).map(|()| (session, false))?,
                Err(_) => match self.create(member, wanted.clone()).await? {
                    Some(session) => (session, true),
                    None => continue,
                },
            };
            match self.catalog.await_pod(session.id()).await {
                Ok(_) => return Ok((self.cluster.session(session.id()).unwrap_or(session), created)),
                // Another call deleted the session, or it has just expired. The next round makes a new one.
                Err(refusal)
                    if !created && matches!(refusal.reason, Reason::SessionNotFound | Reason::SessionExpired) => {}
                Err(refusal) => {
                    // One that cannot start must not linger, and take a pod later when nobody wants it.
                    let is_ours = session.labels().contains_key(SandboxSession::OPENED_BY_API);
                    let never_started = self.cluster.session(session.id()).is_some_and(|now| {
                        now.state().incarnation.is_none()
                            && self.cluster.pod_of(&now).is_none_or(|pod| pod.inspection.is_none())
                    });
                    if is_ours && never_started && refusal.reason != Reason::SessionNotReady {
                        sessions.delete(&Key::of(&session.metadata), session.id(), None).await?;
                    }
                    // A conflict means that a session from kubectl got the thread first. The next round finds it.
                    if !is_ours || refusal.reason != Reason::SessionConflict {
                        return Err(refusal);
                    }
                }
            }
        }
        Err(Reason::SessionNotReady.because("The thread's session keeps being replaced. Try again."))
    }

    /// `None` if another call or an ended session was in the way, and the thread should be looked up again.
    async fn create(&self, member: &Member, spec: SandboxSessionSpec) -> Result<Option<Arc<SandboxSession>>> {
        let cluster = &self.cluster;
        let key =
            Key::new(cluster.namespace_of(&member.account), &SandboxSession::name_for(&spec.tenant, &spec.thread));
        let mut session = SandboxSession::new(&key.1, spec);
        session.metadata.namespace = Some(key.0.clone());
        session.labels_mut().insert(SandboxSession::OPENED_BY_API.into(), "true".into());
        let first_ttl = session.spec.ttl.map(|ttl| (SandboxSession::FIRST_TTL.to_owned(), ttl.to_string()));
        session.annotations_mut().extend(first_ttl);
        let check = || {
            let entitlements = cluster.entitlements(&session)?;
            if let Some(problem) = entitlements.refused {
                return Err(problem.into());
            }
            self.catalog.check_policies_exist(&key.0, session.spec.restrict.iter().map(|name| &**name))?;
            Ok::<_, Refusal>(self.catalog.policies.get(&Key::new(&key.0, &entitlements.template.spec.policy)).is_some())
        };
        // Its template and policies may have been applied a moment ago, together with its tenant.
        let is_complete = || check().ok().filter(|&has_policy| has_policy);
        let completed = cluster.kubernetes.subscribe([Topic::Settings]).until(is_complete);
        if tokio::time::timeout(CATCH_UP, completed).await.is_err() {
            check()?;
        }
        self.catalog.check_room(&session)?;
        if let Some(id) = &session.spec.snapshot {
            self.archives.readable_snapshot(&member.tenant, id).await?;
        }
        if let Some(ended) = cluster.sessions.get(&key).filter(|old| !cluster.is_live(old)) {
            cluster.sessions.delete(&key, ended.id(), None).await?;
        }
        match cluster.sessions.create(&key.0, &session).await {
            Ok(made) => {
                self.spool.note(member.attribute(Record::lifecycle(&made, "opened", "")));
                Ok(Some(made))
            }
            Err(error) if error.is_conflict() => {
                cluster.sessions.refresh(&key).await?;
                let is_free = || (!cluster.sessions.is_held(&key)).then_some(None);
                tokio::time::timeout(CATCH_UP, cluster.sessions.changes().until(is_free)).await.map_err(|_| {
                    Reason::SessionConflict.because(format!(
                        "The thread's last session is closed, but a finalizer holds its object {}. Remove that first.",
                        key.1
                    ))
                })
            }
            Err(error) => Err(error.into()),
        }
    }

    /// Refuses to reopen a session with other settings than it has.
    fn check_agrees(&self, session: &SandboxSession, wanted: &SandboxSessionSpec) -> Result<()> {
        let cluster = &self.cluster;
        let has = &session.spec;
        let entitlements = cluster.entitlements(session).ok();
        let asked_spec = SandboxSessionSpec { template: has.template.clone(), ..wanted.clone() };
        let asked = cluster.entitlements(&SandboxSession { spec: asked_spec, ..session.clone() }).ok();
        // Requests are compared by their effect, since one may spell out what the other leaves to the template.
        let differs = |same: &dyn Fn(&Entitlements, &Entitlements) -> bool| match (&entitlements, &asked) {
            (Some(current), Some(asked)) => !same(current, asked),
            _ => true,
        };
        let is_refused = asked.as_ref().is_some_and(|asked| asked.refused.is_some());
        let egress_differs = wanted.egress != has.egress && (is_refused || differs(&|a, b| a.grants == b.grants));
        let template = entitlements
            .as_ref()
            .map(|entitlements| entitlements.template.name_any())
            .or_else(|| session.state().template.clone());
        // A backend that always opens alike need not know that the TTL has been raised since.
        let is_own_ttl = |ttl: Span| {
            session.created_at().checked_add(ttl.get()).is_ok_and(|end| {
                let was_first = || session.annotations().get(SandboxSession::FIRST_TTL) == Some(&ttl.to_string());
                end == cluster.expiry(session) || end < cluster.expiry(session) && was_first()
            })
        };
        let conflicts = [
            ("template", wanted.template.as_ref().is_some_and(|name| template.as_deref() != Some(name))),
            ("ttl", wanted.ttl.is_some_and(|ttl| !is_own_ttl(ttl))),
            ("idle_timeout", wanted.idle_timeout.is_some() && differs(&|a, b| a.idle_timeout == b.idle_timeout)),
            ("resources", wanted.resources != Resources::default() && differs(&|a, b| a.size == b.size)),
            ("env", !wanted.env.is_empty() && wanted.env != has.env),
            ("egress", wanted.egress.is_some() && egress_differs),
            ("restrict", wanted.restrict.iter().any(|name| !has.restrict.contains(name))),
            ("snapshot", wanted.snapshot.is_some() && wanted.snapshot != has.snapshot),
        ];
        let Some((field, _)) = conflicts.iter().find(|(_, conflicts)| *conflicts) else { return Ok(()) };
        Err(Reason::SessionConflict.because(format!(
            "{field}: the thread's session has another. Leave it out, use UpdateSession, or close the session first."
        )))
    }
}
