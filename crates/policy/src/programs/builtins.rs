//! Bash's builtins, and what each can do to the shell that runs it.

use std::{collections::HashMap, sync::LazyLock};

use super::{by_name, grammars::Grammar};

#[derive(Debug)]
pub struct Builtin {
    pub grammar: Grammar,
    pub effect: Effect,
    /// The options that every POSIX shell has, or `None` if not all have the builtin.
    pub portable: Option<&'static str>,
}

/// What a builtin can do to the shell that runs it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Effect {
    Nothing,
    /// Nothing, and the program of the same name behaves alike.
    LikeProgram,
    /// Nothing, provided that every option is listed.
    NothingAsListed,
    ChangeDirectory,
    PopDirectory,
    Declare,
    Unset,
    /// Sets the variables that its operands name, after skipping this many.
    Read(usize),
    Print,
    Test,
    Set,
    SetShellOption,
    Shift,
    Let,
    Eval,
    Source,
    Trap,
    Exit,
    /// `break`, `continue` and `return`.
    Jump,
    /// Runs another command, as `command` and `exec` do.
    Wrap,
    /// Changes what later commands mean, or runs commands in ways that are not followed.
    Unfollowable,
}

const fn posix(names: &'static str, effect: Effect, switches: &'static str, portable: &'static str) -> Builtin {
    Builtin { portable: Some(portable), ..bash(names, effect, switches, "") }
}

const fn bash(names: &'static str, effect: Effect, switches: &'static str, texts: &'static str) -> Builtin {
    Builtin { grammar: Grammar { names, switches, texts, ..Grammar::UNKNOWN }, effect, portable: None }
}

pub fn find(name: &str) -> Option<&'static Builtin> {
    static INDEX: LazyLock<HashMap<(&str, &str), &Builtin>> =
        LazyLock::new(|| by_name(BUILTINS, |entry| entry.grammar.names));
    // `:` does what `true` does, and cannot be in the table, where a colon starts a subcommand.
    let name = if name == ":" { "true" } else { name };
    INDEX.get(&(name, "")).copied()
}

/// As the value of `portable`: any arguments are portable.
pub const ANY: &str = "*";

const BUILTINS: &[Builtin] = &[
    posix("true false echo", Effect::LikeProgram, "", ANY),
    posix("pwd kill umask ulimit times bg fg", Effect::Nothing, "", ANY),
    posix("type", Effect::Nothing, "", ""),
    bash("dirs disown help caller suspend logout", Effect::Nothing, "", ""),
    posix("jobs", Effect::NothingAsListed, "-l -p -r -s", "-l -p"),
    posix("wait", Effect::NothingAsListed, "-n -f", ""),
    posix("hash", Effect::NothingAsListed, "-r", "-r"),
    posix("cd", Effect::ChangeDirectory, "-L -P", "-L -P"),
    bash("pushd", Effect::ChangeDirectory, "", ""),
    bash("popd", Effect::PopDirectory, "", ""),
    posix("export readonly", Effect::Declare, "-p", "-p"),
    bash("declare typeset local", Effect::Declare, "-a -r -x -p", ""),
    posix("unset", Effect::Unset, "-v", "-v"),
    Builtin { portable: Some("-r"), ..bash("read", Effect::Read(0), "-r -s", "-a -d -n -N -p -t -u") },
    bash("mapfile readarray", Effect::Read(0), "-t", "-d -n -s -u"),
    posix("getopts", Effect::Read(1), "", ""),
    Builtin { portable: Some(""), ..bash("printf", Effect::Print, "", "-v") },
    posix("test [", Effect::Test, "", ANY),
    posix("set", Effect::Set, "", ANY),
    bash("shopt", Effect::SetShellOption, "-s -u -q -p", ""),
    posix("shift", Effect::Shift, "", ANY),
    bash("let", Effect::Let, "", ""),
    posix("eval", Effect::Eval, "", ANY),
    posix(".", Effect::Source, "", ""),
    bash("source", Effect::Source, "", ""),
    posix("trap", Effect::Trap, "", ""),
    posix("exit", Effect::Exit, "", ANY),
    posix("break continue return", Effect::Jump, "", ANY),
    posix("command exec", Effect::Wrap, "-p -v -V", "-p -v -V"),
    bash("builtin", Effect::Wrap, "", ""),
    bash("alias unalias enable bind complete compgen compopt fc history chdir", Effect::Unfollowable, "", ""),
];
