//! One policy's verdict on each thing that a request does.

use std::collections::HashSet;

use crate::{
    Operation, Policy, Shell, Verdict,
    analysis::{Fact, Inline, Invocation, Need},
    explain::MAX_ASKS,
    files::FileRule,
    paths::Place,
    rules::{Fit, Rule, Spelled},
};

pub struct Ruling<'a> {
    pub policy: &'a Policy,
    pub verdict: Verdict,
    pub basis: Basis<'a>,
    pub hidden: Hidden<'a>,
    /// If the verdict is `ask`, the other rules that ask, or may. Granting one rule must not grant what they cover.
    pub also_asking: Vec<Basis<'a>>,
}

/// The deny rules that a ruling might be hiding. Thousands of rulings can each hide thousands, so few list them.
pub enum Hidden<'a> {
    /// Less those that the policy's earlier rulings on the request name.
    Named(Vec<&'a str>),
    AllRules,
    AllFileRules,
}

impl Hidden<'_> {
    const NONE: Self = Self::Named(Vec::new());
}

#[derive(Clone)]
pub enum Basis<'a> {
    Rule(&'a Rule),
    FileRule(&'a FileRule),
    /// A tool's verdict or a permission, under a name such as `tool:test`.
    Setting {
        name: String,
        advice: &'static str,
    },
    /// No rule matches.
    Default {
        advice: Option<String>,
    },
    NoFileRule(Operation),
    /// A variable that the policy does not permit.
    Variable,
    Undecidable(String),
    /// Denied before any rule is looked at.
    Refused(String),
}

impl<'a> Ruling<'a> {
    pub fn hidden_names(&self) -> Vec<&'a str> {
        let denied = |verdict, name: &'a String| (verdict == Verdict::Deny).then_some(name.as_str());
        let Policy { rules, files, .. } = self.policy;
        match &self.hidden {
            Hidden::Named(names) => names.clone(),
            Hidden::AllRules => rules.iter().filter_map(|rule| denied(rule.verdict, &rule.name)).collect(),
            Hidden::AllFileRules => files.rules().iter().filter_map(|rule| denied(rule.verdict, &rule.name)).collect(),
        }
    }

    fn without_repeats(mut self, named: &mut HashSet<&'a str>) -> Self {
        // What an allowed command hides is not reported, so it cannot stand for a later ruling.
        if let Hidden::Named(names) = &mut self.hidden
            && self.verdict != Verdict::Allow
        {
            names.retain(|name| named.insert(name));
            names.shrink_to_fit();
        }
        // A rule either asks or denies, so the two lists cannot take each other's names.
        self.also_asking.retain(|basis| if let Basis::Rule(rule) = basis { named.insert(&rule.name) } else { true });
        self.also_asking.shrink_to_fit();
        self
    }
}

impl Policy {
    pub(crate) fn ruling<'a>(&'a self, verdict: Verdict, basis: Basis<'a>) -> Ruling<'a> {
        match &self.refusal {
            Some(why) => Ruling {
                policy: self,
                verdict: Verdict::Deny,
                basis: Basis::Refused(format!(
                    "{}. Nothing can run until an administrator fixes this",
                    why.trim_end_matches('.')
                )),
                hidden: Hidden::NONE,
                also_asking: Vec::new(),
            },
            None => Ruling { policy: self, verdict, basis, hidden: Hidden::NONE, also_asking: Vec::new() },
        }
    }

