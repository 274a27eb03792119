//! Shell text inside a command: `sh -c`, `eval` and `trap`. As with the request itself, the text is parsed and then
//! replaced with what is printed from its tree, so that what runs is what was judged.

use super::{
    Inline, Invocation, Role,
    code::script_source,
    state::{Content, Flow, POSITIONAL, State},
    walker::{Input, WalkResult, Walker},
};
use crate::{
    Operation,
    arg::Arg,
    programs::{
        self,
        interpreters::{HARMLESS_SET_FLAGS, HARMLESS_SET_NAMES, KNOWN_SHELLS, SHELL_OPTIONS},
        list_contains,
        parsed_args::ParsedArgs,
    },
    syntax::{self, MAX_COMMAND_BYTES, Parsed, Printer, Problem},
};

/// How many pieces of unparsable text are searched for commands.
const MAX_FRAGMENTS: usize = 256;

/// Whether no option changes what the shell's commands mean.
pub fn has_harmless_options(options: &ParsedArgs, also: &str) -> bool {
    let is_harmless = |name: &str| list_contains(HARMLESS_SET_FLAGS, name) || list_contains(also, name);
    !options.may_have_unknown_flag()
        && options.flags.iter().all(|flag| is_harmless(&flag.name))
        && options.values("-o").all(|name| name.origin.is_some() && list_contains(HARMLESS_SET_NAMES, &name.text))
}

impl Walker {
    pub fn shell(&mut self, mut invocation: Invocation, state: &State) -> WalkResult<()> {
        let args = invocation.args.clone();
        let (options, mut first_operand) = ParsedArgs::of_options(&args, 1, &SHELL_OPTIONS);
        // A lone `-` ends the options.
        if args.get(first_operand).is_some_and(|arg| arg.is("-")) {
            first_operand += 1;
        }
        let operands = &args[first_operand.min(args.len())..];
        let Some((code, positional)) = operands.split_first().filter(|_| options.has("-c")) else {
            // Without `-c`, the code comes from a script file or from stdin.
            invocation.inline = match operands.first().filter(|_| !options.has("-s")) {
                Some(script) => script_source(script, &state.cwd, Inline::Commands),
                None if self.has_input(state) && !options.has("--version --help") => Inline::Commands,
                None => Inline::No,
            };
            if invocation.inline == Inline::Commands {
                self.speculate_on_stdin(&state.inherited())?;
            }
            // In `-oc name code`, shells take the value of `-o` from the next word.
            let has_odd_value = options.values("-o -O").any(|name| name.origin.is_none());
            if options.may_have_unknown_flag() || has_odd_value || options.has("--rcfile --init-file") {
                invocation.inline = invocation.inline.max(Inline::Maybe);
            }
            self.record_command(invocation);
            return Ok(());
        };
        let mut inner = state.inherited();
        // The first word after the code is `$0`, and the rest are `$1` and on. If the first may be any number of words,
        // none of their positions is known.
        if positional.first().is_some_and(Arg::is_many) {
            inner.variable("0").content = Content::Unknown;
            inner.variable(POSITIONAL).content = Content::Unknown;
        } else {
            inner.variable("0").content = positional.first().map_or(Content::Unknown, Content::word);
            inner.variable(POSITIONAL).content = Content::list(positional.get(1..).unwrap_or_default());
        }

        let is_understood = list_contains(KNOWN_SHELLS, invocation.canonical_name())
            && has_harmless_options(&options, "-c -l --login --norc --noprofile")
            && args[..=first_operand].iter().all(|arg| arg.origin.is_some());
        invocation.inline = Inline::Commands;
        if !is_understood {
            // Code with some known text is left undecided. Code that comes wholly from an expansion is treated like
            // code piped to the shell.
            invocation.inline = if code.size() > 0 { Inline::Maybe } else { Inline::Commands };
            self.record_command(invocation);
            return self.speculate_on_text(&code.text, &inner);
        }
        if programs::is_from_image(invocation.program()) {
            invocation.role = Role::Wrapper;
        }
        self.drop_login(&options, &args);
        let outer_needs_bash = self.needs_bash;
        let outer_in_posix_shell = self.in_posix_shell;
        let outer_call_stack = std::mem::take(&mut self.call_stack);
        self.in_posix_shell = invocation.canonical_name() != "bash";
        self.record_wrapper(invocation, first_operand, |walker| {
            walker.inner_script(&args, std::slice::from_ref(code), inner)
        })?;
        self.needs_bash = outer_needs_bash;
        self.in_posix_shell = outer_in_posix_shell;
        self.call_stack = outer_call_stack;
        Ok(())
    }

    /// Removes `-l` and `--login` from what runs. A login shell would first run the profile, which an earlier command
    /// could have written.
    fn drop_login(&mut self, options: &ParsedArgs, args: &[Arg]) {
        for flag in options.named("-l --login") {
            let Arg { text, origin: Some(id), .. } = &args[flag.index] else { continue };
            let rest = text.replace('l', "");
            // A cluster such as `-lc` keeps its other letters.
            let replacement = if flag.name == "-l" && rest.len() > 1 { Some(rest) } else { None };
            self.rewrites.insert(*id, replacement);
        }
    }

