//! The syntax tree. Braces and tildes are already expanded, and shorthands such as `&>` and `|&` are spelled out.

use std::{borrow::Cow, cell::OnceCell, rc::Rc};

#[derive(Debug, Default)]
pub struct Script(pub Vec<AndOrList>);

/// Pipelines joined by `&&` and `||`.
#[derive(Debug)]
pub struct AndOrList {
    pub first: Pipeline,
    pub rest: Vec<(Connector, Pipeline)>,
    pub background: bool,
}

#[derive(Clone, Copy, Debug)]
pub enum Connector {
    And,
    Or,
}

#[derive(Debug)]
pub struct Pipeline {
    /// `time` or `time -p`.
    pub timer: Option<&'static str>,
    pub negated: bool,
    pub commands: Vec<Command>,
}

#[derive(Debug)]
pub struct Command {
    pub kind: Kind,
    pub redirects: Vec<Redirect>,
}

#[derive(Debug)]
pub enum Kind {
    Simple { assignments: Vec<Assignment>, words: Vec<Word> },
    Subshell(Script),
    Group(Script),
    If { branches: Vec<(Script, Script)>, otherwise: Option<Script> },
    While { until: bool, condition: Script, body: Script },
    For { name: String, words: Vec<Word>, body: Script },
    ArithmeticFor { start: Word, condition: Word, step: Word, body: Script },
    Case { subject: Word, arms: Vec<Arm> },
    Function { name: String, body: Rc<Command> },
    Arithmetic(Word),
    Test(Vec<Test>),
}

#[derive(Debug)]
pub struct Arm {
    pub patterns: Vec<Word>,
    pub body: Script,
    /// `;;`, or one of the two that go on to later arms.
    pub end: &'static str,
}

