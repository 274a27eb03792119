//! Expands words as far as that can be done without running anything.

use super::{
    state::{Content, POSITIONAL, State},
    walker::{Input, WalkResult, Walker},
};
use crate::{
    arg::{Arg, GapKind},
    programs::{interpreters, list_contains, variables},
    syntax::{
        Command, Expansion, ExtglobGroups, Kind, Operator, Parameter, Piece, Script, Subscript, Target, Word, is_digits,
    },
};

/// Builds arguments from the pieces of one word.
#[derive(Default)]
struct Fields {
    done: Vec<Arg>,
    /// The current field, up to its last gap.
    current: Option<Arg>,
    /// Its text after the last gap.
    text: String,
    /// The first and last positions in `text` of an unquoted glob character.
    glob: Option<(usize, usize)>,
    /// Whether a part of it may split into further words.
    splits: bool,
}

impl Fields {
    fn push_text(&mut self, text: &str, globs: bool) {
        self.current.get_or_insert_default();
        let is_glob = |c| matches!(c, '*' | '?' | '[' | ']');
        if globs
            && let Some(first) = text.find(is_glob)
            && let Some(last) = text.rfind(is_glob)
        {
            let start = self.text.len();
            let first = match self.glob {
                Some((existing_first, _)) => existing_first,
                None => start + first,
            };
            self.glob = Some((first, start + last));
        }
        self.text.push_str(text);
    }

    fn push(&mut self, value: &Arg) {
        if let Some(text) = value.literal() {
            return self.push_text(text, false);
        }
        self.flush(true);
        self.current.get_or_insert_default().append(value);
    }

    /// An unquoted value, which is split at blanks and then globbed.
    fn push_unquoted(&mut self, value: &Arg) {
        let Some(text) = value.literal() else {
            // A lone number may be empty, and then it leaves no word.
            if value.is_number() && !value.text.contains(' ') {
                self.push(&value.clone().with_many(true));
            } else {
                self.push_words();
            }
            return;
        };
        // In an expanded value, a backslash can quote a glob character.
        if text.contains('\\') {
            return self.push_words();
        }
        for (index, part) in text.split([' ', '\t', '\n']).enumerate() {
            if index > 0 {
                self.end_field();
            }
            if !part.is_empty() {
                self.push_text(part, true);
            }
        }
    }

    /// Makes the current field stand for any number of unknown words.
    fn push_words(&mut self) {
        self.current.get_or_insert_default();
        self.splits = true;
    }

    /// Moves `text` into the current field, as a glob if it is one. Next to a gap a lone bracket counts, since the gap
    /// may hold the other.
    fn flush(&mut self, next_to_gap: bool) {
        let text = std::mem::take(&mut self.text);
        let Some(current) = &mut self.current else { return };
        let is_pattern = |&(first, last): &(usize, usize)| {
            let span = &text[first..=last];
            next_to_gap
                || current.gap.is_some()
                || span.contains(['*', '?'])
                || (span.contains('[') && span.contains(']'))
        };
        let part = match self.glob.take().filter(is_pattern) {
            Some(span) => glob(&text, span),
            None => Arg::known(&text),
        };
        current.append(&part);
    }

    fn end_field(&mut self) {
        self.flush(false);
        let splits = std::mem::take(&mut self.splits);
        let Some(field) = self.current.take() else { return };
        let field = if splits {
            Arg::unknown().with_many(true)
        } else if field.gap_kind() == Some(GapKind::Digits) && field.size() > 0 {
            // With text beside it, an empty number still leaves a word.
            field.with_many(false)
        } else {
            field
        };
        self.done.push(field);
    }
}

/// What a pattern can match, given the positions of its first and last glob characters.
fn glob(pattern: &str, (first, last): (usize, usize)) -> Arg {
    let names_start = pattern[..first].rfind('/').map_or(0, |slash| slash + 1);
    let names = &pattern[names_start..];
    // A name such as `.*` can match `..`.
    let may_match_dot_dot =
        |name: &str| name.strip_prefix('.').is_some_and(|rest| rest.starts_with(['.', '*', '?', '[']));
    let kind = if names.split('/').any(may_match_dot_dot) { GapKind::Anything } else { GapKind::Glob };
    // `**/x` also matches `x`.
    let suffix = &pattern[last + 1..];
    let suffix = if pattern[..=last].ends_with("**") { suffix.trim_start_matches('/') } else { suffix };
    Arg::with_gap(&pattern[..first], kind, suffix).with_many(true)
}

/// What an expansion gives.
enum Value {
    One(Arg),
    /// `"$@"` and the like.
    List(Vec<Arg>),
    /// Numbers on separate lines.
    Numbers,
}

