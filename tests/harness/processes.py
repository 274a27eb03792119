"""Commands as a caller follows them, and containers as the node sees them."""

import hashlib
import os
import queue
import threading
from contextlib import contextmanager, suppress
from pathlib import Path

import grpc

from harness.api import Api, Box
from harness.cluster import SYSTEM, eventually, get

MIB = 1 << 20


def sha256(data):
    return hashlib.sha256(data).hexdigest()


def fields(message, *names):
    return {name: getattr(message, name) for name in names}


def python(box, source, **options):
    """The output of a Python program that must succeed."""
    result = box.Exec(argv=["python3", "-S", "-c", source], **options)
    assert result.exit_code == 0, result
    return result.stdout.decode()


def exists(box, path):
    return box.Exec(argv=["test", "-e", path]).exit_code == 0


def sleepers(box):
    """The argument of each `sleep` that runs in the sandbox, sorted."""
    lines = box.sh(r"for p in /proc/[0-9]*; do tr '\0' ' ' < $p/cmdline; echo; done 2>/dev/null").splitlines()
    return sorted(line.split()[1] for line in lines if line.startswith("sleep "))


def plateau(measure):
    """The value at which a count stops growing."""
    seen = []

    def has_stopped():
        seen.append(measure())
        return seen[-5:] == [seen[-1]] * 5

    eventually(has_stopped, within=30, every=0.3)
    return seen[-1]


def sub_agent(box, policy):
    """The same sandbox, for an agent that is also held to this policy."""

    def narrowed():
        # The gateway may not have seen the policy yet.
        with suppress(grpc.RpcError):
            view = Box(Api(box.IssueToken(agent="sub", restrict=[policy]).token), box.thread, box.session)
            return view.Stat(path=".") and view

    return eventually(narrowed)


class Events:
    """Gathers a stream of ProcessEvent, and checks that each piece of output starts where the last one ended."""

    def __init__(self, call, stdout_offset=0, stderr_offset=0):
        self.call = call
        self.offsets = {"stdout": stdout_offset, "stderr": stderr_offset}
        self.stdout, self.stderr, self.result = bytearray(), bytearray(), None
        first = next(call)
        assert first.WhichOneof("event") == "started"
        self.id = first.started.id

    def step(self):
        event = next(self.call)
        kind = event.WhichOneof("event")
        if kind == "result":
            self.result = event.result
            assert list(self.call) == []
            return
        output = getattr(event, kind)
        assert output.offset == self.offsets[kind]
        self.offsets[kind] += len(output.data)
        getattr(self, kind).extend(output.data)

    def until(self, text):
        while text not in self.stdout:
            assert self.result is None, f"ended without {text!r}: {self.stdout!r} {self.stderr!r} {self.result}"
            self.step()
        return self

    def finish(self):
        while self.result is None:
            self.step()
        return self


@contextmanager
def interaction(box, **request):
    """Yields the events of an Interact call, and a function that sends it a Control."""
    messages = queue.SimpleQueue()
    messages.put({"start": {"thread": box.thread, **request}})
    call = box.api.Interact(iter(messages.get, None), deadline=60)
    try:
        yield Events(call), lambda **control: messages.put({"control": control})
    finally:
        messages.put(None)
        call.cancel()


class Container:
    """The first process of one of a pod's containers."""

    def __init__(self, pod, name):
        (status,) = (status for status in pod["status"]["containerStatuses"] if status["name"] == name)
        identity = status["containerID"].split("//")[1]
        for path in Path("/proc").glob("[0-9]*"):
            with suppress(OSError):
                if identity in (path / "cgroup").read_text() and self._status(path)["NSpid"][-1] == "1":
                    self.path = path
                    return
        raise AssertionError(f"container {name} of {pod['metadata']['name']} does not run")

    @classmethod
    def daemon(cls, tenant, box):
        return cls(tenant.pod_of(box.session.name), "sandbox")

    @classmethod
    def gateway(cls):
        def find():
            (pod,) = gateway_pods()
            return cls(pod, pod["spec"]["containers"][0]["name"])

        return eventually(find, every=0.5)

    @staticmethod
    def _status(path):
        return {name: value.split() for name, _, value in (line.partition(":") for line in (path / "status").open())}

    def memory(self):
        """Bytes of its own: not those of the program, or of the files that it reads."""
        return int(self._status(self.path)["RssAnon"][0]) << 10

    def signal(self, number):
        os.kill(int(self.path.name), number)


def gateway_pods():
    pods = get("pods", namespace=SYSTEM)
    ours = (pod for pod in pods if pod["metadata"]["name"].startswith("thimble-gateway-"))
    return [pod for pod in ours if "deletionTimestamp" not in pod["metadata"]]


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
    assert (max(*samples, container.memory()) - samples[0]) / MIB < mebibytes


def flat_gateway():
    """The bound leaves room for the other tests that use the gateway meanwhile."""
    return flat_memory(Container.gateway(), 128)
