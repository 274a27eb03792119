//! Index terms: the strings under which the caches file resources, and by which callers look them up.

use super::{Access, SandboxApproval, SandboxSession, SandboxTenant};

impl SandboxSession {
    /// The term includes the namespace, so that a session in one namespace cannot take over a thread of another.
    pub fn of_thread(namespace: &str, tenant: &str, thread: &str) -> String {
        format!("thread {namespace} {tenant} {thread}")
    }

    pub fn thread_index_term(&self) -> String {
        Self::of_thread(self.namespace_name(), &self.spec.tenant, &self.spec.thread)
    }

    pub fn of_tenant(id: &str) -> String {
        format!("tenant {id}")
    }

    pub fn with_uid(uid: &str) -> String {
        format!("uid {uid}")
    }
}

impl SandboxTenant {
    /// An exact id, or a pattern as it is written.
    pub fn with_id(id: &str) -> String {
        format!("id {id}")
    }
}

impl Access {
    pub fn of_service_account(namespace: &str, name: &str) -> String {
        format!("system:serviceaccount:{namespace}:{name}")
    }

    pub fn of_issuer(name: &str) -> String {
        format!("issuer {name}")
    }

    pub fn of_key(sha256: &str) -> String {
        format!("key {}", sha256.to_ascii_lowercase())
    }

    /// The index term of the credentials that this entry can match: its service account, OIDC issuer or API key.
    pub fn holder(&self) -> Option<String> {
        if let Some(account) = &self.service_account {
            return Some(Self::of_service_account(&account.namespace, &account.name));
        }
        if let Some(oidc) = &self.oidc {
            return Some(Self::of_issuer(&oidc.issuer));
        }
        self.api_key.as_ref().map(|key| Self::of_key(&key.sha256))
    }
}

impl SandboxApproval {
    pub fn of_session(uid: &str) -> String {
        format!("session {uid}")
    }

    pub fn of_tenant(id: &str) -> String {
        format!("tenant {id}")
    }
}
