//! `SessionService`.

use std::time::{Duration, Instant};

use k8s_openapi::api::core::v1::Secret;
use kube::{
    ResourceExt,
    api::{Patch, PatchParams},
};
use serde_json::json;
use thimble_audit::Record;
use thimble_model::{
    names::{Id, ObjectName},
    resources::{Cause, Phase, Role, SandboxSession},
};
use thimble_policy::Span;
use thimble_proto::{
    Reason,
    internal::Empty,
    v1::{self, session_service_server::SessionService},
};
use thimble_runtime::{
    cluster::{Key, owned_by},
    metrics,
};
use tokio::time::timeout;
use tonic::{Request, Response, Result};

use super::{Api, at_most, invalid, page, parse, parse_all, parse_given, spec::egress_of, unwrap, wire_time};
use crate::auth::Member;

const SUSPEND_PATIENCE: Duration = Duration::from_mins(30);

#[tonic::async_trait]
impl SessionService for Api {
    async fn open_session(
        &self,
        request: Request<v1::OpenSessionRequest>,
    ) -> Result<Response<v1::OpenSessionResponse>> {
        let ((caller, request), began) = (unwrap(request)?, Instant::now());
        let opened = self.open(&self.0.admit(caller, &request.tenant, &[Role::Agent])?, &request).await;
        let outcome = opened.as_ref().map_or("failed", |&(_, created)| if created { "created" } else { "existing" });
        metrics::OPENS.with_label_values(&[outcome]).observe(began.elapsed().as_secs_f64());
        let (session, created) = opened?;
        Ok(v1::OpenSessionResponse { session: Some(self.describe(&session)), created }.into())
    }

    async fn get_session(&self, request: Request<v1::SessionRef>) -> Result<Response<v1::Session>> {
        let (caller, request) = unwrap(request)?;
        let member = self.0.admit(caller, &request.tenant, &[Role::Agent, Role::Approver, Role::Auditor])?;
        Ok(self.describe(&*self.0.find_session(&member, &request.thread)?).into())
    }

    async fn list_sessions(
        &self,
        request: Request<v1::ListSessionsRequest>,
    ) -> Result<Response<v1::ListSessionsResponse>> {
        let (caller, request) = unwrap(request)?;
        let member = self.0.admit(caller, &request.tenant, &[Role::Agent, Role::Approver, Role::Auditor])?;
        let mut own = self.0.cluster.sessions.find(&SandboxSession::of_tenant(&member.tenant));
        own.retain(|session| {
            session.namespace_name() == self.0.cluster.namespace_of(&member.account)
                && member.scope().is_none_or(|scope| scope.session_uid == session.id())
        });
        let size = if request.page_size == 0 { 100 } else { request.page_size.min(1000) as usize };
        let (sessions, next_page_token) =
            page(own.iter().map(|session| (session.name_any(), session)), &request.page_token, size, |session| {
                self.describe(session)
            });
        Ok(v1::ListSessionsResponse { sessions, next_page_token }.into())
    }

    async fn update_session(&self, request: Request<v1::UpdateSessionRequest>) -> Result<Response<v1::Session>> {
        let (caller, request) = unwrap(request)?;
        let member = self.0.admit_backend(caller, &request.tenant)?;
        let session = self.update(&member, &request).await?;
        if !request.suspend {
            return Ok(self.describe(&session).into());
        }
        let outcome = || {
            let Some(now) = self.0.cluster.session(session.id()) else {
                return Some(Err(Reason::SessionNotFound.because("The session was closed.")));
            };
            let is_reported =
                now.state().observed_generation >= session.metadata.generation && now.state().suspending.is_none();
            let failure = now.save_problem().filter(|problem| is_reported && problem.cause == Cause::SaveFailed);
            // A call may resume it at once.
            let is_done = matches!(now.state().phase, Phase::Suspended | Phase::Expired) || !now.spec.suspended;
            if is_done { Some(Ok(self.describe(&now))) } else { failure.map(|problem| Err(problem.into())) }
        };
        let waited = timeout(SUSPEND_PATIENCE, self.0.cluster.changes_to(session.id()).until(outcome)).await;
        let described = waited.unwrap_or_else(|_| {
            Err(Reason::SessionNotReady.because("The session is not suspended yet. Is the operator running?"))
        });
        if described.is_err() {
            // Or it would be suspended by surprise, whenever saving next works.
            let _ = self
                .0
                .cluster
                .sessions
                .patch(
                    &Key::of(&session.metadata),
                    &json!({"metadata": {"uid": session.id()}, "spec": {"suspended": null}}),
                )
                .await;
        }
        described.map(Response::new)
    }

