"""What becomes of sessions when their node dies, comes back, loses its kubelet, is drained or shuts down."""

import json
import signal
import time
from contextlib import contextmanager

import pytest

from harness import BUSYBOX, HACK, apply, eventually, get, kubectl, refusal, run, unique
from harness.clock import throughout
from harness.history import await_recorded
from harness.install import STATE
from harness.objects import status
from harness.parts import Container

pytestmark = pytest.mark.alone
PREFER_SECOND = {
    "weight": 100,
    "preference": {"matchFields": [{"key": "metadata.name", "operator": "In", "values": ["second"]}]},
}
ON_SECOND = {
    "image": BUSYBOX,
    "podTemplate": {
        "spec": {
            "tolerations": [{"key": "second", "operator": "Exists"}],
            "affinity": {"nodeAffinity": {"preferredDuringSchedulingIgnoredDuringExecution": [PREFER_SECOND]}},
        }
    },
}
# Longer than the operator needs a pod to be silent before it gives the pod up.
GRACE = 15


def second_node(*args):
    run(HACK, "second-node", *args)


@pytest.fixture(scope="module", autouse=True)
def node():
    try:
        second_node("up")
        yield
    finally:
        second_node("down")


def taints():
    return {taint["key"] for taint in get("node", "second")["spec"]["taints"]}


@pytest.fixture(autouse=True)
def schedulable(node):
    kubectl("wait", "node/second", "--for=condition=Ready", "--timeout=90s")
    eventually(lambda: taints() == {"second"}, every=0.5)


def node_of(tenant, box):
    return tenant.pod_of(box.session.name)["spec"]["nodeName"]


def open_on_second(tenant):
    box = tenant.open()
    assert node_of(tenant, box) == "second"
    box.sh("echo kept > file")
    return box


@contextmanager
def kubelet_reports(ready, message):
    """Stops the kubelet, and writes the node's condition at once, where Kubernetes would take a minute."""
    second_node("signal", "STOP")
    try:
        condition = {"type": "Ready", "status": ready, "reason": "KubeletNotReady", "message": message}
        kubectl(
            "patch", "node", "second", "--subresource=status", "-p", json.dumps({"status": {"conditions": [condition]}})
        )
        # Or the taint could come after the next test has found the node free of it.
        eventually(lambda: taints() != {"second"}, every=0.2)
        yield
    finally:
        second_node("signal", "CONT")


@contextmanager
def volume_on_second():
    """Yields the storage class of one volume. It lies in the first node's files, as if either could attach it."""
    name = unique("shared")
    (STATE / name).mkdir()
    any_node = {"matchExpressions": [{"key": "kubernetes.io/hostname", "operator": "Exists"}]}
    spec = {
        "capacity": {"storage": "1Gi"},
        "accessModes": ["ReadWriteOnce"],
        "storageClassName": name,
        "local": {"path": str(STATE / name)},
        "nodeAffinity": {"required": {"nodeSelectorTerms": [any_node]}},
    }
    apply({"apiVersion": "v1", "kind": "PersistentVolume", "metadata": {"name": name}, "spec": spec})
    try:
        yield name
    finally:
        kubectl("delete", "pv", name, "--wait=false")


def test_a_kubelets_outage_costs_no_work(new_tenant):
    tenant = new_tenant(template=ON_SECOND)
    box = open_on_second(tenant)
    process = box.StartProcess(command="sleep 600")

    def still_runs():
        assert [each.id for each in box.ListProcesses().processes if each.running] == [process.id]

    with kubelet_reports("Unknown", "Kubelet stopped posting node status."):
        throughout(GRACE, still_runs, every=1)
    assert node_of(tenant, box) == "second"


def test_a_drain_moves_the_files_to_another_node(new_tenant):
    tenant = new_tenant(template=ON_SECOND)
    box = open_on_second(tenant)
    try:
        kubectl("drain", "second", "--timeout=60s", "--delete-emptydir-data", "--force")
        assert box.sh("cat file", options={"incarnation": box.session.incarnation}) == "kept\n"
        assert node_of(tenant, box) == "testbed"
    finally:
        kubectl("uncordon", "second")


def test_a_node_that_shuts_down_has_its_files_saved_though_its_pods_get_only_sigterm(new_tenant):
    tenant = new_tenant(template=ON_SECOND)
    box = open_on_second(tenant)
    Container.find(tenant.pod_of(box.session.name)).signal(signal.SIGTERM)
    with kubelet_reports("False", "node is shutting down"):
        eventually(lambda: status(box).get("saved", {}).get("cause") == "Eviction", within=30, every=0.5)
    assert box.sh("cat file", options={"incarnation": box.session.incarnation}) == "kept\n"


def test_a_dead_nodes_sessions_work_elsewhere_within_90_seconds_and_its_pods_stay_fenced(new_tenant):
    tenant = new_tenant(template=ON_SECOND | {"warm": 1})
    box = open_on_second(tenant)
    await_recorded(box)
    tenant.await_warm()
    old_pod = tenant.pod_of(box.session.name)["metadata"]["name"]
    results = []
    reasons = []

    def works():
        found = refusal(lambda: results.append(box.Exec(command="cat file")))
        reasons.extend([found.reason] if found else [])
        return not found

    with volume_on_second() as storage_class:
        claim = {"volumeClaim": {"size": "1Gi", "storageClassName": storage_class}}
        durable_tenant = new_tenant(template=ON_SECOND | {"workspace": claim})
        durable = open_on_second(durable_tenant)
        second_node("cut")
        died_at = time.monotonic()
        try:
            eventually(works, within=90)
            (result,) = results
            print(f"working again after {time.monotonic() - died_at:.0f} s, and {reasons}")
            assert time.monotonic() - died_at < 90
            assert (result.stdout, "pod was lost" in result.notices[0]) == (b"kept\n", True)
            assert node_of(tenant, box) == "testbed"
            # Only the first call can have been sent, on the connection that was open.
            assert set(reasons[1:]) == {"SESSION_NOT_READY"}
            # Its object stays, so that its NetworkPolicy still holds it when its node is back.
            assert "thimble.dev/session" not in get("pod", old_pod)["metadata"]["labels"]
            assert [pod["spec"]["nodeName"] for pod in durable_tenant.pods()] == ["second"]
        finally:
            second_node("mend")

        assert box.sh("echo new > file; cat file") == "new\n"
        eventually(lambda: get("pod", old_pod) is None, within=90, every=0.5)
        assert (box.sh("cat file"), node_of(tenant, box)) == ("new\n", "testbed")
        assert durable.sh("cat file", options={"incarnation": durable.session.incarnation}) == "kept\n"
