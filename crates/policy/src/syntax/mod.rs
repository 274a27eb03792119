//! Bash syntax: a tree, a parser and a printer.
//!
//! What runs is printed from the tree, so text that this parser reads differently from bash cannot hide a command: it
//! can only mean something other than its author wished. Safety rests on the printer, which writes a small, fully
//! quoted subset of the language.

mod braces;
mod expansions;
mod grammar;
mod parser;
mod print;
mod print_words;
mod redirects;
mod tree;
mod words;

pub use parser::{Parsed, Problem, parse};
pub use print::{Printer, Rewrites};
pub use print_words::quote;
pub use tree::*;

/// The longest command, in bytes.
pub const MAX_COMMAND_BYTES: usize = 1 << 20;
/// How deeply commands, substitutions and wrappers may nest.
pub const MAX_DEPTH: usize = 40;
/// The most words in a command.
pub const MAX_WORDS: usize = 20_000;

/// Words that mean something else when they start a command unquoted.
pub const RESERVED: [&str; 22] = [
    "!", "[[", "]]", "{", "}", "case", "coproc", "do", "done", "elif", "else", "esac", "fi", "for", "function", "if",
    "in", "select", "then", "time", "until", "while",
];

/// The length of the variable name that `text` starts with.
pub fn name_length(text: &str) -> usize {
    if text.starts_with(|c: char| c.is_ascii_digit()) {
        return 0;
    }
    text.bytes().take_while(|byte| byte.is_ascii_alphanumeric() || *byte == b'_').count()
}

pub fn is_name(text: &str) -> bool {
    !text.is_empty() && name_length(text) == text.len()
}

pub fn is_digits(text: &str) -> bool {
    !text.is_empty() && text.bytes().all(|byte| byte.is_ascii_digit())
}
