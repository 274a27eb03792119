//! The sandbox pod and its volume claim.
//!
//! The first container installs the daemon's binary into a shared volume, and the second is the sandbox, which runs it.

use std::net::IpAddr;

use kube::ResourceExt;
use serde_json::{Value, json};
use thimble_model::{
    entitlements::{Protected, Size, check_template_rules},
    install::{CONTAINER, INSTALLER, INSTALLER_DISK, TRUST_CONFIG_MAP, annotation, label},
    names::{random_id, short_hash},
    resources::{Cause, Problem, Quantity, SandboxSession, SandboxTemplate, VolumeClaim},
};
use thimble_policy::{HOME, WORKSPACE};
use thimble_proto::pod::{BIN_DIR, DATA_DIR, KEPT_DIR, STATE_DIR, TRUST_DIR, UID_VARIABLE, VOLUME_DIR};
use thimble_runtime::cluster::{owned_by, sandbox::Claim};

use super::customize::customize;

/// An annotation of a volume claim: the UID of the session's last pod when the claim was made. That pod's files are not
/// on the volume.
pub const MADE_AFTER_POD: &str = "thimble.dev/made-after-pod";
const GROUP: u32 = 1000;
/// The annotation that is mounted as the sandbox's /etc/passwd.
const PASSWD: &str = "thimble.dev/passwd";
/// Long enough to save a workspace during a drain. The operator ends the pod as soon as that is done.
const GRACE_SECONDS: u32 = 120;
/// The labels and annotations that keep a service mesh out. Its sidecar would hold a credential, and a way around the
/// proxy.
pub const MESH_OPT_OUTS: [(&str, &str, &str); 5] = [
    ("labels", "sidecar.istio.io/inject", "false"),
    ("labels", "istio.io/dataplane-mode", "none"),
    ("labels", "kuma.io/sidecar-injection", "disabled"),
    ("annotations", "linkerd.io/inject", "disabled"),
    ("annotations", "consul.hashicorp.com/connect-inject", "false"),
];
/// Autoscalers may take a warm pod away, but not a session's.
const SAFE_TO_EVICT: &str = "cluster-autoscaler.kubernetes.io/safe-to-evict";

#[derive(Clone, clap::Args)]
pub struct PodSettings {
    /// The image that holds /thimbled
    #[arg(long)]
    pub daemon_image: String,
    #[arg(long, default_value = "IfNotPresent")]
    pub daemon_pull_policy: String,
    /// Secrets in the sandbox namespaces for pulling it
    #[arg(long, value_delimiter = ',')]
    pub daemon_pull_secrets: Vec<String>,
    /// The runtime classes under which a sandbox may run as root
    #[arg(long, value_delimiter = ',')]
    pub sandboxed_runtime_classes: Vec<String>,
    /// Request all of each disk limit, for a cluster that cuts limits to requests
    #[arg(long)]
    pub reserve_disk: bool,
}

/// A pod's manifest without its name, owner and user id. Pods made from equal blueprints are interchangeable.
pub struct Blueprint {
    pod: Value,
    /// A hash of the manifest and the template's UID.
    pub revision: String,
    /// What such a pod counts against quotas.
    pub cost: Size,
}

/// The settings in which a session's pod can differ from its template's warm pods.
#[derive(Clone, Copy)]
pub struct Shape<'a> {
    pub image: &'a str,
    pub size: Size,
    /// Whether the files are on a volume claim.
    pub durable: bool,
}

impl<'a> Shape<'a> {
    pub fn of(template: &'a SandboxTemplate) -> Self {
        let spec = &template.spec;
        Self { image: &spec.image, size: Size::of(spec), durable: spec.workspace.volume_claim.is_some() }
    }
}

impl Blueprint {
    pub fn new(
        template: &SandboxTemplate,
        shape: Shape<'_>,
        settings: &PodSettings,
        protected: &Protected,
        dns: IpAddr,
    ) -> Result<Self, Problem> {
        let build = || {
            Size::of(&template.spec).check_minimum()?;
            check_template_rules(&template.spec, protected)?;
            let mut pod = base_pod(template, shape, settings, dns);
            for (part, key, value) in MESH_OPT_OUTS {
                pod["metadata"][part][key] = json!(value);
            }
            let sidecars = customize(&mut pod, &template.spec, settings)?;
            let revision = short_hash([template.uid().unwrap_or_default(), pod.to_string()]);
            pod["metadata"]["labels"][label::REVISION] = json!(revision);
            Ok(Self { pod, revision, cost: shape.size + sidecars })
        };
        build().map_err(|message: String| {
            Cause::TemplateInvalid.because(format!("Template {}: {message}", template.name_any()))
        })
    }

