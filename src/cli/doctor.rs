//! `doctor`: checks an install through the kubeconfig, and from inside a sandbox.

use std::{
    collections::{BTreeMap, BTreeSet},
    net::{IpAddr, SocketAddr},
};

use anyhow::{Context, bail};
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
    install::{CONTAINER, INSTALLER, INSTALLER_DISK, ISOLATION, KUBELET_PORT, MANAGED, annotation, label},
    lenient::Lenient,
    resources::{CommandPolicy, SandboxTemplate, SandboxTenant},
    text::{visible, with_causes},
};
use thimble_proto::{Reason, pod::BIN_DIR, v1::ListSessionsRequest};
use tokio::io::AsyncReadExt;

use super::{Output, connection, doctor_store::check_store};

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

/// The problems that a check found, or why it could not be made.
type Problems = anyhow::Result<Vec<String>>;

/// Returns 1 if any check finds a problem.
pub async fn run(connection: &connection::Settings, output: Output) -> anyhow::Result<u8> {
    let doctor = Doctor::connect(connection.system_namespace.clone()).await?;
    let gateway = check_gateway(connection, output).await;
    let checks = [
        ("The parts are running", doctor.check_deployments().await),
        ("The gateway answers", gateway),
        ("The store can be written", check_store(&doctor.client, &doctor.namespace).await),
        ("Tenants, templates and policies are valid", doctor.check_resources().await),
        ("Nothing else opens the sandboxes' network", doctor.check_network_policies().await),
        ("The cluster's addresses are protected", doctor.check_addresses().await),
        ("A sandbox cannot reach its node, unless allowNodeAccess lets it", doctor.check_node_access().await),
        ("The cluster does not change sandbox pods", doctor.check_pod_changes().await),
    ];
    let mut is_healthy = true;
    for (check, outcome) in checks {
        let problems =
            outcome.unwrap_or_else(|error| vec![format!("It could not be checked: {}", with_causes(&*error))]);
        is_healthy &= problems.is_empty();
        let finding = Finding { check, problems };
        output.value(&finding, || finding.to_text())?;
    }
    Ok(u8::from(!is_healthy))
}

impl Finding {
    fn to_text(&self) -> String {
        let status = if self.problems.is_empty() { "ok  " } else { "FAIL" };
        let mut lines = vec![format!("{status}  {}", self.check)];
        for problem in &self.problems {
            lines.push(format!("      {}", visible(problem)));
        }
        lines.join("\n")
    }
}

/// A refusal counts as an answer, unless it says that the gateway or something behind it is unavailable.
async fn check_gateway(connection: &connection::Settings, output: Output) -> Problems {
    let remote = connection.connect(output).await?;
    let listed = remote.client.sessions().list_sessions(ListSessionsRequest::default()).await;
    let Err(status) = listed else { return Ok(Vec::new()) };
    let is_answer = Reason::of(&status).is_some_and(|reason| reason.code() != tonic::Code::Unavailable);
    if is_answer { Ok(Vec::new()) } else { Ok(vec![status.message().to_owned()]) }
}

impl Doctor {
    async fn connect(namespace: String) -> anyhow::Result<Self> {
        let client = crate::proxy::kubernetes().await.context("cannot use the kubeconfig")?;
        let operator = Api::<Deployment>::namespaced(client.clone(), &namespace).get_opt("thimble-operator").await?;
        let operator = operator.with_context(|| {
            format!("Thimble is not installed in {namespace}; install the chart, or give --system-namespace")
        })?;
        let args = container_args(operator).unwrap_or_default();
        Ok(Self { client, namespace, flags: parse_flags(&args) })
    }

    /// The comma-separated values of one of the operator's flags.
    fn flag_values(&self, flag: &str) -> impl Iterator<Item = &str> {
        let values = self.flags.get(flag).map_or("", String::as_str);
        values.split(',').filter(|value| !value.is_empty())
    }

    /// Up to 500 pods of each sandbox namespace.
    async fn sandbox_pods(&self, selector: &str) -> anyhow::Result<Vec<Pod>> {
        let params = ListParams::default().labels(selector).limit(500);
        let mut pods = Vec::new();
        for namespace in self.flag_values("--sandbox-namespaces") {
            let listed = Api::<Pod>::namespaced(self.client.clone(), namespace).list(&params).await?;
            pods.extend(listed);
        }
        Ok(pods)
    }

