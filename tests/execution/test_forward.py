"""Ports of a sandbox, reached through the gateway."""

import http.client
import json
import random
import socket
import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager

from harness import eventually, refused
from harness.files import joined, upload
from harness.processes import Events
from harness.values import MIB, sha256

# Greets, and answers only when the client has finished sending.
HASHER = """
import hashlib, socket, sys
server = socket.create_server(("127.0.0.1", int(sys.argv[1])))
print("listening", flush=True)
while True:
    with server.accept()[0] as client:
        client.sendall(b"hello ")
        client.sendall(hashlib.sha256(client.makefile("rb").read()).hexdigest().encode())
"""


def start_hasher(box, port):
    process = box.StartProcess(argv=["python3", "-c", HASHER, str(port)])
    Events(box.AttachProcess(process_id=process.id)).until(b"listening").call.cancel()


def exchange(box, port, data=b""):
    return joined(box.api.Forward([{"thread": box.thread, "port": port}, {"data": data}], deadline=30))


@contextmanager
def forwarding(tenant, box, port):
    """Yields the local address that `thimble forward` chose."""
    with tenant.spawn("forward", box.thread, f"0:{port}", stdout=subprocess.PIPE, text=True) as process:
        host, local = process.stdout.readline().split()[1].split(":")
        assert host == "127.0.0.1"
        yield host, int(local)


def test_a_port_is_reached_only_if_the_policy_allows_it_and_that_is_recorded(new_tenant):
    tenant = new_tenant({"default": "allow", "permit": {"ports": ["3000-3001"]}})
    box = tenant.open()
    start_hasher(box, 3000)
    start_hasher(box, 4000)
    assert exchange(box, 3000, b"\0\xff").decode() == "hello " + sha256(b"\0\xff")
    for reason, port in {"PORT_CLOSED": 3001, "POLICY_DENIED": 4000, "INVALID_ARGUMENT": 65536 + 3000}.items():
        with refused(reason):
            exchange(box, port)

    def is_recorded():
        records = [record for record in tenant.auditor.ListRecords().records if record.kind == "port"]
        decisions = [(json.loads(record.json)["port"], record.verdict) for record in records]
        assert decisions == [(3000, "allow"), (3001, "allow"), (4000, "deny")]
        return True

    eventually(is_recorded, every=0.5)


def test_forward_serves_a_dev_server_to_several_clients_at_once(tenant, box):
    page = random.randbytes(5 * MIB)
    upload(box, "page", page)
    server = box.StartProcess(command="python3 -u -m http.server --bind 127.0.0.1 8000")
    Events(box.AttachProcess(process_id=server.id)).until(b"Serving").call.cancel()

    def fetch(address):
        with closing(http.client.HTTPConnection(*address, timeout=60)) as client:
            client.request("GET", "/page")
            return sha256(client.getresponse().read())

    with forwarding(tenant, box, 8000) as address, socket.create_connection(address), ThreadPoolExecutor(4) as pool:
        assert list(pool.map(fetch, [address] * 4)) == [sha256(page)] * 4


def test_forward_passes_on_a_half_close_and_outlives_a_closed_port(tenant, box):
    data = random.randbytes(3 * MIB)
    with forwarding(tenant, box, 3000) as address:
        with socket.create_connection(address, 30) as early:
            assert early.recv(1) == b""
        start_hasher(box, 3000)
        with socket.create_connection(address, 30) as client, client.makefile("rb") as replies:
            assert replies.read(6) == b"hello "
            client.sendall(data)
            client.shutdown(socket.SHUT_WR)
            assert replies.read().decode() == sha256(data)
