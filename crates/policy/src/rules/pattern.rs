//! Patterns of words.

use std::fmt;

use serde::Serialize;

use crate::{
    arg::Arg,
    paths::{self, HOME, WORKSPACE},
    programs::{self, parsed_args::ParsedArgs},
    wildcard,
};

#[derive(Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
pub struct Pattern {
    /// The program and its arguments. Empty for the pattern `...`, which matches everything.
    pub words: Vec<PatternWord>,
    /// Whether it ends in `...`.
    pub is_open: bool,
    /// The arguments as the program would sort them, for wide matching.
    #[serde(skip)]
    pub flags: Vec<(String, Option<PatternWord>)>,
    #[serde(skip)]
    pub operands: Vec<PatternWord>,
    /// The words that a command must have, letter for letter, to match in any way.
    #[serde(skip)]
    pub required: WordSet,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize)]
pub struct PatternWord {
    pub text: String,
    pub has_wildcard: bool,
}

impl PatternWord {
    pub fn matches(&self, word: &str) -> bool {
        if !self.has_wildcard {
            return self.text == word;
        }
        !(self.text.starts_with('*') && word.starts_with('-')) && wildcard::matches(&self.text, word)
    }

    /// Whether an unknown word could turn out to match.
    pub fn could_match(&self, word: &Arg) -> bool {
        if self.has_wildcard
            && let Some((head, _)) = self.text.split_once('*')
            && let Some((_, tail)) = self.text.rsplit_once('*')
        {
            return word.could_have(head, tail);
        }
        word.could_be(&self.text)
    }

    pub fn may_be_path(&self) -> bool {
        !self.text.starts_with('*') && self.text.contains(['/', '.'])
    }

    /// The word as an absolute path, taking a relative one to start in the workspace.
    pub fn resolved(&self) -> Self {
        Self { text: paths::resolve(WORKSPACE, &self.text), has_wildcard: self.has_wildcard }
    }
}

/// Splits at spaces outside quotes. A quoted `*` stands for itself.
pub fn words(text: &str) -> Result<Vec<PatternWord>, String> {
    let problem = |what: &str| Err(format!("the pattern {text:?} {what}"));
    let mut words = Vec::new();
    let mut word = None::<PatternWord>;
    let mut quote = None;
    let mut has_quoted_star = false;
    for c in text.chars().chain([' ']) {
        match (quote, c) {
            (Some(open), _) if c == open => quote = None,
            (None, ' ' | '\t' | '\n') => {
                if std::mem::take(&mut has_quoted_star) && word.as_ref().is_some_and(|word| word.has_wildcard) {
                    return problem("has a quoted `*` and a wildcard in one word");
                }
                words.extend(word.take());
            }
            (None, '|' | '&' | ';' | '<' | '>' | '`' | '$') => {
                return problem("has shell syntax, but a pattern matches one command; quote it if it is an argument");
            }
            (None, '\'' | '"') => {
                word.get_or_insert_default();
                quote = Some(c);
            }
            (Some(_) | None, _) => {
                let word = word.get_or_insert_default();
                if quote.is_none() && c == '/' && word.text == "~" {
                    HOME.clone_into(&mut word.text);
                }
                word.text.push(c);
                word.has_wildcard |= c == '*' && quote.is_none();
                has_quoted_star |= c == '*' && quote.is_some();
            }
        }
    }
    match (quote, words.is_empty()) {
        (Some(_), _) => problem("has an unclosed quote"),
        (None, true) => problem("is empty"),
        (None, false) => Ok(words),
    }
}

impl fmt::Display for Pattern {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let words = self.words.iter().map(|word| word.text.as_str()).chain(self.is_open.then_some("..."));
        f.write_str(&words.collect::<Vec<_>>().join(" "))
    }
}

impl Pattern {
    pub fn parse(text: &str) -> Result<Self, String> {
        let mut words = words(text)?;
        let is_open = words.pop_if(|last| last.text == "...").is_some();
        if words.iter().any(|word| word.text == "...") {
            return Err(format!("in the pattern {text:?}, `...` must be the last word"));
        }
        if words.first().is_some_and(|program| program.text.is_empty() || program.text.contains('=')) {
            return Err(format!("the pattern {text:?} must start with a program; variables go in permit.variables"));
        }
        let args: Vec<_> = words.iter().map(|word| Arg::known(&word.text)).collect();
        let parsed_args =
            ParsedArgs::of(&args, words.first().map_or("", |program| programs::canonical_name(&program.text)));
        let value = |value: &Arg| PatternWord { text: value.text.clone(), has_wildcard: value.text.contains('*') };
        let mut flags = Vec::new();
        for flag in &parsed_args.flags {
            let word = &words[flag.index];
            let is_whole = parsed_args.flags.iter().all(|other| other.index != flag.index || other.value.is_none());
            flags.push(if is_whole {
                (word.text.clone(), None)
            } else {
                (flag.name.clone(), flag.value.as_ref().map(value))
            });
        }
        flags.dedup();
        let operands: Vec<_> = parsed_args.operands.iter().map(|operand| words[operand.index].clone()).collect();
        let exact = operands.iter().filter(|word| !word.has_wildcard && !word.may_be_path());
        let required = WordSet::of(exact.map(|word| word.text.as_str()));
        Ok(Self { words, is_open, flags, operands, required })
    }

    /// The last part of the program's path, or nothing if that has a wildcard.
    pub fn program_name(&self) -> &str {
        let name = self.words.first().map_or("", |program| paths::base_name(&program.text));
        if name.contains('*') { "" } else { name }
    }
}

/// One bit for each word, chosen by a hash. It rules out most patterns at the cost of one comparison.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct WordSet(u128);

impl WordSet {
    fn of<'a>(words: impl Iterator<Item = &'a str>) -> Self {
        let hash = |word: &str| {
            word.bytes().take(32).fold(0_u32, |hash, byte| hash.wrapping_mul(31).wrapping_add(byte.into()))
        };
        Self(words.fold(0, |bits, word| bits | 1 << (hash(word) % 127)))
    }

    /// An unknown word could be any.
    pub fn of_args(args: &[Arg]) -> Self {
        if args.iter().any(|arg| arg.gap.is_some()) {
            Self(u128::MAX)
        } else {
            Self::of(args.iter().map(|arg| arg.text.as_str()))
        }
    }

    pub fn may_contain(self, other: Self) -> bool {
        other.0 & !self.0 == 0
    }
}
