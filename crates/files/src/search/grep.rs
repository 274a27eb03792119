//! Grep. Threads take files from one walk in order, so the reply is the same however many there are.

use std::{
    fs::File,
    io,
    num::NonZero,
    path::{Path, PathBuf},
    thread,
};

use grep_matcher::Matcher;
use grep_regex::{RegexMatcher, RegexMatcherBuilder};
use grep_searcher::{BinaryDetection, Searcher, SearcherBuilder, Sink, SinkContext, SinkContextKind, SinkMatch};
use parking_lot::Mutex;
use thimble_proto::v1::{GrepLine, GrepMatch, GrepRequest, GrepResponse};

use super::{
    glob::next_match,
    pattern::{GlobOptions, Pattern},
};
use crate::{
    Error, Files, Guard, Operation, Result,
    confine::{Entry, FinalLink, Kind, Walk},
    limits,
    path::{self, show},
    reply::{Page, encoded_size, listed_paths},
    text,
};

impl Files {
    pub fn grep(&self, guard: &dyn Guard, request: &GrepRequest) -> Result<GrepResponse> {
        let top = self.absolute(&request.path)?;
        let query = Query::new(request)?;
        let glob_options = GlobOptions { any_depth: true, include_hidden: false };
        let filter =
            if request.glob.is_empty() { None } else { Some(Pattern::new(&request.glob, &top, glob_options)?) };
        let scope = self.scope(guard)?;
        let resolved = scope.resolve(&top, FinalLink::Follow, Operation::Read)?;

        let mut results = SearchResults::default();
        if resolved.kind() == Some(Kind::Directory) {
            let walk = Walk::reading(&scope, resolved.open_directory()?, request.skip_ignored, &self.workspace);
            let shared = Mutex::new(SharedSearch { walk, filter, taken: 0, results });
            on_every_core(self.grep_threads, || query.search_tree(&shared, &top));
            let shared = shared.into_inner();
            results = shared.results;
            results.unreadable.extend(shared.walk.unreadable.iter().map(|relative| path::join(&top, relative)));
        } else {
            let (file, _) = resolved.open_file()?;
            let found = query.search(&mut query.searcher(), Ok(file), &top, Path::new(""));
            results.add(0, found);
        }
        Ok(results.into_reply(request.max_matches))
    }
}

fn on_every_core(max_threads: usize, work: impl Fn() + Sync) {
    let cores = thread::available_parallelism().map_or(1, NonZero::get).min(max_threads);
    thread::scope(|threads| {
        for _ in 1..cores {
            // A sandbox at its process limit gets no more threads, and this one does all the work.
            let _ = thread::Builder::new().spawn_scoped(threads, &work);
        }
        work();
    });
}

struct Query {
    matcher: RegexMatcher,
    context_lines: usize,
    max_matches: usize,
}

impl Query {
    fn new(request: &GrepRequest) -> Result<Self> {
        let context_lines = request.context_lines as usize;
        if context_lines > limits::GREP_CONTEXT_LINES {
            return Err(Error::Invalid(format!("ask for at most {} lines of context", limits::GREP_CONTEXT_LINES)));
        }
        if request.pattern.len() > limits::PATTERN_BYTES || request.pattern.contains('\n') {
            return Err(Error::Invalid("the pattern is too long or spans lines; search for part of one line".into()));
        }
        let matcher = RegexMatcherBuilder::new()
            .fixed_strings(!request.regex)
            .case_insensitive(request.ignore_case)
            .multi_line(true)
            .crlf(true)
            .line_terminator(Some(b'\n'))
            .size_limit(limits::REGEX_BYTES)
            .dfa_size_limit(limits::REGEX_BYTES)
            .build(&request.pattern)
            .map_err(|error| {
                Error::Invalid(format!("the pattern is not valid; fix it or unset regex: {error:.1000}"))
            })?;
        let max_matches = if request.max_matches == 0 { usize::MAX } else { request.max_matches as usize };
        Ok(Self { matcher, context_lines, max_matches })
    }

    fn searcher(&self) -> Searcher {
        SearcherBuilder::new()
            .binary_detection(BinaryDetection::quit(0))
            .heap_limit(Some(limits::LOADED_BYTES))
            .before_context(self.context_lines)
            .after_context(self.context_lines)
            .build()
    }

    /// One match more than the reply takes is needed to tell that it is truncated.
    fn has_enough(&self, matches: usize, bytes: usize) -> bool {
        matches > self.max_matches || bytes > limits::REPLY_BYTES
    }

