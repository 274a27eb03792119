"""The cost of a new sandbox."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from statistics import median

from harness import PYTHON, Tenant, kubectl, unique
from harness.tenant import resource
from measuring import drive, in_turns, new_tenant, p99, pod_name, settle
from rows import Row

POOL_SIZE = 2
SETTLE_SECONDS = 6


@contextmanager
def new_thread(tenant: Tenant, settle_seconds: float) -> Iterator[str]:
    """Yields a thread to open, once the pool is full and the machine is quiet. Closes its session at the end."""
    if tenant.template["warm"]:
        tenant.await_warm()
    settle(within=settle_seconds)
    thread = unique("open")
    yield thread
    tenant.agent.CloseSession(thread=thread)


def time_opens(tenant: Tenant, count: int, settle_seconds: float = SETTLE_SECONDS) -> list[float]:
    """From `OpenSession` to the first output. The opens are warm if the tenant's template has a pool."""
    times = []
    for _ in range(count):
        with new_thread(tenant, settle_seconds) as thread:
            times.append(drive(tenant, "open", thread, tenant.id))
    return times


def time_session_object(tenant: Tenant) -> float:
    """From creating a SandboxSession in the API server until it is Ready."""
    with new_thread(tenant, SETTLE_SECONDS) as thread:
        session = resource("SandboxSession", thread, {"tenant": tenant.id, "thread": thread})
        return drive(tenant, "ready", json.dumps(session))


def time_plain_pod(tenant: Tenant) -> float:
    """From creating a pod with an init container until it is Ready."""
    name = unique("baseline")
    # An init container is the usual way to add a daemon to any image, and it needs a volume to hand that over.
    container = {
        "image": PYTHON,
        "securityContext": {"allowPrivilegeEscalation": False, "capabilities": {"drop": ["ALL"]}},
        "volumeMounts": [{"name": "bin", "mountPath": "/shared"}],
    }
    spec = {
        "volumes": [{"name": "bin", "emptyDir": {}}],
        "terminationGracePeriodSeconds": 0,
        "automountServiceAccountToken": False,
        "securityContext": {"runAsNonRoot": True, "runAsUser": 1000, "seccompProfile": {"type": "RuntimeDefault"}},
        "initContainers": [{"name": "init", "command": ["true"], **container}],
        "containers": [{"name": "main", "command": ["sleep", "inf"], **container}],
    }
    pod = {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": name}, "spec": spec}
    settle()
    took = drive(tenant, "ready", json.dumps(pod))
    kubectl("delete", "pod", name)
    return took


def measure() -> Iterator[Row]:
    with new_tenant(template={"warm": POOL_SIZE}) as tenant:
        pod = pod_name(tenant, tenant.open())
        tenant.await_warm()
        settle()
        write = median(drive(tenant, "api-write", pod, 200))
        times = time_opens(tenant, 20)
        work = "Warm `OpenSession` to first output"
        yield Row(f"{work}, p50", median(times), "ms", write, "one API write", at_most=3)
        yield Row(f"{work}, p99 (the worst of 20)", p99(times), "ms", write, "one API write", at_most=10)
        ready = median(time_session_object(tenant) for _ in range(9))
        yield Row("Warm session, from create to Ready", ready, "ms", write, "one API write", at_most=4)
    with new_tenant() as tenant:
        plain, cold = in_turns(9, lambda: time_plain_pod(tenant), lambda: time_opens(tenant, 1)[0])
        yield Row("Cold `OpenSession` to first output", cold, "ms", plain, "a pod with an init container", at_most=0.6)
