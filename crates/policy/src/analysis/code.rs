//! Code that is given to a program in its arguments or on its stdin.

use super::{
    Inline, Invocation, Role,
    state::State,
    walker::{WalkResult, Walker},
};
use crate::{
    arg::{Arg, GapKind},
    paths::{self, Directories, base_name},
    programs::{
        awk,
        grammars::{self, Operands},
        interpreters::{self, CODE_MODULES, HARMLESS_GIT_SETTINGS, Interpreter, PROGRAM_MODULES, Reach},
        list_contains,
        parsed_args::ParsedArgs,
        sed,
    },
    syntax::is_digits,
    wildcard,
};

fn is_device(path: &str) -> bool {
    path.starts_with("/dev/") || path.starts_with("/proc/")
}

/// Returns `inline` if the script's name is really a stream such as `/dev/stdin`, `Maybe` if it could be one, and `No`
/// for an ordinary file.
pub fn script_source(script: &Arg, cwd: &Directories, inline: Inline) -> Inline {
    let name = base_name(script.suffix());
    let in_devices =
        script.places(cwd).is_some_and(|places| places.iter().any(|place| is_device(&format!("{}/", place.path))));
    // No stream has a name with an extension.
    let may_be_stream = in_devices || (script.places(cwd).is_none() && !name.contains('.'));
    match script.gap_kind() {
        None if script.is("-") || name == "stdin" || is_digits(name) || in_devices => inline,
        Some(GapKind::Pipe) => inline,
        Some(_) if script.may_be_flag() || may_be_stream => Inline::Maybe,
        Some(_) | None => Inline::No,
    }
}

/// Whether the code that the command is given has, or may have, a part that is not known.
pub fn has_unknown_code(invocation: &Invocation) -> bool {
    let Invocation { args, parsed_args, inline, .. } = invocation;
    let code_flags = interpreters::find(invocation.canonical_name()).map_or("", |interpreter| interpreter.code);
    let mut given = parsed_args
        .flags
        .iter()
        .filter(|flag| list_contains(code_flags, &flag.name) || flag.abbreviates(flag.grammar.commands));
    match inline {
        Inline::No => false,
        Inline::Maybe => true,
        Inline::Code | Inline::Commands => {
            given.any(|flag| flag.value_or_next_word(args).is_some_and(|code| code.gap.is_some()))
        }
    }
}

impl Walker {
    /// Finds out whether the program is given code, and shows ask and deny rules what can be seen of it.
    pub fn detect_inline_code(&mut self, invocation: &mut Invocation, state: &State) -> WalkResult<()> {
        let canonical_name = crate::programs::canonical_name(&invocation.args[0].text);
        // In tar's oldest form the first word is a cluster of options without a dash. `I` and `F` name a command.
        let is_tar_command_cluster = |first: &Arg| !first.may_be_flag() && first.text.contains(['I', 'F']);
        let (mut inline, reach) = match (canonical_name, interpreters::find(canonical_name)) {
            (_, Some(interpreter)) => (self.interpreter(interpreter, &invocation.args, state)?, Reach::Input),
            ("sed", _) => text_program(invocation, sed::reach),
            ("awk", _) => text_program(invocation, awk::reach),
            ("git", _) => (self.git_settings(invocation, state)?, Reach::Input),
            ("tar", _) if invocation.args.get(1).is_some_and(is_tar_command_cluster) => {
                (Inline::Commands, Reach::Input)
            }
            _ if grammars::find(canonical_name, "").operands == Operands::GoalsAndVariables => {
                (self.make(invocation, state)?, Reach::Input)
            }
            _ => (Inline::No, Reach::Input),
        };
        for flag in invocation.parsed_args.flags.iter().filter(|flag| flag.abbreviates(flag.grammar.commands)) {
            inline = Inline::Commands;
            if let Some(command) = flag.value_or_next_word(&invocation.args) {
                self.speculate_on_text(command.text.trim_start_matches("exec="), &state.inherited())?;
            }
        }
        invocation.inline = inline;
        invocation.opens_unnamed_files |= reach != Reach::Input;
        Ok(())
    }

    /// Whether an interpreter such as `python` or `node` takes its code from an argument or stdin, and not from a file.
    fn interpreter(&mut self, interpreter: &'static Interpreter, args: &[Arg], state: &State) -> WalkResult<Inline> {
        let mut start = 1;
        let mut has_script = false;
        loop {
            let (options, first_operand) = ParsedArgs::of_options(args, start, &interpreter.grammar);
            // What follows a module's name is the module's own.
            let module = options.named(interpreter.module).next();
            let own =
                || options.flags.iter().take_while(|flag| module.is_none_or(|module| !std::ptr::eq(*flag, module)));
            let is_code = |value: &Arg| {
                value.text.to_ascii_lowercase().contains("data:")
                    || value.gap_kind() == Some(GapKind::Pipe)
                    || is_device(&paths::resolve("/", &value.text))
            };
            if own().any(|flag| list_contains(interpreter.code, &flag.name) || flag.value.as_ref().is_some_and(is_code))
            {
                return Ok(Inline::Code);
            }
            let may_be_code = |value: &Arg| value.is_many() || (value.gap.is_some() && value.could_have("data:", ""));
            if own().filter_map(|flag| flag.value.as_ref()).any(may_be_code) {
                return Ok(Inline::Maybe);
            }
            if let Some(flag) = module {
                let is_attached = flag.value.as_ref().is_some_and(|value| {
                    !args[flag.index].text.ends_with('m') || args.get(flag.index + 1) != Some(value)
                });
                let after_module = if is_attached { flag.index + 1 } else { flag.index + 2 };
                let rest = args.get(after_module..).unwrap_or_default();
                return self.module(&args[0], flag.value.as_ref(), rest, state);
            }
            has_script |= options.flags.iter().any(|flag| list_contains(interpreter.no_stdin, &flag.name));
            let Some(script) = args.get(first_operand) else {
                return Ok(if !has_script && self.has_input(state) { Inline::Code } else { Inline::No });
            };
            if list_contains(interpreter.code_operands, &script.text) {
                return Ok(Inline::Code);
            }
            if script.literal().is_some_and(|path| path.contains("bin/")) {
                self.speculate_on_command(&args[first_operand..], state)?;
            }
            let inline = script_source(script, &state.cwd, Inline::Code);
            // After an option that is not in the table, this may be its value and not yet the script.
            if inline != Inline::No || !options.operands.last().is_some_and(|operand| operand.may_be_value) {
                return Ok(inline);
            }
            start = first_operand + 1;
            self.charge_work(1, 0)?;
        }
    }

