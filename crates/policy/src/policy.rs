//! One policy, checked and ready to judge.

use std::collections::BTreeSet;

use serde::Serialize;

use crate::{
    Command, FileRuleSpec, Limits, PermitSpec, PolicySpec, Request, RuleSpec, Shell, Verdict,
    analysis::{self, Fact},
    documents::{PRESETS, preset_spec},
    files::FilePolicy,
    policies,
    rules::{Fit, Rule, Rules},
    tools::Tool,
};

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum PolicyError {
    #[error("cannot read the policy: {0}")]
    Unreadable(String),
    #[error("rule {rule:?}: {problem}")]
    Rule { rule: String, problem: String },
    #[error("file rule {rule:?}: {problem}")]
    FileRule { rule: String, problem: String },
    #[error("tool {tool:?}: {problem}")]
    Tool { tool: String, problem: String },
    #[error("{field}: {problem}")]
    Field { field: &'static str, problem: String },
}

/// What serializes is what the policy means, and its version is a hash of that.
#[derive(Debug, Serialize)]
pub struct Policy {
    #[serde(skip)]
    name: String,
    #[serde(skip)]
    version: String,
    #[serde(skip)]
    example_count: usize,
    /// Why everything is denied, for a policy that is missing or invalid.
    pub(crate) refusal: Option<String>,
    pub(crate) default: Verdict,
    /// The verdict for what could be any command.
    #[serde(skip)]
    pub(crate) undecidable: Verdict,
    pub(crate) shell: Shell,
    pub(crate) rules: Rules,
    pub(crate) files: FilePolicy,
    pub(crate) tools: Vec<Tool>,
    pub(crate) permit: PermitSpec,
    pub(crate) limits: Limits,
    pub(crate) requires_confinement: bool,
}

impl Policy {
    /// Resolves `extends` and `overrides`, and checks the examples.
    pub fn compile(name: &str, spec: &PolicySpec) -> Result<Self, PolicyError> {
        let whole = extended(spec)?;
        whole.limits.check().map_err(|problem| PolicyError::Field { field: "limits", problem })?;
        let default = whole.default.unwrap_or(Verdict::Deny);
        let rules = compile_named(
            &whole.rules,
            |rule| &rule.name,
            Rule::compile,
            |rule, problem| PolicyError::Rule { rule, problem },
        )?;
        let files = FilePolicy::compile(whole.files.as_deref().unwrap_or(&[FileRuleSpec::implied()]))?;
        let tools = compile_named(
            &whole.tools,
            |tool| &tool.name,
            |tool| Tool::compile(tool, default),
            |tool, problem| PolicyError::Tool { tool, problem },
        )?;
        let mut policy = Self {
            refusal: None,
            default,
            shell: whole.shell.unwrap_or_default(),
            rules: Rules::new(rules),
            files,
            tools,
            permit: whole.permit.normalized(),
            limits: whole.limits.resolve(),
            requires_confinement: whole.require_confinement,
            ..Self::refusing(name, "")
        };
        // An undecidable command could be one that a rule stops. So if any rule asks or denies, it needs at least
        // approval.
        policy.undecidable = default.max(policy.strictest_rule().min(Verdict::Ask));
        spec.check_bounds().map_err(|problem| PolicyError::Field { field: "spec", problem })?;
        let example_count = policy.check_examples(spec)?;
        Ok(Self { example_count, ..policy }.versioned())
    }

    pub fn preset(name: &str) -> Option<Self> {
        Self::compile(name, &preset_spec(name)?).ok()
    }

    /// A policy that denies everything and gives `reason`, to stand in for one that is missing or invalid.
    pub fn refusing(name: &str, reason: &str) -> Self {
        let policy = Self {
            name: name.to_owned(),
            version: String::new(),
            example_count: 0,
            refusal: Some(reason.to_owned()),
            default: Verdict::Deny,
            undecidable: Verdict::Deny,
            shell: Shell::Forbid,
            rules: Rules::default(),
            files: FilePolicy::default(),
            tools: Vec::new(),
            permit: PermitSpec::default(),
            limits: crate::LimitsSpec::default().resolve(),
            requires_confinement: false,
        };
        policy.versioned()
    }

    pub fn name(&self) -> &str {
        &self.name
    }

    /// A short hash of the policy's meaning. The order of rules, examples and formatting do not change it.
    pub fn version(&self) -> &str {
        &self.version
    }

    /// How many examples were checked, not counting those of a preset that this extends.
    pub fn example_count(&self) -> usize {
        self.example_count
    }

    fn strictest_rule(&self) -> Verdict {
        let of_files = self.files.rules().iter().map(|rule| rule.verdict);
        self.rules.iter().map(|rule| rule.verdict).chain(of_files).max().unwrap_or(Verdict::Allow)
    }

    fn versioned(self) -> Self {
        Self { version: short_hash(&serde_json::to_vec(&self).unwrap_or_default()), ..self }
    }

    fn check_examples(&self, spec: &PolicySpec) -> Result<usize, PolicyError> {
        let mut count = 0;
        for RuleSpec { name, examples, .. } in &spec.rules {
            for (commands, should_match, problem) in [
                (&examples.matching, true, "does not match its example"),
                (&examples.no_match, false, "matches its noMatch example"),
            ] {
                count += commands.len();
                if let Some(command) = commands.iter().find(|command| self.rule_matches(name, command) != should_match)
                {
                    return Err(PolicyError::Rule { rule: name.clone(), problem: format!("it {problem} {command:?}") });
                }
            }
        }
        let examples = &spec.examples;
        for (commands, expected) in
            [(&examples.allow, Verdict::Allow), (&examples.ask, Verdict::Ask), (&examples.deny, Verdict::Deny)]
        {
            count += commands.len();
            for command in commands {
                let decision = policies::judge(&[self], &Request::new(Command::Text(command)));
                if decision.verdict != expected {
                    let problem =
                        format!("{command:?} should be {expected}, but is {}. {}", decision.verdict, decision.reason);
                    return Err(PolicyError::Field { field: "examples", problem });
                }
            }
        }
        Ok(count)
    }

    fn rule_matches(&self, name: &str, command: &str) -> bool {
        let matches = |fact: &Fact| {
            let Fact::Command(invocation) = fact else { return false };
            let matches = self.rules.matching(invocation, self.inline(invocation));
            matches.iter().any(|found| found.fit == Fit::Yes && found.rule.name == name)
        };
        analysis::analyze(&Request::new(Command::Text(command)))
            .is_ok_and(|analysis| analysis.facts.iter().any(matches))
    }
}

pub(crate) fn short_hash(bytes: &[u8]) -> String {
    hex::encode(&aws_lc_rs::digest::digest(&aws_lc_rs::digest::SHA256, bytes).as_ref()[..6])
}

/// Compiles rules or tools, in order of name.
fn compile_named<S, T>(
    specs: &[S],
    name: fn(&S) -> &String,
    compile: impl Fn(&S) -> Result<T, String>,
    error: fn(String, String) -> PolicyError,
) -> Result<Vec<T>, PolicyError> {
    let mut specs: Vec<_> = specs.iter().collect();
    specs.sort_by_key(|spec| name(spec));
    let mut seen = BTreeSet::new();
    let mut checked = |spec: &S| {
        check_name(name(spec))?;
        if !seen.insert(name(spec).clone()) {
            return Err("the name is taken; to change the verdict of a preset's rule, use overrides".to_owned());
        }
        compile(spec)
    };
    specs.into_iter().map(|spec| checked(spec).map_err(|problem| error(name(spec).clone(), problem))).collect()
}

/// Names cannot be mistaken for `policy/rule`, `tool:name` or `permit:terminal`.
pub(crate) fn check_name(name: &str) -> Result<(), String> {
    if (1..=63).contains(&name.len()) && name.chars().all(|c| c.is_ascii_alphanumeric() || "-_.".contains(c)) {
        return Ok(());
    }
    Err("a name must be 1 to 63 letters, digits, `-`, `_` or `.`".to_owned())
}

/// The spec with its preset folded in.
fn extended(spec: &PolicySpec) -> Result<PolicySpec, PolicyError> {
    let mut preset = match &spec.extends {
        None => PolicySpec::default(),
        Some(name) => preset_spec(name).ok_or_else(|| PolicyError::Field {
            field: "extends",
            problem: format!("{name:?} is not one of the presets: {}", PRESETS.map(|(name, _)| name).join(", ")),
        })?,
    };
    for (name, verdict) in &spec.overrides {
        let rules = preset.rules.iter_mut().filter(|rule| rule.name == *name).map(|rule| &mut rule.verdict);
        let files = preset.files.iter_mut().flatten().filter(|rule| rule.name.as_ref() == Some(name));
        let mut is_found = false;
        for old in rules.chain(files.map(|rule| &mut rule.verdict)) {
            *old = *verdict;
            is_found = true;
        }
        if !is_found {
            let names: Vec<_> = preset.rules.iter().map(|rule| rule.name.as_str()).collect();
            let problem = format!("{name:?} is not a rule of the preset in extends, which has: [{}]", names.join(", "));
            return Err(PolicyError::Field { field: "overrides", problem });
        }
    }
    let files = match (preset.files, spec.files.clone()) {
        (Some(of_preset), Some(own)) => Some([of_preset, own].concat()),
        (Some(only), None) | (None, Some(only)) => Some(only),
        (None, None) => None,
    };
    Ok(PolicySpec {
        default: spec.default.or(preset.default),
        shell: spec.shell.or(preset.shell),
        rules: [preset.rules, spec.rules.clone()].concat(),
        files,
        tools: [preset.tools, spec.tools.clone()].concat(),
        permit: spec.permit.with_defaults_from(&preset.permit),
        limits: spec.limits.with_defaults_from(&preset.limits),
        require_confinement: spec.require_confinement || preset.require_confinement,
        ..PolicySpec::default()
    })
}
