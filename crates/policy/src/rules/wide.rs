//! How ask and deny rules match.

use super::{
    Fit, Rule, flags,
    pattern::{Pattern, PatternWord},
};
use crate::{
    analysis::{Inline, Invocation},
    arg::{Arg, GapKind},
    paths::{Place, base_name, is_within},
    programs::{
        self,
        grammars::{self, Operands},
    },
};

/// The names that a program answers to: `python3.12`, `python3` and `python`.
pub fn names(program: &str) -> [&str; 3] {
    let name = base_name(program);
    let canonical_name = programs::canonical_name(program);
    let major = name.split('.').next().filter(|major| name != canonical_name && major.starts_with(canonical_name));
    [name, major.unwrap_or(name), canonical_name]
}

pub fn fit(rule: &Rule, pattern: &Pattern, invocation: &Invocation, inline: Inline) -> Fit {
    let code = match inline {
        _ if !rule.inline_code => Fit::Yes,
        Inline::No => return Fit::No,
        Inline::Maybe => Fit::Maybe,
        Inline::Code | Inline::Commands => Fit::Yes,
    };
    let has_program = || pattern.words.first().map_or(Fit::Yes, |program| is_program(program, invocation));
    let has_operands = || operands(pattern, invocation);
    let has_pattern_flags =
        || Fit::all(pattern.flags.iter().map(|(name, value)| has_flag(name, value.as_ref(), invocation)));
    let has_rule_flag = || {
        if rule.flags.is_empty() {
            return Fit::Yes;
        }
        Fit::any(rule.flags.iter().map(|flag| flags::may_have(invocation, flag)))
    };
    let is_not_excepted = || Fit::any(rule.except_flags.iter().map(|flag| flags::stays_set(invocation, flag))).not();
    let touches_directory = || touches(&rule.within, invocation);

    // All must hold. They are closures so that the rest are skipped once one fails.
    let conditions: [&dyn Fn() -> Fit; 6] =
        [&has_program, &has_operands, &has_pattern_flags, &has_rule_flag, &is_not_excepted, &touches_directory];
    let mut fit = code;
    for condition in conditions {
        fit = fit.min(condition());
        if fit == Fit::No {
            break;
        }
    }
    fit
}

fn is_program(wanted: &PatternWord, invocation: &Invocation) -> Fit {
    let program = invocation.program();
    match wanted.text.rsplit_once('/') {
        // The index has matched the name already.
        _ if !base_name(&wanted.text).contains('*') => Fit::Yes,
        None => names(program).iter().any(|name| wanted.matches(name)).into(),
        Some(_) if program.contains('/') => is_path(wanted, &invocation.args[0], invocation),
        Some(_) => Fit::No,
    }
}

/// Whether the argument names the same file as the pattern, however it is spelled.
fn is_path(wanted: &PatternWord, arg: &Arg, invocation: &Invocation) -> Fit {
    let wanted = wanted.resolved();
    let fits = |Place { path, or_below }: &Place| {
        if !or_below {
            return Fit::from(wanted.matches(path));
        }
        let suffix = arg.gap.as_ref().map_or("", |gap| gap.suffix.trim_end_matches(['/', '.']));
        let below = Arg::with_gap(path.trim_end_matches('/'), GapKind::Anything, suffix);
        Fit::maybe_if(wanted.could_match(&below))
    };
    match arg.places(&invocation.cwd) {
        Some(places) => Fit::any(places.iter().map(fits)),
        None => Fit::maybe_if(!arg.is_no_file()),
    }
}

fn word(wanted: &PatternWord, arg: &Arg, invocation: &Invocation) -> Fit {
    let as_text = match arg.literal() {
        Some(text) => Fit::from(wanted.matches(text)),
        None => Fit::maybe_if(wanted.could_match(arg)),
    };
    if as_text == Fit::Yes {
        return Fit::Yes;
    }
    // A relative word in a pattern may be no path at all, so it is compared as one only if the argument's place is
    // known.
    let compares_as_path = is_absolute(wanted) || (wanted.may_be_path() && arg.places(&invocation.cwd).is_some());
    if compares_as_path { as_text.max(is_path(wanted, arg, invocation)) } else { as_text }
}

