//! What follows a dollar or a backquote: parameters, command substitutions and arithmetic.

use std::rc::Rc;

use super::{
    Expansion, ExtglobGroups, Operator, Parameter, Piece, Script, Subscript, Word, name_length,
    parser::{ParseResult, Parser, Problem, unreadable},
    words::expand_tildes,
};

const SPECIAL_PARAMETERS: [char; 7] = ['@', '*', '#', '?', '-', '$', '!'];
const FALLBACKS: [&str; 8] = [":-", ":=", ":?", ":+", "-", "=", "?", "+"];
const EDITS: [&str; 12] = ["##", "#", "%%", "%", "//", "/#", "/%", "/", "^^", "^", ",,", ","];

impl Parser<'_> {
    pub fn expansion(&mut self, word: &mut Word, quoted: bool) -> ParseResult<()> {
        self.totals.count_word()?;
        let expansion = if self.eat("`") {
            Expansion::Command(self.backquotes(quoted)?)
        } else {
            self.take_char();
            if let Some(expression) = self.double_parentheses()? {
                Expansion::Arithmetic(expression)
            } else if self.eat("[") {
                Expansion::Arithmetic(self.arithmetic_until("]")?)
            } else if self.eat("(") {
                Expansion::Command(self.substitution()?)
            } else if self.eat("{") {
                Expansion::Parameter(self.nested(|parser| parser.parameter(quoted))?)
            } else {
                match self.parameter_name(1) {
                    "" => word.push_quoted("$"),
                    name => word.pieces.push(Piece::variable(name, quoted)),
                }
                return Ok(());
            }
        };
        word.pieces.push(Piece::Expansion { expansion: Rc::new(expansion), quoted });
        Ok(())
    }

    /// The commands after `$(`, `<(` or `>(`. Here-documents opened outside wait for a line that ends outside.
    pub fn substitution(&mut self) -> ParseResult<Script> {
        let outer_pending = std::mem::take(&mut self.pending);
        let outer_in_substitution = std::mem::replace(&mut self.in_substitution, true);
        let script = self.script();
        let unfinished = !self.pending.is_empty();
        self.pending = outer_pending;
        self.in_substitution = outer_in_substitution;
        let script = script?;
        self.expect(")")?;
        if unfinished { unreadable("a here-document in a substitution has no body") } else { Ok(script) }
    }

    fn backquotes(&mut self, quoted: bool) -> ParseResult<Script> {
        let mut text = String::new();
        loop {
            text.push_str(self.take_until(|c| c == '`' || c == '\\'));
            if !self.eat("\\") {
                break;
            }
            if !self.peek().is_some_and(|c| matches!(c, '$' | '`' | '\\') || (quoted && c == '"')) {
                text.push('\\');
            }
            text.push_str(self.take_char());
        }
        self.expect("`")?;
        let mut script = Script::default();
        self.nested(|outer| Parser::new(&text, outer.depth, outer.totals).whole(&mut script))?;
        Ok(script)
    }

    /// Reads a variable's name, a number or a special parameter such as `?`. Empty if none is next.
    fn parameter_name(&mut self, most_digits: usize) -> &str {
        let digits = self.rest.bytes().take(most_digits).take_while(u8::is_ascii_digit).count();
        let special = usize::from(self.rest.starts_with(SPECIAL_PARAMETERS));
        let length = name_length(self.rest).max(digits).max(special);
        self.take(length)
    }

    /// The inside of `${...}`.
    fn parameter(&mut self, quoted: bool) -> ParseResult<Parameter> {
        let has_prefix = self.rest.starts_with(['#', '!'])
            && self.rest[1..].starts_with(|c: char| c.is_ascii_alphanumeric() || matches!(c, '_' | '@' | '*'));
        let prefix = if has_prefix { self.take(1) } else { "" };
        let is_variable = name_length(self.rest) > 0;
        let name = self.parameter_name(4).to_owned();
        let subscript = if is_variable { self.subscript()? } else { None };
        // Operators after these read too much like prefixes and nested expansions.
        let takes_operators = !matches!(name.as_str(), "#" | "!" | "$" | "?" | "-");
        let operator = match prefix {
            _ if name.is_empty() => return self.unexpected(),
            "#" => Operator::Length,
            "!" => Operator::Indirect,
            _ if takes_operators => self.operator(quoted)?,
            _ => Operator::Value,
        };
        self.expect("}")?;
        Ok(Parameter { name, subscript, operator })
    }

    fn subscript(&mut self) -> ParseResult<Option<Subscript>> {
        if let Some(all) = self.eat_any(&["[@]", "[*]"]) {
            return Ok(Some(Subscript::All(&all[1..2])));
        }
        if !self.eat("[") {
            return Ok(None);
        }
        let index = self.arithmetic_until("]")?;
        Ok(Some(Subscript::Index(index)))
    }

    fn operator(&mut self, quoted: bool) -> ParseResult<Operator> {
        Ok(if let Some(sign) = self.eat_any(&FALLBACKS) {
            Operator::Fallback(sign, self.operand(&['}'], quoted)?)
        } else if let Some(sign) = self.eat_any(&EDITS) {
            let pattern = self.operand(if sign.starts_with('/') { &['}', '/'] } else { &['}'] }, false)?;
            if pattern.extglob_groups() == ExtglobGroups::Unbalanced {
                return unreadable(
                    "a pattern in `${...}` has a group and a stray parenthesis, which needs a backslash",
                );
            }
            let replacement = if self.eat("/") { Some(self.operand(&['}'], false)?) } else { None };
            Operator::Edit { sign, pattern, replacement }
        } else if self.eat(":") {
            let offset = self.arithmetic(&[':', '}'])?;
            let length = if self.eat(":") { Some(self.arithmetic(&['}'])?) } else { None };
            Operator::Slice { offset, length }
        } else if self.eat("@") {
            let Some(letter) = self.take_char().chars().find(char::is_ascii_alphabetic) else {
                return self.unexpected();
            };
            Operator::Transform(letter)
        } else {
            Operator::Value
        })
    }

    fn operand(&mut self, ends: &[char], quoted: bool) -> ParseResult<Word> {
        let mut word = Word::default();
        while let Some(next) = self.peek().filter(|c| !ends.contains(c)) {
            match next {
                '\\' if quoted => self.quoted_backslash(&mut word, |c| c == '"' || c == '}'),
                '\'' | '~' if quoted => word.push_quoted(self.take_char()),
                _ if !quoted && self.process_substitution(&mut word)? => {}
                '$' | '`' if quoted && !self.rest.starts_with("$'") => self.expansion(&mut word, true)?,
                _ if self.quote_or_expansion(&mut word)? => {}
                _ => word.push_bare(self.take_char()),
            }
        }
        let word = expand_tildes(word, false);
        let prints_exactly = |piece: &Piece| piece.text().is_some() || matches!(piece, Piece::Expansion { .. });
        if word.pieces.iter().all(prints_exactly) { Ok(word) } else { unreadable("`${...}` has an unusual operand") }
    }

    /// Reads `((expression))`, or nothing if the parentheses are those of two subshells.
    pub fn double_parentheses(&mut self) -> ParseResult<Option<Word>> {
        let start = self.rest;
        if !self.eat("((") {
            return Ok(None);
        }
        match self.arithmetic_until("))") {
            Ok(expression) => Ok(Some(expression)),
            Err(refused @ Problem::Refused(_)) => Err(refused),
            Err(problem @ Problem::Unreadable(_)) if !self.rest.starts_with(')') => Err(problem),
            Err(Problem::Unreadable(_)) => {
                // A single `)` stopped the expression, so these are subshells. Rewind for the caller to read them.
                self.rest = start;
                self.totals.count_reread()?;
                Ok(None)
            }
        }
    }

    pub fn arithmetic_until(&mut self, end: &str) -> ParseResult<Word> {
        let expression = self.arithmetic(&[';'])?;
        self.expect(end)?;
        Ok(expression)
    }

    /// Stops at one of `ends`, or at a bracket that it did not open.
    fn arithmetic(&mut self, ends: &[char]) -> ParseResult<Word> {
        self.nested(|parser| {
            let mut word = Word::default();
            let mut closers = Vec::new();
            while let Some(next) = parser.peek() {
                let previous = match word.pieces.last() {
                    Some(last) => last.bare().and_then(|text| text.chars().next_back()),
                    None => Some(' '),
                };
                // What to keep of the character. Double quotes are dropped, and runs of blanks become one space.
                let text = match next {
                    _ if closers.is_empty() && (ends.contains(&next) || next == ')' || next == ']') => break,
                    '$' | '`' => {
                        parser.expansion(&mut word, false)?;
                        continue;
                    }
                    '"' => "",
                    ' ' | '\n' | '\t' if previous == Some(' ') => "",
                    ' ' | '\n' | '\t' => " ",
                    // The space keeps `<(` from being read as a process substitution.
                    '(' if matches!(previous, Some('<' | '>')) => " (",
                    '(' | '[' => &parser.rest[..1],
                    ')' | ']' if closers.pop() == Some(next) => &parser.rest[..1],
                    '#' if previous.is_some_and(|c| c.is_ascii_digit()) => "#",
                    _ if next.is_ascii_alphanumeric() || "_+-*/%<>=!~^&|?:,".contains(next) => &parser.rest[..1],
                    _ => return parser.unexpected(),
                };
                match next {
                    '(' => closers.push(')'),
                    '[' => closers.push(']'),
                    _ => {}
                }
                if !text.is_empty() {
                    word.push_bare(text);
                }
                parser.take_char();
            }
            let has_stray_dollar = word.pieces.iter().any(|piece| matches!(piece, Piece::Quoted(_)));
            if has_stray_dollar { parser.unexpected() } else { Ok(word) }
        })
    }
}
