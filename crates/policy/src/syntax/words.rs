//! Words, their quoting, and tildes.

use std::rc::Rc;

use super::{
    Piece, Word, braces,
    parser::{ParseResult, Parser, ends_word, unreadable},
};

impl Parser<'_> {
    /// Reads one word of source, which braces can make into several. False if no word is next.
    pub fn arguments(&mut self, words: &mut Vec<Word>) -> ParseResult<bool> {
        self.skip_blanks();
        let looks_assigned = self.assignment_sign().is_some();
        let word = self.word()?;
        if word.pieces.is_empty() {
            return Ok(false);
        }
        braces::expand(word, self.totals, |word, totals| {
            words.push(Word { id: totals.next_id(), ..expand_tildes(word, looks_assigned) });
        })?;
        Ok(true)
    }

    pub fn required_word(&mut self) -> ParseResult<Word> {
        self.skip_blanks();
        let word = self.word_with_tildes(false)?;
        if word.pieces.is_empty() { self.unexpected() } else { Ok(word) }
    }

    pub fn word_with_tildes(&mut self, assigned: bool) -> ParseResult<Word> {
        Ok(expand_tildes(self.word()?, assigned))
    }

    fn word(&mut self) -> ParseResult<Word> {
        let mut word = Word::default();
        while let Some(next) = self.peek() {
            if self.process_substitution(&mut word)? || self.quote_or_expansion(&mut word)? {
                continue;
            }
            if ends_word(next) {
                break;
            }
            word.push_bare(self.take_until(|c| ends_word(c) || matches!(c, '\\' | '\'' | '"' | '$' | '`')));
        }
        if !word.pieces.is_empty() {
            self.totals.count_word()?;
        }
        Ok(word)
    }

    pub fn process_substitution(&mut self, word: &mut Word) -> ParseResult<bool> {
        let Some(sign) = self.eat_any(&["<(", ">("]) else { return Ok(false) };
        word.pieces.push(Piece::Process { writes: sign == ">(", script: Rc::new(self.substitution()?) });
        Ok(true)
    }

    /// The right side of `=~`, where parentheses and bars belong to the word.
    pub fn regex(&mut self) -> ParseResult<Word> {
        self.skip_blanks();
        let mut word = Word::default();
        let mut open = 0_usize;
        while let Some(next) = self.peek() {
            let is_anchor = next == '$' && self.rest[1..].starts_with([' ', ')', '|']);
            if !is_anchor && self.quote_or_expansion(&mut word)? {
                continue;
            }
            match next {
                '(' => open += 1,
                ')' if open > 0 => open -= 1,
                '|' => {}
                _ if ends_word(next) && open == 0 => break,
                _ if ends_word(next) || next == '~' || next == '#' => {
                    word.push_quoted(self.take_char());
                    continue;
                }
                _ => {}
            }
            word.push_bare(self.take_char());
        }
        if open > 0 || word.pieces.is_empty() { self.unexpected() } else { Ok(word) }
    }

    /// Reads whatever a backslash, a quote or a dollar starts outside double quotes. False if none is next.
    pub fn quote_or_expansion(&mut self, word: &mut Word) -> ParseResult<bool> {
        if !self.rest.starts_with(['\\', '\'', '"', '$', '`']) {
            return Ok(false);
        }
        match self.eat_any(&["\\\n", "\\", "'", "$'", "\"", "$\""]) {
            Some("\\\n") => {}
            Some("\\") => word.push_quoted(if self.rest.is_empty() { "\\" } else { self.take_char() }),
            Some("'") => {
                word.push_quoted(self.take_until(|c| c == '\''));
                self.expect("'")?;
            }
            Some("$'") => self.escaped_string(word)?,
            Some(_) if self.eat("\"") => word.push_quoted(""),
            Some(_) => {
                // `"$@""$x"` is a word even when both are empty, and `"$@$x"` is not, so the seam is kept.
                if matches!(word.pieces.last(), Some(Piece::Expansion { quoted: true, .. })) {
                    word.push_quoted("");
                }
                self.quoted_text(word, Some('"'))?;
            }
            None => self.expansion(word, false)?,
        }
        Ok(true)
    }

    /// The inside of double quotes or, with no `end`, of a here-document.
    pub fn quoted_text(&mut self, word: &mut Word, end: Option<char>) -> ParseResult<()> {
        loop {
            match self.peek() {
                next if next == end => {
                    self.take_char();
                    return Ok(());
                }
                None => return self.missing("\""),
                Some('$' | '`') => self.expansion(word, true)?,
                Some('\\') => self.quoted_backslash(word, |c| Some(c) == end),
                Some(_) => word.push_quoted(self.take_until(|c| matches!(c, '$' | '`' | '\\') || Some(c) == end)),
            }
        }
    }

    pub fn quoted_backslash(&mut self, word: &mut Word, also_escapes: impl Fn(char) -> bool) {
        self.take_char();
        let escapes = self.peek().is_some_and(|c| matches!(c, '$' | '`' | '\\') || also_escapes(c));
        if escapes {
            word.push_quoted(self.take_char());
        } else if !self.eat("\n") {
            word.push_quoted("\\");
        }
    }

    /// The inside of `$'...'`.
    fn escaped_string(&mut self, word: &mut Word) -> ParseResult<()> {
        let mut bytes = Vec::new();
        loop {
            bytes.extend(self.take_until(|c| c == '\'' || c == '\\').bytes());
            if !self.eat("\\") {
                break;
            }
            self.escape(&mut bytes)?;
        }
        self.expect("'")?;
        bytes.truncate(bytes.iter().position(|byte| *byte == 0).unwrap_or(bytes.len()));
        match std::str::from_utf8(&bytes) {
            Ok(text) if !text.contains(['\x01', '\x7f']) => word.push_quoted(text),
            Ok(_) | Err(_) => word.pieces.push(Piece::Bytes(bytes)),
        }
        Ok(())
    }

    /// Reads what follows a backslash in `$'...'`.
    fn escape(&mut self, bytes: &mut Vec<u8>) -> ParseResult<()> {
        // Each letter stands for the byte at the same position.
        const LETTERS: &str = "abeEfnrtv\\'\"?";
        const BYTES: &[u8] = b"\x07\x08\x1b\x1b\x0c\n\r\t\x0b\\'\"?";
        if let Some(value) = self.number(8, 3) {
            bytes.push(value.to_le_bytes()[0]);
            return Ok(());
        }
        let letter = self.take_char();
        let value = match letter {
            "x" => self.number(16, 2),
            "u" => self.number(16, 4),
            "U" => self.number(16, 8),
            "c" | "" => return unreadable("it has an unusual escape in `$'...'`"),
            _ => LETTERS.find(letter).map(|index| BYTES[index].into()),
        };
        match (letter, value.and_then(char::from_u32)) {
            ("x", Some(byte)) => bytes.push(u32::from(byte).to_le_bytes()[0]),
            (_, Some(c)) => bytes.extend(c.encode_utf8(&mut [0; 4]).bytes()),
            (_, None) => bytes.extend(b"\\".iter().chain(letter.as_bytes())),
        }
        Ok(())
    }

    fn number(&mut self, radix: u32, most_digits: usize) -> Option<u32> {
        let digits = self.rest.chars().take(most_digits).take_while(|c| c.is_digit(radix)).count();
        u32::from_str_radix(self.take(digits), radix).ok()
    }
}

