//! Programs that run another command.

use std::{collections::HashMap, sync::LazyLock};

use super::{by_name, grammars::Grammar};

#[derive(Debug)]
pub struct Wrapper {
    /// The names, and every option that is understood. With any other, what runs is undecidable.
    pub grammar: Grammar,
    pub kind: Kind,
    pub form: Form,
    /// How many operands come before the command.
    pub skipped_operands: usize,
    /// Options that change the directory.
    pub directory: &'static str,
    /// Options that name a file to read.
    pub inputs: &'static str,
    /// Options that name a variable to take away.
    pub unsets: &'static str,
    /// Options that take all variables away.
    pub clears: &'static str,
    /// Options with which nothing is run.
    pub runs_nothing: &'static str,
}

/// Which of a wrapper and its command need an allow rule.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    /// Does nothing of note itself, so only the command needs a rule.
    Transparent,
    /// Both need a rule, unless the wrapper's rule names the command.
    Runner,
    /// What follows may be a script or a module, so only ask and deny rules look at it.
    Launcher,
    /// The command is somewhere among the arguments.
    Opaque,
}

/// How the words after a wrapper's options make up its command.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Form {
    Program,
    /// May be a builtin, which then acts on this shell.
    Builtin,
    /// `NAME=value` words come first.
    Variables,
    /// Gets more arguments from stdin.
    Appended,
    /// The words are joined and given to a shell.
    Joined,
    /// May be a package to fetch.
    Package,
    /// May be a Python file or, after `-m`, a module.
    Python,
}

const PLAIN: Wrapper = Wrapper {
    grammar: Grammar::UNKNOWN,
    kind: Kind::Transparent,
    form: Form::Program,
    skipped_operands: 0,
    directory: "",
    inputs: "",
    unsets: "",
    clears: "",
    runs_nothing: "",
};
const RUNNER: Wrapper = Wrapper { kind: Kind::Runner, ..PLAIN };

const fn options(names: &'static str, switches: &'static str, texts: &'static str) -> Grammar {
    Grammar { names, switches, texts, ..Grammar::UNKNOWN }
}

pub fn find(program: &str, subcommand: &str) -> Option<&'static Wrapper> {
    static INDEX: LazyLock<HashMap<(&str, &str), &Wrapper>> =
        LazyLock::new(|| by_name(WRAPPERS, |entry| entry.grammar.names));
    INDEX.get(&(program, subcommand)).copied()
}

