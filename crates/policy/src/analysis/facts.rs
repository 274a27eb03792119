//! What the walk finds, for policies to judge.

use crate::{
    Operation,
    arg::{self, Arg},
    paths::{Directories, Place},
    programs::{self, reading::Reading},
};

#[derive(Debug)]
pub enum Fact {
    Command(Invocation),
    /// A redirection, or an option that works like one. `place` is `None` if it could be anywhere.
    File {
        operation: Operation,
        target: Arg,
        place: Option<Place>,
    },
    /// A variable that can change which code runs is set.
    Variable {
        name: String,
    },
    Terminal,
    StreamedStdin,
    Undecidable {
        text: String,
        why: String,
    },
}

#[derive(Debug)]
pub struct Invocation {
    /// The program, which is literal, and its arguments.
    pub args: Vec<Arg>,
    pub reading: Reading,
    pub cwd: Directories,
    pub need: Need,
    pub inline: Inline,
    /// It opens files that no argument names, so no `within` can vouch for it.
    pub opens_unnamed_files: bool,
    /// For a wrapper: the index of the program that it runs, and how many of the facts that follow come of that.
    pub runs: Option<(usize, usize)>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Need {
    /// It must be allowed.
    Rule,
    /// It only arranges for other commands to run, and those are judged.
    Wrapper,
    /// Another way to read a command that is judged too. Only ask and deny rules look at it.
    Alias,
}

/// Whether the command is given code to run, other than in a file.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Inline {
    No,
    /// An unknown word could make it so.
    Maybe,
    Code,
    /// Code that is made of commands, so it could be any that a rule names.
    Commands,
}

impl Invocation {
    pub fn new(args: &[Arg], cwd: &Directories) -> Self {
        Self {
            reading: Reading::of(args, programs::family(&args[0].text)),
            args: args.to_vec(),
            cwd: cwd.clone(),
            need: Need::Rule,
            inline: Inline::No,
            opens_unnamed_files: false,
            runs: None,
        }
    }

    pub fn program(&self) -> &str {
        &self.args[0].text
    }

    pub fn family(&self) -> &str {
        programs::family(self.program())
    }

    pub fn operands(&self) -> impl Iterator<Item = &Arg> {
        self.reading.operands.iter().map(|operand| &self.args[operand.index])
    }

    /// Every argument that could name a file. With no path for certain, a program works where it is.
    pub fn paths_or_cwd(&self) -> Vec<Arg> {
        let names_path = self.reading.operands.iter().any(|operand| operand.is_path && !operand.may_be_value);
        self.reading.paths(&self.args).chain((!names_path).then(|| Arg::known("."))).collect()
    }
}

impl Fact {
    pub fn text(&self) -> String {
        match self {
            Self::Command(invocation) => arg::show(&invocation.args),
            Self::File { operation, place: Some(Place { path, or_below: false }), .. } => {
                format!("{operation} {}", crate::syntax::quote(path))
            }
            Self::File { operation, target, .. } => format!("{operation} {target}"),
            Self::Variable { name } => format!("set {name}"),
            Self::Terminal => "a terminal".to_owned(),
            Self::StreamedStdin => "streamed stdin".to_owned(),
            Self::Undecidable { text, .. } => text.clone(),
        }
    }
}
