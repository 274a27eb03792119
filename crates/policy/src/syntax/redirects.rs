//! Redirections and here-documents.

use std::{cell::OnceCell, rc::Rc};

use super::{
    Access, Piece, Redirect, Target, Word, is_digits, is_name,
    parser::{ParseResult, Parser, unreadable},
};

const SIGNS: [&str; 12] = ["<<<", "<<-", "<<", "<&", "<>", "<", "&>>", "&>", ">>", ">&", ">|", ">"];

/// A here-document whose body starts on the next line.
pub struct PendingDocument {
    delimiter: String,
    expands: bool,
    strips_tabs: bool,
    body: Rc<OnceCell<Word>>,
}

impl Redirect {
    pub(super) fn errors_to_output() -> Self {
        Self { descriptor: 2, target: Target::Duplicate(1) }
    }
}

impl Parser<'_> {
    /// Reads a redirection if one is next.
    pub fn redirect(&mut self, redirects: &mut Vec<Redirect>) -> ParseResult<bool> {
        self.skip_blanks();
        let token = self.token();
        let after = &self.rest[token.len()..];
        // `<(` and `>(` start a process substitution, not a redirection.
        let sign_follows = after.starts_with(['<', '>']) && !after[1..].starts_with('(');
        if sign_follows && token.strip_prefix('{').and_then(|name| name.strip_suffix('}')).is_some_and(is_name) {
            return unreadable("it stores a file descriptor in a variable");
        }
        let number = if sign_follows && is_digits(token) { token.parse::<u16>().ok() } else { None };
        let starts_with_sign = token.is_empty() && (sign_follows || after.starts_with("&>"));
        if number.is_none() && !starts_with_sign {
            return Ok(false);
        }
        self.take(token.len());
        let Some(sign) = self.eat_any(&SIGNS) else { return self.unexpected() };
        // Without a number, `<` means descriptor 0 and `>` means 1.
        let implied_descriptor = u16::from(!sign.starts_with('<'));
        let descriptor = number.unwrap_or(implied_descriptor);
        let word = self.required_word()?;
        let target = match sign {
            "<<<" => Target::HereString(word.into_unsplit()),
            "<<" | "<<-" => self.document(&word, sign == "<<-")?,
            "<&" | ">&" => match word.literal().as_deref() {
                Some("-") => Target::Close,
                Some(text) if is_digits(text) => match text.parse() {
                    Ok(source) => Target::Duplicate(source),
                    Err(_) => return self.unexpected(),
                },
                Some(_) if descriptor == 1 && sign == ">&" => Target::File(Access::Write, word),
                Some(_) | None => return unreadable("it duplicates a file descriptor that is not a plain number"),
            },
            "<" => Target::File(Access::Read, word),
            "<>" => Target::File(Access::ReadWrite, word),
            ">|" => Target::File(Access::Overwrite, word),
            ">>" | "&>>" => Target::File(Access::Append, word),
            _ => Target::File(Access::Write, word),
        };
        let both_streams = sign.contains('&') && matches!(target, Target::File(..));
        redirects.push(Redirect { descriptor, target });
        if both_streams {
            redirects.push(Redirect::errors_to_output());
        }
        Ok(true)
    }

    fn document(&mut self, delimiter: &Word, strips_tabs: bool) -> ParseResult<Target> {
        let Some(text) = delimiter.text() else { return unreadable("a here-document has an unusual delimiter") };
        let expands = delimiter.pieces.iter().all(|piece| matches!(piece, Piece::Bare(_)));
        let body = Rc::new(OnceCell::new());
        self.pending.push(PendingDocument { delimiter: text.into_owned(), expands, strips_tabs, body: body.clone() });
        Ok(Target::HereDocument(body))
    }

    pub fn read_documents(&mut self) -> ParseResult<()> {
        for document in std::mem::take(&mut self.pending) {
            let text = self.document_text(&document);
            let mut body = Word::default();
            if document.expands {
                Parser::new(&text, self.depth, self.totals).quoted_text(&mut body, None)?;
            } else {
                body.push_quoted(&text);
            }
            document.body.get_or_init(|| body);
        }
        Ok(())
    }

    fn document_text(&mut self, document: &PendingDocument) -> String {
        let mut text = String::new();
        while !self.rest.is_empty() {
            if document.strips_tabs {
                self.take_until(|c| c != '\t');
            }
            let after_delimiter = self.rest.strip_prefix(&document.delimiter);
            // In a substitution, `EOF)` ends both the document and the substitution.
            if let Some(rest) = after_delimiter.filter(|rest| self.in_substitution && rest.starts_with(')')) {
                self.rest = rest;
                break;
            }
            let start = text.len();
            loop {
                let line = self.take_until(|c| c == '\n');
                text.push_str(line);
                let escapes_newline = line.bytes().rev().take_while(|byte| *byte == b'\\').count() % 2 == 1;
                if !(self.eat("\n") && document.expands && escapes_newline) {
                    break;
                }
                text.pop();
            }
            if text[start..] == document.delimiter {
                text.truncate(start);
                break;
            }
            text.push('\n');
        }
        text
    }
}
