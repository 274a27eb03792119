"""No command runs in a pod before the pod has been seen to be isolated; and `thimble doctor`."""

import json
import signal
from contextlib import contextmanager

import pytest

from harness import HACK, SANDBOXES, SYSTEM, eventually, get, install, kubectl, refused, run, web, world
from harness.parts import Container, metric

pytestmark = pytest.mark.alone
OPENINGS = "Nothing else opens the sandboxes' network"
RESOURCES = "Tenants, templates and policies are valid"


@pytest.fixture
def outside(turn, tmp_path):
    """A server that no rule allows."""
    with web.serving(tmp_path) as site:
        yield f"{world.OTHER}:{site.http}"


@contextmanager
def netpol(mode):
    run(HACK, "netpol", mode)
    try:
        yield
    finally:
        run(HACK, "netpol", "strict")


def doctor():
    """The problems of each check that fails."""
    done = run("thimble", "doctor", "-o", "json", check=False)
    findings = [json.loads(line) for line in done.stdout.splitlines()]
    failed = {finding["check"]: finding["problems"] for finding in findings if finding["problems"]}
    assert (len(findings), done.returncode) == (8, int(bool(failed))), done
    return failed


def test_with_a_late_network_plugin_the_first_command_is_already_isolated(tenant, outside):
    with netpol("lazy"):
        for _ in range(2):
            assert web.reachable(tenant.open(), outside) == []


def test_without_enforcement_nothing_runs_until_the_chart_says_to_do_without(tenant, outside):
    with netpol("off"):
        # A session that a refused OpenSession made would not stay to be looked at.
        thread = tenant.apply_session()
        eventually(lambda: tenant.agent.ListSessions().sessions)
        with refused("NOT_ISOLATED") as refusal:
            tenant.open(thread)
        assert "must enforce NetworkPolicy" in refusal.message
        with refused("NOT_ISOLATED"):
            tenant.agent.Exec(thread=thread, command="touch ran")
        with refused("NOT_ISOLATED"):
            tenant.agent.Write(thread=thread, path="ran")
        status = get("sandboxsession", thread)["status"]
        (ready,) = (condition for condition in status["conditions"] if condition["type"] == "Ready")
        assert (status["phase"], ready["reason"], ready["message"]) == ("Failed", "NotIsolated", refusal.message)
        eventually(lambda: metric("operator", "thimble_unisolated_pods") >= 1, every=0.5)
        # The pods that were warm and isolated before are withdrawn too.
        eventually(lambda: metric("operator", "thimble_warm_pods") == 0, every=0.5)

        with install.reconfigured({"allowUnisolatedSandboxes": True}):
            eventually(lambda: tenant.agent.GetSession(thread=thread).phase == "Ready", every=0.5)
            box = tenant.open(thread)
            assert (box.sh("ls"), web.reachable(box, outside)) == ("", [outside])
            assert "allowUnisolatedSandboxes is set" in doctor()[OPENINGS][0]
            box.CloseSession()
            run(HACK, "netpol", "strict")


def test_where_a_pod_can_reach_its_node_nothing_runs_until_the_chart_accepts_just_that(tenant, outside):
    with netpol("open-node"):
        with refused("NOT_ISOLATED") as refusal:
            tenant.open()
        assert "allowNodeAccess" in refusal.message
        with install.reconfigured({"allowNodeAccess": True}):
            box = tenant.open()
            assert web.reachable(box, outside) == []

            # Taking the value back would stop that session, so the upgrade fails before it changes anything.
            upgrade = install.helm(
                "upgrade", "thimble", install.CHART, "--reuse-values", "--set=allowNodeAccess=false", check=False
            )
            assert upgrade.returncode != 0
            assert "allowNodeAccess" in kubectl("logs", "job/thimble-definitions", namespace=SYSTEM).stdout
            assert box.sh("echo still") == "still\n"

            run(HACK, "netpol", "off")
            with refused("NOT_ISOLATED") as refusal:
                tenant.open()
            assert "must enforce NetworkPolicy" in refusal.message
            run(HACK, "netpol", "strict")


def test_a_pod_with_a_way_out_in_the_other_address_family_runs_nothing(tenant):
    box = tenant.open()
    pod = tenant.pod_of(box.session.name)
    in_pod = ("nsenter", "--net", "-t", str(Container.find(pod).pid))
    run(*in_pod, "ip", "-6", "address", "add", "fd00:ec2::2/64", "dev", "eth0", "nodad")
    run(*in_pod, "ip", "-6", "route", "add", "default", "dev", "eth0")
    # A new daemon is inspected anew.
    Container.find(pod).signal(signal.SIGKILL)
    eventually(lambda: box.GetSession().reason == "NotIsolated", every=0.5)
    with refused("NOT_ISOLATED") as refusal:
        box.Exec(command="true")
    assert "ENABLE_V6_EGRESS=false" in refusal.message


def test_doctor_passes_a_sound_install_and_says_what_to_fix_in_another(tenant):
    def is_healthy():
        assert doctor() == {}
        return True

    eventually(is_healthy, every=1)
    tenant.open()
    spec = {
        "podSelector": {"matchLabels": {"thimble.dev/template": tenant.id}},
        "policyTypes": ["Egress"],
        "egress": [{"to": [{"ipBlock": {"cidr": f"{world.OTHER}/32"}}]}],
    }
    metadata = {"name": tenant.id, "namespace": SANDBOXES}
    tenant.apply({"apiVersion": "networking.k8s.io/v1", "kind": "NetworkPolicy", "metadata": metadata, "spec": spec})
    tenant.set_spec(templates=[tenant.id, "absent"])
    found = doctor()
    assert found.keys() == {OPENINGS, RESOURCES}
    advice = "opens sandboxes further. Make it skip pods labelled thimble.dev/sandbox."
    assert found[OPENINGS] == [f"The NetworkPolicy {SANDBOXES}/{tenant.id} {advice}"]
    assert (
        f"SandboxTenant {tenant.id}: template: there is no SandboxTemplate absent in {SANDBOXES}." in found[RESOURCES]
    )
