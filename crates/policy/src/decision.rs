//! What the engine is asked, and what it answers.

use std::{collections::BTreeMap, fmt};

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::Operation;

// Ordered from the most lenient to the strictest.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
#[schemars(inline)]
pub enum Verdict {
    Allow,
    Ask,
    Deny,
}

impl fmt::Display for Verdict {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Allow => "allow",
            Self::Ask => "ask",
            Self::Deny => "deny",
        })
    }
}

#[derive(Clone, Copy, Debug)]
pub struct Request<'a> {
    pub command: Command<'a>,
    /// The session's variables and the request's.
    pub env: &'a BTreeMap<String, String>,
    /// Absolute.
    pub cwd: &'a str,
    pub stdin: Stdin<'a>,
}

impl<'a> Request<'a> {
    /// A command in the workspace, with no variables and no input.
    pub fn new(command: Command<'a>) -> Self {
        static NO_VARIABLES: BTreeMap<String, String> = BTreeMap::new();
        Self { command, env: &NO_VARIABLES, cwd: crate::WORKSPACE, stdin: Stdin::None }
    }
}

#[derive(Clone, Copy, Debug)]
pub enum Command<'a> {
    Text(&'a str),
    Argv(&'a [String]),
}

#[derive(Clone, Copy, Debug)]
pub enum Stdin<'a> {
    None,
    Bytes(&'a [u8]),
    Stream,
    Terminal,
}

/// What to run, so that what runs is what was judged.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "camelCase", rename_all_fields = "camelCase")]
pub enum Run {
    /// Executed through `PATH`, with no shell.
    Argv(Vec<String>),
    /// For `bash --noprofile --norc -c`. Unless it `needs_bash`, it means the same to a POSIX shell.
    Script { text: String, needs_bash: bool },
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Decision {
    pub verdict: Verdict,
    /// The policy that decided.
    pub policy: String,
    /// `None` for a default or undecidable verdict.
    pub rule: Option<String>,
    /// Tells a model why, and what to do instead.
    pub reason: String,
    /// The reason without any of the request's text, in which variables and stdin stand expanded. It is for records.
    #[serde(skip)]
    pub summary: String,
    pub alternative: Option<String>,
    /// If the verdict is `ask`, each rule that asks. The one that decided comes first.
    pub asks: Vec<Ask>,
    /// Whether something that was not allowed could not be decided from the text.
    pub undecidable: bool,
    /// Deny rules that an undecidable or default verdict might be hiding.
    pub hidden_denials: Vec<String>,
    pub parts: Vec<Part>,
    /// The absolute paths of literal redirection targets.
    pub files: Vec<(Operation, String)>,
    /// Other files that the command is seen to touch.
    pub paths: Vec<String>,
    pub hosts: Vec<String>,
    /// For display and audit.
    pub normalized: String,
    /// `None` when denied, and for decisions about files and ports.
    pub run: Option<Run>,
}

/// One reason why a request needs approval: a rule, the policy's default, or something undecidable.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct Ask {
    pub policy: String,
    /// `None` for a default or undecidable verdict.
    pub rule: Option<String>,
    /// Quotes the first part of the request that it asks about.
    pub reason: String,
    /// The reason without that part.
    #[serde(skip)]
    pub summary: String,
    /// Whether an approver may allow it for a whole session.
    #[serde(skip)]
    pub(crate) is_grantable: bool,
}

/// One command, redirection or variable, with the strictest verdict that any policy gave it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct Part {
    pub text: String,
    pub verdict: Verdict,
    pub rule: Option<String>,
    pub reason: String,
}

impl Decision {
    /// The rules that ask, as `policy/rule`, if the verdict is `ask` and nothing but named rules asks.
    pub fn asking_rules(&self) -> Option<Vec<String>> {
        let name = |ask: &Ask| {
            let rule = ask.rule.as_ref().filter(|_| ask.is_grantable)?;
            Some(format!("{}/{rule}", ask.policy))
        };
        let mut names = self.asks.iter().map(name).collect::<Option<Vec<_>>>()?;
        names.sort();
        names.dedup();
        (!names.is_empty()).then_some(names)
    }
}
