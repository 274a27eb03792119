//! The tools that MCP offers in every session, and how their results are shown to a model.

use std::fmt::Write;

use rmcp::model::{JsonObject, Tool};
use schemars::JsonSchema;
use serde::{Deserialize, de::DeserializeOwned};
use thimble_proto::{
    Reason, Result,
    v1::{self, issue_token_request::Operation},
};

use super::{Server, Target};

/// What a model can usefully read at once.
const MAX_OUTPUT: u32 = 48 << 10;
const MAX_ENTRIES: u32 = 500;

/// Run a bash command in the sandbox. The policy may deny it, or ask a person first.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct RunCommand {
    command: String,
    /// Default: /workspace.
    cwd: Option<String>,
    timeout_seconds: Option<f64>,
    /// Why you run it, for whoever approves or audits.
    intent: Option<String>,
}

/// Read a text file, by lines.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct ReadFile {
    path: String,
    /// How many lines to skip.
    offset: Option<u64>,
    /// Default: 2000.
    limit: Option<u64>,
}

/// Create or replace a file, and any missing directories.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct WriteFile {
    path: String,
    content: String,
}

/// Replace exact text in a file. It must occur once, unless `replace_all` is set.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct EditFile {
    path: String,
    old_text: String,
    new_text: String,
    replace_all: Option<bool>,
}

/// List a directory or, with a glob pattern, the files below it that match.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct ListFiles {
    /// Default: /workspace.
    path: Option<String>,
    /// For example `**/*.py`.
    glob: Option<String>,
}

/// Find lines in files, leaving out what .gitignore names.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct SearchFiles {
    /// Literal text, unless `regex` is set.
    pattern: String,
    /// Default: /workspace.
    path: Option<String>,
    /// Search only the files that match, such as `*.py`.
    glob: Option<String>,
    regex: Option<bool>,
    ignore_case: Option<bool>,
}

