//! Turns rulings into a decision that a model or an approver can act on.

use std::{
    collections::{BTreeSet, HashSet},
    mem, ptr,
};

use crate::{
    Ask, Decision, Part, Verdict,
    ruling::{Basis, Hidden, Ruling},
};

/// The most parts that a decision lists. Those that are not allowed come first when some must go.
const MAX_PARTS: usize = 256;
/// The most asking rules that a decision lists. One with more cannot be approved for a session.
pub const MAX_ASKS: usize = 64;
/// How much of a command a reason repeats, and a part.
const MAX_QUOTED_CHARS: usize = 120;
const MAX_PART_CHARS: usize = 2000;

fn shortened(text: &str, most: usize) -> String {
    text.char_indices().nth(most).map_or_else(|| text.to_owned(), |(end, _)| format!("{}...", &text[..end]))
}

impl Basis<'_> {
    fn rule(&self) -> Option<&str> {
        match self {
            Self::Rule(rule) => Some(&rule.name),
            Self::FileRule(rule) => Some(&rule.name),
            Self::Setting { name, .. } => Some(name),
            Self::Default { .. } | Self::NoFileRule(_) | Self::Variable | Self::Undecidable(_) | Self::Refused(_) => {
                None
            }
        }
    }

    /// Whether an approver may allow this for a whole session. Unnamed file rules share one name, so they have none.
    fn is_grantable(&self) -> bool {
        self.rule().is_some() && !matches!(self, Self::FileRule(rule) if rule.is_unnamed())
    }
}

impl Ruling<'_> {
    fn rule(&self) -> Option<&str> {
        self.basis.rule()
    }

    fn is_undecidable(&self) -> bool {
        matches!(self.basis, Basis::Undecidable(_) | Basis::Variable)
    }

    /// Among equal verdicts, a denial is best explained by a rule, and a question by what no rule covers.
    fn weight(&self) -> (Verdict, bool) {
        let explains = match self.verdict {
            Verdict::Allow => matches!(self.basis, Basis::Rule(_) | Basis::Setting { .. }),
            Verdict::Ask => self.rule().is_none(),
            Verdict::Deny => self.rule().is_some() || matches!(self.basis, Basis::Refused(_)),
        };
        (self.verdict, explains)
    }

    fn reason(&self, text: &str) -> String {
        self.explain(&format!("`{}`", shortened(text, MAX_QUOTED_CHARS)), &self.basis)
    }

    /// The reason, with only what the policy's author wrote. All else may quote the value of a variable.
    fn summary(&self) -> String {
        let basis = match &self.basis {
            Basis::Default { .. } => Basis::Default { advice: None },
            Basis::Undecidable(_) => Basis::Undecidable("a part of it is not known until it runs".to_owned()),
            Basis::Refused(_) if self.policy.refusal.is_none() => {
                Basis::Refused("the command has a form that it does not accept".to_owned())
            }
            own @ (Basis::Rule(_)
            | Basis::FileRule(_)
            | Basis::Setting { .. }
            | Basis::NoFileRule(_)
            | Basis::Variable
            | Basis::Refused(_)) => own.clone(),
        };
        self.explain("The request", &basis)
    }

    fn ask(&self, text: &str) -> Ask {
        Ask {
            policy: self.policy.name().to_owned(),
            rule: self.rule().map(str::to_owned),
            reason: self.reason(text),
            summary: self.summary(),
            is_grantable: self.basis.is_grantable(),
        }
    }

    fn explain(&self, subject: &str, basis: &Basis<'_>) -> String {
        let policy = self.policy.name();
        let outcome = match self.verdict {
            Verdict::Allow => "is allowed by",
            Verdict::Ask => "needs approval under",
            Verdict::Deny => "is denied by",
        };
        let (source, advice) = match basis {
            Basis::Rule(rule) => (
                format!("the rule \"{}\" of ", rule.name),
                [&rule.reason, &rule.alternative].into_iter().flatten().cloned().collect::<Vec<_>>().join(" "),
            ),
            Basis::FileRule(rule) => {
                (format!("the file rule \"{}\" of ", rule.name), rule.reason.clone().unwrap_or_default())
            }
            Basis::Setting { name, advice } => (format!("\"{name}\" in "), (*advice).to_owned()),
            Basis::Default { advice } => {
                let advice = advice.as_deref().unwrap_or("Use a command that the policy allows.");
                ("the default of ".to_owned(), format!("No rule matches it. {advice}"))
            }
            Basis::NoFileRule(operation) => (
                "the file rules of ".to_owned(),
                match self.policy.files.allowed(*operation) {
                    paths if paths.is_empty() => format!("They let you {operation} nothing."),
                    paths => format!("You may {operation} {}.", shortened(&paths.join(", "), MAX_PART_CHARS)),
                },
            ),
            Basis::Variable => (
                "the default of ".to_owned(),
                "The variable can change which code runs, and permit.variables does not list it. Leave it as it is."
                    .to_owned(),
            ),
            Basis::Undecidable(why) => (
                "the default of ".to_owned(),
                format!("It cannot be decided from its text: {why}. Write it out with literal words and plain syntax."),
            ),
            Basis::Refused(why) => return format!("Denied by the policy \"{policy}\": {why}."),
        };
        let mut reason = format!("{subject} {outcome} {source}the policy \"{policy}\".");
        match self.verdict {
            Verdict::Allow => {}
            Verdict::Deny if advice.is_empty() => reason.push_str(" Do the task another way, or tell the user."),
            Verdict::Ask if advice.is_empty() => {}
            Verdict::Ask | Verdict::Deny => reason.extend([" ", &advice]),
        }
        reason
    }
}

