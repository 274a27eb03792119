"""A bucket as a careful company has it: a private CA, Object Lock, and the right to list only under a prefix."""

import json
import threading
import time

import pytest

from harness import ROOT, SYSTEM, apply, eventually, kubectl, outcome, run, seaweed, strict_bucket
from harness.install import CA, current_values, helm, merged, reconfigured
from harness.node import cluster_lock
from harness.parts import parts
from harness.strict_bucket import DENIED, error
from harness.trail import records

pytestmark = pytest.mark.alone


@pytest.fixture(scope="module", autouse=True)
def turn():
    with cluster_lock(alone=True):
        yield


@pytest.fixture(scope="module")
def store(turn, tmp_path_factory):
    with seaweed.serving(tmp_path_factory.mktemp("store")) as store:
        yield store


@pytest.fixture(scope="module", autouse=True)
def bucket(store, tmp_path_factory):
    secret = {"apiVersion": "v1", "kind": "Secret", "metadata": {"name": "strict-keys"}, "stringData": store.keys}
    apply(secret, namespace=SYSTEM)
    with strict_bucket.serving(tmp_path_factory.mktemp("bucket"), store.endpoint) as bucket:
        s3 = {"bucket": seaweed.BUCKET, "prefix": "strict", "endpoint": bucket.endpoint, "secretName": "strict-keys"}
        with reconfigured({"storage": {"s3": s3 | {"ca": CA.read_text(), "checksums": True}}}):
            yield bucket
    kubectl("delete", "secret", "strict-keys", namespace=SYSTEM)


def store_problems():
    findings = map(json.loads, run("thimble", "doctor", "-o", "json", check=False).stdout.splitlines())
    return next(finding["problems"] for finding in findings if finding["check"] == "The store can be written")


def test_no_audit_key_is_written_twice_and_a_cut_off_chain_still_shows(store, bucket, tenant, box):
    for number in range(1, 5):
        box.sh("true")
        records(tenant, "result", at_least=number)
    # So that no checkpoint's record comes later.
    tenant.auditor.GetReport(thread=box.thread)
    verified = tenant.auditor.VerifyRecords()
    assert list(verified.problems) == []
    audit = f"strict/v1/tenants/{tenant.id}/audit"
    written = {path.partition(audit)[2]: count for path, count in bucket.writes.copy().items() if audit in path}
    assert len([path for path in written if path.startswith("/heads/")]) >= 4
    assert set(written.values()) == {1}

    (writer,) = store.names(f"{audit}/heads")
    (head,) = store.names(f"{audit}/heads/{writer}")
    last_segment = [path for path in written if path.startswith("/days/")][-1]
    store.filer(audit + last_segment, method="DELETE")
    (problem,) = tenant.auditor.VerifyRecords().problems
    assert problem.endswith(" removed.")
    assert f" {int(head.removesuffix('.json'))} of writer {writer} " in problem


def test_a_missing_key_is_no_data_and_a_denial_costs_no_files(bucket, box):
    # More than one pack.
    digest = box.sh("head -c 9000000 /dev/urandom > big; sha256sum big")
    snapshot = box.TakeSnapshot().id
    assert outcome(box.RestoreSnapshot, id="20270101-000000-000-absent") == "SNAPSHOT_NOT_FOUND"
    box.UpdateSession(suspend=True)

    with bucket.failing(lambda method, path: method == "GET" and path.endswith("/manifest.json") and DENIED):
        assert outcome(box.Exec, command="true") == "STORAGE_UNAVAILABLE"
        assert outcome(box.api.DeleteSnapshot, id=snapshot) == "STORAGE_UNAVAILABLE"
    assert box.sh("sha256sum big; rm big") == digest
    box.RestoreSnapshot(id=snapshot)
    assert box.sh("sha256sum big") == digest


def test_a_write_outlasts_silence_throttling_and_errors(bucket, box):
    tries, released = [], threading.Event()
    replies = [
        error(503, "SlowDown", retry_after="2"),
        error(400, "RequestTimeout"),
        error(500, "InternalError"),
        error(429, "TooManyRequests"),
    ]

    def fault(method, path):
        if method != "PUT" or "/snapshots/" not in path or not path.endswith("/manifest.json"):
            return None
        tries.append(time.monotonic())
        if len(tries) == 1:
            released.wait(60)
            return DENIED
        return replies.pop(0) if replies else None

    with bucket.failing(fault):
        try:
            snapshot = box.TakeSnapshot().id
        finally:
            released.set()
    assert len(tries) == 6
    assert tries[1] - tries[0] < 20
    assert tries[2] - tries[1] >= 2
    assert [each.id for each in box.api.ListSnapshots().snapshots] == [snapshot]


def test_doctor_tries_the_store_and_says_what_it_refuses(bucket):
    assert store_problems() == []
    with bucket.failing(lambda method, path: method == "PUT" and DENIED):
        (problem,) = store_problems()
    assert problem.startswith("The store cannot be written: ")
    assert "AccessDenied" in problem

    gateway = parts("gateway", ready=True)[0]["metadata"]["name"]
    without_ca = ("/thimble-server", "check-store", "--data-dir=/data", f"--s3-bucket={seaweed.BUCKET}")
    done = kubectl("exec", gateway, "--", *without_ca, namespace=SYSTEM, check=False)
    assert "Put the store's CA in storage.s3.ca" in done.stderr


def test_an_upgrade_to_settings_that_the_store_refuses_leaves_the_old_gateway_serving(tenant):
    # This comes last, since only the fixture puts the values back.
    values = json.dumps(merged(current_values(), {"storage": {"s3": {"checksums": False}}}))
    helm("upgrade", "thimble", ROOT / "charts" / "thimble", "--reset-values", "--no-hooks", "-f", "-", input=values)
    (problem,) = eventually(store_problems, every=1)
    assert " cannot start. The store cannot be written: " in problem
    assert problem.endswith("Set storage.s3.checksums.")
    assert outcome(tenant.agent.ListSnapshots) == "OK"
