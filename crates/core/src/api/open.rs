//! `OpenSession`: gets or creates a thread's session.

use std::sync::Arc;

use kube::ResourceExt;
use thimble_audit::Record;
use thimble_model::resources::{Resources, SandboxSession, SandboxSessionSpec};
use thimble_policy::Span;
use thimble_proto::{Reason, v1::OpenSessionRequest};
use thimble_runtime::cluster::{Key, Topic};

use super::{Api, invalid, spec::spec_of};
use crate::{auth::Member, pipeline::CATCH_UP};

/// Each round either ends the call or has seen another call's write.
const MAX_ROUNDS: usize = 100;

impl Api {
    /// Returns the session once commands can run, and whether this call made it.
    pub(super) async fn open(
        &self,
        member: &Member,
        request: &OpenSessionRequest,
    ) -> tonic::Result<(Arc<SandboxSession>, bool)> {
        let (gateway, sessions) = (&self.0, &self.0.cluster.sessions);
        if member.scope().is_some() {
            let session = gateway.find_live_session(member, &request.thread)?;
            self.check_agrees(
                &session,
                &spec_of(member, &OpenSessionRequest { thread: session.spec.thread.to_string(), ..request.clone() })?,
            )?;
            gateway.await_pod(session.id()).await?;
            return Ok((session, false));
        }
        let wanted = spec_of(member, request)?;
        for _ in 0..MAX_ROUNDS {
            let (session, created) = match gateway.find_live_session(member, &request.thread) {
                Ok(session) => self.check_agrees(&session, &wanted).map(|()| (session, false))?,
                Err(_) => match self.create(member, wanted.clone()).await? {
                    Some(session) => (session, true),
                    None => continue,
                },
            };
            match gateway.await_pod(session.id()).await {
                Ok(_) => return Ok((gateway.cluster.session(session.id()).unwrap_or(session), created)),
                // Another call gave it up, or it ended as we came.
                Err(status)
                    if !created
                        && matches!(Reason::of(&status), Some(Reason::SessionNotFound | Reason::SessionExpired)) => {}
                Err(status) => {
                    // One that cannot start must not linger, and take a pod later when nobody wants it.
                    let is_ours = session.labels().contains_key(SandboxSession::OPENED_BY_API);
                    let never_started = gateway.cluster.session(session.id()).is_some_and(|now| {
                        now.state().incarnation.is_none()
                            && gateway.cluster.pod_of(&now).is_none_or(|pod| pod.inspection.is_none())
                    });
                    if is_ours && never_started && Reason::of(&status) != Some(Reason::SessionNotReady) {
                        sessions.delete(&Key::of(&session.metadata), session.id(), None).await?;
                    }
                    // A session that was applied meanwhile got the thread first.
                    if !is_ours || Reason::of(&status) != Some(Reason::SessionConflict) {
                        return Err(status);
                    }
                }
            }
        }
        Err(Reason::SessionNotReady.because("The thread's session keeps being replaced. Try again."))
    }

    /// `None` if another call or an ended session was in the way, and the thread should be looked up again.
    async fn create(&self, member: &Member, spec: SandboxSessionSpec) -> tonic::Result<Option<Arc<SandboxSession>>> {
        let (gateway, cluster) = (&self.0, &self.0.cluster);
        let key =
            Key::new(cluster.namespace_of(&member.account), &SandboxSession::name_for(&spec.tenant, &spec.thread));
        let mut session = SandboxSession::new(&key.1, spec);
        session.metadata.namespace = Some(key.0.clone());
        session.labels_mut().insert(SandboxSession::OPENED_BY_API.into(), "true".into());
        let first_ttl = session.spec.ttl.map(|ttl| (SandboxSession::FIRST_TTL.to_owned(), ttl.to_string()));
        session.annotations_mut().extend(first_ttl);
        let check = || {
            let terms = cluster.entitlements(&session)?;
            terms.refused.map_or(Ok(()), Err)?;
            self.check_policies_exist(&key.0, session.spec.restrict.iter().map(|name| &**name))?;
            Ok::<_, tonic::Status>(gateway.policies.get(&Key::new(&key.0, &terms.template.spec.policy)).is_some())
        };
        // Its template and policies may have been applied a moment ago, together with its tenant.
        let is_complete = || check().ok().filter(|&has_policy| has_policy);
        if tokio::time::timeout(CATCH_UP, cluster.kubernetes.subscribe([Topic::Settings]).until(is_complete))
            .await
            .is_err()
        {
            check()?;
        }
        gateway.check_room(&session)?;
        if let Some(id) = &session.spec.snapshot {
            gateway.snapshot_manifest(&member.tenant, id).await?;
        }
        if let Some(ended) = cluster.sessions.get(&key).filter(|old| !cluster.is_live(old)) {
            cluster.sessions.delete(&key, ended.id(), None).await?;
        }
        match cluster.sessions.create(&key.0, &session).await {
            Ok(made) => {
                gateway.spool.note(member.sign(Record::lifecycle(&made, "opened", "")));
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

    /// A misspelt name would deny everything for the rest of the session.
    pub(super) fn check_policies_exist<'a>(
        &self,
        namespace: &str,
        mut names: impl Iterator<Item = &'a str>,
    ) -> tonic::Result<()> {
        let missing = names.find(|name| self.0.policies.get(&Key::new(namespace, name)).is_none());
        missing
            .map_or(Ok(()), |name| Err(invalid("restrict", format!("there is no CommandPolicy {name} in {namespace}"))))
    }

    fn check_agrees(&self, session: &SandboxSession, wanted: &SandboxSessionSpec) -> tonic::Result<()> {
        let (cluster, has) = (&self.0.cluster, &session.spec);
        let terms = cluster.entitlements(session).ok();
        let asked = cluster
            .entitlements(&SandboxSession {
                spec: SandboxSessionSpec { template: has.template.clone(), ..wanted.clone() },
                ..session.clone()
            })
            .ok();
        let differs = |same: &dyn Fn(
            &thimble_model::entitlements::Entitlements,
            &thimble_model::entitlements::Entitlements,
        ) -> bool| { !terms.as_ref().zip(asked.as_ref()).is_some_and(|(a, b)| same(a, b)) };
        let template =
            terms.as_ref().map(|terms| terms.template.name_any()).or_else(|| session.state().template.clone());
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
            (
                "egress",
                wanted.egress.is_some()
                    && wanted.egress != has.egress
                    && (asked.as_ref().is_some_and(|asked| asked.refused.is_some())
                        || differs(&|a, b| a.grants == b.grants)),
            ),
            ("restrict", wanted.restrict.iter().any(|name| !has.restrict.contains(name))),
            ("snapshot", wanted.snapshot.is_some() && wanted.snapshot != has.snapshot),
        ];
        conflicts.iter().find(|(_, conflicts)| *conflicts).map_or(Ok(()), |(field, _)| {
            Err(Reason::SessionConflict.because(format!("{field}: the thread's session has another. Leave it out, use UpdateSession, or close the session first.")))
        })
    }
}
