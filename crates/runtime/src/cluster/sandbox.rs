//! A sandbox pod, reduced to what Thimble needs of it.
//!
//! A pod is usable once it has both a [`Claim`] and a current [`Inspection`]. Each is one annotation, written by the
//! leader with a resource-version precondition.

use std::net::IpAddr;

use jiff::Timestamp;
use k8s_openapi::{
    api::core::v1::{ContainerStatus, Pod, PodCondition, PodStatus},
    apimachinery::pkg::apis::meta::v1::ObjectMeta,
};
use serde::{Deserialize, Serialize, de::DeserializeOwned};
use thimble_model::{
    entitlements::Size,
    install::{CONTAINER, annotation, label},
    resources::{Cause, Problem},
};

use super::{Cached, Change, Key, Topic};

/// Assigns a pod to a session.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Claim {
    pub session: String,
    pub session_uid: String,
    pub tenant: String,
    /// The SandboxTenant that serves `tenant`.
    pub account: String,
    pub image: String,
    pub size: Size,
    /// What it counts against quotas: `size`, and the sidecars' limits.
    pub cost: Size,
    pub incarnation: String,
    /// Whether its files are on a volume claim.
    pub durable: bool,
    /// What to restore before the first command.
    pub origin: Option<Origin>,
    /// Why the previous pod's files were lost, if they were.
    pub loss: Option<String>,
    /// Any other notice for the agent, which gets it with its first result from this pod.
    pub notice: Option<String>,
    /// The notices of the session's earlier pods that never reached the agent.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub untold: Vec<String>,
}

impl Claim {
    /// The notices that tell the agent how its session came to this pod, oldest first.
    pub fn notices(&self) -> Vec<String> {
        let mut notices: Vec<_> = self.untold.iter().chain(&self.loss).chain(&self.notice).cloned().collect();
        notices.dedup();
        notices
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum Origin {
    Archive(String),
    Snapshot(String),
}

/// The record that the operator has checked a pod's network isolation. It holds until the daemon restarts.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Inspection {
    pub address: IpAddr,
    pub restarts: i32,
    /// The SHA-256 of the daemon's certificate.
    pub certificate: String,
    /// False after another pod of its node was seen not to be isolated.
    pub valid: bool,
    /// An earlier daemon of the pod served the session, so processes may have been lost.
    #[serde(default)]
    pub interrupted: bool,
}

#[derive(Clone, Debug, Default)]
pub struct SandboxPod {
    pub namespace: String,
    pub name: String,
    pub uid: String,
    pub version: String,
    pub created_at: Timestamp,
    /// When its grace period ends, if it is being deleted.
    pub deleted_at: Option<Timestamp>,
    pub template: String,
    pub revision: String,
    /// The term of the leader that made the pod or took it over.
    pub term: String,
    pub claim: Option<Claim>,
    pub inspection: Option<Inspection>,
    pub address: Option<IpAddr>,
    /// One of each family that the cluster has, and so that its NetworkPolicies cover.
    pub addresses: Vec<IpAddr>,
    /// The name of its node.
    pub node: Option<String>,
    pub node_addresses: Vec<IpAddr>,
    pub has_session_uid_label: bool,
    pub running: bool,
    /// It will never run again.
    pub ended: bool,
    pub restarts: i32,
    pub restart_cause: Option<String>,
    /// Why it is ending, if Kubernetes says.
    pub end_message: Option<String>,
    pub start_problem: Option<Problem>,
}

impl SandboxPod {
    pub fn key(&self) -> Key {
        Key::new(&self.namespace, &self.name)
    }

    /// Whether it has ended or is being deleted.
    pub fn is_terminating_or_ended(&self) -> bool {
        self.ended || self.deleted_at.is_some()
    }

    /// The inspection of the daemon that runs now.
    pub fn daemon(&self) -> Option<&Inspection> {
        let inspection = self.inspection.as_ref()?;
        let is_same_daemon = Some(inspection.address) == self.address && inspection.restarts == self.restarts;
        (self.running && is_same_daemon).then_some(inspection)
    }

    pub fn is_usable(&self) -> bool {
        !self.is_terminating_or_ended() && self.daemon().is_some_and(|inspection| inspection.valid)
    }

    /// For a warm pod: it has crashed or cannot start, so a new pod is the better bet for a session.
    pub fn has_crashed_or_cannot_start(&self) -> bool {
        self.restarts > 0 || self.start_problem.as_ref().is_some_and(|problem| problem.cause != Cause::Unschedulable)
    }

    pub fn describe_restart(&self) -> String {
        match self.restart_cause.as_deref() {
            Some("OOMKilled") => "its container restarted because it ran out of memory".into(),
            cause => format!("its container restarted ({})", cause.unwrap_or("no cause is known")),
        }
    }

    // The functions below make the index terms by which the cache finds pods.

    pub fn of_session(uid: &str) -> String {
        format!("session {uid}")
    }

    pub fn of_tenant(id: &str) -> String {
        format!("tenant {id}")
    }

    pub fn of_account(name: &str) -> String {
        format!("account {name}")
    }

    pub fn in_pool(template: &Key) -> String {
        format!("pool {} {}", template.0, template.1)
    }

    pub fn on_node(name: &str) -> String {
        format!("node {name}")
    }

    pub fn at(address: IpAddr) -> String {
        format!("address {address}")
    }
}

/// Leaves out nearly all of the spec, which is most of a pod.
#[derive(kube::Resource, Clone, Debug, Deserialize)]
#[resource(inherit = "Pod")]
pub struct SlimPod {
    metadata: ObjectMeta,
    #[serde(default)]
    spec: SlimSpec,
    #[serde(default)]
    status: PodStatus,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(rename_all = "camelCase")]
struct SlimSpec {
    node_name: Option<String>,
}

impl Cached for SandboxPod {
    type Source = SlimPod;

