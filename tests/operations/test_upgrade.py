"""Upgrading, uninstalling and reinstalling the default install, with its one gateway and its volume."""

import json
import os
from itertools import count

import pytest

from harness import HACK, ROOT, SANDBOXES, SYSTEM, eventually, get, kubectl, refused, run
from harness.files import INVENTORY
from harness.install import STATE, current_values, helm, merged, upgrade
from harness.load import ASKS, persist, repeating
from harness.node import cluster_lock
from harness.parts import containers
from harness.tenant import resource
from harness.trail import records
from harness.watching import watch

pytestmark = pytest.mark.alone
SPARE = "thimble-spare"
DEFINITION = "sandboxtemplates.thimble.dev"
NEXT = {"image": {"tag": "next"}, "sandboxes": {"namespaces": [SANDBOXES, SPARE]}}


@pytest.fixture(scope="module", autouse=True)
def turn():
    with cluster_lock(alone=True):
        yield


@pytest.fixture(scope="module")
def values(turn):
    """The values from before, which are put back once, after both tests."""
    before = current_values()
    run(HACK, "image", "thimble.local/thimble:next", STATE / "image")
    yield before
    try:
        if current_values() != before:
            upgrade(before)
    finally:
        # The chart removes its policies from a namespace that it no longer lists, but keeps the namespace.
        kubectl("delete", "namespace", SPARE, "--ignore-not-found")


def install(values):
    helm("install", "thimble", ROOT / "charts" / "thimble", "--wait", "-f", "-", input=json.dumps(values))
    # The demo's service accounts are new, so the tokens that later tests find must be too.
    for variable, account in {
        "THIMBLE_TOKEN": "thimble-demo",
        "THIMBLE_APPROVER_TOKEN": "thimble-demo-approver",
    }.items():
        token = kubectl("create", "token", account, "--audience=thimble", "--duration=168h", namespace=SYSTEM)
        os.environ[variable] = token.stdout.strip()


def test_an_upgrade_under_load_loses_nothing_and_updates_the_definitions(values, new_tenant):
    tenant = new_tenant(ASKS)
    box, numbers = tenant.open(), count()
    same = {"incarnation": box.session.incarnation}
    process = box.StartProcess(command="echo before; read line; echo $line", open_stdin=True)
    with refused("APPROVAL_REQUIRED") as asked:
        box.Exec(command="printf release")
    pod, old = tenant.pod_of(box.session.name)["metadata"]["uid"], containers()

    # As if the installed version had one field fewer.
    definition = get("crd", DEFINITION)["spec"]
    field = "/spec/versions/0/schema/openAPIV3Schema/properties/spec/properties/root"
    kubectl("patch", "crd", DEFINITION, "--type=json", "-p", json.dumps([{"op": "remove", "path": field}]))

    def append():
        number = str(next(numbers))
        assert (
            persist(box.Exec, command=f"echo {number} >> log; sleep 0.2", request_id=number, options=same).exit_code
            == 0
        )

    with repeating(append):
        upgrade(merged(values, NEXT))
    sent = [str(number) for number in range(next(numbers))]

    assert containers() & old == set()
    assert get("crd", DEFINITION)["spec"] == definition
    assert tenant.pod_of(box.session.name)["metadata"]["uid"] == pod
    assert box.sh("cat log", options=same).split() == sent
    box.ControlProcess(process_id=process.id, control={"stdin": b"after\n"})
    assert box.WaitProcess(process_id=process.id).stdout == b"before\nafter\n"
    tenant.approver.DecideApproval(id=asked.metadata["approval"], approve=True)
    assert box.sh("printf release") == "release"
    eventually(lambda: set(sent) <= {record.get("requestId") for record in records(tenant)}, every=1)
    assert list(tenant.auditor.VerifyRecords().problems) == []


def test_an_uninstall_removes_every_pod_and_a_reinstall_brings_the_files_back(values, new_tenant, tenant):
    if current_values() == values:
        upgrade(merged(values, NEXT))
    box = tenant.open()
    box.sh("head -c 1000000 /dev/urandom > file; echo home > ~/file", request_id="before")
    files, snapshot = box.sh(INVENTORY), box.TakeSnapshot()
    box.StartProcess(command="sleep 600")

    other = new_tenant(namespace=SPARE)
    template = resource("SandboxTemplate", other.id, other.template | {"warm": 1})
    template["metadata"]["namespace"] = SPARE
    other.apply(template, namespace=SPARE)
    other.open()

    (isolation,) = (policy for policy in get("networkpolicies") if "ownerReferences" not in policy["metadata"])
    with watch("networkpolicies") as events:
        eventually(lambda: events)
        helm("uninstall", "thimble", "--wait")
        try:
            assert [get("pods", namespace=namespace) for namespace in (SANDBOXES, SPARE)] == [[], []]
            changes = [
                event for _, event, policy in events if policy["metadata"]["uid"] == isolation["metadata"]["uid"]
            ]
            assert changes == ["ADDED"]
            kubectl("delete", "namespace", SPARE, "--timeout=90s")
        finally:
            install(values)

    assert (
        persist(box.Exec, command=INVENTORY, options={"incarnation": box.session.incarnation}).stdout.decode() == files
    )
    assert list(tenant.agent.ListSnapshots().snapshots) == [snapshot]
    assert "before" in {record.get("requestId") for record in records(tenant)}
    assert list(tenant.auditor.VerifyRecords().problems) == []
    kubectl("wait", "sandboxtemplate/default", "--for=jsonpath={.status.warm}=2", "--timeout=120s")
