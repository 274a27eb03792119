"""The end of a session's life."""

import json
import time
from contextlib import contextmanager

import pytest

from harness import BUSYBOX, SYSTEM, Box, eventually, get, kubectl, outcome, refused
from harness.clock import sleep_until
from harness.objects import await_ready, await_reason
from harness.watching import seconds, watch

TEMPLATE = {"image": BUSYBOX, "egress": [{"cidrs": ["203.0.113.10/32"]}]}


def end_soon(box):
    """Sets the TTL once the pod is up, so that a slow start cannot use it up. Returns when it ends."""
    age = int(time.time()) - box.session.created_at.seconds
    return box.UpdateSession(ttl=f"{age + 2}s").expires_at.seconds


@contextmanager
def pod_and_policy(box):
    selector = f"thimble.dev/session={box.session.name}"
    with watch("pods", selector) as pod, watch("networkpolicies", selector) as policy:
        eventually(lambda: pod and policy)
        yield pod, policy


@pytest.mark.parametrize("made_by", ["kubectl", "OpenSession"])
def test_at_its_ttl_a_session_ends_and_its_thread_can_start_afresh(new_tenant, made_by):
    tenant = new_tenant(template=TEMPLATE)
    if made_by == "kubectl":
        await_ready(tenant.apply_session(thread="brief"))
    box = tenant.open("brief")
    box.sh("touch old")
    # Neither a process that will not stop nor a call under way may hold the pod.
    box.StartProcess(command="trap '' TERM; sleep 600")
    running = box.Exec(argv=["sleep", "600"], future=True)

    with pod_and_policy(box) as watches:
        end = end_soon(box)
        sleep_until(end)
        assert outcome(box.Exec, command="true") == "SESSION_EXPIRED"
        assert outcome(box.Read, path="old") == "SESSION_EXPIRED"
        assert outcome(box.UpdateSession, ttl="1h") == "SESSION_EXPIRED"
        for seen in watches:
            assert 0 <= seen.deleted_at() - end < 5
    ending = outcome(running.result, timeout=10)
    assert ending in ("SESSION_EXPIRED", "OUTCOME_UNKNOWN") or (ending == "OK" and running.result().exit_code != 0)
    assert await_reason(box.session.name, "Expired")["status"]["phase"] == box.GetSession().phase == "Expired"

    reopened = box.OpenSession()
    assert (reopened.created, Box(tenant.agent, box.thread, reopened.session).sh("ls")) == (True, "")
    with refused("INCARNATION_CHANGED"):
        box.Exec(command="true", options={"incarnation": box.session.incarnation})
    if made_by == "kubectl":
        assert get("sandboxsession", box.session.name)["status"]["phase"] == "Expired"


@pytest.mark.alone
def test_a_ttl_that_passes_with_the_operator_down_is_enforced_and_then_cleaned_up(new_tenant):
    box = new_tenant(template=TEMPLATE).open()
    replicas = get("deployment", "thimble-operator", namespace=SYSTEM)["spec"]["replicas"]

    def scale(count):
        kubectl("scale", "deployment/thimble-operator", f"--replicas={count}", namespace=SYSTEM)

    with pod_and_policy(box) as watches:
        try:
            scale(0)
            operators = "app.kubernetes.io/component=operator"
            eventually(lambda: not get("pods", selector=operators, namespace=SYSTEM), every=0.3)
            sleep_until(end_soon(box))
            assert outcome(box.Exec, command="true") == "SESSION_EXPIRED"
            down_until = time.time()
        finally:
            scale(replicas)
            kubectl("rollout", "status", "deployment/thimble-operator", namespace=SYSTEM)
        gone = [seen.deleted_at() for seen in watches]
    leader = get("lease", "thimble-operator", namespace=SYSTEM)["spec"]["holderIdentity"]
    log = map(json.loads, kubectl("logs", leader, namespace=SYSTEM).stdout.splitlines())
    led_from = next(seconds(line["timestamp"]) for line in log if line.get("message") == "leading")
    assert down_until < led_from < min(gone) <= max(gone) < led_from + 5


def test_results_warn_of_the_ttl_and_a_command_that_it_stops_is_told_why(tenant):
    box = tenant.open(ttl="24s")
    (warning,) = eventually(lambda: box.Exec(command="true").notices, every=0.5)
    assert warning.startswith("The session's TTL ends at")
    with refused("SESSION_EXPIRED") as error:
        box.Exec(command="sleep 600")
    assert "TTL ended" in error.message
