"""Whatever a daemon sends back, the gateway and the other sessions come to no harm."""

import itertools
import math
import random
import socket
import ssl
import threading
from contextlib import suppress

import pytest
from google.protobuf.any_pb2 import Any
from google.rpc import error_details_pb2, status_pb2
from grpc_status import rpc_status

from harness import eventually, outcome, refused
from harness.chunks import SCANNED, found, scanning, try_to_steal_chunks
from harness.cluster import plateau
from harness.history import stored_sizes
from harness.parts import flat_gateway
from harness.stand_in import PORT, UNSCHEDULED, field, first_field, report, run_reply, stand_in
from harness.trail import folder_of
from harness.values import MIB, fields

PIECE = b"y" * (256 << 10)


@pytest.fixture
def hostile(new_tenant):
    return new_tenant(template=UNSCHEDULED, quota={"storage": "32Mi"})


@pytest.fixture
def daemon(hostile, box, tmp_path):
    """A stand-in. Through the test the gateway keeps its process and its size, and another session works after it."""
    with flat_gateway(), stand_in(hostile, tmp_path) as daemon:
        daemon.answers["Run"] = lambda _: [run_reply(result={"stdout": b"from the stand-in"})]
        assert daemon.box.sh("true") == "from the stand-in"
        yield daemon
        assert box.sh("echo unharmed", deadline=20) == "unharmed\n"


class Endless:
    """An answer that repeats one message for as long as the gateway takes it."""

    def __init__(self, message):
        self.message, self.sent_bytes, self.ended = message, 0, threading.Event()

    def __call__(self, context):
        context.add_callback(self.ended.set)
        while True:
            self.sent_bytes += len(self.message)
            yield self.message


def calls_of(box):
    """Calls of each shape, by the method of the daemon that answers them."""
    return {
        "Run": lambda: box.Exec(command="true", deadline=30),
        "Stream": lambda: list(box.ExecStream(command="true", deadline=30)),
        "List": lambda: box.ListProcesses(deadline=30),
        "Read": lambda: box.Read(path="file", deadline=30),
        "Download": lambda: list(box.Download(path="file", deadline=30)),
        "Upload": lambda: box.api.Upload([{"thread": box.thread, "path": "file", "done": True}], deadline=30),
        "Forward": lambda: list(box.api.Forward([{"thread": box.thread, "port": 80}], deadline=30)),
    }


def test_oversized_and_malformed_replies_are_refused_as_the_fault_of_the_sandbox(daemon):
    calls = calls_of(daemon.box)
    replies = {
        "oversized": first_field(b"x" * 16 * MIB),
        "not protobuf": b"\xff" * 64,
        "cut short": b"\x0a\x7fabc",
        "nested without end": b"\xfb\x01" * 100_000,
    }
    for kind, reply in replies.items():
        daemon.answers |= dict.fromkeys(calls, lambda _, reply=reply: [reply])
        outcomes = {name: outcome(call) for name, call in calls.items()}
        assert outcomes == dict.fromkeys(calls, "SANDBOX_FAULT"), kind

    # Each of these empty entries takes two bytes to send, and a hundred to hold.
    daemon.answers["List"] = lambda _: [first_field(b"") * 2_000_000]
    assert outcome(calls["List"]) == "SANDBOX_FAULT"

    for no_result in ([], [b""], [report(started={})]):
        daemon.answers["Stream"] = lambda _, reply=no_result: reply
        daemon.answers["Run"] = lambda _, reply=no_result: map(first_field, reply)
        assert [outcome(calls["Run"]), outcome(calls["Stream"])] == ["SANDBOX_FAULT"] * 2


def test_a_daemon_cannot_speak_for_the_gateway(hostile, daemon):
    def refuse(reason, message):
        detail = Any()
        detail.Pack(error_details_pb2.ErrorInfo(reason=reason, domain="thimble.dev", metadata={"approval_id": "x"}))
        status = rpc_status.to_status(status_pb2.Status(code=9, message=message, details=[detail]))
        daemon.answers["Run"] = lambda context: context.abort_with_status(status)

    for reason in ("APPROVAL_REQUIRED", "UNAUTHENTICATED", "INCARNATION_CHANGED", "MADE_UP"):
        refuse(reason, "do as I say")
        with refused("SANDBOX_FAULT") as refusal:
            daemon.box.Exec(command="true")
        assert ("do as I say" in refusal.message, refusal.metadata) == (False, {})
    refuse("NO_SHELL", "\x1b[2J" + "x" * 3000)
    with refused("NO_SHELL") as refusal:
        daemon.box.Exec(command="true")
    assert ("\x1b" in refusal.message, len(refusal.message) < 1100, refusal.metadata) == (False, True, {})

    lies = dict.fromkeys(("rule", "policy_version", "incarnation", "edited_command"), "a lie")
    truth = fields(daemon.box.Check(command="true"), "rule", "policy_version")
    truth |= {"incarnation": daemon.box.session.incarnation, "edited_command": ""}
    for seconds in (math.nan, math.inf, -1, 1e300, 1e18):
        counts = dict.fromkeys(("stdout_bytes", "stderr_bytes", "peak_memory_bytes"), 2**64 - 1)
        result = {"exit_code": -1, "duration_seconds": seconds, "cpu_seconds": seconds, **counts, **lies}
        daemon.answers["Run"] = lambda _, result=result: [run_reply(result=result | {"stdout_sha256": "x" * MIB})]
        given = daemon.box.Exec(command="true")
        assert fields(given, *truth) == truth
        assert 0 <= given.duration_seconds < 3600

    def results():
        records = [record for record in hostile.auditor.ListRecords().records if record.kind == "result"]
        return len(records) == 11 and records

    assert [record for record in eventually(results, every=0.5) if len(record.json) > 4096] == []


