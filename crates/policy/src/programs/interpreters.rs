//! Programs that run code, and how code reaches them.

use std::{collections::HashMap, sync::LazyLock};

use super::{by_name, grammars::Grammar};

/// Shells that read the printer's output as bash or a POSIX shell does.
pub const KNOWN_SHELLS: &str = "bash sh dash ash";
/// Shells with a syntax of their own. Code that is given to them cannot be analyzed.
pub const OTHER_SHELLS: &str = "zsh ksh mksh fish csh tcsh yash posh hush";
pub const SHELL_OPTIONS: Grammar = Grammar {
    switches: "-c -l -s -e -u -x -v -n -f -a -C -E --login --norc --noprofile --version --help",
    texts: "-o -O --rcfile --init-file",
    option_signs: "-+",
    lists_all_values: true,
    ..Grammar::UNKNOWN
};
/// Options of `set`, and of a shell, that leave words and commands meaning what they did.
pub const HARMLESS_SET_FLAGS: &str = "-e -u -x -v -n -f -a -C -E -m -o --";
pub const HARMLESS_SET_NAMES: &str =
    "errexit nounset xtrace verbose noexec noglob allexport noclobber errtrace monitor pipefail";
pub const HARMLESS_SHOPT_NAMES: &str = "globstar nullglob failglob extglob inherit_errexit";

/// Python modules that run code from their arguments or from stdin.
pub const CODE_MODULES: &str = "timeit code pdb asyncio idlelib IPython ipdb runpy";

/// Python modules that are the program of the same name. Any other may be the project's own.
pub const PROGRAM_MODULES: &str = "pip pipx pipenv uv poetry pdm hatch flit maturin twine conda tox nox coverage \
    cProfile profile trace runpy pytest mypy ruff black flake8 pylint playwright alembic flask uvicorn gunicorn";

/// Settings that `git -c` may change without running anything.
pub const HARMLESS_GIT_SETTINGS: &str = "user.name=* user.email=* color.* advice.* core.quotepath=* core.autocrlf=* \
    core.filemode=* core.pager=cat core.pager= core.editor=true core.editor=: sequence.editor=true sequence.editor=: \
    commit.gpgsign=false init.defaultbranch=* safe.directory=* diff.renames=* merge.conflictstyle=*";

#[derive(Debug)]
pub struct Interpreter {
    pub grammar: Grammar,
    /// Options that give code, or that make the program read it from stdin even with a script.
    pub code: &'static str,
    /// Options with which no code is read from stdin.
    pub no_stdin: &'static str,
    /// The option that names a module to run.
    pub module: &'static str,
    /// Subcommands that take code.
    pub code_operands: &'static str,
}

const fn interpreter(names: &'static str, code: &'static str, texts: &'static str) -> Interpreter {
    let grammar = Grammar { names, texts, lists_all_values: true, ..Grammar::UNKNOWN };
    Interpreter { grammar, code, no_stdin: "--version --help", module: "", code_operands: "" }
}

pub fn find(program: &str) -> Option<&'static Interpreter> {
    static INDEX: LazyLock<HashMap<(&str, &str), &Interpreter>> =
        LazyLock::new(|| by_name(INTERPRETERS, |entry| entry.grammar.names));
    INDEX.get(&(program, "")).copied()
}

const INTERPRETERS: &[Interpreter] = &[
    Interpreter {
        no_stdin: "-V -h --version --help",
        module: "-m",
        ..interpreter("python pypy ipython", "-c -i", "-c -m -W -X --check-hash-based-pycs")
    },
    Interpreter {
        no_stdin: "-v -h -c --version --help --check --test --run",
        code_operands: "inspect repl exec",
        ..interpreter(
            "node tsx ts-node babel-node vite-node bun",
            "-e -p -i --eval --print --interactive",
            "-e -r -C -P --eval --require --import --loader --experimental-loader --conditions --project",
        )
    },
    Interpreter { code_operands: "eval repl", ..interpreter("deno", "--eval", "") },
    Interpreter { no_stdin: "-v -V -h --version", ..interpreter("perl", "-e -E -M -m -d -F", "-e -E -I") },
    Interpreter { no_stdin: "-v -h --version", ..interpreter("ruby irb", "-e", "-e -I -r -C -E") },
    Interpreter {
        no_stdin: "-v -h -m -i -l -S -f --version",
        ..interpreter("php", "-r -a -B -R -E -d --run --interactive", "-r -c -S -t -f")
    },
    interpreter("lua luajit", "-e -i", "-e -l"),
    interpreter("R Rscript julia groovy scala elixir", "-e -E -i --eval --print", "-e"),
    interpreter("tclsh expect jshell guile pwsh", "-c -C -e -E", "-c"),
];

/// Whether the command prints one number and nothing else.
pub fn prints_number(program: &str, args: &[&str]) -> bool {
    match (program, args) {
        ("nproc", []) | ("id", ["-u" | "-g"]) | ("wc", ["-l" | "-c" | "-w"]) => true,
        ("date", [format]) => super::list_contains("+%s +%s%N +%s%3N +%Y +%Y%m%d +%Y%m%d%H%M%S", format),
        ("grep", ["-c", rest @ ..]) => rest.len() <= 2 && rest.iter().all(|word| !word.starts_with('-')),
        _ => false,
    }
}

/// What a sed or awk program can touch.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Reach {
    /// It only reads its input and prints.
    Input,
    /// It can read files that no argument names.
    OtherFiles,
    /// It can run a command or write a file.
    Anything,
}
