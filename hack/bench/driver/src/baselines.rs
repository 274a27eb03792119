//! What the same work costs without Thimble.

use std::{
    process::Command,
    time::{Duration, Instant},
};

use anyhow::{Context, ensure};
use futures::{StreamExt, TryStreamExt};
use k8s_openapi::api::core::v1::Pod;
use kube::{
    Api, Client, ResourceExt,
    api::{ApiResource, AttachParams, DynamicObject, GroupVersionKind, Patch, PatchParams, PostParams},
    runtime::watcher::{Config, Event, watcher},
};
use serde_json::{Value, json};
use tokio::io::AsyncReadExt;

use crate::{NAMESPACE, millis, repeat};

pub fn spawn() -> anyhow::Result<()> {
    ensure!(Command::new("/bin/echo").arg("hi").output()?.stdout == b"hi\n");
    Ok(())
}

pub fn spawn_rate(period: Duration) -> anyhow::Result<Value> {
    let end = Instant::now() + period;
    let cores = std::thread::available_parallelism()?.get();
    let workers: Vec<_> = (0..cores * 2).map(|_| std::thread::spawn(move || spawn_until(end))).collect();
    let mut total = 0_u32;
    for worker in workers {
        total += worker.join().ok().context("a worker panicked")??;
    }
    Ok(json!(f64::from(total) / period.as_secs_f64()))
}

fn spawn_until(end: Instant) -> anyhow::Result<u32> {
    let mut count = 0;
    while Instant::now() < end {
        spawn()?;
        count += 1;
    }
    Ok(count)
}

pub async fn pods() -> anyhow::Result<Api<Pod>> {
    Ok(Api::namespaced(Client::try_default().await?, NAMESPACE))
}

pub async fn pods_exec(pod: &str, count: usize) -> anyhow::Result<Value> {
    let pods = pods().await?;
    repeat(count, async || {
        let mut process = pods.exec(pod, ["echo", "hi"], &AttachParams::default().container("sandbox")).await?;
        let mut output = String::new();
        process.stdout().context("no stdout")?.read_to_string(&mut output).await?;
        ensure!(output == "hi\n");
        Ok(process.join().await?)
    })
    .await
}

pub async fn api_write(pod: &str, count: usize) -> anyhow::Result<Value> {
    let pods = pods().await?;
    let began = Instant::now();
    repeat(count, async || {
        // The value differs each time, because the API server does not store a patch that changes nothing.
        let patch = Patch::Merge(json!({"metadata": {"annotations": {"bench": millis(began).to_string()}}}));
        Ok(pods.patch(pod, &PatchParams::default(), &patch).await.map(drop)?)
    })
    .await
}

fn is_ready(object: &DynamicObject) -> bool {
    let Some(conditions) = object.data["status"]["conditions"].as_array() else { return false };
    conditions.iter().any(|condition| condition["type"] == "Ready" && condition["status"] == "True")
}

pub async fn ready(object: DynamicObject) -> anyhow::Result<Value> {
    let types = object.types.as_ref().context("no kind")?;
    let kind = ApiResource::from_gvk(&GroupVersionKind::try_from(types)?);
    let api = Api::<DynamicObject>::namespaced_with(Client::try_default().await?, NAMESPACE, &kind);
    let by_name = Config::default().fields(&format!("metadata.name={}", object.name_any()));
    let mut events = watcher(api.clone(), by_name).boxed();
    let became_ready = tokio::spawn(async move {
        while let Some(event) = events.try_next().await? {
            if matches!(event, Event::Apply(current) if is_ready(&current)) {
                break;
            }
        }
        anyhow::Ok(())
    });
    // The watch and a second connection are set up before the clock starts.
    tokio::time::sleep(Duration::from_millis(100)).await;
    api.get_opt(&object.name_any()).await?;
    let began = Instant::now();
    api.create(&PostParams::default(), &object).await?;
    became_ready.await??;
    Ok(json!(millis(began)))
}