    fn read(SlimPod { metadata, spec, status }: SlimPod) -> Result<Self, String> {
        let label = |name| metadata.labels.as_ref().and_then(|labels| labels.get(name)).cloned().unwrap_or_default();
        let containers = status.container_statuses.as_deref().unwrap_or_default();
        let container = containers.iter().find(|container| container.name == CONTAINER);
        let container_state = container.and_then(|container| container.state.as_ref());
        let Key(namespace, name) = Key::of(&metadata);
        Ok(Self {
            namespace,
            name,
            uid: metadata.uid.clone().unwrap_or_default(),
            version: metadata.resource_version.clone().unwrap_or_default(),
            created_at: metadata.creation_timestamp.as_ref().map(|time| time.0).unwrap_or_default(),
            deleted_at: metadata.deletion_timestamp.as_ref().map(|time| time.0),
            template: label(label::TEMPLATE),
            revision: label(label::REVISION),
            term: metadata.annotations.as_ref().and_then(|all| all.get(annotation::TERM)).cloned().unwrap_or_default(),
            claim: parse_annotation(&metadata, annotation::CLAIM)?,
            inspection: parse_annotation(&metadata, annotation::INSPECTION)?,
            address: status.pod_ip.as_deref().and_then(|address| address.parse().ok()),
            addresses: status.pod_ips.iter().flatten().filter_map(|entry| entry.ip.parse().ok()).collect(),
            node: spec.node_name,
            node_addresses: status.host_ips.iter().flatten().filter_map(|entry| entry.ip.parse().ok()).collect(),
            has_session_uid_label: !label(label::SESSION_UID).is_empty(),
            running: container_state.is_some_and(|state| state.running.is_some()),
            ended: matches!(status.phase.as_deref(), Some("Failed" | "Succeeded")),
            restarts: container.map_or(0, |container| container.restart_count),
            restart_cause: container.and_then(termination_reason),
            end_message: status.message.clone().or_else(|| condition(&status, "DisruptionTarget")?.message.clone()),
            start_problem: start_problem(&status),
        })
    }

    /// The kubelet ends the grace period once the containers have stopped, as a forced deletion does at once.
    fn is_gone(metadata: &ObjectMeta) -> bool {
        let is_abandoned = metadata.annotations.as_ref().is_some_and(|all| all.contains_key(annotation::ABANDONED));
        is_abandoned || metadata.deletion_grace_period_seconds == Some(0)
    }

    fn topics(change: &Change<'_, Self>) -> Vec<Topic> {
        let claims = change.both().filter_map(|pod| pod.claim.as_ref());
        let sessions = claims.map(|claim| Topic::Session(claim.session_uid.clone()));
        let addresses = change.both().filter_map(|pod| pod.address).map(Topic::Address);
        sessions.chain(addresses).collect()
    }

    fn index(&self) -> Vec<String> {
        let mut terms = match &self.claim {
            Some(claim) => {
                vec![
                    Self::of_session(&claim.session_uid),
                    Self::of_tenant(&claim.tenant),
                    Self::of_account(&claim.account),
                ]
            }
            None => vec![Self::in_pool(&Key::new(&self.namespace, &self.template))],
        };
        terms.extend(self.node.as_deref().map(Self::on_node));
        // The address of a pod that has ended may already be another pod's.
        if !self.ended {
            terms.extend(self.address.map(Self::at));
        }
        terms
    }

    fn weight(&self) -> Option<Size> {
        Some(self.claim.as_ref()?.cost)
    }
}

fn parse_annotation<T: DeserializeOwned>(metadata: &ObjectMeta, name: &str) -> Result<Option<T>, String> {
    let Some(text) = metadata.annotations.as_ref().and_then(|all| all.get(name)) else { return Ok(None) };
    serde_json::from_str(text).map(Some).map_err(|error| format!("{name}: {error}"))
}

fn condition<'a>(status: &'a PodStatus, kind: &str) -> Option<&'a PodCondition> {
    status.conditions.iter().flatten().find(|condition| condition.type_ == kind)
}

/// Why the container last ended, such as `OOMKilled`.
fn termination_reason(container: &ContainerStatus) -> Option<String> {
    let current = container.state.as_ref().and_then(|state| state.terminated.as_ref());
    let previous = container.last_state.as_ref().and_then(|state| state.terminated.as_ref());
    current.or(previous)?.reason.clone()
}

fn start_problem(status: &PodStatus) -> Option<Problem> {
    let problems = status.container_statuses.iter().flatten().filter_map(container_problem);
    // A missing image comes first: without the daemon's image the sandbox container fails too, but only as a result.
    if let Some(problem) = problems.min_by_key(|problem| problem.cause != Cause::ImageUnavailable) {
        return Some(problem);
    }
    let unscheduled = condition(status, "PodScheduled").filter(|condition| condition.status == "False")?;
    let message = unscheduled.message.as_ref()?;
    Some(Cause::Unschedulable.because(format!("No node has room for the pod: {message}")))
}

fn container_problem(container: &ContainerStatus) -> Option<Problem> {
    let waiting = container.state.as_ref()?.waiting.as_ref()?;
    let reason = waiting.reason.as_deref()?;
    let detail = waiting.message.as_deref().unwrap_or_default();
    if matches!(reason, "ContainerCreating" | "PodInitializing") {
        return None;
    }
    if reason.contains("Image") {
        let message = format!("The image {} cannot be pulled ({reason}): {detail}", container.image);
        return Some(Cause::ImageUnavailable.because(message));
    }
    let message = format!("Container {} does not start ({reason}): {detail}", container.name);
    Some(Cause::PodFailed.because(message))
}
