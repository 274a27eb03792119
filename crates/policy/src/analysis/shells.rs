//! Shell text inside a command: `sh -c`, `eval` and `trap`. Like the request itself, it runs as it is printed.

use super::{
    Inline, Invocation, Need,
    code::script_source,
    state::{Content, Flow, POSITIONAL, State},
    walker::{Input, Walk, Walker},
};
use crate::{
    Operation,
    arg::Arg,
    programs::{
        self,
        interpreters::{HARMLESS_SET_FLAGS, HARMLESS_SET_NAMES, KNOWN_SHELLS, SHELL_OPTIONS},
        listed,
        reading::Reading,
    },
    syntax::{self, MAX_COMMAND_BYTES, Parsed, Printer, Problem},
};

const MAX_FRAGMENTS: usize = 256;

/// Whether no option changes what the shell's commands mean.
pub fn has_harmless_options(options: &Reading, also: &str) -> bool {
    let is_harmless = |name: &str| listed(HARMLESS_SET_FLAGS, name) || listed(also, name);
    !options.has_unsure_word()
        && options.flags.iter().all(|flag| is_harmless(&flag.name))
        && options.values("-o").all(|name| name.origin.is_some() && listed(HARMLESS_SET_NAMES, &name.text))
}

impl Walker {
    pub fn shell(&mut self, mut invocation: Invocation, state: &State) -> Walk<()> {
        let args = invocation.args.clone();
        let (options, mut first_operand) = Reading::of_options(&args, 1, &SHELL_OPTIONS);
        // A lone `-` ends the options.
        first_operand += usize::from(args.get(first_operand).is_some_and(|arg| arg.is("-")));
        let operands = &args[first_operand.min(args.len())..];
        let Some((code, positional)) = operands.split_first().filter(|_| options.has("-c")) else {
            invocation.inline = match operands.first().filter(|_| !options.has("-s")) {
                Some(script) => script_source(script, &state.cwd, Inline::Commands),
                None if self.has_input(state) && !options.has("--version --help") => Inline::Commands,
                None => Inline::No,
            };
            if invocation.inline == Inline::Commands {
                self.glance_at_input(&state.inherited())?;
            }
            // In `-oc name code`, shells take the value of `-o` from the next word.
            let has_odd_value = options.values("-o -O").any(|name| name.origin.is_none());
            if options.has_unsure_word() || has_odd_value || options.has("--rcfile --init-file") {
                invocation.inline = invocation.inline.max(Inline::Maybe);
            }
            self.invoke(invocation);
            return Ok(());
        };
        let mut inner = state.inherited();
        // The first word after the code is `$0`.
        let is_aligned = !positional.first().is_some_and(Arg::is_many);
        inner.variable("0").content = positional.first().filter(|_| is_aligned).map_or(Content::Unknown, Content::word);
        inner.variable(POSITIONAL).content =
            if is_aligned { Content::list(positional.get(1..).unwrap_or_default()) } else { Content::Unknown };

        let is_understood = listed(KNOWN_SHELLS, invocation.family())
            && has_harmless_options(&options, "-c -l --login --norc --noprofile")
            && args[..=first_operand].iter().all(|arg| arg.origin.is_some());
        invocation.inline = Inline::Commands;
        if !is_understood {
            // A script that is partly written out is in doubt. One that comes wholly from elsewhere is as good as
            // piped.
            invocation.inline = if code.size() > 0 { Inline::Maybe } else { Inline::Commands };
            self.invoke(invocation);
            return self.glance_at_text(&code.text, &inner);
        }
        if programs::is_from_image(invocation.program()) {
            invocation.need = Need::Wrapper;
        }
        self.drop_login(&options, &args);
        let outer = (self.needs_bash, self.in_posix_shell, std::mem::take(&mut self.calls));
        self.in_posix_shell = invocation.family() != "bash";
        self.invoke_around(invocation, first_operand, |walker| {
            walker.inner_script(&args, std::slice::from_ref(code), inner)
        })?;
        (self.needs_bash, self.in_posix_shell, self.calls) = outer;
        Ok(())
    }

    /// A login shell would first run the profile, which an earlier command could have written.
    fn drop_login(&mut self, options: &Reading, args: &[Arg]) {
        for flag in options.named("-l --login") {
            let Arg { text, origin: Some(id), .. } = &args[flag.index] else { continue };
            let rest = text.replace('l', "");
            self.rewrites.insert(*id, (flag.name == "-l" && rest.len() > 1).then_some(rest));
        }
    }

