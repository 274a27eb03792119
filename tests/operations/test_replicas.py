"""An install as in production: a bucket, two gateways and a certificate of one's own. It is set up once for all."""

import json
import os
import signal
import time
from collections import Counter, defaultdict
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from random import Random

import pytest

from harness import SYSTEM, Api, Box, apply, eventually, get, kubectl, outcome, refused, seaweed
from harness.chunks import race_saves_and_sweeps, try_to_steal_chunks
from harness.clock import outlast
from harness.faults import Faults
from harness.files import INVENTORY
from harness.history import await_recorded, history
from harness.install import CA, NODE, certificate, reconfigured
from harness.load import ASKS, Load, persist, repeating, witness
from harness.node import cluster_lock
from harness.objects import session_uid_of
from harness.parts import Container, await_parts, containers, logs, parts, served_certificate
from harness.trail import records
from harness.watching import watch

pytestmark = pytest.mark.alone
FAULT_SECONDS = int(os.environ.get("THIMBLE_FAULT_SECONDS", "30"))
FAULT_SEED = int(os.environ.get("THIMBLE_FAULT_SEED", "1"))
# Seconds for which the load runs on after each fault, so that it meets the recovery too.
BETWEEN_FAULTS = 1
SNAPSHOT_RETENTION = 1
# Seconds between a gateway's attempts to ship its spool. An attempt closes the file that it tries.
SHIPPING_INTERVAL = 1


def put_secret(name, data):
    apply({"apiVersion": "v1", "kind": "Secret", "metadata": {"name": name}, "stringData": data}, namespace=SYSTEM)


def issue_own_certificate(folder):
    files = certificate(folder, "DNS:thimble.example.com", "DNS:localhost", "IP:127.0.0.1")
    put_secret("own-tls", {path.name: path.read_text() for path in files} | {"ca.crt": CA.read_text()})
    return files[0].read_text()


@pytest.fixture(scope="module", autouse=True)
def turn():
    with cluster_lock(alone=True):
        yield


@pytest.fixture(scope="module", autouse=True)
def store(turn, tmp_path_factory):
    folder = tmp_path_factory.mktemp("store")
    (folder / "both.crt").write_text(Path(os.environ["THIMBLE_CA_FILE"]).read_text() + CA.read_text())
    with seaweed.serving(folder) as store, pytest.MonkeyPatch.context() as patch:
        patch.setenv("THIMBLE_CA_FILE", str(folder / "both.crt"))
        put_secret("s3-keys", store.keys)
        issue_own_certificate(folder)
        bucket = {"bucket": seaweed.BUCKET, "prefix": "tests", "endpoint": store.endpoint, "secretName": "s3-keys"}
        values = {
            "gateway": {"replicas": 2},
            "storage": {"s3": bucket, "spoolLimit": "512Ki", "retention": {"snapshots": f"{SNAPSHOT_RETENTION}s"}},
            "tls": {"existingSecret": "own-tls", "extraNames": ["thimble.example.com"]},
        }
        with reconfigured(values):
            yield store
    kubectl("delete", "secret", "s3-keys", "own-tls", namespace=SYSTEM)


def addresses():
    return [f"{pod['status']['podIP']}:8443" for pod in parts("gateway", ready=True)]


def through_each(box):
    """The same session, through one gateway and through the other."""
    first, second = (Box(Api(box.api.token, address), box.thread, box.session) for address in addresses())
    return first, second


def recorded(tenant, kind):
    return Counter(record.get("requestId") for record in records(tenant, kind))


def test_what_one_replica_saves_in_the_bucket_the_other_restores(store, tenant, box):
    first, second = through_each(box)
    # More than one pack.
    first.sh("head -c 20000000 /dev/urandom > big; mkdir empty; ln -s big link; echo home > ~/file")
    before, snapshot = first.sh(INVENTORY), first.TakeSnapshot().id
    second.sh("rm -r big empty")
    second.RestoreSnapshot(id=snapshot)
    first.UpdateSession(suspend=True)
    assert second.sh(INVENTORY) == before

    stored = f"tests/v1/tenants/{tenant.id}/snapshots/{snapshot}"
    assert store.names(stored) == ["manifest.json", "tree"]
    assert json.loads(store.filer(f"{stored}/manifest.json"))["format"] == 2
    visible = box.sh("env") + json.dumps(tenant.pods())
    assert [key for key in (*store.keys, *store.keys.values()) if key in visible] == []

    assert tenant.admin.PurgeTenant().objects > 0
    packs = f"tests/v1/tenants/{tenant.id}/packs"
    assert (store.names(stored), store.names(packs), tenant.admin.PurgeTenant().objects) == ([], [], 0)


def test_one_replicas_saves_that_race_with_the_others_sweeps_lose_nothing(tenant):
    race_saves_and_sweeps([through_each(tenant.open())[number] for number in range(2)])