    async fn close_session(&self, request: Request<v1::SessionRef>) -> Result<Response<v1::CloseSessionResponse>> {
        let (caller, request) = unwrap(request)?;
        let member = self.0.admit_backend(caller, &request.tenant)?;
        let session = self.0.find_session(&member, &request.thread)?;
        self.0.spool.note(member.sign(Record::lifecycle(&session, "closing", "")));
        self.0.cluster.sessions.delete(&Key::of(&session.metadata), session.id(), None).await?;
        Ok(v1::CloseSessionResponse {}.into())
    }

    async fn keep_alive(&self, request: Request<v1::SessionRef>) -> Result<Response<v1::Session>> {
        let (caller, request) = unwrap(request)?;
        let permit = self.enter(caller, &request, None)?.permit_unjudged(None).await?;
        permit.forward(super::exec::QUICK, |daemon| async { daemon.processes().touch(Empty {}).await }).await?;
        Ok(self.describe(&*self.0.find_session(&permit.call.member, &request.thread)?).into())
    }

    async fn issue_token(&self, request: Request<v1::IssueTokenRequest>) -> Result<Response<v1::IssueTokenResponse>> {
        let (caller, request) = unwrap(request)?;
        self.issue(&self.0.admit_backend(caller, &request.tenant)?, request).await.map(Response::new)
    }

    async fn revoke_tokens(
        &self,
        request: Request<v1::RevokeTokensRequest>,
    ) -> Result<Response<v1::RevokeTokensResponse>> {
        let (caller, request) = unwrap(request)?;
        let member = self.0.admit(caller, &request.tenant, &[Role::Agent, Role::Approver])?;
        member.check_not_sub_agent()?;
        self.revoke(&member, &request).await?;
        Ok(v1::RevokeTokensResponse {}.into())
    }

    async fn set_credential(
        &self,
        request: Request<v1::SetCredentialRequest>,
    ) -> Result<Response<v1::SetCredentialResponse>> {
        let (caller, request) = unwrap(request)?;
        let (cluster, member) = (&self.0.cluster, self.0.admit_backend(caller, &request.tenant)?);
        let (session, slot, value) = (
            self.0.find_live_session(&member, &request.thread)?,
            parse::<Id>("slot", &request.slot)?,
            request.value.trim(),
        );
        let template = cluster.entitlements(&session)?.template;
        let mut slots = template
            .spec
            .egress
            .iter()
            .chain(&template.spec.egress_on_request)
            .filter_map(|rule| rule.credential.as_ref()?.slot.as_ref());
        if !slots.any(|known| *known == slot) {
            return Err(invalid(
                "slot",
                format!("no egress rule of template {} has the slot {slot}", template.name_any()),
            ));
        }
        at_most("value", value.len(), 16 << 10, "bytes")?;
        if value.contains(char::is_control) {
            return Err(invalid("value", "must not hold control characters"));
        }
        self.0
            .spool
            .record(member.sign(Record::lifecycle(
                &session,
                "credential",
                &format!("Slot {slot} was {}.", if value.is_empty() { "cleared" } else { "set" }),
            )))
            .await?;
        // Each slot is applied by a manager of its own, so the others stay as they are without our reading them.
        let data = (!value.is_empty()).then(|| json!({&*slot: k8s_openapi::ByteString(value.into())}));
        let metadata = json!({"name": session.child_name(), "ownerReferences": owned_by(&*session)});
        let secret = Patch::Apply(
            json!({"apiVersion": "v1", "kind": "Secret", "metadata": metadata, "data": data.unwrap_or(json!({}))}),
        );
        let secrets = kube::Api::<Secret>::namespaced(cluster.kubernetes.client().clone(), session.namespace_name());
        cluster
            .kubernetes
            .call(secrets.patch(
                &session.child_name(),
                &PatchParams::apply(&format!("thimble-{slot}")).force(),
                &secret,
            ))
            .await?;
        Ok(v1::SetCredentialResponse {}.into())
    }

