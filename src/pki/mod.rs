//! Certificates and keys. The operator makes them, and each part watches its own Secret, so none needs a restart.

mod authority;
mod identity;

pub use self::{
    authority::{Authority, Pair},
    identity::{Identity, ServingCertificate},
};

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

/// In Thimble's namespace it holds the CA for clients, and in each sandbox namespace those that sandboxes trust.
pub const CA_CONFIG_MAP: &str = "thimble-ca";
pub const TRUST_CONFIG_MAP: &str = "thimble-trust";
