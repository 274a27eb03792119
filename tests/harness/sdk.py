"""What the tests of the SDKs share."""

import json
import os
import select
import socket
import threading
from contextlib import suppress

import thimble
from harness.cluster import ROOT, run

SCENARIOS = json.loads((ROOT / "sdk" / "scenarios.json").read_text())
POLICY = SCENARIOS["policy"]


def client(tenant, role="agent", kind=thimble.Client, **options):
    return kind(token=tenant.keys[role], **options)


def node(program, **variables):
    """Runs a module that can import the built TypeScript SDK, and returns the JSON that it prints."""
    options = {"cwd": ROOT / "sdk" / "typescript", "env": os.environ | variables}
    return json.loads(run("node", "--input-type=module", input=program, **options).stdout)


class Relay:
    """Passes connections on to the gateway. To a client, `cut` looks like a gateway that has died.

    With an `idle_timeout` it also cuts each connection that is silent for so many seconds, as a load balancer does.
    """

    def __init__(self, target=None, idle_timeout=None):
        self._target = target or os.environ["THIMBLE_ADDR"]
        self._idle_timeout = idle_timeout
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.address = f"127.0.0.1:{self._listener.getsockname()[1]}"
        self.connections = 0
        self.is_down = False
        self._sockets = []

    def __enter__(self):
        threading.Thread(target=self._accept, daemon=True).start()
        return self

    def __exit__(self, *_):
        self._sockets.append(self._listener)
        self.cut()

    def cut(self):
        sockets, self._sockets = self._sockets, []
        for end in sockets:
            with suppress(OSError), end:
                end.shutdown(socket.SHUT_RDWR)

    def _accept(self):
        host, port = self._target.split(":")
        with suppress(OSError):
            while True:
                near = self._listener.accept()[0]
                self.connections += 1
                if self.is_down:
                    near.close()
                    continue
                far = socket.create_connection((host, int(port)))
                self._sockets += [near, far]
                threading.Thread(target=self._copy, args=(near, far), daemon=True).start()

    def _copy(self, near, far):
        other = {near: far, far: near}
        # A socket that `cut` has closed gives select a ValueError.
        with suppress(OSError, ValueError):
            while ready := select.select([near, far], [], [], self._idle_timeout)[0]:
                data = ready[0].recv(1 << 16)
                if not data:
                    break
                other[ready[0]].sendall(data)
        for end in (near, far):
            with suppress(OSError):
                end.shutdown(socket.SHUT_RDWR)
