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
    let count =
        move || (0..u32::MAX).take_while(|_| Instant::now() < end).try_fold(0, |count, _| spawn().map(|()| count + 1));
    let workers: Vec<_> =
        (0..std::thread::available_parallelism()?.get() * 2).map(|_| std::thread::spawn(count)).collect();
    let total: u32 = workers
        .into_iter()
        .map(|worker| worker.join().ok().context("a worker panicked")?)
        .sum::<anyhow::Result<_>>()?;
    Ok(json!(f64::from(total) / period.as_secs_f64()))
}

pub async fn pods() -> anyhow::Result<Api<Pod>> {
    Ok(Api::namespaced(Client::try_default().await?, NAMESPACE))
}

pub async fn pods_exec(pod: &str, count: usize) -> anyhow::Result<Value> {
    let pods = pods().await?;
    repeat(count, async || {
        let (mut process, mut output) =
            (pods.exec(pod, ["echo", "hi"], &AttachParams::default().container("sandbox")).await?, String::new());
        process.stdout().context("no stdout")?.read_to_string(&mut output).await?;
        ensure!(output == "hi\n");
        Ok(process.join().await?)
    })
    .await
}

pub async fn api_write(pod: &str, count: usize) -> anyhow::Result<Value> {
    let (pods, began) = (pods().await?, Instant::now());
    repeat(count, async || {
        let patch = Patch::Merge(json!({"metadata": {"annotations": {"bench": millis(began).to_string()}}}));
        Ok(pods.patch(pod, &PatchParams::default(), &patch).await.map(drop)?)
    })
    .await
}

pub async fn ready(object: DynamicObject) -> anyhow::Result<Value> {
    let kind = ApiResource::from_gvk(&GroupVersionKind::try_from(object.types.as_ref().context("no kind")?)?);
    let api = Api::<DynamicObject>::namespaced_with(Client::try_default().await?, NAMESPACE, &kind);
    let mut events =
        watcher(api.clone(), Config::default().fields(&format!("metadata.name={}", object.name_any()))).boxed();
    let is_ready = |condition: &Value| condition["type"] == "Ready" && condition["status"] == "True";
    let seen = tokio::spawn(async move {
        while let Some(event) = events.try_next().await? {
            if matches!(event, Event::Apply(now) if now.data["status"]["conditions"].as_array().is_some_and(|all| all.iter().any(is_ready)))
            {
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
    seen.await??;
    Ok(json!(millis(began)))
}
