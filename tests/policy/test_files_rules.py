"""The policy's file rules hold for where a path really leads."""

from collections import Counter

import grpc
import pytest

from harness import Refused, eventually, outcome, refused, unique
from harness.files import download_tree, names, read, upload, upload_tree
from harness.processes import Events
from thimble.v1.files_pb2 import FILE_KIND_UNSPECIFIED

# These tests are denied often enough to open the breaker.
PATIENT = {"breaker": {"denials": 10_000}}
WORKSPACE_ONLY = {
    "default": "allow",
    "shell": "analyze",
    "files": [{"verdict": "allow", "operations": ["read", "write", "delete"], "paths": ["/workspace/**"]}],
    "limits": PATIENT,
}
OUTSIDE = {"secret": b"classified\n"}

SWAPPER = """
import ctypes, os, time
exchange = lambda a, b: ctypes.CDLL(None).renameat2(-100, a, -100, b, 2)
print("swapping", flush=True)
while exchange(b"dir", b"dir-link") == 0: time.sleep(0.0001)
"""


@pytest.fixture
def tenant(new_tenant):
    return new_tenant({"extends": "open", "limits": PATIENT})


@pytest.fixture
def views(tenant, box):
    """One sandbox, as an agent that may do anything sees it, and as one that is held to the workspace does."""
    upload_tree(box, OUTSIDE, "/tmp/outside")
    return box, box.held_to(tenant.set_policy(WORKSPACE_ONLY, unique("workspace")))


def assert_every_call_is_refused(box, folder):
    path = f"{folder}/secret"
    patch = b"--- a/secret\n+++ b/secret\n@@ -1 +1 @@\n-classified\n+changed\n"
    calls = {
        "stat": lambda: box.Stat(path=path),
        "stat of nothing": lambda: box.Stat(path=f"{folder}/missing"),
        "list": lambda: box.List(path=folder),
        "read": lambda: box.Read(path=path),
        "download": lambda: read(box, path),
        "write": lambda: box.Write(path=path),
        "append": lambda: upload(box, path, b"more", append=True),
        "create": lambda: box.Write(path=f"{folder}/new/file"),
        "edit": lambda: box.Edit(path=path, old_text=b"classified"),
        "patch": lambda: box.ApplyPatch(directory=folder, patch=patch),
        "glob": lambda: box.Glob(path=folder, pattern="*"),
        "grep": lambda: box.Grep(path=folder, pattern="classified"),
        "mkdir": lambda: box.MakeDirectory(path=f"{folder}/new"),
        "move out": lambda: box.Move(source="mine", destination=f"{folder}/new"),
        "move in": lambda: box.Move(source=path, destination="stolen"),
        "chmod": lambda: box.Chmod(path=path, mode=0),
        "delete": lambda: box.Delete(path=path),
        "tar in": lambda: upload_tree(box, {"new": b""}, folder),
        "tar out": lambda: download_tree(box, folder),
    }
    assert {name: outcome(call) for name, call in calls.items()} == dict.fromkeys(calls, "POLICY_DENIED"), folder


def reply_or_reason(call):
    try:
        return call()
    except grpc.RpcError as error:
        return Refused.of(error).reason


def test_paths_that_are_spelled_outside_are_refused(views):
    free, held = views
    held.Write(path="mine")
    for folder in ("../tmp/outside", "/workspace/a/../../tmp/outside", "/workspace-old", "../workspace-old"):
        assert_every_call_is_refused(held, folder)
    assert download_tree(free, "/tmp/outside") == OUTSIDE
    # These are closed whatever the policy allows.
    for path in ("/proc/1/environ", "/proc/self/root/etc/passwd", "/.thimble/state/kept/requests"):
        with refused("POLICY_DENIED"):
            free.Read(path=path)


def test_links_that_leave_the_allowed_paths_are_refused_at_any_depth(views):
    free, held = views
    free.sh("""
        touch mine; mkdir -p a/b/c; ln -s /tmp/outside absolute; ln -s ../../../../tmp/outside a/b/c/relative
        ln -s a/b hop; ln -s hop/c/relative chain; ln -s /tmp/outside/secret file; ln -s /tmp/outside/new dangling
    """)
    for folder in ("absolute", "a/b/c/relative", "chain", "absolute/../outside"):
        assert_every_call_is_refused(held, folder)
    for call in (lambda: held.Read(path="file"), lambda: held.Write(path="file"), lambda: held.Write(path="dangling")):
        assert outcome(call) == "POLICY_DENIED"

    assert list(held.Grep(pattern="classified").matches) == []
    assert [match.path for match in held.Glob(pattern="**").matches] == ["/workspace/mine"]
    assert held.Stat(path="file", no_follow=True).info.target_kind == FILE_KIND_UNSPECIFIED
    assert [name for name, content in download_tree(held).items() if isinstance(content, bytes)] == ["mine"]
    held.Delete(path="a", recursive=True)
    assert download_tree(free, "/tmp/outside") == OUTSIDE


def test_links_that_stay_inside_work(views):
    free, held = views
    free.sh("mkdir -p real/deep; ln -s real/deep relative; ln -s /workspace/real absolute; ln -s real/deep/f file")
    held.Write(path="relative/f", content=b"one")
    held.Edit(path="absolute/deep/f", old_text=b"one", new_text=b"two")
    held.Write(path="file", content=b" three", append=True)
    assert (read(held, "relative/../deep/f"), names(held, "absolute")) == (b"two three", ["deep"])
    held.Write(path="file", content=b"through")
    assert (held.Stat(path="file").real_path, read(held, "real/deep/f")) == ("/workspace/real/deep/f", b"through")

    free.sh("ln -s loop loop")
    with refused("INVALID_ARGUMENT"):
        held.Read(path="loop", deadline=20)


def test_a_link_swapped_in_during_the_call_is_never_followed(views):
    free, held = views
    free.sh("mkdir dir; echo harmless > dir/secret; ln -s /tmp/outside dir-link")
    swapper = Events(free.ExecStream(argv=["python3", "-c", SWAPPER])).until(b"swapping")
    seen = Counter()

    def race():
        for _ in range(10):
            seen[reply_or_reason(lambda: held.Read(path="dir/secret").content)] += 1
            seen[reply_or_reason(lambda: held.Write(path="dir/written", content=b"x").size)] += 1
        return seen.total() >= 400 and {b"harmless\n", 1, "POLICY_DENIED"} <= set(seen)

    eventually(race, every=0)
    assert free.ListProcesses().processes[-1].running
    swapper.call.cancel()
    assert set(seen) - {"INTERRUPTED"} == {b"harmless\n", 1, "POLICY_DENIED"}
    assert download_tree(free, "/tmp/outside") == OUTSIDE


def test_tar_entries_that_escape_are_refused(box):
    box.sh("mkdir -p into /tmp/outside; ln -s /tmp/outside into/existing")
    for entries in (
        {"../escaped": b""},
        {"a/../../escaped": b""},
        {"/tmp/outside/escaped": b""},
        {"existing/escaped": b""},
        {"absolute": "/tmp/outside", "absolute/escaped": b""},
        {"up": "..", "up/escaped": b""},
    ):
        with refused("POLICY_DENIED"):
            upload_tree(box, entries, "into")
    assert box.sh("find /workspace /tmp -name escaped") == ""