    /// Walks the text of `code`, whose words are literal, and has it replaced with what is printed from its tree.
    fn inner_script(&mut self, args: &[Arg], code: &[Arg], state: State) -> Walk<Flow> {
        let text = joined(code);
        let Parsed { script, problem, .. } = self.parse(&text)?;
        let flow = self.script(&script, state)?;
        if let Some(Problem::Unreadable(why)) = problem {
            self.unreadable(&text, why, &flow.failed)?;
            return Ok(flow);
        }
        let Printer { text: mut printed, needs_bash, .. } = Printer::new(&self.rewrites).whole(&script);
        if printed.starts_with('+') {
            printed.insert(0, ' ');
        }
        // Each level of nesting quotes the quotes of the last.
        if printed.len() > MAX_COMMAND_BYTES {
            return Err(Problem::too_long());
        }
        self.spend(0, printed.len())?;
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
        let mut printed = Some(printed);
        self.rewrites.extend(code.iter().filter_map(|word| Some((word.origin?, printed.take()))));
        Ok(flow)
    }

    fn parse(&mut self, text: &str) -> Walk<Parsed> {
        self.spend(1, text.len())?;
        let before = self.last_id.0;
        let parsed = syntax::parse(text, self.depth, &mut self.last_id);
        self.spend(self.last_id.0 - before, 0)?;
        if let Some(refused @ Problem::Refused(_)) = parsed.problem { Err(refused) } else { Ok(parsed) }
    }

    pub fn glance_at_text(&mut self, text: &str, state: &State) -> Walk<()> {
        self.glance(|walker| {
            walker.input = Input::Nothing;
            let parsed = walker.parse(text)?;
            walker.script(&parsed.script, state.clone())
        })
    }

    /// Text that does not parse could run anything and write anywhere. Ask and deny rules see what look like commands.
    pub fn unreadable(&mut self, text: &str, why: String, state: &State) -> Walk<()> {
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
            self.glance_at_text(fragment, state)?;
        }
        Ok(())
    }

    pub fn glance_at_input(&mut self, state: &State) -> Walk<()> {
        match self.input.clone() {
            Input::Text(text) => self.glance_at_text(&text, state),
            Input::Nothing | Input::Unknown => Ok(()),
        }
    }

    /// Walks code that runs in this shell.
    fn own_script(&mut self, mut invocation: Invocation, code: &[Arg], state: &State) -> Walk<State> {
        let args = invocation.args.clone();
        invocation.inline = Inline::Commands;
        if code.iter().all(|word| word.origin.is_some()) {
            invocation.need = Need::Wrapper;
            let flow = self.invoke_around(invocation, 1, |walker| walker.inner_script(&args, code, state.clone()))?;
            return Ok(flow.merged());
        }
        self.invoke(invocation);
        self.glance_at_text(&joined(code), state)?;
        self.changes += 1;
        Ok(state.clone())
    }

    pub fn eval(&mut self, invocation: Invocation, state: &State) -> Walk<Flow> {
        let code = invocation.args[1..].to_vec();
        let changes = self.changes;
        let code = if code.first().is_some_and(|first| first.is("--")) { &code[1..] } else { &code };
        let mut after = self.own_script(invocation, code, state)?.either(state);
        // An error can end the code at any point, and the shell then goes on.
        if self.changes != changes {
            after.forget();
        }
        Ok(after.into())
    }

    pub fn trap(&mut self, invocation: Invocation, operands: &[Arg], mut state: State) -> Walk<Flow> {
        let args = invocation.args.clone();
        let Some((code, signals)) =
            operands.split_first().filter(|(code, _)| !code.is("-") && (operands.len() > 1 || code.is_many()))
        else {
            self.invoke(invocation);
            return Ok(state.into());
        };
        // The handler runs at some later point, of which nothing is known.
        let mut later = state.clone();
        later.forget();
        (later.stdin_replaced, later.has_trap) = (true, true);
        let changes = self.changes;
        let outer = self.jumped.take();
        self.own_script(invocation, std::slice::from_ref(code), &later)?;
        let jumps = std::mem::replace(&mut self.jumped, outer).is_some();
        let only_at_exit = signals.iter().all(|signal| signal.is("EXIT") || signal.is("0"));
        if (self.changes != changes || jumps) && !only_at_exit {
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
