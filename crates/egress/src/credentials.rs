//! Finds a rule's credential, as a header.

use std::time::Duration;

use base64::{Engine, engine::general_purpose::STANDARD};
use http::{HeaderName, HeaderValue, header::AUTHORIZATION};
use thimble_model::resources::{Credential, Scheme};
use thimble_runtime::cluster::Key;

use super::sandbox::Sandbox;

/// How long to wait for a missing credential. The watch may not yet have reported a slot that was just filled.
const WATCH_LAG_TIMEOUT: Duration = Duration::from_millis(500);

/// The value of an `Authorization` header for HTTP basic authentication.
pub fn basic(user: &[u8], password: &[u8]) -> String {
    format!("Basic {}", STANDARD.encode([user, password].join(&b':')))
}

/// Where a credential is stored, in the session's namespace.
struct SecretLocation<'a> {
    name: String,
    key: &'a str,
}

impl Sandbox {
    /// The error is shown to the sandbox, so it never holds the credential's value.
    pub async fn header_for(&self, credential: &Credential) -> Result<(HeaderName, HeaderValue), String> {
        let SecretLocation { name, key } = self.locate(credential);
        let secrets = &self.egress.secrets;
        let secret_key = Key::new(self.session.namespace_name(), &name);
        let find_value = || {
            let secret = secrets.get(&secret_key)?;
            let value = secret.0.get(key)?.trim_ascii();
            (!value.is_empty()).then(|| value.to_vec())
        };
        let found = tokio::time::timeout(WATCH_LAG_TIMEOUT, secrets.changes().until(find_value)).await;
        let value = found.map_err(|_| match &credential.slot {
            Some(slot) => format!("the credential slot {slot} has not been filled"),
            None => format!("its credential is missing: there is no Secret {name} with the key {key}"),
        })?;
        to_header(credential, value).ok_or_else(|| "its credential cannot be sent as a header".into())
    }

    fn locate<'a>(&self, credential: &'a Credential) -> SecretLocation<'a> {
        if let Some(slot) = &credential.slot {
            return SecretLocation { name: self.session.owned_object_name(), key: slot };
        }
        let pattern = credential.secret.as_deref().unwrap_or_default();
        SecretLocation {
            name: pattern.replace("{tenant}", &self.session.spec.tenant),
            key: credential.key.as_deref().unwrap_or("token"),
        }
    }
}

/// Returns `None` if the name or the value has characters that a header cannot.
fn to_header(credential: &Credential, secret: Vec<u8>) -> Option<(HeaderName, HeaderValue)> {
    let name = match credential.scheme {
        Scheme::Bearer | Scheme::Basic => AUTHORIZATION,
        Scheme::Custom => credential.header.as_deref().unwrap_or_default().parse().ok()?,
    };
    let value = match credential.scheme {
        Scheme::Bearer => [b"Bearer ", &secret[..]].concat(),
        Scheme::Basic => {
            let username = credential.username.as_deref().unwrap_or_default();
            basic(username.as_bytes(), &secret).into_bytes()
        }
        Scheme::Custom => secret,
    };
    let value = HeaderValue::try_from(value).ok()?;
    Some((name, value))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_scheme_decides_the_header() {
        let cases = [
            (Scheme::Bearer, "abc", Some("authorization: Bearer abc")),
            (Scheme::Basic, "abc", Some("authorization: Basic bWU6YWJj")),
            (Scheme::Custom, "abc", Some("x-key: abc")),
            (Scheme::Bearer, "abc\r\nx: y", None),
        ];
        for (scheme, secret, expected) in cases {
            let credential = Credential {
                secret: None,
                key: None,
                slot: None,
                scheme,
                username: Some("me".into()),
                header: Some("X-Key".into()),
            };
            let header = to_header(&credential, secret.into());
            let line = header.map(|(name, value)| format!("{name}: {}", value.to_str().unwrap()));
            assert_eq!(line.as_deref(), expected, "{scheme:?}");
        }
    }
}
