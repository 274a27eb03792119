"""A warm pool keeps its size, and is patient with pods that cannot start."""

import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from harness import BUSYBOX, eventually, get, kubectl, refused
from harness.objects import condition
from harness.watching import watch


def unclaimed(pods):
    return [pod for pod in pods if "thimble.dev/session" not in pod["metadata"]["labels"]]


def test_a_pool_never_overshoots_while_it_is_drained_edited_and_resized(new_tenant):
    tenant = new_tenant(template={"image": BUSYBOX, "warm": 1})
    with watch("pods", f"thimble.dev/template={tenant.id}") as events, ThreadPoolExecutor() as pool:
        eventually(lambda: events)
        tenant.set_template(warm=3)
        opens = [pool.submit(tenant.open) for _ in range(3)]
        # Each edit starts a reconcile, at a time when the last one's pods may not have been seen yet.
        for number in range(5):
            kubectl("annotate", "--overwrite", "sandboxtemplate", tenant.id, f"edit={number}")
        assert len({tenant.pod_of(each.result().session.name)["metadata"]["uid"] for each in opens}) == 3
        tenant.set_template(resources={"memory": "256Mi"})
        kubectl("wait", f"sandboxtemplate/{tenant.id}", "--for=jsonpath={.status.observedGeneration}=3")
        tenant.await_warm()
        tenant.set_template(warm=1)
        eventually(lambda: len(unclaimed(list(events.moments())[-1])) == 1)
    assert max(len(unclaimed(pods)) for pods in events.moments()) == 3
    assert len(tenant.pods()) == 4


@pytest.mark.parametrize(
    ("template", "cause", "reason"),
    [
        (
            {"podTemplate": {"spec": {"nodeSelector": {"example.com/pool": "none"}}}},
            "Unschedulable",
            "SESSION_NOT_READY",
        ),
        ({"image": "testbed.local/missing:1"}, "ImageUnavailable", "SESSION_FAILED"),
    ],
    ids=["unschedulable", "bad image"],
)
def test_pods_that_cannot_start_are_reported_and_not_replaced(new_tenant, template, cause, reason):
    tenant = new_tenant(template={"warm": 2, **template})
    with watch("pods", f"thimble.dev/template={tenant.id}") as events:
        eventually(lambda: condition(get("sandboxtemplate", tenant.id))["reason"] == cause, every=0.5)
        with refused(reason) as refusal:
            tenant.open()
        assert refusal.metadata["cause"] == cause
        # Longer than the operator's pause between attempts.
        time.sleep(7)
    seen = {pod["metadata"]["uid"] for _, _, pod in events}
    assert (len(seen), len(unclaimed(list(events.moments())[-1]))) == (3, 2), "the pool, and one for the open"
