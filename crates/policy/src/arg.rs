//! What is known about a word before the command runs.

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

#[derive(Clone, Debug, PartialEq)]
pub struct Gap {
    pub fill: Fill,
    pub suffix: String,
    /// Whether this stands for any number of words, or none.
    pub many: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fill {
    /// A number, or nothing.
    Digits,
    /// What a glob matched, which never climbs out of a directory.
    Names,
    /// Nothing, or a path under the one before the gap: what `find` found.
    Tree,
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

    pub fn with_gap(text: &str, fill: Fill, suffix: &str) -> Self {
        Self { text: text.to_owned(), gap: Some(Gap { fill, suffix: suffix.to_owned(), many: false }), origin: None }
    }

    pub fn unknown() -> Self {
        Self::with_gap("", Fill::Anything, "")
    }

    pub fn number() -> Self {
        Self::with_gap("", Fill::Digits, "")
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

    pub fn fill(&self) -> Option<Fill> {
        self.gap.as_ref().map(|gap| gap.fill)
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
            && self.gap.as_ref().is_none_or(|gap| gap.fill == Fill::Digits && digits(&gap.suffix))
    }

    /// The word with a number in place of a numeric gap, for languages in which no number is special.
    pub fn sample(&self) -> Option<String> {
        match &self.gap {
            None => Some(self.text.clone()),
            Some(Gap { fill: Fill::Digits, suffix, many: false }) => Some(format!("{}1{suffix}", self.text)),
            Some(_) => None,
        }
    }

    pub fn may_be_flag(&self) -> bool {
        match &self.gap {
            _ if !self.text.is_empty() => self.text.starts_with('-'),
            None => false,
            Some(Gap { fill: Fill::Digits, suffix, .. }) => suffix.starts_with('-'),
            Some(Gap { fill, .. }) => *fill != Fill::Pipe,
        }
    }

    pub fn could_be(&self, word: &str) -> bool {
        let Some(gap) = &self.gap else { return self.text == word };
        let middle = word.strip_prefix(&self.text).and_then(|rest| rest.strip_suffix(&gap.suffix));
        middle.is_some_and(|middle| match gap.fill {
            Fill::Digits => Self::known(middle).is_number(),
            Fill::Names => !(self.text.is_empty() && word.starts_with('/')),
            Fill::Pipe => word.starts_with("/dev/fd/"),
            Fill::Tree | Fill::Elements | Fill::Anything => true,
        })
    }

    /// Whether the word could start with `head` and end with `tail`.
    pub fn could_have(&self, head: &str, tail: &str) -> bool {
        let suffix = self.suffix();
        (self.text.starts_with(head) || (self.gap.is_some() && head.starts_with(&self.text)))
            && (suffix.ends_with(tail) || (self.gap.is_some() && tail.ends_with(suffix)))
    }

    /// The word less its first `bytes`, which are known.
    pub fn after(&self, bytes: usize) -> Self {
        Self { text: self.text[bytes..].to_owned(), gap: self.gap.clone(), origin: None }
    }

    pub fn append(&mut self, next: &Self) {
        self.origin = None;
        let Some(gap) = &mut self.gap else {
            let is_whole = self.text.is_empty();
            self.text.push_str(&next.text);
            self.gap.clone_from(&next.gap);
            if let Some(gap) = self.gap.as_mut().filter(|gap| !is_whole && matches!(gap.fill, Fill::Pipe | Fill::Tree))
            {
                gap.fill = Fill::Anything;
            }
            return;
        };
        if next.is("") {
            return;
        }
        gap.suffix.push_str(&next.text);
        let stays = match (gap.fill, next.fill()) {
            (Fill::Digits, None) => true,
            (Fill::Names, None) => !gap.suffix.contains(".."),
            (Fill::Names, Some(Fill::Names | Fill::Digits)) => !gap.suffix.contains("..") && !gap.suffix.ends_with('.'),
            (Fill::Digits | Fill::Names | Fill::Tree | Fill::Pipe | Fill::Elements | Fill::Anything, _) => false,
        };
        if !stays {
            gap.fill = Fill::Anything;
        }
        if let Some(next) = &next.gap {
            gap.suffix.clone_from(&next.suffix);
            gap.many |= next.many;
        }
    }

    /// A shape that covers both words.
    pub fn either(&self, other: &Self) -> Self {
        match (self, other) {
            _ if self == other => self.clone(),
            _ if self.is_number() && other.is_number() => Self::number(),
            _ => Self::unknown(),
        }
    }

    /// Everywhere that the word can point as a path, if that can be told.
    pub fn places(&self, cwd: &Directories) -> Option<Vec<Place>> {
        let Some(gap) = &self.gap else { return cwd.resolve(&self.text) };
        let (directory, name) = self.text.split_at(self.text.rfind('/').map_or(0, |slash| slash + 1));
        let stays_below = || {
            let without_gap = format!("{name}{}", gap.suffix);
            !paths::climbs(&without_gap) && (!self.text.is_empty() || !without_gap.starts_with('/'))
        };
        let top = match gap.fill {
            Fill::Names => directory,
            Fill::Digits if stays_below() => directory,
            Fill::Tree => &self.text,
            Fill::Digits | Fill::Pipe | Fill::Elements | Fill::Anything => return None,
        };
        Some(cwd.resolve(top)?.into_iter().map(|place| Place { or_below: true, ..place }).collect())
    }

    /// Whether this names no file of its own: `/dev/null`, or a process substitution.
    pub fn is_no_file(&self) -> bool {
        self.is("/dev/null") || self.fill() == Some(Fill::Pipe)
    }
}

impl fmt::Display for Arg {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Some(gap) = &self.gap else { return f.write_str(&quote(&self.text)) };
        let middle = match gap.fill {
            Fill::Digits => "<number>",
            Fill::Names => "*",
            Fill::Tree => "/**",
            Fill::Pipe => "<pipe>",
            Fill::Elements | Fill::Anything => "<unknown>",
        };
        let side = |text| if str::is_empty(text) { "".into() } else { quote(text) };
        write!(f, "{}{middle}{}", side(&self.text), side(&gap.suffix))
    }
}

/// A command as a line of text.
pub fn show(args: &[Arg]) -> String {
    args.iter().map(Arg::to_string).collect::<Vec<_>>().join(" ")
}
