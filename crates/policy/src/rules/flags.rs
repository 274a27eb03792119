//! Whether a command has a flag.

use super::Fit;
use crate::{
    analysis::Invocation,
    arg::Arg,
    programs::{grammars, parsed_args::Flag},
    wildcard,
};

/// Whether the flag is there beyond doubt: as written, and not as another flag's value.
pub fn surely_has(invocation: &Invocation, wanted: &str) -> bool {
    let is_written = |flag: &Flag| invocation.args[flag.index].is(wanted);
    invocation.parsed_args.flags.iter().any(|flag| is_written(flag) || (flag.certain && flag.name == wanted))
}

/// Whether the flag is there and nothing takes it back, as `--dry-run=false` or a later `--no-dry-run` would.
pub fn stays_set(invocation: &Invocation, wanted: &str) -> Fit {
    let Invocation { args, parsed_args, .. } = invocation;
    let is_plain = |flag: &&Flag| {
        args[flag.index].is(wanted) || (flag.certain && flag.name == wanted && !args[flag.index].text.contains('='))
    };
    let Some(last) = parsed_args.flags.iter().rfind(is_plain) else { return Fit::No };
    let undoes = |flag: &Flag| flag.name.starts_with("--no-") || flag.name == last.name;
    if parsed_args.flags.iter().any(|flag| flag.index > last.index && undoes(flag)) {
        return Fit::No;
    }
    if parsed_args.may_have_unknown_flag() { Fit::Maybe } else { Fit::Yes }
}

/// The flags that could be meant as `wanted`: in a cluster, abbreviated, or under another name.
pub fn spellings<'a>(invocation: &'a Invocation, wanted: &'a str) -> impl Iterator<Item = &'a Flag> {
    invocation.parsed_args.flags.iter().filter(move |flag| {
        let word = &invocation.args[flag.index].text;
        // Programs such as Go's take long options with one dash or two.
        let is_long = wanted.len() > 2 && !wanted.starts_with("--");
        flag.means(wanted)
            || word == wanted
            || (is_long && word.split('=').next().is_some_and(|name| name.trim_start_matches('-') == &wanted[1..]))
            || (wanted.contains('*') && wildcard::matches(wanted, word))
    })
}

/// Whether the command has the flag in any spelling. `wanted` may give a value, as in `--mode=fast`.
pub fn may_have(invocation: &Invocation, wanted: &str) -> Fit {
    let is_given = match wanted.split_once('=') {
        Some((name, value)) => {
            Fit::any(spellings(invocation, name).map(|flag| match flag.value_or_next_word(&invocation.args) {
                Some(given) if given.is(value) => Fit::Yes,
                given => Fit::maybe_if(given.is_some_and(|given| given.could_be(value))),
            }))
        }
        None => spellings(invocation, wanted).next().is_some().into(),
    };
    // `-rf` may be one flag, or `-r` and `-f` in any order.
    let letters = wanted.strip_prefix('-').filter(|letters| {
        letters.len() > 1
            && letters.bytes().all(|letter| letter.is_ascii_alphanumeric())
            && !grammars::find(invocation.canonical_name(), "").long_with_one_dash
    });
    let has_each_letter = match letters {
        Some(letters) => Fit::all(letters.chars().map(|letter| may_have(invocation, &format!("-{letter}")))),
        None => Fit::No,
    };
    Fit::any([is_given, in_unknown_word(invocation, wanted), has_each_letter])
}

/// Whether an unknown word could be the flag.
pub fn in_unknown_word(invocation: &Invocation, wanted: &str) -> Fit {
    let could_be = |word: &Arg| match wanted.strip_prefix("--") {
        Some("") => word.could_be(wanted),
        Some(_) => {
            word.could_have(wanted.split('*').next().unwrap_or(wanted), "")
                || (word.text.starts_with("--") && !word.text.contains('='))
        }
        None if wanted.len() == 2 => !word.text.starts_with("--"),
        None => word.could_be(wanted) || word.suffix().contains('='),
    };
    let mut unsure = invocation.parsed_args.operands.iter().filter(|operand| operand.may_be_flag);
    Fit::maybe_if(unsure.any(|operand| could_be(&invocation.args[operand.index])))
}
