//! `find` and `xargs`, which build commands from file names.

use super::{
    Inline, Invocation,
    commands::Lookup,
    state::{Flow, State},
    walker::{WalkResult, Walker},
};
use crate::{
    arg::{Arg, GapKind},
    paths::Directories,
    programs::{
        grammars::FIND_COMMANDS,
        list_contains,
        parsed_args::{ParsedArgs, command_end},
    },
};

impl Walker {
    pub fn xargs(&mut self, options: &ParsedArgs, command: &[Arg], state: State) -> WalkResult<Flow> {
        let mut command = if command.is_empty() { vec![Arg::known("echo")] } else { command.to_vec() };
        let replacing = options.named("-I -i --replace").last();
        let placeholder = replacing.map(|flag| flag.value.clone().unwrap_or_else(|| Arg::known("{}")));
        if placeholder.as_ref().is_some_and(|placeholder| placeholder.literal().is_none_or(str::is_empty)) {
            self.undecidable_command(&command, "the text that xargs replaces is not known");
        }
        // A later `-n` or `-L` cancels the replacing.
        if placeholder.is_none() || options.has("-n -L -l --max-args") {
            command.push(Arg::unknown().with_many(true));
        }

        match placeholder {
            Some(placeholder) => self.run_replacing(&command, &placeholder.text, &Arg::unknown(), state),
            None => self.run(&command, Lookup::Programs, state),
        }
    }

    /// Walks `command` with `value` in place of the placeholder, such as `{}`.
    fn run_replacing(&mut self, command: &[Arg], placeholder: &str, value: &Arg, state: State) -> WalkResult<Flow> {
        let may_hold_placeholder = |word: &Arg| match word.sample_text() {
            Some(text) => text.contains(placeholder) || placeholder.contains(|c: char| c.is_ascii_digit()),
            None => true,
        };
        let replace = |word: &Arg| match word.text.split_once(placeholder) {
            _ if word.is(placeholder) => value.clone(),
            Some((before, _)) if word.gap.is_none() => {
                let mut replaced = Arg::known(before);
                replaced.append(&Arg::with_gap(&value.text, GapKind::Anything, ""));
                replaced
            }
            // What fills a gap may hold the placeholder too.
            _ if word.gap.is_some() && may_hold_placeholder(word) => {
                let kept = word.text.find(|c| placeholder.starts_with(c)).unwrap_or(word.text.len());
                Arg::with_gap(&word.text[..kept], GapKind::Anything, "").with_many(word.is_many())
            }
            Some(_) | None => word.clone(),
        };
        let command: Vec<_> = command.iter().map(replace).collect();
        self.placeholders.push(placeholder.to_owned());
        let flow = self.run(&command, Lookup::Programs, state)?;
        self.placeholders.pop();
        Ok(flow)
    }

    pub fn find(&mut self, mut invocation: Invocation, state: &State) -> WalkResult<()> {
        let args = invocation.args.clone();
        let may_be = |arg: &Arg, words: &str| arg.gap.is_some() && words.split(' ').any(|word| arg.could_be(word));
        let actions: Vec<_> = invocation
            .parsed_args
            .flags
            .iter()
            .filter(|flag| list_contains(FIND_COMMANDS, &flag.name))
            .map(|flag| flag.index)
            .collect();
        let commands: Vec<_> = actions.iter().map(|action| action + 1..command_end(&args, *action)).collect();
        // An unknown word could start a command, if a later one can end it; or end one early.
        let last_end = args.iter().rposition(|arg| arg.could_be(";") || arg.could_be("+"));
        let may_start = invocation.parsed_args.operands.iter().any(|operand| {
            may_be(&args[operand.index], FIND_COMMANDS)
                && last_end.is_some_and(|end| operand.index < end || args[end].is_many())
        });
        let may_end = commands.iter().any(|range| {
            range.clone().any(|index| {
                may_be(&args[index], "; +")
                    && (args[index].is_many() || args[index + 1..range.end].iter().any(Arg::may_be_flag))
            })
        });
        if may_start || may_end {
            invocation.inline = Inline::Maybe;
        }
        let found = found_paths(&invocation);
        // An allow rule for `find` can cover one `-exec` command, by naming its program, but not several.
        let start = if let [only] = &commands[..] { only.start } else { args.len() };
        self.record_wrapper(invocation, start, |walker| {
            for (command, found) in commands.iter().flat_map(|command| found.iter().map(move |found| (command, found)))
            {
                let mut state = state.clone();
                let mut found = found.clone().with_many(args.get(command.end).is_some_and(|end| end.is("+")));
                if args[command.start - 1].text.ends_with("dir") {
                    // The command runs in the directory that holds each file, a starting point included.
                    let mut parent = Arg::with_gap(&found.text, GapKind::Subtree, "");
                    parent.text.push_str(if found.text == "." { "" } else { "/.." });
                    state.move_to(Directories::of(found.places(&state.cwd).and(parent.places(&state.cwd))));
                    found.text.replace_range(.., ".");
                }
                walker.nested(|walker| walker.run_replacing(&args[command.clone()], "{}", &found, state))?;
            }
            Ok(())
        })
    }
}

/// The shapes of what `find` puts in place of `{}`.
fn found_paths(invocation: &Invocation) -> Vec<Arg> {
    let Invocation { parsed_args, args, .. } = invocation;
    let expression = parsed_args
        .flags
        .iter()
        .find(|flag| !list_contains("-H -L -P --", &flag.name))
        .map_or(args.len(), |flag| flag.index);
    let under = |start: &Arg| match start.gap_kind() {
        None => Arg::with_gap(&start.text, GapKind::Subtree, ""),
        Some(GapKind::Glob) => Arg::with_gap(&start.text, GapKind::Glob, ""),
        Some(GapKind::Digits | GapKind::Subtree | GapKind::Pipe | GapKind::Elements | GapKind::Anything) => {
            Arg::with_gap(&start.text, GapKind::Anything, "")
        }
    };
    let starts = parsed_args.operands.iter().filter(|operand| operand.index < expression);
    let found: Vec<_> = starts.map(|operand| under(&args[operand.index])).collect();
    if invocation.opens_unnamed_files || parsed_args.has("-D -O1 -O2 -O3") {
        vec![Arg::unknown()]
    } else if found.is_empty() {
        vec![under(&Arg::known("."))]
    } else {
        found
    }
}
