//! The policies in force for a call. The strictest verdict of all wins.

use std::{collections::BTreeMap, sync::Arc};

use serde_json::Value;

use crate::{
    Command, Decision, FileRules, Limits, Operation, Policy, Request, Run, Shell, ToolError, ToolInfo, Verdict,
    analysis::{self, Analysis, Fact},
    explain::{Judged, decide},
    paths::{self, Place},
    policy::short_hash,
    programs::variables,
    ruling::{Basis, Ruling},
    syntax::quote,
    tools::Tool,
    touched,
};

const NOT_PLAIN: &str = "it accepts one plain command: no pipes, lists, redirections, variables, globs or comments. \
                         Quote such characters, or send each command on its own";
/// How much of a refused command is kept for display and audit.
const MAX_REFUSED_CHARS: usize = 4096;

/// A policy, and others that can only narrow it: they add no tool, port or time.
#[derive(Clone, Debug)]
pub struct Policies {
    base: Arc<Policy>,
    restrictions: Vec<Arc<Policy>>,
}

impl Policies {
    pub fn new(base: Arc<Policy>, restrictions: Vec<Arc<Policy>>) -> Self {
        Self { base, restrictions }
    }

    fn all(&self) -> impl Iterator<Item = &Policy> {
        std::iter::once(&self.base).chain(&self.restrictions).map(|policy| &**policy)
    }

    pub fn judge(&self, request: &Request<'_>) -> Decision {
        judge(&self.all().collect::<Vec<_>>(), request)
    }

    /// Judges the path by its text. A relative path is denied.
    pub fn judge_file(&self, operation: Operation, absolute_path: &str) -> Decision {
        self.judge_files(&[(operation, absolute_path.to_owned())])
    }

    /// Judges operations that are done together, as [`Self::judge_file`] does one.
    pub fn judge_files(&self, operations: &[(Operation, String)]) -> Decision {
        let mut judged = Vec::new();
        let mut files = Vec::new();
        for (operation, path) in operations {
            let is_absolute = path.starts_with('/');
            let path = if is_absolute { paths::resolve("/", path) } else { path.clone() };
            let place = Place { path, or_below: false };
            judged.push(Judged {
                text: format!("{operation} {}", quote(&place.path)),
                rulings: self.all().map(|policy| policy.file(*operation, Some(&place))).collect(),
            });
            if is_absolute {
                files.push((*operation, place.path));
            }
        }
        let texts: Vec<_> = judged.iter().map(|part| part.text.as_str()).collect();
        Decision { files, ..decide(self.base.name(), &judged, texts.join(", ")) }
    }

    pub fn judge_port(&self, port: u16) -> Decision {
        self.decide_one(format!("port {port}"), |policy| {
            let verdict = policy.permit.has_port(port).then_some(Verdict::Allow);
            policy.permission("ports", verdict, "Serve on a port that permit.ports lists.")
        })
    }

    fn decide_one<'a>(&'a self, text: String, rule: impl Fn(&'a Policy) -> Ruling<'a>) -> Decision {
        let judged = Judged { text: text.clone(), rulings: self.all().map(rule).collect() };
        decide(self.base.name(), &[judged], text)
    }

    pub fn file_rules(&self) -> FileRules {
        FileRules { policies: self.all().map(|policy| policy.files.clone()).collect() }
    }

    /// The base policy's tools. Where a restriction judges a tool's argv, the verdict is that for sample arguments.
    pub fn tools(&self) -> Vec<ToolInfo> {
        let narrowed = |tool: &Tool| {
            let mut info = tool.info.clone();
            for restriction in &self.restrictions {
                if let Some(listed_tool) = restriction.tool(&info.name) {
                    info.narrow(&listed_tool.info);
                } else {
                    let sample = judge(&[restriction], &Request::new(Command::Argv(&tool.sample_argv())));
                    info.verdict = info.verdict.max(sample.verdict);
                }
            }
            info
        };
        self.base.tools.iter().map(narrowed).collect()
    }

