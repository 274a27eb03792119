"""A warm pool keeps its size, and is patient with pods that cannot start."""

import signal
from concurrent.futures import ThreadPoolExecutor

import pytest

from harness import BUSYBOX, HACK, PYTHON, eventually, get, kubectl, refused, run
from harness.clock import outlast
from harness.faults import paused
from harness.objects import await_ready, await_reason, condition
from harness.parts import Container, leader, parts
from harness.tenant import NEVER_PULL
from harness.watching import watch

# Seconds between the operator's attempts to fill a pool, or to give a session a pod.
OPERATOR_RETRY = 5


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
        ({"image": "testbed.local/missing:1", **NEVER_PULL}, "ImageUnavailable", "SESSION_FAILED"),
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
        # An operator that replaced such pods would do so at its next attempt.
        outlast(OPERATOR_RETRY, margin=2)
    seen = {pod["metadata"]["uid"] for _, _, pod in events}
    assert (len(seen), len(unclaimed(list(events.moments())[-1]))) == (3, 2), "the pool, and one for the open"


def test_a_warm_pod_that_has_crashed_is_not_handed_out_and_is_replaced(new_tenant):
    tenant = new_tenant(template={"image": BUSYBOX, "warm": 1})
    tenant.await_warm()
    (crashed,) = (pod["metadata"]["name"] for pod in tenant.pods())
    Container.find(get("pod", crashed)).signal(signal.SIGKILL)
    eventually(lambda: any(each["restartCount"] for each in get("pod", crashed)["status"]["containerStatuses"]))
    assert tenant.pod_of(tenant.open().session.name)["metadata"]["name"] != crashed
    eventually(lambda: get("pod", crashed) is None, within=90, every=1)
    tenant.await_warm()


@pytest.mark.alone
def test_a_pod_whose_daemon_image_was_missing_at_first_still_owns_its_workspace(tenant):
    image = parts("operator")[0]["spec"]["containers"][0]["image"]
    run(HACK, "ctr", "images", "tag", "--force", image, "thimble.local/aside:1")
    run(HACK, "ctr", "images", "rm", image)
    try:
        name = tenant.apply_session()
        await_reason(name, "ImageUnavailable")

        def sandbox_was_tried():
            statuses = tenant.pod_of(name)["status"]["containerStatuses"]
            return any(each.get("containerID") for each in statuses if each["name"] == "sandbox")

        eventually(sandbox_was_tried, every=0.5)
    finally:
        run(HACK, "ctr", "images", "tag", "thimble.local/aside:1", image)
        run(HACK, "ctr", "images", "rm", "thimble.local/aside:1")
    await_ready(name)
    result = tenant.agent.Exec(thread=name, command="stat -c %U /workspace ~ /tmp")
    assert (result.stdout.split(), list(result.notices)) == ([b"sandbox"] * 3, [])


@pytest.mark.alone
def test_a_session_gets_the_template_as_it_was_edited_though_the_operator_sees_the_edit_late(new_tenant):
    tenant = new_tenant(template={"image": BUSYBOX})
    operator = Container.find(leader())
    for number in range(8):
        image = (PYTHON, BUSYBOX)[number % 2]
        # Both watches then have news at once, and nothing says which is read first.
        with paused(operator):
            tenant.set_template(image=image)
            name = tenant.apply_session()
        (pod,) = eventually(lambda name=name: get("pods", selector=f"thimble.dev/session={name}"))
        assert pod["spec"]["containers"][1]["image"] == image
