//! Opens, describes, changes and closes sessions.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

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
use thimble_proto::{Reason, Result, v1};
use thimble_runtime::{
    cluster::{Cluster, Key, owned_by},
    metrics,
};
use thimble_store::trail::Spool;
use tokio::time::timeout;

use super::{page, wire_time};
use crate::{
    archives::Archives,
    auth::{Admission, Authenticator, Caller, Member},
    catalog::Catalog,
    checkpoints::Checkpoints,
    fields::{at_most, invalid, parse, parse_all, parse_given},
    pipeline::Pipeline,
    proxies::Proxies,
    spec::egress_of,
};

const SUSPEND_TIMEOUT: Duration = Duration::from_mins(30);

#[derive(Clone)]
pub struct Sessions {
    pub(crate) admission: Arc<Admission>,
    pub(crate) authenticator: Arc<Authenticator>,
    pub(crate) catalog: Arc<Catalog>,
    pub(crate) cluster: Arc<Cluster>,
    pub(crate) pipeline: Arc<Pipeline>,
    pub(crate) spool: Arc<Spool>,
    pub(crate) proxies: Arc<Proxies>,
    pub(crate) archives: Arc<Archives>,
    pub(crate) checkpoints: Arc<Checkpoints>,
}

impl Sessions {
    pub async fn open_session(
        &self,
        caller: Caller,
        request: v1::OpenSessionRequest,
    ) -> Result<v1::OpenSessionResponse> {
        let began = Instant::now();
        let opened = self.open(&self.admission.admit(caller, &request.tenant, &[Role::Agent])?, &request).await;
        let outcome = opened.as_ref().map_or("failed", |&(_, created)| if created { "created" } else { "existing" });
        metrics::OPENS.with_label_values(&[outcome]).observe(began.elapsed().as_secs_f64());
        let (session, created) = opened?;
        Ok(v1::OpenSessionResponse { session: Some(self.describe(&session)), created })
    }

    pub fn get_session(&self, caller: Caller, request: &v1::SessionRef) -> Result<v1::Session> {
        let member = self.admission.admit(caller, &request.tenant, &[Role::Agent, Role::Approver, Role::Auditor])?;
        Ok(self.describe(&*self.catalog.find_session(&member, &request.thread)?))
    }

    pub fn list_sessions(&self, caller: Caller, request: &v1::ListSessionsRequest) -> Result<v1::ListSessionsResponse> {
        let member = self.admission.admit(caller, &request.tenant, &[Role::Agent, Role::Approver, Role::Auditor])?;
        let mut own = self.cluster.sessions.find(&SandboxSession::of_tenant(&member.tenant));
        own.retain(|session| {
            session.namespace_name() == self.cluster.namespace_of(&member.account)
                && member.scope().is_none_or(|scope| scope.session_uid == session.id())
        });
        let size = if request.page_size == 0 { 100 } else { request.page_size.min(1000) as usize };
        let (sessions, next_page_token) =
            page(own.iter().map(|session| (session.name_any(), session)), &request.page_token, size, |session| {
                self.describe(session)
            });
        Ok(v1::ListSessionsResponse { sessions, next_page_token })
    }

    pub async fn update_session(&self, caller: Caller, request: v1::UpdateSessionRequest) -> Result<v1::Session> {
        let member = self.admission.admit_backend(caller, &request.tenant)?;
        let session = self.update(&member, &request).await?;
        if !request.suspend {
            return Ok(self.describe(&session));
        }
        let suspended = self.await_suspension(&session).await;
        if suspended.is_err() {
            // The request is taken back, or the session would be suspended by surprise whenever saving next works.
            let patch = json!({"metadata": {"uid": session.id()}, "spec": {"suspended": null}});
            let _ = self.cluster.sessions.patch(&Key::of(&session.metadata), &patch).await;
        }
        suspended
    }

