//! What stops an agent that runs away. The gateway enforces these; the defaults are far above an honest loop.

use std::{num::NonZeroU32, time::Duration};

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::{LimitsSpec, Span};

const DEFAULT_RATE: Rate = Rate { calls: NonZeroU32::new(20_000).unwrap(), per: Span::from_secs(60) };

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
#[schemars(inline, !deny_unknown_fields)]
pub struct Rate {
    /// The most calls in one period.
    #[schemars(range(max = u32::MAX), extend("format" = "int64"))]
    pub calls: NonZeroU32,
    /// The period.
    pub per: Span,
}

impl Rate {
    /// A rate that exceeds neither, in a burst or over time.
    pub(crate) fn within(self, other: Self) -> Self {
        let calls = self.calls.min(other.calls);
        Self { calls, per: self.time_for(calls).max(other.time_for(calls)) }
    }

    /// How long that many calls take at this pace, rounded up.
    fn time_for(self, calls: NonZeroU32) -> Span {
        let millis = (self.per.get().as_millis() * u128::from(calls.get())).div_ceil(self.calls.get().into());
        Span::from_millis(millis.try_into().unwrap_or(u64::MAX))
    }
}

/// What a session may use in its whole life, its sub-agents included.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
#[schemars(inline, !deny_unknown_fields)]
pub struct BudgetSpec {
    /// Commands and tool calls. Default: 100000.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(extend("format" = "int64"))]
    pub commands: Option<u64>,
    /// The sum of their durations. Default: 30d.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub run_time: Option<Span>,
    /// Bytes sent through the file API. Default: 1 TiB.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(extend("format" = "int64"))]
    pub bytes_written: Option<u64>,
}

/// Pauses a session or sub-agent after a burst of trouble.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
#[schemars(inline, !deny_unknown_fields)]
pub struct BreakerSpec {
    /// Default: 100.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(range(max = 10_000), extend("format" = "int32"))]
    pub denials: Option<NonZeroU32>,
    /// Default: 20.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(range(max = 10_000), extend("format" = "int32"))]
    pub timeouts: Option<NonZeroU32>,
    /// Commands that exit with a code other than 0. Default: any number.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(range(max = 10_000), extend("format" = "int32"))]
    pub failures: Option<NonZeroU32>,
    /// The period in which they are counted. Default: 10m.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub within: Option<Span>,
    /// How long the pause lasts, unless an approver ends it. Default: 2m.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub cooldown: Option<Span>,
}

/// The brakes in force, with defaults filled in.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
pub struct Brakes {
    pub rate: Rate,
    pub concurrency: u32,
    pub commands: u64,
    pub run_time: Duration,
    pub bytes_written: u64,
    pub denials: u32,
    pub timeouts: u32,
    pub failures: Option<u32>,
    pub within: Duration,
    pub cooldown: Duration,
}

impl Brakes {
    pub(crate) fn of(limits: &LimitsSpec) -> Self {
        let budget = limits.budget.unwrap_or_default();
        let breaker = limits.breaker.unwrap_or_default();
        Self {
            rate: limits.rate.unwrap_or(DEFAULT_RATE),
            concurrency: limits.concurrency.map_or(64, NonZeroU32::get),
            commands: budget.commands.unwrap_or(100_000),
            run_time: budget.run_time.map_or(Duration::from_hours(30 * 24), Span::get),
            bytes_written: budget.bytes_written.unwrap_or(1 << 40),
            denials: breaker.denials.map_or(100, NonZeroU32::get),
            timeouts: breaker.timeouts.map_or(20, NonZeroU32::get),
            failures: breaker.failures.map(NonZeroU32::get),
            within: breaker.within.map_or(Duration::from_mins(10), Span::get),
            cooldown: breaker.cooldown.map_or(Duration::from_mins(2), Span::get),
        }
    }

    pub(crate) fn strictest(self, other: Self) -> Self {
        Self {
            rate: self.rate.within(other.rate),
            concurrency: self.concurrency.min(other.concurrency),
            commands: self.commands.min(other.commands),
            run_time: self.run_time.min(other.run_time),
            bytes_written: self.bytes_written.min(other.bytes_written),
            denials: self.denials.min(other.denials),
            timeouts: self.timeouts.min(other.timeouts),
            failures: self.failures.into_iter().chain(other.failures).min(),
            within: self.within.max(other.within),
            cooldown: self.cooldown.max(other.cooldown),
        }
    }
}
