//! Named commands whose parameters are checked and then placed into an argv, never into shell text.

use std::num::NonZeroU32;

use jsonschema::{PatternOptions, Validator};
use schemars::{JsonSchema, Schema, SchemaGenerator, json_schema};
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, json};

use crate::{
    Rate, Span, Verdict, WORKSPACE, analysis,
    arg::{Arg, GapKind},
    paths,
};

const MAX_VALUE_BYTES: usize = 64 << 10;
const WORKSPACE_PATH: &str = "workspace-path";

/// A command that an agent calls by name.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
#[schemars(inline, !deny_unknown_fields)]
pub struct ToolSpec {
    /// Unique in the policy.
    #[schemars(length(min = 1, max = 63))]
    pub name: String,
    /// Tells the model what the tool does.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    #[schemars(length(max = 4096))]
    pub description: String,
    /// A JSON Schema for an object of strings, numbers and booleans. `format: workspace-path` keeps a path in
    /// /workspace.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(schema_with = "any_object")]
    pub parameters: Option<Value>,
    /// The program and its arguments. `{name}` stands for a parameter, which every call must then give.
    #[schemars(length(min = 1, max = 256), inner(length(max = 4096)))]
    pub argv: Vec<String>,
    /// What happens to a call. Default: the policy's `default`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(with = "Verdict")]
    pub verdict: Option<Verdict>,
    /// How long a call may run. Default: the policy's timeout.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub timeout: Option<Span>,
    /// How often a session may call the tool.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub rate: Option<Rate>,
    /// How many of a session's calls of the tool may run at once.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(range(max = 256), extend("format" = "int32"))]
    pub concurrency: Option<NonZeroU32>,
}

fn any_object(_: &mut SchemaGenerator) -> Schema {
    json_schema!({"type": "object", "x-kubernetes-preserve-unknown-fields": true})
}

/// A tool as an agent sees it.
#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct ToolInfo {
    pub name: String,
    pub description: String,
    pub parameters: Value,
    pub verdict: Verdict,
    pub timeout: Option<Span>,
    pub rate: Option<Rate>,
    pub concurrency: Option<NonZeroU32>,
}

impl ToolInfo {
    pub(crate) fn narrow(&mut self, other: &Self) {
        self.verdict = self.verdict.max(other.verdict);
        self.timeout = self.timeout.into_iter().chain(other.timeout).min();
        self.rate = self.rate.into_iter().chain(other.rate).reduce(Rate::within);
        self.concurrency = self.concurrency.into_iter().chain(other.concurrency).min();
    }
}

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum ToolError {
    #[error("there is no tool named {name:?}; the tools are: [{}]", known.join(", "))]
    Unknown { name: String, known: Vec<String> },
    #[error("invalid arguments for the tool {name:?}: {problem}")]
    Invalid { name: String, problem: String },
}

#[derive(Debug, Serialize)]
pub(crate) struct Tool {
    pub info: ToolInfo,
    argv: Vec<Vec<Segment>>,
    #[serde(skip)]
    validator: Validator,
}

#[derive(Debug, Serialize)]
enum Segment {
    Text(String),
    Parameter(String),
}

impl Tool {
    pub fn compile(spec: &ToolSpec, default: Verdict) -> Result<Self, String> {
        let argv: Vec<_> = spec.argv.iter().map(|word| segments(word)).collect();
        if !matches!(argv.first().map(Vec::as_slice), Some([Segment::Text(_)])) {
            return Err("argv must start with a program, which cannot be a parameter".to_owned());
        }
        let used = argv.iter().flatten().filter_map(|segment| match segment {
            Segment::Parameter(name) => Some(name.as_str()),
            Segment::Text(_) => None,
        });
        let parameters = closed_schema(spec.parameters.as_ref(), used)?;
        let validator = jsonschema::options()
            .with_pattern_options(PatternOptions::regex())
            .with_format(WORKSPACE_PATH, is_workspace_path)
            .should_validate_formats(true)
            .should_ignore_unknown_formats(false)
            .build(&parameters)
            .map_err(|error| format!("parameters is not a usable JSON Schema: {error}"))?;
        let info = ToolInfo {
            name: spec.name.clone(),
            description: spec.description.clone(),
            parameters,
            verdict: spec.verdict.unwrap_or(default),
            timeout: spec.timeout,
            rate: spec.rate,
            concurrency: spec.concurrency,
        };
        let tool = Self { info, argv, validator };
        if tool.pastes_into_code() {
            return Err("a parameter would become code; pass it to the script as an argument of its own".to_owned());
        }
        Ok(tool)
    }