    pub fn warm_pod(&self, template: &SandboxTemplate, term: &str) -> Value {
        let seed = random_id();
        let mut pod = self.instance(&pod_name(&seed), &seed, term);
        pod["metadata"]["ownerReferences"] = json!(owned_by(template));
        pod
    }

    pub fn session_pod(&self, name: &str, session: &SandboxSession, metadata: &Value, term: &str) -> Value {
        let mut pod = self.instance(name, session.id(), term);
        for part in ["labels", "annotations"] {
            for (key, value) in metadata[part].as_object().into_iter().flatten() {
                pod["metadata"][part][key] = value.clone();
            }
        }
        pod["metadata"]["ownerReferences"] = json!(owned_by(session));
        for volume in pod["spec"]["volumes"].as_array_mut().into_iter().flatten() {
            if volume["name"] == "thimble-volume" {
                volume["persistentVolumeClaim"]["claimName"] = json!(session.owned_object_name());
            }
        }
        pod
    }

    /// Each pod has a user id of its own, since the kernel counts a user's processes across the whole node.
    fn instance(&self, name: &str, user_seed: &str, term: &str) -> Value {
        let mut pod = self.pod.clone();
        pod["metadata"]["name"] = json!(name);
        pod["metadata"]["annotations"][annotation::TERM] = json!(term);
        let hash = short_hash([user_seed]);
        let unique_user = 100_000 + u32::from_str_radix(&hash[..7], 16).unwrap_or(0);
        // A user namespace maps too few ids for that, and its processes are counted apart anyway.
        let has_user_namespace = pod["spec"]["hostUsers"] == false;
        let user = if has_user_namespace { 1000 } else { unique_user };
        pod["spec"]["securityContext"]["runAsUser"] = json!(user);
        pod["metadata"]["annotations"][PASSWD] = json!(format!(
            "root:x:0:0::/root:/bin/sh\nsandbox:x:{user}:{GROUP}::{HOME}:/bin/sh\nnobody:x:65534:65534::/:/bin/false\n"
        ));
        pod
    }
}

/// Some network plugins treat pods whose names agree up to the last hyphen as one.
fn pod_name(seed: &str) -> String {
    format!("sandbox{}-0", &seed[..16])
}

/// The name is derived from the session and its last pod, so that a repeated create cannot make a second pod.
pub fn session_pod_name(session: &SandboxSession, is_free: impl Fn(&str) -> bool) -> String {
    let mut seed = short_hash([session.id(), session.state().pod_uid.as_deref().unwrap_or_default()]);
    while !is_free(&pod_name(&seed)) {
        seed = short_hash([&seed]);
    }
    pod_name(&seed)
}

/// The metadata that assigns a pod to a session.
pub fn claim_metadata(session: &SandboxSession, claim: &Claim, has_direct_egress: bool) -> Value {
    let mut labels = json!({label::SESSION: session.name_any()});
    if has_direct_egress {
        labels[label::SESSION_UID] = json!(session.id());
    }
    json!({
        "labels": labels,
        "annotations": {
            annotation::CLAIM: json!(claim).to_string(),
            SAFE_TO_EVICT: "false",
            "karpenter.sh/do-not-disrupt": "true",
        },
        "ownerReferences": owned_by(session),
    })
}

pub fn volume_claim(session: &SandboxSession, claim: &VolumeClaim, size: Size) -> Value {
    json!({
        "apiVersion": "v1",
        "kind": "PersistentVolumeClaim",
        "metadata": {
            "name": session.owned_object_name(),
            "ownerReferences": owned_by(session),
            "annotations": {MADE_AFTER_POD: session.state().pod_uid.as_deref().unwrap_or_default()},
        },
        "spec": {
            "accessModes": ["ReadWriteOnce"],
            "storageClassName": claim.storage_class_name,
            "resources": {"requests": {"storage": claim.size.unwrap_or(size.disk)}},
        },
    })
}

/// A container's security context under Pod Security `restricted`.
pub fn restricted() -> Value {
    json!({
        "runAsNonRoot": true,
        "allowPrivilegeEscalation": false,
        "readOnlyRootFilesystem": true,
        "capabilities": {"drop": ["ALL"]},
    })
}

/// The request that the template gives, up to the limit. By default, one in `parts` of the limit, rounded up to `step`.
fn request(given: Option<Quantity>, limit: Quantity, parts: u128, step: Quantity) -> Quantity {
    given.map_or(limit.share(parts, step), |given| given.min(limit))
}

/// The directory of the scratch volume that holds everything, in a pod with a runtime class.
const SCRATCH_SUB_PATH: &str = "pod";

