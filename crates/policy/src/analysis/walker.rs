//! The walk's own bookkeeping, and its bounds.

use std::rc::Rc;

use super::{
    Fact, Invocation, Need,
    state::{Content, Function, POSITIONAL, State},
};
use crate::{
    HOME, Request, Stdin,
    arg::{self, Arg},
    paths::Directories,
    syntax::{MAX_COMMAND_BYTES, MAX_DEPTH, Problem, Rewrites, WordId},
};

/// Loops and functions multiply the text, so the walk has a budget. A unit is about one word.
const MAX_WORK: usize = 200_000;
const BYTES_PER_UNIT: usize = 32;

pub type Walk<T> = Result<T, Problem>;

/// What a command finds on its stdin.
#[derive(Clone)]
pub enum Input {
    /// Nothing, or a terminal, which has a permission of its own.
    Nothing,
    Text(Rc<str>),
    Unknown,
}

pub struct Walker {
    pub facts: Vec<Fact>,
    pub rewrites: Rewrites,
    pub last_id: WordId,
    pub needs_bash: bool,
    /// Set inside `sh -c`, where the shell may not be bash.
    pub in_posix_shell: bool,
    pub input: Input,
    pub depth: usize,
    /// How many times the enclosing `for` loops walk the current command.
    pub rounds: usize,
    /// The states at each `break`, `continue` and `return` so far, merged.
    pub jumped: Option<State>,
    /// The functions being called, each with the variables it has made local.
    pub calls: Vec<(Function, Vec<String>)>,
    pub uncalled: Vec<(Function, State)>,
    /// Text that `find` or `xargs` will replace in the arguments being walked.
    pub placeholders: Vec<String>,
    /// How many assignments and changes of directory have been seen.
    pub changes: usize,
    pub descriptors: Descriptors,
    /// Set while looking into text that is not what runs, where only commands matter, and only as aliases.
    glancing: bool,
    work: usize,
}

/// Opening `/dev/stdout` opens whatever file is there anew, and so could write to one that was only allowed to be read.
#[derive(Default)]
pub struct Descriptors {
    pub reopened: bool,
    pub crossed: bool,
}

impl Walker {
    pub fn new(stdin: Stdin<'_>) -> Self {
        let (input, fact) = match stdin {
            Stdin::None | Stdin::Bytes([]) => (Input::Nothing, None),
            Stdin::Terminal => (Input::Nothing, Some(Fact::Terminal)),
            Stdin::Stream => (Input::Unknown, Some(Fact::StreamedStdin)),
            Stdin::Bytes(bytes) if bytes.len() > MAX_COMMAND_BYTES => (Input::Unknown, None),
            Stdin::Bytes(bytes) => {
                (str::from_utf8(bytes).map_or(Input::Unknown, |text| Input::Text(text.into())), None)
            }
        };
        Self {
            facts: fact.into_iter().collect(),
            rewrites: Rewrites::new(),
            last_id: WordId::default(),
            needs_bash: false,
            in_posix_shell: false,
            input,
            depth: 0,
            rounds: 1,
            jumped: None,
            calls: Vec::new(),
            uncalled: Vec::new(),
            placeholders: Vec::new(),
            changes: 0,
            descriptors: Descriptors::default(),
            glancing: false,
            work: 0,
        }
    }

    pub fn start(&mut self, request: &Request<'_>) -> Walk<State> {
        if !request.cwd.starts_with('/') || request.cwd.contains('\0') {
            return Err(Problem::Refused("its working directory is not an absolute path".to_owned()));
        }
        let mut state = State::new(Directories::exactly(request.cwd));
        state.variable(POSITIONAL).content = Content::list(&[]);
        let home = state.variable("HOME");
        (home.content, home.exported) = (Content::word(&Arg::known(HOME)), true);
        for (name, value) in request.env {
            if name.is_empty() || name.contains(['=', '\0']) || value.contains('\0') {
                return Err(Problem::Refused(format!("the variable {name:?} has an impossible name or value")));
            }
            self.spend(1, name.len() + value.len())?;
            self.export(name, &Arg::known(value), &mut state);
        }
        Ok(state)
    }

    pub fn finish(&mut self) -> Walk<()> {
        while let Some((function, mut state)) = self.uncalled.pop() {
            state.variable(POSITIONAL).content = Content::Unknown;
            self.run_function(&function, state)?;
        }
        if self.descriptors.reopened && self.descriptors.crossed {
            self.undecidable("/dev/std*", "it reopens a standard stream that may be a file opened the other way");
        }
        Ok(())
    }

    pub fn spend(&mut self, units: usize, bytes: usize) -> Walk<()> {
        self.work += units + bytes / BYTES_PER_UNIT;
        if self.work > MAX_WORK {
            return Err(Problem::Refused("following its words, loops and functions would take too long".to_owned()));
        }
        Ok(())
    }

    /// Every recursive path in the walk passes through here.
    pub fn nested<T>(&mut self, walk: impl FnOnce(&mut Self) -> Walk<T>) -> Walk<T> {
        if self.depth > MAX_DEPTH {
            return Err(Problem::too_deep());
        }
        self.depth += 1;
        let result = walk(self);
        self.depth -= 1;
        result
    }

    /// Walks what runs in another process, which cannot break this one's loops.
    pub fn apart<T>(&mut self, walk: impl FnOnce(&mut Self) -> Walk<T>) -> Walk<()> {
        let outer = (self.jumped.take(), self.changes, self.input.clone());
        walk(self)?;
        (self.jumped, self.changes, self.input) = outer;
        Ok(())
    }

    /// Walks a guess at what runs, so that ask and deny rules can see it.
    pub fn glance<T>(&mut self, walk: impl FnOnce(&mut Self) -> Walk<T>) -> Walk<()> {
        let outer = (std::mem::replace(&mut self.glancing, true), self.needs_bash, self.uncalled.len());
        self.apart(walk)?;
        (self.glancing, self.needs_bash) = (outer.0, outer.1);
        self.uncalled.truncate(outer.2);
        Ok(())
    }

    pub fn is_glancing(&self) -> bool {
        self.glancing
    }

    pub fn record(&mut self, fact: Fact) {
        if !self.glancing {
            self.facts.push(fact);
        }
    }

    /// Returns the index of the fact.
    pub fn invoke(&mut self, mut invocation: Invocation) -> usize {
        if self.glancing {
            invocation.need = Need::Alias;
        }
        self.facts.push(Fact::Command(invocation));
        self.facts.len() - 1
    }

    /// Records a wrapper, whose command starts at argument `start`, and then what `walk` finds that it runs.
    pub fn invoke_around<T>(
        &mut self,
        invocation: Invocation,
        start: usize,
        walk: impl FnOnce(&mut Self) -> Walk<T>,
    ) -> Walk<T> {
        let index = self.invoke(invocation);
        let result = walk(self)?;
        let inner_facts = self.facts.len() - index - 1;
        if let Some(Fact::Command(wrapper)) = self.facts.get_mut(index) {
            wrapper.runs = Some((start, inner_facts));
        }
        Ok(result)
    }

    pub fn undecidable(&mut self, text: impl Into<String>, why: impl Into<String>) {
        self.record(Fact::Undecidable { text: text.into(), why: why.into() });
    }

    pub fn undecidable_command(&mut self, args: &[Arg], why: &str) {
        self.undecidable(arg::show(args), why);
    }

    pub fn has_input(&self, state: &State) -> bool {
        state.stdin_replaced || !matches!(self.input, Input::Nothing)
    }
}
