//! The timed loops of `make bench`. Each prints one JSON value; times are in milliseconds.

mod baselines;
mod calls;
mod simulation;

use std::time::{Duration, Instant};

use anyhow::Context;
use clap::Parser;
use serde_json::{Value, json};
use thimble::client::Client;

const NAMESPACE: &str = "thimble-sandboxes";

#[derive(Parser)]
enum Work {
    /// Run inside a pod: the times of spawning /bin/echo, one after another
    Spawn { count: usize },
    /// Run inside a pod: spawns per second on every core
    SpawnRate { seconds: u64 },
    /// The times of `echo hi` through the API server's `pods/exec`
    PodsExec { pod: String, count: usize },
    /// The times of patching an annotation of a pod
    ApiWrite { pod: String, count: usize },
    /// From create to Ready, for a pod or a session
    Ready { manifest: String },
    /// The times of a command, run again and again
    Exec { thread: String, command: String, count: usize },
    /// Commands per second, with one caller for each thread
    ExecRate { seconds: u64, threads: Vec<String> },
    /// From `OpenSession` to the first command's output
    Open { thread: String, template: String },
    /// Opens all at once, and gives the errors
    Burst { prefix: String, template: String, count: usize },
    /// The times of a search of the workspace
    Grep { thread: String, pattern: String, count: usize },
    /// Creates sessions of a template whose pods no scheduler places
    Populate { tenant: String, template: String, from: usize, to: usize },
    /// Plays the kubelet for those pods, until it is ended
    Simulate { template: String },
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> anyhow::Result<()> {
    let result = match Work::parse() {
        Work::Spawn { count } => repeat(count, async || baselines::spawn()).await?,
        Work::SpawnRate { seconds } => baselines::spawn_rate(Duration::from_secs(seconds))?,
        Work::PodsExec { pod, count } => baselines::pods_exec(&pod, count).await?,
        Work::ApiWrite { pod, count } => baselines::api_write(&pod, count).await?,
        Work::Ready { manifest } => baselines::ready(serde_json::from_str(&manifest)?).await?,
        Work::Exec { thread, command, count } => {
            let client = connect().await?;
            repeat(count, async || calls::exec(&client, &thread, &command).await).await?
        }
        Work::ExecRate { seconds, threads } => {
            calls::exec_rate(&connect().await?, &threads, Duration::from_secs(seconds)).await?
        }
        Work::Open { thread, template } => calls::open(&connect().await?, &thread, &template).await?,
        Work::Burst { prefix, template, count } => calls::burst(&connect().await?, &prefix, &template, count).await,
        Work::Grep { thread, pattern, count } => calls::grep(&connect().await?, &thread, &pattern, count).await?,
        Work::Populate { tenant, template, from, to } => simulation::populate(&tenant, &template, from..to).await?,
        Work::Simulate { template } => simulation::play_kubelet(&template).await?,
    };
    println!("{result}");
    Ok(())
}

async fn connect() -> anyhow::Result<Client> {
    let setting = |name: &str| std::env::var(name).with_context(|| name.to_owned());
    let address = setting("THIMBLE_ADDR")?;
    let ca = std::fs::read(setting("THIMBLE_CA_FILE")?)?;
    let token = setting("THIMBLE_TOKEN")?;
    Client::connect(&address, Some(&ca), None, &token).await
}

fn millis(since: Instant) -> f64 {
    since.elapsed().as_secs_f64() * 1000.0
}

/// The time of each run, after a tenth as many that are not counted.
async fn repeat(count: usize, mut work: impl AsyncFnMut() -> anyhow::Result<()>) -> anyhow::Result<Value> {
    let warm_up = count / 10;
    let mut times = Vec::new();
    for _ in 0..warm_up + count {
        let began = Instant::now();
        work().await?;
        times.push(millis(began));
    }
    Ok(json!(times[warm_up..]))
}
