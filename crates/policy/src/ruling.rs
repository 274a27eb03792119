//! One policy's verdict on each thing that a request does.

use std::collections::HashSet;

use crate::{
    Operation, Policy, Shell, Verdict,
    analysis::{Fact, Inline, Invocation, Role},
    explain::MAX_ASKS,
    files::FileRule,
    paths::Place,
    rules::{Fit, LiteralArgs, Rule},
};

pub struct Ruling<'a> {
    pub policy: &'a Policy,
    pub verdict: Verdict,
    pub basis: Basis<'a>,
    pub hidden: HiddenDenials<'a>,
    /// If the verdict is `ask`, the other rules that ask, or may. Granting one rule must not grant what they cover.
    pub also_asking: Vec<Basis<'a>>,
}

/// The deny rules that might have matched if more were known. A request can have thousands of rulings and a policy
/// thousands of rules, so "all of them" is a variant and not a list.
pub enum HiddenDenials<'a> {
    /// These rules. Any that an earlier ruling of the policy on this request names are left out.
    Named(Vec<&'a str>),
    AllRules,
    AllFileRules,
}

impl HiddenDenials<'_> {
    const NONE: Self = Self::Named(Vec::new());
}

/// Why a ruling has its verdict.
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
            HiddenDenials::Named(names) => names.clone(),
            HiddenDenials::AllRules => rules.iter().filter_map(|rule| denied(rule.verdict, &rule.name)).collect(),
            HiddenDenials::AllFileRules => {
                files.rules().iter().filter_map(|rule| denied(rule.verdict, &rule.name)).collect()
            }
        }
    }

    /// Drops the rules that earlier rulings have `named`, and adds the rest to that set.
    fn without_repeats(mut self, named: &mut HashSet<&'a str>) -> Self {
        // What an allowed command hides is not reported, so it cannot stand for a later ruling.
        if let HiddenDenials::Named(names) = &mut self.hidden
            && self.verdict != Verdict::Allow
        {
            names.retain(|name| named.insert(name));
            names.shrink_to_fit();
        }
        // A rule either asks or denies, so one set of names serves both lists.
        self.also_asking.retain(|basis| if let Basis::Rule(rule) = basis { named.insert(&rule.name) } else { true });
        self.also_asking.shrink_to_fit();
        self
    }
}

impl Policy {
    pub(crate) fn ruling<'a>(&'a self, verdict: Verdict, basis: Basis<'a>) -> Ruling<'a> {
        let mut ruling = Ruling { policy: self, verdict, basis, hidden: HiddenDenials::NONE, also_asking: Vec::new() };
        // A stand-in for a missing or invalid policy denies everything.
        if let Some(why) = &self.refusal {
            let why = why.trim_end_matches('.');
            ruling.verdict = Verdict::Deny;
            ruling.basis = Basis::Refused(format!("{why}. Nothing can run until an administrator fixes this"));
        }
        ruling
    }

    /// A ruling for each fact, or `None` for one that needs none.
    pub(crate) fn rule_on(&self, facts: &[Fact]) -> Vec<Option<Ruling<'_>>> {
        // For each wrapper around the current fact: the index of its last fact, and which words of the wrapped command
        // its allow rule gives literally.
        let mut wrappers: Vec<(usize, LiteralArgs)> = Vec::new();
        let mut named = HashSet::new();
        let rule = |(index, fact): (usize, &Fact)| match fact {
            Fact::Command(invocation) => {
                wrappers.retain(|(last, _)| index <= *last);
                let literal_args = wrappers.last().map_or(LiteralArgs::NONE, |(_, literal_args)| *literal_args);
                let (ruling, literal_args) = self.command(invocation, literal_args);
                if let Some(wrapped) = invocation.wrapped {
                    wrappers.push((index + wrapped.fact_count, literal_args.starting_at(wrapped.first_arg)));
                }
                ruling.map(|ruling| ruling.without_repeats(&mut named))
            }
            Fact::File { operation, place, .. } => Some(self.file(*operation, place.as_ref())),
            Fact::Variable { name } if self.permit.has_variable(name) => None,
            Fact::Variable { .. } => Some(Ruling {
                hidden: HiddenDenials::AllRules,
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
                Ruling { hidden: HiddenDenials::AllFileRules, ..self.ruling(self.default.max(Verdict::Ask), basis) }
            }
        }
    }

