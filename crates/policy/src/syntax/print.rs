//! Prints commands.
//!
//! A script is printed as one line or one group. After an expansion error bash drops the rest of a line and goes on
//! with the next, which would run later commands in a state that nobody judged.

use std::collections::BTreeMap;

use super::{
    Access, AndOrList, Arm, Assignment, Command, Connector, Kind, Piece, Pipeline, Redirect, Script, Target, Test,
    Word, WordId, is_name,
};

/// Bash refuses a line with more than 16.
const MAX_PENDING_DOCUMENTS: usize = 12;

/// Arguments to print as other text or, for `None`, to leave out.
pub type Rewrites = BTreeMap<WordId, Option<String>>;

pub struct Printer<'a> {
    pub text: String,
    /// Whether a POSIX shell would read the text differently.
    pub needs_bash: bool,
    pub(super) rewrites: &'a Rewrites,
    /// Here-documents to print when the line ends, each with its delimiter.
    pending: Vec<String>,
    /// Shells disagree about here-documents inside substitutions, so here-strings are printed there.
    pub(super) substitution_depth: usize,
}

impl<'a> Printer<'a> {
    pub fn new(rewrites: &'a Rewrites) -> Self {
        Self { text: String::new(), needs_bash: false, rewrites, pending: Vec::new(), substitution_depth: 0 }
    }

    pub fn whole(mut self, script: &Script) -> Self {
        let mut has_lines = false;
        for (index, item) in script.0.iter().enumerate() {
            let is_last = index + 1 == script.0.len();
            self.item(item);
            if self.pending.is_empty() {
                if !is_last {
                    self.push(separator(item));
                }
                continue;
            }
            for document in std::mem::take(&mut self.pending) {
                self.text.extend(["\n", &document]);
            }
            self.push("\n");
            has_lines |= !is_last;
        }
        if has_lines {
            self.text = format!("{{ {}\n}}", self.text.trim_end_matches('\n'));
        }
        self
    }

    pub(super) fn push(&mut self, text: &str) {
        self.text.push_str(text);
    }

    /// Prints syntax that only bash has.
    pub(super) fn push_bash(&mut self, text: &str) {
        self.needs_bash = true;
        self.push(text);
    }

    pub(super) fn list(&mut self, script: &Script) {
        for (index, item) in script.0.iter().enumerate() {
            self.item(item);
            if index + 1 < script.0.len() {
                self.push(separator(item));
            }
        }
    }

    /// A keyword, and commands ended so that another keyword can follow.
    fn block(&mut self, keyword: &str, script: &Script) {
        self.text.extend([keyword, " "]);
        self.list(script);
        self.push(script.0.last().map_or("", separator));
    }

    fn item(&mut self, item: &AndOrList) {
        self.pipeline(&item.first);
        for (connector, pipeline) in &item.rest {
            self.push(match connector {
                Connector::And => " && ",
                Connector::Or => " || ",
            });
            self.pipeline(pipeline);
        }
        if item.background {
            self.push(" &");
        }
    }

    fn pipeline(&mut self, pipeline: &Pipeline) {
        if let Some(timer) = pipeline.timer {
            // Bash 5.2 does not see the keyword at the very start of a substitution.
            if self.text.ends_with('(') {
                self.push(":; ");
            }
            self.push_bash(timer);
            self.push(" ");
        }
        if pipeline.negated {
            self.push("! ");
        }
        for (index, command) in pipeline.commands.iter().enumerate() {
            if index > 0 {
                self.push(" | ");
            }
            self.command(command);
        }
    }

    fn command(&mut self, command: &Command) {
        let start = self.text.len();
        self.kind(&command.kind);
        for redirect in &command.redirects {
            if self.text.len() > start {
                self.push(" ");
            }
            self.redirect(redirect);
        }
    }

    fn kind(&mut self, kind: &Kind) {
        match kind {
            Kind::Simple { assignments, words } => self.simple(assignments, words),
            Kind::Subshell(script) => {
                // Two opening parentheses in a row would start arithmetic.
                self.push(if self.text.ends_with('(') { " (" } else { "(" });
                self.list(script);
                self.push(")");
            }
            Kind::Group(script) => {
                self.block("{", script);
                self.push("}");
            }
            Kind::If { branches, otherwise } => {
                for (index, (condition, body)) in branches.iter().enumerate() {
                    self.block(if index == 0 { "if" } else { "elif" }, condition);
                    self.block("then", body);
                }
                if let Some(body) = otherwise {
                    self.block("else", body);
                }
                self.push("fi");
            }
            Kind::While { until, condition, body } => {
                self.block(if *until { "until" } else { "while" }, condition);
                self.loop_body(body);
            }
            Kind::For { name, words, body } => {
                self.text.extend(["for ", name, " in"]);
                self.arguments(words);
                self.push("; ");
                self.loop_body(body);
            }
            Kind::ArithmeticFor { start, condition, step, body } => {
                self.push_bash("for ((");
                for (expression, end) in [(start, ";"), (condition, ";"), (step, ")); ")] {
                    self.arithmetic(expression);
                    self.push(end);
                }
                self.loop_body(body);
            }
            Kind::Case { subject, arms } => self.case(subject, arms),
            Kind::Function { name, body } => {
                self.needs_bash |= !is_name(name);
                self.text.extend([name, "() "]);
                self.command(body);
            }
            Kind::Arithmetic(expression) => {
                self.push_bash(if self.text.ends_with('(') { " ((" } else { "((" });
                self.arithmetic(expression);
                self.push("))");
            }
            Kind::Test(tests) => self.tests(tests),
        }
    }