    async fn await_suspension(&self, session: &SandboxSession) -> Result<v1::Session> {
        let outcome = || {
            let Some(now) = self.cluster.session(session.id()) else {
                return Some(Err(Reason::SessionNotFound.because("The session was closed.")));
            };
            let status = now.state();
            let was_resumed = !now.spec.suspended;
            if was_resumed || matches!(status.phase, Phase::Suspended | Phase::Expired) {
                return Some(Ok(self.describe(&now)));
            }
            let was_tried = status.observed_generation >= session.metadata.generation && status.suspending.is_none();
            let failure = now.save_problem().filter(|problem| was_tried && problem.cause == Cause::SaveFailed);
            failure.map(|problem| Err(problem.into()))
        };
        let waited = timeout(SUSPEND_TIMEOUT, self.cluster.changes_to(session.id()).until(outcome)).await;
        waited.map_err(|_| {
            Reason::SessionNotReady.because("The session is not suspended yet. Is the operator running?")
        })?
    }

    pub async fn close_session(&self, caller: Caller, request: v1::SessionRef) -> Result<v1::CloseSessionResponse> {
        let member = self.admission.admit_backend(caller, &request.tenant)?;
        let session = self.catalog.find_session(&member, &request.thread)?;
        // So that the audit trail has what the last commands changed.
        self.checkpoints.await_pending(session.id()).await;
        self.spool.note(member.attribute(Record::lifecycle(&session, "closing", "")));
        self.cluster.sessions.delete(&Key::of(&session.metadata), session.id(), None).await?;
        Ok(v1::CloseSessionResponse {})
    }

    pub async fn keep_alive(&self, caller: Caller, request: v1::SessionRef) -> Result<v1::Session> {
        let call = self.pipeline.enter(caller, &request)?;
        let member = call.member().clone();
        call.touch().await?;
        Ok(self.describe(&*self.catalog.find_session(&member, &request.thread)?))
    }

    pub async fn issue_token(&self, caller: Caller, request: v1::IssueTokenRequest) -> Result<v1::IssueTokenResponse> {
        self.issue(&self.admission.admit_backend(caller, &request.tenant)?, request).await
    }

    pub async fn revoke_tokens(
        &self,
        caller: Caller,
        request: v1::RevokeTokensRequest,
    ) -> Result<v1::RevokeTokensResponse> {
        let member = self.admission.admit(caller, &request.tenant, &[Role::Agent, Role::Approver])?;
        member.check_not_sub_agent()?;
        self.revoke(&member, &request).await?;
        Ok(v1::RevokeTokensResponse {})
    }

    pub async fn set_credential(
        &self,
        caller: Caller,
        request: v1::SetCredentialRequest,
    ) -> Result<v1::SetCredentialResponse> {
        let cluster = &self.cluster;
        let member = self.admission.admit_backend(caller, &request.tenant)?;
        let session = self.catalog.find_live_session(&member, &request.thread)?;
        let slot = parse::<Id>("slot", &request.slot)?;
        let value = request.value.trim();
        let template = cluster.entitlements(&session)?.template;
        let rules = template.spec.egress.iter().chain(&template.spec.egress_on_request);
        let mut slots = rules.filter_map(|rule| rule.credential.as_ref()?.slot.as_ref());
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
        let message = format!("Slot {slot} was {}.", if value.is_empty() { "cleared" } else { "set" });
        self.spool.record(member.attribute(Record::lifecycle(&session, "credential", &message))).await?;

        let name = session.owned_object_name();
        let data = if value.is_empty() { json!({}) } else { json!({&*slot: k8s_openapi::ByteString(value.into())}) };
        let metadata = json!({"name": name, "ownerReferences": owned_by(&*session)});
        let secret = Patch::Apply(json!({"apiVersion": "v1", "kind": "Secret", "metadata": metadata, "data": data}));
        // Each slot is applied by a field manager of its own, so the others stay as they are without being read.
        let manager = PatchParams::apply(&format!("thimble-{slot}")).force();
        let secrets = kube::Api::<Secret>::namespaced(cluster.kubernetes.client().clone(), session.namespace_name());
        cluster.kubernetes.call(secrets.patch(&name, &manager, &secret)).await?;
        Ok(v1::SetCredentialResponse {})
    }

    pub async fn list_blocked_hosts(
        &self,
        caller: Caller,
        request: v1::SessionRef,
    ) -> Result<v1::ListBlockedHostsResponse> {
        let call = self.pipeline.enter(caller, &request)?;
        let hosts = self.proxies.blocked_hosts(call.session(), None, Duration::from_secs(3)).await;
        Ok(v1::ListBlockedHostsResponse { hosts })
    }