struct Storage {
    volumes: Vec<Value>,
    installer_mounts: Vec<Value>,
    sandbox_mounts: Vec<Value>,
}

/// Kata's older default, and gVisor with GKE's mount hints, put a directory of their own in place of an emptyDir that
/// is mounted whole, while a `subPath` still leads to the node's. The sandbox would then find nothing of what the first
/// container installed. So under a runtime class both containers use a `subPath`. Other pods are spared that mount.
fn storage(durable: bool, is_root: bool, has_runtime_class: bool) -> Storage {
    let scratch = |directory: &str, at: &str| {
        let sub_path = if has_runtime_class { format!("{SCRATCH_SUB_PATH}/{directory}") } else { directory.to_owned() };
        json!({"name": "thimble-data", "subPath": sub_path, "mountPath": at})
    };
    let claimed = |directory: &str, at: &str| json!({"name": "thimble-volume", "subPath": directory, "mountPath": at});
    let files = |directory, at| if durable { claimed(directory, at) } else { scratch(directory, at) };
    let passwd_field = format!("metadata.annotations['{PASSWD}']");
    let mut volumes = vec![
        json!({"name": "thimble-data", "emptyDir": {}}),
        json!({"name": "thimble-trust", "configMap": {"name": TRUST_CONFIG_MAP}}),
        json!({
            "name": "thimble-passwd",
            "downwardAPI": {"items": [{"path": "passwd", "fieldRef": {"fieldPath": passwd_field}}]},
        }),
    ];
    let mut installer_mounts = vec![json!({"name": "thimble-data", "mountPath": DATA_DIR})];
    if has_runtime_class {
        installer_mounts[0]["subPath"] = json!(SCRATCH_SUB_PATH);
    }
    if durable {
        volumes.push(json!({"name": "thimble-volume", "persistentVolumeClaim": {}}));
        installer_mounts.push(json!({"name": "thimble-volume", "mountPath": VOLUME_DIR}));
    }
    let mut binary = scratch("bin", BIN_DIR);
    binary["readOnly"] = json!(true);
    // The first container makes these directories, so that they belong to the sandbox's user, as git requires.
    let mut mounts = vec![
        files("workspace", WORKSPACE),
        files("home", HOME),
        scratch("tmp", "/tmp"),
        scratch("state", STATE_DIR),
        binary,
        json!({"name": "thimble-trust", "mountPath": TRUST_DIR, "readOnly": true}),
    ];
    if durable {
        mounts.push(claimed("kept", KEPT_DIR));
    }
    if !is_root {
        mounts
            .push(json!({"name": "thimble-passwd", "subPath": "passwd", "mountPath": "/etc/passwd", "readOnly": true}));
    }
    Storage { volumes, installer_mounts, sandbox_mounts: mounts }
}

/// The pod before the template's `podTemplate` and `root` are applied.
fn base_pod(template: &SandboxTemplate, shape: Shape<'_>, settings: &PodSettings, dns: IpAddr) -> Value {
    let Shape { image, size, durable } = shape;
    let spec = &template.spec;
    let Storage { volumes, installer_mounts, sandbox_mounts } =
        storage(durable, spec.root, spec.runtime_class_name.is_some());
    let pull_secrets: Vec<_> = settings.daemon_pull_secrets.iter().map(|name| json!({"name": name})).collect();
    let mebibyte = Quantity::mebibytes(1);
    let installer_disk = if settings.reserve_disk { INSTALLER_DISK } else { "16Mi" };
    let sandbox_disk =
        if settings.reserve_disk { size.disk } else { request(spec.requests.disk, size.disk, 100, mebibyte) };
    json!({
        "apiVersion": "v1",
        "kind": "Pod",
        "metadata": {
            "labels": {label::SANDBOX: "true", label::TEMPLATE: template.name_any()},
            "annotations": {"kubectl.kubernetes.io/default-container": CONTAINER, SAFE_TO_EVICT: "true"},
        },
        "spec": {
            "hostname": "sandbox",
            "automountServiceAccountToken": false,
            "enableServiceLinks": false,
            "dnsPolicy": "None",
            "dnsConfig": {"nameservers": [dns]},
            "runtimeClassName": spec.runtime_class_name,
            "terminationGracePeriodSeconds": GRACE_SECONDS,
            "imagePullSecrets": pull_secrets,
            "securityContext": {
                "runAsNonRoot": true,
                "runAsGroup": GROUP,
                "fsGroup": GROUP,
                "fsGroupChangePolicy": "OnRootMismatch",
                "seccompProfile": {"type": "RuntimeDefault"},
            },
            "volumes": volumes,
            "containers": [
                {
                    "name": INSTALLER,
                    "image": settings.daemon_image,
                    "imagePullPolicy": settings.daemon_pull_policy,
                    "command": ["/thimbled", "hold"],
                    "lifecycle": {"postStart": {"exec": {"command": ["/thimbled", "install"]}}},
                    "resources": {
                        "requests": {"cpu": "1m", "memory": "4Mi", "ephemeral-storage": installer_disk},
                        "limits": {"cpu": "1", "memory": "64Mi", "ephemeral-storage": INSTALLER_DISK},
                    },
                    "securityContext": restricted(),
                    "volumeMounts": installer_mounts,
                },
                {
                    "name": CONTAINER,
                    "image": image,
                    "command": [format!("{BIN_DIR}/thimbled"), "serve", dns],
                    "workingDir": WORKSPACE,
                    "env": [
                        {"name": UID_VARIABLE, "valueFrom": {"fieldRef": {"fieldPath": "metadata.uid"}}},
                        {"name": "HOME", "value": HOME},
                        {"name": "USER", "value": if spec.root { "root" } else { "sandbox" }},
                    ],
                    "resources": {
                        "requests": {
                            "cpu": request(spec.requests.cpu, size.cpu, 100, Quantity::millis(1)),
                            "memory": request(spec.requests.memory, size.memory, 32, mebibyte),
                            "ephemeral-storage": sandbox_disk,
                        },
                        "limits": {"cpu": size.cpu, "memory": size.memory, "ephemeral-storage": size.disk},
                    },
                    "securityContext": restricted(),
                    "volumeMounts": sandbox_mounts,
                },
            ],
        },
    })
}

