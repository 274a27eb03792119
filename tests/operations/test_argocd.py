"""The Argo CD health checks, run on real objects. Argo CD itself is not run."""

import json

import yaml
from lupa.lua51 import LuaRuntime

from harness import ROOT, eventually, get, kubectl, refused
from harness.tenant import resource

PATCH = ROOT / "deploy" / "argocd" / "health.yaml"
CHECKS = yaml.safe_load(PATCH.read_text())["data"]
PREFIX = "resource.customizations.health.thimble.dev_"


def health(item):
    lua = LuaRuntime()
    lua.globals().obj = lua.table_from(item, recursive=True)
    # Argo CD leaves these out unless told otherwise.
    lua.execute("string, math, io = nil")
    verdict = lua.execute(CHECKS[PREFIX + item["kind"]])
    return verdict.status, verdict.message


def await_health(kind, name, expected, saying=""):
    def has_health():
        item = get(kind, name)
        status, message = health(item)
        assert (status, saying in message) == (expected, True), message
        return item

    return eventually(has_health, every=0.5)


def test_the_patch_applies_and_covers_every_kind():
    empty = json.dumps({"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": "argocd-cm"}})
    patched = kubectl("patch", "--local", "-f", "-", "--type=merge", "--patch-file", PATCH, "-o", "json", input=empty)
    kinds = [crd["spec"]["names"]["kind"] for crd in get("crds") if crd["spec"]["group"] == "thimble.dev"]
    assert json.loads(patched.stdout)["data"] == {PREFIX + kind: CHECKS[PREFIX + kind] for kind in kinds}


def test_templates_tenants_and_policies_are_healthy_until_they_are_broken(new_tenant):
    tenant = new_tenant({"extends": "open"})
    for kind in ("SandboxTemplate", "SandboxTenant", "CommandPolicy"):
        item = await_health(kind, tenant.id, "Healthy")
        edited = item | {"metadata": {"generation": item["metadata"]["generation"] + 1}}
        assert [health(each)[0] for each in (resource(kind, "new", {}), edited)] == ["Progressing"] * 2

    tenant.set_template(root=True)
    tenant.set_spec(namespace="elsewhere")
    tenant.set_policy({"extends": "coding", "overrides": {"no-such-rule": "allow"}})
    await_health("SandboxTemplate", tenant.id, "Degraded", "root needs")
    await_health("SandboxTenant", tenant.id, "Degraded", "elsewhere")
    await_health("CommandPolicy", tenant.id, "Degraded", "no-such-rule")


def test_sessions_and_approvals_have_the_health_of_their_phase(new_tenant):
    tenant = new_tenant({"default": "ask"}, quota={"sessions": 1})
    assert health(resource("SandboxSession", "new", {}))[0] == "Progressing"
    name = tenant.apply_session()
    await_health("SandboxSession", name, "Healthy")
    await_health("SandboxSession", tenant.apply_session(), "Progressing", "quota")
    await_health("SandboxSession", tenant.apply_session(template="missing"), "Degraded", "missing")
    await_health("SandboxSession", tenant.apply_session(ttl="1s"), "Healthy", "TTL ended")

    with refused("APPROVAL_REQUIRED") as asked:
        tenant.agent.Exec(thread=name, command="true")
    await_health("SandboxApproval", asked.metadata["approval"], "Suspended")
    tenant.approver.DecideApproval(id=asked.metadata["approval"], approve=False)
    await_health("SandboxApproval", asked.metadata["approval"], "Healthy", "Rejected")

    tenant.apply_session(name, egress=[{"hosts": ["other.example.com"]}])
    await_health("SandboxSession", name, "Degraded", "egress")
    tenant.apply_session(name, suspended=True)
    await_health("SandboxSession", name, "Healthy", "the next call resumes it")