    async fn check_deployments(&self) -> Problems {
        let namespace = &self.namespace;
        let ours = ListParams::default().labels("app.kubernetes.io/name=thimble");
        let deployments = Api::<Deployment>::namespaced(self.client.clone(), namespace).list(&ours).await?;
        let mut problems: Vec<_> =
            deployments.iter().filter_map(|deployment| deployment_problem(deployment, namespace)).collect();
        let claims = Api::<PersistentVolumeClaim>::namespaced(self.client.clone(), namespace).list(&ours).await?;
        for claim in claims {
            let phase = claim.status.as_ref().and_then(|status| status.phase.as_deref());
            if phase == Some("Pending") {
                let name = claim.name_any();
                problems.push(format!(
                    "The volume claim {name} is not bound. Give the cluster a default StorageClass, or set \
                     storage.volume.storageClassName."
                ));
            }
        }
        Ok(problems)
    }

    async fn check_resources(&self) -> Problems {
        let (tenants, templates, policies) = tokio::try_join!(
            self.check_kind::<SandboxTenant>(),
            self.check_kind::<SandboxTemplate>(),
            self.check_kind::<CommandPolicy>()
        )?;
        Ok([tenants, templates, policies].concat())
    }

    /// Names each object of the kind that cannot be read or is not ready.
    async fn check_kind<K: Resource<DynamicType = ()>>(&self) -> kube::Result<Vec<String>> {
        let api = Api::<Lenient<DynamicObject>>::all_with(self.client.clone(), &ApiResource::erase::<K>(&()));
        let objects = api.list(&ListParams::default()).await?;
        let mut problems = Vec::new();
        for object in objects {
            let name = object.name_any();
            let problem = match object.into_result() {
                Ok(object) => why_not_ready(&object.data),
                Err(unreadable) => Some(unreadable),
            };
            if let Some(problem) = problem {
                problems.push(format!("{} {name}: {problem}", K::kind(&())));
            }
        }
        Ok(problems)
    }

