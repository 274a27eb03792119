"""Saving, restoring and undoing a real project's files."""

import math
import os
import shutil
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from statistics import median

from harness import ROOT, Box, Tenant, kubectl, run
from harness.history import checkpoint, stored_bytes, stored_sizes
from harness.parts import Container
from measuring import in_turns, new_tenant, pod_name, settle, timed
from opens import POOL_SIZE, SETTLE_SECONDS, new_thread
from rows import Row
from transfers import time_resume

ROUNDS = 3
FORKS = 10
# Every project has some of the first three sources: node_modules, a virtualenv and a .git.
PROJECT_SOURCES = 3
EXEC_SECONDS = 12
ROOMY = {"resources": {"cpu": "2", "disk": "20Gi"}, "warm": POOL_SIZE}
# With history off, the only saves are the snapshots that are timed.
NO_HISTORY = {"workspace": {"history": False}}
# The program is the host's, since the testbed's image has none.
TAR_ZSTD = "tar -c . | /tmp/zstd -1 -q > /tmp/all.tar.zst"
UNTAR_ZSTD = "/tmp/zstd -d -q < /tmp/all.tar.zst | tar -x -C /tmp/out"


def sources() -> Iterator[Path]:
    """Real trees that any checkout has after `make bench`. The later ones serve only to reach a large count."""
    yield ROOT / "sdk/typescript/node_modules"
    yield (ROOT / ".venv").resolve()
    yield Path(run("git", "-C", ROOT, "rev-parse", "--path-format=absolute", "--git-common-dir").stdout.strip())
    yield Path(os.environ.get("CARGO_HOME", Path.home() / ".cargo")) / "registry/src"
    yield from (Path("/usr/include"), Path("/usr/share"), Path("/usr/lib"))


def write_project(path: Path, count: int) -> Path:
    """A tar of that many files: the same share of each source, from its start."""
    lists: list[list[str]] = []
    for source in sources():
        if len(lists) < PROJECT_SOURCES or sum(map(len, lists)) < count:
            lists.append(sorted(run("find", source, "-type", "f", "-size", "-50M").stdout.splitlines()))
    share = count / sum(map(len, lists))
    files = [name for names in lists for name in names[: math.ceil(len(names) * share)]][:count]
    run("tar", "-cf", path, "--hard-dereference", "--verbatim-files-from", "-T", "-", input="\n".join(files))
    return path


def quiet() -> None:
    """Otherwise the kernel would be writing earlier files to disk during the measure."""
    os.sync()
    settle()


def time_command(box: Box, command: str) -> float:
    quiet()
    return timed(lambda: box.sh(command))


def time_save(box: Box) -> float:
    quiet()
    return timed(box.TakeSnapshot)


@contextmanager
def sandbox_with(project: Path) -> Iterator[tuple[Tenant, Box]]:
    """In a new tenant, which has nothing stored yet. Its store is emptied at the end."""
    with new_tenant("open", ROOMY | NO_HISTORY) as tenant:
        box = tenant.open()
        with project.open("rb") as tar:
            kubectl("exec", "-i", pod_name(tenant, box), "--", "tar", "-x", stdin=tar)
        kubectl("cp", shutil.which("zstd"), f"{pod_name(tenant, box)}:/tmp/zstd")
        box.sh("seq 40 > notes.py")
        yield tenant, box
        tenant.admin.PurgeTenant()


def measure_first_saves(project: Path, size: str) -> Iterator[Row]:
    saves, tars, stored, tarred = [], [], 0, 0
    for _ in range(ROUNDS):
        with sandbox_with(project) as (tenant, box):
            tars.append(time_command(box, TAR_ZSTD))
            saves.append(time_save(box))
            stored, tarred = stored_bytes(tenant), int(box.sh("stat -c %s /tmp/all.tar.zst"))
    yield Row(f"The first save of {size}", median(saves), "ms", median(tars), "`tar -c` to `zstd -1`", at_most=1)
    yield Row(f"What it stores, of {size}", stored / 1e6, "MB", tarred / 1e6, "`tar -c` to `zstd -1`", at_most=1.2)


