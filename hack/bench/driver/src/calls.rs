//! Thimble's API, from the Rust client.

use std::time::{Duration, Instant};

use anyhow::ensure;
use futures::future::{join_all, try_join_all};
use serde_json::{Value, json};
use thimble::client::Client;
use thimble_proto::v1::{ExecRequest, GrepRequest, ListSessionsRequest, OpenSessionRequest};

use crate::{millis, repeat};

pub async fn exec(client: &Client, thread: &str, command: &str) -> anyhow::Result<()> {
    let request = ExecRequest { thread: thread.into(), command: command.into(), ..Default::default() };
    let result = client.exec().exec(request).await?.into_inner();
    ensure!(result.exit_code == 0 && !result.stdout.is_empty(), "{result:?}");
    Ok(())
}

pub async fn exec_rate(client: &Client, threads: &[String], period: Duration) -> anyhow::Result<Value> {
    let began = Instant::now();
    let count_commands = async |thread: &String| {
        let mut count = 0_u32;
        while began.elapsed() < period {
            exec(client, thread, "echo hi").await?;
            count += 1;
        }
        anyhow::Ok(count)
    };
    let total: u32 = try_join_all(threads.iter().map(count_commands)).await?.iter().sum();
    Ok(json!(f64::from(total) / began.elapsed().as_secs_f64()))
}

async fn open_session(client: &Client, thread: &str, template: &str) -> anyhow::Result<()> {
    let request = OpenSessionRequest { thread: thread.into(), template: template.into(), ..Default::default() };
    let opened = client.sessions().open_session(request).await?.into_inner();
    ensure!(opened.created, "the thread was open already");
    Ok(())
}

pub async fn open(client: &Client, thread: &str, template: &str) -> anyhow::Result<Value> {
    // A backend would already be connected and authenticated, so a first call is made before the clock starts.
    client.sessions().list_sessions(ListSessionsRequest { page_size: 1, ..Default::default() }).await?;
    let began = Instant::now();
    open_session(client, thread, template).await?;
    exec(client, thread, "echo hi").await?;
    Ok(json!(millis(began)))
}

pub async fn burst(client: &Client, prefix: &str, template: &str, count: usize) -> Value {
    let began = Instant::now();
    let outcomes =
        join_all((0..count).map(async |number| open_session(client, &format!("{prefix}-{number}"), template).await))
            .await;
    let errors: Vec<_> = outcomes.into_iter().filter_map(Result::err).map(|error| error.to_string()).collect();
    json!({"millis": millis(began), "errors": errors})
}

pub async fn grep(client: &Client, thread: &str, pattern: &str, count: usize) -> anyhow::Result<Value> {
    repeat(count, async || {
        let request = GrepRequest { thread: thread.into(), pattern: pattern.into(), ..Default::default() };
        let found = client.files().grep(request).await?.into_inner();
        ensure!(!found.matches.is_empty() && !found.truncated);
        Ok(())
    })
    .await
}
