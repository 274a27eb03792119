//! How allow rules match.

use super::{
    Fit, LiteralArgs, Rule, flags,
    pattern::{Pattern, PatternWord},
};
use crate::{
    WORKSPACE,
    analysis::{Inline, Invocation},
    arg::Arg,
    paths::{self, Place, is_within},
};

/// The fit, and which arguments the pattern gives without a wildcard.
pub fn fit(rule: &Rule, pattern: &Pattern, invocation: &Invocation, inline: Inline) -> (Fit, LiteralArgs) {
    match words(rule, pattern, invocation) {
        (Fit::No, literal_args) => (Fit::No, literal_args),
        (fit, literal_args) => (fit.min(conditions(rule, invocation, inline)), literal_args),
    }
}

/// The same for the pattern alone.
pub fn words(rule: &Rule, pattern: &Pattern, invocation: &Invocation) -> (Fit, LiteralArgs) {
    let Some((program, words)) = pattern.words.split_first() else { return (Fit::Yes, LiteralArgs::NONE) };
    if !is_program(program, invocation) {
        return (Fit::No, LiteralArgs::NONE);
    }
    let mut start = 1;
    let mut best = Fit::No;
    loop {
        let rest = &invocation.args[start..];
        best = best.max(sequence(words, rest, pattern.is_open));
        if best == Fit::Yes {
            let literal = words.iter().zip(start..).filter(|(word, _)| !word.has_wildcard);
            return (best, LiteralArgs::of(literal.map(|(_, position)| position)));
        }
        match rule.leading_options.iter().find(|option| starts_with_option(rest, option)) {
            Some(option) => start += option.len(),
            None => return (best, LiteralArgs::NONE),
        }
    }
}

/// The value of a flag may be any one word, since the program does not read it as another flag.
fn starts_with_option(args: &[Arg], option: &[PatternWord]) -> bool {
    match (option, args) {
        ([flag, value], [given, any, ..]) if flag.text.starts_with('-') && value.text == "*" && any.gap.is_some() => {
            given.is(&flag.text) && !any.is_many()
        }
        _ => sequence(option, args, true) == Fit::Yes,
    }
}

fn conditions(rule: &Rule, invocation: &Invocation, inline: Inline) -> Fit {
    let has_flag = rule.flags.is_empty() || rule.flags.iter().any(|flag| flags::surely_has(invocation, flag));
    let code = match inline {
        _ if rule.inline_code => Fit::Yes,
        Inline::No => Fit::Yes,
        Inline::Maybe => Fit::Maybe,
        Inline::Code | Inline::Commands => Fit::No,
    };
    if !has_flag || code == Fit::No {
        return Fit::No;
    }
    let excepted = Fit::any(rule.except_flags.iter().map(|flag| flags::may_have(invocation, flag)));
    code.min(excepted.not()).min(stays_within(&rule.within, invocation))
}

/// Whether the command runs the pattern's program. A bare name matches only a bare name, which is looked up in `PATH`.
/// A relative path matches only inside the workspace.
fn is_program(wanted: &PatternWord, invocation: &Invocation) -> bool {
    let program = invocation.program();
    if !wanted.text.contains('/') || !program.contains('/') {
        return !program.contains('/') && !wanted.text.contains('/') && wanted.matches(program);
    }
    let fits = |place: &Place| match place {
        _ if !wanted.text.starts_with('/') => {
            let as_written = !program.starts_with('/') && !paths::contains_dot_dot(program);
            let is_same = (as_written && wanted.resolved().matches(&paths::resolve(WORKSPACE, program)))
                || (!place.or_below && wanted.resolved().matches(&place.path));
            is_same && is_within(&place.path, WORKSPACE)
        }
        Place { path, or_below: false } => wanted.matches(path),
        Place { path, or_below: true } => wanted.text.ends_with("/*") && wanted.matches(&format!("{path}/")),
    };
    invocation.cwd.resolve(program).is_some_and(|places| places.iter().all(fits))
}

/// Matches the pattern's words against the arguments, in order. With `is_open`, more arguments may follow.
fn sequence(words: &[PatternWord], args: &[Arg], is_open: bool) -> Fit {
    let mut fit = Fit::Yes;
    for (index, wanted) in words.iter().enumerate() {
        match args.get(index) {
            Some(arg) if arg.is_many() => return Fit::maybe_if(wanted.could_match(arg)),
            Some(arg) => fit = fit.min(word(wanted, arg)),
            None => return Fit::No,
        }
        if fit == Fit::No {
            return fit;
        }
    }
    let rest = &args[words.len()..];
    if is_open || rest.is_empty() {
        return fit;
    }
    // The extra arguments rule out a match, unless each could expand to no word at all.
    fit.min(Fit::maybe_if(rest.iter().all(Arg::is_many)))
}

fn word(wanted: &PatternWord, arg: &Arg) -> Fit {
    // `src/*` does not stand for `src/../../etc/passwd`.
    let is_path = wanted.has_wildcard && wanted.text.contains('/');
    if let Some(text) = arg.literal() {
        return (wanted.matches(text) && !(is_path && paths::contains_dot_dot(text))).into();
    }
    let covers = |(head, tail): (&str, &str)| {
        arg.text.starts_with(head) && arg.suffix().ends_with(tail) && !(head.is_empty() && arg.may_be_flag())
    };
    let is_sure = wanted.has_wildcard && !is_path && wanted.text.split_once('*').is_some_and(covers);
    if is_sure { Fit::Yes } else { Fit::maybe_if(wanted.could_match(arg)) }
}

/// Whether every path that the command names lies in one of the directories.
fn stays_within(directories: &[String], invocation: &Invocation) -> Fit {
    if directories.is_empty() {
        return Fit::Yes;
    }
    let lies_within = |path: &Arg| {
        if path.is_no_file() {
            return Fit::Yes;
        }
        // An unknown flag could carry any path.
        if path.gap.is_some() && path.text.starts_with('-') {
            return Fit::Maybe;
        }
        let is_inside = |place: &Place| directories.iter().any(|directory| is_within(&place.path, directory));
        match path.places(&invocation.cwd) {
            Some(places) => Fit::from(places.iter().all(is_inside)),
            None => Fit::Maybe,
        }
    };
    let goes_home = invocation.program() == "cd" && invocation.parsed_args.paths(&invocation.args).next().is_none();
    let paths = if goes_home { vec![Arg::known(crate::HOME)] } else { invocation.paths_or_cwd() };
    if matches!(invocation.program(), "cd" | "pushd") && paths.iter().any(|path| path.is("-")) {
        return Fit::Maybe;
    }
    let unnamed = if invocation.opens_unnamed_files { Fit::Maybe } else { Fit::Yes };
    Fit::all(paths.iter().map(lies_within)).min(unnamed)
}
