//! The shape of a request. Comparing it before and after secrets are redacted shows whether the redaction hid anything
//! that runs.

use crate::{
    Request,
    analysis::{self, Fact, Inline, Invocation},
    programs::variables,
};

/// The programs that a request runs and how many words each has, without what those words say.
#[derive(Debug, PartialEq, Eq)]
pub struct Outline {
    steps: Vec<Step>,
    /// An interpreter is told to take its program from stdin, as in `python -` or at the end of a pipe.
    pub takes_code_from_stdin: bool,
}

/// One fact of the analysis, without any text that redaction may change.
#[derive(Debug, PartialEq, Eq)]
struct Step {
    /// The program, file operation or variable. Empty for something undecidable.
    name: String,
    word_count: usize,
    inline: Inline,
}

impl Step {
    fn of(fact: &Fact) -> Self {
        let without_code = |name, word_count| Self { name, word_count, inline: Inline::No };
        match fact {
            Fact::Command(invocation) => Self {
                name: invocation.program().to_owned(),
                word_count: invocation.args.len(),
                inline: invocation.inline,
            },
            Fact::File { operation, .. } => without_code(operation.to_string(), 0),
            Fact::Variable { .. } | Fact::Terminal | Fact::StreamedStdin => without_code(fact.text(), 0),
            Fact::Undecidable { text, .. } => without_code(String::new(), text.split_whitespace().count()),
        }
    }
}

impl Outline {
    /// `None` for a request that no policy would run.
    pub fn of(request: &Request<'_>) -> Option<Self> {
        let analysis = analysis::analyze(request).ok()?;
        let takes_code = |fact: &Fact| matches!(fact, Fact::Command(invocation) if takes_code_from_stdin(invocation));
        Some(Self {
            steps: analysis.facts.iter().map(Step::of).collect(),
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
