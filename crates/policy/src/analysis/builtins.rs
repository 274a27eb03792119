//! Builtins, which can change the shell that runs them.

use super::{
    Inline, Invocation, Role,
    code::script_source,
    state::{Content, Flow, POSITIONAL, State},
    walker::{WalkResult, Walker},
};
use crate::{
    arg::Arg,
    paths::Directories,
    programs::{
        builtins::{ANY, Builtin, Effect},
        interpreters::{HARMLESS_SHOPT_NAMES, SHELL_OPTIONS},
        list_contains,
        parsed_args::{Flag, ParsedArgs},
    },
};

impl Walker {
    /// Records a call of a builtin and applies its effect to `state`. A call whose effect cannot be followed is also
    /// recorded as undecidable.
    pub fn builtin(&mut self, builtin: &'static Builtin, args: &[Arg], mut state: State) -> WalkResult<Flow> {
        let (options, first_operand) = ParsedArgs::of_options(args, 1, &builtin.grammar);
        let operands = &args[first_operand.min(args.len())..];
        self.needs_bash |= !is_portable(builtin, &options, args);
        let mut invocation = Invocation::new(args, &state.cwd);
        let mut is_followed = options.is_certain();
        match builtin.effect {
            Effect::Nothing | Effect::LikeProgram => is_followed = true,
            Effect::Unfollowable => is_followed = false,
            Effect::ChangeDirectory | Effect::PopDirectory => {
                self.record_command(invocation);
                self.change_count += 1;
                let mut moved = state.clone();
                moved.move_to(destination(builtin.effect, &options, operands, args, &state));
                return Ok(Flow { failed: state, succeeded: moved });
            }
            Effect::Declare if is_followed => {
                self.declare(args, &options, operands, &mut state);
                return Ok(state.into());
            }
            Effect::Declare | Effect::NothingAsListed => {}
            Effect::Unset => {
                invocation.role = Role::Wrapper;
                self.unset(operands, &mut state);
            }
            Effect::Read(skipped) => {
                // `getopts` skips its option string and sets one variable. The others set one for each operand.
                let most_names = if skipped > 0 { 1 } else { usize::MAX };
                let names = operands.iter().skip(skipped).take(most_names);
                is_followed &= !operands.iter().take(skipped).any(Arg::is_many);
                let may_be_array = !args[0].is("read") || options.has("-a");
                self.read_into(names.chain(options.values("-a")), may_be_array, &mut state);
            }
            Effect::Print => {
                is_followed = !options.may_have_unknown_flag() && !may_store_count(operands);
                self.read_into(options.values("-v"), false, &mut state);
            }
            Effect::Test => is_followed = !may_test_variable(&args[1..]),
            Effect::Set => is_followed = self.set(args, &mut state),
            Effect::SetShellOption => {
                is_followed &=
                    operands.iter().all(|name| name.literal().is_some_and(|n| list_contains(HARMLESS_SHOPT_NAMES, n)));
            }
            Effect::Shift => {
                is_followed = true;
                self.shift(args, &mut state);
            }
            Effect::Let => {
                is_followed = true;
                for expression in &args[1..] {
                    self.evaluate_word(expression, &mut state)?;
                }
            }
            Effect::Eval => return self.eval(invocation, &state),
            Effect::Trap => return self.trap(invocation, operands, state),
            Effect::Wrap => return self.maybe_wrapper(invocation, state),
            Effect::Source => {
                invocation.inline = self.source(operands.first(), &mut state)?;
                is_followed = options.flags.iter().all(|flag| flag.name == "--");
            }
            Effect::Exit => {
                is_followed = true;
                // Only `exit` alone or with one valid status is certain to end the shell.
                let is_status = |arg: &Arg| arg.literal().is_some_and(|status| status.parse::<u8>().is_ok());
                if args.len() <= 2 && args[1..].iter().all(is_status) {
                    state.reachable = false;
                }
            }
            Effect::Jump => {
                is_followed = true;
                self.jump_state = match &self.jump_state {
                    Some(jump_state) => Some(jump_state.merge(&state)),
                    None => Some(state.clone()),
                };
            }
        }
        self.record_command(invocation);
        if !is_followed {
            self.undecidable_command(args, "with these arguments, the builtin could run commands or change later ones");
        }
        Ok(state.into())
    }

