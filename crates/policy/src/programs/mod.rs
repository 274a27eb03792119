//! What the engine knows about particular programs. Each list in these tables is a string of words.

pub mod awk;
pub mod builtins;
pub mod grammars;
pub mod interpreters;
pub mod parsed_args;
pub mod sed;
pub mod variables;
pub mod wrappers;

use std::collections::HashMap;

use crate::paths::base_name;

/// Programs that are also installed with a version after the name.
const VERSIONED: &str = "python pip pypy perl ruby php lua node ksh tclsh ipython";
const OTHER_NAMES: [(&str, &str); 14] = [
    (".", "source"),
    ("egrep", "grep"),
    ("fdfind", "fd"),
    ("fgrep", "grep"),
    ("gawk", "awk"),
    ("gmake", "make"),
    ("gradlew", "gradle"),
    ("gsed", "sed"),
    ("mawk", "awk"),
    ("mvnw", "mvn"),
    ("nawk", "awk"),
    ("nodejs", "node"),
    ("rbash", "bash"),
    ("yarnpkg", "yarn"),
];
/// Directories that commands cannot write to.
const SYSTEM_DIRECTORIES: &str = "/bin /usr/bin /usr/local/bin";

/// Whether `word` is in `list`, whose items are separated by whitespace.
pub fn list_contains(list: &str, word: &str) -> bool {
    list.split_ascii_whitespace().any(|item| item == word)
}

/// The name under which the tables know a program: `python` for `.venv/bin/python3.12`.
pub fn canonical_name(program: &str) -> &str {
    let name = base_name(program);
    let unversioned = name.trim_end_matches(|c: char| c.is_ascii_digit() || c == '.');
    if unversioned.len() < name.len() && list_contains(VERSIONED, unversioned) {
        return unversioned;
    }
    OTHER_NAMES.iter().find(|(other, _)| *other == name).map_or(name, |(_, canonical_name)| canonical_name)
}

/// Whether the name can be trusted to be the image's program, and not a file that a command wrote.
pub fn is_from_image(program: &str) -> bool {
    program.rsplit_once('/').is_none_or(|(directory, _)| list_contains(SYSTEM_DIRECTORIES, directory))
}

/// Indexes a table by each of its names. A name with a subcommand is written `git:commit`.
fn by_name<T>(table: &'static [T], names: fn(&T) -> &'static str) -> HashMap<(&'static str, &'static str), &'static T> {
    let mut index = HashMap::new();
    for entry in table {
        for name in names(entry).split_ascii_whitespace() {
            let program_and_subcommand = name.split_once(':').unwrap_or((name, ""));
            index.insert(program_and_subcommand, entry);
        }
    }
    index
}
