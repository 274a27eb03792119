//! Prints words, so that a shell reads back the same pieces.

use std::{borrow::Cow, fmt::Write};

use super::{Expansion, ExtglobGroups, Operator, Parameter, Piece, Printer, RESERVED, Script, Subscript, Word};

const ESCAPED_IN_QUOTES: [char; 4] = ['$', '`', '\\', '"'];

fn is_safe(c: char) -> bool {
    c.is_ascii_alphanumeric() || matches!(c, '_' | '-' | '.' | '/' | ':' | ',' | '=' | '+' | '@')
}

fn is_glob_syntax(c: char) -> bool {
    matches!(c, '*' | '?' | '[' | ']' | '!' | '^')
}

fn single_quoted(text: &str) -> String {
    format!("'{}'", text.replace('\'', r"'\''"))
}

/// `text` as one argument of a shell command.
pub fn quote(text: &str) -> Cow<'_, str> {
    let is_plain = matches!(text, "[" | "]") || (!text.is_empty() && text.chars().all(|c| is_safe(c) || c == '%'));
    if is_plain { text.into() } else { single_quoted(text).into() }
}

fn is_quoted(piece: &Piece) -> bool {
    matches!(piece, Piece::Quoted(_) | Piece::Expansion { quoted: true, .. })
}

