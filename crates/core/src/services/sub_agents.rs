//! `IssueToken` and `RevokeTokens`.

use std::time::Duration;

use jiff::Timestamp;
use kube::ResourceExt;
use serde_json::json;
use thimble_audit::Record;
use thimble_model::{names::Id, resources::SandboxSession};
use thimble_policy::Span;
use thimble_proto::{
    Reason, Refusal, Result,
    v1::{IssueTokenRequest, IssueTokenResponse, RevokeTokensRequest, issue_token_request::Operation},
};
use thimble_runtime::cluster::Key;

use super::{Sessions, wire_time};
use crate::{
    auth::{Member, Revocations, Scope, ScopeLimits},
    fields::{at_most, invalid, parse, parse_given},
};

const DEFAULT_TTL: Duration = Duration::from_hours(1);
const MAX_TTL: Duration = Duration::from_hours(24);

impl Sessions {
    pub(super) async fn issue(&self, member: &Member, request: IssueTokenRequest) -> Result<IssueTokenResponse> {
        let call = self.pipeline.enter_as(member.clone(), &request.thread, None)?;
        let agent = parse::<Id>("agent", &request.agent)?;
        let ttl = parse_given("ttl", &request.ttl)?.map_or(DEFAULT_TTL, Span::get);
        if ttl > MAX_TTL {
            return Err(invalid("ttl", "must be at most 1d"));
        }
        at_most("restrict", request.restrict.len(), 16, "policies")?;
        at_most("tools", request.tools.len(), 64, "tools")?;
        at_most("operations", request.operations.len(), 16, "operations")?;
        self.catalog
            .check_policies_exist(call.session().namespace_name(), request.restrict.iter().map(String::as_str))?;
        let known = call.policies().tools();
        if let Some(unknown) = request.tools.iter().find(|name| !known.iter().any(|tool| tool.name == **name)) {
            return Err(invalid("tools", format!("the session's policy has no tool {unknown:?}")));
        }
        let is_unknown = |&number: &i32| Operation::try_from(number).unwrap_or_default() == Operation::Unspecified;
        if request.operations.iter().any(is_unknown) {
            return Err(invalid("operations", "holds one that is not known"));
        }
        let limits = request.limits.unwrap_or_default();
        Duration::try_from_secs_f64(limits.timeout_seconds)
            .map_err(|_| invalid("limits.timeout_seconds", "must not be negative"))?;
        let only_tools = request.operations.is_empty() && !request.tools.is_empty();
        let scope = Scope {
            tenant: member.tenant.to_string(),
            thread: request.thread,
            session_uid: call.session().id().to_owned(),
            agent: agent.to_string(),
            issued_by: member.name.clone(),
            holder: member.holder(),
            access_hash: member.access_hash(),
            expires_at: Timestamp::now() + ttl,
            revocations: Revocations::of(call.session()).ok_or_else(unreadable)?.count(&agent),
            restrict: request.restrict,
            operations: if only_tools { vec![Operation::Tools.into()] } else { request.operations },
            tools: request.tools,
            limits: ScopeLimits {
                timeout_seconds: limits.timeout_seconds,
                calls_per_minute: limits.calls_per_minute,
                concurrency: limits.concurrency,
                commands: limits.commands,
                run_seconds: limits.run_seconds,
                bytes_written: limits.bytes_written,
            },
        };
        let message = format!(
            "For sub-agent {agent}, until {:.0}, restricted by [{}].",
            scope.expires_at,
            scope.restrict.join(", ")
        );
        self.spool.record(call.attribute(Record::lifecycle(call.session(), "token", &message))).await?;
        Ok(IssueTokenResponse {
            token: self.authenticator.sign_scope(&scope),
            expires_at: Some(wire_time(scope.expires_at)),
        })
    }

    pub(super) async fn revoke(&self, member: &Member, request: &RevokeTokensRequest) -> Result<()> {
        let agent = parse_given::<Id>("agent", &request.agent)?;
        loop {
            let session = self.catalog.find_live_session(member, &request.thread)?;
            let mut revocations = Revocations::of(&session).ok_or_else(unreadable)?;
            match &agent {
                None => revocations.revoke_all(),
                Some(agent) if revocations.revoke(agent) => {}
                Some(_) => {
                    return Err(invalid("agent", "too many have been revoked one by one; leave it out to revoke all"));
                }
            }
            let patch =
                json!({"metadata": {"annotations": {SandboxSession::REVOCATIONS: json!(revocations).to_string()}}});
            let version = session.resource_version().unwrap_or_default();
            if self.cluster.sessions.patch_unchanged(&Key::of(&session.metadata), &version, patch).await?.is_some() {
                let whose = agent.map_or("every sub-agent".to_owned(), |agent| format!("sub-agent {agent}"));
                self.spool.note(member.attribute(Record::lifecycle(
                    &session,
                    "tokens revoked",
                    &format!("For {whose}."),
                )));
                return Ok(());
            }
        }
    }
}

fn unreadable() -> Refusal {
    let name = SandboxSession::REVOCATIONS;
    Reason::SessionFailed.because(format!("The session's annotation {name} cannot be read, so no token works for it."))
}
