//! `policy check` and `policy test`.

use std::{
    path::{Path, PathBuf},
    sync::Arc,
};

use anyhow::{Context, bail};
use serde_json::json;
use thimble_model::text::{clip, visible};
use thimble_policy::{Command, PRESETS, Policies, Policy, PolicySpec, Request, Stdin, WORKSPACE, parse_documents};

use super::{Output, exec::parse_variable, output::table};

#[derive(clap::Subcommand)]
pub enum Verb {
    /// Judge a command, and explain each of its parts. The first word printed is the verdict
    #[command(group(clap::ArgGroup::new("policy").required(true).args(["preset", "file"])))]
    Check {
        #[arg(long, value_parser = PRESETS.map(|(name, _)| name))]
        preset: Option<String>,
        /// A file with a CommandPolicy
        #[arg(short, long)]
        file: Option<PathBuf>,
        /// Which, if the file has several
        #[arg(long, requires = "file")]
        name: Option<String>,
        #[arg(long, default_value = WORKSPACE)]
        cwd: String,
        #[arg(short, long, value_name = "NAME=VALUE", value_parser = parse_variable)]
        env: Vec<(String, String)>,
        #[arg(allow_hyphen_values = true)]
        command: String,
    },
    /// Compile the policies of a file, and run their examples
    Test { file: PathBuf },
    /// Print a preset
    Preset {
        #[arg(value_parser = PRESETS.map(|(name, _)| name))]
        name: String,
    },
}

/// One part of a command, with the verdict on it.
pub struct JudgedPart {
    pub verdict: String,
    /// Empty if no rule matched.
    pub rule: String,
    pub text: String,
}

/// The verdict and its reason on the first line, and then a table of the command's parts.
pub fn explain(verdict: &str, reason: &str, parts: impl Iterator<Item = JudgedPart>) -> String {
    let headline = format!("{verdict}  {}", visible(reason));
    let row = |part: JudgedPart| {
        let rule = if part.rule.is_empty() { "-".into() } else { part.rule };
        [part.verdict, rule, clip(&part.text, 200)]
    };
    let rows: Vec<_> = parts.map(row).collect();
    if rows.is_empty() {
        return headline;
    }
    format!("{headline}\n\n{}", table(["VERDICT", "RULE", "PART"], rows))
}

/// The name and spec of each CommandPolicy in a file.
fn read_policies(file: &Path) -> anyhow::Result<Vec<(String, PolicySpec)>> {
    let file_name = || file.display().to_string();
    let text = std::fs::read_to_string(file).with_context(file_name)?;
    let policies = parse_documents(&text).with_context(file_name)?;
    anyhow::ensure!(!policies.is_empty(), "{} holds no CommandPolicy", file.display());
    Ok(policies)
}

/// Compiles the policy that has the wanted name or, if none is wanted, the file's only one.
fn load_policy(file: &Path, wanted: Option<&str>) -> anyhow::Result<Policy> {
    let policies = read_policies(file)?;
    let matching: Vec<_> = policies.iter().filter(|(name, _)| wanted.is_none_or(|wanted| name == wanted)).collect();
    let [(name, spec)] = matching[..] else {
        let names: Vec<_> = policies.iter().map(|(name, _)| name.as_str()).collect();
        bail!("choose one with --name: {}", names.join(", "));
    };
    Policy::compile(name, spec).with_context(|| format!("policy {name}"))
}

pub fn run(verb: Verb, output: Output) -> anyhow::Result<u8> {
    match verb {
        Verb::Check { preset, file, name, cwd, env, command } => {
            let policy = match file {
                Some(file) => load_policy(&file, name.as_deref())?,
                None => preset.as_deref().and_then(Policy::preset).context("no such preset")?,
            };
            let cwd = thimble_policy::resolve_path(WORKSPACE, &cwd);
            let env = env.into_iter().collect();
            let request = Request { command: Command::Text(&command), env: &env, cwd: &cwd, stdin: Stdin::None };
            let decision = Policies::new(Arc::new(policy), Vec::new()).judge(&request);
            let parts = decision.parts.iter().map(|part| JudgedPart {
                verdict: part.verdict.to_string(),
                rule: part.rule.clone().unwrap_or_default(),
                text: part.text.clone(),
            });
            output.value(&decision, || explain(&decision.verdict.to_string(), &decision.reason, parts))?;
            Ok(0)
        }
        Verb::Test { file } => test_policies(&file, output),
        Verb::Preset { name } => {
            let (_, text) = PRESETS.into_iter().find(|(known, _)| *known == name).context("no such preset")?;
            super::output::write(text.as_bytes())?;
            Ok(0)
        }
    }
}

/// Compiling a policy also runs its examples. Returns 1 if any policy fails.
fn test_policies(file: &Path, output: Output) -> anyhow::Result<u8> {
    let mut failed = false;
    for (name, spec) in read_policies(file)? {
        match Policy::compile(&name, &spec) {
            Ok(policy) => {
                let version = policy.version();
                let examples = policy.example_count();
                let json = json!({"name": name, "version": version, "examples": examples});
                output.value(&json, || visible(&format!("ok    {name}: version {version}, {examples} examples")))?;
            }
            Err(error) => {
                failed = true;
                let json = json!({"name": name, "error": error.to_string()});
                output.value(&json, || visible(&format!("FAIL  {name}: {error}")))?;
            }
        }
    }
    Ok(u8::from(failed))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_explanation_begins_with_the_verdict() {
        let part = |rule: &str| JudgedPart { verdict: "deny".into(), rule: rule.into(), text: "rm x".into() };
        let cases = [
            (vec![], "deny  No."),
            (vec![part("rm"), part("")], "deny  No.\n\nVERDICT  RULE  PART\ndeny     rm    rm x\ndeny     -     rm x"),
        ];
        for (parts, expected) in cases {
            assert_eq!(explain("deny", "No.", parts.into_iter()), expected);
        }
    }
}