def measure_later_saves(tenant: Tenant, box: Box, size: str) -> Iterator[Row]:
    edited = box.sh("find . -name '*.py' -size +4k | sort").splitlines()
    box.sh("head -c 100000000 /dev/urandom > log")
    box.TakeSnapshot()
    changes = {
        "a one-line change": lambda number: ["sed", "-i", "2s/^/# /", edited[len(edited) * number // 5]],
        "an append to a 100 MB file": lambda _: ["sh", "-c", "echo more >> log"],
    }
    for what, command in changes.items():
        times, sizes = [], []
        for number in range(5):
            assert box.Exec(argv=command(number)).exit_code == 0
            before = stored_sizes(tenant, "packs", "sessions")
            times.append(time_save(box))
            sizes.append(sum(n for name, n in stored_sizes(tenant, "packs", "sessions").items() if name not in before))
        yield Row(f"A save after {what}, of {size}", median(times), "ms", at_most=600)
        yield Row(f"The most that it stores, after {what}, of {size}", max(sizes) / 1e6, "MB", at_most=1)
    box.sh("rm log")


def measure_resumes(tenant: Tenant, box: Box, size: str) -> Iterator[Row]:
    def untar() -> float:
        other.sh("rm -rf /tmp/out; mkdir /tmp/out")
        return time_command(other, UNTAR_ZSTD)

    def resume() -> float:
        quiet()
        return time_resume(tenant, box)

    def warm_open() -> float:
        with new_thread(tenant, SETTLE_SECONDS) as thread:
            return timed(lambda: tenant.open(thread).sh("echo hi"))

    other = tenant.open(snapshot=box.TakeSnapshot().id)
    kubectl("cp", shutil.which("zstd"), f"{pod_name(tenant, other)}:/tmp/zstd")
    other.sh(TAR_ZSTD)
    resumed, untarred = in_turns(ROUNDS, resume, untar)
    other.CloseSession()
    resumed -= median(warm_open() for _ in range(ROUNDS))
    yield Row(f"Resume of {size}, less a warm open", resumed, "ms", untarred, "`zstd -d` to `tar -x`", at_most=1.2)


def measure_forks(tenant: Tenant, box: Box, size: str) -> Iterator[Row]:
    snapshot = box.TakeSnapshot()
    before = stored_bytes(tenant)
    for number in range(FORKS):
        fork = tenant.open(snapshot=snapshot.id)
        fork.sh(f"echo {number} >> notes.py")
        fork.UpdateSession(suspend=True)
    in_all = snapshot.bytes + stored_bytes(tenant) - before
    work = f"Ten forks of {size}, each changed and suspended, with their snapshot"
    yield Row(work, in_all / 1e6, "MB", snapshot.bytes / 1e6, "one copy", at_most=1.1)


def measure_history(tenant: Tenant, box: Box, size: str) -> Iterator[Row]:
    def set_history(is_on: bool) -> None:
        tenant.set_template(workspace={"history": is_on})
        settle()

    def time_commands(is_history_on: bool) -> float:
        """The mean, since the few commands that meet a checkpoint would not move a median."""
        set_history(is_history_on)
        times, end = [], time.monotonic() + EXEC_SECONDS
        while time.monotonic() < end:
            times.append(timed(lambda: box.sh("echo hi >> notes.py")))
        return sum(times) / len(times)

    def time_undo() -> float:
        box.sh("echo undone >> notes.py")
        checkpoint(box)
        quiet()
        return timed(box.Undo)

    set_history(True)
    checkpoint(box)
    before = stored_sizes(tenant)
    box.sh("ls -R > /dev/null")
    checkpoint(box)
    stored = sum(n for name, n in stored_sizes(tenant).items() if name not in before)
    yield Row(f"What a save stores with nothing changed, of {size}", stored, "bytes", at_most=0)
    yield Row(f"Undo of a small change, of {size}", median(time_undo() for _ in range(5)), "ms", at_most=1000)
    on, off = in_turns(ROUNDS, lambda: time_commands(True), lambda: time_commands(False))
    yield Row(f"`Exec` that changes one of {size}, mean", on, "ms", off, "with history off", at_most=1.1)


def measure_large_file() -> Iterator[Row]:
    with new_tenant("open", ROOMY | NO_HISTORY) as tenant:
        box = tenant.open()
        box.sh("head -c 5000000000 /dev/urandom > large", timeout_seconds=600)
        parts = {"daemon": Container.daemon(tenant, box), "gateway": Container.gateway()}
        before = {name: part.memory() for name, part in parts.items()}
        peak = dict(before)
        saving = box.TakeSnapshot(future=True, deadline=900)
        while not saving.done():
            peak = {name: max(peak[name], part.memory()) for name, part in parts.items()}
            time.sleep(0.05)
        saving.result()
        tenant.admin.PurgeTenant()
    for name in parts:
        yield Row(f"The {name}'s growth while it saves a 5 GB file", (peak[name] - before[name]) / 2**20, "MiB")


def measure() -> Iterator[Row]:
    """BENCH_FILES holds the sizes of the projects."""
    for count in map(int, os.environ.get("BENCH_FILES", "10000,100000").split(",")):
        with tempfile.TemporaryDirectory() as scratch:
            project = write_project(Path(scratch) / "project.tar", count)
            size = f"{count:,} files"
            yield Row(f"The size of {size}, as tar", project.stat().st_size / 1e6, "MB")
            yield from measure_first_saves(project, size)
            with sandbox_with(project) as (tenant, box):
                for section in (measure_later_saves, measure_resumes, measure_history, measure_forks):
                    yield from section(tenant, box, size)
    yield from measure_large_file()
