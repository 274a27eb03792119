"""Snapshots, the storage quota, and purging a tenant."""

import json
import os
import signal
import threading

import pytest

from harness import Refused, eventually, get, kubectl, outcome, refused, run
from harness.faults import lose_pod
from harness.files import INVENTORY, tar, write_tree
from harness.history import await_recorded, stored_sizes
from harness.objects import await_phase, await_reason
from harness.parts import Container, kill_gateway
from harness.trail import folder_of, records, stored

TREE = """
mkdir -p src/empty && echo one > src/a && echo '#!/bin/sh' > run && chmod 750 run && chmod 400 src/a
ln -s src/a relative && ln -s /usr/bin/env absolute && echo SECRET=1 > .env && echo home > ~/.profile
"""


def ids(api, **query):
    return [snapshot.id for snapshot in api.ListSnapshots(**query).snapshots]


def test_a_snapshot_undoes_changes_and_forks_after_its_session_is_closed(tenant, box):
    box.sh(f"set -e{TREE}")
    before = box.sh(INVENTORY)
    snapshot = box.TakeSnapshot(description="before the change")
    assert (snapshot.thread, snapshot.description) == (box.thread, "before the change")
    assert box.sh(INVENTORY) == before

    box.sh("rm -rf src ~/.profile; echo junk | tee junk ~/junk; chmod 600 run; mkdir -m 500 sealed")
    process = box.StartProcess(command="while true; do date > restless; sleep 0.1; done")
    box.RestoreSnapshot(id=snapshot.id)
    assert box.WaitProcess(process_id=process.id).exit_code != 0
    assert box.sh(INVENTORY) == before

    box.CloseSession()
    assert list(tenant.agent.ListSnapshots().snapshots) == [snapshot]
    fork = tenant.open(snapshot=snapshot.id)
    assert fork.sh(INVENTORY) == before
    assert (ids(tenant.agent, thread=box.thread), ids(tenant.agent, thread=fork.thread)) == ([snapshot.id], [])

    tenant.agent.DeleteSnapshot(id=snapshot.id)
    assert ids(tenant.agent) == []
    with refused("SNAPSHOT_NOT_FOUND"):
        fork.RestoreSnapshot(id=snapshot.id)
    fork.sh("echo later > file")
    fork.UpdateSession(suspend=True)
    assert fork.sh("cat src/a file") == "one\nlater\n"


def test_a_snapshot_whose_manifest_is_damaged_hides_no_other_and_can_be_deleted(tenant, box):
    damaged, whole = box.TakeSnapshot().id, box.TakeSnapshot().id
    (stored(tenant).parent / "snapshots" / damaged / "manifest.json").write_text("{")
    assert ids(tenant.agent) == [damaged, whole]
    with refused("STORAGE_UNAVAILABLE"):
        box.RestoreSnapshot(id=damaged)
    tenant.agent.DeleteSnapshot(id=damaged)
    assert ids(tenant.agent) == [whole]


def test_another_tenant_cannot_name_a_snapshot(new_tenant, tenant, box):
    box.sh("echo private > file")
    snapshot = box.TakeSnapshot().id
    stranger = new_tenant()
    own = stranger.open()
    assert ids(stranger.agent) == []
    for name in (snapshot, f"../../{tenant.id}/snapshots/{snapshot}"):
        with refused("SNAPSHOT_NOT_FOUND"):
            own.RestoreSnapshot(id=name)
        with refused("SNAPSHOT_NOT_FOUND"):
            stranger.agent.DeleteSnapshot(id=name)
    with refused("SNAPSHOT_NOT_FOUND"):
        stranger.open(snapshot=snapshot)
    with refused("TENANT_NOT_FOUND"):
        stranger.agent.ListSnapshots(tenant=tenant.id)
    assert (own.sh("ls"), ids(tenant.agent)) == ("", [snapshot])


def test_snapshots_and_suspended_sessions_count_against_the_storage_quota(new_tenant):
    tenant = new_tenant(quota={"storage": "5Mi"})
    box, resting = tenant.open(), tenant.open()
    for each in (box, resting):
        each.sh("head -c 2000000 /dev/urandom > big")
    resting.UpdateSession(suspend=True)
    first = box.TakeSnapshot()
    # What a snapshot shares with another takes no room.
    same = box.TakeSnapshot()
    box.sh("head -c 2000000 /dev/urandom > other")
    with refused("QUOTA_EXCEEDED"):
        box.TakeSnapshot()
    assert ids(tenant.agent) == [first.id, same.id]

    box.sh("rm big")
    for snapshot in (first, same):
        tenant.agent.DeleteSnapshot(id=snapshot.id)
    box.TakeSnapshot()
    box.sh("head -c 2000000 /dev/urandom > more")
    assert outcome(box.TakeSnapshot) == "QUOTA_EXCEEDED"
    resting.CloseSession()
    eventually(lambda: tenant.cli("snapshot", "take", box.thread, check=False).returncode == 0, every=0.5)
    assert len(ids(tenant.agent)) == 2


def test_the_cli_takes_lists_restores_forks_and_deletes(tenant, box):
    box.sh("echo first > file")
    snapshot = tenant.cli("snapshot", "take", box.thread, "--description", "by hand").stdout.strip()
    (listed,) = json.loads(tenant.cli("snapshot", "list", "-o", "json").stdout)["snapshots"]
    assert (listed["id"], listed["description"]) == (snapshot, "by hand")
    box.sh("echo second > file")
    tenant.cli("snapshot", "restore", box.thread, snapshot)
    tenant.cli("open", "fork", "--snapshot", snapshot)
    assert [tenant.cli("exec", name, "--", "cat", "file").stdout for name in (box.thread, "fork")] == ["first\n"] * 2
    tenant.cli("snapshot", "delete", snapshot)
    assert ids(tenant.agent) == []