impl Walker {
    pub fn words(&mut self, words: &[Word], state: &mut State) -> WalkResult<Vec<Arg>> {
        let mut args = Vec::with_capacity(words.len());
        for word in words {
            if let Some(text) = word.literal() {
                self.charge_work(1, text.len())?;
                args.push(Arg { origin: Some(word.id), ..Arg::known(text) });
            } else {
                args.append(&mut self.fields(word, state)?);
            }
        }
        Ok(args)
    }

    /// A word where the shell does not split, or where only the commands in it matter.
    pub fn one_word(&mut self, word: &Word, state: &mut State) -> WalkResult<Arg> {
        let mut whole = Arg::default();
        for piece in &word.pieces {
            let part = match self.piece(piece, state)? {
                Value::One(value) => value,
                Value::List(_) | Value::Numbers => Arg::unknown(),
            };
            whole.append(&part);
        }
        Ok(whole)
    }

    fn fields(&mut self, word: &Word, state: &mut State) -> WalkResult<Vec<Arg>> {
        let mut fields = Fields::default();
        for piece in &word.pieces {
            let splits = matches!(piece, Piece::Expansion { quoted: false, .. });
            match self.piece(piece, state)? {
                Value::One(value) if piece.bare().is_some() => fields.push_text(&value.text, true),
                Value::One(_) | Value::Numbers | Value::List(_) if splits && state.variables.contains_key("IFS") => {
                    fields.push_words();
                }
                Value::One(value) if splits => fields.push_unquoted(&value),
                Value::One(value) => fields.push(&value),
                Value::Numbers if splits && word.pieces.len() == 1 => fields.push_unquoted(&Arg::number()),
                Value::Numbers if !splits => fields.push(&Arg::unknown()),
                Value::List(values) if word.pieces.len() == 1 => {
                    for value in &values {
                        if splits {
                            fields.push_unquoted(value);
                        } else {
                            fields.push(value);
                        }
                        fields.end_field();
                    }
                }
                Value::Numbers | Value::List(_) => fields.push_words(),
            }
        }
        fields.end_field();
        self.charge_work(fields.done.len(), 0)?;
        Ok(fields.done)
    }

    fn piece(&mut self, piece: &Piece, state: &mut State) -> WalkResult<Value> {
        let value = match piece {
            Piece::Bare(text) | Piece::Quoted(text) => Value::One(Arg::known(text)),
            Piece::Bytes(_) | Piece::UserHome(_) => Value::One(Arg::unknown()),
            Piece::Expansion { expansion, quoted: _ } => match &**expansion {
                Expansion::Parameter(parameter) => self.nested(|walker| walker.parameter(parameter, state))?,
                Expansion::Command(script) => {
                    self.in_child_process(|walker| walker.script(script, state.clone()))?;
                    output(script, state)
                }
                Expansion::Arithmetic(expression) => {
                    self.arithmetic(expression, state)?;
                    Value::One(Arg::number())
                }
            },
            Piece::Process { writes, script } => {
                self.in_child_process(|walker| {
                    if *writes {
                        walker.input = Input::Unknown;
                    }
                    walker.script(script, state.clone())
                })?;
                Value::One(Arg::with_gap("", GapKind::Pipe, ""))
            }
            Piece::Array(elements) => {
                self.words(elements, state)?;
                Value::One(Arg::with_gap("", GapKind::Elements, ""))
            }
        };
        match &value {
            Value::One(value) => self.charge_work(1, value.size())?,
            Value::List(values) => self.charge_work(values.len(), values.iter().map(Arg::size).sum())?,
            Value::Numbers => {}
        }
        Ok(value)
    }

    fn parameter(
        &mut self,
        Parameter { name, subscript, operator }: &Parameter,
        state: &mut State,
    ) -> WalkResult<Value> {
        if let Some(Subscript::Index(index)) = subscript {
            self.arithmetic(index, state)?;
        }
        let is_list = name == POSITIONAL || matches!(subscript, Some(Subscript::All("@")));
        let unknown =
            || if is_list { Value::List(vec![Arg::unknown().with_many(true)]) } else { Value::One(Arg::unknown()) };
        let value = match (subscript, state.content(name)) {
            (_, Content::List(values)) if is_list => Value::List(values.to_vec()),
            (None, _) if !is_list => Value::One(scalar(name, state)),
            (Some(Subscript::Index(_)), _) if name == "PIPESTATUS" => Value::One(scalar(name, state)),
            (None | Some(Subscript::All(_) | Subscript::Index(_)), _) => unknown(),
        };
        Ok(match operator {
            Operator::Value => value,
            Operator::Length => Value::One(Arg::number()),
            Operator::Indirect if matches!(subscript, Some(Subscript::All(_))) => {
                if is_list {
                    Value::List(vec![Arg::number().with_many(true)])
                } else {
                    unknown()
                }
            }
            Operator::Transform(letter) if "QULuE".contains(*letter) => unknown(),
            Operator::Indirect | Operator::Transform(_) => {
                self.undecidable(format!("${{{name}}}"), "the shell would evaluate the value of a variable");
                Value::List(vec![Arg::unknown().with_many(true)])
            }
            Operator::Fallback(sign, word) => {
                self.one_word(word, state)?;
                let is_set = matches!(&value, Value::One(value) if !value.text.is_empty());
                if sign.ends_with('=') && !is_set {
                    self.assign(name, Content::Unknown, state);
                }
                match value {
                    Value::One(_) if is_set && !sign.ends_with('+') => value,
                    // Even in quotes, `${x:+"$@"}` gives several words.
                    Value::One(_) if word.pieces.iter().all(gives_one_word) => unknown(),
                    Value::One(_) | Value::List(_) | Value::Numbers => {
                        Value::List(vec![Arg::unknown().with_many(true)])
                    }
                }
            }
            Operator::Edit { sign, pattern, replacement } => {
                for word in std::iter::once(pattern).chain(replacement) {
                    self.one_word(word, state)?;
                }
                without_extension(&value, sign, pattern).map_or_else(unknown, Value::One)
            }
            Operator::Slice { offset, length } => {
                for expression in std::iter::once(offset).chain(length) {
                    self.arithmetic(expression, state)?;
                }
                unknown()
            }
        })
    }
}

