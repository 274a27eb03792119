//! Programs that run another command.

use super::{
    Fact, Inline, Invocation, Need,
    commands::Lookup,
    shells::joined,
    state::{Flow, State},
    walker::{Walk, Walker},
};
use crate::{
    Operation,
    arg::Arg,
    paths::Directories,
    programs::{
        self,
        interpreters::KNOWN_SHELLS,
        listed,
        reading::Reading,
        variables::NEEDED,
        wrappers::{self, Form, Kind, Wrapper},
    },
};

/// How many of a wrapper's arguments are tried as the start of its command, when its options are not understood.
const MAX_GUESSES: usize = 12;

impl Walker {
    /// Records the invocation and, if it is a wrapper's, what it runs.
    pub fn maybe_wrapper(&mut self, mut invocation: Invocation, mut state: State) -> Walk<Flow> {
        let Some((wrapper, start)) = wrapper_of(&invocation) else {
            self.invoke(invocation);
            return Ok(state.into());
        };
        let args = invocation.args.clone();
        let (options, first_operand) = Reading::of_options(&args, start, &wrapper.grammar);
        let mut command = (first_operand + wrapper.skips).min(args.len());
        let skipped = &args[first_operand.min(args.len())..command];
        let required = wrappers::required_operand(&args[start - 1].text);
        let runs_nothing = options.has(wrapper.inert)
            || (args.len() == start + 1 && options.has("--version --help"))
            || required.is_some_and(|word| !args[start..].iter().any(|arg| arg.could_be(word)));
        if runs_nothing {
            self.invoke(invocation);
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
            self.invoke(invocation);
            self.guess(&args[start..], &state)?;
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
            invocation.need = Need::Wrapper;
        }
        let first_fact = self.facts.len();
        let flow = self.invoke_around(invocation, command, |walker| {
            walker.nested(|walker| walker.wrapped(wrapper, &options, &args[command..], inner))
        })?;
        self.record_unset(wrapper, &options, first_fact);
        if wrapper.form == Form::Builtin {
            // `builtin` fails for a name that is none, and `command` keeps a builtin from ending the shell.
            state = state.either(&flow.failed);
            return Ok(Flow { succeeded: flow.succeeded, failed: state });
        }
        Ok(state.into())
    }

    fn apply_options(&mut self, wrapper: &Wrapper, options: &Reading, state: &mut State) -> Walk<()> {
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

    /// Taking away a needed variable counts as `unset` does. An empty environment misleads only a shell.
    fn record_unset(&mut self, wrapper: &Wrapper, options: &Reading, first_fact: usize) {
        let is_shell = |fact: &Fact| matches!(fact, Fact::Command(run) if listed(KNOWN_SHELLS, run.family()));
        let clears_for_shell = options.has(wrapper.clears) && self.facts[first_fact..].iter().any(is_shell);
        for name in NEEDED.split_ascii_whitespace() {
            if clears_for_shell || options.values(wrapper.unsets).any(|unset| unset.could_be(name)) {
                self.record(Fact::Variable { name: name.to_owned() });
            }
        }
    }

    fn wrapped(&mut self, wrapper: &Wrapper, options: &Reading, command: &[Arg], state: State) -> Walk<Flow> {
        if wrapper.kind == Kind::Launcher {
            self.glance_at(command, &state)?;
            return Ok(state.into());
        }
        let python = |words: &[&str]| {
            words.iter().map(|word| Arg::known(*word)).chain(command.iter().cloned()).collect::<Vec<_>>()
        };
        let program = command.first().map_or("", |program| program.text.as_str());
        if program.contains("://") || (wrapper.form == Form::Package && program.contains(['/', ':', '@'])) {
            self.undecidable_command(command, "the program would be fetched");
        }
        match wrapper.form {
            Form::Builtin => self.run(command, Lookup::Builtins, state),
            Form::Appended => self.xargs(options, command, state),
            Form::Python if options.has("-m --module") => self.run(&python(&["python", "-m"]), Lookup::Programs, state),
            Form::Python
                if command
                    .first()
                    .is_some_and(|file| file.suffix().rsplit('.').next() == Some("py") && file.size() > 2) =>
            {
                self.run(&python(&["python"]), Lookup::Programs, state)
            }
            Form::Program | Form::Package | Form::Variables | Form::Joined | Form::Python => {
                self.run(command, Lookup::Programs, state)
            }
        }
    }

    /// Shows ask and deny rules each way in which the words could hold a command.
    fn guess(&mut self, words: &[Arg], state: &State) -> Walk<()> {
        // Guesses inside guesses would multiply.
        let most = if self.is_glancing() { 1 } else { MAX_GUESSES };
        let state = state.inherited();
        for start in (0..words.len()).filter(|index| !words[*index].text.starts_with('-')).take(most) {
            if words[start].text.contains([' ', ';', '|', '&', '\n']) {
                self.glance_at_text(&joined(&words[start..]), &state)?;
            } else {
                self.glance_at(&words[start..], &state)?;
            }
        }
        Ok(())
    }
}

/// The wrapper, and where its own arguments start.
fn wrapper_of(invocation: &Invocation) -> Option<(&'static Wrapper, usize)> {
    let family = invocation.family();
    wrappers::find(family, "").map(|wrapper| (wrapper, 1)).or_else(|| {
        let operands = &invocation.reading.operands;
        let candidates =
            operands.iter().position(|operand| !operand.may_be_value).map_or(operands.len(), |last| last + 1);
        operands[..candidates].iter().find_map(|operand| {
            let subcommand = invocation.args[operand.index].literal().filter(|name| !name.is_empty())?;
            Some((wrappers::find(family, subcommand)?, operand.index + 1))
        })
    })
}
