//! Variables that can change which code runs.

use std::sync::LazyLock;

use super::list_contains;
use crate::{syntax::is_name, wildcard};

const GUARDED: &[&str] = &[
    // The shell. It evaluates what is assigned to its numeric variables.
    "PATH HOME ENV SHELL IFS CDPATH PWD OLDPWD BASH BASH_* BASHOPTS BASHPID SHELLOPTS GLOBIGNORE EXECIGNORE PS0 PS1 \
     PS2 PS3 PS4 PROMPT_COMMAND POSIXLY_CORRECT HISTFILE HISTCMD MAILCHECK MAILPATH RANDOM SRANDOM SECONDS OPTIND \
     LINENO DIRSTACK FUNCNEST TEXTDOMAINDIR INPUTRC FPATH ZDOTDIR SSH_CLIENT SSH2_CLIENT",
    // The loader and the C library.
    "LD_* DYLD_* GCONV_PATH LOCPATH NLSPATH GLIBC_TUNABLES HOSTALIASES OPENSSL_CONF OPENSSL_ENGINES OPENSSL_MODULES",
    // Helpers that other programs start, and where programs find settings that name them.
    "PAGER *PAGER EDITOR *_EDITOR FCEDIT VISUAL BROWSER LESS LESSOPEN LESSCLOSE LESSKEY* MANOPT *ASKPASS RSYNC_RSH \
     RSYNC_CONNECT_PROG GIT_* XDG_CONFIG_* XDG_DATA_* GNUPGHOME KUBECONFIG DOCKER_CONFIG CURL_HOME WGETRC \
     RIPGREP_CONFIG_PATH TAR_OPTIONS ZIPOPT GREP_OPTIONS AWKPATH AWKLIBPATH VIMINIT EXINIT",
    // Python.
    "PYTHONPATH PYTHONHOME PYTHONSTARTUP PYTHONUSERBASE PYTHONINSPECT PYTHONBREAKPOINT PYTHONWARNINGS \
     PYTHONEXECUTABLE PYTHONPLATLIBDIR PYTHONPYCACHEPREFIX PYTHON_PRESITE PYTEST_ADDOPTS PYTEST_PLUGINS MYPYPATH \
     DJANGO_SETTINGS_MODULE VIRTUAL_ENV CONDA_PREFIX PYENV_* PIP_* UV_*",
    // Node. Its package managers read their settings in either case.
    "NODE_OPTIONS NODE_PATH NODE_REPL_EXTERNAL_MODULE NPM_CONFIG_* YARN_* PNPM_* COREPACK_* BUN_* ESBUILD_BINARY_PATH",
    // Go, Rust and Java.
    "GOFLAGS GOROOT GOPATH GOENV GOTOOLCHAIN GOPROXY GOCACHEPROG GOAUTH GCCGO CGO_*FLAGS* RUSTC RUSTC_*WRAPPER RUSTDOC \
     RUSTFMT RUSTFLAGS RUSTDOCFLAGS RUSTUP_* CARGO CARGO_HOME CARGO_ALIAS_* CARGO_BUILD_RUST* CARGO_ENCODED_* \
     CARGO_REGISTR* CARGO_TARGET_*_* CLASSPATH JAVA_HOME JAVACMD *JAVA_OPTIONS JAVA_TOOL_OPTIONS JAVA_OPTS MAVEN_* \
     MVNW_* GRADLE_*",
    // Other languages and builds.
    "PERL5* PERLLIB RUBYOPT RUBYLIB RUBYGEMS_GEMDEPS GEM_HOME GEM_PATH BUNDLE_* LUA_* PHPRC PHP_INI_SCAN_DIR \
     R_PROFILE* DOTNET_STARTUP_HOOKS",
    "CC CXX CPP LD AR AS MAKE MAKEFLAGS MFLAGS GNUMAKEFLAGS MAKEFILES CFLAGS CXXFLAGS CPPFLAGS \
     LDFLAGS COMPILER_PATH GCC_EXEC_PREFIX PKG_CONFIG CMAKE_*_LAUNCHER CMAKE_TOOLCHAIN_FILE",
];

/// Names that a wildcard above catches, but that run nothing.
const HARMLESS: &str = "GIT_AUTHOR_* GIT_COMMITTER_* GIT_TERMINAL_PROMPT GIT_OPTIONAL_LOCKS GIT_MERGE_AUTOEDIT \
    GIT_CONFIG_NOSYSTEM GIT_LFS_SKIP_SMUDGE GIT_SHA GIT_COMMIT GIT_BRANCH GIT_TAG PIP_DISABLE_PIP_VERSION_CHECK \
    PIP_NO_CACHE_DIR PIP_NO_INPUT PIP_PROGRESS_BAR PIP_ROOT_USER_ACTION UV_NO_* UV_OFFLINE UV_FROZEN UV_LINK_MODE \
    NPM_CONFIG_LOGLEVEL NPM_CONFIG_COLOR NPM_CONFIG_FUND NPM_CONFIG_AUDIT NPM_CONFIG_PROGRESS \
    NPM_CONFIG_UPDATE_NOTIFIER";