const WRAPPERS: &[Wrapper] = &[
    Wrapper { grammar: options("command", "-p -v -V", ""), form: Form::Builtin, runs_nothing: "-v -V", ..PLAIN },
    Wrapper { grammar: options("builtin", "", ""), form: Form::Builtin, ..PLAIN },
    Wrapper { grammar: options("exec nohup", "", ""), ..PLAIN },
    Wrapper {
        grammar: Grammar {
            commands: "-S --split-string",
            ..options("env", "-i -0 --ignore-environment --null", "-u -C --unset --chdir")
        },
        form: Form::Variables,
        directory: "-C --chdir",
        unsets: "-u --unset",
        clears: "-i --ignore-environment",
        ..PLAIN
    },
    Wrapper {
        grammar: options("timeout", "-v --verbose --foreground --preserve-status", "-k -s --kill-after --signal"),
        skipped_operands: 1,
        ..PLAIN
    },
    Wrapper { grammar: options("nice", "-0 -1 -2 -3 -4 -5 -6 -7 -8 -9", "-n --adjustment"), ..PLAIN },
    Wrapper { grammar: options("ionice", "-t", "-c -n --class --classdata"), ..PLAIN },
    Wrapper { grammar: options("stdbuf", "", "-i -o -e --input --output --error"), ..PLAIN },
    Wrapper { grammar: options("setsid", "-f -w --fork --wait", ""), ..PLAIN },
    Wrapper { grammar: options("taskset", "-c --cpu-list", ""), skipped_operands: 1, ..PLAIN },
    Wrapper {
        grammar: Grammar { outputs: "-o --output", ..options("time", "-p -v -a -q --verbose", "-f --format") },
        ..PLAIN
    },
    Wrapper {
        grammar: Grammar {
            optional: "-i -l -e --replace",
            ..options(
                "xargs",
                "-0 -r -t -x --null --no-run-if-empty --verbose",
                "-I -n -L -P -s -d -E -a --max-args --max-procs --delimiter --arg-file",
            )
        },
        form: Form::Appended,
        inputs: "-a --arg-file",
        ..PLAIN
    },
    Wrapper { grammar: options("busybox toybox chronic unbuffer", "", ""), ..RUNNER },
    Wrapper { grammar: options("sudo doas", "-E -H -n -S -k", "-u -g --user"), form: Form::Variables, ..RUNNER },
    Wrapper {
        grammar: Grammar { commands: "-c --command", ..options("flock", "-n -s -x -e -o", "-w -E") },
        skipped_operands: 1,
        ..RUNNER
    },
    Wrapper { grammar: options("xvfb-run", "-a --auto-servernum", "-n -s --server-args"), ..RUNNER },
    Wrapper { grammar: options("nyc c8", "--all --check-coverage", "-r --reporter --include --exclude"), ..RUNNER },
    Wrapper { grammar: options("cross-env", "", ""), form: Form::Variables, ..RUNNER },
    Wrapper { grammar: options("watch", "-d -t -b -e -g -c", "-n --interval"), form: Form::Joined, ..RUNNER },
    Wrapper {
        grammar: options(
            "uv:run",
            "-q -v -m --quiet --module --frozen --locked --offline --no-sync --no-project --active --dev --no-dev \
             --all-extras --all-groups --all-packages --isolated",
            "-p --python --extra --group --package --project --directory --with",
        ),
        form: Form::Python,
        directory: "--directory",
        ..RUNNER
    },
    Wrapper {
        grammar: options("poetry:run pipenv:run pdm:run hatch:run rye:run", "", ""),
        form: Form::Python,
        ..RUNNER
    },
    Wrapper {
        grammar: options("conda:run mamba:run micromamba:run", "--no-capture-output --live-stream", "-n -p --name"),
        ..RUNNER
    },
    Wrapper {
        grammar: Grammar {
            commands: "-c --call",
            ..options(
                "npx bunx npm:exec npm:x bun:x",
                "-q -y --yes --no --no-install --offline --quiet",
                "-w --workspace",
            )
        },
        form: Form::Package,
        ..RUNNER
    },
    Wrapper { grammar: options("pnpm:exec yarn:exec bundle:exec pyenv:exec corepack", "", ""), ..RUNNER },
    Wrapper { grammar: options("rustup:run", "", ""), skipped_operands: 1, ..RUNNER },
    Wrapper { grammar: options("git:bisect", "", ""), skipped_operands: 1, ..RUNNER },
    Wrapper { grammar: options("git:submodule", "-q --quiet", ""), skipped_operands: 1, form: Form::Joined, ..RUNNER },
    Wrapper {
        grammar: options(
            "coverage:run cProfile profile yarn:run bun:run",
            "-m -a -p --append --branch --parallel-mode",
            "-o -s --source --include --omit --rcfile",
        ),
        kind: Kind::Launcher,
        ..PLAIN
    },
    Wrapper {
        grammar: options(
            "strace ltrace gdb lldb valgrind perf parallel chroot unshare nsenter setpriv prlimit chrt setarch \
             fakeroot proot bwrap firejail su runuser sg script entr hyperfine nodemon concurrently dotenv screen \
             tmux uvx pipx:run tox:exec nx:exec lerna:exec meson:devenv pnpm:dlx yarn:dlx cargo:watch trace runpy \
             ld.so ld-linux-x86-64.so.2 ld-linux-aarch64.so.1",
            "",
            "",
        ),
        kind: Kind::Opaque,
        ..PLAIN
    },
];

/// The operand without which a subcommand runs nothing: `git bisect run` and `git submodule foreach`.
pub fn required_operand(subcommand: &str) -> Option<&'static str> {
    const REQUIRED: [(&str, &str); 2] = [("bisect", "run"), ("submodule", "foreach")];
    let (_, operand) = REQUIRED.iter().find(|(name, _)| *name == subcommand)?;
    Some(operand)
}

/// Words between a program and its subcommand: the program, the first word, and how many there are.
pub const SELECTORS: [(&str, &str, usize); 2] = [("cargo", "+*", 1), ("yarn", "workspace", 2)];