def test_a_gateway_that_is_killed_during_a_save_costs_no_file_and_its_packs_go_with_the_session(store, tenant, box):
    packs = f"tests/v1/tenants/{tenant.id}/packs"
    doomed_pod = parts("gateway", ready=True)[0]
    doomed, survivor = through_each(box)
    survivor.sh("echo kept > file")
    await_recorded(survivor)
    doomed.sh("head -c 150000000 /dev/urandom > large")
    eventually(lambda: len(store.names(packs)) > 2, every=0.01)
    Container.find(doomed_pod).signal(signal.SIGKILL)

    before = survivor.sh(INVENTORY)
    persist(survivor.UpdateSession, suspend=True)
    assert survivor.sh(INVENTORY) == before
    assert [each.changes.count for each in history(survivor)][:3] == [0, 1, 1]
    survivor.CloseSession()
    eventually(lambda: store.names(packs) == [], every=0.5)
    eventually(lambda: all(outcome(each.api.ListSessions, deadline=2) == "OK" for each in (doomed, survivor)))
    await_parts()


def test_a_hostile_daemon_gets_no_chunk_from_the_bucket(new_tenant, store, tmp_path):
    tenant = new_tenant()

    def read_pack():
        packs = f"tests/v1/tenants/{tenant.id}/packs"
        return store.filer(f"{packs}/{store.names(packs)[0]}")

    try_to_steal_chunks(tenant, read_pack, tmp_path)


def test_a_detached_process_is_attached_through_another_replica(box):
    first, second = through_each(box)
    process = first.StartProcess(command="echo before; read line; echo $line; exit 3", open_stdin=True)
    events = second.AttachProcess(process_id=process.id)
    assert [next(events).started.id, next(events).stdout.data] == [process.id, b"before\n"]
    first.ControlProcess(process_id=process.id, control={"stdin": b"after\n"})
    assert [next(events).stdout.data, next(events).result.exit_code] == [b"after\n", 3]


def test_replicas_that_race_for_one_approval_run_it_once(new_tenant):
    tenant = new_tenant(ASKS)
    replicas = through_each(tenant.open())
    with ThreadPoolExecutor(6) as pool:
        for number in range(5):
            command = f"printf release; echo {number} >> log"
            with refused("APPROVAL_REQUIRED") as asked:
                replicas[0].Exec(command=command)
            tenant.approver.DecideApproval(id=asked.metadata["approval"], approve=True)
            calls = [pool.submit(outcome, replica.Exec, command=command) for replica in replicas * 3]
            assert Counter(call.result() for call in calls) == {"OK": 1, "APPROVAL_REQUIRED": 5}
    assert replicas[1].sh("cat log") == "0\n1\n2\n3\n4\n"


def test_replicas_share_a_budget(new_tenant):
    box = new_tenant({"extends": "open", "limits": {"budget": {"commands": 10}}}).open()
    first, second = through_each(box)
    for _ in range(7):
        first.sh("true")

    def saved_count():
        usage = get("sandboxsession", box.session.name)["metadata"].get("annotations", {}).get("thimble.dev/usage")
        return json.loads(usage or "{}").get("", {}).get("commands")

    eventually(lambda: saved_count() == 7, every=0.5)
    assert [outcome(second.Exec, command="true") for _ in range(4)] == ["OK", "OK", "OK", "BUDGET_SPENT"]
    eventually(lambda: saved_count() == 10, every=0.5)
    assert outcome(first.Exec, command="true") == "BUDGET_SPENT"


def test_a_store_outage_is_spooled_up_to_the_limit_and_loses_no_record(store, tenant, box):
    replica, _ = through_each(box)
    done = []
    with store.stopped(), refused("AUDIT_UNAVAILABLE"):
        for number in map(str, range(1000)):
            replica.sh(f"echo {number} >> log", request_id=number, options={"intent": "padding " * 250})
            done.append(number)
    assert len(done) > 100
    assert persist(replica.Exec, command="cat log", request_id="last").stdout.decode().split() == done
    expected = Counter([*done, "last"])
    eventually(lambda: recorded(tenant, "command") == expected, every=1)
    eventually(lambda: recorded(tenant, "result").total() == expected.total(), every=1)
    assert list(tenant.auditor.VerifyRecords().problems) == []


def test_replacing_every_gateway_during_a_store_outage_loses_no_record(store, tenant, box):
    leaving = [pod["metadata"]["name"] for pod in parts("gateway", ready=True)]
    with store.stopped():
        for number, replica in enumerate(through_each(box) * 5):
            replica.sh("true", request_id=str(number))
            # Spread over three intervals, the records fall both in a file that was tried and in one that was not.
            time.sleep(0.3 * SHIPPING_INTERVAL)
        kubectl("delete", "pod", *leaving, namespace=SYSTEM)
    await_parts()
    eventually(lambda: recorded(tenant, "command") == Counter(map(str, range(10))), every=1)
    eventually(lambda: recorded(tenant, "result").total() == 10, every=1)
    assert list(tenant.auditor.VerifyRecords().problems) == []


