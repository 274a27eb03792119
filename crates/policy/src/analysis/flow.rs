//! Lists, pipelines, branches, loops and functions.

use std::rc::Rc;

use super::{
    Invocation,
    state::{Content, Flow, Function, POSITIONAL, State},
    walker::{Input, WalkResult, Walker},
};
use crate::{
    arg::Arg,
    paths::Directories,
    programs::{builtins, list_contains},
    syntax::{AndOrList, Arm, Command, Connector, Kind, Pipeline, Script, Test, Word},
};

/// The most rounds, over all enclosing loops, that are walked one by one. For a longer loop, the variable gets a single
/// partly unknown value that stands for all of its values.
const MAX_UNROLLED: usize = 128;
/// The same for a loop over numbers, where "some number" loses little.
const MAX_UNROLLED_NUMBERS: usize = 8;
const ARITHMETIC_TESTS: &str = "-eq -ne -lt -le -gt -ge";

impl Walker {
    pub fn script(&mut self, script: &Script, state: State) -> WalkResult<Flow> {
        self.nested(|walker| {
            let mut flow = Flow::from(state);
            for item in &script.0 {
                let state = flow.merged();
                flow = if item.background {
                    walker.in_child_process(|walker| walker.item(item, state.clone()))?;
                    state.into()
                } else {
                    walker.item(item, state)?
                };
            }
            Ok(flow)
        })
    }

    fn item(&mut self, item: &AndOrList, state: State) -> WalkResult<Flow> {
        let mut flow = self.pipeline(&item.first, state)?;
        for (connector, pipeline) in &item.rest {
            flow = match connector {
                Connector::And => {
                    let next = self.pipeline(pipeline, flow.succeeded)?;
                    Flow { failed: flow.failed.merge(&next.failed), ..next }
                }
                Connector::Or => {
                    let next = self.pipeline(pipeline, flow.failed)?;
                    Flow { succeeded: flow.succeeded.merge(&next.succeeded), ..next }
                }
            };
        }
        Ok(flow)
    }

    fn pipeline(&mut self, pipeline: &Pipeline, state: State) -> WalkResult<Flow> {
        if let [command] = &pipeline.commands[..] {
            let flow = self.command(command, state)?;
            return Ok(if pipeline.negated { Flow { succeeded: flow.failed, failed: flow.succeeded } } else { flow });
        }
        for (index, command) in pipeline.commands.iter().enumerate() {
            self.in_child_process(|walker| {
                if index > 0 {
                    walker.input = Input::Unknown;
                }
                walker.command(command, state.clone())
            })?;
        }
        Ok(state.into())
    }

    fn command(&mut self, command: &Command, mut state: State) -> WalkResult<Flow> {
        self.charge_work(1 + state.size() / 4, 0)?;
        let outer_input = self.input.clone();
        // A simple command expands its words first, and so makes its redirections itself.
        if !matches!(command.kind, Kind::Simple { .. }) {
            self.redirects(&command.redirects, &mut state)?;
        }
        let mut flow = self.by_kind(command, &mut state)?;
        self.input = outer_input;
        if !command.redirects.is_empty() {
            // If a redirection fails, the command does not run at all.
            flow.failed = flow.failed.merge(&state);
        }
        Ok(flow)
    }

