//! `policy check` and `policy test`.

use std::{path::PathBuf, sync::Arc};

use anyhow::{Context, bail};
use serde_json::json;
use thimble_model::text::{clip, visible};
use thimble_policy::{Command, PRESETS, Policies, Policy, PolicySpec, Request, Stdin, WORKSPACE, parse_documents};

use super::{Output, exec::variable, output::table};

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
        #[arg(short, long, value_name = "NAME=VALUE", value_parser = variable)]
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

pub fn explain(verdict: &str, reason: &str, parts: impl Iterator<Item = [String; 3]>) -> String {
    let parts: Vec<_> = parts
        .map(|[verdict, rule, text]| [verdict, if rule.is_empty() { "-".into() } else { rule }, clip(&text, 200)])
        .collect();
    let parts =
        if parts.is_empty() { String::new() } else { format!("\n\n{}", table(["VERDICT", "RULE", "PART"], parts)) };
    format!("{verdict}  {}{parts}", visible(reason))
}

fn read(file: &PathBuf) -> anyhow::Result<Vec<(String, PolicySpec)>> {
    let policies = (|| anyhow::Ok(parse_documents(&std::fs::read_to_string(file)?)?))()
        .with_context(|| file.display().to_string())?;
    anyhow::ensure!(!policies.is_empty(), "{} holds no CommandPolicy", file.display());
    Ok(policies)
}

fn choose(file: &PathBuf, wanted: Option<&String>) -> anyhow::Result<Policy> {
    let all = read(file)?;
    match all.iter().filter(|(name, _)| wanted.is_none_or(|wanted| name == wanted)).collect::<Vec<_>>()[..] {
        [(name, spec)] => Policy::compile(name, spec).with_context(|| format!("policy {name}")),
        _ => bail!(
            "choose one with --name: {}",
            all.iter().map(|(name, _)| name.as_str()).collect::<Vec<_>>().join(", ")
        ),
    }
}

pub fn run(verb: Verb, output: Output) -> anyhow::Result<u8> {
    match verb {
        Verb::Check { preset, file, name, cwd, env, command } => {
            let policy = match file {
                Some(file) => choose(&file, name.as_ref())?,
                None => preset.as_deref().and_then(Policy::preset).context("no such preset")?,
            };
            let cwd = thimble_policy::resolve_path(WORKSPACE, &cwd);
            let request = Request {
                command: Command::Text(&command),
                env: &env.into_iter().collect(),
                cwd: &cwd,
                stdin: Stdin::None,
            };
            let decision = Policies::new(Arc::new(policy), Vec::new()).judge(&request);
            let parts = decision
                .parts
                .iter()
                .map(|part| [part.verdict.to_string(), part.rule.clone().unwrap_or_default(), part.text.clone()]);
            output.value(&decision, || explain(&decision.verdict.to_string(), &decision.reason, parts)).map(|()| 0)
        }
        Verb::Test { file } => {
            let mut failed = false;
            for (name, spec) in read(&file)? {
                match Policy::compile(&name, &spec) {
                    Ok(policy) => {
                        let (version, examples) = (policy.version(), policy.example_count());
                        output.value(&json!({"name": name, "version": version, "examples": examples}), || {
                            visible(&format!("ok    {name}: version {version}, {examples} examples"))
                        })?;
                    }
                    Err(error) => {
                        failed = true;
                        output.value(&json!({"name": name, "error": error.to_string()}), || {
                            visible(&format!("FAIL  {name}: {error}"))
                        })?;
                    }
                }
            }
            Ok(failed.into())
        }
        Verb::Preset { name } => {
            let (_, text) = PRESETS.into_iter().find(|(known, _)| *known == name).context("no such preset")?;
            Ok(super::output::write(text.as_bytes()).map(|()| 0)?)
        }
    }
}