def test_a_gateway_that_is_shut_down_finishes_its_calls_and_ships_its_records(tenant, box):
    leaving = parts("gateway", ready=True)[0]
    replica = Box(Api(box.api.token, f"{leaving['status']['podIP']}:8443"), box.thread, box.session)
    events = replica.ExecStream(command="sleep 6; echo finished", request_id="slow")
    next(events)
    with repeating(partial(box.sh, "true")):
        kubectl("delete", "pod", leaving["metadata"]["name"], namespace=SYSTEM)
    assert [next(events).stdout.data, next(events).result.exit_code] == [b"finished\n", 0]
    eventually(lambda: recorded(tenant, "result").total() == recorded(tenant, "command").total(), every=1)
    assert recorded(tenant, "command")["slow"] == 1
    await_parts()


def test_a_snapshot_past_its_retention_is_deleted_and_a_suspended_session_is_not(tenant, box):
    box.sh("echo kept > file")
    box.TakeSnapshot()
    box.UpdateSession(suspend=True)
    outlast(SNAPSHOT_RETENTION, margin=1)
    # A gateway tidies the store when it starts, and then every hour.
    kubectl("delete", "pod", parts("gateway", ready=True)[0]["metadata"]["name"], namespace=SYSTEM)
    await_parts()
    eventually(lambda: not persist(tenant.agent.ListSnapshots).snapshots, every=0.5)
    assert box.sh("cat file") == "kept\n"


def test_a_certificate_of_ones_own_is_served_and_replaced_with_no_restart(tmp_path, tenant):
    running, renewed = containers(), issue_own_certificate(tmp_path)
    eventually(lambda: [served_certificate(address) for address in addresses()] == [renewed] * 2, every=0.5)
    published = get("configmap", "thimble-ca", namespace=SYSTEM)["data"]
    assert published["ca.crt"] == CA.read_text()
    assert tenant.cli("sessions", "--addr=", "--ca-file", CA).returncode == 0

    put_secret("own-tls", {"tls.crt": "half written", "tls.key": "", "ca.crt": CA.read_text()})
    eventually(lambda: logs("gateway").count("an object cannot be read") == 2, every=0.5)
    assert [served_certificate(address) for address in addresses()] == [renewed] * 2
    issue_own_certificate(tmp_path)
    assert containers() == running


@pytest.mark.timeout(FAULT_SECONDS + 600)
def test_invariants_hold_under_seeded_faults(store, new_tenant, box, tenant):
    """THIMBLE_FAULT_SECONDS makes it longer, and THIMBLE_FAULT_SEED orders the faults. Each comes at least once."""
    steady, quota = Box(Api(tenant.add_service_account()), box.thread, box.session), 3

    def every_gateway_serves():
        ready = [Api(steady.api.token, address) for address in addresses()]
        return ready and all(outcome(each.GetSession, thread=steady.thread, deadline=2) == "OK" for each in ready)

    eventually(lambda: all(outcome(each.GetSession) == "OK" for each in through_each(steady)))
    with witness() as (port, ran):
        template = {"warm": 2, "egress": [{"cidrs": [f"{NODE}/32"], "ports": [port]}]}
        busy = new_tenant(ASKS, template, quota={"sessions": quota})
        load, faults = Load(busy, port), Faults(Random(FAULT_SEED), busy, steady, store, every_gateway_serves)
        workers = [partial(load.live_one_thread, Random(f"{FAULT_SEED} {number}")) for number in range(quota + 1)]
        with watch("pods", f"thimble.dev/template={busy.id}") as events, repeating(*workers):
            eventually(lambda: load.succeeded)
            end = time.monotonic() + FAULT_SECONDS
            while time.monotonic() < end:
                for fault in faults.round():
                    print(time.strftime("%T"), fault.__name__, len(load.succeeded), dict(load.outcomes))
                    fault()
                    time.sleep(BETWEEN_FAULTS)
    await_parts()
    assert len(load.succeeded) > 50, load.outcomes
    assert load.approved & set(ran)

    served = defaultdict(set)
    for pods in events.moments():
        claims = {pod["metadata"]["uid"]: session_uid_of(pod) for pod in pods}
        sessions = list(filter(None, claims.values()))
        assert len(set(sessions)) == len(sessions) <= quota
        for pod, session in claims.items():
            served[pod] |= {session} - {None}
    assert max(map(len, served.values())) == 1

    assert [name for name, count in Counter(ran).items() if count > 1] == []
    assert set(load.succeeded) - set(ran) == set()

    def all_that_ran_was_recorded():
        decisions = records(busy, "command")
        allowed = {each["requestId"]: each for each in decisions if "error" not in each}
        assert set(ran) - set(allowed) == set()
        assert [name for name in load.approved & set(ran) if "approver" not in allowed[name]] == []
        return True

    eventually(all_that_ran_was_recorded, every=2)
    assert list(busy.auditor.VerifyRecords().problems) == []

    def nothing_is_left_over():
        uids = set().union(*served.values())
        things = get("sandboxsessions,sandboxapprovals,networkpolicies,pods")
        owners = [(item, {owner["uid"] for owner in item["metadata"].get("ownerReferences", [])}) for item in things]
        left = [item for item, owned_by in owners if owned_by & uids or item["spec"].get("tenant") == busy.id]
        assert [(item["kind"], item["metadata"]["name"]) for item in left] == []
        return len(busy.pods()) == 2

    eventually(nothing_is_left_over, every=2)
