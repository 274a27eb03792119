"""Web sites in `world`, and ways to reach for them from a sandbox."""

import json
import shlex
import zipfile
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from harness import install, world
from harness.cluster import SANDBOXES, run
from harness.node import taking_turns

ADDRESSES = {
    "packages.test": world.PACKAGES,
    "files.packages.test": world.PACKAGES,
    "api.test": world.API,
    "shared-ip.test": world.API,
    "other.test": world.OTHER,
    "intranet.test": world.INTRANET,
}
WITHOUT_PROXY = "unset HTTP_PROXY HTTPS_PROXY NO_PROXY http_proxy https_proxy no_proxy; "
NO_RULE = "no egress rule allows it"
# Exit codes of curl.
UNRESOLVED, NO_ROUTE, TLS_REFUSED, TUNNEL_REFUSED = 6, 7, 35, 56
CA = "/tmp/test-ca.crt"
# The daemon cannot read a process that is not dumpable, and so leaves its connections to the NetworkPolicy alone.
PROBE = """
import ctypes, socket, sys
from concurrent.futures import ThreadPoolExecutor

assert ctypes.CDLL(None).prctl(4, 0, 0, 0, 0) == 0

def connects(target):
    try:
        socket.create_connection(target.split(":"), timeout=2).close()
        return target
    except OSError:
        return ""

print(*ThreadPoolExecutor(32).map(connects, sys.argv[1:]))
"""


@dataclass
class Site:
    """Answers for every name of `world`. It says hello unless it has the file; /acme/ needs a password."""

    server: world.Server
    folder: Path
    http: int
    https: int

    def rule(self, *hosts, **conditions):
        return {"hosts": hosts, "ports": [self.http, self.https], **conditions}

    def url(self, host, path="/", scheme="https"):
        return f"{scheme}://{host}:{getattr(self, scheme)}{path}"

    def requests(self, event="request"):
        entries = [json.loads(line) for line in self.server.output().splitlines() if line.startswith("{")]
        return [entry for entry in entries if entry["event"] == event]

    def hosts(self):
        """Those that were asked for anything."""
        return {request["headers"]["host"].split(":")[0] for request in self.requests()}

    def file(self, path):
        file = self.folder / "www" / path
        file.parent.mkdir(parents=True, exist_ok=True)
        return file

    def require(self, authorization):
        (self.folder / "authorization").write_text(authorization)

    def add_repository(self, path):
        """It has one commit, whose message is `first`."""
        git = ("git", "-C", self.file(path), "-c", "user.name=test", "-c", "user.email=test@example.com")
        run("git", "init", "--bare", "--initial-branch=main", self.file(path))
        tree = run(*git, "mktree", input="").stdout.strip()
        run(*git, "update-ref", "refs/heads/main", run(*git, "commit-tree", "-m", "first", tree).stdout.strip())
        return self.file(path)

    def add_package(self, index, files_url):
        """The package `greeting`, whose module has `TEXT`."""
        wheel = "greeting-1.0-py3-none-any.whl"
        self.file(f"{index}/greeting/index.html").write_text(f'<a href="{files_url}/{wheel}">{wheel}</a>')
        with zipfile.ZipFile(self.file(wheel), "w") as archive:
            archive.writestr("greeting.py", "TEXT = 'installed'")
            archive.writestr("greeting-1.0.dist-info/METADATA", "Metadata-Version: 2.1\nName: greeting\nVersion: 1.0\n")
            archive.writestr("greeting-1.0.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\n")
            archive.writestr("greeting-1.0.dist-info/RECORD", "")


@contextmanager
def serving(folder, ports=(0, 0), names=ADDRESSES):
    """`names` are those of its certificate."""
    folder.mkdir(exist_ok=True)
    install.certificate(folder, *(f"DNS:{name}" for name in names))
    program = Path(__file__).with_name("web_server.py")
    with world.serve(program, folder, *ports, json.dumps(ADDRESSES), listeners=2) as server:
        yield Site(server, folder, *server.ports)


@contextmanager
def serving_on_web_ports(folder):
    """Tests take turns at ports 80 and 443."""
    with taking_turns("web-ports"), serving(folder, (80, 443)) as site:
        yield site


def trusting(box):
    """Gives the sandbox the sites' CA, at `CA`, for the hosts whose TLS the proxy passes on unread."""
    box.Write(path=CA, content=install.CA.read_bytes())
    return box


def curl(box, *args, proxy=True):
    """What curl printed, or its exit code if it failed."""
    command = shlex.join(["curl", "-sS", "--max-time", "30", *args])
    result = box.Exec(command=command if proxy else WITHOUT_PROXY + command)
    return result.exit_code or result.stdout.decode()


def reachable(box, *targets):
    """Those of the HOST:PORT targets that take a direct connection."""
    result = box.Exec(argv=["python3", "-c", PROBE, *targets])
    assert result.exit_code == 0, result
    return result.stdout.decode().split()


def blocked(hosts):
    return {(host.host, host.port): host.reason for host in hosts}


def secret(name, **values):
    metadata = {"name": name, "namespace": SANDBOXES}
    return {"apiVersion": "v1", "kind": "Secret", "metadata": metadata, "stringData": values}
