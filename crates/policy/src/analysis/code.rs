//! Code that is given to a program in its arguments or on its stdin.

use super::{
    Inline, Invocation, Need,
    state::State,
    walker::{Walk, Walker},
};
use crate::{
    arg::{Arg, Fill},
    paths::{self, Directories, base_name},
    programs::{
        awk,
        grammars::{self, Operands},
        interpreters::{self, CODE_MODULES, HARMLESS_GIT_SETTINGS, Interpreter, PROGRAM_MODULES, Reach},
        listed,
        reading::Reading,
        sed,
    },
    syntax::is_digits,
    wildcard,
};

fn is_device(path: &str) -> bool {
    path.starts_with("/dev/") || path.starts_with("/proc/")
}

/// Whether a script's name is really a stream, in which case its code counts as `inline`.
pub fn script_source(script: &Arg, cwd: &Directories, inline: Inline) -> Inline {
    let name = base_name(script.suffix());
    let in_devices =
        script.places(cwd).is_some_and(|places| places.iter().any(|place| is_device(&format!("{}/", place.path))));
    // No stream has a name with an extension.
    let may_be_stream = in_devices || (script.places(cwd).is_none() && !name.contains('.'));
    match script.fill() {
        None if script.is("-") || name == "stdin" || is_digits(name) || in_devices => inline,
        Some(Fill::Pipe) => inline,
        Some(_) if script.may_be_flag() || may_be_stream => Inline::Maybe,
        Some(_) | None => Inline::No,
    }
}

/// Whether the code that the command is given has, or may have, a part that is not known.
pub fn has_unknown_code(invocation: &Invocation) -> bool {
    let Invocation { args, reading, inline, .. } = invocation;
    let code_flags = interpreters::find(invocation.family()).map_or("", |interpreter| interpreter.code);
    let mut given =
        reading.flags.iter().filter(|flag| listed(code_flags, &flag.name) || flag.abbreviates(flag.grammar.commands));
    match inline {
        Inline::No => false,
        Inline::Maybe => true,
        Inline::Code | Inline::Commands => given.any(|flag| flag.given(args).is_some_and(|code| code.gap.is_some())),
    }
}

impl Walker {
    /// Finds out whether the program is given code, and shows ask and deny rules what can be seen of it.
    pub fn code_of(&mut self, invocation: &mut Invocation, state: &State) -> Walk<()> {
        let family = crate::programs::family(&invocation.args[0].text);
        let (mut inline, reach) = match (family, interpreters::find(family)) {
            (_, Some(interpreter)) => (self.interpreter(interpreter, &invocation.args, state)?, Reach::Input),
            ("sed", _) => text_program(invocation, sed::reach),
            ("awk", _) => text_program(invocation, awk::reach),
            ("git", _) => (self.git_settings(invocation, state)?, Reach::Input),
            // In tar's oldest form the first word is a cluster of options without a dash.
            ("tar", _)
                if invocation
                    .args
                    .get(1)
                    .is_some_and(|first| !first.may_be_flag() && first.text.contains(['I', 'F'])) =>
            {
                (Inline::Commands, Reach::Input)
            }
            _ if grammars::find(family, "").operands == Operands::GoalsAndVariables => {
                (self.make(invocation, state)?, Reach::Input)
            }
            _ => (Inline::No, Reach::Input),
        };
        for flag in invocation.reading.flags.iter().filter(|flag| flag.abbreviates(flag.grammar.commands)) {
            inline = Inline::Commands;
            if let Some(command) = flag.given(&invocation.args) {
                self.glance_at_text(command.text.trim_start_matches("exec="), &state.inherited())?;
            }
        }
        invocation.inline = inline;
        invocation.opens_unnamed_files |= reach != Reach::Input;
        Ok(())
    }

    fn interpreter(&mut self, interpreter: &'static Interpreter, args: &[Arg], state: &State) -> Walk<Inline> {
        let mut start = 1;
        let mut has_script = false;
        loop {
            let (options, first_operand) = Reading::of_options(args, start, &interpreter.grammar);
            // What follows a module's name is the module's own.
            let module = options.named(interpreter.module).next();
            let own =
                || options.flags.iter().take_while(|flag| module.is_none_or(|module| !std::ptr::eq(*flag, module)));
            let is_code = |value: &Arg| {
                value.text.to_ascii_lowercase().contains("data:")
                    || value.fill() == Some(Fill::Pipe)
                    || is_device(&paths::resolve("/", &value.text))
            };
            if own().any(|flag| listed(interpreter.code, &flag.name) || flag.value.as_ref().is_some_and(is_code)) {
                return Ok(Inline::Code);
            }
            if own()
                .filter_map(|flag| flag.value.as_ref())
                .any(|value| value.is_many() || (value.gap.is_some() && value.could_have("data:", "")))
            {
                return Ok(Inline::Maybe);
            }
            if let Some(flag) = module {
                let is_attached = flag.value.as_ref().is_some_and(|value| {
                    !args[flag.index].text.ends_with('m') || args.get(flag.index + 1) != Some(value)
                });
                let rest = args.get(flag.index + if is_attached { 1 } else { 2 }..).unwrap_or_default();
                return self.module(&args[0], flag.value.as_ref(), rest, state);
            }
            has_script |= options.flags.iter().any(|flag| listed(interpreter.no_stdin, &flag.name));
            let Some(script) = args.get(first_operand) else {
                return Ok(if !has_script && self.has_input(state) { Inline::Code } else { Inline::No });
            };
            if listed(interpreter.code_operands, &script.text) {
                return Ok(Inline::Code);
            }
            if script.literal().is_some_and(|path| path.contains("bin/")) {
                self.glance_at(&args[first_operand..], state)?;
            }
            let inline = script_source(script, &state.cwd, Inline::Code);
            // After an option that is not in the table, this may be its value and not yet the script.
            if inline != Inline::No || !options.operands.last().is_some_and(|operand| operand.may_be_value) {
                return Ok(inline);
            }
            start = first_operand + 1;
            self.spend(1, 0)?;
        }
    }

