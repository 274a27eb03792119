use std::collections::BTreeMap;

use kube::CustomResource;
use schemars::{JsonSchema, json_schema};
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};
use thimble_policy::Span;

use super::{Condition, Env, Quantity, Resources, TemplateRule, env_schema, is_default};
use crate::names::ObjectName;

/// What a session gets, and the most that it may ask for.
#[derive(CustomResource, Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[kube(
    group = "thimble.dev",
    version = "v1alpha1",
    kind = "SandboxTemplate",
    namespaced,
    status = "SandboxTemplateStatus",
    shortname = "sbxtemplate",
    category = "thimble",
    doc = "What a session gets, and the most that it may ask for.",
    validation = Rule::new("size(self.metadata.name) <= 63").message("metadata.name must be at most 63 characters"),
    printcolumn(name = "Image", type_ = "string", json_path = ".spec.image"),
    printcolumn(name = "Policy", type_ = "string", json_path = ".spec.policy"),
    printcolumn(name = "Warm", type_ = "integer", json_path = ".status.warm"),
    printcolumn(name = "Reason", type_ = "string", json_path = ".status.conditions[0].reason"),
    printcolumn(name = "Age", type_ = "date", json_path = ".metadata.creationTimestamp")
)]
#[serde(rename_all = "camelCase")]
pub struct SandboxTemplateSpec {
    /// Any Linux image. Its entrypoint and user are not used.
    #[schemars(length(min = 1, max = 512))]
    pub image: String,
    /// A CommandPolicy in this namespace.
    #[serde(default = "default_policy")]
    pub policy: String,
    /// How many pods to keep ready. A template with a volume claim keeps none.
    #[serde(default = "default_warm")]
    #[schemars(with = "i32", range(min = 0, max = 1000))]
    pub warm: usize,
    /// Default: 24h, or `maxTtl` if that is shorter.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub ttl: Option<Span>,
    /// Default: 30d, or `ttl` if that is longer.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub max_ttl: Option<Span>,
    /// Default: 15m.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub idle_timeout: Option<Span>,
    /// Limits. Default: 1 CPU, 2Gi of memory, 10Gi of disk and 1024 processes.
    #[serde(default, skip_serializing_if = "is_default")]
    pub resources: Resources,
    /// The most that a session may ask for. Default: `resources`.
    #[serde(default, skip_serializing_if = "is_default")]
    pub max_resources: Resources,
    /// What the scheduler reserves. Default: 1/100 of the CPU and disk limits, and 1/32 of the memory limit.
    #[serde(default, skip_serializing_if = "is_default")]
    pub requests: Requests,
    /// Variables for every command. The policy does not judge these.
    #[serde(default, skip_serializing_if = "Env::is_empty")]
    #[schemars(schema_with = "env_schema")]
    pub env: Env,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub runtime_class_name: Option<ObjectName>,
    /// Run commands as root, on a writable root file system. Needs `hostUsers: false` in the `podTemplate`, or a
    /// runtime class that the chart lists as sandboxed.
    #[serde(default, skip_serializing_if = "is_default")]
    pub root: bool,
    /// Granted to sessions that name no rules of their own.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(max = 64))]
    pub egress: Vec<TemplateRule>,
    /// What else a session may ask for.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(max = 64))]
    pub egress_on_request: Vec<TemplateRule>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub workspace: Workspace,
    /// Scheduling, pull secrets, read-only data, sidecars and devices. Anything else is refused.
    #[serde(default, skip_serializing_if = "is_default")]
    pub pod_template: PodTemplate,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Requests {
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(with = "Quantity")]
    pub cpu: Option<Quantity>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(with = "Quantity")]
    pub memory: Option<Quantity>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(with = "Quantity")]
    pub disk: Option<Quantity>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Workspace {
    /// Keep /workspace and the home directory on a volume, which outlives a pod but not its session. A session
    /// that has started keeps its files where they are.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub volume_claim: Option<VolumeClaim>,
    /// How often changed files are checkpointed while no call ends, as during a long command. Default: 5m.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub checkpoint_interval: Option<Span>,
    /// Checkpoint after each call that changes files, and keep earlier checkpoints to undo to. Default: true.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub history: Option<bool>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct VolumeClaim {
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub storage_class_name: Option<String>,
    /// Default: the session's disk limit.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(with = "Quantity")]
    pub size: Option<Quantity>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct PodTemplate {
    #[serde(default, skip_serializing_if = "is_default")]
    pub metadata: PodMetadata,
    /// Part of a pod's spec. The container named `sandbox` is the one that runs commands; others are sidecars.
    #[serde(default, skip_serializing_if = "Map::is_empty")]
    #[schemars(schema_with = "any_object")]
    pub spec: Map<String, Value>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct PodMetadata {
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub labels: BTreeMap<String, String>,
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub annotations: BTreeMap<String, String>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct SandboxTemplateStatus {
    /// How many pods are ready to be claimed.
    pub warm: Option<i32>,
    pub observed_generation: Option<i64>,
    #[serde(default)]
    pub conditions: Vec<Condition>,
}

fn default_policy() -> String {
    "coding".into()
}

fn default_warm() -> usize {
    2
}

fn any_object(_: &mut schemars::SchemaGenerator) -> schemars::Schema {
    json_schema!({"type": "object", "x-kubernetes-preserve-unknown-fields": true})
}
