//! `doctor`'s check of the store. It runs in a gateway's pod, since only that has the store's credentials and network.

use anyhow::{Context, bail};
use k8s_openapi::api::core::v1::Pod;
use kube::{
    Api, Client, ResourceExt,
    api::{AttachParams, ListParams},
};
use tokio::io::AsyncReadExt;

use super::connection::{GATEWAY_SELECTOR, is_ready};

const CONTAINER: &str = "thimble";

/// The problems that it found.
pub async fn check_store(client: &Client, namespace: &str) -> anyhow::Result<Vec<String>> {
    let api = Api::<Pod>::namespaced(client.clone(), namespace);
    let gateways = api.list(&ListParams::default().labels(GATEWAY_SELECTOR)).await?.items;
    // During an upgrade, the old pods still serve while a new one cannot start.
    let mut problems: Vec<_> = gateways.iter().filter_map(why_the_store_stopped).collect();
    let Some(pod) = gateways.iter().find(|pod| is_ready(pod)) else {
        if problems.is_empty() {
            bail!("no gateway is ready to try it from");
        }
        return Ok(problems);
    };
    let params = AttachParams::default().container(CONTAINER).stdout(false);
    let mut process = api.exec(&pod.name_any(), check_command(pod), &params).await?;
    let status = process.take_status().context("no status")?;
    let mut complaint = String::new();
    process.stderr().context("no output")?.read_to_string(&mut complaint).await?;
    let status = status.await.context("the connection to the gateway's pod was lost")?;
    if status.status.as_deref() != Some("Success") {
        let complaint = complaint.trim().trim_start_matches("thimble-server: ");
        problems.push(if complaint.is_empty() { status.message.unwrap_or_default() } else { complaint.to_owned() });
    }
    Ok(problems)
}

/// With those of the gateway's own flags that describe the store.
fn check_command(pod: &Pod) -> Vec<String> {
    let containers = pod.spec.iter().flat_map(|spec| &spec.containers);
    let args = containers.filter(|container| container.name == CONTAINER).flat_map(|found| found.args.iter().flatten());
    let flags = args.map(String::as_str).filter(|arg| arg.starts_with("--s3-") || arg.starts_with("--data-dir="));
    ["/thimble-server", "check-store"].into_iter().chain(flags).map(str::to_owned).collect()
}

/// A gateway that ends with an error leaves the end of its log in its pod's status.
fn why_the_store_stopped(pod: &Pod) -> Option<String> {
    let statuses = pod.status.as_ref()?.container_statuses.as_ref()?;
    let status = statuses.iter().find(|status| status.name == CONTAINER && !status.ready)?;
    let ending =
        [&status.state, &status.last_state].into_iter().find_map(|state| state.as_ref()?.terminated.as_ref())?;
    let (_, cause) = ending.message.as_ref()?.rsplit_once("the store's settings are wrong: ")?;
    Some(format!("{} cannot start. {}", pod.name_any(), cause.trim()))
}
