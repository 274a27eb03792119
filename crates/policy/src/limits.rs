//! How long commands may take and how much they may print.

use std::{num::NonZeroU32, time::Duration};

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::{Brakes, BreakerSpec, BudgetSpec, Rate, Span};

const DEFAULT_TIMEOUT: Span = Span::from_secs(10 * 60);
const DEFAULT_MAX_TIMEOUT: Span = Span::from_secs(60 * 60);
const DEFAULT_APPROVAL_TIMEOUT: Span = Span::from_secs(24 * 60 * 60);
const DEFAULT_OUTPUT_BYTES: u64 = 1 << 20;
/// Both streams together must fit one gRPC message of the default size.
const MAX_OUTPUT_BYTES: u64 = 3 << 19;

/// Limits on each command.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
#[schemars(inline, !deny_unknown_fields)]
pub struct LimitsSpec {
    /// How long a command may run when its request names no timeout. Default: 10m.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub timeout: Option<Span>,
    /// The longest timeout that a request may name. Default: 1h, or `timeout` if that is longer.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub max_timeout: Option<Span>,
    /// How many bytes of stdout, and of stderr, a result carries. Default: 1048576.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(range(min = 1, max = MAX_OUTPUT_BYTES), extend("format" = "int64"))]
    pub output_bytes: Option<u64>,
    /// How long an approval waits for a decision. Default: 1d.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub approval_timeout: Option<Span>,
    /// Commands, tool calls and file operations of a session, on each gateway replica. Default: 20000 per minute.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub rate: Option<Rate>,
    /// How many of them may be under way at once. Default: 64.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(range(max = 256), extend("format" = "int32"))]
    pub concurrency: Option<NonZeroU32>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub budget: Option<BudgetSpec>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub breaker: Option<BreakerSpec>,
}

/// The limits in force, with defaults filled in.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
pub struct Limits {
    pub timeout: Duration,
    pub max_timeout: Duration,
    /// For each stream.
    pub output_bytes: u64,
    pub approval_timeout: Duration,
    pub brakes: Brakes,
}

impl LimitsSpec {
    /// These limits, with the preset's for any that are not set.
    pub(crate) fn with_defaults_from(&self, preset: &Self) -> Self {
        Self {
            timeout: self.timeout.or(preset.timeout),
            max_timeout: self.max_timeout.or(preset.max_timeout),
            output_bytes: self.output_bytes.or(preset.output_bytes),
            approval_timeout: self.approval_timeout.or(preset.approval_timeout),
            rate: self.rate.or(preset.rate),
            concurrency: self.concurrency.or(preset.concurrency),
            budget: self.budget.or(preset.budget),
            breaker: self.breaker.or(preset.breaker),
        }
    }

    pub(crate) fn check(&self) -> Result<(), String> {
        if self.timeout.zip(self.max_timeout).is_some_and(|(timeout, most)| timeout > most) {
            return Err("timeout is longer than maxTimeout".to_owned());
        }
        if self.output_bytes.is_some_and(|bytes| !(1..=MAX_OUTPUT_BYTES).contains(&bytes)) {
            return Err(format!("outputBytes must be between 1 and {MAX_OUTPUT_BYTES}"));
        }
        Ok(())
    }

    pub(crate) fn resolve(&self) -> Limits {
        let timeout = self.timeout.unwrap_or(DEFAULT_TIMEOUT);
        let max_timeout = self.max_timeout.unwrap_or(DEFAULT_MAX_TIMEOUT.max(timeout));
        Limits {
            timeout: timeout.min(max_timeout).get(),
            max_timeout: max_timeout.get(),
            output_bytes: self.output_bytes.unwrap_or(DEFAULT_OUTPUT_BYTES),
            approval_timeout: self.approval_timeout.unwrap_or(DEFAULT_APPROVAL_TIMEOUT).get(),
            brakes: Brakes::of(self),
        }
    }
}

impl Limits {
    pub(crate) fn smallest(self, other: Self) -> Self {
        Self {
            timeout: self.timeout.min(other.timeout),
            max_timeout: self.max_timeout.min(other.max_timeout),
            output_bytes: self.output_bytes.min(other.output_bytes),
            approval_timeout: self.approval_timeout.min(other.approval_timeout),
            brakes: self.brakes.strictest(other.brakes),
        }
    }
}
