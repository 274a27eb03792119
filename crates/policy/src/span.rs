//! Durations as people type them.

use std::{borrow::Cow, fmt, str::FromStr, time::Duration};

use schemars::{JsonSchema, Schema, SchemaGenerator, json_schema};
use serde::{Deserialize, Serialize};

const UNITS: [(&str, u64); 5] = [("d", 86_400_000), ("h", 3_600_000), ("m", 60_000), ("s", 1_000), ("ms", 1)];
const MAX_LENGTH: usize = 32;
/// A century: short enough to add to any clock without overflow.
const MAX_MILLIS: u64 = 36_500 * 86_400_000;

/// A duration greater than zero, such as `500ms`, `90m`, `1h30m` or `30d`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct Span {
    millis: u64,
}

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
#[error("{0:?} is not a duration between 1ms and 36500d, written like 500ms, 90m, 1h30m or 30d")]
pub struct SpanError(String);

impl Span {
    /// Values out of range become the nearest span there is.
    pub const fn from_secs(seconds: u64) -> Self {
        Self::from_millis(seconds.saturating_mul(1_000))
    }

    pub(crate) const fn from_millis(millis: u64) -> Self {
        let millis = match millis {
            0 => 1,
            millis @ 1..MAX_MILLIS => millis,
            MAX_MILLIS.. => MAX_MILLIS,
        };
        Self { millis }
    }

    pub const fn get(self) -> Duration {
        Duration::from_millis(self.millis)
    }
}

fn parse_millis(mut text: &str) -> Option<u64> {
    let mut total = 0_u64;
    while !text.is_empty() {
        let number_end = text.find(|c: char| !c.is_ascii_digit())?;
        let (number, rest) = text.split_at(number_end);
        let unit_end = rest.find(|c: char| c.is_ascii_digit()).unwrap_or(rest.len());
        let (unit, rest) = rest.split_at(unit_end);
        let (_, size) = UNITS.iter().find(|(name, _)| *name == unit)?;
        let count: u64 = number.parse().ok()?;
        total = total.checked_add(count.checked_mul(*size)?)?;
        text = rest;
    }
    Some(total)
}

impl FromStr for Span {
    type Err = SpanError;

    fn from_str(text: &str) -> Result<Self, SpanError> {
        match parse_millis(text) {
            Some(millis) if text.len() <= MAX_LENGTH && (1..=MAX_MILLIS).contains(&millis) => Ok(Self { millis }),
            Some(_) | None => Err(SpanError(text.to_owned())),
        }
    }
}

impl fmt::Display for Span {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut left = self.millis;
        for (name, size) in UNITS {
            if left >= size {
                write!(f, "{}{name}", left / size)?;
                left %= size;
            }
        }
        Ok(())
    }
}

impl TryFrom<String> for Span {
    type Error = SpanError;

    fn try_from(text: String) -> Result<Self, SpanError> {
        text.parse()
    }
}

impl From<Span> for String {
    fn from(span: Span) -> Self {
        span.to_string()
    }
}

impl JsonSchema for Span {
    fn inline_schema() -> bool {
        true
    }

    fn schema_name() -> Cow<'static, str> {
        "Span".into()
    }

    fn json_schema(_: &mut SchemaGenerator) -> Schema {
        json_schema!({
            "type": "string",
            "maxLength": MAX_LENGTH,
            "pattern": "^(0+(ms|[smhd]))*0*[1-9][0-9]*(ms|[smhd])([0-9]+(ms|[smhd]))*$",
        })
    }
}