    pub fn argv(&self, arguments: &Value) -> Result<Vec<String>, ToolError> {
        let none = json!({});
        let arguments = if arguments.is_null() { &none } else { arguments };
        let invalid = |problem| ToolError::Invalid { name: self.info.name.clone(), problem };
        self.check(arguments).map_err(invalid)?;
        self.argv.iter().map(|word| fill(word, arguments).map_err(invalid)).collect()
    }

    /// The argv with a likely value for each parameter.
    pub fn sample_argv(&self) -> Vec<String> {
        self.shapes(|name| Arg::known(name)).into_iter().map(|word| word.text).collect()
    }

    /// The argv with `free_text` for each parameter that is not a number, a boolean or one of a list.
    fn shapes(&self, free_text: impl Fn(&str) -> Arg) -> Vec<Arg> {
        let shape = |segment: &Segment| match segment {
            Segment::Text(text) => Arg::known(text),
            Segment::Parameter(name) => {
                let property = &self.info.parameters["properties"][name];
                match (scalar(&property["enum"][0]), property["type"].as_str()) {
                    (Ok(listed), _) => Arg::known(listed),
                    (Err(_), Some("integer" | "number" | "boolean")) => Arg::known("1"),
                    (Err(_), _) => free_text(name),
                }
            }
        };
        let join = |mut whole: Arg, part: Arg| {
            whole.append(&part);
            whole
        };
        self.argv.iter().map(|word| word.iter().map(shape).fold(Arg::default(), join)).collect()
    }

    /// Whether free text would end up in a script, or name the program that a wrapper runs.
    fn pastes_into_code(&self) -> bool {
        // If unknown values make more code unknown than fixed values do, a parameter is part of that code.
        let with_unknown_values = self.shapes(|_| Arg::with_gap("a", GapKind::Anything, ".b"));
        let with_fixed_values = self.shapes(|_| Arg::known("1"));
        analysis::count_unknown_code(with_unknown_values) > analysis::count_unknown_code(with_fixed_values)
    }

    fn check(&self, arguments: &Value) -> Result<(), String> {
        let describe = |error: jsonschema::ValidationError<'_>| {
            let path = error.instance_path().to_string();
            match path.strip_prefix('/') {
                Some(name) => format!("{name}: {}", error.masked_with("the value")),
                None => error.masked_with("the arguments").to_string(),
            }
        };
        let problems: Vec<_> = self.validator.iter_errors(arguments).take(5).map(describe).collect();
        if problems.is_empty() { Ok(()) } else { Err(problems.join("; ")) }
    }
}

fn is_workspace_path(path: &str) -> bool {
    !path.is_empty()
        && !path.starts_with('~')
        && !paths::contains_dot_dot(path)
        && paths::is_within(&paths::resolve(WORKSPACE, path), WORKSPACE)
}

