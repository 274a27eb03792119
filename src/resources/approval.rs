use std::collections::BTreeMap;

use jiff::Timestamp;
use kube::CustomResource;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::is_default;

/// A request that the policy wants a person to decide. The gateway writes it.
#[derive(CustomResource, Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[kube(
    group = "thimble.dev",
    version = "v1alpha1",
    kind = "SandboxApproval",
    namespaced,
    status = "SandboxApprovalStatus",
    shortname = "sbxapproval",
    category = "thimble",
    doc = "A request that the policy wants a person to decide. Decide it with `thimble approvals`.",
    printcolumn(name = "Tenant", type_ = "string", json_path = ".spec.tenant"),
    printcolumn(name = "State", type_ = "string", json_path = ".status.state"),
    printcolumn(name = "Rule", type_ = "string", json_path = ".spec.rule"),
    printcolumn(name = "Request", type_ = "string", json_path = ".spec.summary"),
    printcolumn(name = "Age", type_ = "date", json_path = ".metadata.creationTimestamp")
)]
#[serde(rename_all = "camelCase")]
#[schemars(extend("x-kubernetes-validations" = [{"rule": "self == oldSelf", "message": "the request is immutable"}]))]
pub struct SandboxApprovalSpec {
    pub tenant: String,
    pub thread: String,
    pub session_uid: String,
    /// A hash of the exact request.
    pub fingerprint: String,
    /// command, tool, file or port.
    pub kind: String,
    /// The whole command, or a description of the operation.
    pub command: String,
    /// Its start, made safe for a terminal.
    pub summary: String,
    pub cwd: String,
    #[serde(default, skip_serializing_if = "is_default")]
    pub env: BTreeMap<String, String>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub stdin: String,
    pub policy: String,
    pub rule: String,
    pub reason: String,
    #[serde(default, skip_serializing_if = "is_default")]
    pub alternative: String,
    /// The rules that an approval for the session would cover. Empty if it cannot be given.
    #[serde(default, skip_serializing_if = "is_default")]
    pub asking_rules: Vec<String>,
    /// Deny rules that an undecidable command might be hiding.
    #[serde(default, skip_serializing_if = "is_default")]
    pub hidden_denials: Vec<String>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub files: Vec<String>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub hosts: Vec<String>,
    pub caller: String,
    /// Stands for the caller's credential, which cannot approve this.
    pub holder: String,
    #[serde(default, skip_serializing_if = "is_default")]
    pub agent: String,
    #[serde(default, skip_serializing_if = "is_default")]
    pub intent: String,
    #[schemars(with = "String", extend("format" = "date-time"))]
    pub expires_at: Timestamp,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub enum ApprovalState {
    #[default]
    Pending,
    Approved,
    Rejected,
    Used,
    Expired,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct SandboxApprovalStatus {
    #[serde(default = "ApprovalState::default")]
    pub state: ApprovalState,
    #[serde(default, skip_serializing_if = "is_default")]
    pub decided_by: String,
    #[serde(default, skip_serializing_if = "is_default")]
    pub on_behalf_of: String,
    #[serde(default, skip_serializing_if = "is_default")]
    #[schemars(with = "String", extend("format" = "date-time"))]
    pub decided_at: Option<Timestamp>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub message: String,
    #[serde(default, skip_serializing_if = "is_default")]
    pub edited_command: String,
    /// The asking rules are approved for the rest of the session.
    #[serde(default, skip_serializing_if = "is_default")]
    pub for_session: bool,
    /// When the agent used the approval, or learned of the rejection.
    #[serde(default, skip_serializing_if = "is_default")]
    #[schemars(with = "String", extend("format" = "date-time"))]
    pub delivered_at: Option<Timestamp>,
    /// Identifies the call that used it, so that a retry of that call is not taken for a replay.
    #[serde(default, skip_serializing_if = "is_default")]
    pub used_by: String,
    /// The webhook has been told.
    #[serde(default, skip_serializing_if = "is_default")]
    pub announced: bool,
}

impl SandboxApproval {
    pub fn decision(&self) -> SandboxApprovalStatus {
        self.status.clone().unwrap_or_default()
    }

    pub fn state(&self, now: Timestamp) -> ApprovalState {
        match self.status.as_ref().map(|status| status.state).unwrap_or_default() {
            ApprovalState::Pending | ApprovalState::Approved if now >= self.spec.expires_at => ApprovalState::Expired,
            state => state,
        }
    }
}
