//! The parser's cursor and its bounds. It descends recursively, in time linear in the text.

use std::fmt;

use super::{MAX_COMMAND_BYTES, MAX_DEPTH, MAX_WORDS, Script, WordId, redirects::PendingDocument};

/// How often `((` may turn out to be two subshells, which makes the parser read some text again.
const MAX_REREADS: usize = 8;
/// How many bytes brace expansion may copy.
const MAX_BRACE_BYTES: usize = 1 << 19;

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Problem {
    /// A syntax error, or syntax that this parser does not know.
    Unreadable(String),
    /// Past a limit: refused under every policy.
    Refused(String),
}

impl Problem {
    pub fn too_long() -> Self {
        Self::Refused(format!("it is longer than {MAX_COMMAND_BYTES} bytes"))
    }

    pub fn too_deep() -> Self {
        Self::Refused(format!("it nests more than {MAX_DEPTH} levels deep"))
    }

    pub fn too_many_words() -> Self {
        Self::Refused(format!("it has more than {MAX_WORDS} words"))
    }

    pub fn has_nul() -> Self {
        Self::Refused("it contains a NUL byte".to_owned())
    }
}

pub type ParseResult<T> = Result<T, Problem>;

#[derive(Debug)]
pub struct Parsed {
    /// All of the text or, with a problem, the commands before it.
    pub script: Script,
    pub problem: Option<Problem>,
    /// Whether the text used syntax that leaves no trace in the tree: a comment, a `;` or braces.
    pub has_dropped_syntax: bool,
}

/// Parses text found `depth` levels deep, numbering its words after `last_id`.
pub fn parse(text: &str, depth: usize, last_id: &mut WordId) -> Parsed {
    let mut totals = Totals { last_id: *last_id, ..Totals::default() };
    let mut script = Script::default();
    let problem = if text.len() > MAX_COMMAND_BYTES {
        Some(Problem::too_long())
    } else if text.contains('\0') {
        Some(Problem::has_nul())
    } else {
        let problem = Parser::new(text, depth, &mut totals).whole(&mut script).err();
        // Bash marks quoted characters with these bytes, and has confused them with its own marks.
        let has_marks = text.bytes().any(|byte| matches!(byte, 0x01 | 0x7f));
        problem.or_else(|| has_marks.then(|| Problem::Unreadable("it contains the byte 0x01 or 0x7f".to_owned())))
    };
    *last_id = totals.last_id;
    Parsed { script, problem, has_dropped_syntax: totals.has_dropped_syntax }
}

/// Counts that are held to limits over the whole text, so they are shared with the parsers of backquotes and
/// here-documents.
#[derive(Default)]
pub struct Totals {
    last_id: WordId,
    words: usize,
    rereads: usize,
    brace_bytes: usize,
    pub has_dropped_syntax: bool,
}

impl Totals {
    pub fn next_id(&mut self) -> WordId {
        self.last_id.0 += 1;
        self.last_id
    }

    pub fn count_word(&mut self) -> ParseResult<()> {
        self.words += 1;
        if self.words > MAX_WORDS { Err(Problem::too_many_words()) } else { Ok(()) }
    }

    pub fn count_reread(&mut self) -> ParseResult<()> {
        self.rereads += 1;
        if self.rereads > MAX_REREADS { unreadable("it has too many ambiguous `((`") } else { Ok(()) }
    }

    pub fn count_brace_bytes(&mut self, bytes: usize) -> ParseResult<()> {
        self.brace_bytes = self.brace_bytes.saturating_add(bytes);
        if self.brace_bytes > MAX_BRACE_BYTES { unreadable("its braces expand to too much") } else { Ok(()) }
    }
}

pub fn unreadable<T>(why: impl fmt::Display) -> ParseResult<T> {
    Err(Problem::Unreadable(why.to_string()))
}

pub fn ends_word(c: char) -> bool {
    matches!(c, ' ' | '\t' | '\n' | ';' | '&' | '|' | '(' | ')' | '<' | '>')
}

