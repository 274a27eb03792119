//! Who is calling, and for which tenant they may act.

mod access;
mod jwt;
mod key_set;
mod revocations;
mod scoped;

use std::{num::NonZeroU32, sync::Arc};

use aws_lc_rs::hmac;
use governor::{DefaultDirectRateLimiter, Quota, RateLimiter};
use http::HeaderValue;
use serde_json::Value;
use thimble_audit::{Kind, NO_TENANT, Record};
use thimble_model::{
    names::sha256,
    resources::{Access, Role},
};
use thimble_proto::Reason;
use thimble_runtime::{cluster::Kubernetes, metrics};

use self::jwt::Verifier;
use super::{Gateway, buffers::CallBuffers};

pub use self::{
    access::Member,
    revocations::Revocations,
    scoped::{Scope, ScopeLimits},
};

const MAX_TOKEN: usize = 16 << 10;

pub enum Principal {
    /// By its Kubernetes user name.
    ServiceAccount(String),
    /// By its SHA-256.
    ApiKey(String),
    Oidc {
        issuer: String,
        groups: Vec<String>,
        claims: Value,
    },
    SubAgent(Box<Scope>),
}

/// Only [`Gateway::authenticate`] makes one.
#[derive(Clone)]
pub struct Caller {
    principal: Arc<Principal>,
    /// So that a call that lasts can be checked again.
    header: Option<HeaderValue>,
    pub trace_id: String,
    pub buffers: Arc<CallBuffers>,
}

impl Caller {
    pub fn scope(&self) -> Option<&Scope> {
        if let Principal::SubAgent(scope) = &*self.principal { Some(scope) } else { None }
    }
}

pub struct Authenticator {
    token_key: hmac::Key,
    verifier: Arc<Verifier>,
    /// A flood of strangers must not fill the spool.
    failure_records: DefaultDirectRateLimiter,
}

impl Authenticator {
    pub fn new(kubernetes: Kubernetes, token_key: &[u8], issuers: &str) -> anyhow::Result<Self> {
        Ok(Self {
            token_key: hmac::Key::new(hmac::HMAC_SHA256, token_key),
            verifier: Verifier::new(kubernetes, issuers)?,
            failure_records: limiter(10, 200),
        })
    }
}

fn limiter(per_second: u32, burst: u32) -> DefaultDirectRateLimiter {
    let positive = |number| NonZeroU32::new(number).unwrap_or(NonZeroU32::MIN);
    RateLimiter::direct(Quota::per_second(positive(per_second)).allow_burst(positive(burst)))
}

fn unauthenticated(why: impl std::fmt::Display) -> tonic::Status {
    Reason::Unauthenticated.because(format!("The credential is refused: {why}."))
}

impl Gateway {
    pub async fn authenticate(
        &self,
        header: Option<HeaderValue>,
        trace_id: String,
        buffers: Arc<CallBuffers>,
    ) -> tonic::Result<Caller> {
        match self.identify(header.as_ref()).await {
            Ok(principal) => Ok(Caller { principal, header, trace_id, buffers }),
            Err(status) => {
                Err(self.turn_away(Record { trace_id, ..Record::new(Kind::Authentication, NO_TENANT) }, status))
            }
        }
    }

    /// For a call that lasts: its credential may have expired, or lost its role.
    pub async fn reauthorize(&self, member: &Member, role: Role) -> tonic::Result<Member> {
        let Caller { header, trace_id, buffers, .. } = member.caller.clone();
        let caller = self.authenticate(header, trace_id, buffers).await?;
        self.authorize(caller, &member.tenant, &[role])
    }

    async fn identify(&self, header: Option<&HeaderValue>) -> tonic::Result<Arc<Principal>> {
        let header = header.and_then(|value| value.to_str().ok()?.split_once(' '));
        let token = header.filter(|(scheme, token)| scheme.eq_ignore_ascii_case("bearer") && token.len() <= MAX_TOKEN);
        let token =
            token.ok_or_else(|| unauthenticated("the call has no `authorization: Bearer TOKEN` header"))?.1.trim();
        if let Some(scope) = Scope::read(token, &self.authenticator.token_key) {
            let scope = scope?;
            if self.cluster.session(&scope.session_uid).is_some_and(|session| scope.is_revoked(&session)) {
                return Err(unauthenticated("it has been revoked"));
            }
            return Ok(Arc::new(Principal::SubAgent(Box::new(scope))));
        }
        let hash = sha256(token.as_bytes());
        if let Some(principal) = self.authenticator.verifier.remembered(&hash, token) {
            principal
        } else if self.cluster.tenants.find(&Access::of_key(&hash)).is_empty() {
            self.authenticator.verifier.verify(hash, token).await
        } else {
            Ok(Arc::new(Principal::ApiKey(hash)))
        }
    }

    /// Counts and records a caller's failure to get in.
    fn turn_away(&self, record: Record, status: tonic::Status) -> tonic::Status {
        let reason = Reason::of(&status).unwrap_or(Reason::Unauthenticated).as_str();
        metrics::REFUSALS.with_label_values(&[reason]).inc();
        if self.authenticator.failure_records.check().is_ok() {
            self.spool.note_if_room(Record { error: reason.into(), message: status.message().into(), ..record });
        }
        status
    }

    pub fn sign_scope(&self, scope: &Scope) -> String {
        scope.sign(&self.authenticator.token_key)
    }
}
