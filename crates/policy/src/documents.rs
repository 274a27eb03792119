//! Policies in YAML files, the presets among them.

use serde::Deserialize;
use serde_json::Value;

use crate::{PolicyError, PolicySpec};

/// Each preset's name, and the YAML of its whole `CommandPolicy`.
pub const PRESETS: [(&str, &str); 3] = [
    ("coding", include_str!("../presets/coding.yaml")),
    ("readonly", include_str!("../presets/readonly.yaml")),
    ("open", include_str!("../presets/open.yaml")),
];

/// The name and spec of every `CommandPolicy` in a file. Documents of other kinds are skipped.
pub fn parse_documents(text: &str) -> Result<Vec<(String, PolicySpec)>, PolicyError> {
    // YAML 1.1 would read the flags `-n` and `-y` well enough, but the words `no` and `on` as booleans.
    let options = serde_saphyr::options! { strict_booleans: true };
    let documents: Vec<Value> = serde_saphyr::from_multiple_with_options(text.trim_start_matches('\u{feff}'), options)
        .map_err(|error| PolicyError::Unreadable(error.to_string()))?;
    let objects = documents.iter().flat_map(|document| match document["items"].as_array() {
        Some(items) => items.as_slice(),
        None => std::slice::from_ref(document),
    });
    objects.filter(|object| object["kind"] == "CommandPolicy").map(parse_policy).collect()
}

fn parse_policy(object: &Value) -> Result<(String, PolicySpec), PolicyError> {
    let name = object["metadata"]["name"]
        .as_str()
        .ok_or_else(|| PolicyError::Unreadable("a CommandPolicy has no metadata.name".to_owned()))?;
    let spec = &object["spec"];
    let parsed = PolicySpec::deserialize(spec).map_err(|error| {
        broken_rule(spec).unwrap_or_else(|| PolicyError::Unreadable(format!("the spec of {name:?}: {error}")))
    })?;
    Ok((name.to_owned(), parsed))
}

/// The error of the first named rule that does not deserialize, which says more than an error about the whole spec.
fn broken_rule(spec: &Value) -> Option<PolicyError> {
    spec["rules"].as_array()?.iter().find_map(|rule| {
        let problem = crate::RuleSpec::deserialize(rule).err()?.to_string();
        Some(PolicyError::Rule { rule: rule["name"].as_str()?.to_owned(), problem })
    })
}

pub(crate) fn preset_spec(name: &str) -> Option<PolicySpec> {
    let (_, text) = PRESETS.iter().find(|(preset, _)| *preset == name)?;
    let (_, spec) = parse_documents(text).ok()?.pop()?;
    Some(spec)
}