/// Splits a word at each `{name}`. Other braces are plain text, as in `find -exec {}`, and `{{name}}` is the text
/// `{name}`.
fn segments(word: &str) -> Vec<Segment> {
    let is_name = |name: &str| {
        name.starts_with(|c: char| c.is_ascii_alphabetic() || c == '_')
            && name.chars().all(|c| c.is_ascii_alphanumeric() || "_-".contains(c))
    };
    let mut segments = Vec::new();
    let mut text = String::new();
    let mut rest = word;
    while let Some((before, after)) = rest.split_once('{') {
        text.push_str(before);
        let escaped = after.strip_prefix('{').and_then(|after| after.split_once("}}"));
        rest = if let Some((name, after)) = escaped.filter(|(name, _)| is_name(name)) {
            text.extend(["{", name, "}"]);
            after
        } else if let Some((name, after)) = after.split_once('}').filter(|(name, _)| is_name(name)) {
            segments.extend([Segment::Text(std::mem::take(&mut text)), Segment::Parameter(name.to_owned())]);
            after
        } else {
            text.push('{');
            after
        };
    }
    segments.push(Segment::Text(text + rest));
    segments.retain(|segment| !matches!(segment, Segment::Text(text) if text.is_empty()));
    segments
}

/// The schema with undeclared parameters refused and those in the argv required.
fn closed_schema<'a>(written: Option<&Value>, used: impl Iterator<Item = &'a str>) -> Result<Value, String> {
    let mut schema = match written {
        None => Map::new(),
        Some(Value::Object(schema)) if schema.get("type").is_none_or(|kind| kind == "object") => schema.clone(),
        Some(_) => return Err("parameters must be the schema of an object".to_owned()),
    };
    if written.is_some_and(has_reference) || schema.contains_key("patternProperties") {
        return Err("parameters must not use $ref or patternProperties".to_owned());
    }
    let properties = schema.entry("properties").or_insert_with(|| json!({})).clone();
    let mut required = schema.get("required").and_then(Value::as_array).cloned().unwrap_or_default();
    for name in used {
        let property = properties.get(name).ok_or_else(|| format!("argv uses {{{name}}}, which is not a parameter"))?;
        if matches!(property["type"].as_str(), Some("array" | "object" | "null")) {
            return Err(format!("the parameter {name} must be a string, a number or a boolean"));
        }
        if !required.iter().any(|known| known == name) {
            required.push(name.into());
        }
    }
    schema.insert("type".to_owned(), "object".into());
    schema.insert("required".to_owned(), required.into());
    schema.insert("additionalProperties".to_owned(), false.into());
    let mut schema = Value::Object(schema);
    schema.sort_all_objects();
    Ok(schema)
}

fn has_reference(schema: &Value) -> bool {
    let is_reference = |key: &str| matches!(key, "$ref" | "$dynamicRef" | "$recursiveRef");
    schema.as_object().is_some_and(|map| map.iter().any(|(key, value)| is_reference(key) || has_reference(value)))
        || schema.as_array().is_some_and(|values| values.iter().any(has_reference))
}

fn fill(word: &[Segment], arguments: &Value) -> Result<String, String> {
    let mut filled = String::new();
    for segment in word {
        match segment {
            Segment::Text(text) => filled.push_str(text),
            Segment::Parameter(name) => {
                let value = scalar(&arguments[name]).map_err(|problem| format!("{name}: the value {problem}"))?;
                // Many programs read `+x` as an option too, and `@x` as a file of further arguments.
                if filled.chars().all(|c| c == '-') && (value.is_empty() || value.starts_with(['-', '+', '@'])) {
                    return Err(format!("{name}: the value must not be empty or start with `-`, `+` or `@`"));
                }
                filled.push_str(&value);
            }
        }
    }
    Ok(filled)
}

fn scalar(value: &Value) -> Result<String, String> {
    match value {
        Value::String(text) if text.len() > MAX_VALUE_BYTES => Err(format!("is over {MAX_VALUE_BYTES} bytes long")),
        Value::String(text) if text.contains('\0') => Err("contains a NUL".to_owned()),
        Value::String(text) => Ok(text.clone()),
        // Protobuf carries every number as a float, and `3.0` is not what `--jobs` expects.
        Value::Number(number) => match number.as_f64() {
            Some(float) if number.is_f64() => Ok(float.to_string()),
            Some(_) | None => Ok(number.to_string()),
        },
        Value::Bool(flag) => Ok(flag.to_string()),
        Value::Null | Value::Array(_) | Value::Object(_) => Err("must be a string, a number or a boolean".to_owned()),
    }
}
