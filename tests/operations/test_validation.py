"""Manifests and requests that must be accepted, and bad ones, which are refused by the name of the field."""

import json
import re

import pytest
import yaml

from harness import PYTHON, ROOT, apply, get, kubectl, outcome, refusal, run, unique
from harness.objects import await_ready
from harness.tenant import resource

EXAMPLES = """
kind: SandboxTemplate
metadata: {name: NAME, namespace: thimble-sandboxes}
spec:
  image: IMAGE
  policy: coding
  warm: 2
  ttl: 24h
  maxTtl: 30d
  idleTimeout: 15m
  resources: {cpu: "1", memory: 2Gi, disk: 10Gi, processes: 1024}
  runtimeClassName: NAME
  egress: []
  egressOnRequest:
    - {cidrs: [203.0.113.0/24], names: [db.example.com]}
    - {hosts: ["*.example.com"]}
  workspace: {}
  podTemplate: {}
---
kind: SandboxTenant
metadata: {name: NAME}
spec:
  ids: [NAME]
  namespace: thimble-sandboxes
  templates: [NAME]
  quota: {sessions: 20, cpu: "20", memory: 40Gi, disk: 200Gi, storage: 100Gi}
  access:
    - {role: agent, serviceAccount: {namespace: app, name: backend}}
    - {role: agent, oidc: {issuer: NAME, tenantClaim: org_id}}
    - {role: approver, oidc: {issuer: NAME, group: sre}}
    - {role: auditor, apiKey: {name: siem, sha256: HASH}}
---
kind: SandboxSession
metadata: {name: NAME, namespace: thimble-sandboxes}
spec:
  tenant: NAME
  thread: fix-dates
  template: NAME
  ttl: 30m
  idleTimeout: 10m
  resources: {cpu: 500m, memory: 512Mi, disk: 1Gi, processes: 256}
  env: {CI: "true"}
  egress:
    - {cidrs: [203.0.113.0/24], ports: [5432], names: [db.example.com]}
    - {hosts: [packages.example.com]}
  restrict: [readonly]
  suspended: false
"""

# 256 bytes in 86 characters, with what a name, a label or a path could not hold.
LONG_THREAD = "../ é" + "語" * 74 + "🧵" * 7

BAD_SPECS = {
    "SandboxSession": [
        ({"ttl": "soon"}, "spec.ttl"),
        ({"ttl": "-5m"}, "spec.ttl"),
        ({"ttl": "0s"}, "spec.ttl"),
        ({"ttl": "30"}, "spec.ttl"),
        ({"idleTimeout": "5 minutes"}, "spec.idleTimeout"),
        ({"resources": {"cpu": "fast"}}, "spec.resources.cpu"),
        ({"resources": {"memory": "2GB"}}, "spec.resources.memory"),
        ({"resources": {"disk": "-1Gi"}}, "spec.resources.disk"),
        ({"resources": {"processes": 0}}, "spec.resources.processes"),
        ({"egress": [{"cidrs": ["203.0.113.0/33"]}]}, "spec.egress[0].cidrs[0]"),
        ({"egress": [{"cidrs": ["203.0.113.7"]}]}, "spec.egress[0].cidrs[0]"),
        ({"egress": [{"cidrs": ["203.0.113.0/24"], "ports": [65536]}]}, "spec.egress[0].ports[0]"),
        ({"egress": [{"cidrs": ["203.0.113.0/24"], "hosts": ["example.com"]}]}, "spec.egress[0]"),
        ({"egress": [{"hosts": ["https://example.com"]}]}, "spec.egress[0].hosts[0]"),
        ({"env": {"A=B": "c"}}, "spec.env"),
        ({"thread": ""}, "spec.thread"),
        ({"thread": LONG_THREAD + "x"}, "spec.thread"),
        ({"tenant": "a/b"}, "spec.tenant"),
    ],
    "SandboxTemplate": [
        ({"maxTtl": "1 month"}, "spec.maxTtl"),
        ({"warm": -1}, "spec.warm"),
        ({"resources": {"memory": "much"}}, "spec.resources.memory"),
        ({"egressOnRequest": [{"cidrs": ["everywhere"]}]}, "spec.egressOnRequest[0].cidrs[0]"),
    ],
    "SandboxTenant": [
        ({"quota": {"cpu": "many"}}, "spec.quota.cpu"),
        ({"quota": {"sessions": -1}}, "spec.quota.sessions"),
        ({"access": [{"role": "agent"}]}, "spec.access[0]"),
        ({"access": [{"role": "agent", "apiKey": {"name": "a", "sha256": "short"}}]}, "spec.access[0].apiKey.sha256"),
    ],
    "CommandPolicy": [
        ({"default": "maybe"}, "spec.default"),
        ({"limits": {"timeout": "long"}}, "spec.limits.timeout"),
        ({"rules": [{"name": "a", "verdict": "allow", "match": []}]}, "spec.rules[0].match"),
    ],
}
REQUIRED = {"SandboxSession": {"tenant": "a", "thread": "a"}, "SandboxTemplate": {"image": "a", "policy": "open"}}


def test_the_full_examples_apply_and_start(tenant):
    name = unique("example")
    text = EXAMPLES.replace("NAME", name).replace("IMAGE", PYTHON).replace("HASH", "ab" * 32)
    runtime = {"apiVersion": "node.k8s.io/v1", "kind": "RuntimeClass", "metadata": {"name": name}, "handler": "runc"}
    tenant.apply(runtime, *({"apiVersion": "thimble.dev/v1alpha1", **item} for item in yaml.safe_load_all(text)))
    session = await_ready(name)
    assert {condition["status"] for condition in session["status"]["conditions"]} == {"True"}
    assert get("pod", session["status"]["podName"])["spec"]["runtimeClassName"] == name
    await_ready(name, "sandboxtenant")
    await_ready(name, "sandboxtemplate")


