//! The custom resources of `thimble.dev/v1alpha1`. Field comments become their API reference.
#![expect(clippy::duplicated_attributes, reason = "it misreads the repeated printer columns")]

mod approval;
mod condition;
mod egress_rule;
mod index_terms;
mod policy;
mod quantity;
mod session;
mod template;
mod tenant;

use std::collections::BTreeMap;

use k8s_openapi::apiextensions_apiserver::pkg::apis::apiextensions::v1::CustomResourceDefinition;
use kube::CustomResourceExt;
use schemars::{Schema, SchemaGenerator, json_schema};

use crate::names::Variable;

pub use self::{
    approval::{ApprovalState, AskingRule, SandboxApproval, SandboxApprovalSpec, SandboxApprovalStatus},
    condition::{ACCEPTED, Cause, Condition, Problem, READY, SAVED},
    egress_rule::{Cidr, Credential, EgressRule, PodPeer, Scheme, TemplateRule},
    policy::{CommandPolicy, CommandPolicyStatus},
    quantity::{Quantity, Resources},
    session::{Phase, SandboxSession, SandboxSessionSpec, SandboxSessionStatus, SaveCause, Saved},
    template::{SandboxTemplate, SandboxTemplateSpec, SandboxTemplateStatus, VolumeClaim},
    tenant::{Access, Quota, Role, SandboxTenant, SandboxTenantStatus},
};

pub type Env = BTreeMap<Variable, String>;

pub fn definitions() -> [CustomResourceDefinition; 5] {
    [SandboxSession::crd(), SandboxTemplate::crd(), SandboxTenant::crd(), CommandPolicy::crd(), SandboxApproval::crd()]
        .map(keep_on_uninstall)
}

/// Tells Helm and Argo CD never to delete a definition, since that would delete every object of its kind.
fn keep_on_uninstall(mut definition: CustomResourceDefinition) -> CustomResourceDefinition {
    definition.metadata.annotations = Some(BTreeMap::from([
        ("helm.sh/resource-policy".to_owned(), "keep".to_owned()),
        ("argocd.argoproj.io/sync-options".to_owned(), "Prune=false,Delete=false".to_owned()),
    ]));
    definition
}

fn env_schema(_: &mut SchemaGenerator) -> Schema {
    json_schema!({
        "type": "object",
        "maxProperties": 256,
        "additionalProperties": {"type": "string", "maxLength": 32768},
        "x-kubernetes-validations": [{
            "rule": "self.all(name, name.matches('^[A-Za-z_]\\\\w*$'))",
            "message": "a name must be letters, digits or '_', not beginning with a digit",
        }],
    })
}

/// For fields that are left out of JSON unless they are set.
pub fn is_default<T: Default + PartialEq>(value: &T) -> bool {
    *value == T::default()
}
