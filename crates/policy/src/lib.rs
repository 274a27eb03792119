//! Decides whether a command, a file operation or a tool call may go ahead. Nothing here does any I/O.

mod brakes;
mod decision;
mod documents;
mod files;
mod limits;
mod paths;
mod permit;
mod policies;
mod policy;
mod span;
mod spec;
mod tools;
mod wildcard;

pub use brakes::{Brakes, BreakerSpec, BudgetSpec};
pub use decision::{Command, Decision, Part, Request, Run, Stdin, Verdict};
pub use documents::{PRESETS, parse_documents};
pub use files::{FileRules, Operation, WriteScope};
pub use limits::{Limits, LimitsSpec};
pub use paths::{HOME, WORKSPACE};
pub use permit::{PermitSpec, PortRange};
pub use policies::Policies;
pub use policy::{Policy, PolicyError};
pub use span::{Span, SpanError};
pub use spec::{FileRuleSpec, PolicyExamples, PolicySpec, RuleExamples, RuleSpec, Shell};
pub use tools::{Rate, ToolError, ToolInfo, ToolSpec};