def test_the_api_server_accepts_the_plain_manifests():
    files = ("-f", ROOT / "crds", "-f", ROOT / "deploy" / "thimble.yaml")
    done = run("kubectl", "apply", "--server-side", "--force-conflicts", "--dry-run=server", *files)
    assert "deployment.apps/thimble-gateway serverside-applied (server dry run)" in done.stdout.splitlines()
    assert done.stderr == ""


def test_a_thread_id_of_256_bytes_of_unicode_works(tenant):
    assert len(LONG_THREAD.encode()) == 256
    twin = LONG_THREAD[:-1] + "🪡"
    name = tenant.apply_session(thread=twin)
    tenant.open(LONG_THREAD).sh("touch opened")
    await_ready(name)
    assert [tenant.cli("exec", thread, "--", "ls").stdout for thread in (LONG_THREAD, twin)] == ["opened\n", ""]
    assert {session.thread for session in tenant.agent.ListSessions().sessions} == {LONG_THREAD, twin}


@pytest.mark.parametrize("kind", BAD_SPECS)
def test_a_bad_manifest_is_refused_with_the_name_of_the_field(kind):
    base, cases = REQUIRED.get(kind, {}), BAD_SPECS[kind]
    items = [resource(kind, f"bad-{index}", base | spec) for index, (spec, _) in enumerate(cases)]
    text = json.dumps({"apiVersion": "v1", "kind": "List", "items": [*items, resource(kind, "good", base)]})
    done = kubectl("create", "--dry-run=server", "-o", "name", "-f", "-", input=text, check=False)
    assert done.stdout.split() == [f"{kind.lower()}.thimble.dev/good"]
    named = dict(re.findall(r'"(bad-\d+)" is invalid: [\s\[*]*([^:\s]+):', done.stderr))
    assert named == {f"bad-{index}": field for index, (_, field) in enumerate(cases)}, done.stderr


def test_a_session_cannot_be_moved_to_another_tenant_thread_or_template(new_tenant):
    name = new_tenant(quota={"sessions": 0}).apply_session()
    for field in ("tenant", "thread", "template"):
        patch = json.dumps({"spec": {field: "another"}})
        done = kubectl("patch", "sandboxsession", name, "--type=merge", "-p", patch, check=False)
        assert re.search(rf"spec\.{field}: .*is immutable", done.stderr), done
    too_long = resource("SandboxSession", "s" * 64, REQUIRED["SandboxSession"])
    assert "metadata.name must be at most 63" in apply(too_long, check=False).stderr


def fields_named(call, cases, **common):
    errors = [refusal(call, **common | fields) for fields, _ in cases]
    return [(error.code, error.message.split(": ")[0]) for error in errors]


def test_a_bad_open_is_refused_with_the_name_of_the_field(tenant):
    def egress(**rule):
        return {"egress": {"rules": [rule]}}

    cases = [
        ({"thread": ""}, "thread"),
        ({"thread": LONG_THREAD + "x"}, "thread"),
        ({"tenant": "a/b"}, "tenant"),
        ({"template": "Not a name"}, "template"),
        *(({"ttl": ttl}, "ttl") for ttl in ("soon", "-5m", "0s", "30", "9" * 30 + "d")),
        ({"idle_timeout": "5 minutes"}, "idle_timeout"),
        ({"resources": {"cpu": "fast"}}, "resources.cpu"),
        ({"resources": {"memory": "2GB"}}, "resources.memory"),
        ({"resources": {"memory": "512m"}}, "resources.memory"),
        ({"resources": {"disk": "-1Gi"}}, "resources.disk"),
        (egress(cidrs=["203.0.113.0/33"]), "egress[0].cidrs[0]"),
        (egress(cidrs=["203.0.113.0/24", "203.0.113.7"]), "egress[0].cidrs[1]"),
        (egress(cidrs=["203.0.113.0/24"], ports=[65536]), "egress[0].ports"),
        (egress(hosts=["https://example.com"]), "egress[0].hosts[0]"),
        (egress(), "egress[0]"),
        ({"env": {"BIG": "x" * 40_000}}, 'env["BIG"]'),
        ({"env": {f"V{index}": "" for index in range(257)}}, "env"),
        ({"restrict": ["absent"]}, "restrict"),
    ]
    named = fields_named(tenant.agent.OpenSession, cases, thread="any")
    assert named == [("INVALID_ARGUMENT", field) for _, field in cases]
    assert list(tenant.agent.ListSessions().sessions) == []


def test_a_bad_or_oversized_command_is_refused_with_the_name_of_the_field(box):
    cases = [
        ({"command": ""}, "command"),
        ({"argv": ["true"]}, "command"),
        ({"command": "touch a\0b"}, "command"),
        ({"command": "touch " + "x" * 2**20}, "command"),
        ({"command": "", "argv": ["touch", "x" * 2**20]}, "argv"),
        ({"stdin": bytes(2**23 + 1)}, "stdin"),
        ({"cwd": "x" * 4097}, "cwd"),
        ({"env": {"BIG": "x" * 40_000}}, 'env["BIG"]'),
        ({"request_id": "x" * 129}, "request_id"),
        ({"options": {"intent": "x" * 2049}}, "options.intent"),
        *(({"timeout_seconds": seconds}, "timeout_seconds") for seconds in (-1, float("nan"), 3601)),
    ]
    for call in (box.Exec, box.ExecStream):
        assert fields_named(call, cases, command="touch ran") == [("INVALID_ARGUMENT", field) for _, field in cases]
    assert outcome(box.Exec, command="touch ran", stdin=bytes(17 * 2**20)) == "OUT_OF_RANGE"
    assert box.sh("ls") == ""
