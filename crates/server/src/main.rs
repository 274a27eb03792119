//! `thimble-server`: starts one of Thimble's parts. The chart runs it.

use std::{process::ExitCode, time::Duration};

use clap::Parser;
use thimble_model::{resources, text::with_causes};
use thimble_runtime::cluster::Install;

/// A call makes many small allocations on several threads, which the system's allocator is slower at.
#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

#[derive(Parser)]
#[command(name = "thimble-server", version)]
enum Part {
    /// Reconcile sessions, templates and tenants
    Operator(Box<thimble_operator::Args>),
    /// Serve the API
    Gateway(Box<thimble_gateway::Args>),
    /// Be the sandboxes' proxy and name server
    Egress(Box<thimble_egress::Args>),
    /// Save every session's files and remove the sandbox pods, before an uninstall
    Uninstall(Install),
    /// Try the store, for `thimble doctor`
    CheckStore(thimble_store::Settings),
    /// Check that the sandboxes would go on working, and apply the CustomResourceDefinitions, before an upgrade
    PrepareUpgrade(thimble_operator::upgrade::Args),
    /// Print the CustomResourceDefinitions
    Crds,
}

fn main() -> ExitCode {
    match run_to_end(Part::parse()) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("thimble-server: {}", with_causes(&*error));
            ExitCode::FAILURE
        }
    }
}

fn run_to_end(part: Part) -> anyhow::Result<()> {
    let runtime = tokio::runtime::Runtime::new()?;
    let outcome = runtime.block_on(Box::pin(run(part)));
    // The part has finished what it must, and a task that blocks must not keep the process.
    runtime.shutdown_background();
    outcome
}

async fn run(part: Part) -> anyhow::Result<()> {
    match part {
        Part::Operator(args) => Box::pin(thimble_operator::run(*args)).await,
        Part::Gateway(args) => thimble_gateway::run(*args).await,
        Part::Egress(args) => thimble_egress::run(*args).await,
        Part::Uninstall(install) => thimble_operator::uninstall::run(install).await,
        Part::CheckStore(settings) => {
            let outcome = thimble_store::check(&settings, Duration::from_secs(15)).await;
            outcome.map_err(|failure| anyhow::Error::msg(failure.message))
        }
        Part::PrepareUpgrade(args) => thimble_operator::upgrade::run(args).await,
        Part::Crds => {
            let definitions: Vec<_> = resources::definitions().iter().map(|crd| serde_json::json!(crd)).collect();
            print!("{}", serde_saphyr::to_string_multiple(&definitions)?);
            Ok(())
        }
    }
}
