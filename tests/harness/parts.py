"""Thimble's own parts, and containers as the node sees them."""

import os
import signal
import ssl
import threading
import urllib.request
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from harness.cluster import SYSTEM, eventually, get, kubectl, run
from harness.objects import condition
from harness.values import MIB

ALL = "operator,gateway,egress"


def parts(component=ALL, ready=False):
    """The pods that are not being deleted, and with `ready` only those that serve."""
    pods = get("pods", selector=f"app.kubernetes.io/component in ({component})", namespace=SYSTEM)
    staying = [pod for pod in pods if "deletionTimestamp" not in pod["metadata"]]
    return [pod for pod in staying if not ready or condition(pod)["status"] == "True"]


def leader():
    holder = get("lease", "thimble-operator", namespace=SYSTEM)["spec"].get("holderIdentity")
    return next((pod for pod in parts("operator", ready=True) if pod["metadata"]["name"] == holder), None)


def containers():
    """Changes when any of Thimble's parts is restarted."""
    return {status["containerID"] for pod in parts(ready=True) for status in pod["status"]["containerStatuses"]}


def await_parts():
    # The kubelet waits up to five minutes to restart a container that was killed often.
    kubectl("rollout", "status", "deployment", "--timeout=330s", namespace=SYSTEM, timeout=340)
    eventually(leader, every=0.5)


def await_gateway():
    eventually(lambda: run("thimble", "sessions", check=False).returncode == 0, within=120, every=0.5)


def logs(component=ALL):
    return "".join(kubectl("logs", pod["metadata"]["name"], namespace=SYSTEM).stdout for pod in parts(component))


def scrape(pod):
    with urllib.request.urlopen(f"http://{pod['status']['podIP']}:9090/metrics", timeout=30) as reply:
        return reply.read().decode()


def metric(component, series):
    """The sum over a part's replicas of a series, such as `name{label="value"}`."""
    samples = [line.rpartition(" ") for pod in parts(component) for line in scrape(pod).splitlines()]
    return sum(float(value) for name, _, value in samples if name == series)


def served_certificate(address):
    host, port = address.rsplit(":", 1)
    return ssl.get_server_certificate((host, int(port)), timeout=10)


@dataclass
class Container:
    """The first process of a part's container, or a sandbox's daemon."""

    pid: int

    @classmethod
    def find(cls, pod):
        """None if the container that the pod's status names does not run."""
        statuses = {status["name"]: status for status in pod["status"].get("containerStatuses", [])}
        identity = statuses.get("sandbox", statuses.get("thimble", {})).get("containerID", "").partition("//")[2]
        for folder in Path("/proc").glob("[0-9]*") if identity else []:
            with suppress(OSError):
                found = cls(int(folder.name))
                if identity in (folder / "cgroup").read_text() and found._status()["NSpid"][-1] == "1":
                    return found
        return None

    @classmethod
    def daemon(cls, tenant, box):
        return eventually(lambda: cls.find(tenant.pod_of(box.session.name)), every=0.5)

    @classmethod
    def gateway(cls):
        return eventually(lambda: len(pods := parts("gateway")) == 1 and cls.find(pods[0]), every=0.5)

    @property
    def path(self):
        return Path(f"/proc/{self.pid}")

    def _status(self):
        lines = (self.path / "status").read_text().splitlines()
        return {name: value.split() for name, _, value in (line.partition(":") for line in lines)}

    def memory(self):
        """Bytes of its own: not those of the program, or of the files that it reads."""
        return int(self._status()["RssAnon"][0]) << 10

    def open_files(self):
        """As its own container names them."""
        return run("find", self.path / "fd", "-type", "l", "-printf", "%l\\n", check=False).stdout.splitlines()

    def staged_bytes(self):
        """How much of its uploads a daemon has written. None if one ended while this looked."""
        with suppress(FileNotFoundError):
            held = (self.path / "fd").iterdir()
            return sum(file.stat().st_size for file in held if os.readlink(file).startswith("/workspace/"))

    def signal(self, number):
        os.kill(self.pid, number)


def kill_gateway(container):
    """Only for tests marked `alone`. Returns once Kubernetes has started it again."""
    container.signal(signal.SIGKILL)
    eventually(lambda: not container.path.exists())
    await_gateway()


@contextmanager
def flat_memory(container, mebibytes):
    """Fails if the process grows by that much at any time in the block."""
    samples, done = [container.memory()], threading.Event()

    def sample():
        while not done.wait(0.05):
            samples.append(container.memory())

    sampler = threading.Thread(target=sample)
    sampler.start()
    try:
        yield
    finally:
        done.set()
        sampler.join()
    growth = (max(*samples, container.memory()) - samples[0]) / MIB
    assert growth < mebibytes, f"it grew by {growth:.0f} MiB, and may by {mebibytes}"


def flat_gateway():
    """The bound leaves room for the other tests that use the gateway meanwhile, and for their checkpoints."""
    return flat_memory(Container.gateway(), 256)
