//! Resources for unit tests, written as YAML.
#![expect(clippy::unwrap_used, clippy::missing_panics_doc, reason = "only tests call it")]

use std::sync::Arc;

use crate::{
    entitlements::{Entitlements, Protected},
    resources::{SandboxSession, SandboxTemplate},
};

pub fn from_yaml<T: serde::de::DeserializeOwned>(text: &str) -> T {
    serde_saphyr::from_str(text).unwrap()
}

pub fn session(spec: &str, status: &str) -> SandboxSession {
    from_yaml(&format!(
        "{{metadata: {{name: s, namespace: ns, uid: u, creationTimestamp: '2027-01-01T00:00:00Z'}},
              spec: {{tenant: t, thread: x, {spec}}}, status: {{{status}}}}}"
    ))
}

pub fn template(spec: &str) -> SandboxTemplate {
    from_yaml(&format!("{{metadata: {{name: default, namespace: ns, uid: t}}, spec: {{image: i, {spec}}}}}"))
}

/// The entitlements of a new session with this spec, under a template whose spec is `offer`.
pub fn entitlements(spec: &str, offer: &str) -> Entitlements {
    entitlements_of(&session(spec, ""), offer)
}

pub fn entitlements_of(session: &SandboxSession, offer: &str) -> Entitlements {
    let tenant = from_yaml("{metadata: {name: t}, spec: {}}");
    Entitlements::new(session, Arc::new(tenant), Arc::new(template(offer)), &Protected::default())
}