/// One thing that a request does, and what each policy says of it.
pub struct Judged<'a> {
    pub text: String,
    pub rulings: Vec<Ruling<'a>>,
}

/// The first of the heaviest.
fn heaviest<T>(items: impl Iterator<Item = T>, ruling: impl Fn(&T) -> &Ruling<'_>) -> Option<T> {
    items.min_by_key(|item| std::cmp::Reverse(ruling(item).weight()))
}

fn hidden_denials<'a>(rulings: impl Iterator<Item = &'a Ruling<'a>>) -> Vec<String> {
    let mut expanded = HashSet::new();
    let adds_names = |ruling: &&'a Ruling<'a>| match &ruling.hidden {
        Hidden::Named(_) => true,
        all @ (Hidden::AllRules | Hidden::AllFileRules) => {
            expanded.insert((ptr::from_ref(ruling.policy), mem::discriminant(all)))
        }
    };
    let names: BTreeSet<_> = rulings.filter(adds_names).flat_map(Ruling::hidden_names).collect();
    names.into_iter().map(str::to_owned).collect()
}

/// Each rule, default or doubt that asks, once, with the first part that it asks about.
fn asks(deciding: (&str, &Ruling<'_>), judged: &[Judged<'_>]) -> Vec<Ask> {
    let all = judged.iter().flat_map(|part| part.rulings.iter().map(|ruling| (part.text.as_str(), ruling)));
    let mut seen = HashSet::new();
    let mut asks = Vec::new();
    for (text, ruling) in std::iter::once(deciding).chain(all).filter(|(_, ruling)| ruling.verdict == Verdict::Ask) {
        for basis in std::iter::once(&ruling.basis).chain(&ruling.also_asking) {
            if seen.insert((ruling.policy.name(), basis.rule(), mem::discriminant(basis))) {
                asks.push(ruling.policy.ruling(Verdict::Ask, basis.clone()).ask(text));
            }
            if asks.len() > MAX_ASKS {
                asks.truncate(MAX_ASKS);
                asks[0].is_grantable = false;
                return asks;
            }
        }
    }
    asks
}

/// A decision with nothing to run yet. `base` is named if no policy had anything to say.
pub fn decide(base: &str, judged: &[Judged<'_>], normalized: String) -> Decision {
    let mut seen = BTreeSet::new();
    let mut parts: Vec<_> = judged
        .iter()
        .filter_map(|part| Some((part.text.as_str(), heaviest(part.rulings.iter(), |ruling| ruling)?)))
        .filter(|(text, ruling)| seen.insert((*text, ruling.weight())))
        .collect();
    let deciding = heaviest(parts.iter().copied(), |(_, ruling)| ruling);
    if parts.len() > MAX_PARTS {
        parts.sort_by_key(|(_, ruling)| std::cmp::Reverse(ruling.verdict));
        parts.truncate(MAX_PARTS);
    }
    let verdict = deciding.map_or(Verdict::Allow, |(_, ruling)| ruling.verdict);
    let stopping = || judged.iter().flat_map(|part| &part.rulings).filter(|ruling| ruling.verdict != Verdict::Allow);
    let part = |(text, ruling): &(&str, &Ruling<'_>)| Part {
        text: shortened(text, MAX_PART_CHARS),
        verdict: ruling.verdict,
        rule: ruling.rule().map(str::to_owned),
        reason: ruling.reason(text),
    };
    Decision {
        verdict,
        policy: deciding.map_or(base, |(_, ruling)| ruling.policy.name()).to_owned(),
        rule: deciding.and_then(|(_, ruling)| ruling.rule()).map(str::to_owned),
        reason: deciding.map_or_else(|| "It runs no program.".to_owned(), |(text, ruling)| ruling.reason(text)),
        summary: deciding.map(|(_, ruling)| ruling.summary()).unwrap_or_default(),
        asks: deciding.filter(|_| verdict == Verdict::Ask).map(|first| asks(first, judged)).unwrap_or_default(),
        alternative: deciding
            .and_then(|(_, ruling)| if let Basis::Rule(rule) = ruling.basis { rule.alternative.clone() } else { None }),
        undecidable: stopping().any(Ruling::is_undecidable),
        hidden_denials: hidden_denials(stopping()),
        parts: parts.iter().map(part).collect(),
        files: Vec::new(),
        paths: Vec::new(),
        hosts: Vec::new(),
        normalized,
        run: None,
    }
}
