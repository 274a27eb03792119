//! Sub-agents' tokens: signed, so that any replica can check them with no lookup.

use aws_lc_rs::hmac;
use base64::{Engine, engine::general_purpose::URL_SAFE_NO_PAD};
use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use thimble_model::resources::SandboxSession;
use thimble_proto::{Result, v1::issue_token_request::Operation};

use super::{Revocations, unauthenticated};

const PREFIX: &str = "thimble_sub_";
const TAG_BYTES: usize = 32;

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
        let tag = hmac::sign(key, &claims);
        format!("{PREFIX}{}", URL_SAFE_NO_PAD.encode([tag.as_ref(), &claims].concat()))
    }

    /// `None` if it is another kind of token.
    pub(super) fn read(token: &str, key: &hmac::Key, now: Timestamp) -> Option<Result<Self>> {
        let encoded = token.strip_prefix(PREFIX)?;
        Some(match Self::verify(encoded, key) {
            Some(scope) if now < scope.expires_at => Ok(scope),
            Some(_) => Err(unauthenticated("it has expired")),
            None => Err(unauthenticated("it was not issued here")),
        })
    }

    fn verify(encoded: &str, key: &hmac::Key) -> Option<Self> {
        let bytes = URL_SAFE_NO_PAD.decode(encoded).ok()?;
        let (tag, claims) = bytes.split_at_checked(TAG_BYTES)?;
        hmac::verify(key, claims, tag).ok()?;
        serde_json::from_slice(claims).ok()
    }
}

/// For the sub-agent `helper`, with no restriction, until second 100.
#[cfg(test)]
pub fn example_scope() -> Scope {
    Scope {
        tenant: "acme".into(),
        thread: "x".into(),
        session_uid: "u".into(),
        agent: "helper".into(),
        issued_by: "backend".into(),
        holder: "h".into(),
        access_hash: "a".into(),
        expires_at: Timestamp::constant(100, 0),
        revocations: 0,
        restrict: Vec::new(),
        operations: Vec::new(),
        tools: Vec::new(),
        limits: ScopeLimits::default(),
    }
}

#[cfg(test)]
mod tests {
    use kube::ResourceExt;
    use thimble_model::testing::session;

    use super::*;

    fn key(secret: &[u8]) -> hmac::Key {
        hmac::Key::new(hmac::HMAC_SHA256, secret)
    }

    /// The agent that the token names, or why it is refused.
    fn read(token: &str, second: i64) -> Option<String> {
        let outcome = Scope::read(token, &key(b"ours"), Timestamp::constant(second, 0))?;
        Some(outcome.map_or_else(|refusal| refusal.message, |scope| scope.agent))
    }

    #[test]
    fn a_token_works_until_it_expires_and_only_with_the_key_that_signed_it() {
        let ours = example_scope().sign(&key(b"ours"));
        let foreign = example_scope().sign(&key(b"theirs"));
        let not_ours = "The credential is refused: it was not issued here.";
        for (token, second, expected) in [
            (ours.as_str(), 99, Some("helper")),
            (&ours, 100, Some("The credential is refused: it has expired.")),
            (&foreign, 99, Some(not_ours)),
            (PREFIX, 99, Some(not_ours)),
            ("an-api-key", 99, None),
        ] {
            assert_eq!(read(token, second).as_deref(), expected, "{token} at {second}");
        }
    }

    #[test]
    fn a_token_with_any_byte_changed_is_refused() {
        let token = example_scope().sign(&key(b"ours"));
        let bytes = URL_SAFE_NO_PAD.decode(&token[PREFIX.len()..]).unwrap();
        for index in 0..bytes.len() {
            let mut changed = bytes.clone();
            changed[index] ^= 1;
            assert!(Scope::verify(&URL_SAFE_NO_PAD.encode(changed), &key(b"ours")).is_none(), "byte {index}");
        }
    }

    #[test]
    fn a_token_is_revoked_once_its_agents_count_has_risen_or_cannot_be_read() {
        for (annotation, count_at_issue, is_revoked) in [
            (None, 0, false),
            (Some(r#"{"all":0,"agents":{"other":1}}"#), 0, false),
            (Some(r#"{"all":0,"agents":{"helper":1}}"#), 0, true),
            (Some(r#"{"all":0,"agents":{"helper":1}}"#), 1, false),
            (Some(r#"{"all":2,"agents":{}}"#), 1, true),
            (Some("damaged"), 9, true),
        ] {
            let mut session = session("", "");
            let entry = annotation.map(|text| (SandboxSession::REVOCATIONS.to_owned(), text.to_owned()));
            session.annotations_mut().extend(entry);
            let scope = Scope { revocations: count_at_issue, ..example_scope() };
            assert_eq!(scope.is_revoked(&session), is_revoked, "{annotation:?}");
        }
    }

    #[test]
    fn a_tool_must_pass_both_the_operations_and_the_list_of_tools() {
        for (operations, tools, is_allowed) in [
            (&[][..], &[][..], true),
            (&[Operation::Tools], &["lint"], true),
            (&[Operation::Tools], &["deploy"], false),
            (&[Operation::Exec], &["lint"], false),
        ] {
            let scope = Scope {
                operations: operations.iter().map(|&operation| operation.into()).collect(),
                tools: tools.iter().map(|&name| String::from(name)).collect(),
                ..example_scope()
            };
            assert_eq!(scope.allows_tool("lint"), is_allowed, "{operations:?} {tools:?}");
        }
    }
}
