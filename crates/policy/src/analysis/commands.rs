//! Simple commands: finding out what a name runs.

use super::{
    Invocation,
    state::{Flow, State},
    walker::{WalkResult, Walker},
};
use crate::{
    Operation,
    arg::Arg,
    paths::{Directories, base_name},
    programs::{
        builtins,
        grammars::{self, Operands},
        interpreters::{KNOWN_SHELLS, OTHER_SHELLS},
        list_contains,
        wrappers::SELECTORS,
    },
    syntax::{Assignment, Redirect, Word},
    wildcard,
};

/// What matching a command against the rules costs, compared with reading a word.
const UNITS_PER_COMMAND: usize = 16;
const MAX_FLAGS_IN_WORD: usize = 128;

/// Where the search for a command's name starts. It goes on through the later variants, as in a shell.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Lookup {
    Functions,
    Builtins,
    Programs,
}

impl Walker {
    /// Walks a simple command. Leaves in `state` what holds if a redirection fails and the command does not run.
    pub fn simple(
        &mut self,
        assignments: &[Assignment],
        words: &[Word],
        redirects: &[Redirect],
        state: &mut State,
    ) -> WalkResult<Flow> {
        let args = self.words(words, state)?;
        let is = |name| args.first().is_some_and(|program| program.is(name));
        let mut assigned = state.clone();
        let mut has_assigned = false;
        for assignment in assignments {
            // `IFS=, read` splits one line and nothing else.
            if is("read") && assignment.name == "IFS" && assignment.index.is_none() {
                self.one_word(&assignment.value, &mut assigned)?;
            } else {
                self.assignment(assignment, &mut assigned)?;
                assigned.variable(&assignment.name).exported |= !args.is_empty();
            }
            has_assigned = true;
        }
        if has_assigned {
            // Shells differ on whether redirections see the assignments.
            *state = state.merge(&assigned);
        }
        let change_count = self.change_count;
        self.redirects(redirects, state)?;
        if self.change_count != change_count {
            assigned = assigned.merge(state);
        }
        if args.is_empty() {
            return Ok(assigned.into());
        }
        assigned.stdin_replaced |= args.iter().any(|arg| arg.is("exec")) && redirects.iter().any(|r| r.descriptor == 0);
        let flow = self.run(&args, Lookup::Functions, assigned)?;
        // Assignments before a command outlast it for some builtins and in some shells, so both outcomes are kept.
        Ok(if has_assigned { flow.merge(&state.clone().into()) } else { flow })
    }

    /// Walks a command whose words are expanded: a function, a builtin or a program.
    pub fn run(&mut self, args: &[Arg], lookup: Lookup, state: State) -> WalkResult<Flow> {
        // Each letter of a cluster is a flag for rules to look at.
        let flag_count = |arg: &Arg| {
            if arg.text.starts_with(['-', '+']) && !arg.text.starts_with("--") {
                arg.text.len().min(MAX_FLAGS_IN_WORD)
            } else {
                0
            }
        };
        let word_units: usize = args.iter().map(|arg| 1 + flag_count(arg)).sum();
        let bytes = args.iter().map(|arg| arg.size() + state.cwd.size()).sum();
        self.charge_work(UNITS_PER_COMMAND + word_units, bytes)?;
        let Some(first) = args.first() else { return Ok(state.into()) };
        let Some(program) = first.literal() else {
            self.undecidable_command(args, "the program's name is not known until it runs");
            if first.suffix().contains('/') {
                let by_name = [&[Arg::known(base_name(first.suffix()))], &args[1..]].concat();
                self.speculate_on_command(&by_name, &state)?;
            }
            return Ok(state.into());
        };
        if first.origin.is_none() && args.iter().any(|arg| arg.origin.is_some()) {
            // The program came from an expansion, so the next round of a loop may give the same words to another
            // program. Dropping their origin keeps them from being rewritten for this one.
            let args: Vec<_> = args.iter().map(Arg::without_origin).collect();
            return self.run(&args, lookup, state);
        }
        if lookup == Lookup::Functions {
            match state.functions.get(program).cloned() {
                Some(Some(function)) => return self.call(&function, args, state),
                Some(None) => self.undecidable_command(args, "the name may or may not be a function"),
                None => {}
            }
        }
        if lookup != Lookup::Programs
            && let Some(builtin) = builtins::find(program)
        {
            return self.builtin(builtin, args, state);
        }
        self.in_child_process(|walker| walker.program(args, &state))?;
        Ok(state.into())
    }