    fn by_kind(&mut self, Command { kind, redirects }: &Command, before: &mut State) -> WalkResult<Flow> {
        let mut state = before.clone();
        match kind {
            Kind::Simple { assignments, words } => return self.simple(assignments, words, redirects, before),
            Kind::Group(script) => return self.script(script, state),
            Kind::Subshell(script) => self.in_child_process(|walker| walker.script(script, state.clone()))?,
            Kind::If { branches, otherwise } => state = self.conditional(branches, otherwise.as_ref(), state)?,
            Kind::While { until, condition, body } => {
                state = self.repeat(state, |walker, state| {
                    let Flow { succeeded, failed } = walker.script(condition, state)?;
                    if *until {
                        Ok(walker.script(body, failed)?.merged().merge(&succeeded))
                    } else {
                        Ok(walker.script(body, succeeded)?.merged().merge(&failed))
                    }
                })?;
            }
            Kind::For { name, words, body } => state = self.for_loop(name, words, body, state)?,
            Kind::ArithmeticFor { start, condition, step, body } => {
                self.arithmetic_command(start, &mut state)?;
                state = self.repeat(state, |walker, mut state| {
                    walker.arithmetic(condition, &mut state)?;
                    let mut after = walker.script(body, state.clone())?.merged();
                    after = walker.with_jumps(after);
                    walker.arithmetic(step, &mut after)?;
                    Ok(after.merge(&state))
                })?;
            }
            Kind::Case { subject, arms } => state = self.case(subject, arms, state)?,
            Kind::Function { name, body } => self.define(name, Function(body.clone()), &mut state),
            Kind::Arithmetic(expression) => self.arithmetic_command(expression, &mut state)?,
            Kind::Test(tests) => self.tests(tests, &mut state)?,
        }
        Ok(state.into())
    }

    fn conditional(
        &mut self,
        branches: &[(Script, Script)],
        otherwise: Option<&Script>,
        mut state: State,
    ) -> WalkResult<State> {
        let mut ends = Vec::new();
        for (condition, body) in branches {
            let Flow { succeeded, failed } = self.script(condition, state)?;
            ends.push(self.script(body, succeeded)?.merged());
            state = failed;
        }
        if let Some(body) = otherwise {
            state = self.script(body, state)?.merged();
        }
        Ok(ends.iter().fold(state, |merged, end| merged.merge(end)))
    }

    fn case(&mut self, subject: &Word, arms: &[Arm], mut state: State) -> WalkResult<State> {
        self.one_word(subject, &mut state)?;
        let mut merged = state.clone();
        for Arm { patterns, body, end } in arms {
            for pattern in patterns {
                self.one_word(pattern, &mut state)?;
            }
            let after = self.script(body, state.clone())?.merged();
            merged = merged.merge(&state).merge(&after);
            if *end != ";;" {
                state = state.merge(&after);
            }
        }
        Ok(merged)
    }

    /// Merges in the states in which a `break`, `continue` or `return` may have jumped here.
    fn with_jumps(&self, state: State) -> State {
        match &self.jump_state {
            Some(jump_state) => state.merge(jump_state),
            None => state,
        }
    }

    /// Walks a loop or a function. Its jumps also count for the enclosing ones, as `break 2` does.
    fn catching_jumps(&mut self, walk: impl FnOnce(&mut Self) -> WalkResult<State>) -> WalkResult<State> {
        let outer = self.jump_state.take();
        let state = walk(self)?;
        if let Some(outer) = outer {
            self.jump_state = Some(self.with_jumps(outer));
        }
        Ok(state)
    }

    /// Walks `round` until the state stops changing. Each round can only make the state less certain, so this ends.
    fn repeat(&mut self, mut state: State, round: impl Fn(&mut Self, State) -> WalkResult<State>) -> WalkResult<State> {
        self.catching_jumps(|walker| {
            for count in 0.. {
                let after = round(walker, state.clone())?;
                let mut next = walker.with_jumps(state.merge(&after));
                if next.is_same(&state) {
                    break;
                }
                // A loop such as `while cd sub` reaches a new directory in every round, so stop tracking them.
                if count > 1 && (next.cwd != state.cwd || next.previous_dirs != state.previous_dirs) {
                    next.cwd = Directories::UNKNOWN;
                    next.previous_dirs = Directories::UNKNOWN;
                }
                state = next;
            }
            Ok(state)
        })
    }

