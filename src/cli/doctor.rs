//! `doctor`: checks an install through the kubeconfig, and from inside a sandbox.

use std::{collections::BTreeMap, net::IpAddr};

use anyhow::{Context, ensure};
use ipnet::IpNet;
use k8s_openapi::api::{
    apps::v1::Deployment,
    core::v1::{Node, PersistentVolumeClaim, Pod},
    networking::v1::NetworkPolicy,
};
use kube::{
    Api, Client, Resource, ResourceExt,
    api::{AttachParams, DynamicObject, ListParams},
    core::{ApiResource, Selector, SelectorExt},
};
use serde::Serialize;
use thimble_model::{
    entitlements::ranges,
    install::{CONTAINER, ISOLATION, MANAGED, annotation, label},
    lenient::Lenient,
    resources::{CommandPolicy, SandboxTemplate, SandboxTenant},
    text::{visible, with_causes},
};
use tokio::io::AsyncReadExt;

use super::{Output, connection};

const KUBELET_PORT: u16 = 10250;

#[derive(Serialize)]
struct Finding {
    check: &'static str,
    /// What is wrong, and how to fix it.
    problems: Vec<String>,
}

struct Doctor {
    client: Client,
    namespace: String,
    /// The operator's flags.
    flags: BTreeMap<String, String>,
}

pub async fn run(connection: &connection::Settings, output: Output) -> anyhow::Result<u8> {
    let (client, namespace) =
        (Client::try_default().await.context("cannot use the kubeconfig")?, connection.system_namespace.clone());
    let operator = Api::<Deployment>::namespaced(client.clone(), &namespace).get_opt("thimble-operator").await?;
    let operator = operator.with_context(|| {
        format!("Thimble is not installed in {namespace}; install the chart, or give --system-namespace")
    })?;
    let args =
        operator.spec.and_then(|spec| spec.template.spec?.containers.into_iter().next()?.args).unwrap_or_default();
    let flags = args
        .iter()
        .map(|arg| arg.split_once('=').unwrap_or((arg, "")))
        .map(|(flag, value)| (flag.to_owned(), value.to_owned()))
        .collect();
    let doctor = Doctor { client, namespace, flags };

    let gateway = async {
        Ok(connection
            .connect(output)
            .await?
            .client
            .sessions()
            .list_sessions(thimble_proto::v1::ListSessionsRequest::default())
            .await
            .err())
    };
    let is_answer = |status: &tonic::Status| {
        thimble_proto::Reason::of(status).is_some_and(|reason| reason.code() != tonic::Code::Unavailable)
    };
    let gateway = gateway.await.map(|refusal| {
        refusal.filter(|status| !is_answer(status)).map(|status| status.message().to_owned()).into_iter().collect()
    });
    let checks = [
        ("The parts are running", doctor.parts().await),
        ("The gateway answers", gateway),
        ("Tenants, templates and policies are valid", doctor.resources().await),
        ("Nothing else opens the sandboxes' network", doctor.network_policies().await),
        ("The cluster's addresses are protected", doctor.addresses().await),
        ("A sandbox cannot reach its node", doctor.node().await),
    ];
    let mut is_healthy = true;
    for (check, outcome) in checks {
        let problems = outcome
            .unwrap_or_else(|error: anyhow::Error| vec![format!("It could not be checked: {}", with_causes(&*error))]);
        is_healthy &= problems.is_empty();
        let lines: Vec<_> = problems.iter().map(|problem| format!("\n      {}", visible(problem))).collect();
        output.value(&Finding { check, problems }, || {
            format!("{}  {check}{}", if lines.is_empty() { "ok  " } else { "FAIL" }, lines.concat())
        })?;
    }
    Ok(u8::from(!is_healthy))
}

type Problems = anyhow::Result<Vec<String>>;

impl Doctor {
    fn list_of(&self, flag: &str) -> impl Iterator<Item = &str> {
        self.flags.get(flag).into_iter().flat_map(|values| values.split(',')).filter(|value| !value.is_empty())
    }

    async fn sandboxes(&self, selector: &str) -> anyhow::Result<Vec<Pod>> {
        let mut pods = Vec::new();
        for namespace in self.list_of("--sandbox-namespaces") {
            pods.extend(
                Api::<Pod>::namespaced(self.client.clone(), namespace)
                    .list(&ListParams::default().labels(selector).limit(500))
                    .await?,
            );
        }
        Ok(pods)
    }

    async fn parts(&self) -> Problems {
        let (namespace, ours) = (&self.namespace, ListParams::default().labels("app.kubernetes.io/name=thimble"));
        let deployments = Api::<Deployment>::namespaced(self.client.clone(), namespace).list(&ours).await?;
        let mut problems: Vec<_> = deployments
            .iter()
            .filter_map(|deployment| {
                let (ready, wanted) = (deployment.status.as_ref()?.ready_replicas.unwrap_or(0), deployment.spec.as_ref()?.replicas?.max(1));
                let name = deployment.name_any();
                (ready < wanted).then(|| format!("{name} has {ready} of {wanted} replicas ready. See: kubectl -n {namespace} describe deployment {name}"))
            })
            .collect();
        for claim in Api::<PersistentVolumeClaim>::namespaced(self.client.clone(), namespace).list(&ours).await? {
            if claim.status.as_ref().and_then(|status| status.phase.as_deref()) == Some("Pending") {
                problems.push(format!("The volume claim {} is not bound. Give the cluster a default StorageClass, or set storage.volume.storageClassName.", claim.name_any()));
            }
        }
        Ok(problems)
    }

