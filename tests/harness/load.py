"""A steady load that behaves as a careful client does, and a witness outside the sandboxes of what really ran."""

import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler

import grpc

from harness.api import Box, Refused
from harness.cluster import unique
from harness.install import NODE
from harness.node import http_server

ASKS = {"extends": "open", "rules": [{"name": "release", "verdict": "ask", "match": ["printf release"]}]}
# The pace of the simulated client, in seconds: before it repeats a call, between commands, and after a thread fails.
RETRY_PAUSE = 0.3
THINKING_TIME = 0.2
BACK_OFF = 1


class GaveUp(Exception):
    """A refusal that repeating the call would not change."""

    def __init__(self, refusal):
        super().__init__(refusal)
        self.refusal = refusal


def persist(call, within=120, **fields):
    """Repeats a call while the connection fails or the answer is to try again."""
    deadline = time.monotonic() + within
    while True:
        try:
            return call(deadline=min(within, 20), **fields)
        except grpc.RpcError as error:
            refusal = Refused.of(error)
        if refusal.reason and refusal.code != "UNAVAILABLE":
            raise GaveUp(refusal)
        assert time.monotonic() < deadline, f"still refused after {within} s: {refusal}"
        time.sleep(RETRY_PAUSE)


@contextmanager
def repeating(*steps):
    """Calls each step over and over, in a thread of its own. One that fails fails the test."""
    done = threading.Event()

    def repeat(step):
        while not done.wait(0.1):
            step()

    with ThreadPoolExecutor(len(steps)) as pool:
        loops = [pool.submit(repeat, step) for step in steps]
        try:
            yield
        finally:
            done.set()
            for loop in loops:
                loop.result()


@contextmanager
def witness():
    """Yields a port on the node, and the names that have been requested from it."""
    names = []

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            names.append(self.path[1:])
            self.send_response_only(204)
            self.end_headers()

    with http_server(Handler) as port:
        yield port, names


class Load:
    """Opens threads, runs commands, has some approved, suspends and closes. The tenant's policy must be ASKS."""

    # What a client may be told when pods are deleted under it, or it is one too many.
    EXPECTED = frozenset({"QUOTA_EXCEEDED", "INCARNATION_CHANGED", "OUTCOME_UNKNOWN", "INTERRUPTED"})

    def __init__(self, tenant, port):
        self.tenant, self.port = tenant, port
        self.succeeded, self.approved, self.outcomes = [], set(), Counter()

    def live_one_thread(self, random):
        box = Box(self.tenant.agent, unique("thread"), None)
        try:
            box.session = persist(box.OpenSession).session
            for _ in range(random.randint(10, 30)):
                self.run_command(box, needs_approval=random.random() < 0.15)
                if random.random() < 0.03:
                    persist(box.UpdateSession, suspend=True)
                time.sleep(THINKING_TIME)
            self.outcomes["completed"] += 1
        except GaveUp as end:
            self.outcomes[end.refusal.reason] += 1
            if end.refusal.reason not in self.EXPECTED:
                raise
            time.sleep(BACK_OFF)
        finally:
            tolerating("SESSION_NOT_FOUND", box.CloseSession)

    def run_command(self, box, needs_approval):
        name = unique("run")
        command = (
            f"echo {box.thread} >> /tmp/served; sort -u /tmp/served; "
            f"{'printf release >&2; ' if needs_approval else ''}curl -sf -m 3 http://{NODE}:{self.port}/{name}"
        )
        options = {"incarnation": box.session.incarnation}
        fields = {"command": command, "request_id": name, "timeout_seconds": 15, "options": options}
        if needs_approval:
            asked = tolerating("APPROVAL_REQUIRED", box.Exec, **fields)
            assert isinstance(asked, Refused), "it ran unasked"
            self.approved.add(name)
            tolerating(
                "APPROVAL_CLOSED", self.tenant.approver.DecideApproval, id=asked.metadata["approval"], approve=True
            )
        result = persist(box.Exec, **fields)
        assert result.stdout.decode().split() in ([box.thread], []), "a pod served two sessions"
        if result.exit_code == 0:
            self.succeeded.append(name)


def tolerating(reason, call, **fields):
    try:
        return persist(call, **fields)
    except GaveUp as end:
        if end.refusal.reason != reason:
            raise
        return end.refusal