    /// Walks a command that may be what really runs, for ask and deny rules only.
    pub fn speculate_on_command(&mut self, args: &[Arg], state: &State) -> WalkResult<()> {
        let args: Vec<_> = args.iter().map(Arg::without_origin).collect();
        self.speculate(|walker| walker.nested(|walker| walker.run(&args, Lookup::Programs, state.clone())))
    }

    fn program(&mut self, args: &[Arg], state: &State) -> WalkResult<()> {
        let mut invocation = Invocation::new(args, &state.cwd);
        let canonical_name = crate::programs::canonical_name(&args[0].text);
        if list_contains(KNOWN_SHELLS, canonical_name) || list_contains(OTHER_SHELLS, canonical_name) {
            return self.shell(invocation, state);
        }
        if let Some(subcommand) = canonical_name.strip_prefix("git-") {
            let as_subcommand = [&[Arg::known("git"), Arg::known(subcommand)], &args[1..]].concat();
            self.speculate_on_command(&as_subcommand, state)?;
        }
        // A rule against `cargo publish` must also see `cargo +nightly publish`.
        for (_, first, count) in SELECTORS.iter().filter(|(program, ..)| *program == canonical_name) {
            let selector = invocation.parsed_args.operands.first().map(|operand| operand.index);
            if let Some(index) = selector.filter(|index| wildcard::matches(first, &args[*index].text)) {
                let without_selector = [&args[..index], args.get(index + count..).unwrap_or_default()].concat();
                self.speculate_on_command(&without_selector, state)?;
            }
        }
        self.record_output_files(&mut invocation, state)?;
        self.detect_inline_code(&mut invocation, state)?;
        if grammars::find(canonical_name, "").operands == Operands::Expression {
            return self.find(invocation, state);
        }
        self.maybe_wrapper(invocation, state.clone()).map(drop)
    }

    /// Records the files that the program is told to write, as by `tee` or `sort -o`, for the file rules to judge.
    fn record_output_files(&mut self, invocation: &mut Invocation, state: &State) -> WalkResult<()> {
        let flags = &invocation.parsed_args.flags;
        invocation.opens_unnamed_files |= flags.iter().any(|flag| flag.abbreviates(flag.grammar.indirect));
        let outputs = flags.iter().filter(|flag| flag.abbreviates(flag.grammar.outputs));
        let mut outputs: Vec<_> =
            outputs.filter_map(|flag| flag.value_or_next_word(&invocation.args).cloned()).collect();
        let kind = grammars::find(invocation.canonical_name(), "").operands;
        let written = |(index, operand): (usize, &Arg)| match kind {
            Operands::Outputs => Some(operand.clone()),
            Operands::InputThenOutput => (index > 0 || operand.is_many()).then(|| operand.clone()),
            Operands::Settings { output } => operand.text.starts_with(output).then(|| operand.after(output.len())),
            Operands::Unknown
            | Operands::Paths
            | Operands::Texts
            | Operands::Hosts
            | Operands::TextThenPaths { .. }
            | Operands::Goals
            | Operands::GoalsAndVariables
            | Operands::Expression => None,
        };
        outputs.extend(invocation.operands().enumerate().filter_map(written));
        if outputs.is_empty() {
            return Ok(());
        }
        let mut state = state.clone();
        let chdir = flags.iter().filter(|flag| flag.abbreviates(flag.grammar.chdir));
        for directory in chdir.filter_map(|flag| flag.value.as_ref()) {
            self.charge_work(0, state.cwd.size())?;
            state.cwd = Directories::of(directory.places(&state.cwd));
        }
        outputs.iter().try_for_each(|output| self.open(Operation::Write, output, &state))
    }
}
