//! Lists, pipelines, branches, loops and functions.

use std::rc::Rc;

use super::{
    Invocation,
    state::{Content, Flow, Function, POSITIONAL, State},
    walker::{Input, Walk, Walker},
};
use crate::{
    arg::Arg,
    paths::Directories,
    programs::{builtins, listed},
    syntax::{Arm, Command, Connector, Item, Kind, Pipeline, Script, Test, Word},
};

/// The most rounds, over all enclosing loops, that are followed one by one. A longer loop is followed for one word that
/// covers all of its own.
const MAX_UNROLLED: usize = 128;
/// Covering numbers loses little, so it starts sooner.
const MAX_UNROLLED_NUMBERS: usize = 8;
const ARITHMETIC_TESTS: &str = "-eq -ne -lt -le -gt -ge";

impl Walker {
    pub fn script(&mut self, script: &Script, state: State) -> Walk<Flow> {
        self.nested(|walker| {
            let mut flow = Flow::from(state);
            for item in &script.0 {
                let state = flow.merged();
                flow = if item.background {
                    walker.apart(|walker| walker.item(item, state.clone()))?;
                    state.into()
                } else {
                    walker.item(item, state)?
                };
            }
            Ok(flow)
        })
    }

    fn item(&mut self, item: &Item, state: State) -> Walk<Flow> {
        let mut flow = self.pipeline(&item.first, state)?;
        for (connector, pipeline) in &item.rest {
            flow = match connector {
                Connector::And => {
                    let next = self.pipeline(pipeline, flow.succeeded)?;
                    Flow { failed: flow.failed.either(&next.failed), ..next }
                }
                Connector::Or => {
                    let next = self.pipeline(pipeline, flow.failed)?;
                    Flow { succeeded: flow.succeeded.either(&next.succeeded), ..next }
                }
            };
        }
        Ok(flow)
    }

    fn pipeline(&mut self, pipeline: &Pipeline, state: State) -> Walk<Flow> {
        if let [command] = &pipeline.commands[..] {
            let flow = self.command(command, state)?;
            return Ok(if pipeline.negated { Flow { succeeded: flow.failed, failed: flow.succeeded } } else { flow });
        }
        for (index, command) in pipeline.commands.iter().enumerate() {
            self.apart(|walker| {
                if index > 0 {
                    walker.input = Input::Unknown;
                }
                walker.command(command, state.clone())
            })?;
        }
        Ok(state.into())
    }

    fn command(&mut self, command: &Command, mut state: State) -> Walk<Flow> {
        self.spend(1 + state.size() / 4, 0)?;
        let outer_input = self.input.clone();
        // A simple command expands its words first, and so makes its redirections itself.
        if !matches!(command.kind, Kind::Simple { .. }) {
            self.redirects(&command.redirects, &mut state)?;
        }
        let mut flow = self.by_kind(command, &mut state)?;
        self.input = outer_input;
        if !command.redirects.is_empty() {
            // If a redirection fails, the command does not run at all.
            flow.failed = flow.failed.either(&state);
        }
        Ok(flow)
    }