    /// NetworkPolicies are additive, so any other that selects a sandbox widens what it can reach.
    async fn check_network_policies(&self) -> Problems {
        let pods = self.sandbox_pods(label::SANDBOX).await?;
        let mut problems = Vec::new();
        if self.flags.contains_key("--allow-unisolated-sandboxes") {
            let problem = "allowUnisolatedSandboxes is set, so nothing checks that sandboxes are isolated. Unset it on \
                           any cluster that matters.";
            problems.push(problem.into());
        }
        for namespace in self.flag_values("--sandbox-namespaces") {
            let api = Api::<NetworkPolicy>::namespaced(self.client.clone(), namespace);
            let policies = api.list(&ListParams::default()).await?;
            if !policies.iter().any(|policy| policy.name_any() == ISOLATION) {
                problems.push(format!(
                    "{namespace} has no NetworkPolicy {ISOLATION}. The operator writes it; see its log."
                ));
            }
            for policy in &policies {
                if opens_sandboxes(policy, namespace, &pods)? {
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

    /// Looks for an address of a node, a pod or a Service that the egress rules would take for a public one.
    async fn check_addresses(&self) -> Problems {
        let cluster_cidrs: Vec<IpNet> =
            self.flag_values("--cluster-cidrs").map(str::parse).collect::<Result<_, _>>()?;
        let nodes = Api::<Node>::all(self.client.clone()).list(&ListParams::default()).await?;
        let pods = self.sandbox_pods(label::SANDBOX).await?;
        let mut addresses = Vec::new();
        for node in nodes {
            let of_node = node.status.and_then(|status| status.addresses).unwrap_or_default();
            addresses.extend(of_node.into_iter().map(|entry| entry.address));
        }
        for pod in &pods {
            addresses.extend(pod.status.as_ref().and_then(|status| status.pod_ip.clone()));
            // A sandbox's name server is the proxy's Service, which shows what range Services are in.
            addresses.extend(name_server(pod));
        }
        let exposed = addresses
            .iter()
            .filter_map(|text| text.parse::<IpAddr>().ok())
            .find(|&address| ranges::may_dial(address, [], &cluster_cidrs));
        let Some(address) = exposed else { return Ok(Vec::new()) };
        Ok(vec![format!(
            "The cluster's address {address} is public, so a wide egress rule would open it. Add its range to \
             clusterCidrs."
        )])
    }

    async fn check_pod_changes(&self) -> Problems {
        let pods = self.sandbox_pods(label::SANDBOX).await?;
        let problems: BTreeSet<_> = pods.iter().flat_map(pod_changes).collect();
        Ok(problems.into_iter().collect())
    }

    /// Some network plugins let every pod reach its own node, whatever its policy says. This tries it from a warm pod,
    /// which no session is using.
    async fn check_node_access(&self) -> Problems {
        if self.flags.contains_key("--allow-node-access") {
            return Ok(Vec::new());
        }
        let unclaimed = format!("{},!{}", label::SANDBOX, label::SESSION);
        let pods = self.sandbox_pods(&unclaimed).await?;
        let is_warm = |pod: &&Pod| connection::is_ready(pod) && pod.annotations().contains_key(annotation::INSPECTION);
        let pod = pods.iter().find(is_warm).context("there is no warm pod to look from; give a template `warm: 1`")?;
        let host_ip = pod.status.as_ref().and_then(|status| status.host_ip.as_ref());
        let node: IpAddr = host_ip.and_then(|text| text.parse().ok()).context("the pod has no node")?;
        let kubelet = SocketAddr::new(node, KUBELET_PORT);
        let command = [format!("{BIN_DIR}/thimbled"), "reach".into(), kubelet.to_string()];
        let api = Api::<Pod>::namespaced(self.client.clone(), &pod.namespace().unwrap_or_default());
        let params = AttachParams::default().container(CONTAINER).stderr(false);
        let mut process = api.exec(&pod.name_any(), command, &params).await?;
        let mut answer = String::new();
        process.stdout().context("no output")?.read_to_string(&mut answer).await?;
        match answer.trim() {
            "blocked" => Ok(Vec::new()),
            "reached" => Ok(vec![format!(
                "A sandbox reached its node's kubelet at {node}. Deny traffic from pods to nodes with your network \
                 plugin's own policies or a host firewall, or accept it with allowNodeAccess."
            )]),
            _ => bail!("the daemon said {answer:?}"),
        }
    }
}

/// The arguments of a Deployment's first container.
fn container_args(deployment: Deployment) -> Option<Vec<String>> {
    let pod = deployment.spec?.template.spec?;
    let container = pod.containers.into_iter().next()?;
    container.args
}

/// Reads `--flag=value` arguments. A flag with no value gets an empty one.
fn parse_flags(args: &[String]) -> BTreeMap<String, String> {
    let mut flags = BTreeMap::new();
    for arg in args {
        let (flag, value) = arg.split_once('=').unwrap_or((arg, ""));
        flags.insert(flag.to_owned(), value.to_owned());
    }
    flags
}

fn deployment_problem(deployment: &Deployment, namespace: &str) -> Option<String> {
    let ready = deployment.status.as_ref()?.ready_replicas.unwrap_or(0);
    // A part that has been scaled to zero is a problem too.
    let wanted = deployment.spec.as_ref()?.replicas?.max(1);
    if ready >= wanted {
        return None;
    }
    let name = deployment.name_any();
    Some(format!(
        "{name} has {ready} of {wanted} replicas ready. See: kubectl -n {namespace} describe deployment {name}"
    ))
}

/// Reads the first condition of one of Thimble's objects, which is `Ready`.
fn why_not_ready(object: &serde_json::Value) -> Option<String> {
    let ready = &object["status"]["conditions"][0];
    if ready["status"] == "True" {
        return None;
    }
    let no_status = "it has no status. Is it in one of the chart's sandbox namespaces?";
    Some(ready["message"].as_str().unwrap_or(no_status).to_owned())
}

/// Whether a NetworkPolicy that is not Thimble's allows some traffic for the sandboxes of its namespace.
fn opens_sandboxes(policy: &NetworkPolicy, namespace: &str, sandboxes: &[Pod]) -> anyhow::Result<bool> {
    let Some(spec) = &policy.spec else { return Ok(false) };
    let is_ours = policy.labels().contains_key(MANAGED);
    let has_rules = spec.egress.is_some() || spec.ingress.is_some();
    if is_ours || !has_rules {
        return Ok(false);
    }
    let selector = Selector::try_from(spec.pod_selector.clone().unwrap_or_default())?;
    let is_selected = |pod: &Pod| pod.namespace().as_deref() == Some(namespace) && selector.matches(pod.labels());
    Ok(selector.selects_all() || sandboxes.iter().any(is_selected))
}

/// What the cluster's admission webhooks have done to a sandbox pod.
fn pod_changes(pod: &Pod) -> Vec<String> {
    let Some(spec) = &pod.spec else { return Vec::new() };
    let mut problems = Vec::new();
    let installer = spec.containers.iter().find(|container| container.name == INSTALLER);
    let disk_limit =
        installer.and_then(|installer| installer.resources.as_ref()?.limits.as_ref()?.get("ephemeral-storage"));
    if disk_limit.is_some_and(|limit| limit.0 != INSTALLER_DISK) {
        let problem = "The cluster cuts disk limits to their requests, as GKE Autopilot does, so sandboxes are evicted \
                       long before their limit. Set sandboxes.reserveDisk.";
        problems.push(problem.to_owned());
    }
    // Thimble makes no init container and a template may not, while a mesh needs one to redirect the pod's traffic.
    let is_mesh_proxy =
        |name: &str| ["istio-proxy", "linkerd-proxy", "kuma-sidecar", "consul-dataplane"].contains(&name);
    let sidecars = spec.containers.iter().filter(|container| is_mesh_proxy(&container.name));
    for container in spec.init_containers.iter().flatten().chain(sidecars) {
        problems.push(format!(
            "Something, such as a service mesh, adds the container {} to sandboxes. Make it skip the sandbox namespaces.",
            container.name
        ));
    }
    problems
}

fn name_server(pod: &Pod) -> Option<String> {
    let dns = pod.spec.as_ref()?.dns_config.as_ref()?;
    dns.nameservers.as_ref()?.first().cloned()
}

#[cfg(test)]
mod tests {
    use serde_json::{from_value, json};

    use super::*;

    #[test]
    fn a_foreign_policy_opens_sandboxes_if_it_selects_one_and_has_rules() {
        let pod = json!({"metadata": {"namespace": "ns", "labels": {"app": "sandbox"}}});
        let pods: [Pod; 1] = [from_value(pod).unwrap()];
        let selecting = |app| json!({"podSelector": {"matchLabels": {"app": app}}, "ingress": [{}]});
        let cases = [
            ("ns", json!({}), json!({"podSelector": {}, "egress": [{}]}), true),
            ("ns", json!({MANAGED: "true"}), json!({"podSelector": {}, "egress": [{}]}), false),
            ("ns", json!({}), json!({"podSelector": {}}), false),
            ("ns", json!({}), selecting("sandbox"), true),
            ("ns", json!({}), selecting("web"), false),
            ("other", json!({}), selecting("sandbox"), false),
        ];
        for (namespace, labels, spec, expected) in cases {
            let policy = from_value(json!({"metadata": {"labels": labels}, "spec": spec})).unwrap();
            assert_eq!(opens_sandboxes(&policy, namespace, &pods).unwrap(), expected, "{namespace} {labels} {spec}");
        }
    }

    #[test]
    fn a_cut_disk_limit_and_an_injected_container_are_named() {
        let installer = |disk| json!({"name": INSTALLER, "resources": {"limits": {"ephemeral-storage": disk}}});
        let cases = [
            (json!({"containers": [installer("2Gi"), {"name": "database"}]}), None),
            (json!({"containers": [installer("16Mi")]}), Some("reserveDisk")),
            (json!({"containers": [installer("2Gi"), {"name": "istio-proxy"}]}), Some("istio-proxy")),
            (json!({"containers": [installer("2Gi")], "initContainers": [{"name": "mesh-init"}]}), Some("mesh-init")),
        ];
        for (spec, expected) in cases {
            let problems = pod_changes(&from_value(json!({"spec": spec})).unwrap());
            assert_eq!(problems.len(), usize::from(expected.is_some()), "{problems:?}");
            assert!(problems.concat().contains(expected.unwrap_or_default()), "{problems:?}");
        }
    }

    #[test]
    fn an_object_that_is_not_ready_says_why() {
        let with_condition = |status| json!({"status": {"conditions": [{"status": status, "message": "no image"}]}});
        let cases = [
            (with_condition("True"), None),
            (with_condition("False"), Some("no image")),
            (json!({}), Some("it has no status. Is it in one of the chart's sandbox namespaces?")),
        ];
        for (object, expected) in cases {
            assert_eq!(why_not_ready(&object).as_deref(), expected);
        }
    }
}
