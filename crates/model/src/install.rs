//! The names and ports of an install, on which the parts, the chart and the CLI agree.

/// Where the gateway serves clients.
pub const GATEWAY_PORT: u16 = 8443;

pub const KUBELET_PORT: u16 = 10250;

/// The ports of an egress proxy's pod.
pub mod proxy {
    /// The Service maps 53, 80 and 443 to these three.
    pub const DNS_PORT: u16 = 5353;
    pub const HTTP_PORT: u16 = 8080;
    pub const TLS_PORT: u16 = 8443;
    /// All that a sandbox may reach.
    pub const SANDBOX_PORTS: [u16; 4] = [DNS_PORT, HTTP_PORT, TLS_PORT, thimble_proto::pod::PROXY_PORT];
    /// For testing isolation. The proxy accepts anyone here, so only a sandbox's own NetworkPolicy can keep it out.
    pub const CANARY_PORT: u16 = 8099;
}

/// The names of the Secrets in Thimble's namespace.
pub mod secret {
    pub const AUTHORITIES: &str = "thimble-authorities";
    pub const OPERATOR: &str = "thimble-operator-identity";
    pub const GATEWAY: &str = "thimble-gateway-identity";
    pub const EGRESS: &str = "thimble-egress-identity";
    pub const SERVING: &str = "thimble-gateway-tls";
    /// The keys that sign sub-agents' tokens and audit records.
    pub const KEYS: &str = "thimble-keys";
}

/// The keys of those Secrets.
pub mod key {
    pub const CERTIFICATE: &str = "tls.crt";
    pub const PRIVATE: &str = "tls.key";
    pub const CA: &str = "ca.crt";
    pub const EGRESS_CA: &str = "egress-ca.crt";
    pub const EGRESS_CA_PRIVATE: &str = "egress-ca.key";
    /// In the ConfigMap for clients: a name that the gateway's certificate has.
    pub const SERVER_NAME: &str = "server-name";
    pub const TOKENS: &str = "tokens";
    pub const AUDIT: &str = "audit";
}

/// In Thimble's namespace: the CA by which clients verify the gateway.
pub const CA_CONFIG_MAP: &str = "thimble-ca";
/// In each sandbox namespace: the CAs that sandboxes trust.
pub const TRUST_CONFIG_MAP: &str = "thimble-trust";

/// The label of every NetworkPolicy that the operator writes.
pub const MANAGED: &str = "thimble.dev/managed";
/// The NetworkPolicy that isolates every sandbox of a namespace.
pub const ISOLATION: &str = "thimble-isolation";

/// The labels of a sandbox pod.
pub mod label {
    /// On every sandbox pod. The namespace's isolating NetworkPolicy selects by it.
    pub const SANDBOX: &str = "thimble.dev/sandbox";
    pub const TEMPLATE: &str = "thimble.dev/template";
    /// A hash of all that makes two pods interchangeable.
    pub const REVISION: &str = "thimble.dev/revision";
    pub const SESSION: &str = "thimble.dev/session";
    /// Only where the session's own NetworkPolicy must select the pod. Cilium makes an identity for each set of labels.
    pub const SESSION_UID: &str = "thimble.dev/session-uid";
}

/// The annotations of a sandbox pod.
pub mod annotation {
    pub const CLAIM: &str = "thimble.dev/claim";
    pub const INSPECTION: &str = "thimble.dev/inspection";
    /// The term of the leader that made the pod or took it over.
    pub const TERM: &str = "thimble.dev/term";
    /// The pod was given up with its node. Thimble takes it for gone, though its object stays until the node is back.
    pub const ABANDONED: &str = "thimble.dev/abandoned";
}

/// The container of a sandbox pod that installs the daemon.
pub const INSTALLER: &str = "thimble";
/// The kubelet holds a pod's volumes to the sum of its containers' disk limits. The installer's share is room for the
/// daemon's own files, and for what a command writes before the daemon stops it.
pub const INSTALLER_DISK: &str = "2Gi";
/// The container of a sandbox pod that runs commands.
pub const CONTAINER: &str = "sandbox";