    fn by_kind(&mut self, Command { kind, redirects }: &Command, before: &mut State) -> Walk<Flow> {
        let mut state = before.clone();
        match kind {
            Kind::Simple { assignments, words } => return self.simple(assignments, words, redirects, before),
            Kind::Group(script) => return self.script(script, state),
            Kind::Subshell(script) => self.apart(|walker| walker.script(script, state.clone()))?,
            Kind::If { branches, otherwise } => state = self.conditional(branches, otherwise.as_ref(), state)?,
            Kind::While { until, condition, body } => {
                state = self.repeat(state, |walker, state| {
                    let Flow { succeeded, failed } = walker.script(condition, state)?;
                    let (entered, left) = if *until { (failed, succeeded) } else { (succeeded, failed) };
                    Ok(walker.script(body, entered)?.merged().either(&left))
                })?;
            }
            Kind::For { name, words, body } => state = self.for_loop(name, words, body, state)?,
            Kind::Count { start, condition, step, body } => {
                self.arithmetic_command(start, &mut state)?;
                state = self.repeat(state, |walker, mut state| {
                    walker.arithmetic(condition, &mut state)?;
                    let mut after = walker.script(body, state.clone())?.merged();
                    after = walker.with_jumps(after);
                    walker.arithmetic(step, &mut after)?;
                    Ok(after.either(&state))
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
    ) -> Walk<State> {
        let mut ends = Vec::new();
        for (condition, body) in branches {
            let Flow { succeeded, failed } = self.script(condition, state)?;
            ends.push(self.script(body, succeeded)?.merged());
            state = failed;
        }
        if let Some(body) = otherwise {
            state = self.script(body, state)?.merged();
        }
        Ok(ends.iter().fold(state, |merged, end| merged.either(end)))
    }

    fn case(&mut self, subject: &Word, arms: &[Arm], mut state: State) -> Walk<State> {
        self.one_word(subject, &mut state)?;
        let mut merged = state.clone();
        for Arm { patterns, body, end } in arms {
            for pattern in patterns {
                self.one_word(pattern, &mut state)?;
            }
            let after = self.script(body, state.clone())?.merged();
            merged = merged.either(&state).either(&after);
            if *end != ";;" {
                state = state.either(&after);
            }
        }
        Ok(merged)
    }

    fn with_jumps(&self, state: State) -> State {
        self.jumped.as_ref().map(|jumped| state.either(jumped)).unwrap_or(state)
    }

    /// Walks a loop or a function. Its jumps also count for the enclosing ones, as `break 2` does.
    fn catching_jumps(&mut self, walk: impl FnOnce(&mut Self) -> Walk<State>) -> Walk<State> {
        let outer = self.jumped.take();
        let state = walk(self)?;
        self.jumped = outer.map(|outer| self.with_jumps(outer)).or(self.jumped.take());
        Ok(state)
    }

    /// Walks `round` until another would teach nothing new. Each round can only make the state less certain.
    fn repeat(&mut self, mut state: State, round: impl Fn(&mut Self, State) -> Walk<State>) -> Walk<State> {
        self.catching_jumps(|walker| {
            for count in 0.. {
                let after = round(walker, state.clone())?;
                let mut next = walker.with_jumps(state.either(&after));
                if next.is_same(&state) {
                    break;
                }
                if count > 1 && (next.cwd != state.cwd || next.earlier != state.earlier) {
                    (next.cwd, next.earlier) = (Directories::UNKNOWN, Directories::UNKNOWN);
                }
                state = next;
            }
            Ok(state)
        })
    }

    fn for_loop(&mut self, name: &str, words: &[Word], body: &Script, mut state: State) -> Walk<State> {
        let mut values = self.words(words, &mut state)?;
        let most = if values.iter().all(Arg::is_number) { MAX_UNROLLED_NUMBERS } else { MAX_UNROLLED };
        if values.is_empty() || values.len() > most.min(MAX_UNROLLED / self.rounds) {
            let covering = values.iter().map(Arg::without_origin).reduce(|all, value| all.either(&value));
            let covering = covering.filter(|value| value.gap.is_some()).unwrap_or_else(Arg::unknown);
            values = vec![covering.with_many(true)];
        }
        let outer_rounds = self.rounds;
        self.rounds *= values.len();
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
        self.rounds = outer_rounds;
        after
    }

    fn tests(&mut self, tests: &[Test], state: &mut State) -> Walk<()> {
        let mut args = vec![Arg::known("[[")];
        for test in tests {
            match test {
                Test::Punctuation(sign) => args.push(Arg::known(*sign)),
                Test::Unary(sign, word) => {
                    let operand = self.one_word(word, state)?;
                    if listed("-v -R", sign) {
                        self.variable_name(&operand);
                    }
                    args.extend([Arg::known(sign), operand]);
                }
                Test::Binary(left, sign, right) => {
                    let sides = [self.one_word(left, state)?, self.one_word(right, state)?];
                    for side in sides.iter().filter(|_| listed(ARITHMETIC_TESTS, sign)) {
                        self.evaluate_word(side, state)?;
                    }
                    let [left, right] = sides;
                    args.extend([left, Arg::known(*sign), right]);
                }
            }
        }
        args.push(Arg::known("]]"));
        self.invoke(Invocation::new(&args, &state.cwd));
        Ok(())
    }

    fn define(&mut self, name: &str, function: Function, state: &mut State) {
        if builtins::find(name).is_some() || name == "command_not_found_handle" {
            self.undecidable(format!("{name}()"), "a function replaces part of the shell");
        } else if state.has_trap {
            self.undecidable(format!("{name}()"), "a function is defined after a trap that could call it");
        }
        self.changes += 1;
        Rc::make_mut(&mut state.functions).insert(name.to_owned(), Some(function.clone()));
        self.uncalled.push((function, state.clone()));
    }

    pub fn call(&mut self, function: &Function, args: &[Arg], mut state: State) -> Walk<Flow> {
        if self.calls.iter().any(|(caller, _)| caller == function) {
            self.undecidable_command(args, "a function calls itself");
            return Ok(state.into());
        }
        self.spend(self.uncalled.len(), 0)?;
        if !self.is_glancing() {
            self.uncalled.retain(|(other, _)| other != function);
        }
        let positional = std::mem::replace(&mut state.variable(POSITIONAL).content, Content::list(&args[1..]));
        let mut state = self.run_function(function, state)?;
        state.variable(POSITIONAL).content = positional;
        Ok(state.into())
    }

    pub fn run_function(&mut self, function: &Function, state: State) -> Walk<State> {
        self.calls.push((function.clone(), Vec::new()));
        let mut state = self.catching_jumps(|walker| {
            let flow = walker.nested(|walker| walker.command(&function.0, state))?;
            Ok(walker.with_jumps(flow.merged()))
        })?;
        for name in self.calls.pop().into_iter().flat_map(|(_, locals)| locals) {
            let variable = state.variable(&name);
            (variable.content, variable.exported) = (Content::Unknown, false);
        }
        Ok(state)
    }
}
