//! How each kind of object is cached and indexed. Pods are in `sandbox`.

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

/// Publishes [`Topic::Settings`] when an object comes, goes or gets a new spec. A change of status alone, such as a
/// template's count of warm pods, wakes nobody.
fn settings_topics<T>(change: &Change<'_, T>, metadata_of: fn(&T) -> &ObjectMeta) -> Vec<Topic> {
    let old = change.old.map(metadata_of).map(|metadata| (&metadata.uid, metadata.generation));
    let new = change.new.map(metadata_of).map(|metadata| (&metadata.uid, metadata.generation));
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
    const KEEPS_LAST_READABLE: bool = true;

    fn read(source: Self::Source) -> Result<Self, String> {
        Ok(source)
    }

    /// A deletion cannot be undone, so the session counts as closed as soon as its deletion begins.
    fn is_gone(metadata: &ObjectMeta) -> bool {
        metadata.deletion_timestamp.is_some()
    }

    fn topics(change: &Change<'_, Self>) -> Vec<Topic> {
        change.both().map(|session| Topic::Session(session.id().to_owned())).collect()
    }

    fn index(&self) -> Vec<String> {
        vec![self.thread_index_term(), Self::of_tenant(&self.spec.tenant), Self::with_uid(self.id())]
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
        let mut terms: Vec<_> = self.ids().iter().map(|id| Self::with_id(id)).collect();
        terms.extend(self.spec.access.iter().filter_map(Access::holder));
        terms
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
        let topics_of = |spec: &SandboxApprovalSpec| {
            [Topic::Session(spec.session_uid.clone()), Topic::Approvals(spec.tenant.clone())]
        };
        change.both().flat_map(|approval| topics_of(&approval.spec)).collect()
    }

    fn index(&self) -> Vec<String> {
        vec![Self::of_session(&self.spec.session_uid), Self::of_tenant(&self.spec.tenant)]
    }
}

/// A CommandPolicy, with its compiled rules or the reason that they do not compile.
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
        let compiled = match self.get(&key) {
            Some(found) => Some(found.policy.clone()),
            None => self.unreadable(&key).map(Err),
        };
        match compiled {
            Some(Ok(policy)) => Ok(policy),
            Some(Err(error)) => Err(format!("it is invalid: {error}")),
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
        let ready = slice.endpoints.into_iter().filter(|endpoint| {
            // Kubernetes defines an unset `ready` as true.
            endpoint.conditions.as_ref().and_then(|conditions| conditions.ready).unwrap_or(true)
        });
        let addresses = ready.filter_map(|endpoint| endpoint.addresses.first()?.parse().ok());
        Ok(Self(addresses.collect()))
    }
}