#[cfg(test)]
pub mod tests {
    use super::*;
    use thimble_model::testing::template;

    fn settings() -> PodSettings {
        PodSettings {
            daemon_image: "thimble".into(),
            daemon_pull_policy: "Never".into(),
            daemon_pull_secrets: vec![],
            sandboxed_runtime_classes: vec!["gvisor".into()],
            reserve_disk: false,
        }
    }

    pub fn pod(spec: &str) -> Result<Value, String> {
        let settings = settings();
        let template = template(spec);
        let blueprint =
            Blueprint::new(&template, Shape::of(&template), &settings, &Protected::default(), [10, 0, 0, 1].into());
        blueprint.map(|blueprint| blueprint.warm_pod(&template, "term")).map_err(|problem| problem.message)
    }

    #[test]
    fn under_a_runtime_class_no_container_mounts_the_scratch_volume_whole() {
        let sub_paths = |spec| {
            let pod = pod(spec).unwrap();
            let containers = pod["spec"]["containers"].as_array().unwrap();
            let mounts = containers.iter().flat_map(|container| container["volumeMounts"].as_array().unwrap());
            let scratch = mounts.filter(|mount| mount["name"] == "thimble-data");
            scratch.map(|mount| mount["subPath"].as_str().unwrap_or("WHOLE")).collect::<Vec<_>>().join(" ")
        };
        assert_eq!(sub_paths(""), "WHOLE workspace home tmp state bin");
        assert_eq!(sub_paths("runtimeClassName: kata"), "pod pod/workspace pod/home pod/tmp pod/state pod/bin");
        assert_eq!(sub_paths("runtimeClassName: kata, workspace: {volumeClaim: {}}"), "pod pod/tmp pod/state pod/bin");
    }

    #[test]
    fn only_what_changes_the_pod_changes_the_revision() {
        let revision = |spec| pod(spec).unwrap()["metadata"]["labels"][label::REVISION].clone();
        assert_eq!(
            revision(""),
            revision("env: {A: b}, ttl: 1h, egress: [{hosts: [a.test]}], resources: {processes: 9}")
        );
        assert_ne!(revision(""), revision("resources: {cpu: 2}"));
    }

    #[test]
    fn with_reserve_disk_each_container_requests_its_whole_disk_limit() {
        let settings = PodSettings { reserve_disk: true, ..settings() };
        let template = template("resources: {disk: 5Gi}");
        let pod = base_pod(&template, Shape::of(&template), &settings, [10, 0, 0, 1].into());
        let disk =
            |index: usize, kind| pod["spec"]["containers"][index]["resources"][kind]["ephemeral-storage"].clone();
        assert_eq!([disk(0, "requests"), disk(1, "requests")], ["2Gi", "5Gi"]);
        assert_eq!([disk(0, "limits"), disk(1, "limits")], ["2Gi", "5Gi"]);
    }

    #[test]
    fn pods_have_users_of_their_own() {
        let user = || pod("").unwrap()["spec"]["securityContext"]["runAsUser"].as_u64().unwrap();
        assert_ne!(user(), user());
    }
}