    fn loop_body(&mut self, body: &Script) {
        self.block("do", body);
        self.push("done");
    }

    fn simple(&mut self, assignments: &[Assignment], words: &[Word]) {
        for (position, Assignment { name, index, append, value }) in assignments.iter().enumerate() {
            if position > 0 {
                self.push(" ");
            }
            self.push(name);
            if let Some(index) = index {
                self.subscript(index);
            }
            if *append {
                self.push_bash("+");
            }
            self.push("=");
            self.word(value);
        }
        if let Some((program, arguments)) = words.split_first() {
            if !assignments.is_empty() {
                self.push(" ");
            }
            self.program(program);
            self.arguments(arguments);
        }
    }

    fn case(&mut self, subject: &Word, arms: &[Arm]) {
        self.push("case ");
        self.operand_of_keyword(subject);
        self.push(" in ");
        for Arm { patterns, body, end } in arms {
            for (index, pattern) in patterns.iter().enumerate() {
                self.push(if index == 0 { "(" } else { " | " });
                self.operand_of_keyword(pattern);
            }
            self.push(") ");
            self.list(body);
            self.needs_bash |= *end != ";;";
            self.text.extend([" ", end, " "]);
        }
        self.push("esac");
    }

    pub fn tests(&mut self, tests: &[Test]) {
        self.push_bash("[[ ");
        for test in tests {
            match test {
                Test::Punctuation(sign) => self.push(sign),
                Test::Unary(sign, word) => {
                    self.text.extend([sign, " "]);
                    self.operand_of_keyword(word);
                }
                Test::Binary(left, sign, right) => {
                    self.operand_of_keyword(left);
                    self.text.extend([" ", sign, " "]);
                    if *sign == "=~" { self.regex(right) } else { self.operand_of_keyword(right) }
                }
            }
            self.push(" ");
        }
        self.push("]]");
    }

    fn redirect(&mut self, Redirect { descriptor, target }: &Redirect) {
        let sign = match target {
            Target::File(Access::Read, _) => "< ",
            Target::File(Access::Write, _) => "> ",
            Target::File(Access::Append, _) => ">> ",
            Target::File(Access::Overwrite, _) => ">| ",
            Target::File(Access::ReadWrite, _) => "<> ",
            Target::Duplicate(_) | Target::Close if *descriptor == 0 => "<&",
            Target::Duplicate(_) | Target::Close => ">&",
            Target::HereDocument(_) | Target::HereString(_) => "<",
        };
        // Without a number, `<` means descriptor 0 and `>` means 1.
        let implied_descriptor = u16::from(sign.starts_with('>'));
        if *descriptor != implied_descriptor {
            self.needs_bash |= *descriptor > 9;
            self.push(&descriptor.to_string());
        }
        self.push(sign);
        match target {
            Target::File(_, word) => {
                // A POSIX shell neither splits nor globs here.
                self.needs_bash |= word.literal().is_none() && word.pieces.iter().any(can_glob);
                self.operand_of_keyword(word);
            }
            Target::Duplicate(source) => {
                self.needs_bash |= *source > 9;
                self.push(&source.to_string());
            }
            Target::Close => self.push("-"),
            Target::HereDocument(body) => self.document(body.get().map_or(&[], |body| &body.pieces)),
            Target::HereString(word) => {
                self.push_bash("<< ");
                self.word(word);
            }
        }
    }

    /// Prints a here-document's operator, whose first `<` is printed already, and queues its body.
    fn document(&mut self, body: &[Piece]) {
        let is_simple = body.iter().all(|piece| piece.text().is_some() || piece.is_plain_variable());
        if !is_simple || self.substitution_depth > 0 || self.pending.len() >= MAX_PENDING_DOCUMENTS {
            return self.document_as_here_string(body);
        }
        let expands = body.iter().any(Piece::is_plain_variable);
        let mut inner = Printer::new(self.rewrites);
        for piece in body {
            match piece.text() {
                Some(text) if !expands => inner.push(text),
                Some(_) | None => inner.quoted_piece(piece, &['$', '`', '\\']),
            }
        }
        let delimiter = delimiter_for(&inner.text);
        let quote = if expands { "" } else { "'" };
        self.text.extend(["<", quote, &delimiter, quote]);
        self.pending.push(inner.text + &delimiter);
    }

    /// Prints the body as a here-string or, if it is empty, as input from `/dev/null`.
    fn document_as_here_string(&mut self, body: &[Piece]) {
        let mut line = Word::of(body.to_vec());
        // A here-string supplies the last newline itself.
        if let Some(Piece::Quoted(text)) = line.pieces.last_mut()
            && text.pop().is_some()
        {
            self.push_bash("<< ");
            self.word(&line);
        } else {
            self.push(" /dev/null");
        }
    }
}

fn separator(item: &AndOrList) -> &'static str {
    if item.background { " " } else { "; " }
}

fn can_glob(piece: &Piece) -> bool {
    piece.bare().is_some_and(|text| text.contains(['*', '?', '[']))
}

/// A word that is no line of `body`. There is one more candidate than there are lines to avoid.
fn delimiter_for(body: &str) -> String {
    let taken: std::collections::BTreeSet<_> = body.split('\n').filter(|line| line.starts_with("EOF")).collect();
    let numbered = (1..=taken.len()).map(|number| format!("EOF{number}"));
    std::iter::once("EOF".to_owned()).chain(numbered).find(|name| !taken.contains(name.as_str())).unwrap_or_default()
}
