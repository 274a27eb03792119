//! The command line: its verbs, and which module runs each.
//!
//! The doc comments on types that derive from clap are the help text.

mod approvals;
mod audit;
mod connection;
mod copy;
mod doctor;
mod doctor_store;
mod errors;
mod exec;
mod files;
mod forward;
mod history;
mod output;
mod policy;
mod processes;
mod sessions;
mod snapshots;
mod streaming;

use std::process::ExitCode;

use base64::{Engine, engine::general_purpose::URL_SAFE_NO_PAD};
use clap::{Parser, Subcommand};

use self::{connection::Remote, output::Output};

/// Policy-checked sandboxes for agents, on Kubernetes
#[derive(Parser)]
#[command(name = "thimble", version)]
struct Cli {
    #[command(subcommand)]
    verb: Verb,
    #[command(flatten)]
    connection: connection::Settings,
    #[arg(short, long, global = true, value_enum, default_value_t)]
    output: Output,
}

#[derive(Subcommand)]
enum Verb {
    #[command(flatten)]
    Remote(RemoteVerb),
    /// Judge commands and test policies, with no cluster
    #[command(subcommand)]
    Policy(policy::Verb),
    /// Check an install, and say what to fix
    Doctor,
    /// Make an API key, and the hash for a SandboxTenant's `apiKey`
    Key,
}

#[derive(Subcommand)]
enum RemoteVerb {
    #[command(flatten)]
    Session(sessions::Verb),
    /// Run a command, and exit with its code: 124 on a timeout, 126 if it is refused, 125 for other failures
    Exec(exec::Exec),
    /// Open a terminal
    Shell(exec::Shell),
    /// Manage commands that run detached
    #[command(subcommand)]
    Process(processes::Verb),
    /// List and call a policy's tools
    #[command(subcommand)]
    Tools(processes::ToolVerb),
    /// Copy a file or directory into or out of a sandbox
    Cp(copy::Copy),
    /// Work on a sandbox's files
    #[command(subcommand)]
    Files(files::Verb),
    /// Reach a port of a sandbox through a local one
    Forward(forward::Forward),
    /// Decide what the policy asks about
    #[command(subcommand)]
    Approvals(approvals::Verb),
    /// List a sandbox's checkpoints, with the commands between them and the files that changed
    History(history::History),
    /// Return a sandbox's files to just before the last command that changed any
    Undo(history::Undo),
    /// Keep and restore copies of a sandbox's files
    #[command(subcommand)]
    Snapshot(snapshots::Verb),
    /// Read and verify the audit trail
    #[command(subcommand)]
    Audit(audit::Verb),
    /// Administer a tenant
    #[command(subcommand)]
    Tenant(snapshots::TenantVerb),
}

pub fn main() -> ExitCode {
    let Cli { verb, connection, output } = Cli::parse();
    let runs_a_command = matches!(
        verb,
        Verb::Remote(RemoteVerb::Exec(_) | RemoteVerb::Shell(_) | RemoteVerb::Process(_) | RemoteVerb::Tools(_))
    );
    let code = match run_blocking(verb, &connection, output) {
        Ok(code) => code,
        Err(error) => {
            let reason = errors::report(&error, output);
            errors::exit_code(reason, runs_a_command)
        }
    };
    ExitCode::from(code)
}

fn run_blocking(verb: Verb, connection: &connection::Settings, output: Output) -> anyhow::Result<u8> {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let outcome = runtime.block_on(Box::pin(run(verb, connection, output)));
    // Dropping the runtime would wait for its blocking tasks, and one that reads stdin may never end.
    std::mem::forget(runtime);
    outcome
}

/// Returns the code to exit with.
async fn run(verb: Verb, connection: &connection::Settings, output: Output) -> anyhow::Result<u8> {
    match verb {
        Verb::Remote(verb) => {
            let remote = connection.connect(output).await?;
            run_remote(verb, &remote).await
        }
        Verb::Policy(verb) => policy::run(verb, output),
        Verb::Doctor => doctor::run(connection, output).await,
        Verb::Key => {
            print_new_key(output)?;
            Ok(0)
        }
    }
}

fn print_new_key(output: Output) -> anyhow::Result<()> {
    let secret: [u8; 32] = rand::random();
    let key = format!("thimble_{}", URL_SAFE_NO_PAD.encode(secret));
    let sha256 = thimble_model::names::sha256(key.as_bytes());
    let json = serde_json::json!({"key": key, "sha256": sha256});
    output.value(&json, || format!("key:    {key}\nsha256: {sha256}"))
}

async fn run_remote(verb: RemoteVerb, remote: &Remote) -> anyhow::Result<u8> {
    match verb {
        RemoteVerb::Exec(exec) => return exec.run(remote).await,
        RemoteVerb::Shell(shell) => return shell.run(remote).await,
        RemoteVerb::Process(verb) => return processes::run(verb, remote).await,
        RemoteVerb::Tools(verb) => return processes::run_tool(verb, remote).await,
        RemoteVerb::Audit(verb) => return audit::run(verb, remote).await,
        RemoteVerb::Session(verb) => sessions::run(verb, remote).await?,
        RemoteVerb::Cp(copy) => copy.run(remote).await?,
        RemoteVerb::Files(verb) => files::run(verb, remote).await?,
        RemoteVerb::Forward(forward) => forward.run(remote).await?,
        RemoteVerb::Approvals(verb) => approvals::run(verb, remote).await?,
        RemoteVerb::History(history) => history.run(remote).await?,
        RemoteVerb::Undo(undo) => undo.run(remote).await?,
        RemoteVerb::Snapshot(verb) => snapshots::run(verb, remote).await?,
        RemoteVerb::Tenant(verb) => snapshots::run_tenant(verb, remote).await?,
    }
    Ok(0)
}

#[cfg(test)]
mod tests {
    use clap::error::ErrorKind;

    use super::*;

    #[test]
    fn arguments_that_are_missing_or_contradict_each_other_are_refused() {
        let cases = [
            ("exec t -c ls", None),
            ("exec t -- ls -l", None),
            ("exec t", Some(ErrorKind::MissingRequiredArgument)),
            ("exec t -c ls -- ls", Some(ErrorKind::ArgumentConflict)),
            ("exec t -e NAME -c ls", Some(ErrorKind::ValueValidation)),
            ("open t --no-egress --host a.test", Some(ErrorKind::ArgumentConflict)),
            ("revoke-tokens t", Some(ErrorKind::MissingRequiredArgument)),
            ("approvals approve id --rule r", Some(ErrorKind::MissingRequiredArgument)),
            ("files chmod t path 755", None),
            ("files chmod t path 789", Some(ErrorKind::ValueValidation)),
        ];
        for (line, expected) in cases {
            let arguments = std::iter::once("thimble").chain(line.split(' '));
            let error = Cli::try_parse_from(arguments).err();
            assert_eq!(error.map(|error| error.kind()), expected, "{line}");
        }
    }
}
