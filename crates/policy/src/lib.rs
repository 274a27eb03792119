//! Decides whether a command, a file operation or a tool call may go ahead. Nothing here does any I/O.
//!
//! A command passes through these modules in turn:
//!
//! 1. `syntax` parses it, and later prints the text that will run.
//! 2. `analysis` lists all that it could do as facts, using the tables in `programs`. No policy is involved yet.
//! 3. `ruling` gives each policy's verdict on each fact, using `rules` for commands and `files` for paths.
//! 4. `explain` combines those rulings into one [`Decision`].
//!
//! [`Policies`] is the entry point.

mod analysis;
mod arg;
mod brakes;
mod decision;
mod documents;
mod explain;
mod files;
mod limits;
mod outline;
mod paths;
mod permit;
mod policies;
mod policy;
mod programs;
mod rules;
mod ruling;
mod span;
mod spec;
mod syntax;
mod tools;
mod touched;
mod wildcard;

pub use brakes::{Brakes, BreakerSpec, BudgetSpec, Rate};
pub use decision::{Ask, Command, Decision, Part, Request, Run, Stdin, Verdict};
pub use documents::{PRESETS, parse_documents};
pub use files::{FileRules, Operation, WriteScope};
pub use limits::{Limits, LimitsSpec};
pub use outline::{Outline, can_change_what_runs};
pub use paths::{HOME, WORKSPACE, expand_home, resolve as resolve_path};
pub use permit::{PermitSpec, PortRange};
pub use policies::Policies;
pub use policy::{Policy, PolicyError};
pub use span::{Span, SpanError};
pub use spec::{FileRuleSpec, PolicyExamples, PolicySpec, RuleExamples, RuleSpec, Shell};
pub use syntax::{MAX_COMMAND_BYTES, MAX_DEPTH, MAX_WORDS};
pub use tools::{ToolError, ToolInfo, ToolSpec};
