//! Simple commands: finding out what a name runs.

use super::{
    Invocation,
    state::{Flow, State},
    walker::{Walk, Walker},
};
use crate::{
    Operation,
    arg::Arg,
    paths::{Directories, base_name},
    programs::{
        builtins,
        grammars::{self, Operands},
        interpreters::{KNOWN_SHELLS, OTHER_SHELLS},
        listed,
        wrappers::SELECTORS,
    },
    syntax::{Assignment, Redirect, Word},
    wildcard,
};

/// What matching a command against the rules costs, compared with reading a word.
const UNITS_PER_COMMAND: usize = 16;
const MAX_FLAGS_IN_WORD: usize = 128;

/// Where a name is looked up.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Lookup {
    Functions,
    Builtins,
    Programs,
}

impl Walker {
    /// Leaves in `state` what holds if the command is not run after all.
    pub fn simple(
        &mut self,
        assignments: &[Assignment],
        words: &[Word],
        redirects: &[Redirect],
        state: &mut State,
    ) -> Walk<Flow> {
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
            *state = state.either(&assigned);
        }
        let changes = self.changes;
        self.redirects(redirects, state)?;
        if self.changes != changes {
            assigned = assigned.either(state);
        }
        if args.is_empty() {
            return Ok(assigned.into());
        }
        assigned.stdin_replaced |= args.iter().any(|arg| arg.is("exec")) && redirects.iter().any(|r| r.descriptor == 0);
        let flow = self.run(&args, Lookup::Functions, assigned)?;
        // Some builtins keep the assignments before them, and some shells do.
        Ok(if has_assigned { flow.either(&state.clone().into()) } else { flow })
    }

    pub fn run(&mut self, args: &[Arg], lookup: Lookup, state: State) -> Walk<Flow> {
        // Each letter of a cluster is a flag for rules to look at.
        let flags = |arg: &Arg| {
            if arg.text.starts_with(['-', '+']) && !arg.text.starts_with("--") {
                arg.text.len().min(MAX_FLAGS_IN_WORD)
            } else {
                0
            }
        };
        self.spend(
            UNITS_PER_COMMAND + args.iter().map(|arg| 1 + flags(arg)).sum::<usize>(),
            args.iter().map(|arg| arg.size() + state.cwd.size()).sum(),
        )?;
        let Some(first) = args.first() else { return Ok(state.into()) };
        let Some(program) = first.literal() else {
            self.undecidable_command(args, "the program's name is not known until it runs");
            if first.suffix().contains('/') {
                self.glance_at(&[&[Arg::known(base_name(first.suffix()))], &args[1..]].concat(), &state)?;
            }
            return Ok(state.into());
        };
        if first.origin.is_none() && args.iter().any(|arg| arg.origin.is_some()) {
            // The same words may be given to another program in the next round of a loop.
            return self.run(&args.iter().map(Arg::without_origin).collect::<Vec<_>>(), lookup, state);
        }
        match state.functions.get(program).filter(|_| lookup == Lookup::Functions).cloned() {
            Some(Some(function)) => return self.call(&function, args, state),
            Some(None) => self.undecidable_command(args, "the name may or may not be a function"),
            None => {}
        }
        if let Some(builtin) = builtins::find(program).filter(|_| lookup != Lookup::Programs) {
            return self.builtin(builtin, args, state);
        }
        self.apart(|walker| walker.program(args, &state))?;
        Ok(state.into())
    }

    /// Shows ask and deny rules another reading of a command.
    pub fn glance_at(&mut self, args: &[Arg], state: &State) -> Walk<()> {
        let args: Vec<_> = args.iter().map(Arg::without_origin).collect();
        self.glance(|walker| walker.nested(|walker| walker.run(&args, Lookup::Programs, state.clone())))
    }

    fn program(&mut self, args: &[Arg], state: &State) -> Walk<()> {
        let mut invocation = Invocation::new(args, &state.cwd);
        let family = crate::programs::family(&args[0].text);
        if listed(KNOWN_SHELLS, family) || listed(OTHER_SHELLS, family) {
            return self.shell(invocation, state);
        }
        if let Some(subcommand) = family.strip_prefix("git-") {
            self.glance_at(&[&[Arg::known("git"), Arg::known(subcommand)], &args[1..]].concat(), state)?;
        }
        for (_, first, count) in SELECTORS.iter().filter(|(program, ..)| *program == family) {
            let selector = invocation.reading.operands.first().map(|operand| operand.index);
            if let Some(index) = selector.filter(|index| wildcard::matches(first, &args[*index].text)) {
                self.glance_at(&[&args[..index], args.get(index + count..).unwrap_or_default()].concat(), state)?;
            }
        }
        self.files_of(&mut invocation, state)?;
        self.code_of(&mut invocation, state)?;
        if grammars::find(family, "").operands == Operands::Expression {
            return self.find(invocation, state);
        }
        self.maybe_wrapper(invocation, state.clone()).map(drop)
    }

    /// Files that the program writes as a redirection would.
    fn files_of(&mut self, invocation: &mut Invocation, state: &State) -> Walk<()> {
        let flags = &invocation.reading.flags;
        invocation.opens_unnamed_files |= flags.iter().any(|flag| flag.abbreviates(flag.grammar.indirect));
        let outputs = flags.iter().filter(|flag| flag.abbreviates(flag.grammar.outputs));
        let mut outputs: Vec<_> = outputs.filter_map(|flag| flag.given(&invocation.args).cloned()).collect();
        let kind = grammars::find(invocation.family(), "").operands;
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
        let moves = flags.iter().filter(|flag| flag.abbreviates(flag.grammar.moves));
        for directory in moves.filter_map(|flag| flag.value.as_ref()) {
            self.spend(0, state.cwd.size())?;
            state.cwd = Directories::of(directory.places(&state.cwd));
        }
        outputs.iter().try_for_each(|output| self.open(Operation::Write, output, &state))
    }
}