    fn module(&mut self, python: &Arg, module: Option<&Arg>, rest: &[Arg], state: &State) -> Walk<Inline> {
        let Some(module) = module.and_then(Arg::literal) else { return Ok(Inline::Maybe) };
        let package = module.split('.').next().unwrap_or(module);
        let spelled_out = [&[python.clone(), Arg::known("-m"), Arg::known(package)], rest].concat();
        self.invoke(Invocation { need: Need::Alias, ..Invocation::new(&spelled_out, &state.cwd) });
        if listed(PROGRAM_MODULES, package) {
            self.glance_at(&spelled_out[2..], state)?;
        }
        Ok(if listed(CODE_MODULES, package) { Inline::Code } else { Inline::No })
    }

    /// Most of git's settings can name a command.
    fn git_settings(&mut self, invocation: &Invocation, state: &State) -> Walk<Inline> {
        let mut inline = Inline::No;
        let global = invocation.reading.flags.iter().filter(|flag| flag.name == "-c" && flag.grammar.has_subcommands);
        for setting in global.filter_map(|flag| flag.value.as_ref()) {
            let text = setting.text.to_ascii_lowercase();
            let fits =
                |pattern: &str| wildcard::matches(pattern, &text) && (setting.gap.is_none() || pattern.ends_with('*'));
            if !HARMLESS_GIT_SETTINGS.split_ascii_whitespace().any(fits) {
                inline = Inline::Commands;
                let value = setting.text.split_once('=').map_or("", |(_, value)| value);
                let command = match value.strip_prefix('!') {
                    None if text.starts_with("alias.") => format!("git {value}"),
                    shell_text => shell_text.unwrap_or(value).to_owned(),
                };
                self.glance_at_text(&command, &state.inherited())?;
            }
        }
        Ok(inline)
    }

    /// `make` exports the variables among its arguments, expands `$(shell ...)` in them, and may run them.
    fn make(&mut self, invocation: &Invocation, state: &State) -> Walk<Inline> {
        let makefiles = invocation.reading.values("-f --file --makefile");
        let mut inline =
            makefiles.map(|file| script_source(file, &state.cwd, Inline::Commands)).max().unwrap_or(Inline::No);
        for word in invocation.operands() {
            let Some((name, value)) = word.text.split_once('=') else { continue };
            if name.ends_with('!') || word.text.contains(['$', '`']) || value.contains([';', '&', '\n']) {
                inline = Inline::Commands;
            }
            self.export(
                name.trim_end_matches([':', '+', '?', ' ']).trim_start(),
                &word.after(name.len() + 1),
                &mut state.clone(),
            );
            if value.contains(' ') {
                self.glance_at_text(value, &state.inherited())?;
            }
        }
        Ok(inline)
    }
}

/// A sed or awk program counts as inline code only if it can run a command or write a file.
fn text_program(invocation: &Invocation, reach: fn(&str) -> Reach) -> (Inline, Reach) {
    let Invocation { args, cwd, .. } = invocation;
    let family = invocation.family();
    // Awk takes no options after its program.
    let before_program = (family == "awk").then(|| Reading::of_options(args, 1, grammars::find(family, "")).0);
    let reading = before_program.as_ref().unwrap_or(&invocation.reading);
    let from_files = reading.values("-f --file").map(|file| script_source(file, cwd, Inline::Commands)).max();
    let mut parts: Vec<_> = reading.values("-e --expression --source").collect();
    if parts.is_empty() && from_files.is_none() {
        parts.extend(reading.operands.first().map(|operand| &args[operand.index]));
    }
    let program = parts.iter().map(|part| part.sample()).collect::<Option<Vec<_>>>();
    // Sed joins its parts, but not every version lets the text of `a` run on into the next.
    let reach = program.map(|parts| parts.iter().map(|part| reach(part)).fold(reach(&parts.join("\n")), Reach::max));
    match reach {
        Some(Reach::Anything) => (Inline::Commands, Reach::Anything),
        Some(reach) if reading.is_certain() => {
            (from_files.unwrap_or(Inline::No), if from_files.is_some() { Reach::Anything } else { reach })
        }
        Some(_) | None => (Inline::Maybe, Reach::Anything),
    }
}
