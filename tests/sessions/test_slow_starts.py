"""An open waits for what may pass: a failed pull, and the lack of a node."""

from concurrent.futures import ThreadPoolExecutor

from harness import BUSYBOX, HACK, eventually, kubectl, run, unique
from harness.clock import outlast

# Longer than the few seconds in which a lasting fault is reported.
AUTOSCALER_DELAY = 9


def await_reason_of(tenant, reason):
    eventually(lambda: [session.reason for session in tenant.agent.ListSessions().sessions] == [reason], every=0.3)


def test_an_open_outlasts_a_pull_that_fails_at_first(new_tenant):
    image = f"testbed.local/{unique('late')}:1"
    tenant = new_tenant(template={"image": image})
    with ThreadPoolExecutor() as pool:
        opening = pool.submit(tenant.open)
        await_reason_of(tenant, "ImageUnavailable")
        run(HACK, "ctr", "images", "tag", BUSYBOX, image)
        assert opening.result().sh("echo up") == "up\n"


def test_an_open_waits_for_a_node_with_room(new_tenant):
    label = f"example.com/{unique('pool')}"
    tenant = new_tenant(template={"podTemplate": {"spec": {"nodeSelector": {label: "true"}}}})
    with ThreadPoolExecutor() as pool:
        opening = pool.submit(tenant.open)
        await_reason_of(tenant, "Unschedulable")
        outlast(AUTOSCALER_DELAY, margin=0)
        kubectl("label", "node", "testbed", f"{label}=true")
        try:
            assert opening.result().sh("echo up") == "up\n"
        finally:
            kubectl("label", "node", "testbed", f"{label}-")