    fn search_tree(&self, shared: &Mutex<SharedSearch>, top: &Path) {
        let mut searcher = self.searcher();
        loop {
            let Some((order, entry)) = shared.lock().take(self) else { return };
            let file = entry.dir.open_file(&entry.name).map(|(file, _)| file);
            let found = self.search(&mut searcher, file, top, &entry.relative);
            if found.failed || !found.matches.is_empty() {
                shared.lock().results.add(order, found);
            }
        }
    }

    fn search<'a>(
        &'a self,
        searcher: &mut Searcher,
        file: io::Result<File>,
        top: &'a Path,
        relative: &'a Path,
    ) -> FileMatches<'a> {
        let mut found = FileMatches {
            query: self,
            top,
            relative,
            matches: Vec::new(),
            before: Vec::new(),
            bytes: 0,
            failed: false,
        };
        let outcome = file.and_then(|file| searcher.search_file(&self.matcher, &file, &mut found));
        found.failed = outcome.is_err_and(|error| error.kind() != io::ErrorKind::NotFound);
        found
    }
}

/// What the threads share.
struct SharedSearch<'a> {
    walk: Walk<'a>,
    filter: Option<Pattern>,
    taken: usize,
    results: SearchResults,
}

impl SharedSearch<'_> {
    /// The next file to search, and its position in the walk.
    fn take(&mut self, query: &Query) -> Option<(usize, Entry)> {
        while !query.has_enough(self.results.matches.len(), self.results.bytes) {
            let entry = match &self.filter {
                Some(filter) => next_match(&mut self.walk, filter)?,
                None => self.walk.next()?,
            };
            if entry.kind == Kind::File {
                self.taken += 1;
                return Some((self.taken, entry));
            }
        }
        None
    }
}

#[derive(Default)]
struct SearchResults {
    /// Each with the position of its file in the walk.
    matches: Vec<(usize, GrepMatch)>,
    bytes: usize,
    unreadable: Vec<PathBuf>,
}

impl SearchResults {
    fn add(&mut self, order: usize, found: FileMatches) {
        if found.failed && self.unreadable.len() < limits::LISTED_PATHS {
            self.unreadable.push(found.path());
        }
        self.bytes += found.bytes;
        self.matches.extend(found.matches.into_iter().map(|found| (order, found)));
    }

    fn into_reply(mut self, max_matches: u32) -> GrepResponse {
        self.matches.sort_by_key(|(order, _)| *order);
        self.unreadable.sort();
        let mut page = Page::new(max_matches, limits::REPLY_BYTES);
        let complete = self.matches.into_iter().all(|(_, found)| page.push(found));
        let truncated = !complete || self.bytes > limits::REPLY_BYTES;
        GrepResponse { matches: page.items, truncated, unreadable: listed_paths(self.unreadable) }
    }
}

/// The matches in one file.
struct FileMatches<'a> {
    query: &'a Query,
    top: &'a Path,
    relative: &'a Path,
    matches: Vec<GrepMatch>,
    /// Context for the match that comes next.
    before: Vec<GrepLine>,
    bytes: usize,
    failed: bool,
}

impl FileMatches<'_> {
    fn path(&self) -> PathBuf {
        path::join(self.top, self.relative)
    }

    fn line(&self, number: Option<u64>, line: &[u8]) -> GrepLine {
        let mut text = text::without_ending(line);
        let truncated = text.len() > limits::GREP_LINE_BYTES;
        if truncated {
            let first_match = self.query.matcher.find(text).ok().flatten().map_or(0, |found| found.start());
            // The part that is kept starts a little before the first match, if the line is long enough after it.
            let latest_start = text.len() - limits::GREP_LINE_BYTES;
            let start = first_match.saturating_sub(limits::GREP_LINE_BYTES / 4).min(latest_start);
            text = &text[start..start + limits::GREP_LINE_BYTES];
        }
        GrepLine { number: number.unwrap_or_default(), text: text.to_vec().into(), truncated }
    }
}

impl Sink for FileMatches<'_> {
    type Error = io::Error;

    fn matched(&mut self, _: &Searcher, found: &SinkMatch<'_>) -> io::Result<bool> {
        let found = GrepMatch {
            path: show(self.path()),
            line: Some(self.line(found.line_number(), found.bytes())),
            before: std::mem::take(&mut self.before),
            after: Vec::new(),
        };
        self.bytes += encoded_size(&found);
        self.matches.push(found);
        Ok(!self.query.has_enough(self.matches.len(), self.bytes))
    }

    fn context(&mut self, _: &Searcher, context: &SinkContext<'_>) -> io::Result<bool> {
        let line = self.line(context.line_number(), context.bytes());
        match self.matches.last_mut() {
            Some(last) if *context.kind() == SinkContextKind::After => {
                self.bytes += encoded_size(&line);
                last.after.push(line);
            }
            _ => self.before.push(line),
        }
        Ok(true)
    }
}
