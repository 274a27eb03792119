//! What redaction must know of a request, so that hiding a secret hides nothing that runs.

use crate::{
    Request,
    analysis::{self, Fact, Inline, Invocation},
    programs::variables,
};

/// The programs that a request runs and how many words each has, without what those words say.
#[derive(Debug, PartialEq, Eq)]
pub struct Outline {
    steps: Vec<(String, usize, Inline)>,
    /// An interpreter is told to take its program from stdin, as in `python -` or at the end of a pipe.
    pub takes_code_from_stdin: bool,
}

impl Outline {
    /// `None` for a request that no policy would run.
    pub fn of(request: &Request<'_>) -> Option<Self> {
        let analysis = analysis::analyze(request).ok()?;
        let step = |fact: &Fact| match fact {
            Fact::Command(invocation) => (invocation.program().to_owned(), invocation.args.len(), invocation.inline),
            Fact::File { operation, .. } => (operation.to_string(), 0, Inline::No),
            Fact::Variable { .. } | Fact::Terminal | Fact::StreamedStdin => (fact.text(), 0, Inline::No),
            Fact::Undecidable { text, .. } => (String::new(), text.split_whitespace().count(), Inline::No),
        };
        let takes_code = |fact: &Fact| matches!(fact, Fact::Command(invocation) if takes_code_from_stdin(invocation));
        Some(Self {
            steps: analysis.facts.iter().map(step).collect(),
            takes_code_from_stdin: analysis.facts.iter().any(takes_code),
        })
    }
}

fn takes_code_from_stdin(invocation: &Invocation) -> bool {
    let script = invocation.args.iter().skip(1).find(|arg| arg.is("-") || !arg.text.starts_with('-'));
    invocation.inline != Inline::No && script.is_none_or(|arg| arg.is("-") || arg.text.starts_with("/dev/"))
}

/// Whether setting this variable can make a command run other code, as `PATH` and `LD_PRELOAD` can.
pub fn can_change_what_runs(name: &str) -> bool {
    variables::is_guarded(name, None)
}
