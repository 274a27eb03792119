//! Turns rulings into a decision that a model or an approver can act on.

use std::{
    collections::{BTreeSet, HashSet},
    mem, ptr,
};

use crate::{
    Ask, Decision, Part, Verdict,
    ruling::{Basis, HiddenDenials, Ruling},
};

/// The most parts that a decision lists. Those that are not allowed come first when some must go.
const MAX_PARTS: usize = 256;
/// The most asking rules that a decision lists. One with more cannot be approved for a session.
pub const MAX_ASKS: usize = 64;
/// How much of a command is quoted in a reason, and in a part's text.
const MAX_QUOTED_CHARS: usize = 120;
const MAX_PART_CHARS: usize = 2000;

fn shortened(text: &str, most: usize) -> String {
    match text.char_indices().nth(most) {
        Some((end, _)) => format!("{}...", &text[..end]),
        None => text.to_owned(),
    }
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

    /// The ruling with the highest priority decides. Among equal verdicts, a denial is best explained by a rule, and a
    /// need for approval by what no rule covers.
    fn priority(&self) -> (Verdict, bool) {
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
        let source = match basis {
            Basis::Rule(rule) => format!("the rule \"{}\" of ", rule.name),
            Basis::FileRule(rule) => format!("the file rule \"{}\" of ", rule.name),
            Basis::Setting { name, .. } => format!("\"{name}\" in "),
            Basis::NoFileRule(_) => "the file rules of ".to_owned(),
            Basis::Default { .. } | Basis::Variable | Basis::Undecidable(_) => "the default of ".to_owned(),
            Basis::Refused(why) => return format!("Denied by the policy \"{policy}\": {why}."),
        };
        let advice = self.advice(basis);
        let mut reason = format!("{subject} {outcome} {source}the policy \"{policy}\".");
        match self.verdict {
            Verdict::Allow => {}
            Verdict::Deny if advice.is_empty() => reason.push_str(" Do the task another way, or tell the user."),
            Verdict::Ask if advice.is_empty() => {}
            Verdict::Ask | Verdict::Deny => reason.extend([" ", &advice]),
        }
        reason
    }

    /// What the agent should know or do instead. Empty if there is nothing to add.
    fn advice(&self, basis: &Basis<'_>) -> String {
        match basis {
            Basis::Rule(rule) => {
                let sentences: Vec<_> = rule.reason.iter().chain(&rule.alternative).cloned().collect();
                sentences.join(" ")
            }
            Basis::FileRule(rule) => rule.reason.clone().unwrap_or_default(),
            Basis::Setting { advice, .. } => (*advice).to_owned(),
            Basis::Default { advice } => {
                let advice = advice.as_deref().unwrap_or("Use a command that the policy allows.");
                format!("No rule matches it. {advice}")
            }
            Basis::NoFileRule(operation) => {
                let paths = self.policy.files.allowed(*operation);
                if paths.is_empty() {
                    format!("They let you {operation} nothing.")
                } else {
                    format!("You may {operation} {}.", shortened(&paths.join(", "), MAX_PART_CHARS))
                }
            }
            Basis::Variable => {
                "The variable can change which code runs, and permit.variables does not list it. Leave it as it is."
                    .to_owned()
            }
            Basis::Undecidable(why) => {
                format!("It cannot be decided from its text: {why}. Write it out with literal words and plain syntax.")
            }
            Basis::Refused(_) => String::new(),
        }
    }
}

/// One thing that a request does, and what each policy says of it.
pub struct Judged<'a> {
    pub text: String,
    pub rulings: Vec<Ruling<'a>>,
}

/// The item whose ruling has the highest priority. Of several, the first: `max_by_key` would give the last.
fn highest_priority<T>(items: impl Iterator<Item = T>, ruling: impl Fn(&T) -> &Ruling<'_>) -> Option<T> {
    items.min_by_key(|item| std::cmp::Reverse(ruling(item).priority()))
}

fn hidden_denials<'a>(rulings: impl Iterator<Item = &'a Ruling<'a>>) -> Vec<String> {
    // "All rules" is expanded to names once for each policy, however many rulings say it.
    let mut expanded = HashSet::new();
    let adds_names = |ruling: &&'a Ruling<'a>| match &ruling.hidden {
        HiddenDenials::Named(_) => true,
        all @ (HiddenDenials::AllRules | HiddenDenials::AllFileRules) => {
            expanded.insert((ptr::from_ref(ruling.policy), mem::discriminant(all)))
        }
    };
    let names: BTreeSet<_> = rulings.filter(adds_names).flat_map(Ruling::hidden_names).collect();
    names.into_iter().map(str::to_owned).collect()
}

/// Each reason to ask for approval, once, with the first part that it asks about.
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
    // Each part with its deciding ruling, without repeats.
    let mut seen = BTreeSet::new();
    let mut parts = Vec::new();
    for part in judged {
        let Some(ruling) = highest_priority(part.rulings.iter(), |ruling| ruling) else { continue };
        if seen.insert((part.text.as_str(), ruling.priority())) {
            parts.push((part.text.as_str(), ruling));
        }
    }
    let deciding = highest_priority(parts.iter().copied(), |(_, ruling)| ruling);
    if parts.len() > MAX_PARTS {
        parts.sort_by_key(|(_, ruling)| std::cmp::Reverse(ruling.verdict));
        parts.truncate(MAX_PARTS);
    }
    let not_allowed = || judged.iter().flat_map(|part| &part.rulings).filter(|ruling| ruling.verdict != Verdict::Allow);
    let part = |(text, ruling): &(&str, &Ruling<'_>)| Part {
        text: shortened(text, MAX_PART_CHARS),
        verdict: ruling.verdict,
        rule: ruling.rule().map(str::to_owned),
        reason: ruling.reason(text),
    };
    let mut decision = Decision {
        verdict: Verdict::Allow,
        policy: base.to_owned(),
        rule: None,
        reason: "It runs no program.".to_owned(),
        summary: String::new(),
        asks: Vec::new(),
        alternative: None,
        undecidable: not_allowed().any(Ruling::is_undecidable),
        hidden_denials: hidden_denials(not_allowed()),
        parts: parts.iter().map(part).collect(),
        files: Vec::new(),
        paths: Vec::new(),
        hosts: Vec::new(),
        normalized,
        run: None,
    };
    let Some((text, ruling)) = deciding else { return decision };
    decision.verdict = ruling.verdict;
    ruling.policy.name().clone_into(&mut decision.policy);
    decision.rule = ruling.rule().map(str::to_owned);
    decision.reason = ruling.reason(text);
    decision.summary = ruling.summary();
    if ruling.verdict == Verdict::Ask {
        decision.asks = asks((text, ruling), judged);
    }
    if let Basis::Rule(rule) = ruling.basis {
        decision.alternative.clone_from(&rule.alternative);
    }
    decision
}
