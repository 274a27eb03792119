//! Finds everything that a request could do, whatever the policy: the commands it runs, the files it redirects to,
//! the variables it sets, and whatever cannot be told from its text.
//!
//! The walk follows the script as a shell would, but down every branch, and with partly unknown words (`Arg`) in place
//! of values. `Walker` does the walking and collects `Fact`s; `State` is what it knows of the shell at one point.

mod arithmetic;
mod builtins;
mod code;
mod commands;
mod expand;
mod facts;
mod find;
mod flow;
mod redirects;
mod shells;
mod state;
mod variables;
mod walker;
mod wrappers;

use commands::Lookup;
pub use facts::{Fact, Inline, Invocation, Role};
use state::State;
use walker::Walker;

use crate::{
    Command, Request, Run, Stdin, WORKSPACE,
    arg::Arg,
    paths::Directories,
    programs::builtins::{self as builtin_table, Effect},
    syntax::{self, MAX_COMMAND_BYTES, MAX_WORDS, Parsed, Piece, Printer, Problem, Script, Word, WordId},
};

pub struct Analysis {
    pub facts: Vec<Fact>,
    /// Whether this is one command of literal words, and nothing else.
    pub is_plain: bool,
    /// The command as printed from its syntax tree.
    pub normalized: String,
    pub run: Run,
}

/// Fails, with the reason, for a request that no policy can allow.
pub fn analyze(request: &Request<'_>) -> Result<Analysis, String> {
    try_analyze(request).map_err(|(Problem::Refused(why) | Problem::Unreadable(why))| why)
}

fn try_analyze(request: &Request<'_>) -> Result<Analysis, Problem> {
    let mut walker = Walker::new(request.stdin);
    let Parsed { script, problem, has_dropped_syntax } = match request.command {
        Command::Text(text) => syntax::parse(text, 0, &mut walker.last_id),
        Command::Argv(argv) => parse_argv(argv, &mut walker.last_id)?,
    };
    let unreadable = match problem {
        Some(Problem::Unreadable(why)) => Some(why),
        Some(refused @ Problem::Refused(_)) => return Err(refused),
        None if script.0.is_empty() => return Err(Problem::Refused("it is empty".to_owned())),
        None => None,
    };
    let state = walker.start(request)?;
    walker.script(&script, state.clone())?;
    walker.finish()?;

    if let (Some(why), Command::Text(text)) = (unreadable, request.command) {
        walker.unreadable(text, why, &state)?;
        let run = Run::Script { text: text.to_owned(), needs_bash: true };
        return Ok(Analysis { facts: walker.facts, is_plain: false, normalized: text.to_owned(), run });
    }
    let printed = Printer::new(&walker.rewrites).whole(&script);
    let plain = script.as_plain();
    let argv = plain.map(|words| {
        let text = |word: &Word| match walker.rewrites.get(&word.id) {
            Some(rewritten) => rewritten.clone(),
            None => word.text().map(String::from),
        };
        words.iter().filter_map(text).collect::<Vec<String>>()
    });
    let run = match argv.filter(|argv| runs_without_shell(argv)) {
        Some(argv) => Run::Argv(argv),
        None => Run::Script { text: printed.text.clone(), needs_bash: printed.needs_bash || walker.needs_bash },
    };
    let normalized = printed.text;
    Ok(Analysis { facts: walker.facts, is_plain: plain.is_some() && !has_dropped_syntax, normalized, run })
}

/// How many times the command runs code that is not written out in it.
pub fn count_unknown_code(mut args: Vec<Arg>) -> usize {
    let mut walker = Walker::new(Stdin::None);
    for arg in &mut args {
        walker.last_id.0 += 1;
        arg.origin = arg.gap.is_none().then_some(walker.last_id);
    }
    if walker.run(&args, Lookup::Programs, State::new(Directories::exactly(WORKSPACE))).is_err() {
        return usize::MAX;
    }
    let runs_unknown_code = |fact: &&Fact| match fact {
        Fact::Command(invocation) => invocation.role == Role::Direct && code::has_unknown_code(invocation),
        Fact::Undecidable { .. } => true,
        Fact::File { .. } | Fact::Variable { .. } | Fact::Terminal | Fact::StreamedStdin => false,
    };
    walker.facts.iter().filter(runs_unknown_code).count()
}

fn parse_argv(argv: &[String], last_id: &mut WordId) -> Result<Parsed, Problem> {
    if argv.len() > MAX_WORDS {
        return Err(Problem::too_many_words());
    }
    if argv.iter().map(String::len).sum::<usize>() > MAX_COMMAND_BYTES {
        return Err(Problem::too_long());
    }
    if argv.iter().any(|word| word.contains('\0')) {
        return Err(Problem::has_nul());
    }
    *last_id = WordId(argv.len());
    let word = |(text, id): (&String, _)| Word { id: WordId(id), pieces: vec![Piece::Quoted(text.clone())] };
    let words: Vec<_> = argv.iter().zip(1..).map(word).collect();
    let script = if words.is_empty() { Script::default() } else { Script::of_words(words) };
    Ok(Parsed { script, problem: None, has_dropped_syntax: false })
}

/// Whether executing the argv directly does what a shell would do with it.
fn runs_without_shell(argv: &[String]) -> bool {
    let [program, arguments @ ..] = argv else { return false };
    builtin_table::find(program).is_none_or(|builtin| {
        // The programs answer `--help` and `--version`; the builtins do not.
        let asks_about_program = matches!(arguments, [only] if only.starts_with("--"));
        builtin.effect == Effect::LikeProgram && program != ":" && !asks_about_program
    })
}
