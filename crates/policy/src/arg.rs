//! What is known about a word before the command runs.
//!
//! A word is either literal, or known text around one unknown part, its *gap*. `"src/$name.rs"` has the text `src/`, a
//! gap that could hold anything, and the suffix `.rs`. Several unknown parts become one gap from the first to the last.

use std::fmt;

use crate::{
    paths::{self, Directories, Place},
    syntax::{WordId, is_digits, quote},
};

/// One argument, or a run of arguments of the same shape.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Arg {
    /// All of the word or, if it has a gap, what comes before that.
    pub text: String,
    pub gap: Option<Gap>,
    /// The word of the source, if that was literal and can therefore be rewritten.
    pub origin: Option<WordId>,
}

/// The unknown part of a word, and the known text after it.
#[derive(Clone, Debug, PartialEq)]
pub struct Gap {
    pub kind: GapKind,
    pub suffix: String,
    /// Whether this stands for any number of words, or none.
    pub many: bool,
}

/// What a gap can hold.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum GapKind {
    /// A number, or nothing.
    Digits,
    /// What a glob matched, which never climbs out of a directory.
    Glob,
    /// Nothing, or a path under the one before the gap: what `find` found.
    Subtree,
    /// The pipe of a process substitution.
    Pipe,
    /// The parenthesized elements of an array.
    Elements,
    Anything,
}

impl Arg {
    pub fn known(text: impl Into<String>) -> Self {
        Self { text: text.into(), gap: None, origin: None }
    }

    pub fn with_gap(text: &str, kind: GapKind, suffix: &str) -> Self {
        Self { text: text.to_owned(), gap: Some(Gap { kind, suffix: suffix.to_owned(), many: false }), origin: None }
    }

    pub fn unknown() -> Self {
        Self::with_gap("", GapKind::Anything, "")
    }

    pub fn number() -> Self {
        Self::with_gap("", GapKind::Digits, "")
    }

    pub fn with_many(mut self, many: bool) -> Self {
        if let Some(gap) = &mut self.gap {
            gap.many = many;
        }
        self
    }

    pub fn without_origin(&self) -> Self {
        Self { origin: None, ..self.clone() }
    }

    pub fn literal(&self) -> Option<&str> {
        self.gap.is_none().then_some(&self.text)
    }

    pub fn is(&self, text: &str) -> bool {
        self.literal() == Some(text)
    }

    pub fn gap_kind(&self) -> Option<GapKind> {
        self.gap.as_ref().map(|gap| gap.kind)
    }

    pub fn is_many(&self) -> bool {
        self.gap.as_ref().is_some_and(|gap| gap.many)
    }

    /// The known end of the word.
    pub fn suffix(&self) -> &str {
        self.gap.as_ref().map_or(&self.text, |gap| &gap.suffix)
    }

    pub fn size(&self) -> usize {
        self.text.len() + self.gap.as_ref().map_or(0, |gap| gap.suffix.len())
    }

    /// Whether arithmetic can use this without evaluating anything further.
    pub fn is_number(&self) -> bool {
        let digits = |text: &str| text.is_empty() || is_digits(text);
        let start = self.text.trim_matches(' ');
        digits(start.strip_prefix('-').unwrap_or(start))
            && self.gap.as_ref().is_none_or(|gap| gap.kind == GapKind::Digits && digits(&gap.suffix))
    }

    /// The word with a number in place of a numeric gap, for languages in which no number is special.
    pub fn sample_text(&self) -> Option<String> {
        match &self.gap {
            None => Some(self.text.clone()),
            Some(Gap { kind: GapKind::Digits, suffix, many: false }) => Some(format!("{}1{suffix}", self.text)),
            Some(_) => None,
        }
    }

    pub fn may_be_flag(&self) -> bool {
        if !self.text.is_empty() {
            return self.text.starts_with('-');
        }
        match &self.gap {
            None => false,
            Some(Gap { kind: GapKind::Digits, suffix, .. }) => suffix.starts_with('-'),
            Some(Gap { kind, .. }) => *kind != GapKind::Pipe,
        }
    }

    /// Whether this could turn out to be exactly `word`.
    pub fn could_be(&self, word: &str) -> bool {
        let Some(gap) = &self.gap else { return self.text == word };
        let middle = word.strip_prefix(&self.text).and_then(|rest| rest.strip_suffix(&gap.suffix));
        middle.is_some_and(|middle| match gap.kind {
            GapKind::Digits => Self::known(middle).is_number(),
            GapKind::Glob => !(self.text.is_empty() && word.starts_with('/')),
            GapKind::Pipe => word.starts_with("/dev/fd/"),
            GapKind::Subtree | GapKind::Elements | GapKind::Anything => true,
        })
    }

