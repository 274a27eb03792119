//! Sessions whose pods exist only in the API server.

use std::{net::Ipv4Addr, ops::Range};

use futures::{StreamExt, TryStreamExt, future, stream};
use k8s_openapi::api::core::v1::Pod;
use kube::{
    Api, Client, ResourceExt,
    api::{ApiResource, DynamicObject, GroupVersionKind, Patch, PatchParams, PostParams},
    runtime::{
        WatchStreamExt,
        watcher::{Config, watcher},
    },
};
use serde_json::{Value, json};

use crate::{NAMESPACE, baselines::pods};

pub async fn populate(tenant: &str, template: &str, numbers: Range<usize>) -> anyhow::Result<Value> {
    let kind = ApiResource::from_gvk(&GroupVersionKind::gvk("thimble.dev", "v1alpha1", "SandboxSession"));
    let sessions = Api::<DynamicObject>::namespaced_with(Client::try_default().await?, NAMESPACE, &kind);
    let create = async |number| {
        let name = format!("simulated-{number}");
        let session = DynamicObject::new(&name, &kind)
            .data(json!({"spec": {"tenant": tenant, "thread": name, "template": template}}));
        sessions.create(&PostParams::default(), &session).await.map(drop)
    };
    stream::iter(numbers).map(create).buffer_unordered(4).try_collect::<()>().await?;
    Ok(Value::Null)
}

/// Marks each new pod of the template as running. The pods have no daemon for the operator to inspect, so this also
/// writes the annotation of a passed inspection. Their addresses are on loopback, so no call to one leaves its host.
pub async fn play_kubelet(template: &str) -> anyhow::Result<Value> {
    let pods = pods().await?;
    let params = PatchParams::default();
    let pending = Config::default().labels(&format!("thimble.dev/template={template}")).fields("status.phase=Pending");
    let is_new = |pod: &Pod| future::ready(!pod.annotations().contains_key("thimble.dev/inspection"));
    let start = async |(name, number): (String, u32)| {
        let address = Ipv4Addr::from_bits(Ipv4Addr::new(127, 1, 0, 0).to_bits() + number);
        let inspection = json!({"address": address, "restarts": 0, "certificate": "simulated", "valid": true});
        let container = json!({
            "name": "sandbox",
            "image": "simulated",
            "imageID": "",
            "ready": true,
            "restartCount": 0,
            "state": {"running": {}},
        });
        let patch = json!({
            "metadata": {"annotations": {"thimble.dev/inspection": inspection.to_string()}},
            "status": {
                "phase": "Running",
                "podIP": address,
                "podIPs": [{"ip": address}],
                "containerStatuses": [container],
            },
        });
        if let Err(error) = pods.patch_status(&name, &params, &Patch::Merge(patch)).await {
            eprintln!("{name}: {error}");
        }
    };
    let arrivals = watcher(pods.clone(), pending)
        .default_backoff()
        .applied_objects()
        .filter_map(|pod| future::ready(pod.ok()))
        .filter(is_new);
    arrivals.map(|pod| pod.name_any()).zip(stream::iter(1..)).for_each_concurrent(8, start).await;
    Ok(Value::Null)
}
