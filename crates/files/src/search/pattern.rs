//! Glob patterns, matched one name at a time so that a walk can skip the directories that lead to no match.

use std::path::Path;

use ::glob::MatchOptions;

use crate::{Error, Result, limits, path::show};

#[derive(Clone, Copy)]
pub(super) struct GlobOptions {
    /// A pattern without a slash matches the last name of a path, whatever comes before.
    pub any_depth: bool,
    /// Wildcards match a leading dot.
    pub include_hidden: bool,
}

pub(super) struct Pattern {
    /// One list of segments for each pattern that the braces expand to.
    alternatives: Vec<Vec<Segment>>,
    options: MatchOptions,
    /// The pattern ends in a slash.
    pub only_directories: bool,
}

enum Segment {
    Name(::glob::Pattern),
    /// Any number of names.
    Descend {
        into_hidden: bool,
    },
}

#[derive(Clone, Copy, Default)]
pub(super) struct PathMatch {
    pub matches: bool,
    pub may_match_below: bool,
}

impl Pattern {
    /// `top` is the directory to search, with which an absolute pattern may begin.
    pub fn new(text: &str, top: &Path, glob_options: GlobOptions) -> Result<Self> {
        let invalid = |cause: &str| Error::Invalid(format!("the glob {text:.200} is not valid: {cause}"));
        if text.is_empty() || text.len() > limits::PATH_BYTES {
            return Err(invalid("it is empty or too long; `**` matches everything"));
        }
        let text = text.strip_prefix(&show(top)).filter(|rest| rest.starts_with('/')).unwrap_or(text);
        let matches_at_any_depth = glob_options.any_depth && !text.trim_end_matches('/').contains('/');
        let mut alternatives = Vec::new();
        for alternative in expand_braces(text).ok_or_else(|| invalid("its braces stand for too many patterns"))? {
            let mut segments = Vec::new();
            if matches_at_any_depth {
                segments.push(Segment::Descend { into_hidden: true });
            }
            for name in alternative.split('/') {
                match name {
                    "" | "." => {}
                    ".." => return Err(invalid("it cannot contain `..`; set the path to search instead")),
                    "**" => segments.push(Segment::Descend { into_hidden: glob_options.include_hidden }),
                    name => segments.push(Segment::Name(name_pattern(name).map_err(|error| invalid(error.msg))?)),
                }
            }
            alternatives.push(segments);
        }
        let options = MatchOptions { require_literal_leading_dot: !glob_options.include_hidden, ..MatchOptions::new() };
        Ok(Self { alternatives, options, only_directories: text.ends_with('/') })
    }

    pub fn match_path(&self, relative: &Path) -> PathMatch {
        let path = show(relative);
        let mut path_match = PathMatch::default();
        for segments in &self.alternatives {
            let reached = self.reached(segments, &path);
            path_match.matches |= reached[segments.len()];
            path_match.may_match_below |= reached[..segments.len()].contains(&true);
        }
        path_match
    }

    /// Element `n` of the result says whether the first `n` segments can match the whole of `path`.
    fn reached(&self, segments: &[Segment], path: &str) -> Vec<bool> {
        let mut reached = vec![false; segments.len() + 1];
        reached[0] = true;
        for name in path.split('/') {
            // `**` can match no name at all.
            for (index, segment) in segments.iter().enumerate() {
                reached[index + 1] |= reached[index] && matches!(segment, Segment::Descend { .. });
            }
            // Each position now consumes `name`. Going backwards keeps one name from matching two segments.
            reached[segments.len()] = false;
            for (index, segment) in segments.iter().enumerate().rev() {
                if !std::mem::take(&mut reached[index]) {
                    continue;
                }
                match segment {
                    Segment::Name(pattern) => reached[index + 1] |= pattern.matches_with(name, self.options),
                    Segment::Descend { into_hidden } if *into_hidden || !name.starts_with('.') => {
                        reached[index] = true;
                        reached[index + 1] = true;
                    }
                    Segment::Descend { .. } => {}
                }
            }
        }
        reached
    }
}

/// Rewrites what the `glob` crate spells differently: backslashes, `[^`, and runs of stars within a name.
fn name_pattern(name: &str) -> Result<::glob::Pattern, ::glob::PatternError> {
    let mut text = String::new();
    let mut characters = name.chars();
    while let Some(character) = characters.next() {
        match character {
            '\\' => text += &::glob::Pattern::escape(&characters.next().unwrap_or('\\').to_string()),
            '*' if text.ends_with('*') => {}
            '^' if text.ends_with('[') => text.push('!'),
            other => text.push(other),
        }
    }
    ::glob::Pattern::new(&text)
}

/// `None` if there are too many.
fn expand_braces(text: &str) -> Option<Vec<String>> {
    let mut expanded = Vec::new();
    let mut pending = vec![text.to_owned()];
    while let Some(text) = pending.pop() {
        match first_group(&text).as_deref() {
            Some(marks @ [open, .., close]) => {
                let before = &text[..*open];
                let after = &text[close + 1..];
                for ends in marks.windows(2) {
                    let choice = &text[ends[0] + 1..ends[1]];
                    pending.push([before, choice, after].concat());
                }
            }
            _ => expanded.push(text),
        }
        if expanded.len() + pending.len() > limits::GLOB_ALTERNATIVES {
            return None;
        }
    }
    Some(expanded)
}

/// The positions of the braces and commas of the group that opens first. Braces without a comma are plain characters.
fn first_group(text: &str) -> Option<Vec<usize>> {
    let mut open_groups: Vec<Vec<usize>> = Vec::new();
    let mut first: Option<Vec<usize>> = None;
    let mut bytes = text.bytes().enumerate();
    while let Some((position, byte)) = bytes.next() {
        match byte {
            b'\\' => drop(bytes.next()),
            b'{' => open_groups.push(vec![position]),
            b',' => {
                if let Some(marks) = open_groups.last_mut() {
                    marks.push(position);
                }
            }
            b'}' => {
                // The outermost group goes first, or its other branches would be repeated for each inner one.
                if let Some(mut marks) = open_groups.pop().filter(|marks| marks.len() > 1)
                    && first.as_ref().is_none_or(|first| marks[0] < first[0])
                {
                    marks.push(position);
                    first = Some(marks);
                }
            }
            _ => {}
        }
    }
    first
}