/// Guarded names, and values of plain words with which they are harmless.
const HARMLESS_VALUES: [(&str, &str); 10] = [
    ("*PAGER", "cat"),
    ("EDITOR *_EDITOR VISUAL BROWSER", "true : cat none"),
    ("GIT_TRACE*", "0 1 2 true false"),
    ("ENV", "test testing dev development local ci staging prod production"),
    (
        "NODE_OPTIONS",
        "--max-old-space-size=* --max_old_space_size=* --experimental-vm-modules --no-warnings \
      --no-deprecation --enable-source-maps --trace-* --openssl-legacy-provider",
    ),
    ("*JAVA_OPTIONS JAVA_TOOL_OPTIONS JAVA_OPTS MAVEN_OPTS GRADLE_OPTS", "-Xmx* -Xms* -Xss* -Dfile.encoding=*"),
    ("PYTHONWARNINGS", "ignore default error always once ignore::DeprecationWarning error::DeprecationWarning"),
    ("GOFLAGS GOPROXY GOTOOLCHAIN", "-mod=* -count=* -tags=* -buildvcs=* -race -v off local"),
    ("CC CXX", "cc c++ gcc g++ clang clang++"),
    ("MAKEFLAGS", "-j1 -j2 -j4 -j8 -j16 -s -k"),
];

/// Variables that the shell keeps up to date itself, and that always hold numbers.
pub const NUMERIC: &str = "? $ ! # RANDOM SRANDOM SECONDS EPOCHSECONDS LINENO BASHPID PPID UID EUID OPTIND PIPESTATUS";
/// Other variables that the shell changes by itself, so that an assignment says nothing about a later value.
pub const DYNAMIC: &str = "_ - REPLY OPTARG OPTERR MAPFILE OLDPWD FUNCNAME GROUPS DIRSTACK SHLVL EPOCHREALTIME \
    HISTCMD COLUMNS LINES COPROC SHELLOPTS";
/// Variables whose absence changes which code runs: without `PATH`, bash looks in the current directory.
pub const GUARDED_WHEN_UNSET: &str = "PATH";

fn fits(patterns: &str, text: &str) -> bool {
    patterns.split_ascii_whitespace().any(|pattern| wildcard::matches(pattern, text))
}

/// Whether setting `name` needs a policy's permission. `value` is `None` if it is not known.
pub fn is_guarded(name: &str, value: Option<&str>) -> bool {
    static PATTERNS: LazyLock<Vec<&str>> =
        LazyLock::new(|| GUARDED.iter().flat_map(|list| list.split_ascii_whitespace()).collect());
    // Bash imports functions from names such as `BASH_FUNC_ls%%`.
    let has_odd_sign = !name.chars().all(|c| c.is_ascii_alphanumeric() || "_.-".contains(c));
    if has_odd_sign || (!is_name(name) && name.starts_with(['.', 'B'])) {
        return true;
    }
    // To npm, `npm_config_script-shell` and `npm_config_script_shell` are one setting.
    let name = &name.replace(['-', '.'], "_");
    let upper = name.to_ascii_uppercase();
    let name = if fits("NPM_CONFIG_* YARN_* PNPM_*", &upper) { &upper } else { name };
    let is_plain = |value: &str| value.chars().all(|c| c.is_ascii_alphanumeric() || " _-+=:,.".contains(c));
    let has_harmless_value = |(names, words): &(&str, &str)| {
        let is_harmless = |value: &str| value.split(' ').all(|word| word.is_empty() || fits(words, word));
        // Two words in a program's name would be a program and its argument.
        let is_one_program = |value: &str| words.starts_with('-') || !value.contains(' ');
        fits(names, name) && value.is_some_and(|value| is_plain(value) && is_one_program(value) && is_harmless(value))
    };
    // Comparing first letters is only a shortcut past most of the patterns.
    let starts_alike =
        |pattern: &&&str| pattern.starts_with('*') || pattern.as_bytes().first() == name.as_bytes().first();
    let is_listed = PATTERNS.iter().filter(starts_alike).any(|pattern| wildcard::matches(pattern, name));
    is_listed && !fits(HARMLESS, name) && !HARMLESS_VALUES.iter().any(has_harmless_value)
}

pub fn is_managed_by_shell(name: &str) -> bool {
    name.starts_with("BASH") || list_contains(NUMERIC, name) || list_contains(DYNAMIC, name)
}