    async fn list_blocked_hosts(
        &self,
        request: Request<v1::SessionRef>,
    ) -> Result<Response<v1::ListBlockedHostsResponse>> {
        let (caller, request) = unwrap(request)?;
        let session = self.enter(caller, &request, None)?.session;
        Ok(v1::ListBlockedHostsResponse { hosts: self.0.blocked_hosts(&session, None, Duration::from_secs(3)).await }
            .into())
    }
}

impl Api {
    async fn update(
        &self,
        member: &Member,
        request: &v1::UpdateSessionRequest,
    ) -> Result<std::sync::Arc<SandboxSession>> {
        let (ttl, restrict) =
            (parse_given::<Span>("ttl", &request.ttl)?, parse_all::<ObjectName>("restrict", &request.restrict)?);
        let (cluster, egress) = (&self.0.cluster, request.egress.as_ref().map(egress_of).transpose()?);
        loop {
            let session = self.0.find_live_session(member, &request.thread)?;
            self.check_policies_exist(session.namespace_name(), restrict.iter().map(|name| &**name))?;
            // Only what changes is checked, so a session can be tightened whatever else is wrong with it.
            if ttl.is_some() || egress.as_ref().is_some_and(|rules| !rules.is_empty()) {
                let mut probe = (*session).clone();
                (probe.spec.ttl, probe.spec.egress, probe.spec.resources) =
                    (ttl, egress.clone(), thimble_model::resources::Resources::default());
                cluster.entitlements(&probe)?.refused.map_or(Ok(()), Err)?;
            }
            let mut spec = session.spec.clone();
            for name in &restrict {
                if !spec.restrict.contains(name) {
                    spec.restrict.push(name.clone());
                }
            }
            (spec.ttl, spec.egress, spec.suspended) =
                (ttl.or(spec.ttl), egress.clone().or(spec.egress), spec.suspended || request.suspend);
            let (key, version) = (Key::of(&session.metadata), session.resource_version().unwrap_or_default());
            if let Some(updated) = cluster.sessions.patch_unchanged(&key, &version, json!({"spec": spec})).await? {
                let change = json!({"ttl": ttl, "restrict": restrict, "egress": egress, "suspend": request.suspend});
                self.0.spool.note(member.sign(Record::lifecycle(&updated, "updated", &change.to_string())));
                return Ok(updated);
            }
        }
    }

    /// The pod and the clock are ahead of the status.
    fn describe(&self, session: &SandboxSession) -> v1::Session {
        let (cluster, status) = (&self.0.cluster, session.state());
        let (terms, pod, expires_at) =
            (cluster.entitlements(session).ok(), cluster.pod_of(session), cluster.expiry(session));
        let restore_fails = session.problem().is_some_and(|problem| problem.cause == Cause::RestoreFailed);
        let works = cluster.working_pod(session).is_some_and(|pod| !restore_fails || self.0.links.has_files(&pod));
        let problem = if cluster.is_live(session) {
            session.problem().filter(|_| !works)
        } else {
            Some(SandboxSession::expired(expires_at))
        };
        let phase =
            problem.as_ref().map_or(if works { Phase::Ready } else { Phase::Pending }, |problem| problem.cause.phase());
        v1::Session {
            tenant: session.spec.tenant.to_string(),
            thread: session.spec.thread.to_string(),
            name: session.name_any(),
            template: terms
                .as_ref()
                .map(|terms| terms.template.name_any())
                .or_else(|| status.template.clone())
                .unwrap_or_default(),
            phase: format!("{phase:?}"),
            reason: problem.as_ref().map(|problem| format!("{:?}", problem.cause)).unwrap_or_default(),
            message: problem.map(|problem| problem.message).unwrap_or_default(),
            incarnation: self.0.incarnation_of(session),
            created_at: Some(wire_time(session.created_at())),
            expires_at: Some(wire_time(expires_at)),
            policy: terms.map(|terms| terms.template.spec.policy.clone()).unwrap_or_default(),
            restrict: session.spec.restrict.iter().map(ToString::to_string).collect(),
            save_error: session.save_problem().map(|problem| problem.message).unwrap_or_default(),
            saved_at: status.saved.as_ref().filter(|saved| !saved.archive.is_empty()).map(|saved| wire_time(saved.at)),
            loss: pod
                .and_then(|pod| pod.claim.as_ref()?.loss.clone())
                .or_else(|| status.loss.clone())
                .unwrap_or_default(),
        }
    }
}
