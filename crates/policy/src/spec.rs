//! A `CommandPolicy` as it is written. Doc comments on fields are the resource's API reference.

use std::{collections::BTreeMap, sync::LazyLock};

use jsonschema::{PatternOptions, Validator};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::{LimitsSpec, Operation, PermitSpec, ToolSpec, Verdict};

/// What an agent may ask a sandbox to do.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
#[schemars(inline, !deny_unknown_fields)]
pub struct PolicySpec {
    /// A preset to build on: `coding`, `readonly` or `open`. Lists here add to its lists; other fields replace its own.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(length(max = 63))]
    pub extends: Option<String>,
    /// New verdicts for the preset's rules, by name.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    #[schemars(extend("maxProperties" = 128))]
    pub overrides: BTreeMap<String, Verdict>,
    /// The verdict for a command that no rule matches, or that cannot be decided from its text. Default: `deny`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(with = "Verdict")]
    pub default: Option<Verdict>,
    /// `forbid` (the default) accepts one plain command. `analyze` accepts bash syntax and judges all that it could
    /// run.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(with = "Shell")]
    pub shell: Option<Shell>,
    /// Rules for commands. Order means nothing: the strictest rule that matches wins.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(max = 4096))]
    pub rules: Vec<RuleSpec>,
    /// Rules for the file API and for redirections. What none matches is denied. When omitted, everything is allowed
    /// under /workspace, /tmp and the home directory.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(length(max = 256))]
    pub files: Option<Vec<FileRuleSpec>>,
    /// Named commands with checked parameters.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(max = 256))]
    pub tools: Vec<ToolSpec>,
    /// Ways around the rules, each closed unless opened here.
    #[serde(default, skip_serializing_if = "is_default")]
    pub permit: PermitSpec,
    /// Limits on each command.
    #[serde(default, skip_serializing_if = "is_default")]
    pub limits: LimitsSpec,
    /// Refuse to run commands where the kernel cannot hold every program to the write rules.
    #[serde(default, skip_serializing_if = "is_default")]
    pub require_confinement: bool,
    /// Commands and the verdicts that they must get. If one gets another, the policy is invalid.
    #[serde(default, skip_serializing_if = "is_default")]
    pub examples: PolicyExamples,
}

impl PolicySpec {
    /// Holds the spec to the bounds in its schema, so that a file is refused wherever the API server would refuse it.
    pub(crate) fn check_bounds(&self) -> Result<(), String> {
        static VALIDATOR: LazyLock<Result<Validator, String>> = LazyLock::new(|| {
            let options = jsonschema::options().with_pattern_options(PatternOptions::regex());
            options.build(schemars::schema_for!(PolicySpec).as_value()).map_err(|error| error.to_string())
        });
        let written = serde_json::to_value(self).map_err(|error| error.to_string())?;
        VALIDATOR.as_ref()?.validate(&written).map_err(|error| {
            let field = error.instance_path().to_string().trim_start_matches('/').replace('/', ".");
            error.masked_with(field).to_string()
        })
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
#[schemars(inline)]
pub enum Shell {
    #[default]
    Forbid,
    Analyze,
}

/// A verdict for the commands that match. Allow rules match narrowly; ask and deny rules match widely.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
#[schemars(inline, !deny_unknown_fields)]
pub struct RuleSpec {
    /// Unique in the policy. Shown in decisions and audit records.
    #[schemars(length(min = 1, max = 63))]
    pub name: String,
    /// What happens to a command that matches.
    pub verdict: Verdict,
    /// Patterns of words. `*` matches within one word, but never a leading `-`. A last word `...` matches any more
    /// words.
    #[serde(rename = "match")]
    #[schemars(length(min = 1, max = 1024), inner(length(max = 1024)))]
    pub patterns: Vec<String>,
    /// Shown to the agent and to approvers.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(length(max = 1024))]
    pub reason: Option<String>,
    /// What the agent could do instead.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(length(max = 1024))]
    pub alternative: Option<String>,
    /// The rule matches only a command with one of these flags.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(max = 128), inner(length(max = 128)))]
    pub flags: Vec<String>,
    /// The rule does not match a command with one of these flags.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(max = 128), inner(length(max = 128)))]
    pub except_flags: Vec<String>,
    /// Options that an allow rule accepts between the program and the rest of a pattern, such as `--no-pager` or `-C
    /// *`.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(max = 128), inner(length(max = 128)))]
    pub leading_options: Vec<String>,
    /// Directories. An allow rule matches only if every path argument lies in one; an ask or deny rule, if any does.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(max = 64), inner(length(max = 1024)))]
    pub within: Vec<String>,
    /// An allow rule also matches code given inline or on stdin to an interpreter. An ask or deny rule matches only
    /// that.
    #[serde(default, skip_serializing_if = "is_default")]
    pub inline_code: bool,
    /// Commands that the rule must and must not match. If one fails, the policy is invalid.
    #[serde(default, skip_serializing_if = "is_default")]
    pub examples: RuleExamples,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
#[schemars(inline, !deny_unknown_fields)]
pub struct RuleExamples {
    /// Commands that the rule matches, when run in /workspace.
    #[serde(rename = "match", default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(max = 128), inner(length(max = 4096)))]
    pub matching: Vec<String>,
    /// Commands that the rule does not match.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(max = 128), inner(length(max = 4096)))]
    pub no_match: Vec<String>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
#[schemars(inline, !deny_unknown_fields)]
pub struct PolicyExamples {
    /// Commands that the policy allows, when run in /workspace.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(max = 1024), inner(length(max = 4096)))]
    pub allow: Vec<String>,
    /// Commands that need approval.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(max = 1024), inner(length(max = 4096)))]
    pub ask: Vec<String>,
    /// Commands that the policy denies.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(max = 1024), inner(length(max = 4096)))]
    pub deny: Vec<String>,
}

/// A verdict for operations on paths. The strictest rule that matches wins.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
#[schemars(inline, !deny_unknown_fields)]
pub struct FileRuleSpec {
    /// Shown in decisions. Default: `files`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(length(min = 1, max = 63))]
    pub name: Option<String>,
    /// What happens to an operation that matches.
    pub verdict: Verdict,
    /// Any of `read`, `write` and `delete`.
    #[schemars(length(min = 1, max = 3))]
    pub operations: Vec<Operation>,
    /// Paths that start with `/`, `~/` or `**/`. `*` matches within a name; `**` matches any number of names, or none.
    #[schemars(length(min = 1, max = 256), inner(length(max = 1024)))]
    pub paths: Vec<String>,
    /// Shown to the agent and to approvers.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(length(max = 1024))]
    pub reason: Option<String>,
}

fn is_default<T: Default + PartialEq>(value: &T) -> bool {
    *value == T::default()
}
