use jiff::Timestamp;
use kube::{CustomResource, ResourceExt};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use thimble_policy::Span;

use super::{Cause, Condition, EgressRule, Env, Problem, READY, Resources, SAVED, env_schema, is_default};
use crate::names::{Id, ObjectName, Thread, short_hash};

/// The sandbox of one tenant's thread.
#[derive(CustomResource, Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[kube(
    group = "thimble.dev",
    version = "v1alpha1",
    kind = "SandboxSession",
    namespaced,
    status = "SandboxSessionStatus",
    shortname = "sbx",
    category = "thimble",
    doc = "The sandbox of one tenant's thread.",
    selectable = ".spec.tenant",
    validation = Rule::new("size(self.metadata.name) <= 63").message("metadata.name must be at most 63 characters"),
    printcolumn(name = "Tenant", type_ = "string", json_path = ".spec.tenant"),
    printcolumn(name = "Thread", type_ = "string", json_path = ".spec.thread"),
    printcolumn(name = "Phase", type_ = "string", json_path = ".status.phase"),
    printcolumn(name = "Reason", type_ = "string", json_path = ".status.conditions[0].reason"),
    printcolumn(name = "Expires", type_ = "string", json_path = ".status.expiresAt"),
    printcolumn(name = "Age", type_ = "date", json_path = ".metadata.creationTimestamp"),
    printcolumn(name = "Template", type_ = "string", json_path = ".status.template", priority = "1"),
    printcolumn(name = "Pod", type_ = "string", json_path = ".status.podName", priority = "1")
)]
#[serde(rename_all = "camelCase")]
#[schemars(extend("x-kubernetes-validations" = [
    {"rule": "self.tenant == oldSelf.tenant", "fieldPath": ".tenant", "message": "is immutable"},
    {"rule": "self.thread == oldSelf.thread", "fieldPath": ".thread", "message": "is immutable"},
    {"rule": "has(self.template) ? has(oldSelf.template) && self.template == oldSelf.template : !has(oldSelf.template)", "fieldPath": ".template", "message": "is immutable"},
    {"rule": "has(self.resources) ? has(oldSelf.resources) && self.resources == oldSelf.resources : !has(oldSelf.resources)", "fieldPath": ".resources", "message": "is immutable"},
    {"rule": "has(self.snapshot) ? has(oldSelf.snapshot) && self.snapshot == oldSelf.snapshot : !has(oldSelf.snapshot)", "fieldPath": ".snapshot", "message": "is immutable"},
]))]
pub struct SandboxSessionSpec {
    /// An id of a SandboxTenant.
    pub tenant: Id,
    /// Any text of up to 256 bytes. A tenant's thread has one live session.
    pub thread: Thread,
    /// One of the tenant's templates. Default: its first.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub template: Option<ObjectName>,
    /// How long after its creation the session ends, up to the template's `maxTtl`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub ttl: Option<Span>,
    /// After this long without work, the files are saved and the pod is released until the next call.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub idle_timeout: Option<Span>,
    /// Up to the template's `maxResources`. CPU, memory or disk that differ from the template's mean a cold start.
    #[serde(default, skip_serializing_if = "is_default")]
    pub resources: Resources,
    /// Variables for every command. The policy judges them as it does a command's own.
    #[serde(default, skip_serializing_if = "Env::is_empty")]
    #[schemars(schema_with = "env_schema")]
    pub env: Env,
    /// Omitted: the template's `egress`. Each rule must lie within one of its `egress` or `egressOnRequest`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(length(max = 64))]
    pub egress: Option<Vec<EgressRule>>,
    /// More policies. The strictest verdict of all wins.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(max = 16))]
    pub restrict: Vec<ObjectName>,
    /// Save the files and release the pod now. The next call sets this back to false.
    #[serde(default, skip_serializing_if = "is_default")]
    pub suspended: bool,
    /// Start with the files of one of the tenant's snapshots.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub snapshot: Option<Id>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub enum Phase {
    #[default]
    Pending,
    Ready,
    Suspended,
    Expired,
    Failed,
}

// Unset fields are written as null, which is how a merge patch removes them.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct SandboxSessionStatus {
    #[serde(default = "Phase::default")]
    pub phase: Phase,
    pub pod_name: Option<String>,
    /// The last pod that held the session's files.
    pub pod_uid: Option<String>,
    pub template: Option<String>,
    /// The image that the session began with, and keeps.
    pub image: Option<String>,
    #[schemars(with = "Option<String>", extend("format" = "date-time"))]
    pub expires_at: Option<Timestamp>,
    /// Changes when files were lost, and never repeats for a thread.
    pub incarnation: Option<String>,
    /// Why files were last lost, and from when they were restored.
    pub loss: Option<String>,
    /// What the first result in its last pod was to tell the agent.
    pub notices: Option<Vec<String>>,
    /// Whether its files are on a volume claim. It is settled when the session starts.
    pub durable: Option<bool>,
    /// Set until its volume claim has been given the files of `spec.snapshot`, or of a backup.
    pub filling: Option<bool>,
    /// Set from just before the sandbox is frozen to be saved.
    pub suspending: Option<bool>,
    /// The latest copy of the files.
    pub saved: Option<Saved>,
    /// Set by a gateway whose checkpoint went otherwise than the condition Saved says, until the operator has tried one.
    pub checkpoint_due: Option<bool>,
    /// If it was made again from a backup: the UID that it had there.
    pub restored_from: Option<String>,
    pub observed_generation: Option<i64>,
    /// Ready; Accepted, which is false while part of the spec is not granted; and Saved, which is false while saving
    /// the files fails.
    #[serde(default)]
    pub conditions: Vec<Condition>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Saved {
    /// Its name in the store. Empty if the files are on a volume claim.
    pub archive: String,
    #[schemars(with = "String", extend("format" = "date-time"))]
    pub at: Timestamp,
    pub pod_uid: String,
    pub cause: SaveCause,
    pub stopped_processes: i32,
    /// What could not be read, and so is not in this copy.
    pub left_out: Option<String>,
}