def test_a_purge_removes_all_that_one_tenant_stored_and_nothing_else(new_tenant, tenant, box):
    neighbour = new_tenant()
    kept = neighbour.open().TakeSnapshot().id
    box.sh("echo private > file")
    box.TakeSnapshot()
    box.UpdateSession(suspend=True)
    await_phase(box, "Suspended")
    records(tenant, at_least=1)
    with refused("ROLE_REQUIRED"):
        tenant.agent.PurgeTenant()

    tenant.cli("tenant", "purge", tenant.id, role="admin")
    assert (ids(tenant.agent), get("sandboxsession", box.session.name)) == ([], None)
    # The refusal above and the purge itself must not have left anything either.
    assert tenant.admin.PurgeTenant().objects == 0
    assert records(tenant) == []
    assert ids(neighbour.agent) == [kept]
    assert records(neighbour) != []


def stored_files(tenant, folder):
    return list(stored_sizes(tenant, folder))


def test_a_fork_outlives_its_deleted_snapshot_which_goes_once_the_fork_has_saved(tenant, box):
    box.sh("echo first > file")
    snapshot = box.TakeSnapshot().id
    fork = tenant.open(snapshot=snapshot)
    tenant.agent.DeleteSnapshot(id=snapshot)
    assert ids(tenant.agent) == []
    with refused("SNAPSHOT_NOT_FOUND"):
        tenant.open(snapshot=snapshot)
    lose_pod(tenant, fork)
    result = fork.Exec(command="cat file")
    assert (result.stdout, snapshot in result.notices[0]) == (b"first\n", True)

    fork.UpdateSession(suspend=True)
    eventually(lambda: stored_files(tenant, "snapshots") == [], every=0.5)
    assert fork.sh("cat file") == "first\n"


def test_a_session_whose_files_cannot_be_restored_is_not_called_ready(tenant):
    name = tenant.apply_session(snapshot="missing")
    await_reason(name, "RestoreFailed")
    eventually(lambda: tenant.agent.GetSession(thread=name).phase == "Failed", within=5)
    assert "snapshot missing" in tenant.agent.GetSession(thread=name).message


@pytest.mark.parametrize("method", ["Upload", "UploadDirectory"])
def test_a_restore_ends_the_uploads_under_way_before_it_replaces_the_files(tenant, box, method):
    box.sh("echo first > file")
    snapshot = box.TakeSnapshot().id
    data = tar({f"late/{number}": bytes(100_000) for number in range(20)})
    restored = threading.Event()

    def parts():
        yield {"thread": box.thread, "path": "sent/here", "data": data[: len(data) // 2]}
        restored.wait(60)
        yield {"data": data[len(data) // 2 :], "done": True}

    upload = getattr(box.api, method)(parts(), future=True)
    daemon = Container.daemon(tenant, box)
    eventually(lambda: any(path.startswith("/workspace/") for path in daemon.open_files()))
    box.RestoreSnapshot(id=snapshot)
    restored.set()
    assert Refused.of(upload.exception(timeout=30)).reason == "INTERRUPTED"
    assert box.sh("ls -A") == "file\n"


def test_a_purge_returns_only_once_the_tenants_pods_are_gone(tenant, box):
    # A daemon that does not answer cannot be asked to end, so its pod takes its whole grace period.
    pod = tenant.pod_of(box.session.name)["metadata"]["name"]
    Container.daemon(tenant, box).signal(signal.SIGSTOP)
    kubectl("delete", "pod", pod, "--grace-period=10", "--wait=false")
    eventually(lambda: "deletionTimestamp" in get("pod", pod)["metadata"])
    tenant.admin.PurgeTenant()
    assert get("pods", selector=f"thimble.dev/template={tenant.id}") == []
    assert stored_files(tenant, ".") == []


@pytest.mark.alone
def test_a_save_that_is_killed_midway_leaves_nothing_behind(tenant, box):
    box.sh("echo kept > file")
    await_recorded(box)
    before = stored_sizes(tenant)
    gateway = Container.gateway()
    # Made from the node, so that the only save of it is the one that is killed.
    large = Container.daemon(tenant, box).path / "root/workspace/large"
    with large.open("wb") as file:
        for _ in range(400):
            file.write(os.urandom(1 << 20))
    snapshot = box.TakeSnapshot(future=True)
    eventually(lambda: len(stored_sizes(tenant, "packs")) > 3, every=0.01)
    kill_gateway(gateway)
    assert snapshot.exception()
    eventually(lambda: stored_sizes(tenant) == before, within=20)
    large.unlink()
    lose_pod(tenant, box)
    assert box.sh("ls; cat file") == "file\nkept\n"

    # What a gateway that has stayed up cannot finish goes with its session, or with its tenant.
    uid = get("sandboxsession", box.session.name)["metadata"]["uid"]
    for folder in (f"sessions/{uid}/a", "snapshots/a"):
        write_tree(folder_of(tenant) / folder, {"workspace.tar#1": b"private"})
    run("chown", "-R", "65532", folder_of(tenant))
    box.CloseSession()
    eventually(lambda: stored_files(tenant, "sessions") == [], within=10)
    tenant.admin.PurgeTenant()
    assert not folder_of(tenant).exists()
