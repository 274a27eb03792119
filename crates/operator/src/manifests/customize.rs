//! Applies a template's `podTemplate` and `root`. Only what is listed here is allowed, so a field that Kubernetes
//! adds later cannot undo an invariant.
//!
//! An `at` is the path of the value in hand, such as `podTemplate.spec.volumes[0]`, for use in error messages.

use std::path::{Component, Path};

use serde_json::{Value, json};
use thimble_model::{
    entitlements::Size,
    install::CONTAINER,
    resources::{Quantity, SandboxTemplateSpec},
};
use thimble_policy::{HOME, WORKSPACE};

use super::{
    PodSettings,
    pod::{MESH_OPT_OUTS, restricted},
};

const SCHEDULING_FIELDS: [&str; 7] = [
    "nodeSelector",
    "affinity",
    "tolerations",
    "topologySpreadConstraints",
    "priorityClassName",
    "schedulerName",
    "resourceClaims",
];
const SIDECAR_FIELDS: [&str; 13] = [
    "name",
    "image",
    "imagePullPolicy",
    "command",
    "args",
    "workingDir",
    "env",
    "ports",
    "resources",
    "volumeMounts",
    "livenessProbe",
    "startupProbe",
    "securityContext",
];
/// What package managers need.
const ROOT_CAPABILITIES: [&str; 6] = ["CHOWN", "DAC_OVERRIDE", "FOWNER", "KILL", "SETGID", "SETUID"];
/// The indexes of Thimble's own containers in the pod that is being customized.
const INSTALLER: usize = 0;
const SANDBOX: usize = 1;

/// Returns the sum of the sidecars' limits.
pub fn customize(pod: &mut Value, template: &SandboxTemplateSpec, settings: &PodSettings) -> Result<Size, String> {
    let given = &template.pod_template;
    for (part, entries) in [("labels", &given.metadata.labels), ("annotations", &given.metadata.annotations)] {
        for (key, value) in entries {
            let invites_mesh = MESH_OPT_OUTS.iter().any(|(_, name, opt_out)| name == key && opt_out != value);
            if invites_mesh
                || key.starts_with("thimble.dev/")
                || key.contains("security.")
                || key.starts_with("k8s.v1.cni.cncf.io/")
            {
                return Err(format!("podTemplate.metadata.{part}: {key} could undo the sandbox's isolation."));
            }
            pod["metadata"][part][key] = json!(value);
        }
    }
    let spec = &mut pod["spec"];
    let mut sidecars = Size::default();
    for (field, value) in &given.spec {
        let at = format!("podTemplate.spec.{field}");
        match field.as_str() {
            _ if SCHEDULING_FIELDS.contains(&field.as_str()) => spec[field] = value.clone(),
            "hostUsers" => spec[field] = value.clone(),
            "imagePullSecrets" => {
                append(&mut spec[field], items(value, &at)?.into_iter().map(|(item, _)| item.clone()))
            }
            "volumes" => {
                for (volume, at) in items(value, &at)? {
                    append(&mut spec[field], [read_only_volume(volume, &at)?]);
                }
            }
            "containers" => {
                for (container, at) in items(value, &at)? {
                    if container["name"] == CONTAINER {
                        extend_sandbox(&mut spec[field][SANDBOX], container, &at)?;
                    } else {
                        let (container, size) = sidecar(container, &at)?;
                        append(&mut spec[field], [container]);
                        sidecars = sidecars + size;
                    }
                }
            }
            _ => return Err(not_allowed(&at)),
        }
    }
    if template.root {
        run_as_root(spec, template, settings)?;
    }
    Ok(sidecars)
}

fn run_as_root(spec: &mut Value, template: &SandboxTemplateSpec, settings: &PodSettings) -> Result<(), String> {
    let runtime_class = template.runtime_class_name.as_ref();
    let is_sandboxed =
        runtime_class.is_some_and(|class| settings.sandboxed_runtime_classes.contains(&class.to_string()));
    let has_user_namespace = spec["hostUsers"] == false;
    if !is_sandboxed && !has_user_namespace {
        return Err("root needs podTemplate.spec.hostUsers: false, or a runtimeClassName among the chart's \
                    sandboxes.sandboxedRuntimeClasses, or it would be root on the node."
            .into());
    }
    spec["containers"][SANDBOX]["securityContext"] = json!({
        "runAsUser": 0,
        "runAsNonRoot": false,
        "allowPrivilegeEscalation": false,
        "capabilities": {"drop": ["ALL"], "add": ROOT_CAPABILITIES},
    });
    // The installer makes the sandbox's directories, which must belong to the sandbox's user.
    spec["containers"][INSTALLER]["securityContext"]["runAsUser"] = json!(0);
    spec["containers"][INSTALLER]["securityContext"]["runAsNonRoot"] = json!(false);
    Ok(())
}

