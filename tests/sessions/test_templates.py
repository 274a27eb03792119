"""What a template may add to a sandbox's pod. For gVisor and user namespaces, only the pod's spec is tested."""

import pytest

from harness import BUSYBOX, SANDBOXES, eventually, get, kubectl, refused, unique
from harness.objects import await_ready, await_reason, condition
from harness.tenant import resource

NOWHERE = {"nodeSelector": {"example.com/pool": "none"}}
SMALL = {"limits": {"cpu": "100m", "memory": "32Mi"}}


def sandbox_of(pod):
    return next(container for container in pod["spec"]["containers"] if container["name"] == "sandbox")


def test_a_sandbox_gets_its_runtime_class_read_only_data_and_a_sidecar(new_tenant, tenant):
    name = unique("extra")
    tenant.apply(
        {"apiVersion": "node.k8s.io/v1", "kind": "RuntimeClass", "metadata": {"name": name}, "handler": "runc"},
        {"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": name}, "data": {"index.html": "shared\n"}},
    )
    mounts = [{"name": "data", "mountPath": "/data"}]
    browser = {"name": "browser", "image": BUSYBOX, "command": ["httpd", "-f", "-p", "9222", "-h", "/data"]}
    spec = {
        "volumes": [{"name": "data", "configMap": {"name": name}}],
        "containers": [
            {"name": "sandbox", "volumeMounts": mounts},
            browser | {"volumeMounts": mounts, "resources": SMALL},
        ],
    }
    # Room for two sandboxes, if their sidecars did not count.
    user = new_tenant(template={"runtimeClassName": name, "podTemplate": {"spec": spec}}, quota={"cpu": "2"})
    box = user.open()

    assert user.pod_of(box.session.name)["spec"]["runtimeClassName"] == name
    assert box.sh("cat /data/index.html") == "shared\n"
    assert b"Read-only file system" in box.Exec(command="touch /data/new").stderr
    assert box.sh("curl -sS --retry 20 --retry-connrefused --retry-delay 1 http://127.0.0.1:9222/") == "shared\n"
    with refused("QUOTA_EXCEEDED"):
        user.open()


def test_devices_scheduling_and_shared_claims_reach_the_pod(new_tenant):
    spec = NOWHERE | {
        "tolerations": [{"key": "example.com/gpu", "operator": "Exists"}],
        "imagePullSecrets": [{"name": "registry"}],
        "volumes": [{"name": "models", "persistentVolumeClaim": {"claimName": "models", "readOnly": False}}],
        "containers": [{"name": "sandbox", "resources": {"limits": {"example.com/gpu": 1}}}],
    }
    tenant = new_tenant(template={"warm": 1, "podTemplate": {"metadata": {"labels": {"team": "a"}}, "spec": spec}})
    (pod,) = eventually(tenant.pods, every=0.5)
    assert pod["metadata"]["labels"]["team"] == "a"
    assert sandbox_of(pod)["resources"]["limits"]["example.com/gpu"] == "1"
    assert all(pod["spec"][field] == spec[field] for field in ("nodeSelector", "imagePullSecrets"))
    assert spec["tolerations"][0] in pod["spec"]["tolerations"]
    assert {"name": "models", "persistentVolumeClaim": {"claimName": "models", "readOnly": True}} in pod["spec"][
        "volumes"
    ]


