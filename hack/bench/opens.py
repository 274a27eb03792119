"""The cost of a new sandbox."""

import json
from collections.abc import Iterator

from harness import PYTHON, Tenant, kubectl, unique
from harness.tenant import resource
from measuring import Row, drive, in_turns, median, new_tenant, p99, settle

POOL = 2


def warm_opens(tenant: Tenant, count: int, by_kubectl: bool = False) -> list[float]:
    """Each open finds a warm pod and a quiet machine. Its pod is replaced, as in use."""
    times = []
    for _ in range(count):
        if tenant.template["warm"]:
            tenant.await_warm()
        settle(within=6)
        thread = unique("warm")
        if by_kubectl:
            session = resource("SandboxSession", thread, {"tenant": tenant.id, "thread": thread})
            times.append(drive(tenant, "ready", json.dumps(session)))
        else:
            times.append(drive(tenant, "open", thread, tenant.id))
        tenant.agent.CloseSession(thread=thread)
    return times


def pod_with_init_container(tenant: Tenant) -> float:
    name, context = unique("baseline"), {"allowPrivilegeEscalation": False, "capabilities": {"drop": ["ALL"]}}
    # An init container is there to hand something over, so the two share a volume.
    container = {"image": PYTHON, "securityContext": context, "volumeMounts": [{"name": "bin", "mountPath": "/shared"}]}
    spec = {
        "volumes": [{"name": "bin", "emptyDir": {}}],
        "terminationGracePeriodSeconds": 0,
        "automountServiceAccountToken": False,
        "securityContext": {"runAsNonRoot": True, "runAsUser": 1000, "seccompProfile": {"type": "RuntimeDefault"}},
        "initContainers": [{"name": "init", "command": ["true"], **container}],
        "containers": [{"name": "main", "command": ["sleep", "inf"], **container}],
    }
    settle()
    took = drive(
        tenant, "ready", json.dumps({"apiVersion": "v1", "kind": "Pod", "metadata": {"name": name}, "spec": spec})
    )
    kubectl("delete", "pod", name)
    return took


def measure() -> Iterator[Row]:
    with new_tenant(template={"warm": POOL}) as tenant:
        pod = tenant.pod_of(tenant.open().session.name)["metadata"]["name"]
        tenant.await_warm()
        settle()
        write = median(drive(tenant, "api-write", pod, 200))
        times = warm_opens(tenant, 20)
        yield Row("Warm `OpenSession` to first output, p50", median(times), "ms", write, "one API write", at_most=3)
        yield Row("the same, p99 (the worst of 20)", p99(times), "ms", write, "one API write", at_most=10)
        applied = median(warm_opens(tenant, 9, by_kubectl=True))
        yield Row("Warm session, from create to Ready", applied, "ms", write, "one API write", at_most=4)
    with new_tenant() as tenant:
        baseline, cold = in_turns(9, lambda: pod_with_init_container(tenant), lambda: warm_opens(tenant, 1)[0])
        yield Row(
            "Cold `OpenSession` to first output", cold, "ms", baseline, "a pod with an init container", at_most=0.6
        )
