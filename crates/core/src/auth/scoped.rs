//! Sub-agents' tokens: signed, so that any replica can check them with no lookup.

use aws_lc_rs::hmac;
use base64::{Engine, engine::general_purpose::URL_SAFE_NO_PAD};
use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use thimble_model::resources::SandboxSession;
use thimble_proto::{Result, v1::issue_token_request::Operation};

use super::{Revocations, unauthenticated};

const PREFIX: &str = "thimble_sub_";

#[derive(Clone, Serialize, Deserialize)]
pub struct Scope {
    pub tenant: String,
    pub thread: String,
    pub session_uid: String,
    pub agent: String,
    pub issued_by: String,
    pub holder: String,
    pub access_hash: String,
    pub expires_at: Timestamp,
    /// How often the agent's tokens had been revoked when this one was issued.
    #[serde(default)]
    pub revocations: u64,
    pub restrict: Vec<String>,
    /// Empty means all, here and in `tools`.
    pub operations: Vec<i32>,
    pub tools: Vec<String>,
    pub limits: ScopeLimits,
}

/// Zero sets no limit of its own.
#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub struct ScopeLimits {
    pub timeout_seconds: f64,
    pub calls_per_minute: u32,
    pub concurrency: u32,
    pub commands: u64,
    pub run_seconds: u64,
    pub bytes_written: u64,
}

impl Scope {
    pub fn allows(&self, operation: Operation) -> bool {
        self.operations.is_empty() || self.operations.contains(&operation.into())
    }

    pub(super) fn is_revoked(&self, session: &SandboxSession) -> bool {
        Revocations::of(session).is_none_or(|known| known.count(&self.agent) > self.revocations)
    }

    pub fn allows_tool(&self, name: &str) -> bool {
        self.allows(Operation::Tools) && (self.tools.is_empty() || self.tools.iter().any(|tool| tool == name))
    }

    pub(super) fn sign(&self, key: &hmac::Key) -> String {
        let claims = serde_json::to_vec(self).unwrap_or_default();
        format!("{PREFIX}{}", URL_SAFE_NO_PAD.encode([hmac::sign(key, &claims).as_ref(), &claims].concat()))
    }

    /// `None` if it is another kind of token.
    pub(super) fn read(token: &str, key: &hmac::Key) -> Option<Result<Self>> {
        let bytes = URL_SAFE_NO_PAD.decode(token.strip_prefix(PREFIX)?).unwrap_or_default();
        let claims = bytes.split_at_checked(32).filter(|(tag, claims)| hmac::verify(key, claims, tag).is_ok());
        Some(match claims.and_then(|(_, claims)| serde_json::from_slice::<Self>(claims).ok()) {
            Some(scope) if Timestamp::now() < scope.expires_at => Ok(scope),
            Some(_) => Err(unauthenticated("it has expired")),
            None => Err(unauthenticated("it was not issued here")),
        })
    }
}