    /// Applies `set`. Returns false if an option could change what later commands mean.
    fn set(&mut self, args: &[Arg], state: &mut State) -> bool {
        let (options, first_operand) = ParsedArgs::of_options(args, 1, &SHELL_OPTIONS);
        self.needs_bash |=
            options.has("-E") || options.values("-o").any(|name| name.is("pipefail") || name.is("errtrace"));
        if first_operand < args.len() || options.has("--") {
            self.change_count += 1;
            let operands = &args[first_operand.min(args.len())..];
            let is_plain = options.has("--")
                || !operands.first().is_some_and(|first| first.could_have("-", "") || first.could_have("+", ""));
            state.variable(POSITIONAL).content = if is_plain { Content::list(operands) } else { Content::Unknown };
        }
        super::shells::has_harmless_options(&options, "")
    }

    fn shift(&mut self, args: &[Arg], state: &mut State) {
        self.change_count += 1;
        let positional = state.variable(POSITIONAL);
        positional.content = match (&positional.content, args.len()) {
            (Content::List(values), 1) if values.first().is_some_and(|first| !first.is_many()) => {
                Content::list(&values[1..])
            }
            (Content::Unknown | Content::Word(_) | Content::List(_), _) => Content::Unknown,
        };
    }

    fn source(&mut self, script: Option<&Arg>, state: &mut State) -> WalkResult<Inline> {
        let inline = script.map_or(Inline::No, |script| script_source(script, &state.cwd, Inline::Commands));
        if inline == Inline::Commands {
            self.speculate_on_stdin(state)?;
        }
        // A sourced script can change any variable and the directory. The scripts that activate a virtualenv or a Rust
        // toolchain are taken to change only `PATH`, which the rule that allows them has accepted.
        let is_activation =
            |script: &Arg| ["bin/activate", ".cargo/env"].iter().any(|end| script.suffix().ends_with(end));
        if !script.is_some_and(is_activation) {
            self.change_count += 1;
            state.forget_values();
        }
        Ok(inline)
    }
}

/// Whether every POSIX shell runs this call as bash does.
fn is_portable(builtin: &Builtin, options: &ParsedArgs, args: &[Arg]) -> bool {
    // Versions of `echo` differ on backslashes and options, and not every `test` knows `==`.
    let differs = |arg: &Arg| {
        (builtin.effect == Effect::LikeProgram
            && (arg.text.contains('\\') || list_contains("-e -E -ne -en", &arg.text)))
            || (builtin.effect == Effect::Test && arg.is("=="))
    };
    let Some(portable) = builtin.portable else { return false };
    let has_portable_options =
        portable == ANY || options.flags.iter().all(|flag| flag.name == "--" || list_contains(portable, &flag.name));
    has_portable_options && !args.iter().any(differs)
}

/// Where `cd`, `pushd` or `popd` can lead.
fn destination(effect: Effect, options: &ParsedArgs, operands: &[Arg], args: &[Arg], state: &State) -> Directories {
    let is_cd = args[0].is("cd");
    let any_previous_dir = || state.previous_dirs.merge(&state.cwd);
    let to = |path: &Arg| Directories::of(path.places(&state.cwd));
    let is_redirected = ["CDPATH", "OLDPWD", "DIRSTACK"].iter().any(|name| state.variables.contains_key(*name));
    if is_redirected || !options.flags.iter().all(Flag::is_known) {
        return Directories::UNKNOWN;
    }
    if effect == Effect::PopDirectory {
        return any_previous_dir();
    }
    match operands {
        [] if is_cd => to(&super::expand::scalar("HOME", state)),
        [] => any_previous_dir(),
        [path] if path.is("-") || (!is_cd && path.text.starts_with('+')) => any_previous_dir(),
        // If the word could turn out to be an option or to vanish, `cd` could go to the home directory instead.
        [path] if !path.is_many() && (!path.may_be_flag() || path.suffix().ends_with('/')) => to(path),
        _ => Directories::UNKNOWN,
    }
}

/// Whether `test` could be given `-v` and then a name with a subscript, which it would evaluate.
fn may_test_variable(args: &[Arg]) -> bool {
    let may_be_operator = |arg: &Arg| arg.could_be("-v") || arg.could_be("-R");
    let may_have_subscript = |arg: &Arg| arg.sample_text().is_none_or(|text| text.contains('['));
    args.iter().any(|arg| arg.is_many() && may_be_operator(arg))
        || args.windows(2).any(|pair| may_be_operator(&pair[0]) && (may_have_subscript(&pair[1]) || pair[1].is_many()))
}

/// Whether `printf` could be given `%n`, which sets the variable that an argument names.
fn may_store_count(operands: &[Arg]) -> bool {
    let Some((format, rest)) = operands.split_first() else { return false };
    let stores =
        |conversion: &str| conversion.trim_start_matches(|c| "#'-+ .*0123456789hjlLtz".contains(c)).starts_with('n');
    (format.is_many() || !rest.is_empty())
        && format.sample_text().is_none_or(|text| text.split('%').skip(1).any(stores))
}