impl Printer<'_> {
    /// The first word of a command, which must not be read as a keyword or an assignment.
    pub(super) fn program(&mut self, word: &Word) {
        match word.literal() {
            Some(text) if text.contains('=') || text.starts_with('-') || RESERVED.contains(&&*text) => {
                self.push(&single_quoted(&text));
            }
            Some(text) => self.push(&quote(&text)),
            None => {
                let bare = word.pieces.first().and_then(Piece::bare);
                // Empty quotes in front keep the word from being read as an assignment.
                if bare.is_some_and(|text| text.contains(['=', '['])) {
                    self.push("''");
                }
                self.word(word);
            }
        }
    }

    pub(super) fn arguments(&mut self, words: &[Word]) {
        for word in words {
            match self.rewrites.get(&word.id) {
                Some(None) => {}
                Some(Some(text)) => self.text.extend([" ", &quote(text)]),
                None => {
                    self.push(" ");
                    self.word(word);
                }
            }
        }
    }

    /// A word in `[[`, `case` or a redirection, which must not be read as a keyword, an operator or a descriptor.
    pub(super) fn operand_of_keyword(&mut self, word: &Word) {
        match word.literal() {
            Some(text) if text.starts_with(['-', '=', '[', ']']) || RESERVED.contains(&&*text) => {
                self.push(&single_quoted(&text));
            }
            Some(_) | None => self.word(word),
        }
    }

    pub fn word(&mut self, word: &Word) {
        if let Some(text) = word.literal() {
            return self.push(&quote(&text));
        }
        let mut pieces = &word.pieces[..];
        if let [Piece::UserHome(name), rest @ ..] = pieces {
            self.text.extend(["~", name]);
            // The slash that ends the name must not be quoted.
            pieces = match rest {
                [Piece::Quoted(text), rest @ ..] if text.starts_with('/') => {
                    self.text.extend(["/", &single_quoted(&text[1..])]);
                    rest
                }
                rest => rest,
            };
        }
        // Neighbouring quoted pieces share one pair of double quotes.
        let merges = |piece: &Piece| is_quoted(piece) && piece.text() != Some("");
        for run in pieces.chunk_by(|left, right| merges(left) && merges(right)) {
            match run {
                [piece] if !matches!(piece, Piece::Expansion { quoted: true, .. }) => self.unquoted_piece(piece),
                run => {
                    self.push("\"");
                    for piece in run {
                        self.quoted_piece(piece, &ESCAPED_IN_QUOTES);
                    }
                    self.push("\"");
                }
            }
        }
    }

    fn unquoted_piece(&mut self, piece: &Piece) {
        match piece {
            Piece::Bare(text) => self.escaped(text, |c| c.is_ascii() && !is_safe(c) && !is_glob_syntax(c)),
            Piece::Quoted(text) => self.push(&single_quoted(text)),
            Piece::Bytes(bytes) => {
                self.push_bash("$'");
                for byte in bytes {
                    let _ = write!(self.text, "\\x{byte:02x}");
                }
                self.push("'");
            }
            Piece::UserHome(name) => self.text.extend(["\\~", name]),
            Piece::Expansion { expansion, quoted: _ } => self.expansion(expansion, false),
            Piece::Process { writes, script } => {
                self.push_bash(if *writes { ">" } else { "<" });
                self.substitution(script);
            }
            Piece::Array(elements) => {
                self.push_bash("(");
                self.arguments(elements);
                self.push(" )");
            }
        }
    }

    pub(super) fn quoted_piece(&mut self, piece: &Piece, special: &[char]) {
        if let Piece::Expansion { expansion, .. } = piece {
            self.expansion(expansion, true);
        } else {
            self.escaped(piece.text().unwrap_or_default(), |c| special.contains(&c));
        }
    }

    fn escaped(&mut self, text: &str, needs_backslash: impl Fn(char) -> bool) {
        for c in text.chars() {
            if needs_backslash(c) {
                self.text.push('\\');
            }
            self.text.push(c);
        }
    }

    pub(super) fn regex(&mut self, word: &Word) {
        // Keeps a word such as `]]` or `!` from being read as syntax.
        self.push("''");
        for piece in &word.pieces {
            match piece.bare() {
                Some(text) => self.push(text),
                None if is_quoted(piece) => {
                    self.push("\"");
                    self.quoted_piece(piece, &ESCAPED_IN_QUOTES);
                    self.push("\"");
                }
                None => self.unquoted_piece(piece),
            }
        }
    }

    fn substitution(&mut self, script: &Script) {
        self.substitution_depth += 1;
        self.push("(");
        self.list(script);
        self.push(")");
        self.substitution_depth -= 1;
    }

    fn expansion(&mut self, expansion: &Expansion, in_quotes: bool) {
        match expansion {
            Expansion::Parameter(parameter) => self.parameter(parameter, in_quotes),
            Expansion::Command(script) => {
                self.push("$");
                self.substitution(script);
            }
            Expansion::Arithmetic(expression) => {
                self.push("$((");
                self.arithmetic(expression);
                self.push("))");
            }
        }
    }

    pub(super) fn arithmetic(&mut self, expression: &Word) {
        for piece in &expression.pieces {
            match piece.bare() {
                Some(text) => {
                    self.needs_bash |= ["++", "--", "**", ",", "#", "["].iter().any(|sign| text.contains(sign));
                    self.push(text);
                }
                None => self.quoted_piece(piece, &ESCAPED_IN_QUOTES),
            }
        }
    }

    pub(super) fn subscript(&mut self, index: &Word) {
        self.push_bash("[");
        self.arithmetic(index);
        self.push("]");
    }

    fn parameter(&mut self, Parameter { name, subscript, operator }: &Parameter, in_quotes: bool) {
        let prefix = match operator {
            Operator::Length => "#",
            Operator::Indirect => "!",
            Operator::Value
            | Operator::Transform(_)
            | Operator::Fallback(..)
            | Operator::Edit { .. }
            | Operator::Slice { .. } => "",
        };
        self.text.extend(["${", prefix, name]);
        match subscript {
            None => {}
            Some(Subscript::All(sign)) => self.push_bash(&format!("[{sign}]")),
            Some(Subscript::Index(index)) => self.subscript(index),
        }
        match operator {
            Operator::Value | Operator::Length => {}
            Operator::Indirect => self.needs_bash = true,
            Operator::Transform(letter) => self.push_bash(&format!("@{letter}")),
            Operator::Fallback(sign, word) => {
                self.push(sign);
                if in_quotes { self.quoted_operand(word) } else { self.unquoted_operand(word, "") }
            }
            Operator::Edit { sign, pattern, replacement } => {
                self.needs_bash |= !sign.starts_with(['#', '%']);
                self.push(sign);
                self.unquoted_operand(
                    pattern,
                    if pattern.extglob_groups() == ExtglobGroups::Plain { "(|)" } else { "" },
                );
                if let Some(replacement) = replacement {
                    self.push("/");
                    // From bash 5.2, `&` stands for what matched.
                    self.unquoted_operand(replacement, "&");
                }
            }
            Operator::Slice { offset, length } => {
                for expression in std::iter::once(offset).chain(length) {
                    self.push_bash(": ");
                    self.arithmetic(expression);
                }
            }
        }
        self.push("}");
    }

    /// Backslashes are the one kind of quoting that means the same in a pattern inside and outside double quotes.
    fn unquoted_operand(&mut self, word: &Word, also_live: &str) {
        for piece in &word.pieces {
            let Some(text) = piece.text() else {
                self.word(&Word::of(vec![piece.clone()]));
                continue;
            };
            let is_live =
                |c| piece.bare().is_some() && (is_safe(c) || is_glob_syntax(c) || c == ' ' || also_live.contains(c));
            if text.is_empty() {
                self.push("\"\"");
            }
            for (index, line) in text.split('\n').enumerate() {
                // A backslash would remove a newline, so that is quoted instead.
                if index > 0 {
                    self.push("\"\n\"");
                }
                self.escaped(line, |c| c.is_ascii() && !c.is_ascii_alphanumeric() && !is_live(c));
            }
        }
    }

    fn quoted_operand(&mut self, word: &Word) {
        for piece in &word.pieces {
            let Some(text) = piece.text() else {
                self.quoted_piece(piece, &[]);
                continue;
            };
            for c in text.chars() {
                match c {
                    '$' | '`' | '\\' | '"' | '}' => self.text.extend(['\\', c]),
                    '\'' | '(' | ')' | '<' | '>' | '{' => self.text.extend(['"', c, '"']),
                    c => self.text.push(c),
                }
            }
        }
    }
}