def test_a_pod_template_that_would_undo_an_invariant_is_refused_with_the_reason(tenant):
    def pod(**spec):
        return {"podTemplate": {"spec": NOWHERE | spec}}

    def sidecar(**fields):
        return pod(containers=[{"name": "side", "image": BUSYBOX, "resources": SMALL, **fields}])

    cases = {
        "spec.hostNetwork is not allowed": pod(hostNetwork=True),
        "spec.hostPID is not allowed": pod(hostPID=True),
        "spec.dnsPolicy is not allowed": pod(dnsPolicy="ClusterFirst"),
        "spec.automountServiceAccountToken is not allowed": pod(automountServiceAccountToken=True),
        "spec.initContainers is not allowed": pod(initContainers=[{"name": "first", "image": BUSYBOX}]),
        "volumes[0].hostPath is not allowed": pod(volumes=[{"name": "a", "hostPath": {"path": "/srv/none"}}]),
        "volumes[0].secret is not allowed": pod(volumes=[{"name": "a", "secret": {"secretName": "a"}}]),
        "another session's files": pod(volumes=[{"name": "a", "persistentVolumeClaim": {"claimName": "session-1"}}]),
        "containers[0].command is not allowed": pod(containers=[{"name": "sandbox", "command": ["sh"]}]),
        "securityContext.privileged is not allowed": sidecar(securityContext={"privileged": True}),
        "env[0].valueFrom is not allowed": sidecar(env=[{"name": "A", "valueFrom": {}}]),
        "counts against quotas": sidecar(resources={}),
        "thimble.dev/sandbox could undo": {"podTemplate": {"metadata": {"labels": {"thimble.dev/sandbox": "no"}}}},
        "root on the node": {"root": True},
        "sandboxes.sandboxedRuntimeClasses": {"root": True, "runtimeClassName": "runc"},
    }
    names = {why: f"{tenant.id}-{number}" for number, why in enumerate(cases)}
    label = {"labels": {"test": tenant.id}}
    templates = [resource("SandboxTemplate", names[why], {"image": BUSYBOX, **spec}) for why, spec in cases.items()]
    tenant.apply(*(template | {"metadata": template["metadata"] | label} for template in templates))
    tenant.set_spec(templates=list(names.values()))

    def all_are_refused():
        found = {item["metadata"]["name"]: condition(item) for item in get("sbxtemplate", selector=f"test={tenant.id}")}
        verdicts = {why: (found[name]["reason"], why in found[name]["message"]) for why, name in names.items()}
        assert verdicts == dict.fromkeys(cases, ("TemplateInvalid", True))
        return True

    eventually(all_are_refused, every=0.5)
    assert get("pods", selector=f"thimble.dev/template in ({','.join(names.values())})") == []
    with refused("SESSION_FAILED") as refusal:
        tenant.open()
    assert "podTemplate.spec.hostNetwork is not allowed" in refusal.message


def test_root_under_a_sandboxed_runtime_waits_for_a_namespace_that_allows_it(new_tenant, tenant):
    tenant.apply(
        {"apiVersion": "node.k8s.io/v1", "kind": "RuntimeClass", "metadata": {"name": "kata"}, "handler": "kata"}
    )
    user = new_tenant(template={"root": True, "runtimeClassName": "kata", "podTemplate": {"spec": NOWHERE}})
    with refused("SESSION_FAILED") as refusal:
        user.open()
    assert 'violates PodSecurity "restricted' in refusal.message


@pytest.mark.alone
def test_root_comes_with_a_user_namespace_or_a_sandboxed_runtime(new_tenant, tenant):
    def enforce(level):
        kubectl("label", "--overwrite", "namespace", SANDBOXES, f"pod-security.kubernetes.io/enforce={level}")

    def pod_of(**template):
        user = new_tenant(template={"root": True, "warm": 1, **template})
        (pod,) = eventually(user.pods, every=0.5)
        return pod

    gvisor = {
        "apiVersion": "node.k8s.io/v1",
        "kind": "RuntimeClass",
        "metadata": {"name": "gvisor"},
        "handler": "runsc",
    }
    tenant.apply(gvisor)
    enforce("baseline")
    try:
        sandboxed = pod_of(runtimeClassName="gvisor", podTemplate={"spec": NOWHERE})
        mapped = pod_of(podTemplate={"spec": NOWHERE | {"hostUsers": False}})
    finally:
        enforce("restricted")
    assert (sandboxed["spec"]["runtimeClassName"], mapped["spec"]["hostUsers"]) == ("gvisor", False)
    for pod in (sandboxed, mapped):
        assert sandbox_of(pod)["securityContext"] == {
            "runAsUser": 0,
            "runAsNonRoot": False,
            "allowPrivilegeEscalation": False,
            "capabilities": {"drop": ["ALL"], "add": ["CHOWN", "DAC_OVERRIDE", "FOWNER", "KILL", "SETGID", "SETUID"]},
        }
        assert pod["spec"]["automountServiceAccountToken"] is False


def test_what_names_a_missing_policy_or_template_is_not_ready_until_that_is_there(new_tenant):
    policy, template = unique("policy"), unique("template")
    tenant = new_tenant(policy)
    tenant.set_spec(templates=[tenant.id, template])
    session = tenant.apply_session()
    assert policy in condition(await_reason(tenant.id, "PolicyUnusable", "sandboxtemplate"))["message"]
    assert template in condition(await_reason(tenant.id, "TemplateNotFound", "sandboxtenant"))["message"]
    assert condition(await_ready(session), "Accepted")["reason"] == "PolicyUnusable"

    tenant.set_policy({"default": "allow"}, name=policy)
    tenant.apply(resource("SandboxTemplate", template, tenant.template))
    await_ready(tenant.id, "sandboxtemplate")
    await_ready(tenant.id, "sandboxtenant")
    kubectl("wait", f"sandboxsession/{session}", "--for=condition=Accepted")
    kubectl("delete", "commandpolicy", policy)
    await_reason(tenant.id, "PolicyUnusable", "sandboxtemplate")
