//! NetworkPolicies. They only add up, so isolation comes from one policy that is there before every pod, and a
//! session's own policy opens what its rules grant.

use k8s_openapi::api::networking::v1::NetworkPolicy;
use kube::ResourceExt;
use serde_json::{Value, json};
use thimble_model::{
    entitlements::{Destination, Grant, Protected, ranges},
    install::{ISOLATION, MANAGED, label, proxy},
    names::short_hash,
    resources::SandboxSession,
};
use thimble_proto::pod::DAEMON_PORT;
use thimble_runtime::cluster::{ApiError, Cache, Cached, Key};

use super::owned_by;

const NAMESPACE_NAME: &str = "kubernetes.io/metadata.name";

/// A NetworkPolicy of ours.
pub struct Policy {
    uid: String,
    pub session: Option<String>,
    spec_hash: String,
}

impl Cached for Policy {
    type Source = NetworkPolicy;

    fn read(policy: NetworkPolicy) -> Result<Self, String> {
        let session = policy.labels().get(label::SESSION).cloned();
        Ok(Self {
            uid: policy.uid().unwrap_or_default(),
            session,
            spec_hash: short_hash([json!(policy.spec).to_string()]),
        })
    }
}

/// Makes the NetworkPolicy what is wanted, or deletes it.
pub async fn ensure_policy(policies: &Cache<Policy>, key: &Key, wanted: Option<Value>) -> Result<(), ApiError> {
    let hash = |wanted: &Value| Some(Policy::read(serde_json::from_value(wanted.clone()).ok()?).ok()?.spec_hash);
    match (wanted, policies.get(key)) {
        (Some(wanted), Some(found)) if hash(&wanted).as_ref() == Some(&found.spec_hash) => Ok(()),
        (Some(wanted), _) => policies.apply(key, &wanted).await.map(drop),
        (None, Some(found)) => policies.delete(key, &found.uid, None).await,
        (None, None) => Ok(()),
    }
}

pub fn isolation_policy(system_namespace: &str) -> Value {
    let part = |component| {
        json!({
            "namespaceSelector": {"matchLabels": {NAMESPACE_NAME: system_namespace}},
            "podSelector": {"matchLabels": {"app.kubernetes.io/name": "thimble", "app.kubernetes.io/component": component}},
        })
    };
    let mut proxy_ports = tcp(&proxy::SANDBOX_PORTS);
    proxy_ports.push(json!({"protocol": "UDP", "port": proxy::DNS_PORT}));
    json!({
        "apiVersion": "networking.k8s.io/v1",
        "kind": "NetworkPolicy",
        "metadata": {"name": ISOLATION, "labels": {MANAGED: "true"}},
        "spec": {
            "podSelector": {"matchLabels": {label::SANDBOX: "true"}},
            "policyTypes": ["Ingress", "Egress"],
            "ingress": [{"from": [part("gateway"), part("operator")], "ports": tcp(&[DAEMON_PORT])}],
            "egress": [{"to": [part("egress")], "ports": proxy_ports}],
        },
    })
}

/// `None` if the session reaches nothing directly.
pub fn session_policy(session: &SandboxSession, grants: &[Grant], protected: &Protected) -> Option<Value> {
    let rule = |grant: &Grant| {
        let peer = match &grant.to {
            Destination::Range(range) => {
                let holes = ranges::holes(*range, &protected.cluster_cidrs);
                // Holes can add up to the whole range, which Kubernetes would refuse.
                (!holes.contains(range)).then(|| json!({"ipBlock": {"cidr": range, "except": unless_empty(holes)}}))?
            }
            Destination::Pods(pods) => json!({
                "namespaceSelector": {"matchLabels": {NAMESPACE_NAME: pods.namespace}},
                "podSelector": {"matchLabels": (!pods.labels.is_empty()).then_some(&pods.labels)},
            }),
            Destination::Host(_) => return None,
        };
        Some(json!({"to": [peer], "ports": unless_empty(tcp(&grant.ports))}))
    };
    let rules = unless_empty(grants.iter().filter_map(rule).collect())?;
    Some(json!({
        "apiVersion": "networking.k8s.io/v1",
        "kind": "NetworkPolicy",
        "metadata": {
            "name": session.child_name(),
            "labels": {MANAGED: "true", label::SESSION: session.name_any()},
            "ownerReferences": owned_by(session),
        },
        "spec": {"podSelector": {"matchLabels": {label::SESSION_UID: session.id()}}, "policyTypes": ["Egress"], "egress": rules},
    }))
}

fn tcp(ports: &[u16]) -> Vec<Value> {
    ports.iter().map(|port| json!({"protocol": "TCP", "port": port})).collect()
}

/// The API server drops empty lists, and what is compared with its answer must too.
fn unless_empty<T>(items: Vec<T>) -> Option<Vec<T>> {
    (!items.is_empty()).then_some(items)
}