    /// A ruling for each fact, or `None` for one that needs none.
    pub(crate) fn rule_on(&self, facts: &[Fact]) -> Vec<Option<Ruling<'_>>> {
        // For each wrapper around the current fact: where its facts end, and which of its command's words are spelled
        // out.
        let mut wrappers: Vec<(usize, Spelled)> = Vec::new();
        let mut named = HashSet::new();
        let rule = |(index, fact): (usize, &Fact)| match fact {
            Fact::Command(invocation) => {
                wrappers.retain(|(last, _)| index <= *last);
                let spelled = wrappers.last().map_or(Spelled::NONE, |(_, spelled)| *spelled);
                let (ruling, spelled) = self.command(invocation, spelled);
                wrappers.extend(invocation.runs.map(|(start, facts)| (index + facts, spelled.starting_at(start))));
                ruling.map(|ruling| ruling.without_repeats(&mut named))
            }
            Fact::File { operation, place, .. } => Some(self.file(*operation, place.as_ref())),
            Fact::Variable { name } if self.permit.has_variable(name) => None,
            Fact::Variable { .. } => Some(Ruling {
                hidden: Hidden::AllRules,
                ..self.ruling(self.default.max(Verdict::Ask), Basis::Variable)
            }),
            Fact::Terminal => {
                Some(self.permission("terminal", self.permit.terminal, "Run the command without a terminal."))
            }
            Fact::StreamedStdin => Some(self.permission(
                "streamedStdin",
                self.permit.streamed_stdin,
                "Send all the input with the request.",
            )),
            Fact::Undecidable { why, .. } => Some(self.could_be_anything(why)),
        };
        facts.iter().enumerate().map(rule).collect()
    }

    pub(crate) fn permission(&self, name: &str, verdict: Option<Verdict>, advice: &'static str) -> Ruling<'_> {
        self.ruling(verdict.unwrap_or(Verdict::Deny), Basis::Setting { name: format!("permit:{name}"), advice })
    }

    pub(crate) fn file(&self, operation: Operation, place: Option<&Place>) -> Ruling<'_> {
        let rule = match place {
            Some(Place { path, or_below: false }) => self.files.rule_for(operation, path),
            Some(Place { path, or_below: true }) => self.files.rule_under(operation, path),
            None => self.files.rule_under(operation, "/"),
        };
        match (rule, place) {
            (Some(rule), _) if rule.verdict == Verdict::Ask => {
                let path = place.map_or("/", |place| &place.path);
                let or_below = place.is_none_or(|place| place.or_below);
                let asking = self.files.asking(operation, path.as_bytes(), or_below);
                let others = asking.filter(|(_, other)| !std::ptr::eq(*other, rule));
                let also_asking = others.map(|(_, other)| Basis::FileRule(other)).take(MAX_ASKS).collect();
                Ruling { also_asking, ..self.ruling(Verdict::Ask, Basis::FileRule(rule)) }
            }
            (Some(rule), _) => self.ruling(rule.verdict, Basis::FileRule(rule)),
            (None, Some(Place { or_below: false, .. })) => self.ruling(Verdict::Deny, Basis::NoFileRule(operation)),
            (None, Some(Place { path, .. })) if !self.files.may_allow_under(operation, path) => {
                self.ruling(Verdict::Deny, Basis::NoFileRule(operation))
            }
            (None, Some(_) | None) => {
                let basis = Basis::Undecidable("which file it opens is not known until it runs".to_owned());
                Ruling { hidden: Hidden::AllFileRules, ..self.ruling(self.default.max(Verdict::Ask), basis) }
            }
        }
    }

    fn could_be_anything(&self, why: &str) -> Ruling<'_> {
        Ruling { hidden: Hidden::AllRules, ..self.ruling(self.undecidable, Basis::Undecidable(why.to_owned())) }
    }

    fn by_default(&self, invocation: &Invocation, inline: Inline) -> Ruling<'_> {
        let (hidden, advice) = if self.default == Verdict::Allow {
            (Hidden::NONE, None)
        } else if inline == Inline::No {
            let near = self.rules.near(invocation).into_iter().filter(|rule| rule.verdict == Verdict::Deny);
            (Hidden::Named(near.map(|rule| rule.name.as_str()).collect()), self.rules.hint(invocation))
        } else {
            (
                Hidden::AllRules,
                Some("Code given inline or on stdin needs a rule that says so. Put it in a file.".to_owned()),
            )
        };
        Ruling { hidden, ..self.ruling(self.default, Basis::Default { advice }) }
    }

    /// Where a wrapper's script is analyzed, it does not count as inline code.
    pub(crate) fn inline(&self, invocation: &Invocation) -> Inline {
        if invocation.need == Need::Wrapper && self.shell == Shell::Analyze { Inline::No } else { invocation.inline }
    }

    /// A command needs no rule of its own if the rule that allows its wrapper spells out its program. Takes and returns
    /// what is `spelled` out so far.
    fn command(&self, invocation: &Invocation, spelled: Spelled) -> (Option<Ruling<'_>>, Spelled) {
        let is_vouched = spelled.has_program();
        let inline = self.inline(invocation);
        let mut matches = self.rules.matching(invocation, inline);
        let needs_rule = match invocation.need {
            Need::Alias => false,
            Need::Wrapper => self.shell == Shell::Forbid && !is_vouched,
            Need::Rule => !is_vouched || inline != Inline::No,
        };
        let allowing = matches.iter().filter(|found| found.fit == Fit::Yes && found.rule.verdict == Verdict::Allow);
        let spelled = allowing.fold(spelled, |spelled, found| {
            // A rule that allows inline commands allows whichever they are.
            spelled.or(if inline == Inline::Commands { Spelled::ALL } else { found.spelled })
        });
        matches.retain(|found| needs_rule || found.rule.verdict != Verdict::Allow);

        // Among equals the first name wins, so that the order of rules cannot matter.
        let strictest = |fit| {
            let rules = matches.iter().filter(|found| found.fit == fit).map(|found| found.rule);
            rules.min_by_key(|rule| (std::cmp::Reverse(rule.verdict), &rule.name))
        };
        let (sure, possible) = (strictest(Fit::Yes), strictest(Fit::Maybe));
        let floor = sure.map_or(if needs_rule { self.default } else { Verdict::Allow }, |rule| rule.verdict);
        let depends_on = |rule: &Rule, verdict| {
            let why = format!(
                "whether the rule {:?} applies depends on something that is not known until it runs",
                rule.name
            );
            let denying = matches.iter().filter(|found| found.rule.verdict == Verdict::Deny);
            let hidden = if inline == Inline::No {
                Hidden::Named(denying.map(|found| found.rule.name.as_str()).collect())
            } else {
                Hidden::AllRules
            };
            Ruling { hidden, ..self.ruling(verdict, Basis::Undecidable(why)) }
        };
        let mut ruling = match (sure, possible) {
            (_, Some(rule)) if rule.verdict > sure.map_or(Verdict::Allow, |sure| sure.verdict) => {
                Some(depends_on(rule, floor.max(self.default).max(Verdict::Ask)))
            }
            (Some(rule), _) => Some(self.ruling(rule.verdict, Basis::Rule(rule))),
            (None, _) if !needs_rule => None,
            (None, _) if matches!(inline, Inline::Maybe | Inline::Commands) => {
                Some(self.could_be_anything("it is given, or could be given, commands that cannot be checked"))
            }
            (None, Some(rule)) => Some(depends_on(rule, floor)),
            (None, None) => Some(self.by_default(invocation, inline)),
        };
        if let Some(ruling) = ruling.as_mut().filter(|ruling| ruling.verdict == Verdict::Ask) {
            let asking = matches.iter().filter(|found| found.rule.verdict == Verdict::Ask);
            let mut asking: Vec<_> = asking.map(|found| found.rule).collect();
            asking.sort_by_key(|rule| &rule.name);
            ruling.also_asking = asking.into_iter().map(Basis::Rule).collect();
        }
        (ruling, spelled)
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::{Command, Request, analysis, policies};

    #[test]
    fn rulings_hold_each_hidden_rule_at_most_once() {
        let rule = |n| json!({"name": format!("r{n}"), "verdict": "deny", "match": [format!("git sub{n} ...")]});
        let spec = json!({"shell": "analyze", "rules": (0..50).map(rule).collect::<Vec<_>>()});
        let policy = Policy::compile("test", &serde_json::from_value(spec).unwrap()).unwrap();
        for (command, expected) in [("$x;", 0), ("PATH=a;", 0), ("node -e 1;", 0), ("git $x;", 50), ("git a;", 50)] {
            let text = command.repeat(20);
            let request = Request::new(Command::Text(&text));
            let rulings = policy.rule_on(&analysis::analyze(&request).unwrap().facts);
            let held = |ruling: &Ruling<'_>| if let Hidden::Named(names) = &ruling.hidden { names.len() } else { 0 };
            assert_eq!(rulings.iter().flatten().map(held).sum::<usize>(), expected, "{command}");
            assert_eq!(policies::judge(&[&policy], &request).hidden_denials.len(), 50, "{command}");
        }
    }
}
