//! Programs that run another command.

use super::{
    Fact, Inline, Invocation, Role,
    commands::Lookup,
    shells::joined,
    state::{Flow, State},
    walker::{WalkResult, Walker},
};
use crate::{
    Operation,
    arg::Arg,
    paths::Directories,
    programs::{
        self,
        interpreters::KNOWN_SHELLS,
        list_contains,
        parsed_args::ParsedArgs,
        variables::GUARDED_WHEN_UNSET,
        wrappers::{self, Form, Kind, Wrapper},
    },
};

/// How many of a wrapper's arguments are tried as the start of its command, when its options are not understood.
const MAX_GUESSES: usize = 12;

impl Walker {
    /// Records the invocation and, if it is a wrapper's, what it runs.
    pub fn maybe_wrapper(&mut self, mut invocation: Invocation, mut state: State) -> WalkResult<Flow> {
        let Some((wrapper, start)) = wrapper_of(&invocation) else {
            self.record_command(invocation);
            return Ok(state.into());
        };
        let args = invocation.args.clone();
        let (options, first_operand) = ParsedArgs::of_options(&args, start, &wrapper.grammar);
        let mut command = (first_operand + wrapper.skipped_operands).min(args.len());
        let skipped = &args[first_operand.min(args.len())..command];
        let required = wrappers::required_operand(&args[start - 1].text);
        let runs_nothing = options.has(wrapper.runs_nothing)
            || (args.len() == start + 1 && options.has("--version --help"))
            || required.is_some_and(|word| !args[start..].iter().any(|arg| arg.could_be(word)));
        if runs_nothing {
            self.record_command(invocation);
            return Ok(state.into());
        }
        let is_understood = wrapper.kind != Kind::Opaque
            && options.is_certain()
            && !options.has(wrapper.grammar.commands)
            && !skipped.iter().any(Arg::is_many)
            && !args.get(command).is_some_and(|program| program.text.starts_with('-'));
        if !is_understood || wrapper.form == Form::Joined {
            if matches!(wrapper.kind, Kind::Transparent | Kind::Runner) {
                invocation.inline = invocation.inline.max(Inline::Maybe);
            }
            self.record_command(invocation);
            self.speculate_on_wrapper_args(&args[start..], &state)?;
            return Ok(state.into());
        }

        let mut inner = state.clone();
        self.apply_options(wrapper, &options, &mut inner)?;
        if start > 2 {
            // Options before a subcommand may choose another directory.
            inner.move_to(Directories::UNKNOWN);
        }
        while wrapper.form == Form::Variables
            && let Some(word) = args.get(command).filter(|word| !word.is_many())
            && let Some((name, _)) = word.text.split_once('=')
        {
            self.export(name, &word.after(name.len() + 1), &mut inner);
            command += 1;
        }
        let is_transparent = wrapper.kind == Kind::Transparent && programs::is_from_image(invocation.program());
        if is_transparent && (command < args.len() || wrapper.form == Form::Appended || args[0].is("exec")) {
            invocation.role = Role::Wrapper;
        }
        let first_fact = self.facts.len();
        let flow = self.record_wrapper(invocation, command, |walker| {
            walker.nested(|walker| walker.wrapped(wrapper, &options, &args[command..], inner))
        })?;
        self.record_unset(wrapper, &options, first_fact);
        if wrapper.form == Form::Builtin {
            // `builtin` fails for a name that is not a builtin, and `command` keeps a builtin's error from ending the
            // shell. So after a failure, the state may also be unchanged.
            state = state.merge(&flow.failed);
            return Ok(Flow { succeeded: flow.succeeded, failed: state });
        }
        Ok(state.into())
    }

    fn apply_options(&mut self, wrapper: &Wrapper, options: &ParsedArgs, state: &mut State) -> WalkResult<()> {
        for (list, operation) in [(wrapper.inputs, Operation::Read), (wrapper.grammar.outputs, Operation::Write)] {
            options.values(list).try_for_each(|file| self.open(operation, file, state))?;
        }
        if let Some(directory) = options.values(wrapper.directory).last() {
            state.move_to(Directories::of(directory.places(&state.cwd)));
        }
        if wrapper.kind != Kind::Transparent || options.has(wrapper.unsets) || options.has(wrapper.clears) {
            state.unexport();
        }
        Ok(())
    }