    async fn resources(&self) -> Problems {
        async fn check<K: Resource<DynamicType = ()>>(client: &Client) -> kube::Result<Vec<String>> {
            let api = Api::<Lenient<DynamicObject>>::all_with(client.clone(), &ApiResource::erase::<K>(&()));
            let problem = |object: Lenient<DynamicObject>| {
                let name = object.name_any();
                let why = object.into_result().map_or_else(Some, |object| {
                    let ready = &object.data["status"]["conditions"][0];
                    let no_status = "it has no status. Is it in one of the chart's sandbox namespaces?";
                    (ready["status"] != "True").then(|| ready["message"].as_str().unwrap_or(no_status).to_owned())
                })?;
                Some(format!("{} {name}: {why}", K::kind(&())))
            };
            Ok(api.list(&ListParams::default()).await?.into_iter().filter_map(problem).collect())
        }
        let (tenants, templates, policies) = tokio::try_join!(
            check::<SandboxTenant>(&self.client),
            check::<SandboxTemplate>(&self.client),
            check::<CommandPolicy>(&self.client)
        )?;
        Ok([tenants, templates, policies].concat())
    }

    /// Policies only add up, so any other that selects a sandbox widens it.
    async fn network_policies(&self) -> Problems {
        let (mut problems, pods) = (Vec::new(), self.sandboxes(label::SANDBOX).await?);
        if self.flags.contains_key("--allow-unisolated-sandboxes") {
            problems.push("allowUnisolatedSandboxes is set, so nothing checks that sandboxes are isolated. Unset it on any cluster that matters.".into());
        }
        for namespace in self.list_of("--sandbox-namespaces") {
            let policies =
                Api::<NetworkPolicy>::namespaced(self.client.clone(), namespace).list(&ListParams::default()).await?;
            if !policies.iter().any(|policy| policy.name_any() == ISOLATION) {
                problems.push(format!(
                    "{namespace} has no NetworkPolicy {ISOLATION}. The operator writes it; see its log."
                ));
            }
            for policy in policies.iter().filter(|policy| !policy.labels().contains_key(MANAGED)) {
                let Some(spec) = policy.spec.clone().filter(|spec| spec.egress.is_some() || spec.ingress.is_some())
                else {
                    continue;
                };
                let selector = Selector::try_from(spec.pod_selector.unwrap_or_default())?;
                if selector.selects_all()
                    || pods
                        .iter()
                        .any(|pod| pod.namespace().as_deref() == Some(namespace) && selector.matches(pod.labels()))
                {
                    problems.push(format!(
                        "The NetworkPolicy {namespace}/{} opens sandboxes further. Make it skip pods labelled {}.",
                        policy.name_any(),
                        label::SANDBOX
                    ));
                }
            }
        }
        Ok(problems)
    }

    async fn addresses(&self) -> Problems {
        let known: Vec<IpNet> = self.list_of("--cluster-cidrs").map(str::parse).collect::<Result<_, _>>()?;
        let nodes = Api::<Node>::all(self.client.clone()).list(&ListParams::default()).await?;
        let of_nodes = nodes
            .iter()
            .flat_map(|node| node.status.iter().flat_map(|status| status.addresses.iter().flatten()))
            .map(|address| address.address.clone());
        let pods = self.sandboxes(label::SANDBOX).await?;
        let of_pods = pods.iter().flat_map(|pod| {
            let service =
                pod.spec.as_ref().and_then(|spec| spec.dns_config.as_ref()?.nameservers.as_ref()?.first().cloned());
            pod.status.as_ref().and_then(|status| status.pod_ip.clone()).into_iter().chain(service)
        });
        let exposed = of_nodes
            .chain(of_pods)
            .filter_map(|text| text.parse::<IpAddr>().ok())
            .find(|&address| ranges::may_dial(address, [], &known));
        Ok(exposed.map(|address| format!("The cluster's address {address} is public, so a wide egress rule would open it. Add its range to clusterCidrs.")).into_iter().collect())
    }

    /// Some network plugins let every pod reach its own node, whatever its policy says.
    async fn node(&self) -> Problems {
        let is_spare = |pod: &&Pod| connection::is_ready(pod) && pod.annotations().contains_key(annotation::INSPECTION);
        let pods = self.sandboxes(&format!("{},!{}", label::SANDBOX, label::SESSION)).await?;
        let pod = pods.iter().find(is_spare).context("there is no warm pod to look from; give a template `warm: 1`")?;
        let node: IpAddr = pod
            .status
            .as_ref()
            .and_then(|status| status.host_ip.as_ref()?.parse().ok())
            .context("the pod has no node")?;
        let command = [
            format!("{}/thimbled", thimble_proto::pod::BIN_DIR),
            "reach".into(),
            std::net::SocketAddr::new(node, KUBELET_PORT).to_string(),
        ];
        let api = Api::<Pod>::namespaced(self.client.clone(), &pod.namespace().unwrap_or_default());
        let mut process =
            api.exec(&pod.name_any(), command, &AttachParams::default().container(CONTAINER).stderr(false)).await?;
        let mut answer = String::new();
        process.stdout().context("no output")?.read_to_string(&mut answer).await?;
        ensure!(matches!(answer.trim(), "reached" | "blocked"), "the daemon said {answer:?}");
        let advice = format!(
            "A sandbox reached its node's kubelet at {node}. Deny traffic from pods to nodes with your network plugin's own policies, or a host firewall."
        );
        Ok((answer.trim() == "reached").then_some(advice).into_iter().collect())
    }
}