    async fn update(&self, member: &Member, request: &v1::UpdateSessionRequest) -> Result<Arc<SandboxSession>> {
        let ttl = parse_given::<Span>("ttl", &request.ttl)?;
        let restrict = parse_all::<ObjectName>("restrict", &request.restrict)?;
        let cluster = &self.cluster;
        let egress = request.egress.as_ref().map(egress_of).transpose()?;
        loop {
            let session = self.catalog.find_live_session(member, &request.thread)?;
            self.catalog.check_policies_exist(session.namespace_name(), restrict.iter().map(|name| &**name))?;
            // Only what changes is checked, so a session can be tightened whatever else is wrong with it.
            if ttl.is_some() || egress.as_ref().is_some_and(|rules| !rules.is_empty()) {
                let mut probe = (*session).clone();
                probe.spec.ttl = ttl;
                probe.spec.egress.clone_from(&egress);
                probe.spec.resources = thimble_model::resources::Resources::default();
                if let Some(problem) = cluster.entitlements(&probe)?.refused {
                    return Err(problem.into());
                }
            }
            let mut spec = session.spec.clone();
            for name in &restrict {
                if !spec.restrict.contains(name) {
                    spec.restrict.push(name.clone());
                }
            }
            spec.ttl = ttl.or(spec.ttl);
            spec.egress = egress.clone().or(spec.egress);
            spec.suspended = spec.suspended || request.suspend;
            let key = Key::of(&session.metadata);
            let version = session.resource_version().unwrap_or_default();
            if let Some(updated) = cluster.sessions.patch_unchanged(&key, &version, json!({"spec": spec})).await? {
                let change = json!({"ttl": ttl, "restrict": restrict, "egress": egress, "suspend": request.suspend});
                self.spool.note(member.attribute(Record::lifecycle(&updated, "updated", &change.to_string())));
                return Ok(updated);
            }
        }
    }

    /// The phase is worked out from the pod and the clock, since the operator writes the status a moment later.
    fn describe(&self, session: &SandboxSession) -> v1::Session {
        let cluster = &self.cluster;
        let status = session.state();
        let entitlements = cluster.entitlements(session).ok();
        let pod = cluster.pod_of(session);
        let expires_at = cluster.expiry(session);
        let restore_fails = session.problem().is_some_and(|problem| problem.cause == Cause::RestoreFailed);
        let works =
            cluster.working_pod(session).is_some_and(|pod| !restore_fails || self.pipeline.links.has_files(&pod));
        let problem = if cluster.is_live(session) {
            session.problem().filter(|_| !works)
        } else {
            Some(SandboxSession::expired(expires_at))
        };
        let phase = match &problem {
            Some(problem) => problem.cause.phase(),
            None if works => Phase::Ready,
            None => Phase::Pending,
        };
        let template = entitlements.as_ref().map(|entitlements| entitlements.template.name_any());
        let loss = pod.and_then(|pod| pod.claim.as_ref()?.loss.clone());
        v1::Session {
            tenant: session.spec.tenant.to_string(),
            thread: session.spec.thread.to_string(),
            name: session.name_any(),
            template: template.or_else(|| status.template.clone()).unwrap_or_default(),
            phase: format!("{phase:?}"),
            reason: problem.as_ref().map(|problem| format!("{:?}", problem.cause)).unwrap_or_default(),
            message: problem.map(|problem| problem.message).unwrap_or_default(),
            incarnation: self.catalog.incarnation_of(session),
            created_at: Some(wire_time(session.created_at())),
            expires_at: Some(wire_time(expires_at)),
            policy: entitlements.map(|entitlements| entitlements.template.spec.policy.clone()).unwrap_or_default(),
            restrict: session.spec.restrict.iter().map(ToString::to_string).collect(),
            save_error: session.save_problem().map(|problem| problem.message).unwrap_or_default(),
            saved_at: status.saved.as_ref().filter(|saved| !saved.archive.is_empty()).map(|saved| wire_time(saved.at)),
            loss: loss.or_else(|| status.loss.clone()).unwrap_or_default(),
        }
    }
}