    /// Records the removal of a needed variable, as by `env -u PATH`, like an `unset`. Clearing the whole environment
    /// counts only if a shell is then run.
    fn record_unset(&mut self, wrapper: &Wrapper, options: &ParsedArgs, first_fact: usize) {
        let is_shell =
            |fact: &Fact| matches!(fact, Fact::Command(run) if list_contains(KNOWN_SHELLS, run.canonical_name()));
        let clears_for_shell = options.has(wrapper.clears) && self.facts[first_fact..].iter().any(is_shell);
        for name in GUARDED_WHEN_UNSET.split_ascii_whitespace() {
            if clears_for_shell || options.values(wrapper.unsets).any(|unset| unset.could_be(name)) {
                self.record(Fact::Variable { name: name.to_owned() });
            }
        }
    }

    fn wrapped(&mut self, wrapper: &Wrapper, options: &ParsedArgs, command: &[Arg], state: State) -> WalkResult<Flow> {
        if wrapper.kind == Kind::Launcher {
            self.speculate_on_command(command, &state)?;
            return Ok(state.into());
        }
        let python = |words: &[&str]| {
            words.iter().map(|word| Arg::known(*word)).chain(command.iter().cloned()).collect::<Vec<_>>()
        };
        let is_python_file = |file: &Arg| file.suffix().rsplit('.').next() == Some("py") && file.size() > 2;
        let program = command.first().map_or("", |program| program.text.as_str());
        if program.contains("://") || (wrapper.form == Form::Package && program.contains(['/', ':', '@'])) {
            self.undecidable_command(command, "the program would be fetched");
        }
        match wrapper.form {
            Form::Builtin => self.run(command, Lookup::Builtins, state),
            Form::Appended => self.xargs(options, command, state),
            Form::Python if options.has("-m --module") => self.run(&python(&["python", "-m"]), Lookup::Programs, state),
            Form::Python if command.first().is_some_and(is_python_file) => {
                self.run(&python(&["python"]), Lookup::Programs, state)
            }
            Form::Program | Form::Package | Form::Variables | Form::Joined | Form::Python => {
                self.run(command, Lookup::Programs, state)
            }
        }
    }

    /// Shows ask and deny rules each way in which the words could hold a command.
    fn speculate_on_wrapper_args(&mut self, words: &[Arg], state: &State) -> WalkResult<()> {
        // Guesses inside guesses would multiply.
        let most = if self.is_speculating() { 1 } else { MAX_GUESSES };
        let state = state.inherited();
        for start in (0..words.len()).filter(|index| !words[*index].text.starts_with('-')).take(most) {
            if words[start].text.contains([' ', ';', '|', '&', '\n']) {
                self.speculate_on_text(&joined(&words[start..]), &state)?;
            } else {
                self.speculate_on_command(&words[start..], &state)?;
            }
        }
        Ok(())
    }
}

/// The wrapper, and where its own arguments start.
fn wrapper_of(invocation: &Invocation) -> Option<(&'static Wrapper, usize)> {
    let canonical_name = invocation.canonical_name();
    if let Some(wrapper) = wrappers::find(canonical_name, "") {
        return Some((wrapper, 1));
    }
    // The wrapper may be a subcommand, as in `uv run`. That is the first operand that cannot be a flag's value, or any
    // before it.
    for operand in &invocation.parsed_args.operands {
        if let Some(subcommand) = invocation.args[operand.index].literal()
            && !subcommand.is_empty()
            && let Some(wrapper) = wrappers::find(canonical_name, subcommand)
        {
            return Some((wrapper, operand.index + 1));
        }
        if !operand.may_be_value {
            break;
        }
    }
    None
}
