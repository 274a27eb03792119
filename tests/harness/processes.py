"""Commands as a caller follows them."""

import queue
from contextlib import contextmanager

# Forks until it may not, prints how many processes it has with itself, and waits.
FORKER = """
import os, signal
processes = 1
try:
    while processes < 200:
        if os.fork() == 0: signal.pause()
        processes += 1
except BlockingIOError: pass
print(processes, flush=True)
signal.pause()
"""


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
