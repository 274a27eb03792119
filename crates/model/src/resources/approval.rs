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
    printcolumn(name = "Rules", type_ = "string", json_path = ".spec.ruleNames"),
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
    /// The whole command, or a description of the operation, without the secrets that can be recognized.
    pub command: String,
    /// Its start, made safe for a terminal.
    pub summary: String,
    pub cwd: String,
    /// Only variables that choose which code runs, such as `PATH`, have their values here.
    #[serde(default, skip_serializing_if = "is_default")]
    pub env: BTreeMap<String, String>,
    /// Only its size, unless it is code that the command runs.
    #[serde(default, skip_serializing_if = "is_default")]
    pub stdin: String,
    /// The request as it is, encrypted for the gateway, which shows it to approvers.
    #[serde(default, skip_serializing_if = "is_default")]
    pub sealed: String,
    /// Every rule that asked. `policy`, `rule` and `reason` repeat the first.
    #[serde(default, skip_serializing_if = "is_default")]
    pub rules: Vec<AskingRule>,
    /// Their names, on one line.
    #[serde(default, skip_serializing_if = "is_default")]
    pub rule_names: String,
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

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct AskingRule {
    pub policy: String,
    /// Empty where the policy's default asks, or the request cannot be decided from its text.
    pub rule: String,
    pub reason: String,
}

impl AskingRule {
    /// POLICY/RULE, as grants name it.
    pub fn full_name(&self) -> String {
        format!("{}/{}", self.policy, self.short_name())
    }

    pub fn short_name(&self) -> &str {
        if self.rule.is_empty() { "(default)" } else { &self.rule }
    }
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
    /// The edit as it is, encrypted for the gateway, if `editedCommand` hides a secret.
    #[serde(default, skip_serializing_if = "is_default")]
    pub sealed_edit: String,
    /// Rules are approved for the rest of the session, unless the state is Rejected.
    #[serde(default, skip_serializing_if = "is_default")]
    pub for_session: bool,
    /// Which of `spec.askingRules` those are. Omitted: all.
    #[serde(default, skip_serializing_if = "is_default")]
    #[schemars(with = "Vec<String>")]
    pub granted_rules: Option<Vec<String>>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub revoked_by: String,
    #[serde(default, skip_serializing_if = "is_default")]
    #[schemars(with = "String", extend("format" = "date-time"))]
    pub revoked_at: Option<Timestamp>,
    /// When the agent used the approval, or learned of the rejection.
    #[serde(default, skip_serializing_if = "is_default")]
    #[schemars(with = "String", extend("format" = "date-time"))]
    pub delivered_at: Option<Timestamp>,
    /// Identifies the call that used it, so that a retry of that call is not taken for a replay.
    #[serde(default, skip_serializing_if = "is_default")]
    pub used_by: String,
    /// The webhook has been told, and has answered with 2xx or 410.
    #[serde(default, skip_serializing_if = "is_default")]
    pub announced: bool,
}

impl SandboxApproval {
    pub fn decision(&self) -> SandboxApprovalStatus {
        self.status.clone().unwrap_or_default()
    }

    /// The rules that it allows for the rest of its session, each as POLICY/RULE.
    pub fn granted_rules(&self) -> Vec<&str> {
        let Some(status) = &self.status else { return Vec::new() };
        let is_approved = matches!(status.state, ApprovalState::Approved | ApprovalState::Used);
        if !is_approved || !status.for_session {
            return Vec::new();
        }
        let is_chosen = |rule: &&String| status.granted_rules.as_ref().is_none_or(|chosen| chosen.contains(rule));
        self.spec.asking_rules.iter().filter(is_chosen).map(String::as_str).collect()
    }

    /// Every rule that asked. An object without `rules` has the names of the others in `askingRules`.
    pub fn rules(&self) -> Vec<AskingRule> {
        let spec = &self.spec;
        if !spec.rules.is_empty() {
            return spec.rules.clone();
        }
        let first = AskingRule { policy: spec.policy.clone(), rule: spec.rule.clone(), reason: spec.reason.clone() };
        let mut rules = vec![first];
        for (policy, rule) in spec.asking_rules.iter().filter_map(|name| name.split_once('/')) {
            let is_first = policy == spec.policy && rule == spec.rule;
            if !is_first {
                rules.push(AskingRule { policy: policy.into(), rule: rule.into(), reason: String::new() });
            }
        }
        rules
    }

    /// The state in its status, or Expired if it was still pending or unused when its time ran out.
    pub fn state(&self, now: Timestamp) -> ApprovalState {
        match self.status.as_ref().map(|status| status.state).unwrap_or_default() {
            ApprovalState::Pending | ApprovalState::Approved if now >= self.spec.expires_at => ApprovalState::Expired,
            state => state,
        }
    }
}