    fn for_loop(&mut self, name: &str, words: &[Word], body: &Script, mut state: State) -> WalkResult<State> {
        let mut values = self.words(words, &mut state)?;
        let most = if values.iter().all(Arg::is_number) { MAX_UNROLLED_NUMBERS } else { MAX_UNROLLED };
        if values.is_empty() || values.len() > most.min(MAX_UNROLLED / self.unrolled_rounds) {
            let covering = values.iter().map(Arg::without_origin).reduce(|all, value| all.merge(&value));
            let covering = covering.filter(|value| value.gap.is_some()).unwrap_or_else(Arg::unknown);
            values = vec![covering.with_many(true)];
        }
        let outer_rounds = self.unrolled_rounds;
        self.unrolled_rounds *= values.len();
        let after = self.catching_jumps(|walker| {
            for value in &values {
                let round = |walker: &mut Self, mut state: State| {
                    walker.assign(name, Content::word(value), &mut state);
                    Ok(walker.script(body, state)?.merged())
                };
                state = if value.is_many() { walker.repeat(state, round)? } else { round(walker, state)? };
                state = walker.with_jumps(state);
            }
            Ok(state)
        });
        self.unrolled_rounds = outer_rounds;
        after
    }

    fn tests(&mut self, tests: &[Test], state: &mut State) -> WalkResult<()> {
        let mut args = vec![Arg::known("[[")];
        for test in tests {
            match test {
                Test::Punctuation(sign) => args.push(Arg::known(*sign)),
                Test::Unary(sign, word) => {
                    let operand = self.one_word(word, state)?;
                    if list_contains("-v -R", sign) {
                        self.variable_name(&operand);
                    }
                    args.extend([Arg::known(sign), operand]);
                }
                Test::Binary(left, sign, right) => {
                    let left = self.one_word(left, state)?;
                    let right = self.one_word(right, state)?;
                    if list_contains(ARITHMETIC_TESTS, sign) {
                        self.evaluate_word(&left, state)?;
                        self.evaluate_word(&right, state)?;
                    }
                    args.extend([left, Arg::known(*sign), right]);
                }
            }
        }
        args.push(Arg::known("]]"));
        self.record_command(Invocation::new(&args, &state.cwd));
        Ok(())
    }

    fn define(&mut self, name: &str, function: Function, state: &mut State) {
        if builtins::find(name).is_some() || name == "command_not_found_handle" {
            self.undecidable(format!("{name}()"), "a function replaces part of the shell");
        } else if state.has_trap {
            self.undecidable(format!("{name}()"), "a function is defined after a trap that could call it");
        }
        self.change_count += 1;
        Rc::make_mut(&mut state.functions).insert(name.to_owned(), Some(function.clone()));
        self.uncalled_functions.push((function, state.clone()));
    }

    pub fn call(&mut self, function: &Function, args: &[Arg], mut state: State) -> WalkResult<Flow> {
        if self.call_stack.iter().any(|(caller, _)| caller == function) {
            self.undecidable_command(args, "a function calls itself");
            return Ok(state.into());
        }
        self.charge_work(self.uncalled_functions.len(), 0)?;
        if !self.is_speculating() {
            self.uncalled_functions.retain(|(other, _)| other != function);
        }
        let positional = std::mem::replace(&mut state.variable(POSITIONAL).content, Content::list(&args[1..]));
        let mut state = self.run_function(function, state)?;
        state.variable(POSITIONAL).content = positional;
        Ok(state.into())
    }

    pub fn run_function(&mut self, function: &Function, state: State) -> WalkResult<State> {
        self.call_stack.push((function.clone(), Vec::new()));
        let mut state = self.catching_jumps(|walker| {
            let flow = walker.nested(|walker| walker.command(&function.0, state))?;
            Ok(walker.with_jumps(flow.merged()))
        })?;
        for name in self.call_stack.pop().into_iter().flat_map(|(_, locals)| locals) {
            let variable = state.variable(&name);
            variable.content = Content::Unknown;
            variable.exported = false;
        }
        Ok(state)
    }
}
