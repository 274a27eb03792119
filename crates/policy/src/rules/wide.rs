//! How ask and deny rules match.

use super::{
    Fit, Rule, flags,
    pattern::{Pattern, PatternWord},
};
use crate::{
    analysis::{Inline, Invocation},
    arg::{Arg, Fill},
    paths::{Place, base_name, is_within},
    programs::{
        self,
        grammars::{self, Operands},
    },
};

/// The names that a program answers to: `python3.12`, `python3` and `python`.
pub fn names(program: &str) -> [&str; 3] {
    let (name, family) = (base_name(program), programs::family(program));
    let major = name.split('.').next().filter(|major| name != family && major.starts_with(family));
    [name, major.unwrap_or(name), family]
}

pub fn fit(rule: &Rule, pattern: &Pattern, invocation: &Invocation, inline: Inline) -> Fit {
    let code = match inline {
        _ if !rule.inline_code => Fit::Yes,
        Inline::No => return Fit::No,
        Inline::Maybe => Fit::Maybe,
        Inline::Code | Inline::Commands => Fit::Yes,
    };
    let conditions: [&dyn Fn() -> Fit; 6] = [
        &|| pattern.words.first().map_or(Fit::Yes, |program| is_program(program, invocation)),
        &|| operands(pattern, invocation),
        &|| Fit::all(pattern.flags.iter().map(|(name, value)| has_flag(name, value.as_ref(), invocation))),
        &|| Fit::any(rule.flags.iter().map(|flag| flags::may_have(invocation, flag))).max(rule.flags.is_empty().into()),
        &|| Fit::any(rule.except_flags.iter().map(|flag| flags::stays_set(invocation, flag))).not(),
        &|| touches(&rule.within, invocation),
    ];
    let both = |fit: Fit, condition: &&dyn Fn() -> Fit| Some(fit.min(condition())).filter(|fit| *fit != Fit::No);
    conditions.iter().try_fold(code, both).unwrap_or(Fit::No)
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
        let below = Arg::with_gap(
            path.trim_end_matches('/'),
            Fill::Anything,
            arg.gap.as_ref().map_or("", |gap| gap.suffix.trim_end_matches(['/', '.'])),
        );
        if *or_below { Fit::maybe_if(wanted.could_match(&below)) } else { wanted.matches(path).into() }
    };
    arg.places(&invocation.cwd).map_or(Fit::maybe_if(!arg.is_no_file()), |places| Fit::any(places.iter().map(fits)))
}

fn word(wanted: &PatternWord, arg: &Arg, invocation: &Invocation) -> Fit {
    let as_text =
        arg.literal().map_or_else(|| Fit::maybe_if(wanted.could_match(arg)), |text| wanted.matches(text).into());

    match as_text {
        Fit::Yes => as_text,
        _ if is_absolute(wanted) => as_text.max(is_path(wanted, arg, invocation)),
        // It may be no path at all, so an unknown directory leaves nothing in doubt.
        _ if wanted.may_be_path() && arg.places(&invocation.cwd).is_some() => {
            as_text.max(is_path(wanted, arg, invocation))
        }
        Fit::No | Fit::Maybe => as_text,
    }
}

fn is_absolute(word: &PatternWord) -> bool {
    word.text.starts_with('/')
}

fn has_flag(name: &str, value: Option<&PatternWord>, invocation: &Invocation) -> Fit {
    let Some(wanted) = value else { return flags::may_have(invocation, name) };
    let values = flags::spellings(invocation, name).filter_map(|flag| flag.given(&invocation.args));
    Fit::any(values.map(|value| word(wanted, value, invocation))).max(flags::hidden(invocation, name))
}

/// Matches the pattern's operands in order, passing over whatever could be a flag or a flag's value.
fn operands(pattern: &Pattern, invocation: &Invocation) -> Fit {
    let wanted = &pattern.operands;
    let reading = &invocation.reading;
    if pattern.is_open && wanted.is_empty() {
        return Fit::Yes;
    }
    // An exact pattern without flags allows for options before its last word, not after it.
    let last_operand = reading.operands.last().filter(|_| !wanted.is_empty()).map_or(0, |operand| operand.index);
    if !pattern.is_open && pattern.flags.is_empty() && reading.flags.iter().any(|flag| flag.index > last_operand) {
        return Fit::No;
    }
    let in_any_order = matches!(
        grammars::find(invocation.family(), "").operands,
        Operands::Paths | Operands::Outputs | Operands::Goals | Operands::GoalsAndVariables
    );
    // `reached[n]`: whether the arguments so far can stand for the first `n` operands of the pattern.
    let mut reached = vec![Fit::No; wanted.len() + 1];
    reached[0] = Fit::Yes;
    for operand in &reading.operands {
        let arg = &invocation.args[operand.index];
        let passed = Fit::from(operand.may_be_value).max(Fit::maybe_if(operand.may_be_flag || arg.is_many()));
        let mut carried = Fit::No;
        for (count, fit) in reached.iter_mut().enumerate() {
            let next = wanted.get(count);
            let is_free = pattern.is_open && next.is_none_or(|next| in_any_order || is_absolute(next));
            let from = if arg.is_many() { carried.max(*fit) } else { *fit };
            *fit = carried.max((*fit).min(passed.max(is_free.into())));
            carried = next.filter(|_| from != Fit::No).map_or(Fit::No, |next| from.min(word(next, arg, invocation)));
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
    let is_recursive = invocation.reading.is_recursive();
    let fits = |Place { path, or_below }: &Place| {
        let holds = directories.iter().any(|directory| is_within(directory, path));
        let is_inside = directories.iter().any(|directory| is_within(path, directory));
        Fit::from(is_inside || (holds && is_recursive && !or_below)).max(Fit::maybe_if(holds && *or_below))
    };
    let paths = invocation.paths_or_cwd();
    let places = paths.iter().filter(|path| !path.is_no_file()).map(|path| path.places(&invocation.cwd));
    let named = Fit::any(places.map(|places| places.map_or(Fit::Maybe, |places| Fit::any(places.iter().map(fits)))));
    named.max(Fit::maybe_if(invocation.opens_unnamed_files))
}
