//! Command rules, and how they match.
//!
//! A rule that allows must be sure, so it matches narrowly: the words as written, in order. A rule that asks or denies
//! must not be dodged, so it matches widely: any path to the program, and flags in any form and place.

mod flags;
mod narrow;
mod pattern;
mod wide;

use std::collections::HashMap;

use pattern::{Pattern, PatternWord, WordSet};
use serde::Serialize;

use crate::{
    RuleSpec, Verdict,
    analysis::{Inline, Invocation},
    paths,
};

/// The most patterns that a reason suggests.
const MAX_HINTS: usize = 8;

/// Whether something holds, where an unknown word can leave it open. The order makes `min` "and", and `max` "or".
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Fit {
    No,
    Maybe,
    Yes,
}

impl Fit {
    fn not(self) -> Self {
        match self {
            Self::No => Self::Yes,
            Self::Maybe => Self::Maybe,
            Self::Yes => Self::No,
        }
    }

    fn maybe_if(condition: bool) -> Self {
        if condition { Self::Maybe } else { Self::No }
    }

    fn any(fits: impl IntoIterator<Item = Self>) -> Self {
        fits.into_iter().max().unwrap_or(Self::No)
    }

    fn all(fits: impl IntoIterator<Item = Self>) -> Self {
        fits.into_iter().min().unwrap_or(Self::Yes)
    }
}

impl From<bool> for Fit {
    fn from(holds: bool) -> Self {
        if holds { Self::Yes } else { Self::No }
    }
}

/// Serializes to the same text for every way of writing the same rule.
#[derive(Debug, Serialize)]
pub struct Rule {
    pub name: String,
    pub verdict: Verdict,
    pub reason: Option<String>,
    pub alternative: Option<String>,
    patterns: Vec<Pattern>,
    flags: Vec<String>,
    except_flags: Vec<String>,
    leading_options: Vec<Vec<PatternWord>>,
    within: Vec<String>,
    inline_code: bool,
}

pub struct Match<'a> {
    pub rule: &'a Rule,
    pub fit: Fit,
    pub literal_args: LiteralArgs,
}

/// The positions of the arguments that an allow rule's pattern gives without a wildcard, one bit each.
#[derive(Clone, Copy, Debug)]
pub struct LiteralArgs(u64);

impl LiteralArgs {
    pub const NONE: Self = Self(0);
    pub const ALL: Self = Self(u64::MAX);

    fn of(positions: impl Iterator<Item = usize>) -> Self {
        let mut bits = 0;
        for position in positions.filter(|position| *position < 64) {
            bits |= 1 << position;
        }
        Self(bits)
    }

    pub fn or(self, other: Self) -> Self {
        Self(self.0 | other.0)
    }

    /// The same for the command that starts at argument `start`.
    pub fn starting_at(self, start: usize) -> Self {
        if start < 64 { Self(self.0 >> start) } else { Self::NONE }
    }

    pub fn has_program(self) -> bool {
        self.0 & 1 == 1
    }
}

fn sorted<T: Ord>(items: impl Iterator<Item = Result<T, String>>) -> Result<Vec<T>, String> {
    let mut items = items.collect::<Result<Vec<_>, _>>()?;
    items.sort();
    items.dedup();
    Ok(items)
}

impl Rule {
    pub fn compile(spec: &RuleSpec) -> Result<Self, String> {
        if spec.patterns.is_empty() {
            return Err("match needs at least one pattern".to_owned());
        }
        let flag = |flag: &String| {
            let is_flag = flag.len() > 1 && flag.starts_with('-') && !flag.contains([' ', '*']);
            if is_flag { Ok(flag.clone()) } else { Err(format!("{flag:?} is not a flag such as -f or --force")) }
        };
        let directory = |path: &String| match paths::from_policy(path.strip_suffix("/**").unwrap_or(path))? {
            path if path.contains('*') => Err(format!("within takes directories, not patterns such as {path:?}")),
            path => Ok(path),
        };
        Ok(Self {
            name: spec.name.clone(),
            verdict: spec.verdict,
            reason: spec.reason.clone(),
            alternative: spec.alternative.clone(),
            patterns: sorted(spec.patterns.iter().map(|text| Pattern::parse(text)))?,
            flags: sorted(spec.flags.iter().map(flag))?,
            except_flags: sorted(spec.except_flags.iter().map(flag))?,
            leading_options: sorted(spec.leading_options.iter().map(|text| pattern::words(text)))?,
            within: sorted(spec.within.iter().map(directory))?,
            inline_code: spec.inline_code,
        })
    }

