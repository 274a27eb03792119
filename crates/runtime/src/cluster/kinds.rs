//! How each of the other kinds is cached and found.

use std::{collections::BTreeMap, net::IpAddr, sync::Arc};

use k8s_openapi::{
    api::{core::v1::Secret, discovery::v1::EndpointSlice},
    apimachinery::pkg::apis::meta::v1::ObjectMeta,
};
use kube::ResourceExt;
use thimble_model::resources::{
    Access, CommandPolicy, CommandPolicyStatus, SandboxApproval, SandboxApprovalSpec, SandboxSession, SandboxTemplate,
    SandboxTenant,
};
use thimble_policy::Policy;

use super::{Cache, Cached, Change, Key, Topic};

/// A change of status, as of a template's count of warm pods, concerns nobody.
fn settings_topics<T>(change: &Change<'_, T>, metadata: fn(&T) -> &ObjectMeta) -> Vec<Topic> {
    let [old, new] = [change.old, change.new].map(|object| object.map(metadata).map(|it| (&it.uid, it.generation)));
    if old == new { Vec::new() } else { vec![Topic::Settings] }
}

impl<'a> Change<'a, SandboxSession> {
    /// The session that was deleted, or replaced by another of its name.
    pub fn gone(&self) -> Option<&'a SandboxSession> {
        self.old.filter(|old| self.new.is_none_or(|new| new.id() != old.id()))
    }
}

impl Cached for SandboxSession {
    type Source = Self;
    const OUTLIVES_BAD_EDIT: bool = true;

    fn read(source: Self::Source) -> Result<Self, String> {
        Ok(source)
    }

    /// A deletion cannot be taken back, so the session is closed from its start.
    fn is_gone(metadata: &ObjectMeta) -> bool {
        metadata.deletion_timestamp.is_some()
    }

    fn topics(change: &Change<'_, Self>) -> Vec<Topic> {
        change.both().map(|session| Topic::Session(session.id().to_owned())).collect()
    }

    fn index(&self) -> Vec<String> {
        vec![self.of_same_thread(), Self::of_tenant(&self.spec.tenant), Self::with_uid(self.id())]
    }
}

impl Cached for SandboxTemplate {
    type Source = Self;

    fn read(source: Self::Source) -> Result<Self, String> {
        Ok(source)
    }

    fn topics(change: &Change<'_, Self>) -> Vec<Topic> {
        settings_topics(change, |template| &template.metadata)
    }
}

impl Cached for SandboxTenant {
    type Source = Self;

    fn read(source: Self::Source) -> Result<Self, String> {
        Ok(source)
    }

    fn topics(change: &Change<'_, Self>) -> Vec<Topic> {
        settings_topics(change, |tenant| &tenant.metadata)
    }

    fn index(&self) -> Vec<String> {
        self.ids()
            .iter()
            .map(|id| Self::with_id(id))
            .chain(self.spec.access.iter().filter_map(Access::holder))
            .collect()
    }
}

impl Cached for SandboxApproval {
    type Source = Self;

    fn read(source: Self::Source) -> Result<Self, String> {
        Ok(source)
    }

    /// Deleting an approval takes back what it grants.
    fn is_gone(metadata: &ObjectMeta) -> bool {
        metadata.deletion_timestamp.is_some()
    }

    fn topics(change: &Change<'_, Self>) -> Vec<Topic> {
        let of = |spec: &SandboxApprovalSpec| {
            [Topic::Session(spec.session_uid.clone()), Topic::Approvals(spec.tenant.clone())]
        };
        change.both().flat_map(|approval| of(&approval.spec)).collect()
    }

    fn index(&self) -> Vec<String> {
        vec![Self::of_session(&self.spec.session_uid), Self::of_tenant(&self.spec.tenant)]
    }
}

/// A CommandPolicy, ready to judge.
pub struct CompiledPolicy {
    pub metadata: ObjectMeta,
    pub status: CommandPolicyStatus,
    pub policy: Result<Arc<Policy>, String>,
}

impl Cached for CompiledPolicy {
    type Source = CommandPolicy;

    fn read(source: Self::Source) -> Result<Self, String> {
        let policy =
            Policy::compile(&source.name_any(), &source.spec.0).map(Arc::new).map_err(|error| error.to_string());
        Ok(Self { metadata: source.metadata, status: source.status.unwrap_or_default(), policy })
    }

    fn topics(change: &Change<'_, Self>) -> Vec<Topic> {
        settings_topics(change, |policy| &policy.metadata)
    }
}

impl Cache<CompiledPolicy> {
    /// The policy, or why it denies everything.
    pub fn usable(&self, namespace: &str, name: &str) -> Result<Arc<Policy>, String> {
        let key = Key::new(namespace, name);
        let found = self.get(&key).map(|found| found.policy.clone()).or_else(|| self.unreadable(&key).map(Err));
        match found {
            Some(policy) => policy.map_err(|error| format!("it is invalid: {error}")),
            None => Err(format!("there is no CommandPolicy {name} in {namespace}")),
        }
    }
}

pub struct SecretData(pub BTreeMap<String, Vec<u8>>);

impl SecretData {
    pub fn require(&self, key: &str) -> Result<&[u8], String> {
        self.0.get(key).map(Vec::as_slice).ok_or_else(|| format!("the Secret has no {key}"))
    }
}

impl From<Secret> for SecretData {
    fn from(secret: Secret) -> Self {
        Self(secret.data.into_iter().flatten().map(|(key, value)| (key, value.0)).collect())
    }
}

impl Cached for SecretData {
    type Source = Secret;

    fn read(secret: Secret) -> Result<Self, String> {
        Ok(secret.into())
    }
}

/// The addresses of a Service's ready pods.
pub struct ReadyPods(pub Vec<IpAddr>);

impl Cached for ReadyPods {
    type Source = EndpointSlice;

    fn read(slice: EndpointSlice) -> Result<Self, String> {
        let ready = slice
            .endpoints
            .into_iter()
            .filter(|endpoint| endpoint.conditions.as_ref().and_then(|is| is.ready) != Some(false));
        Ok(Self(ready.filter_map(|endpoint| endpoint.addresses.first()?.parse().ok()).collect()))
    }
}
