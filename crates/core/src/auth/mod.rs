//! Who is calling, and for which tenant they may act.

mod access;
mod admission;
mod claims;
mod jwt;
mod key_set;
mod oidc;
mod revocations;
mod scoped;

use std::{num::NonZeroU32, sync::Arc};

use aws_lc_rs::hmac;
use governor::{DefaultDirectRateLimiter, Quota, RateLimiter};
use serde_json::Value;
use thimble_audit::{Kind, NO_TENANT, Record};
use thimble_model::{
    names::sha256,
    resources::{Access, Role},
};
use thimble_proto::{Reason, Refusal, Result};
use thimble_runtime::{cluster::Cluster, metrics};
use thimble_store::trail::Spool;

use self::{jwt::Verifier, oidc::Admitted};
use crate::buffers::CallBuffers;

pub use self::{
    access::Member,
    admission::Admission,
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
        /// The name of the first entry for its issuer's URL, whether or not that one admits it. A person is thereby the
        /// same caller through every entry, and cannot approve their own request with a token for another audience.
        first_name: String,
        admitted: Vec<Admitted>,
        claims: Value,
    },
    SubAgent(Box<Scope>),
}

/// Only [`Authenticator::authenticate`] makes one.
#[derive(Clone)]
pub struct Caller {
    principal: Arc<Principal>,
    /// So that a call that lasts can be checked again.
    token: Option<Arc<str>>,
    pub(crate) trace_id: String,
    pub(crate) buffers: Arc<CallBuffers>,
}

impl Caller {
    pub fn scope(&self) -> Option<&Scope> {
        if let Principal::SubAgent(scope) = &*self.principal { Some(scope) } else { None }
    }
}

pub struct Authenticator {
    cluster: Arc<Cluster>,
    spool: Arc<Spool>,
    token_key: hmac::Key,
    verifier: Arc<Verifier>,
    /// A flood of strangers must not fill the spool.
    failure_records: DefaultDirectRateLimiter,
}

impl Authenticator {
    pub(crate) fn new(
        cluster: Arc<Cluster>,
        spool: Arc<Spool>,
        token_key: &[u8],
        issuers: &str,
    ) -> anyhow::Result<Self> {
        Ok(Self {
            token_key: hmac::Key::new(hmac::HMAC_SHA256, token_key),
            verifier: Verifier::new(cluster.kubernetes.clone(), issuers)?,
            failure_records: limiter(10, 200),
            cluster,
            spool,
        })
    }
}

fn limiter(per_second: u32, burst: u32) -> DefaultDirectRateLimiter {
    let positive = |number| NonZeroU32::new(number).unwrap_or(NonZeroU32::MIN);
    RateLimiter::direct(Quota::per_second(positive(per_second)).allow_burst(positive(burst)))
}

fn unauthenticated(why: impl std::fmt::Display) -> Refusal {
    Reason::Unauthenticated.because(format!("The credential is refused: {why}."))
}

impl Authenticator {
    /// `token` is the bearer token, if the call has one. `trace_id` may be empty.
    pub async fn authenticate(
        &self,
        token: Option<Arc<str>>,
        trace_id: String,
        buffers: Arc<CallBuffers>,
    ) -> Result<Caller> {
        match self.identify(token.as_deref()).await {
            Ok(principal) => Ok(Caller { principal, token, trace_id, buffers }),
            Err(refusal) => {
                Err(self.record_refusal(Record { trace_id, ..Record::new(Kind::Authentication, NO_TENANT) }, refusal))
            }
        }
    }

    /// For a call that lasts: its credential may have expired, or lost its role.
    pub(crate) async fn reauthorize(&self, member: &Member, role: Role) -> Result<Member> {
        let Caller { token, trace_id, buffers, .. } = member.caller.clone();
        let caller = self.authenticate(token, trace_id, buffers).await?;
        self.authorize(caller, &member.tenant, &[role])
    }

    async fn identify(&self, token: Option<&str>) -> Result<Arc<Principal>> {
        let Some(token) = token.filter(|token| token.len() <= MAX_TOKEN) else {
            return Err(unauthenticated("the call has no `authorization: Bearer TOKEN` header"));
        };
        let token = token.trim();
        if let Some(scope) = Scope::read(token, &self.token_key, jiff::Timestamp::now()) {
            let scope = scope?;
            if self.cluster.session(&scope.session_uid).is_some_and(|session| scope.is_revoked(&session)) {
                return Err(unauthenticated("it has been revoked"));
            }
            return Ok(Arc::new(Principal::SubAgent(Box::new(scope))));
        }
        let hash = sha256(token.as_bytes());
        if let Some(principal) = self.verifier.remembered(&hash, token) {
            principal
        } else if self.cluster.tenants.find(&Access::of_key(&hash)).is_empty() {
            self.verifier.verify(hash, token).await
        } else {
            Ok(Arc::new(Principal::ApiKey(hash)))
        }
    }

    /// Counts and records a caller's failure to get in.
    fn record_refusal(&self, record: Record, refusal: Refusal) -> Refusal {
        let reason = refusal.reason.as_str();
        metrics::REFUSALS.with_label_values(&[reason]).inc();
        if self.failure_records.check().is_ok() {
            self.spool.note_if_room(Record { error: reason.into(), message: refusal.message.clone(), ..record });
        }
        refusal
    }

    pub(crate) fn sign_scope(&self, scope: &Scope) -> String {
        scope.sign(&self.token_key)
    }
}
