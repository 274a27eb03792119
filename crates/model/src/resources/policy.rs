use kube::CustomResource;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use thimble_policy::PolicySpec;

use super::Condition;

/// What an agent may ask for.
#[derive(CustomResource, Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[kube(
    group = "thimble.dev",
    version = "v1alpha1",
    kind = "CommandPolicy",
    plural = "commandpolicies",
    namespaced,
    status = "CommandPolicyStatus",
    shortname = "cmdpol",
    category = "thimble",
    doc = "What an agent may ask for.",
    printcolumn(name = "Version", type_ = "string", json_path = ".status.version"),
    printcolumn(name = "Ready", type_ = "string", json_path = ".status.conditions[0].status"),
    printcolumn(name = "Error", type_ = "string", json_path = ".status.conditions[0].message"),
    printcolumn(name = "Age", type_ = "date", json_path = ".metadata.creationTimestamp")
)]
#[serde(transparent)]
pub struct CommandPolicySpec(pub PolicySpec);

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct CommandPolicyStatus {
    /// A hash of the policy's meaning. Results and audit records carry it.
    pub version: Option<String>,
    pub observed_generation: Option<i64>,
    #[serde(default)]
    pub conditions: Vec<Condition>,
}