fn gives_one_word(piece: &Piece) -> bool {
    let Piece::Expansion { expansion, .. } = piece else { return true };
    match &**expansion {
        Expansion::Parameter(parameter) => piece.is_plain_variable() && parameter.name != POSITIONAL,
        Expansion::Command(_) | Expansion::Arithmetic(_) => true,
    }
}

/// What is known of `$name`, which may be a positional parameter such as `$1`.
pub fn scalar(name: &str, state: &State) -> Arg {
    // Once set or unset, the shell's numeric variables are ordinary ones in some shells.
    if list_contains(variables::NUMERIC, name) && !state.variables.contains_key(name) {
        return Arg::number();
    }
    if variables::is_managed_by_shell(name) {
        return Arg::unknown();
    }
    if name == "PWD" {
        return match state.cwd.only() {
            Some(cwd) if !state.variables.contains_key(name) => Arg::known(cwd),
            Some(_) | None => Arg::unknown(),
        };
    }
    let position = name.parse::<usize>().ok().and_then(|number| number.checked_sub(1));
    let variable = if position.is_some() { POSITIONAL } else { name };
    match (position, state.content(variable)) {
        (Some(position), Content::List(values)) if !values.iter().take(position + 1).any(Arg::is_many) => {
            values.get(position).cloned().unwrap_or_default()
        }
        (None, Content::Word(value)) => (**value).clone(),
        (_, Content::Unknown | Content::Word(_) | Content::List(_)) => Arg::unknown(),
    }
}

/// `${name%.ext}`, where the value is known to end so.
fn without_extension(value: &Value, sign: &str, pattern: &Word) -> Option<Arg> {
    let Value::One(value) = value else { return None };
    let extension = pattern.literal().filter(|text| sign.starts_with('%') && text.starts_with('.'))?;
    if pattern.extglob_groups() != ExtglobGroups::None {
        return None;
    }
    let stem = value.suffix().strip_suffix(&*extension)?;
    match value.gap_kind() {
        Some(kind) => Some(Arg::with_gap(&value.text, kind, stem)),
        None => Some(Arg::known(stem)),
    }
}

/// What a command substitution prints, for the few commands of which that is known.
fn output(script: &Script, state: &State) -> Value {
    let known = || {
        let Command { kind: Kind::Simple { assignments, words }, redirects } = script.as_pipeline()?.last()? else {
            return None;
        };
        let words = words.iter().map(Word::literal).collect::<Option<Vec<_>>>()?;
        let words: Vec<&str> = words.iter().map(|word| &**word).collect();
        let (program, args) = words.split_first()?;
        // Error messages must not be mixed in.
        let is_undisturbed = redirects.iter().all(|redirect| match &redirect.target {
            Target::File(_, word) if redirect.descriptor == 2 => word.literal().is_some_and(|path| path == "/dev/null"),
            Target::File(..)
            | Target::Duplicate(_)
            | Target::Close
            | Target::HereDocument(_)
            | Target::HereString(_) => redirect.descriptor == 0,
        });
        if !assignments.is_empty() || !is_undisturbed || state.functions.contains_key(*program) {
            return None;
        }
        match *program {
            "pwd" if args.is_empty() && redirects.is_empty() => Some(Value::One(Arg::known(state.cwd.only()?))),
            "seq" if args.iter().all(|word| is_digits(word)) => Some(Value::Numbers),
            _ => interpreters::prints_number(program, args).then(|| Value::One(Arg::number())),
        }
    };
    known().unwrap_or_else(|| Value::One(Arg::unknown()))
}