    fn matches(&self, pattern: &Pattern, invocation: &Invocation, inline: Inline) -> Option<Match<'_>> {
        let found = if self.verdict == Verdict::Allow {
            let (fit, literal_args) = narrow::fit(self, pattern, invocation, inline);
            Match { rule: self, fit, literal_args }
        } else {
            Match { rule: self, fit: wide::fit(self, pattern, invocation, inline), literal_args: LiteralArgs::NONE }
        };
        if found.fit == Fit::No { None } else { Some(found) }
    }
}

/// Rules, indexed by program so that their number hardly matters.
#[derive(Debug, Default, Serialize)]
pub struct Rules {
    /// In order of name.
    rules: Vec<Rule>,
    /// The positions of rules and of their patterns. Programs with a wildcard are under the empty name.
    #[serde(skip)]
    by_program: HashMap<String, Vec<(usize, usize)>>,
}

impl Rules {
    /// Takes the rules in order of name.
    pub fn new(rules: Vec<Rule>) -> Self {
        let mut by_program: HashMap<_, Vec<_>> = HashMap::new();
        for (position, rule) in rules.iter().enumerate() {
            for (index, pattern) in rule.patterns.iter().enumerate() {
                by_program.entry(pattern.program_name().to_owned()).or_default().push((position, index));
            }
        }
        Self { rules, by_program }
    }

    pub fn iter(&self) -> impl Iterator<Item = &Rule> {
        self.rules.iter()
    }

    fn patterns_for<'a>(&'a self, names: &[&str]) -> impl Iterator<Item = (&'a Rule, &'a Pattern)> {
        let distinct = names.iter().enumerate().filter(|(index, name)| !names[..*index].contains(name));
        let positions = distinct.filter_map(|(_, name)| self.by_program.get(*name)).flatten();
        positions.map(|(rule, pattern)| (&self.rules[*rule], &self.rules[*rule].patterns[*pattern]))
    }

    /// Every rule that matches the command, or might.
    pub fn matching(&self, invocation: &Invocation, inline: Inline) -> Vec<Match<'_>> {
        let [name, major, canonical_name] = wide::names(invocation.program());
        let names = [name, major, canonical_name, ""];
        let words = WordSet::of_args(&invocation.args);
        let candidates = self.patterns_for(&names).filter(|(_, pattern)| words.may_contain(pattern.required));
        candidates.filter_map(|(rule, pattern)| rule.matches(pattern, invocation, inline)).collect()
    }

    /// For a command that no rule matches: what would be allowed instead.
    pub fn hint(&self, invocation: &Invocation) -> Option<String> {
        let name = [paths::base_name(invocation.program())];
        let allowing =
            || self.patterns_for(&name).filter(|(rule, _)| rule.verdict == Verdict::Allow && !name[0].is_empty());
        if let Some((rule, _)) =
            allowing().find(|(rule, pattern)| narrow::words(rule, pattern, invocation).0 == Fit::Yes)
        {
            let conditions =
                [("with paths in", &rule.within), ("with one of", &rule.flags), ("without", &rule.except_flags)];
            let stated = conditions.iter().filter(|(_, list)| !list.is_empty());
            let stated: Vec<_> = stated.map(|(words, list)| format!("{words} {}", list.join(", "))).collect();
            return Some(format!("The rule \"{}\" allows it only {}.", rule.name, stated.join(", and ")));
        }
        let patterns: Vec<_> = allowing().take(MAX_HINTS + 1).map(|(_, pattern)| format!("`{pattern}`")).collect();
        (1..=MAX_HINTS).contains(&patterns.len()).then(|| format!("The policy allows {}.", patterns.join(", ")))
    }

    /// The rules about any program that one of the command's words names.
    pub fn related_to(&self, invocation: &Invocation) -> Vec<&Rule> {
        let words = invocation.args.iter().take(16).filter(|word| !word.text.is_empty());
        let names: Vec<_> = words.flat_map(|word| wide::names(&word.text)).filter(|name| !name.is_empty()).collect();
        self.patterns_for(&names).map(|(rule, _)| rule).collect()
    }
}