    /// Judges a call that runs in the workspace with the session's variables, which need permission as for a command.
    pub fn call_tool(
        &self,
        name: &str,
        arguments: &Value,
        env: &BTreeMap<String, String>,
    ) -> Result<Decision, ToolError> {
        let setting = |policy, verdict| {
            Policy::ruling(policy, verdict, Basis::Setting { name: format!("tool:{name}"), advice: "" })
        };
        if self.base.refusal.is_some() {
            return Ok(self.decide_one(name.to_owned(), |policy| setting(policy, Verdict::Deny)));
        }
        let known = || self.base.tools.iter().map(|tool| tool.info.name.clone()).collect();
        let tool = self.base.tool(name).ok_or_else(|| ToolError::Unknown { name: name.to_owned(), known: known() })?;
        let argv = tool.argv(arguments)?;
        let text = argv.iter().map(|word| quote(word)).collect::<Vec<_>>().join(" ");
        let guarded = env.iter().filter(|(name, value)| variables::is_guarded(name, Some(value)));
        let variables: Vec<_> = guarded.map(|(name, _)| Fact::Variable { name: name.clone() }).collect();
        let analysis = analysis::analyze(&Request { env, ..Request::new(Command::Argv(&argv)) });

        // A policy that lists the tool gives the tool's verdict. Any other judges its argv as a command.
        let (listing, others): (Vec<_>, Vec<_>) = self.all().partition(|policy| policy.tool(name).is_some());
        let mut rulings = Vec::new();
        for policy in listing.iter().copied() {
            let Some(listed_tool) = policy.tool(name) else { continue };
            // The arguments must also fit this policy's schema for the tool.
            listed_tool.argv(arguments)?;
            rulings.push(setting(policy, listed_tool.info.verdict));
        }
        let mut judged = vec![Judged { text: text.clone(), rulings }];
        judged.extend(rule_on_facts(&listing, &variables));
        judged.extend(rule_on(&others, &analysis, &text));
        let decide_on = |normalized| decide(self.base.name(), &judged, normalized);
        Ok(match analysis {
            // A policy that judged the argv as a command judged it as printed (a shell loses its `-l`, for one), so
            // that form is what must run.
            Ok(Analysis { facts, normalized, run, .. }) if !others.is_empty() => {
                finish(decide_on(normalized), &facts, run)
            }
            Ok(Analysis { facts, .. }) => finish(decide_on(text), &facts, Run::Argv(argv)),
            Err(_) => finish(decide_on(text), &[], Run::Argv(argv)),
        })
    }

    /// The smallest of each limit.
    pub fn limits(&self) -> Limits {
        self.all().map(|policy| policy.limits).fold(self.base.limits, Limits::smallest)
    }

    /// The base policy's version or, with restrictions, a hash of all the versions.
    pub fn version(&self) -> String {
        let mut versions: Vec<_> = self.restrictions.iter().map(|policy| policy.version()).collect();
        versions.sort_unstable();
        versions.dedup();
        if versions.is_empty() {
            return self.base.version().to_owned();
        }
        short_hash(format!("{} {}", self.base.version(), versions.join(" ")).as_bytes())
    }

    pub fn requires_confinement(&self) -> bool {
        self.all().any(|policy| policy.requires_confinement)
    }
}

impl Policy {
    fn tool(&self, name: &str) -> Option<&Tool> {
        self.tools.iter().find(|tool| tool.info.name == name)
    }
}

pub(crate) fn judge(policies: &[&Policy], request: &Request<'_>) -> Decision {
    let base = policies.first().map_or("", |policy| policy.name());
    let mut analysis = analysis::analyze(request);
    let normalized = match (&mut analysis, request.command) {
        (Ok(analysis), _) => std::mem::take(&mut analysis.normalized),
        (Err(_), Command::Text(text)) => text.chars().take(MAX_REFUSED_CHARS).collect(),
        (Err(_), Command::Argv(argv)) => {
            argv.iter().flat_map(|word| word.chars().chain([' '])).take(MAX_REFUSED_CHARS).collect()
        }
    };
    let judged = rule_on(policies, &analysis, &normalized);
    let decision = decide(base, &judged, normalized);
    match analysis {
        Ok(Analysis { facts, run, .. }) => finish(decision, &facts, run),
        Err(_) => decision,
    }
}

/// Adds the files and hosts that the command touches and, unless it is denied, what to run.
fn finish(mut decision: Decision, facts: &[Fact], run: Run) -> Decision {
    touched::fill_in(&mut decision, facts);
    Decision { run: (decision.verdict != Verdict::Deny).then_some(run), ..decision }
}

/// The policies' rulings on each fact or, if any policy refuses the command outright, just those refusals.
fn rule_on<'a>(policies: &[&'a Policy], analysis: &Result<Analysis, String>, text: &str) -> Vec<Judged<'a>> {
    let refusal = |policy: &&'a Policy| {
        let why = match analysis {
            Err(why) => format!("the command cannot be judged, as {why}"),
            Ok(analysis) if policy.refusal.is_some() || (policy.shell == Shell::Forbid && !analysis.is_plain) => {
                NOT_PLAIN.to_owned()
            }
            Ok(_) => return None,
        };
        Some(policy.ruling(Verdict::Deny, Basis::Refused(why)))
    };
    let rulings: Vec<_> = policies.iter().filter_map(refusal).collect();
    match analysis {
        Ok(analysis) if rulings.is_empty() => rule_on_facts(policies, &analysis.facts),
        Ok(_) | Err(_) => vec![Judged { text: text.to_owned(), rulings }],
    }
}

fn rule_on_facts<'a>(policies: &[&'a Policy], facts: &[Fact]) -> Vec<Judged<'a>> {
    // Each policy gives one entry for each fact, so the iterators advance in step.
    let mut by_policy: Vec<_> = policies.iter().map(|policy| policy.rule_on(facts).into_iter()).collect();
    let mut judged = Vec::new();
    for fact in facts {
        let rulings: Vec<_> = by_policy.iter_mut().filter_map(|entries| entries.next().flatten()).collect();
        if !rulings.is_empty() {
            judged.push(Judged { text: fact.text(), rulings });
        }
    }
    judged
}
