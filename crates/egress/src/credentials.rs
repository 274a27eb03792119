//! Finds a rule's credential, as a header.

use std::time::Duration;

use base64::{Engine, engine::general_purpose::STANDARD};
use http::{HeaderName, HeaderValue, header::AUTHORIZATION};
use thimble_model::resources::{Credential, Scheme};
use thimble_runtime::cluster::Key;

use super::visitor::Visitor;

/// A slot may have been filled a moment ago.
const CATCH_UP: Duration = Duration::from_millis(500);

pub fn basic(user: &[u8], password: &[u8]) -> String {
    format!("Basic {}", STANDARD.encode([user, password].join(&b':')))
}

impl Visitor {
    /// The error never holds the value.
    pub async fn header_for(&self, credential: &Credential) -> Result<(HeaderName, HeaderValue), String> {
        let (name, key, missing) = match (&credential.slot, &credential.secret) {
            (Some(slot), _) => {
                (self.session.child_name(), &**slot, format!("the credential slot {slot} has not been filled"))
            }
            (None, secret) => {
                let (name, key) = (
                    secret.as_deref().unwrap_or_default().replace("{tenant}", &self.session.spec.tenant),
                    credential.key.as_deref().unwrap_or("token"),
                );
                let missing = format!("its credential is missing: there is no Secret {name} with the key {key}");
                (name, key, missing)
            }
        };
        let (egress, secret) = (&self.egress, Key::new(self.session.namespace_name(), &name));
        let find = || {
            egress
                .secrets
                .get(&secret)?
                .0
                .get(key)
                .map(|value| value.trim_ascii().to_vec())
                .filter(|value| !value.is_empty())
        };
        let value = tokio::time::timeout(CATCH_UP, egress.secrets.changes().until(find)).await.map_err(|_| missing)?;
        let (header, text) = match credential.scheme {
            Scheme::Bearer => (Ok(AUTHORIZATION), [b"Bearer ", &value[..]].concat()),
            Scheme::Basic => {
                (Ok(AUTHORIZATION), basic(credential.username.as_deref().unwrap_or_default().as_bytes(), &value).into())
            }
            Scheme::Custom => (credential.header.as_deref().unwrap_or_default().parse(), value),
        };
        header
            .ok()
            .zip(HeaderValue::try_from(text).ok())
            .ok_or_else(|| "its credential cannot be sent as a header".into())
    }
}
