//! Rules for reading, writing and deleting files.

use std::{
    fmt,
    path::{Path, PathBuf},
};

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::{FileRuleSpec, HOME, PolicyError, Verdict, WORKSPACE, paths, wildcard};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
#[schemars(inline)]
pub enum Operation {
    Read,
    Write,
    Delete,
}

impl fmt::Display for Operation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Read => "read",
            Self::Write => "write",
            Self::Delete => "delete",
        })
    }
}

/// The file rules of every policy in force, in a form that can be sent to a sandbox.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct FileRules {
    pub(crate) policies: Vec<FilePolicy>,
}

/// Where one policy lets programs write: in or at `allow`, but not in or at `except`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct WriteScope {
    pub allow: Vec<PathBuf>,
    pub except: Vec<PathBuf>,
}

impl FileRules {
    pub fn to_json(&self) -> String {
        // Strings and lists always serialize, and an empty text would be refused by `from_json`.
        serde_json::to_string(self).unwrap_or_default()
    }

    pub fn from_json(text: &str) -> Result<Self, PolicyError> {
        serde_json::from_str(text).map_err(|error| PolicyError::Unreadable(error.to_string()))
    }

    /// The strictest verdict of all the policies. A path that is relative or contains `..` is denied.
    pub fn verdict(&self, operation: Operation, path: &Path) -> Verdict {
        let Some(names) = path_components(path.as_os_str().as_encoded_bytes()) else { return Verdict::Deny };
        let verdict =
            |policy: &FilePolicy| policy.strictest(operation, &names).map_or(Verdict::Deny, |rule| rule.verdict);
        self.policies.iter().map(verdict).max().unwrap_or(Verdict::Deny)
    }

    /// The rules that ask about a path, each as `policy index/rule index`, since a name need not be unique.
    pub fn asking(&self, operation: Operation, path: &Path) -> Vec<String> {
        let mut places = Vec::new();
        for (policy_index, policy) in self.policies.iter().enumerate() {
            for (rule_index, _) in policy.asking(operation, path.as_os_str().as_encoded_bytes(), false) {
                places.push(format!("{policy_index}/{rule_index}"));
            }
        }
        places
    }

    /// One scope for each policy that limits writing. A program may write only where all of them agree.
    pub fn write_scopes(&self) -> Vec<WriteScope> {
        if self.policies.is_empty() {
            return vec![FilePolicy::default().write_scope()];
        }
        let limits_writing = |scope: &WriteScope| scope.allow != [Path::new("/")] || !scope.except.is_empty();
        self.policies.iter().map(FilePolicy::write_scope).filter(limits_writing).collect()
    }
}

/// The names between the slashes. `None` for a path that is relative, or contains a NUL or `..`.
fn path_components(path: &[u8]) -> Option<Vec<&[u8]>> {
    if !path.starts_with(b"/") || path.contains(&0) {
        return None;
    }
    let names: Vec<_> = path.split(|byte| *byte == b'/').filter(|name| !matches!(name, [] | [b'.'])).collect();
    if names.contains(&b"..".as_slice()) { None } else { Some(names) }
}

/// The file rules of one policy.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct FilePolicy(Vec<FileRule>);

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct FileRule {
    pub name: String,
    pub verdict: Verdict,
    operations: Vec<Operation>,
    paths: Vec<PathPattern>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub reason: Option<String>,
}

impl FileRuleSpec {
    /// What a policy without `files` gets.
    pub(crate) fn implied() -> Self {
        Self {
            name: None,
            verdict: Verdict::Allow,
            operations: vec![Operation::Read, Operation::Write, Operation::Delete],
            paths: [WORKSPACE, "/tmp", HOME].map(|directory| format!("{directory}/**")).into(),
            reason: None,
        }
    }
}

const UNNAMED: &str = "files";

impl FileRule {
    pub fn is_unnamed(&self) -> bool {
        self.name == UNNAMED
    }

    fn compile(spec: &FileRuleSpec) -> Result<Self, String> {
        if spec.operations.is_empty() || spec.paths.is_empty() {
            return Err("it needs at least one operation and one path".to_owned());
        }
        let mut paths = spec.paths.iter().map(|path| PathPattern::parse(path)).collect::<Result<Vec<_>, _>>()?;
        let mut operations = spec.operations.clone();
        paths.sort();
        operations.sort();
        let name = spec.name.clone().unwrap_or_else(|| UNNAMED.to_owned());
        crate::policy::check_name(&name)?;
        Ok(Self { name, verdict: spec.verdict, operations, paths, reason: spec.reason.clone() })
    }
}

impl FilePolicy {
    pub fn compile(specs: &[FileRuleSpec]) -> Result<Self, PolicyError> {
        let compile = |spec: &FileRuleSpec| {
            FileRule::compile(spec).map_err(|problem| PolicyError::FileRule {
                rule: spec.name.clone().unwrap_or_else(|| spec.paths.join(", ")),
                problem,
            })
        };
        let mut rules = specs.iter().map(compile).collect::<Result<Vec<_>, _>>()?;
        rules.sort();
        Ok(Self(rules))
    }

    fn patterns(&self, operation: Operation) -> impl Iterator<Item = (&FileRule, &PathPattern)> {
        let rules = self.0.iter().filter(move |rule| rule.operations.contains(&operation));
        rules.flat_map(|rule| rule.paths.iter().map(move |pattern| (rule, pattern)))
    }

    fn strictest_of(&self, operation: Operation, applies: impl Fn(&PathPattern) -> bool) -> Option<&FileRule> {
        let rules = self.patterns(operation).filter(|(_, pattern)| applies(pattern)).map(|(rule, _)| rule);
        rules.max_by_key(|rule| rule.verdict)
    }