type Describe = fn(&'static str) -> Tool;

pub const BUILT_IN: [(&str, Operation, Describe); 6] = [
    ("run_command", Operation::Exec, describe::<RunCommand>),
    ("read_file", Operation::ReadFiles, describe::<ReadFile>),
    ("write_file", Operation::WriteFiles, describe::<WriteFile>),
    ("edit_file", Operation::WriteFiles, describe::<EditFile>),
    ("list_files", Operation::ReadFiles, describe::<ListFiles>),
    ("search_files", Operation::ReadFiles, describe::<SearchFiles>),
];

fn describe<T: JsonSchema>(name: &'static str) -> Tool {
    let mut schema = schemars::schema_for!(T).as_object().cloned().unwrap_or_default();
    schema.remove("title");
    let description =
        schema.remove("description").and_then(|text| text.as_str().map(str::to_owned)).unwrap_or_default();
    Tool::new(name, description, schema)
}

impl Server {
    pub(super) async fn call(&self, target: &Target, name: &str, arguments: JsonObject) -> Result<String> {
        let Target { caller, tenant, thread } = target.clone();
        Ok(match name {
            "run_command" => {
                let RunCommand { command, cwd, timeout_seconds, intent } = read(arguments)?;
                let options = intent.map(|intent| v1::CallOptions { intent, ..Default::default() });
                let (cwd, timeout_seconds) = (cwd.unwrap_or_default(), timeout_seconds.unwrap_or_default());
                show_result(
                    &self
                        .commands
                        .exec(
                            caller,
                            v1::ExecRequest {
                                tenant,
                                thread,
                                command,
                                cwd,
                                timeout_seconds,
                                options,
                                max_output_bytes: MAX_OUTPUT,
                                ..Default::default()
                            },
                        )
                        .await?,
                )
            }
            "read_file" => {
                let ReadFile { path, offset, limit } = read(arguments)?;
                let (line_offset, line_limit) = (offset.unwrap_or(0), limit.unwrap_or(2000).max(1));
                show_file(
                    &self
                        .files
                        .call(
                            caller,
                            v1::ReadRequest {
                                tenant,
                                thread,
                                path,
                                line_offset,
                                line_limit,
                                max_bytes: u64::from(MAX_OUTPUT) * 2,
                                ..Default::default()
                            },
                        )
                        .await
                        .result?,
                    line_offset,
                )
            }
            "write_file" => {
                let WriteFile { path, content } = read(arguments)?;
                format!(
                    "Wrote {} bytes.",
                    self.files
                        .call(
                            caller,
                            v1::WriteRequest { tenant, thread, path, content: content.into(), ..Default::default() }
                        )
                        .await
                        .result?
                        .size
                )
            }
            "edit_file" => {
                let EditFile { path, old_text, new_text, replace_all } = read(arguments)?;
                let edit = self
                    .files
                    .call(
                        caller,
                        v1::EditRequest {
                            tenant,
                            thread,
                            path,
                            old_text: old_text.into(),
                            new_text: new_text.into(),
                            replace_all: replace_all == Some(true),
                            ..Default::default()
                        },
                    )
                    .await
                    .result?;
                format!("Replaced {} occurrence(s).", edit.replacements)
            }
            "list_files" => {
                let ListFiles { path, glob } = read(arguments)?;
                let (path, show) = (path.unwrap_or_default(), |file: &v1::FileInfo| {
                    format!("{}{}", file.path, if file.kind() == v1::FileKind::Directory { "/" } else { "" })
                });
                if let Some(pattern) = glob {
                    let found = self
                        .files
                        .call(
                            caller,
                            v1::GlobRequest {
                                tenant,
                                thread,
                                path,
                                pattern,
                                any_depth: true,
                                skip_ignored: true,
                                max_matches: MAX_ENTRIES,
                                ..Default::default()
                            },
                        )
                        .await
                        .result?;
                    show_list(found.matches.iter().map(show), found.truncated)
                } else {
                    let found = self
                        .files
                        .call(
                            caller,
                            v1::ListRequest { tenant, thread, path, max_entries: MAX_ENTRIES, ..Default::default() },
                        )
                        .await
                        .result?;
                    show_list(found.entries.iter().map(show), found.truncated)
                }
            }
            "search_files" => {
                let SearchFiles { pattern, path, glob, regex, ignore_case } = read(arguments)?;
                let (path, glob, regex, ignore_case) = (
                    path.unwrap_or_default(),
                    glob.unwrap_or_default(),
                    regex == Some(true),
                    ignore_case == Some(true),
                );
                let found = self
                    .files
                    .call(
                        caller,
                        v1::GrepRequest {
                            tenant,
                            thread,
                            pattern,
                            path,
                            glob,
                            regex,
                            ignore_case,
                            skip_ignored: true,
                            max_matches: MAX_ENTRIES,
                            ..Default::default()
                        },
                    )
                    .await
                    .result?;
                let show = |found: &v1::GrepMatch| {
                    found
                        .line
                        .as_ref()
                        .map(|line| format!("{}:{}:{}", found.path, line.number, String::from_utf8_lossy(&line.text)))
                };
                show_list(found.matches.iter().filter_map(show), found.truncated)
            }
            _ => {
                let (name, arguments_json) = (name.to_owned(), serde_json::Value::Object(arguments).to_string());
                show_result(
                    &self
                        .commands
                        .call_tool(
                            caller,
                            v1::CallToolRequest {
                                tenant,
                                thread,
                                name,
                                arguments_json,
                                max_output_bytes: MAX_OUTPUT,
                                ..Default::default()
                            },
                        )
                        .await?,
                )
            }
        })
    }
}

fn read<T: DeserializeOwned>(arguments: JsonObject) -> Result<T> {
    serde_json::from_value(arguments.into())
        .map_err(|error| Reason::InvalidArgument.because(format!("The arguments do not fit: {error}.")))
}

fn show_result(result: &v1::ExecResponse) -> String {
    let mut text = String::from_utf8_lossy(&result.stdout).into_owned();
    if !result.stderr.is_empty() {
        let _ = write!(text, "\n[stderr]\n{}", String::from_utf8_lossy(&result.stderr));
    }
    for remark in result.remarks() {
        let _ = write!(text, "\n[{remark}]");
    }
    format!("{text}\n[exit code {}]", result.exit_code)
}

fn show_file(file: &v1::ReadResponse, skipped: u64) -> String {
    if file.binary {
        return format!("[a binary file of {} bytes]", file.size);
    }
    let text = String::from_utf8_lossy(&file.content);
    if file.next_offset >= file.size {
        return text.into_owned();
    }
    format!("{text}\n[there is more: read on with offset {}]", skipped + text.lines().count() as u64)
}

fn show_list(lines: impl Iterator<Item = String>, truncated: bool) -> String {
    let lines: Vec<_> = lines.chain(truncated.then(|| "[there are more; narrow the search]".into())).collect();
    if lines.is_empty() { "[nothing found]".into() } else { lines.join("\n") }
}
