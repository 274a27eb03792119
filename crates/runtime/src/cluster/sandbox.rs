//! A sandbox pod, reduced to what Thimble needs of it.
//!
//! A pod is usable once it has both a [`Claim`] and a current [`Inspection`]. Each is one annotation, written by the
//! leader with a resource-version precondition.

use std::net::IpAddr;

use jiff::Timestamp;
use k8s_openapi::{
    api::core::v1::{ContainerStatus, Pod, PodStatus},
    apimachinery::pkg::apis::meta::v1::ObjectMeta,
};
use serde::{Deserialize, Serialize, de::DeserializeOwned};
use thimble_model::{
    entitlements::Size,
    install::{CONTAINER, annotation, label},
    resources::{Cause, Problem},
};

use super::{Cached, Change, Key, Topic};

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
    /// What else the first result tells the agent.
    pub notice: Option<String>,
    /// What the session's earlier pods had to tell, and no result did.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub untold: Vec<String>,
}

impl Claim {
    /// What the agent must learn of how the session came to this pod, oldest first.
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

/// The operator has seen this daemon be isolated.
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
    pub term: String,
    pub claim: Option<Claim>,
    pub inspection: Option<Inspection>,
    pub address: Option<IpAddr>,
    pub node: Option<String>,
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

    pub fn is_leaving(&self) -> bool {
        self.ended || self.deleted_at.is_some()
    }

    /// The inspection of the daemon that runs now.
    pub fn daemon(&self) -> Option<&Inspection> {
        let is_current = |seen: &&Inspection| Some(seen.address) == self.address && seen.restarts == self.restarts;
        self.inspection.as_ref().filter(is_current).filter(|_| self.running)
    }

    pub fn is_usable(&self) -> bool {
        !self.is_leaving() && self.daemon().is_some_and(|seen| seen.valid)
    }

    /// For a warm pod: it has crashed or cannot start, so a new pod is the better bet for a session.
    pub fn is_faulty(&self) -> bool {
        self.restarts > 0 || self.start_problem.as_ref().is_some_and(|problem| problem.cause != Cause::Unschedulable)
    }

    pub fn describe_restart(&self) -> String {
        match self.restart_cause.as_deref() {
            Some("OOMKilled") => "its container restarted because it ran out of memory".into(),
            cause => format!("its container restarted ({})", cause.unwrap_or("no cause is known")),
        }
    }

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

    pub fn at(address: IpAddr) -> String {
        format!("address {address}")
    }
}

/// Leaves out the spec, which is most of a pod.
#[derive(kube::Resource, Clone, Debug, Deserialize)]
#[resource(inherit = "Pod")]
pub struct SlimPod {
    metadata: ObjectMeta,
    #[serde(default)]
    status: PodStatus,
}

impl Cached for SandboxPod {
    type Source = SlimPod;

    fn read(SlimPod { metadata, status }: SlimPod) -> Result<Self, String> {
        let label = |name| metadata.labels.as_ref().and_then(|labels| labels.get(name)).cloned().unwrap_or_default();
        let containers = status.container_statuses.as_deref().unwrap_or_default();
        let container = containers.iter().find(|container| container.name == CONTAINER);
        let condition = |kind: &str| status.conditions.iter().flatten().find(|condition| condition.type_ == kind);
        let unscheduled = condition("PodScheduled").filter(|condition| condition.status == "False");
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
            node: status.host_ip.clone(),
            running: container
                .and_then(|container| container.state.as_ref())
                .is_some_and(|state| state.running.is_some()),
            ended: matches!(status.phase.as_deref(), Some("Failed" | "Succeeded")),
            restarts: container.map_or(0, |container| container.restart_count),
            restart_cause: container.and_then(|container| {
                [&container.state, &container.last_state]
                    .into_iter()
                    .find_map(|state| state.as_ref()?.terminated.as_ref())?
                    .reason
                    .clone()
            }),
            end_message: status.message.clone().or_else(|| condition("DisruptionTarget")?.message.clone()),
            // Without the daemon's image the sandbox fails too, but the image is the cause.
            start_problem: containers
                .iter()
                .filter_map(trouble)
                .min_by_key(|it| it.cause != Cause::ImageUnavailable)
                .or_else(|| {
                    Some(
                        Cause::Unschedulable
                            .because(format!("No node has room for the pod: {}", unscheduled?.message.as_ref()?)),
                    )
                }),
        })
    }

    /// The kubelet ends the grace period once the containers have stopped, as a forced deletion does at once.
    fn is_gone(metadata: &ObjectMeta) -> bool {
        metadata.deletion_grace_period_seconds == Some(0)
    }

    fn topics(change: &Change<'_, Self>) -> Vec<Topic> {
        let claims = change.both().filter_map(|pod| pod.claim.as_ref());
        let sessions = claims.map(|claim| Topic::Session(claim.session_uid.clone()));
        sessions.chain(change.both().filter_map(|pod| pod.address).map(Topic::Address)).collect()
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
        terms.extend(self.address.filter(|_| !self.ended).map(Self::at));
        terms
    }

    fn weight(&self) -> Option<Size> {
        Some(self.claim.as_ref()?.cost)
    }
}

fn parse_annotation<T: DeserializeOwned>(metadata: &ObjectMeta, name: &str) -> Result<Option<T>, String> {
    let text = metadata.annotations.as_ref().and_then(|all| all.get(name));
    text.map(|text| serde_json::from_str(text).map_err(|error| format!("{name}: {error}"))).transpose()
}

fn trouble(container: &ContainerStatus) -> Option<Problem> {
    let waiting = container.state.as_ref()?.waiting.as_ref()?;
    let (reason, message) = (waiting.reason.as_deref()?, waiting.message.as_deref().unwrap_or_default());
    match reason {
        "ContainerCreating" | "PodInitializing" => None,
        _ if reason.contains("Image") => Some(
            Cause::ImageUnavailable
                .because(format!("The image {} cannot be pulled ({reason}): {message}", container.image)),
        ),
        _ => {
            Some(Cause::PodFailed.because(format!("Container {} does not start ({reason}): {message}", container.name)))
        }
    }
}
