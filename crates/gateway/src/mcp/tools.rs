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
    /// Any name but those of `BUILT_IN` is a tool of the session's policy.
    pub(super) async fn call(&self, target: Target, name: &str, arguments: JsonObject) -> Result<String> {
        match name {
            "run_command" => self.run_command(target, parse(arguments)?).await,
            "read_file" => self.read_file(target, parse(arguments)?).await,
            "write_file" => self.write_file(target, parse(arguments)?).await,
            "edit_file" => self.edit_file(target, parse(arguments)?).await,
            "list_files" => self.list_files(target, parse(arguments)?).await,
            "search_files" => self.search_files(target, parse(arguments)?).await,
            _ => self.call_policy_tool(target, name, arguments).await,
        }
    }

    async fn run_command(&self, target: Target, arguments: RunCommand) -> Result<String> {
        let request = v1::ExecRequest {
            tenant: target.tenant,
            thread: target.thread,
            command: arguments.command,
            cwd: arguments.cwd.unwrap_or_default(),
            timeout_seconds: arguments.timeout_seconds.unwrap_or_default(),
            options: arguments.intent.map(|intent| v1::CallOptions { intent, ..Default::default() }),
            max_output_bytes: MAX_OUTPUT,
            ..Default::default()
        };
        let result = self.commands.exec(target.caller, request).await?;
        Ok(show_result(&result))
    }

    async fn read_file(&self, target: Target, arguments: ReadFile) -> Result<String> {
        let line_offset = arguments.offset.unwrap_or(0);
        let request = v1::ReadRequest {
            tenant: target.tenant,
            thread: target.thread,
            path: arguments.path,
            line_offset,
            line_limit: arguments.limit.unwrap_or(2000).max(1),
            max_bytes: u64::from(MAX_OUTPUT) * 2,
            ..Default::default()
        };
        let file = self.files.call(target.caller, request).await.result?;
        Ok(show_file(&file, line_offset))
    }

    async fn write_file(&self, target: Target, arguments: WriteFile) -> Result<String> {
        let request = v1::WriteRequest {
            tenant: target.tenant,
            thread: target.thread,
            path: arguments.path,
            content: arguments.content.into(),
            ..Default::default()
        };
        let written = self.files.call(target.caller, request).await.result?;
        Ok(format!("Wrote {} bytes.", written.size))
    }

    async fn edit_file(&self, target: Target, arguments: EditFile) -> Result<String> {
        let request = v1::EditRequest {
            tenant: target.tenant,
            thread: target.thread,
            path: arguments.path,
            old_text: arguments.old_text.into(),
            new_text: arguments.new_text.into(),
            replace_all: arguments.replace_all.unwrap_or(false),
            ..Default::default()
        };
        let edit = self.files.call(target.caller, request).await.result?;
        Ok(format!("Replaced {} occurrence(s).", edit.replacements))
    }

    async fn list_files(&self, target: Target, arguments: ListFiles) -> Result<String> {
        let Target { caller, tenant, thread } = target;
        let path = arguments.path.unwrap_or_default();
        let Some(pattern) = arguments.glob else {
            let request = v1::ListRequest { tenant, thread, path, max_entries: MAX_ENTRIES, ..Default::default() };
            let found = self.files.call(caller, request).await.result?;
            return Ok(show_list(found.entries.iter().map(show_entry), found.truncated));
        };
        let request = v1::GlobRequest {
            tenant,
            thread,
            path,
            pattern,
            any_depth: true,
            skip_ignored: true,
            max_matches: MAX_ENTRIES,
            ..Default::default()
        };
        let found = self.files.call(caller, request).await.result?;
        Ok(show_list(found.matches.iter().map(show_entry), found.truncated))
    }

    async fn search_files(&self, target: Target, arguments: SearchFiles) -> Result<String> {
        let request = v1::GrepRequest {
            tenant: target.tenant,
            thread: target.thread,
            pattern: arguments.pattern,
            path: arguments.path.unwrap_or_default(),
            glob: arguments.glob.unwrap_or_default(),
            regex: arguments.regex.unwrap_or(false),
            ignore_case: arguments.ignore_case.unwrap_or(false),
            skip_ignored: true,
            max_matches: MAX_ENTRIES,
            ..Default::default()
        };
        let found = self.files.call(target.caller, request).await.result?;
        Ok(show_list(found.matches.iter().filter_map(show_match), found.truncated))
    }

    async fn call_policy_tool(&self, target: Target, name: &str, arguments: JsonObject) -> Result<String> {
        let request = v1::CallToolRequest {
            tenant: target.tenant,
            thread: target.thread,
            name: name.to_owned(),
            arguments_json: serde_json::Value::Object(arguments).to_string(),
            max_output_bytes: MAX_OUTPUT,
            ..Default::default()
        };
        let result = self.commands.call_tool(target.caller, request).await?;
        Ok(show_result(&result))
    }
}

fn parse<T: DeserializeOwned>(arguments: JsonObject) -> Result<T> {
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

fn show_entry(file: &v1::FileInfo) -> String {
    let suffix = if file.kind() == v1::FileKind::Directory { "/" } else { "" };
    format!("{}{suffix}", file.path)
}

fn show_match(found: &v1::GrepMatch) -> Option<String> {
    let line = found.line.as_ref()?;
    Some(format!("{}:{}:{}", found.path, line.number, String::from_utf8_lossy(&line.text)))
}

fn show_list(lines: impl Iterator<Item = String>, truncated: bool) -> String {
    let lines: Vec<_> = lines.chain(truncated.then(|| "[there are more; narrow the search]".into())).collect();
    if lines.is_empty() { "[nothing found]".into() } else { lines.join("\n") }
}