    fn could_be_anything(&self, why: &str) -> Ruling<'_> {
        Ruling { hidden: HiddenDenials::AllRules, ..self.ruling(self.undecidable, Basis::Undecidable(why.to_owned())) }
    }

    fn by_default(&self, invocation: &Invocation, inline: Inline) -> Ruling<'_> {
        let by_default = |hidden, advice| Ruling { hidden, ..self.ruling(self.default, Basis::Default { advice }) };
        if self.default == Verdict::Allow {
            return by_default(HiddenDenials::NONE, None);
        }
        if inline != Inline::No {
            let advice = "Code given inline or on stdin needs a rule that says so. Put it in a file.";
            return by_default(HiddenDenials::AllRules, Some(advice.to_owned()));
        }
        let denying = self.rules.related_to(invocation).into_iter().filter(|rule| rule.verdict == Verdict::Deny);
        let names = denying.map(|rule| rule.name.as_str()).collect();
        by_default(HiddenDenials::Named(names), self.rules.hint(invocation))
    }

    /// Where a wrapper's script is analyzed, it does not count as inline code.
    pub(crate) fn inline(&self, invocation: &Invocation) -> Inline {
        if invocation.role == Role::Wrapper && self.shell == Shell::Analyze { Inline::No } else { invocation.inline }
    }

    /// The ruling on one command, if it needs one.
    ///
    /// A command needs no rule of its own if the rule that allows its wrapper names its program, as `uv run pytest ...`
    /// does. `literal_args` are the arguments that such rules give literally. They are returned with those of this
    /// command's own allow rules added, for any command that it wraps in turn.
    fn command(&self, invocation: &Invocation, mut literal_args: LiteralArgs) -> (Option<Ruling<'_>>, LiteralArgs) {
        let is_named_by_wrapper_rule = literal_args.has_program();
        let inline = self.inline(invocation);
        let mut matches = self.rules.matching(invocation, inline);
        let needs_rule = match invocation.role {
            Role::Alias => false,
            Role::Wrapper => self.shell == Shell::Forbid && !is_named_by_wrapper_rule,
            Role::Direct => !is_named_by_wrapper_rule || inline != Inline::No,
        };
        let allowing = matches.iter().filter(|found| found.fit == Fit::Yes && found.rule.verdict == Verdict::Allow);
        for found in allowing {
            // A rule that allows inline commands allows whichever they are.
            let given = if inline == Inline::Commands { LiteralArgs::ALL } else { found.literal_args };
            literal_args = literal_args.or(given);
        }
        matches.retain(|found| needs_rule || found.rule.verdict != Verdict::Allow);

        // Among equals the first name wins, so that the order of rules cannot matter.
        let strictest = |fit| {
            let rules = matches.iter().filter(|found| found.fit == fit).map(|found| found.rule);
            rules.min_by_key(|rule| (std::cmp::Reverse(rule.verdict), &rule.name))
        };
        let sure = strictest(Fit::Yes);
        let possible = strictest(Fit::Maybe);
        // The verdict if none of the possible matches turns out to be one.
        let floor = match sure {
            Some(rule) => rule.verdict,
            None if needs_rule => self.default,
            None => Verdict::Allow,
        };
        let depends_on = |rule: &Rule, verdict| {
            let why = format!(
                "whether the rule {:?} applies depends on something that is not known until it runs",
                rule.name
            );
            let denying = matches.iter().filter(|found| found.rule.verdict == Verdict::Deny);
            let hidden = if inline == Inline::No {
                HiddenDenials::Named(denying.map(|found| found.rule.name.as_str()).collect())
            } else {
                HiddenDenials::AllRules
            };
            Ruling { hidden, ..self.ruling(verdict, Basis::Undecidable(why)) }
        };
        let mut ruling = match (sure, possible) {
            // A stricter rule may apply, so the command needs at least approval.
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
        if let Some(ruling) = &mut ruling
            && ruling.verdict == Verdict::Ask
        {
            let asking = matches.iter().filter(|found| found.rule.verdict == Verdict::Ask);
            let mut asking: Vec<_> = asking.map(|found| found.rule).collect();
            asking.sort_by_key(|rule| &rule.name);
            ruling.also_asking = asking.into_iter().map(Basis::Rule).collect();
        }
        (ruling, literal_args)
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
            let held =
                |ruling: &Ruling<'_>| if let HiddenDenials::Named(names) = &ruling.hidden { names.len() } else { 0 };
            assert_eq!(rulings.iter().flatten().map(held).sum::<usize>(), expected, "{command}");
            assert_eq!(policies::judge(&[&policy], &request).hidden_denials.len(), 50, "{command}");
        }
    }
}