/// Shared storage is forced read-only, since it would be a channel between sessions.
fn read_only_volume(given: &Value, at: &str) -> Result<Value, String> {
    check_fields(given, &["name", "emptyDir", "configMap", "image", "persistentVolumeClaim", "nfs"], at)?;
    check_name(given, at)?;
    if given["persistentVolumeClaim"]["claimName"].as_str().is_some_and(|name| name.starts_with("session-")) {
        return Err(format!("{at}: a claim named session-... holds another session's files."));
    }
    let mut volume = given.clone();
    for kind in ["persistentVolumeClaim", "nfs"] {
        if let Some(Value::Object(source)) = volume.get_mut(kind) {
            source.insert("readOnly".into(), json!(true));
        }
    }
    Ok(volume)
}

fn extend_sandbox(sandbox: &mut Value, given: &Value, at: &str) -> Result<(), String> {
    check_fields(given, &["name", "imagePullPolicy", "volumeMounts", "resources"], at)?;
    sandbox["imagePullPolicy"] = given["imagePullPolicy"].clone();
    for (mount, at) in checked_mounts(given, at)? {
        // What is mounted among the session's files would be saved with them, and could not be restored.
        let path = Path::new("/").join(mount["mountPath"].as_str().unwrap_or_default());
        let overlaps = |own: &&str| path.starts_with(own) || Path::new(own).starts_with(&path);
        if ["/.thimble", WORKSPACE, HOME].iter().any(overlaps)
            || path.components().any(|part| part == Component::ParentDir)
        {
            return Err(format!("{at}: mountPath must lie outside /.thimble, {WORKSPACE} and {HOME}, as /data does."));
        }
        append(&mut sandbox["volumeMounts"], [mount.clone()]);
    }
    let at = format!("{at}.resources");
    check_fields(&given["resources"], &["limits", "claims"], &at)?;
    sandbox["resources"]["claims"] = given["resources"]["claims"].clone();
    for (name, amount) in given["resources"]["limits"].as_object().into_iter().flatten() {
        if !name.contains('/') {
            return Err(format!("{at}.limits.{name}: only devices go here; set the template's own resources."));
        }
        sandbox["resources"]["limits"][name] = amount.clone();
    }
    Ok(())
}

/// The sidecar with a restricted security context, and its limits.
fn sidecar(given: &Value, at: &str) -> Result<(Value, Size), String> {
    check_fields(given, &SIDECAR_FIELDS, at)?;
    check_name(given, at)?;
    checked_mounts(given, at)?;
    for (field, allowed) in [("env", &["name", "value"][..]), ("ports", &["name", "containerPort", "protocol"])] {
        for (item, at) in items(&given[field], &format!("{at}.{field}"))? {
            check_fields(item, allowed, &at)?;
        }
    }
    for probe in ["livenessProbe", "startupProbe"] {
        if ["httpGet", "tcpSocket"].iter().any(|kind| !given[probe][kind]["host"].is_null()) {
            return Err(not_allowed(&format!("{at}.{probe}'s host")));
        }
    }
    check_fields(
        &given["securityContext"],
        &["runAsUser", "runAsGroup", "readOnlyRootFilesystem"],
        &format!("{at}.securityContext"),
    )?;
    if given["securityContext"]["runAsUser"] == 0 {
        return Err(format!("{at}: a sidecar may not run as root."));
    }
    let limit = |name: &str| {
        let amount = &given["resources"]["limits"][name];
        // A quantity may be written as a string or as a number.
        let text = amount.as_str().map_or_else(|| amount.to_string(), str::to_owned);
        text.parse::<Quantity>()
    };
    let required =
        |name| limit(name).map_err(|error| format!("{at}.resources.limits.{name} {error}: it counts against quotas."));
    let size = Size {
        cpu: required("cpu")?,
        memory: required("memory")?,
        disk: limit("ephemeral-storage").unwrap_or_default(),
        processes: 0,
    };
    let mut container = given.clone();
    container["securityContext"] = restricted();
    for (key, value) in given["securityContext"].as_object().into_iter().flatten() {
        container["securityContext"][key] = value.clone();
    }
    Ok((container, size))
}

