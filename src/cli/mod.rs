//! The command line: its verbs, exit codes and error messages.

mod approvals;
mod audit;
mod connection;
mod copy;
mod doctor;
mod exec;
mod files;
mod forward;
mod output;
mod policy;
mod processes;
mod sessions;
mod snapshots;

use std::process::ExitCode;

use base64::Engine;
use clap::{Parser, Subcommand};
use thimble_model::text;
use thimble_proto::Reason;

use self::{connection::Remote, output::Output};

/// What `exec` exits with when the command has no code of its own.
const TIMED_OUT: u8 = 124;
const FAILED: u8 = 125;
const DENIED: u8 = 126;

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
    let passes_on_codes = matches!(
        verb,
        Verb::Remote(RemoteVerb::Exec(_) | RemoteVerb::Shell(_) | RemoteVerb::Process(_) | RemoteVerb::Tools(_))
    );
    let mut runtime = tokio::runtime::Builder::new_current_thread();
    let outcome = runtime.enable_all().build().map_err(anyhow::Error::from).and_then(|runtime| {
        let outcome = runtime.block_on(Box::pin(run(verb, &connection, output)));
        // Nothing is left to do, and a read of stdin would never end.
        std::mem::forget(runtime);
        outcome
    });
    ExitCode::from(outcome.unwrap_or_else(|error| {
        let reason = report(&error, output);
        let is_refused = matches!(
            reason,
            Some(Reason::PolicyDenied | Reason::ApprovalRequired | Reason::ApprovalRejected | Reason::OutOfScope)
        );
        if !passes_on_codes {
            1
        } else if is_refused {
            DENIED
        } else {
            FAILED
        }
    }))
}

async fn run(verb: Verb, connection: &connection::Settings, output: Output) -> anyhow::Result<u8> {
    match verb {
        Verb::Remote(verb) => return run_remote(verb, &connection.connect(output).await?).await,
        Verb::Policy(verb) => return policy::run(verb, output),
        Verb::Doctor => return doctor::run(connection, output).await,
        Verb::Key => {
            let key = format!(
                "thimble_{}",
                base64::engine::general_purpose::URL_SAFE_NO_PAD.encode(rand::random::<[u8; 32]>())
            );
            let sha256 = thimble_model::names::sha256(key.as_bytes());
            output.value(&serde_json::json!({"key": key, "sha256": sha256}), || {
                format!("key:    {key}\nsha256: {sha256}")
            })?;
        }
    }
    Ok(0)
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
        RemoteVerb::Snapshot(verb) => snapshots::run(verb, remote).await?,
        RemoteVerb::Tenant(verb) => snapshots::run_tenant(verb, remote).await?,
    }
    Ok(0)
}

fn report(error: &anyhow::Error, output: Output) -> Option<Reason> {
    if error.downcast_ref::<std::io::Error>().is_some_and(|error| error.kind() == std::io::ErrorKind::BrokenPipe) {
        return None;
    }
    let status = error.downcast_ref::<tonic::Status>();
    let (reason, message) = (
        status.and_then(Reason::of),
        status.map_or_else(|| text::with_causes(&**error), |status| status.message().to_owned()),
    );
    if output == Output::Json {
        let metadata = status.and_then(tonic_types::StatusExt::get_details_error_info).map(|info| info.metadata);
        eprintln!(
            "{}",
            output::json_line(
                &serde_json::json!({"error": {"reason": reason.map(Reason::as_str), "message": message, "metadata": metadata}})
            )
        );
    } else {
        let lines: Vec<_> = message.split('\n').map(text::visible).collect();
        eprintln!(
            "thimble: {}{}",
            reason.map(|reason| format!("{}: ", reason.as_str())).unwrap_or_default(),
            lines.join(if status.is_some() { "\\n" } else { "\n" })
        );
    }
    reason
}
