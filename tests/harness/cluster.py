"""Programs, Kubernetes objects and waiting."""

import json
import secrets
import subprocess
import time
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
HACK = str(ROOT / "hack" / "cluster")
SYSTEM = "thimble-system"
SANDBOXES = "thimble-sandboxes"


def unique(prefix):
    return f"{prefix}-{secrets.token_hex(4)}"


def run(*argv, check=True, text=True, timeout=300, **options):
    options.setdefault("stdin", None if "input" in options else subprocess.DEVNULL)
    done = subprocess.run([*map(str, argv)], capture_output=True, text=text, timeout=timeout, check=False, **options)
    assert not check or done.returncode == 0, f"{argv} exited with {done.returncode}: {done.stderr}"
    return done


def kubectl(*args, namespace=SANDBOXES, **options):
    return run("kubectl", "-n", namespace, *args, **options)


def apply(*objects, **options):
    items = {"apiVersion": "v1", "kind": "List", "items": objects}
    return kubectl("apply", "-f", "-", input=json.dumps(items), **options)


def get(kind, name=None, *, selector="", namespace=SANDBOXES):
    """One object or None, if a name is given, and otherwise a list."""
    target = [name, "--ignore-not-found"] if name else ["-l", selector]
    text = kubectl("get", kind, *target, "-o", "json", namespace=namespace).stdout
    found = json.loads(text) if text else None
    return found if name else found["items"]


def eventually(probe, within=60, every=0.1):
    """Returns the first true value of `probe`. A failed assertion in it counts as false until time is up."""
    deadline = time.monotonic() + within
    while True:
        is_last = time.monotonic() > deadline
        try:
            value = probe()
            assert value, f"{getattr(probe, '__name__', probe)} was still {value!r} after {within} s"
            return value
        except AssertionError:
            if is_last:
                raise
        time.sleep(every)


def plateau(measure):
    """The value at which a count stops growing."""
    seen = []

    def has_stopped():
        seen.append(measure())
        return seen[-5:] == [seen[-1]] * 5

    eventually(has_stopped, within=30, every=0.3)
    return seen[-1]