fn checked_mounts<'a>(container: &'a Value, at: &str) -> Result<Vec<(&'a Value, String)>, String> {
    let mounts = items(&container["volumeMounts"], &format!("{at}.volumeMounts"))?;
    for (mount, at) in &mounts {
        check_fields(mount, &["name", "mountPath", "subPath", "readOnly"], at)?;
        check_name(mount, at)?;
    }
    Ok(mounts)
}

/// Names that begin with `thimble` are reserved for Thimble's own volumes and containers.
fn check_name(object: &Value, at: &str) -> Result<(), String> {
    match object["name"].as_str() {
        Some(name) if !name.starts_with("thimble") => Ok(()),
        _ => Err(format!("{at} needs a name, and one that does not begin with thimble.")),
    }
}

fn check_fields(object: &Value, allowed: &[&str], at: &str) -> Result<(), String> {
    if object.is_null() {
        return Ok(());
    }
    let fields = object.as_object().ok_or_else(|| format!("{at} must be an object."))?;
    match fields.keys().find(|key| !allowed.contains(&key.as_str())) {
        Some(key) => Err(not_allowed(&format!("{at}.{key}"))),
        None => Ok(()),
    }
}

fn not_allowed(at: &str) -> String {
    format!("{at} is not allowed: it could undo the sandbox's isolation or put a credential in it.")
}

/// The items of a list, each with its path.
fn items<'a>(list: &'a Value, at: &str) -> Result<Vec<(&'a Value, String)>, String> {
    if list.is_null() {
        return Ok(Vec::new());
    }
    let list = list.as_array().ok_or_else(|| format!("{at} must be a list."))?;
    Ok(list.iter().enumerate().map(|(index, item)| (item, format!("{at}[{index}]"))).collect())
}

fn append(list: &mut Value, more: impl IntoIterator<Item = Value>) {
    if let Value::Array(list) = list {
        list.extend(more);
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use crate::manifests::pod::tests::pod;

    #[test]
    fn what_would_undo_an_invariant_is_refused_by_name() {
        for (spec, named) in [
            ("hostNetwork: true", "spec.hostNetwork"),
            ("shareProcessNamespace: true", "spec.shareProcessNamespace"),
            ("serviceAccountName: x", "spec.serviceAccountName"),
            ("volumes: [{name: a, hostPath: {path: /}}]", "volumes[0].hostPath"),
            ("volumes: [{name: a, secret: {secretName: a}}]", "volumes[0].secret"),
            ("containers: [{name: sandbox, command: [sh]}]", "containers[0].command"),
            ("containers: [{name: sandbox, volumeMounts: [{name: a, mountPath: /.thimble/bin}]}]", "volumeMounts[0]"),
            ("containers: [{name: a, volumeMounts: [{name: thimble-data, mountPath: /x}]}]", "volumeMounts[0]"),
            ("containers: [{name: a, securityContext: {privileged: true}}]", "securityContext.privileged"),
            ("containers: [{name: a, env: [{name: A, valueFrom: {}}]}]", "env[0].valueFrom"),
            ("containers: [{name: a, ports: [{hostPort: 80}]}]", "ports[0].hostPort"),
            ("containers: [{name: a}]", "limits.cpu"),
            ("containers: [7]", "containers[0] must be an object"),
        ] {
            let refusal = pod(&format!("podTemplate: {{spec: {{{spec}}}}}")).unwrap_err();
            assert!(refusal.contains(named), "{refusal}");
        }
    }

    #[test]
    fn root_needs_a_user_namespace_or_a_sandboxed_runtime() {
        let user =
            |spec| pod(spec).ok().map(|pod| pod["spec"]["containers"][1]["securityContext"]["runAsUser"].clone());
        assert_eq!([user("root: true"), user("root: true, runtimeClassName: runc")], [None, None]);
        assert_eq!(user("root: true, runtimeClassName: gvisor"), Some(json!(0)));
        assert_eq!(user("root: true, podTemplate: {spec: {hostUsers: false}}"), Some(json!(0)));
    }

    #[test]
    fn shared_data_is_read_only_and_devices_are_passed_on() {
        let pod =
            pod("podTemplate: {spec: {volumes: [{name: data, persistentVolumeClaim: {claimName: c, readOnly: false}}],
                       containers: [{name: sandbox, resources: {limits: {example.com/gpu: 1}}}]}}")
            .unwrap();
        assert_eq!(pod["spec"]["volumes"][3]["persistentVolumeClaim"], json!({"claimName": "c", "readOnly": true}));
        assert_eq!(pod["spec"]["containers"][1]["resources"]["limits"]["example.com/gpu"], 1);
    }
}
