"""A server in the test's own process that takes the place of a session's daemon.

The session's pod is never scheduled. The test writes its status, with an address that it has added to the node, and the
operator then inspects and pins the stand-in as it would any daemon.
"""

import json
import random
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import grpc

from harness import install
from harness.api import Box
from harness.cluster import eventually, kubectl, run, unique
from thimble.v1.exec_pb2 import ProcessEvent

UNSCHEDULED = {"podTemplate": {"spec": {"schedulerName": "nobody"}}}
PORT = 7411


def first_field(data):
    return field(1, data)


def field(number, data):
    """A protobuf message whose field of this number, up to 15, holds these bytes."""
    length, rest = bytearray(), len(data)
    while rest > 0x7F:
        length.append(rest & 0x7F | 0x80)
        rest >>= 7
    return bytes([number << 3 | 2, *length, rest]) + data


def report(**event):
    """A Report of the daemon's service, marked as a first delivery."""
    return first_field(ProcessEvent(**event).SerializeToString()) + b"\x10\x01"


def run_reply(**event):
    """The same, as the one answer of Run."""
    return first_field(report(**event))


class StandIn(grpc.GenericRpcHandler):
    """`answers` has, for a method's name, a function from the call's context to the raw messages of its reply.

    The context's `requests` are the raw messages of the call.
    """

    def __init__(self, address, pod_uid, certificate):
        self.address, self.certificate = address, certificate
        self.answers = {
            "Hello": lambda _: [first_field(pod_uid.encode())],
            "Probe": lambda _: [b"\x08\x01"],
            "Status": lambda _: [b""],
            "Touch": lambda _: [b""],
            "Abandon": lambda _: [b""],
        }
        self.box = self.server = None

    def service(self, details):
        answer = self.answers.get(details.method.rpartition("/")[2])

        def handle(requests, context):
            context.requests = requests
            return iter(answer(context))

        return answer and grpc.stream_stream_rpc_method_handler(handle)

    def start(self):
        chain, key = (path.read_bytes() for path in self.certificate)
        self.server = grpc.server(ThreadPoolExecutor(32), [self])
        self.server.add_secure_port(f"{self.address}:{PORT}", grpc.ssl_server_credentials([(key, chain)]))
        self.server.start()

    def stop(self):
        self.server.stop(0).wait()


@contextmanager
def node_address():
    """An address of the range for documentation. It is no other pod's, and not one that other servers use."""

    def add():
        address = f"198.51.100.{random.randrange(129, 255)}"
        return run("ip", "address", "add", f"{address}/32", "dev", "lo", check=False).returncode == 0 and address

    address = eventually(add, within=5)
    try:
        yield address
    finally:
        run("ip", "address", "del", f"{address}/32", "dev", "lo")


@contextmanager
def stand_in(tenant, folder):
    """Opens a session of a tenant whose template is UNSCHEDULED."""
    thread = unique("thread")
    opening = tenant.agent.OpenSession(thread=thread, future=True)
    (pod,) = eventually(lambda: [pod for pod in tenant.pods() if pod["spec"]["schedulerName"] == "nobody"], every=0.2)
    with node_address() as address:
        daemon = StandIn(address, pod["metadata"]["uid"], install.certificate(folder, "DNS:thimbled"))
        daemon.start()
        try:
            running = {"imageID": "", "ready": True, "restartCount": 0, "state": {"running": {}}}
            containers = [{"name": it["name"], "image": it["image"], **running} for it in pod["spec"]["containers"]]
            status = {"phase": "Running", "podIP": address, "podIPs": [{"ip": address}]}
            patch = json.dumps({"status": status | {"containerStatuses": containers}})
            kubectl("patch", "pod", pod["metadata"]["name"], "--subresource=status", "--type=merge", "-p", patch)
            daemon.box = Box(tenant.agent, thread, opening.result().session)
            yield daemon
        finally:
            daemon.stop()
