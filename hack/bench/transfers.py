"""Moving and searching files."""

import random
import string
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from statistics import median

from harness import Box, Tenant, eventually, get, kubectl
from measuring import SETTLE_SECONDS, drive, in_turns, new_tenant, pod_name, settle, timed
from opens import POOL_SIZE, time_opens
from rows import Row

NEEDLE = "the_needle"


def write_tree(folder: Path, files: int, size: int) -> Path:
    """Lines of random words, in directories of 100 files. One file in 500 also has `NEEDLE`."""
    seeded = random.Random(files)
    words = ["".join(seeded.choices(string.ascii_lowercase, k=seeded.randint(2, 10))) for _ in range(5000)]
    text = "\n".join(" ".join(seeded.choices(words, k=10)) for _ in range(30000))
    for number in range(files):
        start = seeded.randrange(len(text) - size)
        content = text[start : start + size]
        if number % 500 == 0:
            content += f"\n{NEEDLE}\n"
        path = folder / str(number // 100) / f"{number}.txt"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(content)
    return folder


def write_large_file(path: Path, mebibytes: int) -> Path:
    path.write_bytes(random.Random(1).randbytes(1 << 20) * mebibytes)
    return path


def time_resume(tenant: Tenant, box: Box, settle_seconds: float = SETTLE_SECONDS) -> float:
    """Suspends the session, and times the command that resumes it on a warm pod."""
    box.UpdateSession(suspend=True)
    eventually(lambda: not get("pods", selector=f"thimble.dev/session={box.session.name}"), every=0.5)
    tenant.await_warm()
    settle(within=settle_seconds)
    return timed(lambda: box.sh("echo hi"))


def measure_copies(tenant: Tenant, scratch: Path) -> Iterator[Row]:
    box = tenant.open()
    pod = pod_name(tenant, box)
    large = write_large_file(scratch / "large", mebibytes=256)
    small = write_tree(scratch / "small", files=5000, size=2000)
    settle()

    def compare(work: str, source: str, destination: str, at_most: float) -> Row:
        """In the two paths, `{}` stands for the sandbox, which each program names in its own way."""

        def copy(program: Callable[..., object], sandbox: str) -> float:
            # If earlier copies were kept, the kernel would be writing them to disk and allocating memory for this one.
            kubectl("exec", pod, "--", "rm", "-rf", "/tmp/copy")
            (scratch / "copy").unlink(missing_ok=True)
            return timed(lambda: program("cp", source.format(sandbox), destination.format(sandbox)))

        thimble_cp, kubectl_cp = in_turns(5, lambda: copy(tenant.cli, box.thread), lambda: copy(kubectl, pod))
        return Row(work, thimble_cp, "ms", kubectl_cp, "`kubectl cp`", at_most=at_most)

    kubectl("cp", large, f"{pod}:/tmp/large")
    yield compare("A 256 MiB file, in", str(large), "{}:/tmp/copy", at_most=1 / 3)
    yield compare("A 256 MiB file, out", "{}:/tmp/large", f"{scratch}/copy", at_most=1 / 3)
    yield compare("5,000 files of 2 kB, in", str(small), "{}:/tmp/copy", at_most=1 / 2)
    box.CloseSession()


def measure_grep(tenant: Tenant, scratch: Path) -> Iterator[Row]:
    box = tenant.open()
    tenant.cli("cp", write_tree(scratch / "tree", files=10000, size=20000), f"{box.thread}:tree")
    settle()
    ripgrep = median(box.Exec(argv=["rg", "-F", NEEDLE, "."]).duration_seconds * 1000 for _ in range(9))
    grep = median(drive(tenant, "grep", box.thread, NEEDLE, 10))
    yield Row("Grep over 200 MB in 10,000 files", grep, "ms", ripgrep, "ripgrep in the pod", at_most=1.5)
    box.CloseSession()


def measure_resume(tenant: Tenant, scratch: Path) -> Iterator[Row]:
    box = tenant.open()
    tenant.cli("cp", write_tree(scratch / "workspace", files=2000, size=50000), f"{box.thread}:tree")
    box.sh("tar -cf /tmp/all.tar . && mkdir /tmp/0 /tmp/1 /tmp/2")
    settle()
    untar = median(box.Exec(command=f"tar -xf /tmp/all.tar -C /tmp/{n}").duration_seconds * 1000 for n in range(3))
    resume = median(time_resume(tenant, box) for _ in range(5))
    warm_open = median(time_opens(tenant, 3))
    work = "Resume of 100 MB in 2,000 files, less a warm open"
    yield Row(work, resume - warm_open, "ms", untar, "`tar -x` in the pod", at_most=1.5)


def measure() -> Iterator[Row]:
    with new_tenant(template={"warm": POOL_SIZE}) as tenant, tempfile.TemporaryDirectory() as scratch:
        yield from measure_copies(tenant, Path(scratch))
        yield from measure_grep(tenant, Path(scratch))
        yield from measure_resume(tenant, Path(scratch))
