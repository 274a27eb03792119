"""Servers in the make-believe internet, which no packet leaves."""

import os
import subprocess
import sys
import tempfile
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from harness.cluster import HACK, eventually

# The cluster's DNS gives these for packages.test, api.test, other.test and intranet.test.
PACKAGES, API, OTHER, INTRANET = "203.0.113.10", "203.0.113.11", "203.0.113.12", "10.50.0.10"
LISTEN = "0A"


@dataclass
class Server:
    process: subprocess.Popen
    log: Path

    @property
    def ports(self):
        """The TCP ports that it listens on, in the order in which it opened them."""
        proc = Path(f"/proc/{self.process.pid}")
        rows = [line.split() for table in proc.glob("net/tcp*") for line in table.read_text().splitlines()[1:]]
        listening = {f"socket:[{row[9]}]": int(row[1].split(":")[1], 16) for row in rows if row[3] == LISTEN}
        held = []
        for descriptor in sorted(os.listdir(proc / "fd"), key=int):
            with suppress(FileNotFoundError):
                held.append(os.readlink(proc / "fd" / descriptor))
        return [listening[socket] for socket in held if socket in listening]

    @property
    def port(self):
        return self.ports[0]

    def output(self):
        """Its stdout and stderr so far."""
        return self.log.read_text(errors="replace")


@contextmanager
def serve(program, *args, listeners=1, **options):
    """Runs a server under `hack/cluster world`, and yields it once it listens on that many TCP ports.

    `program` is an executable, a .py file, or Python source of several lines. It may bind port 0 and leave the test to
    read `port` or `ports`. `options` go to Popen.
    """
    program = str(program)
    if "\n" in program:
        argv = [sys.executable, "-u", "-c", program]
    else:
        argv = [sys.executable, "-u", program] if program.endswith(".py") else [program]
    with tempfile.NamedTemporaryFile() as log:
        command = [HACK, "world", *argv, *map(str, args)]
        process = subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=log, stderr=log, **options)
        server = Server(process, Path(log.name))

        def listens():
            if process.poll() is not None:
                raise RuntimeError(f"the server exited with {process.returncode}: {server.output()}")
            return len(server.ports) >= listeners

        try:
            eventually(listens)
            yield server
        finally:
            process.kill()
            process.wait()