pub struct Parser<'a> {
    /// What is left to read.
    pub rest: &'a str,
    pub depth: usize,
    pub totals: &'a mut Totals,
    /// Here-documents whose bodies start after this line.
    pub pending: Vec<PendingDocument>,
    pub in_substitution: bool,
}

impl<'a> Parser<'a> {
    pub fn new(text: &'a str, depth: usize, totals: &'a mut Totals) -> Self {
        Self { rest: text, depth, totals, pending: Vec::new(), in_substitution: false }
    }

    pub fn whole(&mut self, script: &mut Script) -> ParseResult<()> {
        self.items(script)?;
        if self.rest.is_empty() { self.read_documents() } else { self.unexpected() }
    }

    /// Every recursive path in the parser passes through here.
    pub fn nested<T>(&mut self, read: impl FnOnce(&mut Self) -> ParseResult<T>) -> ParseResult<T> {
        if self.depth >= MAX_DEPTH {
            return Err(Problem::too_deep());
        }
        self.depth += 1;
        let result = read(self);
        self.depth -= 1;
        result
    }

    pub fn peek(&self) -> Option<char> {
        self.rest.chars().next()
    }

    pub fn take(&mut self, bytes: usize) -> &'a str {
        let (taken, rest) = self.rest.split_at(bytes);
        self.rest = rest;
        taken
    }

    pub fn take_char(&mut self) -> &'a str {
        self.take(self.peek().map_or(0, char::len_utf8))
    }

    pub fn take_until(&mut self, stop: impl Fn(char) -> bool) -> &'a str {
        self.take(self.rest.find(stop).unwrap_or(self.rest.len()))
    }

    /// Consumes `text` if it is next, and says whether it was.
    pub fn eat(&mut self, text: &str) -> bool {
        let Some(rest) = self.rest.strip_prefix(text) else { return false };
        self.rest = rest;
        true
    }

    pub fn eat_any(&mut self, choices: &[&'static str]) -> Option<&'static str> {
        choices.iter().copied().find(|choice| self.eat(choice))
    }

    pub fn expect(&mut self, text: &str) -> ParseResult<()> {
        if self.eat(text) { Ok(()) } else { self.missing(text) }
    }

    /// The source text up to the next blank or operator.
    pub fn token(&self) -> &'a str {
        // No keyword is longer, and looking further would make long words quadratic.
        let end = self.rest.char_indices().find(|(index, c)| *index >= 128 || ends_word(*c));
        end.map_or(self.rest, |(end, _)| &self.rest[..end])
    }

    pub fn eat_keyword(&mut self, keyword: &str) -> bool {
        self.skip_blanks();
        self.token() == keyword && self.eat(keyword)
    }

    pub fn expect_keyword(&mut self, keyword: &str) -> ParseResult<()> {
        if self.eat_keyword(keyword) { Ok(()) } else { self.missing(keyword) }
    }

    /// Skips to the next token on this line.
    pub fn skip_blanks(&mut self) {
        while self.eat_any(&[" ", "\t", "\\\n"]).is_some() {}
        if self.rest.starts_with('#') {
            self.totals.has_dropped_syntax = true;
            self.take_until(|c| c == '\n');
        }
    }

    pub fn skip_lines(&mut self) -> ParseResult<()> {
        self.skip_blanks();
        while self.eat("\n") {
            self.read_documents()?;
            self.skip_blanks();
        }
        Ok(())
    }

    pub fn missing<T>(&self, what: &str) -> ParseResult<T> {
        unreadable(format_args!("`{what}` is missing {}", self.place()))
    }

    pub fn unexpected<T>(&self) -> ParseResult<T> {
        unreadable(format_args!("its syntax is wrong or unsupported {}", self.place()))
    }

    fn place(&self) -> String {
        if self.rest.is_empty() {
            return "at the end".to_owned();
        }
        format!("at {:?}", self.rest.chars().take(20).collect::<String>())
    }
}