/// One element of `[[ ... ]]`.
#[derive(Debug)]
pub enum Test {
    Punctuation(&'static str),
    Unary(String, Word),
    Binary(Word, &'static str, Word),
}

#[derive(Debug)]
pub struct Assignment {
    pub name: String,
    pub index: Option<Word>,
    pub append: bool,
    pub value: Word,
}

#[derive(Debug)]
pub struct Redirect {
    pub descriptor: u16,
    pub target: Target,
}

#[derive(Debug)]
pub enum Target {
    File(Access, Word),
    Duplicate(u16),
    Close,
    /// `<<`. The body is filled in when the parser reaches the end of the line.
    HereDocument(Rc<OnceCell<Word>>),
    /// `<<<`.
    HereString(Word),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Access {
    Read,
    Write,
    Append,
    Overwrite,
    ReadWrite,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct WordId(pub usize);

#[derive(Clone, Debug, Default)]
pub struct Word {
    /// Unique among the arguments of one request, nested scripts included. Zero for other words.
    pub id: WordId,
    pub pieces: Vec<Piece>,
}

#[derive(Clone, Debug)]
pub enum Piece {
    /// Unquoted text, in which glob characters are live.
    Bare(String),
    Quoted(String),
    /// From `$'...'`: bytes that are not UTF-8, or that bash uses as internal marks.
    Bytes(Vec<u8>),
    /// `~name`.
    UserHome(String),
    Expansion {
        expansion: Rc<Expansion>,
        quoted: bool,
    },
    /// `<(...)`, or `>(...)` if it `writes`.
    Process {
        writes: bool,
        script: Rc<Script>,
    },
    Array(Vec<Word>),
}

/// Whether a pattern has what `extglob` reads as groups, such as `+(a|b)`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ExtglobGroups {
    None,
    /// Every unquoted parenthesis opens or closes one, so none can start or end a substitution.
    Plain,
    /// There is a group, and also a parenthesis that belongs to none.
    Unbalanced,
}

#[derive(Debug)]
pub enum Expansion {
    Parameter(Parameter),
    Command(Script),
    Arithmetic(Word),
}

#[derive(Debug)]
pub struct Parameter {
    pub name: String,
    pub subscript: Option<Subscript>,
    pub operator: Operator,
}

#[derive(Debug)]
pub enum Subscript {
    /// `@` or `*`.
    All(&'static str),
    Index(Word),
}

#[derive(Debug)]
pub enum Operator {
    Value,
    Length,
    Indirect,
    /// `@Q` and the like.
    Transform(char),
    /// `:-`, `:=`, `:?`, `:+`, and each without the colon.
    Fallback(&'static str, Word),
    /// Removes, replaces or changes the case of what matches a pattern.
    Edit {
        sign: &'static str,
        pattern: Word,
        replacement: Option<Word>,
    },
    Slice {
        offset: Word,
        length: Option<Word>,
    },
}

impl Script {
    pub fn of_words(words: Vec<Word>) -> Self {
        let command = Command { kind: Kind::Simple { assignments: Vec::new(), words }, redirects: Vec::new() };
        let first = Pipeline { timer: None, negated: false, commands: vec![command] };
        Self(vec![AndOrList { first, rest: Vec::new(), background: false }])
    }

    /// The commands, if the script is one pipeline and nothing more.
    pub fn as_pipeline(&self) -> Option<&[Command]> {
        let [AndOrList { first, rest, background: false }] = &self.0[..] else { return None };
        (rest.is_empty() && first.timer.is_none() && !first.negated).then_some(&first.commands)
    }

    /// The words, if the script is one command of literal words and nothing more.
    pub fn as_plain(&self) -> Option<&[Word]> {
        let [Command { kind: Kind::Simple { assignments, words }, redirects }] = self.as_pipeline()? else {
            return None;
        };
        let plain = assignments.is_empty() && redirects.is_empty() && words.iter().all(|w| w.literal().is_some());
        (plain && !words.is_empty()).then_some(words)
    }
}

impl Piece {
    pub fn variable(name: &str, quoted: bool) -> Self {
        let parameter = Parameter { name: name.to_owned(), subscript: None, operator: Operator::Value };
        Self::Expansion { expansion: Rc::new(Expansion::Parameter(parameter)), quoted }
    }

    pub fn text(&self) -> Option<&str> {
        match self {
            Self::Bare(text) | Self::Quoted(text) => Some(text),
            Self::Bytes(_) | Self::UserHome(_) | Self::Expansion { .. } | Self::Process { .. } | Self::Array(_) => None,
        }
    }

    pub fn bare(&self) -> Option<&str> {
        if let Self::Bare(text) = self { Some(text) } else { None }
    }

    /// Whether this is `$name` with no operator.
    pub fn is_plain_variable(&self) -> bool {
        matches!(self, Self::Expansion { expansion, .. } if matches!(
            **expansion,
            Expansion::Parameter(Parameter { subscript: None, operator: Operator::Value, .. })
        ))
    }
}

impl Word {
    pub fn of(pieces: Vec<Piece>) -> Self {
        Self { id: WordId::default(), pieces }
    }

    /// The text, if the word stands for itself.
    pub fn literal(&self) -> Option<Cow<'_, str>> {
        if self.is_glob() { None } else { self.text() }
    }

    /// The text without its quotes, if the word has no expansion.
    pub fn text(&self) -> Option<Cow<'_, str>> {
        match &self.pieces[..] {
            [piece] => piece.text().map(Cow::Borrowed),
            pieces => pieces.iter().map(Piece::text).collect::<Option<String>>().map(Cow::Owned),
        }
    }

    fn is_glob(&self) -> bool {
        let mut in_bracket = false;
        self.pieces.iter().filter_map(Piece::bare).flat_map(str::bytes).any(|byte| {
            in_bracket |= byte == b'[';
            matches!(byte, b'*' | b'?') || (in_bracket && byte == b']')
        })
    }

    pub fn extglob_groups(&self) -> ExtglobGroups {
        let mut depth = 0_usize;
        let mut has_closed = false;
        let mut has_stray = false;
        for text in self.pieces.iter().filter_map(Piece::bare) {
            for (index, sign) in text.match_indices(['(', ')']) {
                match sign {
                    "(" if text[..index].ends_with(['?', '*', '+', '@', '!']) => depth += 1,
                    ")" if depth > 0 => {
                        depth -= 1;
                        has_closed = true;
                    }
                    _ => has_stray = true,
                }
            }
        }
        match (has_closed, has_stray || depth > 0) {
            (false, _) => ExtglobGroups::None,
            (true, false) => ExtglobGroups::Plain,
            (true, true) => ExtglobGroups::Unbalanced,
        }
    }

    pub fn push_bare(&mut self, text: &str) {
        match self.pieces.last_mut() {
            Some(Piece::Bare(last)) => last.push_str(text),
            Some(_) | None => self.pieces.push(Piece::Bare(text.to_owned())),
        }
    }

    pub fn push_quoted(&mut self, text: &str) {
        match self.pieces.last_mut() {
            Some(Piece::Quoted(last)) => last.push_str(text),
            Some(_) | None => self.pieces.push(Piece::Quoted(text.to_owned())),
        }
    }

    /// Makes explicit that the word is neither split nor globbed, as in an assignment.
    pub fn into_unsplit(mut self) -> Self {
        for piece in &mut self.pieces {
            match piece {
                Piece::Bare(text) => *piece = Piece::Quoted(std::mem::take(text)),
                Piece::Expansion { quoted, .. } => *quoted = true,
                Piece::Quoted(_) | Piece::Bytes(_) | Piece::UserHome(_) | Piece::Process { .. } | Piece::Array(_) => {}
            }
        }
        self
    }
}