    /// Whether the word could start with `head` and end with `tail`.
    pub fn could_have(&self, head: &str, tail: &str) -> bool {
        let suffix = self.suffix();
        if self.gap.is_none() {
            return self.text.starts_with(head) && suffix.ends_with(tail);
        }
        // The gap can supply whatever the known text lacks.
        let head_fits = self.text.starts_with(head) || head.starts_with(&self.text);
        let tail_fits = suffix.ends_with(tail) || tail.ends_with(suffix);
        head_fits && tail_fits
    }

    /// The word less its first `bytes`, which are known.
    pub fn after(&self, bytes: usize) -> Self {
        Self { text: self.text[bytes..].to_owned(), gap: self.gap.clone(), origin: None }
    }

    /// Joins `next` to the end of this word. The gap widens to `GapKind::Anything` if its kind no longer describes it.
    pub fn append(&mut self, next: &Self) {
        self.origin = None;
        let Some(gap) = &mut self.gap else {
            let has_prefix = !self.text.is_empty();
            self.text.push_str(&next.text);
            self.gap.clone_from(&next.gap);
            if has_prefix
                && let Some(gap) = &mut self.gap
                && matches!(gap.kind, GapKind::Pipe | GapKind::Subtree)
            {
                gap.kind = GapKind::Anything;
            }
            return;
        };
        if next.is("") {
            return;
        }
        gap.suffix.push_str(&next.text);
        let keeps_kind = match (gap.kind, next.gap_kind()) {
            (GapKind::Digits, None) => true,
            (GapKind::Glob, None) => !gap.suffix.contains(".."),
            (GapKind::Glob, Some(GapKind::Glob | GapKind::Digits)) => {
                !gap.suffix.contains("..") && !gap.suffix.ends_with('.')
            }
            (
                GapKind::Digits
                | GapKind::Glob
                | GapKind::Subtree
                | GapKind::Pipe
                | GapKind::Elements
                | GapKind::Anything,
                _,
            ) => false,
        };
        if !keeps_kind {
            gap.kind = GapKind::Anything;
        }
        if let Some(next) = &next.gap {
            gap.suffix.clone_from(&next.suffix);
            gap.many |= next.many;
        }
    }

    /// A word that could be either of the two.
    pub fn merge(&self, other: &Self) -> Self {
        if self == other {
            self.clone()
        } else if self.is_number() && other.is_number() {
            Self::number()
        } else {
            Self::unknown()
        }
    }

    /// Everywhere that the word can point as a path, if that can be told.
    pub fn places(&self, cwd: &Directories) -> Option<Vec<Place>> {
        let Some(gap) = &self.gap else { return cwd.resolve(&self.text) };
        let name_start = self.text.rfind('/').map_or(0, |slash| slash + 1);
        let (directory, name) = self.text.split_at(name_start);
        let stays_below = || {
            let without_gap = format!("{name}{}", gap.suffix);
            !paths::contains_dot_dot(&without_gap) && (!self.text.is_empty() || !without_gap.starts_with('/'))
        };
        let top = match gap.kind {
            GapKind::Glob => directory,
            GapKind::Digits if stays_below() => directory,
            GapKind::Subtree => &self.text,
            GapKind::Digits | GapKind::Pipe | GapKind::Elements | GapKind::Anything => return None,
        };
        Some(cwd.resolve(top)?.into_iter().map(|place| Place { or_below: true, ..place }).collect())
    }

    /// Whether this names no file of its own: `/dev/null`, or a process substitution.
    pub fn is_no_file(&self) -> bool {
        self.is("/dev/null") || self.gap_kind() == Some(GapKind::Pipe)
    }
}

impl fmt::Display for Arg {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Some(gap) = &self.gap else { return f.write_str(&quote(&self.text)) };
        let middle = match gap.kind {
            GapKind::Digits => "<number>",
            GapKind::Glob => "*",
            GapKind::Subtree => "/**",
            GapKind::Pipe => "<pipe>",
            GapKind::Elements | GapKind::Anything => "<unknown>",
        };
        let side = |text| if str::is_empty(text) { "".into() } else { quote(text) };
        write!(f, "{}{middle}{}", side(&self.text), side(&gap.suffix))
    }
}

/// A command as a line of text.
pub fn show(args: &[Arg]) -> String {
    args.iter().map(Arg::to_string).collect::<Vec<_>>().join(" ")
}
