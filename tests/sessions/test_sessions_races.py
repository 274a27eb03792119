"""One pod for a session, one session for a pod, and quotas that hold in a race."""

import time
from collections import Counter

import pytest

from harness import BUSYBOX, PYTHON, Refused, eventually, get, outcome
from harness.objects import await_ready, await_reason
from harness.watching import watch


def names(pods):
    return {pod["metadata"]["name"] for pod in pods}


def test_fifty_concurrent_opens_of_a_thread_give_one_pod(tenant):
    with watch("pods", f"thimble.dev/template={tenant.id}") as pods:
        calls = [tenant.agent.OpenSession(thread="one", future=True) for _ in range(50)]
        replies = [call.result() for call in calls]
        assert Counter(reply.created for reply in replies) == {True: 1, False: 49}
        assert len({(reply.session.name, reply.session.incarnation) for reply in replies}) == 1
        assert eventually(pods.names) == names(tenant.pods())
        assert len(pods.names()) == 1


@pytest.mark.alone
def test_thirty_threads_racing_for_a_quota_of_ten_get_exactly_ten(new_tenant):
    tenant = new_tenant(template={"image": BUSYBOX, "warm": 2}, quota={"sessions": 10})
    tenant.await_warm()
    with watch("pods", f"thimble.dev/template={tenant.id},thimble.dev/session") as claims:
        began, took, calls = time.monotonic(), {}, {}
        for thread in map(str, range(30)):
            calls[thread] = tenant.agent.OpenSession(thread=thread, future=True)
            calls[thread].add_done_callback(lambda _, thread=thread: took.update({thread: time.monotonic() - began}))
        errors = {thread: Refused.of(call) for thread, call in calls.items() if call.exception()}
        assert Counter((e.code, e.reason) for e in errors.values()) == {("RESOURCE_EXHAUSTED", "QUOTA_EXCEEDED"): 20}

        winners = sorted(calls.keys() - errors.keys())
        for thread in winners:
            assert tenant.agent.Exec(thread=thread, command="ls; touch taken").stdout == b""
        assert sorted(session.thread for session in tenant.agent.ListSessions().sessions) == winners
        assert len(claims.names()) == 10
    assert max(took[thread] for thread in errors) < 2


def test_each_resource_of_a_quota_is_exact_and_a_waiting_session_starts_when_there_is_room(new_tenant):
    size = {"cpu": "500m", "memory": "256Mi", "disk": "1Gi"}
    tenant = new_tenant(template={"resources": size}, quota={"cpu": "750m", "memory": "384Mi", "disk": "1536Mi"})
    half = {"cpu": "250m", "memory": "128Mi", "disk": "512Mi"}
    first = tenant.open()
    for over in ({"cpu": "251m"}, {"memory": "129Mi"}, {"disk": "513Mi"}):
        assert outcome(tenant.open, resources=half | over) == "QUOTA_EXCEEDED"
    tenant.open(resources=half)

    waiting = tenant.apply_session()
    await_reason(waiting, "QuotaExceeded")
    first.CloseSession()
    await_ready(waiting)


def test_a_claimed_pod_never_serves_another_session(new_tenant):
    tenant = new_tenant(template={"image": BUSYBOX, "warm": 1})
    tenant.await_warm()
    warm, served, incarnations = names(tenant.pods()), [], set()
    for _ in range(3):
        box = tenant.open("again")
        assert box.sh("ls /workspace /tmp; touch /workspace/old /tmp/old").count("old") == 0
        served.append(tenant.pod_of(box.session.name)["metadata"]["name"])
        incarnations.add(box.session.incarnation)
        box.CloseSession()
    assert ({served[0]}, len(set(served)), len(incarnations)) == (warm, 3, 3)
    eventually(lambda: not names(get("pods", selector=f"thimble.dev/template={tenant.id}")) & set(served), every=0.5)


def test_a_warm_pod_of_an_outdated_template_is_not_handed_out(new_tenant):
    tenant = new_tenant(template={"image": BUSYBOX, "warm": 2})
    tenant.await_warm()
    before = tenant.open()
    outdated = names(tenant.pods())
    tenant.set_template(image=PYTHON, warm=1)
    after = tenant.open()
    assert tenant.pod_of(after.session.name)["metadata"]["name"] not in outdated
    assert [box.Exec(command="test -e /etc/debian_version").exit_code for box in (before, after)] == [1, 0]
    kept = names([tenant.pod_of(before.session.name)])
    eventually(lambda: names(tenant.pods()) & outdated == kept, every=0.5)
