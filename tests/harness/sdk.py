"""What the tests of the Python SDK share."""

import json
import os
import socket
import threading
from contextlib import suppress

import thimble
from harness.cluster import ROOT

SCENARIOS = json.loads((ROOT / "sdk" / "scenarios.json").read_text())
POLICY = SCENARIOS["policy"]


def client(tenant, role="agent", kind=thimble.Client, **options):
    return kind(token=tenant.keys[role], **options)


class Relay:
    """Passes connections on to the gateway. To a client, `cut` looks like a gateway that has died."""

    def __init__(self):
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
        host, port = os.environ["THIMBLE_ADDR"].split(":")
        with suppress(OSError):
            while True:
                near = self._listener.accept()[0]
                self.connections += 1
                if self.is_down:
                    near.close()
                    continue
                far = socket.create_connection((host, int(port)))
                self._sockets += [near, far]
                for ends in ((near, far), (far, near)):
                    threading.Thread(target=self._copy, args=ends, daemon=True).start()

    @staticmethod
    def _copy(source, sink):
        with suppress(OSError):
            while data := source.recv(1 << 16):
                sink.sendall(data)