    /// Walks the text of `code`, whose words are literal, and has it replaced with what is printed from its tree.
    fn inner_script(&mut self, args: &[Arg], code: &[Arg], state: State) -> WalkResult<Flow> {
        let text = joined(code);
        let Parsed { script, problem, .. } = self.parse(&text)?;
        let flow = self.script(&script, state)?;
        if let Some(Problem::Unreadable(why)) = problem {
            self.unreadable(&text, why, &flow.failed)?;
            return Ok(flow);
        }
        let Printer { text: mut printed, needs_bash, .. } = Printer::new(&self.rewrites).whole(&script);
        // A shell would take a leading `+` for an option.
        if printed.starts_with('+') {
            printed.insert(0, ' ');
        }
        // Each level of nesting quotes the quotes of the last.
        if printed.len() > MAX_COMMAND_BYTES {
            return Err(Problem::too_long());
        }
        self.charge_work(0, printed.len())?;
        self.needs_bash |= needs_bash;
        if needs_bash && self.in_posix_shell {
            self.undecidable_command(
                args,
                "it gives bash syntax to `sh`, which may read it differently; use `bash -c`",
            );
        }
        if self.placeholders.iter().any(|placeholder| printed.contains(placeholder)) {
            self.undecidable_command(args, "file names or input would be pasted into shell text");
        }
        // The first word becomes the whole printed script, and the others are left out.
        let mut printed = Some(printed);
        for id in code.iter().filter_map(|word| word.origin) {
            self.rewrites.insert(id, printed.take());
        }
        Ok(flow)
    }

    fn parse(&mut self, text: &str) -> WalkResult<Parsed> {
        self.charge_work(1, text.len())?;
        let before = self.last_id.0;
        let parsed = syntax::parse(text, self.depth, &mut self.last_id);
        self.charge_work(self.last_id.0 - before, 0)?;
        if let Some(refused @ Problem::Refused(_)) = parsed.problem { Err(refused) } else { Ok(parsed) }
    }

    pub fn speculate_on_text(&mut self, text: &str, state: &State) -> WalkResult<()> {
        self.speculate(|walker| {
            walker.input = Input::Nothing;
            let parsed = walker.parse(text)?;
            walker.script(&parsed.script, state.clone())
        })
    }

    /// Text that does not parse could run anything and write anywhere. Ask and deny rules see what look like commands.
    pub fn unreadable(&mut self, text: &str, why: String, state: &State) -> WalkResult<()> {
        self.undecidable(text, why);
        self.open(Operation::Write, &Arg::unknown(), state)?;
        let fragments =
            text.split(['\n', ';', '&', '|', '(', ')', '{', '}', '`']).filter(|part| !part.trim().is_empty());
        for mut fragment in fragments.take(MAX_FRAGMENTS) {
            while let Some((word, rest)) = fragment.trim_start().split_once(' ')
                && syntax::RESERVED.contains(&word)
            {
                fragment = rest;
            }
            self.speculate_on_text(fragment, state)?;
        }
        Ok(())
    }

    pub fn speculate_on_stdin(&mut self, state: &State) -> WalkResult<()> {
        match self.input.clone() {
            Input::Text(text) => self.speculate_on_text(&text, state),
            Input::Nothing | Input::Unknown => Ok(()),
        }
    }

    /// Walks code that runs in this shell.
    fn script_in_same_shell(&mut self, mut invocation: Invocation, code: &[Arg], state: &State) -> WalkResult<State> {
        let args = invocation.args.clone();
        invocation.inline = Inline::Commands;
        if code.iter().all(|word| word.origin.is_some()) {
            invocation.role = Role::Wrapper;
            let flow = self.record_wrapper(invocation, 1, |walker| walker.inner_script(&args, code, state.clone()))?;
            return Ok(flow.merged());
        }
        self.record_command(invocation);
        self.speculate_on_text(&joined(code), state)?;
        self.change_count += 1;
        Ok(state.clone())
    }

    pub fn eval(&mut self, invocation: Invocation, state: &State) -> WalkResult<Flow> {
        let code = invocation.args[1..].to_vec();
        let change_count = self.change_count;
        let code = if code.first().is_some_and(|first| first.is("--")) { &code[1..] } else { &code };
        let mut after = self.script_in_same_shell(invocation, code, state)?.merge(state);
        // An error can end the code at any point, and the shell then goes on.
        if self.change_count != change_count {
            after.forget_values();
        }
        Ok(after.into())
    }

    pub fn trap(&mut self, invocation: Invocation, operands: &[Arg], mut state: State) -> WalkResult<Flow> {
        let args = invocation.args.clone();
        // `trap - SIGNAL` and `trap SIGNAL` reset a handler, and so give no code.
        let is_handler = |code: &Arg| !code.is("-") && (operands.len() > 1 || code.is_many());
        let Some((code, signals)) = operands.split_first().filter(|(code, _)| is_handler(code)) else {
            self.record_command(invocation);
            return Ok(state.into());
        };
        // The handler runs at some later point, of which nothing is known.
        let mut later = state.clone();
        later.forget_values();
        later.stdin_replaced = true;
        later.has_trap = true;
        let change_count = self.change_count;
        let outer = self.jump_state.take();
        self.script_in_same_shell(invocation, std::slice::from_ref(code), &later)?;
        let jumps = std::mem::replace(&mut self.jump_state, outer).is_some();
        let only_at_exit = signals.iter().all(|signal| signal.is("EXIT") || signal.is("0"));
        if (self.change_count != change_count || jumps) && !only_at_exit {
            self.undecidable_command(&args, "the handler could change the shell between any two commands");
        }
        state.has_trap = true;
        Ok(state.into())
    }
}

/// The words as the text that `eval` makes of them, up to the first gap.
pub fn joined(words: &[Arg]) -> String {
    let known = words.iter().position(|word| word.gap.is_some()).map_or(words.len(), |gap| gap + 1);
    words[..known].iter().map(|word| word.text.as_str()).collect::<Vec<_>>().join(" ")
}