    /// `python -m module`. Ask and deny rules also see it without the interpreter's other options and, for a module
    /// such as `pip`, as the program of that name.
    fn module(&mut self, python: &Arg, module: Option<&Arg>, rest: &[Arg], state: &State) -> WalkResult<Inline> {
        let Some(module) = module.and_then(Arg::literal) else { return Ok(Inline::Maybe) };
        let package = module.split('.').next().unwrap_or(module);
        let plain_form = [&[python.clone(), Arg::known("-m"), Arg::known(package)], rest].concat();
        self.record_command(Invocation { role: Role::Alias, ..Invocation::new(&plain_form, &state.cwd) });
        if list_contains(PROGRAM_MODULES, package) {
            self.speculate_on_command(&plain_form[2..], state)?;
        }
        Ok(if list_contains(CODE_MODULES, package) { Inline::Code } else { Inline::No })
    }

    /// `git -c name=value`. Most settings can name a command, so any that is not known to be harmless counts as one.
    fn git_settings(&mut self, invocation: &Invocation, state: &State) -> WalkResult<Inline> {
        let mut inline = Inline::No;
        let global =
            invocation.parsed_args.flags.iter().filter(|flag| flag.name == "-c" && flag.grammar.has_subcommands);
        for setting in global.filter_map(|flag| flag.value.as_ref()) {
            let text = setting.text.to_ascii_lowercase();
            let fits =
                |pattern: &str| wildcard::matches(pattern, &text) && (setting.gap.is_none() || pattern.ends_with('*'));
            if !HARMLESS_GIT_SETTINGS.split_ascii_whitespace().any(fits) {
                inline = Inline::Commands;
                let value = setting.text.split_once('=').map_or("", |(_, value)| value);
                let command = match value.strip_prefix('!') {
                    Some(shell_text) => shell_text.to_owned(),
                    None if text.starts_with("alias.") => format!("git {value}"),
                    None => value.to_owned(),
                };
                self.speculate_on_text(&command, &state.inherited())?;
            }
        }
        Ok(inline)
    }

    /// `make` exports the variables among its arguments, expands `$(shell ...)` in them, and may run them.
    fn make(&mut self, invocation: &Invocation, state: &State) -> WalkResult<Inline> {
        let makefiles = invocation.parsed_args.values("-f --file --makefile");
        let mut inline =
            makefiles.map(|file| script_source(file, &state.cwd, Inline::Commands)).max().unwrap_or(Inline::No);
        for word in invocation.operands() {
            let Some((name, value)) = word.text.split_once('=') else { continue };
            if name.ends_with('!') || word.text.contains(['$', '`']) || value.contains([';', '&', '\n']) {
                inline = Inline::Commands;
            }
            // The operators `:=`, `+=` and `?=` assign too.
            let variable = name.trim_end_matches([':', '+', '?', ' ']).trim_start();
            self.export(variable, &word.after(name.len() + 1), &mut state.clone());
            if value.contains(' ') {
                self.speculate_on_text(value, &state.inherited())?;
            }
        }
        Ok(inline)
    }
}

/// A sed or awk program counts as inline code only if it can run a command or write a file.
fn text_program(invocation: &Invocation, reach: fn(&str) -> Reach) -> (Inline, Reach) {
    let Invocation { args, cwd, .. } = invocation;
    let canonical_name = invocation.canonical_name();
    // Awk takes no options after its program.
    let before_program =
        (canonical_name == "awk").then(|| ParsedArgs::of_options(args, 1, grammars::find(canonical_name, "")).0);
    let parsed_args = before_program.as_ref().unwrap_or(&invocation.parsed_args);
    let from_files = parsed_args.values("-f --file").map(|file| script_source(file, cwd, Inline::Commands)).max();
    let mut parts: Vec<_> = parsed_args.values("-e --expression --source").collect();
    if parts.is_empty() && from_files.is_none() {
        parts.extend(parsed_args.operands.first().map(|operand| &args[operand.index]));
    }
    let Some(program) = parts.iter().map(|part| part.sample_text()).collect::<Option<Vec<_>>>() else {
        return (Inline::Maybe, Reach::Anything);
    };
    // Sed joins its parts, but not every version lets the text of `a` run on into the next. So the parts are read both
    // joined and one by one.
    let mut widest = reach(&program.join("\n"));
    for part in &program {
        widest = widest.max(reach(part));
    }
    if widest == Reach::Anything {
        return (Inline::Commands, Reach::Anything);
    }
    if !parsed_args.is_certain() {
        return (Inline::Maybe, Reach::Anything);
    }
    match from_files {
        Some(inline) => (inline, Reach::Anything),
        None => (Inline::No, widest),
    }
}
