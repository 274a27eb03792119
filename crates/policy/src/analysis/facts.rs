//! What the walk finds, for policies to judge.

use crate::{
    Operation,
    arg::{self, Arg},
    paths::{Directories, Place},
    programs::{self, parsed_args::ParsedArgs},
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

/// One command that the request could run.
#[derive(Debug)]
pub struct Invocation {
    /// The program, which is literal, and its arguments.
    pub args: Vec<Arg>,
    pub parsed_args: ParsedArgs,
    pub cwd: Directories,
    pub role: Role,
    pub inline: Inline,
    /// It opens files that no argument names, so a rule's `within` cannot be checked.
    pub opens_unnamed_files: bool,
    /// For a wrapper such as `env` or `xargs`, the command that it runs.
    pub wrapped: Option<WrappedCommand>,
}

#[derive(Clone, Copy, Debug)]
pub struct WrappedCommand {
    /// The index of its program among the wrapper's arguments.
    pub first_arg: usize,
    /// How many of the facts after the wrapper's own belong to it.
    pub fact_count: usize,
}

/// The part that a command plays in the request, which decides whether it needs an allow rule of its own.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    /// It does the work itself, so it must be allowed.
    Direct,
    /// It only arranges for other commands to run, and those are judged.
    Wrapper,
    /// A guess at what runs, or another spelling of a command that is judged too. Only ask and deny rules look at it.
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
            parsed_args: ParsedArgs::of(args, programs::canonical_name(&args[0].text)),
            args: args.to_vec(),
            cwd: cwd.clone(),
            role: Role::Direct,
            inline: Inline::No,
            opens_unnamed_files: false,
            wrapped: None,
        }
    }

    pub fn program(&self) -> &str {
        &self.args[0].text
    }

    pub fn canonical_name(&self) -> &str {
        programs::canonical_name(self.program())
    }

    pub fn operands(&self) -> impl Iterator<Item = &Arg> {
        self.parsed_args.operands.iter().map(|operand| &self.args[operand.index])
    }

    /// Every argument that could name a file. If none certainly does, the working directory is added.
    pub fn paths_or_cwd(&self) -> Vec<Arg> {
        let names_path = self.parsed_args.operands.iter().any(|operand| operand.is_path && !operand.may_be_value);
        let mut paths: Vec<_> = self.parsed_args.paths(&self.args).collect();
        if !names_path {
            paths.push(Arg::known("."));
        }
        paths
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
