//! NetworkPolicies. They can only allow more, so isolation comes from one policy that is there before every pod, and
//! a session's own policy opens what its rules grant.

use kube::ResourceExt;
use serde_json::{Value, json};
use thimble_model::{
    entitlements::{Destination, Grant, Protected, ranges},
    install::{ISOLATION, MANAGED, label, proxy},
    resources::SandboxSession,
};
use thimble_proto::pod::DAEMON_PORT;
use thimble_runtime::cluster::owned_by;

const NAMESPACE_NAME: &str = "kubernetes.io/metadata.name";

/// Lets sandboxes be reached only by the gateway and the operator, and reach only the egress proxy.
pub fn isolation_policy(system_namespace: &str) -> Value {
    let part = |component| {
        json!({
            "namespaceSelector": {"matchLabels": {NAMESPACE_NAME: system_namespace}},
            "podSelector": {
                "matchLabels": {"app.kubernetes.io/name": "thimble", "app.kubernetes.io/component": component},
            },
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
    let rules = unless_empty(grants.iter().filter_map(|grant| egress_rule(grant, protected)).collect())?;
    Some(json!({
        "apiVersion": "networking.k8s.io/v1",
        "kind": "NetworkPolicy",
        "metadata": {
            "name": session.owned_object_name(),
            "labels": {MANAGED: "true", label::SESSION: session.name_any()},
            "ownerReferences": owned_by(session),
        },
        "spec": {
            "podSelector": {"matchLabels": {label::SESSION_UID: session.id()}},
            "policyTypes": ["Egress"],
            "egress": rules,
        },
    }))
}

/// `None` for a host name, which is reached through the proxy, and for a range that is wholly the cluster's own.
fn egress_rule(grant: &Grant, protected: &Protected) -> Option<Value> {
    let peer = match &grant.to {
        Destination::Range(range) => {
            let holes = ranges::holes(*range, &protected.cluster_cidrs);
            // Kubernetes refuses an exception that is the whole range.
            if holes.contains(range) {
                return None;
            }
            json!({"ipBlock": {"cidr": range, "except": unless_empty(holes)}})
        }
        Destination::Pods(pods) => json!({
            "namespaceSelector": {"matchLabels": {NAMESPACE_NAME: pods.namespace}},
            "podSelector": {"matchLabels": (!pods.labels.is_empty()).then_some(&pods.labels)},
        }),
        Destination::Host(_) => return None,
    };
    Some(json!({"to": [peer], "ports": unless_empty(tcp(&grant.ports))}))
}

fn tcp(ports: &[u16]) -> Vec<Value> {
    ports.iter().map(|port| json!({"protocol": "TCP", "port": port})).collect()
}

/// The API server drops empty lists, so a manifest must leave them out to compare equal with what is stored.
fn unless_empty<T>(items: Vec<T>) -> Option<Vec<T>> {
    (!items.is_empty()).then_some(items)
}