fn is_absolute(word: &PatternWord) -> bool {
    word.text.starts_with('/')
}

fn has_flag(name: &str, value: Option<&PatternWord>, invocation: &Invocation) -> Fit {
    let Some(wanted) = value else { return flags::may_have(invocation, name) };
    let values = flags::spellings(invocation, name).filter_map(|flag| flag.value_or_next_word(&invocation.args));
    let in_values = Fit::any(values.map(|value| word(wanted, value, invocation)));
    in_values.max(flags::in_unknown_word(invocation, name))
}

/// Matches the pattern's operands in order, passing over whatever could be a flag or a flag's value.
fn operands(pattern: &Pattern, invocation: &Invocation) -> Fit {
    let wanted = &pattern.operands;
    let parsed_args = &invocation.parsed_args;
    if pattern.is_open && wanted.is_empty() {
        return Fit::Yes;
    }
    // An exact pattern without flags allows for options before its last word, not after it.
    let last_operand = parsed_args.operands.last().filter(|_| !wanted.is_empty()).map_or(0, |operand| operand.index);
    if !pattern.is_open && pattern.flags.is_empty() && parsed_args.flags.iter().any(|flag| flag.index > last_operand) {
        return Fit::No;
    }
    let in_any_order = matches!(
        grammars::find(invocation.canonical_name(), "").operands,
        Operands::Paths | Operands::Outputs | Operands::Goals | Operands::GoalsAndVariables
    );
    // `reached[n]`: whether the arguments so far can stand for the first `n` operands of the pattern.
    let mut reached = vec![Fit::No; wanted.len() + 1];
    reached[0] = Fit::Yes;
    for operand in &parsed_args.operands {
        let arg = &invocation.args[operand.index];
        // Whether this argument could be something other than an operand.
        let skippable = Fit::from(operand.may_be_value).max(Fit::maybe_if(operand.may_be_flag || arg.is_many()));
        // Whether `count` is reached by matching this argument to the pattern's operand before it.
        let mut by_matching = Fit::No;
        for (count, fit) in reached.iter_mut().enumerate() {
            let next = wanted.get(count);
            let allows_extra = pattern.is_open && next.is_none_or(|next| in_any_order || is_absolute(next));
            let by_skipping = if allows_extra { *fit } else { (*fit).min(skippable) };
            // An argument that stands for many words can match several operands in a row.
            let before_next = if arg.is_many() { by_matching.max(*fit) } else { *fit };
            *fit = by_matching.max(by_skipping);
            by_matching = match next {
                Some(next) if before_next != Fit::No => before_next.min(word(next, arg, invocation)),
                Some(_) | None => Fit::No,
            };
        }
        if reached.iter().all(|fit| *fit == Fit::No) {
            break;
        }
    }
    reached[wanted.len()]
}

/// Whether any path lies in one of the directories or, for a recursive command, holds one.
fn touches(directories: &[String], invocation: &Invocation) -> Fit {
    if directories.is_empty() {
        return Fit::Yes;
    }
    let is_recursive = invocation.parsed_args.is_recursive();
    let fits = |Place { path, or_below }: &Place| {
        let holds = directories.iter().any(|directory| is_within(directory, path));
        let is_inside = directories.iter().any(|directory| is_within(path, directory));
        if is_inside || (holds && is_recursive && !or_below) { Fit::Yes } else { Fit::maybe_if(holds && *or_below) }
    };
    let mut fit = Fit::maybe_if(invocation.opens_unnamed_files);
    for path in invocation.paths_or_cwd().iter().filter(|path| !path.is_no_file()) {
        let of_path = match path.places(&invocation.cwd) {
            Some(places) => Fit::any(places.iter().map(fits)),
            None => Fit::Maybe,
        };
        fit = fit.max(of_path);
    }
    fit
}