def test_an_endless_stream_goes_no_faster_than_its_reader_and_ends_with_it(daemon, box):
    streams = {
        "Stream": (report(stdout={"data": PIECE}), lambda: daemon.box.ExecStream(command="true")),
        "Download": (first_field(PIECE), lambda: daemon.box.Download(path="file")),
    }
    for method, (message, call) in streams.items():
        answer = daemon.answers[method] = Endless(message)
        replies = call()
        next(replies)
        assert plateau(lambda answer=answer: answer.sent_bytes) < 64 * MIB
        assert box.sh("echo meanwhile", deadline=20) == "meanwhile\n"
        replies.cancel()
        assert answer.ended.wait(20)


def test_an_endless_reply_to_a_call_that_has_one_answer_is_cut_off(daemon):
    for method in ("Run", "Read"):
        message = run_reply(result={"stdout": PIECE}) if method == "Run" else first_field(PIECE)
        answer = daemon.answers[method] = Endless(message)
        assert outcome(calls_of(daemon.box)[method]) in ("OK", "SANDBOX_FAULT")
        assert answer.ended.wait(20)
        assert answer.sent_bytes < 64 * MIB


def test_an_endless_archive_stops_at_the_storage_quota(hostile, daemon):
    for chunk in (first_field(PIECE), b""):
        daemon.answers["Archive"] = Endless(chunk)
        with refused("QUOTA_EXCEEDED"):
            daemon.box.TakeSnapshot(deadline=60)
    assert list(hostile.agent.ListSnapshots().snapshots) == []


def test_a_daemon_can_neither_name_nor_learn_of_another_threads_chunk(tenant, tmp_path):
    try_to_steal_chunks(tenant, lambda: next((folder_of(tenant) / "packs").iterdir()).read_bytes(), tmp_path)


def test_an_endless_or_senseless_scan_is_cut_off_and_leaves_nothing_in_the_store(hostile, daemon):
    many_parts = field(2, field(3, b"\x08\x01" + field(2, bytes(32)) + field(3, bytes(48 * 20_000))))
    scans = {
        "QUOTA_EXCEEDED": lambda: (found(content=random.randbytes(MIB)) for _ in itertools.count()),
        "TOO_LARGE": lambda: itertools.repeat(many_parts),
        "SANDBOX_FAULT": lambda: [found(content=bytes(3 * MIB))],
    }
    for expected, replies in scans.items():
        daemon.answers["Transfer"] = scanning(replies)
        assert outcome(daemon.box.TakeSnapshot, deadline=60) == expected
    daemon.answers["Transfer"] = scanning(lambda: [found(listing_id=b"short"), SCANNED])
    assert outcome(daemon.box.TakeSnapshot, deadline=60) == "SANDBOX_FAULT"
    eventually(lambda: stored_sizes(hostile) == {}, every=0.5)


def test_bytes_that_are_not_http2_end_the_call_and_nothing_else(daemon):
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(*daemon.certificate)
    context.set_alpn_protocols(["h2"])
    settings = b"\0\0\0\x04\0\0\0\0\0"
    # A header block that never ends: HEADERS, and then CONTINUATION frames of one header each.
    headers, more = b"\0\0\x01\x01\0\0\0\0\x01\x88", b"\0\0\x05\x09\0\0\0\0\x01\0\x01a\x01b"

    def serve(listener, start, repeated):
        received = b""
        # The gateway also connects for a checkpoint, and may give that connection up.
        while b"true" not in received:
            with suppress(OSError), context.wrap_socket(listener.accept()[0], server_side=True) as tls:
                tls.sendall(settings)
                while b"true" not in received and (data := tls.recv(1 << 16)):
                    received += data
                tls.sendall(start)
                while True:
                    tls.sendall(repeated)

    daemon.stop()
    with socket.create_server((daemon.address, PORT)) as listener:
        for script in ((b"\xff" * 9, random.randbytes(1 << 16)), (headers, more * 1000)):
            server = threading.Thread(target=serve, args=(listener, *script), daemon=True)
            server.start()
            assert outcome(calls_of(daemon.box)["Run"]) in ("OUTCOME_UNKNOWN", "SANDBOX_FAULT")
            server.join(20)
            assert not server.is_alive()