// After any but a checkpoint, the pod does no more work.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub enum SaveCause {
    Checkpoint,
    Idle,
    Request,
    Eviction,
}

impl SandboxSession {
    /// Marks the sessions that the API made, which are removed some time after they expire.
    pub const OPENED_BY_API: &str = "thimble.dev/opened-by-api";
    /// The TTL that the API was given for it, which may have been changed since.
    pub const FIRST_TTL: &str = "thimble.dev/first-ttl";
    /// The gateway sets this to `status.podUid` to resume the session.
    pub const WAKE: &str = "thimble.dev/wake";
    /// What the session has used of its budgets, and its circuit breakers.
    pub const USAGE: &str = "thimble.dev/usage";

    /// The gateway sets this to a pod's UID once the agent has been given that pod's notices.
    pub const TOLD: &str = "thimble.dev/told";
    /// How often the tokens of each sub-agent have been revoked.
    pub const REVOCATIONS: &str = "thimble.dev/revocations";
    /// The UID under which its files are stored. A backup keeps this, whereas the object gets a new UID.
    pub const STORED_AS: &str = "thimble.dev/stored-as";

    /// The name of a session that the gateway creates. It depends only on the tenant and thread, so when two calls
    /// open the same thread at once, the API server lets one of them create it.
    pub fn name_for(tenant: &str, thread: &str) -> String {
        format!("s-{}", short_hash([tenant, thread]))
    }

    pub fn expired(at: Timestamp) -> Problem {
        Cause::Expired
            .because(format!("The session's TTL ended at {at:.0}. Open the thread again for a fresh sandbox."))
    }

    pub fn id(&self) -> &str {
        self.metadata.uid.as_deref().unwrap_or_default()
    }

    /// If it was made again from a backup: the UID under which its files may still be stored.
    pub fn earlier_uid(&self) -> Option<&str> {
        self.annotations().get(Self::STORED_AS).map(String::as_str).filter(|uid| *uid != self.id())
    }

    pub fn namespace_name(&self) -> &str {
        self.metadata.namespace.as_deref().unwrap_or_default()
    }

    /// Its status, or an empty one if none has been written.
    pub fn state(&self) -> &SandboxSessionStatus {
        static NONE: std::sync::LazyLock<SandboxSessionStatus> = std::sync::LazyLock::new(Default::default);
        self.status.as_ref().unwrap_or(&NONE)
    }

    pub fn created_at(&self) -> Timestamp {
        self.metadata.creation_timestamp.as_ref().map_or_else(Timestamp::now, |time| time.0)
    }

    /// The name of the Secret that holds its credential slots, and of its NetworkPolicy and volume claim.
    pub fn owned_object_name(&self) -> String {
        format!("session-{}", self.id())
    }

    pub fn problem(&self) -> Option<Problem> {
        Condition::problem(&self.state().conditions, READY)
    }

    /// The save after which the session's last pod did no more work.
    pub fn final_save(&self) -> Option<&Saved> {
        let status = self.state();
        let saved = status.saved.as_ref()?;
        let is_of_last_pod = status.pod_uid.as_ref() == Some(&saved.pod_uid);
        (is_of_last_pod && saved.cause != SaveCause::Checkpoint).then_some(saved)
    }

    /// Whether this pod's files have been saved for the last time.
    pub fn has_final_save_of(&self, pod_uid: &str) -> bool {
        self.final_save().is_some_and(|saved| saved.pod_uid == pod_uid)
    }

    /// Whether the agent has been given the notices of this pod.
    pub fn notices_were_delivered(&self, pod_uid: &str) -> bool {
        self.annotations().get(Self::TOLD).is_some_and(|told| told == pod_uid)
    }

    /// Why its files are not being saved, or not all of them.
    pub fn save_problem(&self) -> Option<Problem> {
        Condition::problem(&self.state().conditions, SAVED)
    }

    /// The snapshot that it would need if its pod were lost now.
    pub fn needed_snapshot(&self) -> Option<&str> {
        let status = self.state();
        let has_archive = status.saved.as_ref().is_some_and(|saved| !saved.archive.is_empty());
        let is_on_volume = status.durable == Some(true) && status.filling.is_none();
        if has_archive || is_on_volume { None } else { self.spec.snapshot.as_deref() }
    }

    /// Whether it should get no new pod: its spec suspends it, or it was saved for being idle and not woken since.
    pub fn is_suspended(&self) -> bool {
        if self.spec.suspended {
            return true;
        }
        let Some(saved) = self.final_save() else { return false };
        let was_woken = self.annotations().get(Self::WAKE) == Some(&saved.pod_uid);
        saved.cause == SaveCause::Idle && !was_woken
    }
}
