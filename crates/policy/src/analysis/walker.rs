//! The walk's own bookkeeping, and its bounds.

use std::rc::Rc;

use super::{
    Fact, Invocation, Role,
    facts::WrappedCommand,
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

pub type WalkResult<T> = Result<T, Problem>;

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
    /// Words to replace or leave out when the command is printed.
    pub rewrites: Rewrites,
    pub last_id: WordId,
    /// Whether the command uses a builtin or an option that a POSIX shell may lack.
    pub needs_bash: bool,
    /// Set inside `sh -c`, where the shell may not be bash.
    pub in_posix_shell: bool,
    pub input: Input,
    pub depth: usize,
    /// How many times the enclosing `for` loops walk the current command.
    pub unrolled_rounds: usize,
    /// The states at each `break`, `continue` and `return` so far, merged.
    pub jump_state: Option<State>,
    /// The functions being called, each with the variables it has made local.
    pub call_stack: Vec<(Function, Vec<String>)>,
    /// Functions that are defined but not called so far, each with the state at its definition.
    pub uncalled_functions: Vec<(Function, State)>,
    /// Text that `find` or `xargs` will replace in the arguments being walked.
    pub placeholders: Vec<String>,
    /// How many assignments and changes of directory have been seen.
    pub change_count: usize,
    pub descriptors: Descriptors,
    /// Set while walking a guess at what runs. Only commands are recorded then, and only for ask and deny rules.
    speculating: bool,
    work: usize,
}

/// Opening `/dev/stdout` opens whatever file is there anew, and so could write to one that was only allowed to be read.
#[derive(Default)]
pub struct Descriptors {
    /// A standard stream is opened by name, as in `> /dev/stdout`.
    pub reopened: bool,
    /// A redirection points an input descriptor at output, or the other way round, as in `1< file`.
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
            unrolled_rounds: 1,
            jump_state: None,
            call_stack: Vec::new(),
            uncalled_functions: Vec::new(),
            placeholders: Vec::new(),
            change_count: 0,
            descriptors: Descriptors::default(),
            speculating: false,
            work: 0,
        }
    }

    pub fn start(&mut self, request: &Request<'_>) -> WalkResult<State> {
        if !request.cwd.starts_with('/') || request.cwd.contains('\0') {
            return Err(Problem::Refused("its working directory is not an absolute path".to_owned()));
        }
        let mut state = State::new(Directories::exactly(request.cwd));
        state.variable(POSITIONAL).content = Content::list(&[]);
        let home = state.variable("HOME");
        home.content = Content::word(&Arg::known(HOME));
        home.exported = true;
        for (name, value) in request.env {
            if name.is_empty() || name.contains(['=', '\0']) || value.contains('\0') {
                return Err(Problem::Refused(format!("the variable {name:?} has an impossible name or value")));
            }
            self.charge_work(1, name.len() + value.len())?;
            self.export(name, &Arg::known(value), &mut state);
        }
        Ok(state)
    }

    /// Walks the functions that were never called, and makes the checks that need the whole script.
    pub fn finish(&mut self) -> WalkResult<()> {
        while let Some((function, mut state)) = self.uncalled_functions.pop() {
            state.variable(POSITIONAL).content = Content::Unknown;
            self.run_function(&function, state)?;
        }
        if self.descriptors.reopened && self.descriptors.crossed {
            self.undecidable("/dev/std*", "it reopens a standard stream that may be a file opened the other way");
        }
        Ok(())
    }

    /// Counts work against `MAX_WORK`, and refuses the request once that is used up.
    pub fn charge_work(&mut self, units: usize, bytes: usize) -> WalkResult<()> {
        self.work += units + bytes / BYTES_PER_UNIT;
        if self.work > MAX_WORK {
            return Err(Problem::Refused("following its words, loops and functions would take too long".to_owned()));
        }
        Ok(())
    }

    /// Every recursive path in the walk passes through here.
    pub fn nested<T>(&mut self, walk: impl FnOnce(&mut Self) -> WalkResult<T>) -> WalkResult<T> {
        if self.depth > MAX_DEPTH {
            return Err(Problem::too_deep());
        }
        self.depth += 1;
        let result = walk(self);
        self.depth -= 1;
        result
    }

    /// Walks what runs in another process. Its jumps, assignments and redirections do not affect this shell.
    pub fn in_child_process<T>(&mut self, walk: impl FnOnce(&mut Self) -> WalkResult<T>) -> WalkResult<()> {
        let outer_jump_state = self.jump_state.take();
        let outer_changes = self.change_count;
        let outer_input = self.input.clone();
        walk(self)?;
        self.jump_state = outer_jump_state;
        self.change_count = outer_changes;
        self.input = outer_input;
        Ok(())
    }

    /// Walks a guess at what runs, so that ask and deny rules can see it.
    pub fn speculate<T>(&mut self, walk: impl FnOnce(&mut Self) -> WalkResult<T>) -> WalkResult<()> {
        let was_speculating = std::mem::replace(&mut self.speculating, true);
        let outer_needs_bash = self.needs_bash;
        let uncalled_count = self.uncalled_functions.len();
        self.in_child_process(walk)?;
        self.speculating = was_speculating;
        self.needs_bash = outer_needs_bash;
        self.uncalled_functions.truncate(uncalled_count);
        Ok(())
    }

    pub fn is_speculating(&self) -> bool {
        self.speculating
    }

    pub fn record(&mut self, fact: Fact) {
        if !self.speculating {
            self.facts.push(fact);
        }
    }

    /// Records a command, and returns the index of its fact.
    pub fn record_command(&mut self, mut invocation: Invocation) -> usize {
        if self.speculating {
            invocation.role = Role::Alias;
        }
        self.facts.push(Fact::Command(invocation));
        self.facts.len() - 1
    }

    /// Records a wrapper, whose command starts at argument `start`, and then what `walk` finds that it runs.
    pub fn record_wrapper<T>(
        &mut self,
        invocation: Invocation,
        start: usize,
        walk: impl FnOnce(&mut Self) -> WalkResult<T>,
    ) -> WalkResult<T> {
        let index = self.record_command(invocation);
        let result = walk(self)?;
        let fact_count = self.facts.len() - index - 1;
        if let Some(Fact::Command(wrapper)) = self.facts.get_mut(index) {
            wrapper.wrapped = Some(WrappedCommand { first_arg: start, fact_count });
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
