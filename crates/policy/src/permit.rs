//! A policy's `permit` section: terminals, streamed stdin, ports and variables. Each can carry commands that no rule
//! sees, so each needs a permission of its own.

use std::borrow::Cow;

use schemars::{JsonSchema, Schema, SchemaGenerator, json_schema};
use serde::{Deserialize, Serialize};

use crate::{Verdict, wildcard};

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
#[schemars(inline, !deny_unknown_fields)]
pub struct PermitSpec {
    /// The verdict for running a command in a terminal. Default: `deny`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(with = "Verdict")]
    pub terminal: Option<Verdict>,
    /// The verdict for sending input to a command after it has started. Default: `deny`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(with = "Verdict")]
    pub streamed_stdin: Option<Verdict>,
    /// Ports in the sandbox that may be reached through the gateway: numbers, or ranges such as "3000-3999".
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(max = 128))]
    pub ports: Vec<PortRange>,
    /// Variables that may be set although they can change which code runs. `*` matches any part of a name.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(max = 256), inner(length(max = 128)))]
    pub variables: Vec<String>,
}

impl PermitSpec {
    pub(crate) fn with_defaults_from(&self, preset: &Self) -> Self {
        Self {
            terminal: self.terminal.or(preset.terminal),
            streamed_stdin: self.streamed_stdin.or(preset.streamed_stdin),
            ports: [&preset.ports[..], &self.ports].concat(),
            variables: [&preset.variables[..], &self.variables].concat(),
        }
    }

    /// The same for every way of writing the same permissions.
    pub(crate) fn normalized(mut self) -> Self {
        self.terminal.get_or_insert(Verdict::Deny);
        self.streamed_stdin.get_or_insert(Verdict::Deny);
        self.ports.sort();
        self.ports.dedup();
        self.variables.sort();
        self.variables.dedup();
        self
    }

    pub(crate) fn has_port(&self, port: u16) -> bool {
        self.ports.iter().any(|range| (range.first..=range.last).contains(&port))
    }

    pub(crate) fn has_variable(&self, name: &str) -> bool {
        self.variables.iter().any(|pattern| wildcard::matches(pattern, name))
    }
}

/// One port, or all from the first to the last.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(try_from = "Written", into = "Written")]
pub struct PortRange {
    first: u16,
    last: u16,
}

#[derive(Serialize, Deserialize)]
#[serde(untagged, expecting = "a port, or a range such as \"3000-3999\"")]
enum Written {
    Number(i64),
    Text(String),
}

impl TryFrom<Written> for PortRange {
    type Error = String;

    fn try_from(written: Written) -> Result<Self, String> {
        let text = match written {
            Written::Number(number) => number.to_string(),
            Written::Text(text) => text,
        };
        let (first, last) = text.split_once('-').unwrap_or((&text, &text));
        match (first.parse(), last.parse()) {
            (Ok(first), Ok(last)) if 0 < first && first <= last => Ok(Self { first, last }),
            _ => Err(format!("{text:?} is not a port from 1 to 65535, or a range such as \"3000-3999\"")),
        }
    }
}

impl From<PortRange> for Written {
    fn from(PortRange { first, last }: PortRange) -> Self {
        if first == last { Self::Number(first.into()) } else { Self::Text(format!("{first}-{last}")) }
    }
}

impl JsonSchema for PortRange {
    fn inline_schema() -> bool {
        true
    }

    fn schema_name() -> Cow<'static, str> {
        "PortRange".into()
    }

    fn json_schema(_: &mut SchemaGenerator) -> Schema {
        json_schema!({
            "x-kubernetes-int-or-string": true,
            "minimum": 1,
            "maximum": 65535,
            "maxLength": 11,
            "pattern": "^[1-9][0-9]{0,4}(-[1-9][0-9]{0,4})?$",
        })
    }
}
