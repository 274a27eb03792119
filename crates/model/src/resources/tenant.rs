use std::num::NonZeroU32;

use kube::{CustomResource, ResourceExt};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use thimble_policy::Rate;

use super::{Cause, Condition, Problem, Quantity, is_default};
use crate::names::ObjectName;

/// Who may act for a tenant, and how much it may use.
#[derive(CustomResource, Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[kube(
    group = "thimble.dev",
    version = "v1alpha1",
    kind = "SandboxTenant",
    status = "SandboxTenantStatus",
    shortname = "sbxtenant",
    category = "thimble",
    doc = "Who may act for a tenant, and how much it may use.",
    printcolumn(name = "Namespace", type_ = "string", json_path = ".spec.namespace"),
    printcolumn(name = "Sessions", type_ = "integer", json_path = ".status.sessions"),
    printcolumn(name = "Reason", type_ = "string", json_path = ".status.conditions[0].reason"),
    printcolumn(name = "Age", type_ = "date", json_path = ".metadata.creationTimestamp")
)]
#[serde(rename_all = "camelCase")]
pub struct SandboxTenantSpec {
    /// Default: the object's name. `customer-*` serves many. An exact id beats the longest pattern; a tie is an error.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(max = 256), inner(length(min = 1, max = 63), pattern(r"^([A-Za-z0-9][A-Za-z0-9._-]*)?\*?$")))]
    pub ids: Vec<String>,
    /// Where its sessions live. Default: the first of the chart's sandbox namespaces.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub namespace: Option<ObjectName>,
    /// The templates that it may use. The first is the default.
    #[serde(default = "default_templates")]
    #[schemars(length(min = 1, max = 256))]
    pub templates: Vec<String>,
    /// For each id. Omitted: 20 sessions, 100000 threads and 100Gi of storage, with no other limit.
    #[serde(default, skip_serializing_if = "is_default")]
    pub quota: Quota,
    /// For all of its ids together. Omitted: no limit.
    #[serde(default, skip_serializing_if = "is_default")]
    pub total_quota: Quota,
    /// For each id, on each gateway replica.
    #[serde(default, skip_serializing_if = "is_default")]
    pub limits: CallLimits,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(max = 256))]
    pub access: Vec<Access>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Quota {
    /// Sessions that have a pod.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(with = "i32", range(min = 0))]
    pub sessions: Option<u32>,
    /// Sessions that have started and not ended, the suspended ones too.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(with = "i32", range(min = 0))]
    pub threads: Option<u32>,
    /// The sum of the limits of the sessions that have a pod, as are `memory` and `disk`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(with = "Quantity")]
    pub cpu: Option<Quantity>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(with = "Quantity")]
    pub memory: Option<Quantity>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(with = "Quantity")]
    pub disk: Option<Quantity>,
    /// The stored bytes of snapshots and checkpoints, of which older checkpoints give way. Volume claims are held to it too, apart from those.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(with = "Quantity")]
    pub storage: Option<Quantity>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct CallLimits {
    /// Default: 120000 calls per minute.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub rate: Option<Rate>,
    /// Calls under way in sandboxes at once. Default: 512.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(with = "i32", range(min = 1))]
    pub concurrency: Option<NonZeroU32>,
}

/// Gives a role to one of `serviceAccount`, `oidc` and `apiKey`.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
#[schemars(extend("x-kubernetes-validations" = [{
    "rule": "[has(self.serviceAccount), has(self.oidc), has(self.apiKey)].exists_one(given, given)",
    "message": "give exactly one of serviceAccount, oidc and apiKey",
}]))]
pub struct Access {
    /// `agent` uses sandboxes, `approver` decides approvals, `auditor` reads the audit trail, and `admin` purges.
    pub role: Role,
    /// Presents a token for the audience `thimble`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub service_account: Option<ServiceAccount>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub oidc: Option<Oidc>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub api_key: Option<ApiKey>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum Role {
    Agent,
    Approver,
    Auditor,
    Admin,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct ServiceAccount {
    pub namespace: String,
    pub name: String,
}

/// Every condition that is given must hold.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
#[schemars(extend("x-kubernetes-validations" = [{
    "rule": "has(self.tenantClaim) || has(self.group) || has(self.subject)",
    "message": "give tenantClaim, group or subject, or every user of the issuer would have the role",
}]))]
pub struct Oidc {
    /// The name of an issuer in the chart's values.
    pub issuer: String,
    /// The claim that holds the tenant's id, or a list with it. Dots lead into nested claims.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub tenant_claim: Option<String>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub group: Option<String>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub subject: Option<String>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct ApiKey {
    /// How the audit trail names its holder.
    #[schemars(length(min = 1, max = 63))]
    pub name: String,
    /// Of the key, in hexadecimal. `thimble key` makes both.
    #[schemars(pattern("^[0-9A-Fa-f]{64}$"))]
    pub sha256: String,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct SandboxTenantStatus {
    /// Sessions that have a pod, over all of its ids.
    pub sessions: Option<i64>,
    pub observed_generation: Option<i64>,
    #[serde(default)]
    pub conditions: Vec<Condition>,
}

impl Quota {
    pub fn exceeded_problem(tenant: &str, field: &str, name: &str, limit: impl std::fmt::Display) -> Problem {
        Cause::QuotaExceeded.because(format!(
            "Tenant {tenant} has no room within its {field} ({name}: {limit}). Close a session, or wait for one to end."
        ))
    }
}

impl SandboxTenant {
    pub fn ids(&self) -> Vec<String> {
        if self.spec.ids.is_empty() { vec![self.name_any()] } else { self.spec.ids.clone() }
    }

    /// Whether one of its ids or patterns matches this id. Another SandboxTenant may match it more closely.
    pub fn lists(&self, id: &str) -> bool {
        self.ids().iter().any(|listed| match listed.strip_suffix('*') {
            Some(prefix) => id.starts_with(prefix),
            None => listed == id,
        })
    }

    /// The quota of each id, with defaults filled in, so that no tenant is unbounded by omission.
    pub fn quota(&self) -> Quota {
        let quota = self.spec.quota;
        Quota {
            sessions: quota.sessions.or(Some(20)),
            threads: quota.threads.or(Some(100_000)),
            storage: quota.storage.or(Some(Quantity::mebibytes(100 << 10))),
            ..quota
        }
    }
}

fn default_templates() -> Vec<String> {
    vec!["default".into()]
}