/// Turns `~` into `$HOME`: at the start of the word and, if it is `assigned`, after `=` and `:`.
pub fn expand_tildes(word: Word, assigned: bool) -> Word {
    if !word.pieces.iter().filter_map(Piece::bare).any(|text| text.contains('~')) {
        return word;
    }
    let mut expanded = Word::default();
    let count = word.pieces.len();
    for (index, piece) in word.pieces.into_iter().enumerate() {
        let Some(text) = piece.bare() else {
            expanded.pieces.push(piece);
            continue;
        };
        for (position, part) in text.split_inclusive(|c| assigned && (c == ':' || c == '=')).enumerate() {
            let starts_word = index == 0 && position == 0;
            let may_expand = starts_word || position > 0;
            // The prefix, such as `~` or `~user`, must end in this unquoted text or with the word.
            let prefix_end = match part.find(|c| c == '/' || (assigned && c == ':')) {
                Some(end) if may_expand => end,
                None if may_expand && index + 1 == count => part.len(),
                Some(_) | None => 0,
            };
            let (prefix, rest) = part.split_at(prefix_end);
            let is_user = |name: &str| name.starts_with(char::is_alphabetic) && super::is_name(&name.replace('-', "_"));
            match prefix.strip_prefix('~') {
                Some("") => expanded.pieces.push(Piece::variable("HOME", true)),
                Some("+") => expanded.pieces.push(Piece::variable("PWD", true)),
                Some("-") => expanded.pieces.push(Piece::variable("OLDPWD", true)),
                Some(name) if starts_word && is_user(name) => expanded.pieces.push(Piece::UserHome(name.to_owned())),
                Some(_) | None if prefix.is_empty() => {}
                Some(_) | None => expanded.push_bare(prefix),
            }
            if !rest.is_empty() {
                expanded.push_bare(rest);
            }
        }
    }
    expanded
}
