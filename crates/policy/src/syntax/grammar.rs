//! Lists, pipelines and commands.

use std::rc::Rc;

use super::{
    AndOrList, Arm, Assignment, Command, Connector, Kind, Piece, Pipeline, RESERVED, Redirect, Script, Test, Word,
    is_name, name_length,
    parser::{ParseResult, Parser, unreadable},
};

const CLOSERS: [&str; 8] = ["then", "elif", "else", "fi", "do", "done", "esac", "}"];
const ARM_ENDS: [&str; 3] = [";;&", ";;", ";&"];
/// Builtins whose `name=value` arguments are read as assignments.
const DECLARATIONS: [&str; 5] = ["declare", "export", "local", "readonly", "typeset"];
const UNARY_TESTS: &str = "abcdefghknoprstuvwxzGLNORS";
const BINARY_TESTS: [&str; 13] = ["==", "=", "!=", "=~", "-eq", "-ne", "-lt", "-le", "-gt", "-ge", "-nt", "-ot", "-ef"];

impl Parser<'_> {
    /// Reads commands up to whatever closes the enclosing construct.
    pub fn items(&mut self, script: &mut Script) -> ParseResult<()> {
        loop {
            self.skip_lines()?;
            if self.rest.is_empty() || self.rest.starts_with([')', ';']) || CLOSERS.contains(&self.token()) {
                return Ok(());
            }
            let mut item = self.item()?;
            let ends_arm = ARM_ENDS.iter().any(|end| self.rest.starts_with(end));
            let separator = if ends_arm { None } else { self.eat_any(&[";", "&"]) };
            item.background = separator == Some("&");
            self.totals.has_dropped_syntax |= separator.is_some();
            script.0.push(item);
            if separator.is_none() && !self.rest.starts_with('\n') {
                return Ok(());
            }
        }
    }

    pub fn script(&mut self) -> ParseResult<Script> {
        let mut script = Script::default();
        self.nested(|parser| parser.items(&mut script))?;
        Ok(script)
    }

    fn body(&mut self) -> ParseResult<Script> {
        let script = self.script()?;
        if script.0.is_empty() { self.unexpected() } else { Ok(script) }
    }

    fn body_until(&mut self, keyword: &str) -> ParseResult<Script> {
        let script = self.body()?;
        self.expect_keyword(keyword)?;
        Ok(script)
    }

    fn item(&mut self) -> ParseResult<AndOrList> {
        let first = self.pipeline()?;
        let mut rest = Vec::new();
        while let Some(sign) = self.eat_any(&["&&", "||"]) {
            self.skip_lines()?;
            let connector = if sign == "&&" { Connector::And } else { Connector::Or };
            rest.push((connector, self.pipeline()?));
        }
        Ok(AndOrList { first, rest, background: false })
    }

    fn pipeline(&mut self) -> ParseResult<Pipeline> {
        let mut pipeline = Pipeline { timer: None, negated: false, commands: Vec::new() };
        loop {
            if self.eat_keyword("!") {
                pipeline.negated = !pipeline.negated;
                self.totals.has_dropped_syntax = true;
            } else if self.eat_keyword("time") {
                pipeline.timer = Some(if self.eat_keyword("-p") { "time -p" } else { "time" });
                self.eat_keyword("--");
            } else {
                break;
            }
        }
        loop {
            let mut command = self.command()?;
            let pipe = if self.rest.starts_with("||") { None } else { self.eat_any(&["|&", "|"]) };
            if pipe == Some("|&") {
                command.redirects.push(Redirect::errors_to_output());
            }
            pipeline.commands.push(command);
            if pipe.is_none() {
                return Ok(pipeline);
            }
            self.skip_lines()?;
        }
    }

    fn command(&mut self) -> ParseResult<Command> {
        self.totals.count_word()?;
        if self.eat_keyword("function") {
            self.skip_blanks();
            let name = self.take(self.token().len());
            return self.function(name);
        }
        // `name (` starts the definition of a function.
        let token = self.token();
        if !token.is_empty() && !token.contains(['=', '$', '`', '"', '\'', '\\']) && !RESERVED.contains(&token) {
            let after = self.rest[token.len()..].trim_start_matches([' ', '\t']);
            if after.starts_with('(') {
                self.take(token.len());
                return self.function(token);
            }
        }
        match self.compound()? {
            Some(command) => Ok(command),
            None => self.simple(),
        }
    }

    fn function(&mut self, name: &str) -> ParseResult<Command> {
        let is_plain = |c: char| c.is_ascii_alphanumeric() || "_-:.".contains(c);
        if name.is_empty() || name.starts_with('-') || !name.chars().all(is_plain) || RESERVED.contains(&name) {
            return unreadable("a function has an unusual name");
        }
        self.skip_blanks();
        if self.eat("(") {
            self.skip_blanks();
            self.expect(")")?;
        }
        self.skip_lines()?;
        let Some(body) = self.compound()? else { return self.unexpected() };
        Ok(Command { kind: Kind::Function { name: name.to_owned(), body: Rc::new(body) }, redirects: Vec::new() })
    }

    fn compound(&mut self) -> ParseResult<Option<Command>> {
        let kind = if let Some(expression) = self.double_parentheses()? {
            Kind::Arithmetic(expression)
        } else if self.eat("(") {
            let script = self.body()?;
            self.expect(")")?;
            Kind::Subshell(script)
        } else {
            let token = self.token();
            // After a pipe, `time` is an ordinary program.
            if !RESERVED.contains(&token) || token == "time" {
                return Ok(None);
            }
            self.take(token.len());
            match token {
                "{" => Kind::Group(self.body_until("}")?),
                "[[" => Kind::Test(self.tests()?),
                "if" => self.conditional()?,
                "case" => self.case()?,
                "for" => self.for_loop()?,
                "while" | "until" => {
                    let condition = self.body_until("do")?;
                    Kind::While { until: token == "until", condition, body: self.body_until("done")? }
                }
                other => return unreadable(format_args!("`{other}` is misplaced or unsupported")),
            }
        };
        let mut redirects = Vec::new();
        while self.redirect(&mut redirects)? {}
        Ok(Some(Command { kind, redirects }))
    }

    fn conditional(&mut self) -> ParseResult<Kind> {
        let mut branches = Vec::new();
        while branches.is_empty() || self.eat_keyword("elif") {
            let condition = self.body_until("then")?;
            let body = self.body()?;
            branches.push((condition, body));
        }
        let otherwise = if self.eat_keyword("else") { Some(self.body()?) } else { None };
        self.expect_keyword("fi")?;
        Ok(Kind::If { branches, otherwise })
    }

    fn for_loop(&mut self) -> ParseResult<Kind> {
        self.skip_blanks();
        if self.eat("((") {
            let start = self.arithmetic_until(";")?;
            let condition = self.arithmetic_until(";")?;
            let step = self.arithmetic_until("))")?;
            return Ok(Kind::ArithmeticFor { start, condition, step, body: self.loop_body()? });
        }
        if !is_name(self.token()) {
            return self.unexpected();
        }
        let name = self.take(self.token().len()).to_owned();
        self.skip_lines()?;
        let mut words = Vec::new();
        if self.eat_keyword("in") {
            while self.arguments(&mut words)? {}
        } else {
            words.push(Word::of(vec![Piece::variable("@", true)]));
        }
        Ok(Kind::For { name, words, body: self.loop_body()? })
    }

    fn loop_body(&mut self) -> ParseResult<Script> {
        self.skip_blanks();
        self.eat(";");
        self.skip_lines()?;
        if self.eat_keyword("{") {
            return self.body_until("}");
        }
        self.expect_keyword("do")?;
        self.body_until("done")
    }

    fn case(&mut self) -> ParseResult<Kind> {
        let subject = self.required_word()?.into_unsplit();
        self.skip_lines()?;
        self.expect_keyword("in")?;
        let mut arms = Vec::new();
        loop {
            self.skip_lines()?;
            if self.eat_keyword("esac") {
                return Ok(Kind::Case { subject, arms });
            }
            self.eat("(");
            let mut patterns = Vec::new();
            while patterns.is_empty() || self.eat("|") {
                patterns.push(self.required_word()?);
                self.skip_blanks();
            }
            self.expect(")")?;
            let body = self.script()?;
            let end = self.eat_any(&ARM_ENDS);
            if end.is_none() && self.token() != "esac" {
                return self.missing(";;");
            }
            arms.push(Arm { patterns, body, end: end.unwrap_or(";;") });
        }
    }

    fn tests(&mut self) -> ParseResult<Vec<Test>> {
        let mut tests = Vec::new();
        let mut open = 0_usize;
        loop {
            self.totals.count_word()?;
            self.skip_lines()?;
            if self.eat_keyword("!") {
                tests.push(Test::Punctuation("!"));
                continue;
            }
            if self.eat("(") {
                open += 1;
                tests.push(Test::Punctuation("("));
                continue;
            }
            tests.push(self.test()?);
            self.skip_lines()?;
            while open > 0 && self.eat(")") {
                open -= 1;
                tests.push(Test::Punctuation(")"));
                self.skip_lines()?;
            }
            if open == 0 && self.eat_keyword("]]") {
                return Ok(tests);
            }
            let Some(sign) = self.eat_any(&["&&", "||"]) else { return self.missing("]]") };
            tests.push(Test::Punctuation(sign));
        }
    }

    fn test(&mut self) -> ParseResult<Test> {
        if self.token().strip_prefix('-').is_some_and(|letter| letter.len() == 1 && UNARY_TESTS.contains(letter)) {
            let sign = self.take(2).to_owned();
            let operand = self.required_word()?.into_unsplit();
            return Ok(Test::Unary(sign, operand));
        }
        let left = self.required_word()?.into_unsplit();
        let sign = BINARY_TESTS.into_iter().find(|sign| self.eat_keyword(sign)).or_else(|| self.eat_any(&["<", ">"]));
        Ok(match sign {
            None => Test::Unary("-n".to_owned(), left),
            Some(sign @ "=~") => Test::Binary(left, sign, self.regex()?),
            Some(sign) => Test::Binary(left, sign, self.required_word()?),
        })
    }

    fn simple(&mut self) -> ParseResult<Command> {
        let mut assignments = Vec::new();
        let mut words: Vec<Word> = Vec::new();
        let mut redirects = Vec::new();
        let start = self.rest.len();
        loop {
            if self.redirect(&mut redirects)? {
                continue;
            }
            let declares = |word: &Word| word.literal().is_some_and(|name| DECLARATIONS.contains(&&*name));
            if words.is_empty()
                && let Some(assignment) = self.assignment()?
            {
                assignments.push(assignment);
            } else if self.assignment_sign().is_some() && words.first().is_some_and(declares) {
                words.push(self.declaration()?);
            } else if !self.arguments(&mut words)? {
                break;
            }
        }
        if self.rest.len() == start || (assignments.is_empty() && words.is_empty() && redirects.is_empty()) {
            return self.unexpected();
        }
        Ok(Command { kind: Kind::Simple { assignments, words }, redirects })
    }

    /// The length of the `name=` or `name+=` ahead.
    pub fn assignment_sign(&self) -> Option<usize> {
        let name = name_length(self.rest);
        let sign = ["=", "+="].into_iter().find(|sign| name > 0 && self.rest[name..].starts_with(sign))?;
        Some(name + sign.len())
    }

    fn assignment(&mut self) -> ParseResult<Option<Assignment>> {
        let length = name_length(self.rest);
        let indexed = length > 0 && self.rest[length..].starts_with('[');
        if !indexed && self.assignment_sign().is_none() {
            return Ok(None);
        }
        let name = self.take(length).to_owned();
        let index = if self.eat("[") { Some(self.arithmetic_until("]")?) } else { None };
        let append = self.eat("+");
        self.expect("=")?;
        Ok(Some(Assignment { name, index, append, value: self.value()? }))
    }

    fn declaration(&mut self) -> ParseResult<Word> {
        let name = self.take(self.assignment_sign().unwrap_or(0)).to_owned();
        let mut word = self.value()?;
        word.pieces.insert(0, Piece::Bare(name));
        word.id = self.totals.next_id();
        Ok(word)
    }

    fn value(&mut self) -> ParseResult<Word> {
        if !self.eat("(") {
            return Ok(self.word_with_tildes(true)?.into_unsplit());
        }
        let mut elements = Vec::new();
        loop {
            self.skip_lines()?;
            if !self.arguments(&mut elements)? {
                break;
            }
        }
        self.expect(")")?;
        // Bash evaluates the subscript in `[i]=value`, twice.
        let has_subscript =
            |word: &Word| word.pieces.first().and_then(Piece::bare).is_some_and(|text| text.starts_with('['));
        if elements.iter().any(has_subscript) {
            return unreadable("an array has explicit subscripts");
        }
        if self.token().is_empty() { Ok(Word::of(vec![Piece::Array(elements)])) } else { self.unexpected() }
    }
}