    fn strictest(&self, operation: Operation, names: &[&[u8]]) -> Option<&FileRule> {
        self.strictest_of(operation, |pattern| pattern.matches(names))
    }

    /// The rule that decides for `path`, if any matches.
    pub fn rule_for(&self, operation: Operation, path: &str) -> Option<&FileRule> {
        self.strictest(operation, &path_components(path.as_bytes())?)
    }

    /// The rule that decides for every path under `directory`: one that covers them all, if no stricter one may match
    /// any of them.
    pub fn rule_under(&self, operation: Operation, directory: &str) -> Option<&FileRule> {
        let names = path_components(directory.as_bytes())?;
        let covering = self.strictest_of(operation, |pattern| pattern.is_subtree() && pattern.matches(&names))?;
        let touching = self.strictest_of(operation, |pattern| pattern.may_match_under(&names))?;
        (touching.verdict <= covering.verdict).then_some(covering)
    }

    /// The rules that ask about `path` or, with `or_below`, may ask about something under it. Each has its index.
    pub fn asking<'a>(
        &'a self,
        operation: Operation,
        path: &[u8],
        or_below: bool,
    ) -> impl Iterator<Item = (usize, &'a FileRule)> {
        let names = path_components(path).unwrap_or_default();
        let applies = move |pattern: &PathPattern| {
            if or_below { pattern.may_match_under(&names) } else { pattern.matches(&names) }
        };
        self.0.iter().enumerate().filter(move |(_, rule)| {
            rule.verdict == Verdict::Ask && rule.operations.contains(&operation) && rule.paths.iter().any(&applies)
        })
    }

    pub fn may_allow_under(&self, operation: Operation, directory: &str) -> bool {
        let Some(names) = path_components(directory.as_bytes()) else { return false };
        self.patterns(operation).any(|(rule, path)| rule.verdict != Verdict::Deny && path.may_match_under(&names))
    }

    pub fn rules(&self) -> &[FileRule] {
        &self.0
    }

    /// The paths that are open to `operation`, for telling an agent where to go.
    pub fn allowed(&self, operation: Operation) -> Vec<String> {
        let allowed = self.patterns(operation).filter(|(rule, _)| rule.verdict == Verdict::Allow);
        allowed.map(|(_, pattern)| pattern.clone().into()).collect()
    }

    fn write_scope(&self) -> WriteScope {
        let (denied, granted): (Vec<_>, Vec<_>) =
            self.patterns(Operation::Write).partition(|(rule, _)| rule.verdict == Verdict::Deny);
        // A scope holds only literal paths, so a denial with a wildcard is left out of it.
        let literal_denials = denied.iter().filter(|(_, pattern)| pattern.is_literal());
        let mut except = outermost(literal_denials.map(|(_, pattern)| pattern.literal_start()));
        let mut allow = outermost(granted.iter().map(|(_, pattern)| pattern.literal_start()));
        allow.retain(|path| !except.iter().any(|denied| path.starts_with(denied)));
        except.retain(|path| allow.iter().any(|granted| path.starts_with(granted)));
        WriteScope { allow, except }
    }
}

/// The paths that lie under none of the others.
fn outermost(paths: impl Iterator<Item = PathBuf>) -> Vec<PathBuf> {
    let mut paths: Vec<_> = paths.collect();
    paths.sort();
    paths.dedup_by(|inner, outer| inner.starts_with(outer));
    paths
}

/// The names of an absolute path, with wildcards.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
struct PathPattern(Vec<String>);

impl PathPattern {
    fn parse(text: &str) -> Result<Self, String> {
        // Taking these as plain characters would leave a deny rule silently matching nothing.
        if text.contains(['?', '[', '{']) {
            return Err(format!("the path {text:?} may use only `*` and `**` as wildcards"));
        }
        let path = paths::from_policy(text)?;
        let names: Vec<_> = path.split('/').filter(|name| !name.is_empty()).map(str::to_owned).collect();
        if names.iter().any(|name| name.contains("**") && name != "**") {
            return Err(format!("in the path {text:?}, `**` must stand alone between slashes"));
        }
        Ok(Self(names))
    }

    fn matches(&self, names: &[&[u8]]) -> bool {
        wildcard::matches_by(&self.0, names, |wanted| wanted == "**", |wanted, name| wildcard::matches(wanted, name))
    }

    /// Whether the pattern could match the directory with these names, or anything under it.
    fn may_match_under(&self, names: &[&[u8]]) -> bool {
        let fixed = self.0.iter().take_while(|wanted| *wanted != "**");
        let starts_alike = fixed.zip(names).all(|(wanted, name)| wildcard::matches(wanted, name));
        let is_deep_enough = self.0.len() >= names.len() || self.0.iter().any(|wanted| wanted == "**");
        starts_alike && is_deep_enough
    }

    fn is_subtree(&self) -> bool {
        self.0.last().is_some_and(|name| name == "**")
    }

    /// Whether this names one file, or one directory and all in it.
    fn is_literal(&self) -> bool {
        self.0.iter().rev().skip_while(|name| *name == "**").all(|name| !name.contains('*'))
    }

    fn literal_start(&self) -> PathBuf {
        let names = self.0.iter().map(String::as_str).take_while(|name| !name.contains('*'));
        std::iter::once("/").chain(names).collect()
    }
}

impl TryFrom<String> for PathPattern {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        Self::parse(&text)
    }
}

impl From<PathPattern> for String {
    fn from(pattern: PathPattern) -> Self {
        format!("/{}", pattern.0.join("/"))
    }
}
