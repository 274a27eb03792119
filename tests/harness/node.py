"""What tests run and share on the node itself."""

import fcntl
import threading
from contextlib import contextmanager
from http.server import ThreadingHTTPServer

from harness.install import NODE, STATE


@contextmanager
def cluster_lock(alone):
    """Tests share the cluster, but one marked `alone` has it to itself. The gate keeps newcomers from starving it."""
    with (STATE / "gate.lock").open("a") as gate, (STATE / "tests.lock").open("a") as cluster:
        fcntl.flock(gate, fcntl.LOCK_EX)
        fcntl.flock(cluster, fcntl.LOCK_EX if alone else fcntl.LOCK_SH)
        fcntl.flock(gate, fcntl.LOCK_UN)
        yield


@contextmanager
def taking_turns(name):
    """Keeps out every other test, in any worker, that gives the same name."""
    with (STATE / f"{name}.lock").open("a") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield


@contextmanager
def http_server(handler, port=0, tls=None):
    """Serves from this process, at an address that pods reach. Yields the port."""
    with ThreadingHTTPServer((NODE, port), handler) as server:
        if tls:
            server.socket = tls.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever).start()
        try:
            yield server.server_address[1]
        finally:
            server.shutdown()
