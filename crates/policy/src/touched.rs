//! The files and hosts that a command is seen to touch. They inform approvers; no verdict rests on them.

use crate::{
    Decision,
    analysis::{Fact, Invocation, Role},
    paths::Place,
    programs::grammars::{self, Operands},
};

/// The most paths, and the most hosts, that a decision lists.
const MAX_LISTED: usize = 64;
const MAX_NAME_BYTES: usize = 4096;

pub fn fill_in(decision: &mut Decision, facts: &[Fact]) {
    for fact in facts {
        match fact {
            Fact::File { operation, place: Some(Place { path, or_below: false }), .. } => {
                match path.strip_prefix("/dev/tcp/").or(path.strip_prefix("/dev/udp/")) {
                    Some(address) => add_name(&mut decision.hosts, address.split('/').next()),
                    None => decision.files.push((*operation, path.clone())),
                }
            }
            Fact::Command(invocation) if invocation.role == Role::Direct => of_command(decision, invocation),
            Fact::File { .. }
            | Fact::Command(_)
            | Fact::Variable { .. }
            | Fact::Terminal
            | Fact::StreamedStdin
            | Fact::Undecidable { .. } => {}
        }
    }
    decision.files.sort();
    decision.files.dedup();
}

/// Adds the name, unless it is empty, too long or listed already, or the list is full.
fn add_name(names: &mut Vec<String>, name: Option<&str>) {
    let Some(name) = name else { return };
    let fits = names.len() < MAX_LISTED && (1..=MAX_NAME_BYTES).contains(&name.len());
    if fits && !names.iter().any(|known| known == name) {
        names.push(name.to_owned());
    }
}

fn of_command(decision: &mut Decision, invocation: &Invocation) {
    let operands = grammars::find(invocation.canonical_name(), "").operands;
    let names_files = matches!(operands, Operands::Paths | Operands::TextThenPaths { .. } | Operands::Expression);
    let paths = invocation.parsed_args.paths(&invocation.args).filter(|arg| !arg.is_no_file() && !arg.is("-"));
    for arg in paths.take(MAX_LISTED) {
        let is_remote = arg.text.contains("://")
            || arg.text.split_once(':').is_some_and(|(user_at_host, _)| user_at_host.contains('@'));
        let is_bare_host = operands == Operands::Hosts && invocation.operands().any(|operand| *operand == arg);
        let looks_like_path = arg.text.contains('/') && !arg.text.contains([' ', '=']);
        if is_remote || is_bare_host {
            add_name(&mut decision.hosts, host(&arg.text));
        } else if names_files || operands == Operands::Hosts || looks_like_path {
            for Place { path, or_below } in arg.places(&invocation.cwd).into_iter().flatten() {
                let path = if or_below { format!("{}/**", path.trim_end_matches('/')) } else { path };
                add_name(&mut decision.paths, Some(&path));
            }
        }
    }
}

/// The host in a URL, in `user@host:path`, or on its own.
fn host(text: &str) -> Option<&str> {
    let without_scheme = text.split_once("://").map_or(text, |(_, rest)| rest);
    let authority = without_scheme.split(['/', '?', '#', '\\']).next()?;
    let address = authority.rsplit('@').next()?;
    let host = match address.strip_prefix('[') {
        Some(rest) => rest.split(']').next()?,
        None => address.split(':').next()?,
    };
    let is_name = host.chars().all(|c| c.is_alphanumeric() || "-._:".contains(c));
    (is_name && !crate::syntax::is_digits(host)).then_some(host)
}
