"""Moving and searching files."""

import random
import string
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

from harness import eventually, get, kubectl
from measuring import Row, drive, in_turns, median, new_tenant, settle, timed
from opens import warm_opens


def write_tree(folder: Path, files: int, size: int) -> Path:
    """Lines of random words, in directories of 100 files. One file in 500 has the word that is searched for."""
    seeded = random.Random(files)
    words = ["".join(seeded.choices(string.ascii_lowercase, k=seeded.randint(2, 10))) for _ in range(5000)]
    text = "\n".join(" ".join(seeded.choices(words, k=10)) for _ in range(30000))
    for number in range(files):
        path, start = folder / str(number // 100) / f"{number}.txt", seeded.randrange(len(text) - size)
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text[start : start + size] + ("" if number % 500 else "\nthe_needle\n"))
    return folder


def measure() -> Iterator[Row]:
    with new_tenant(template={"warm": 2}) as tenant, tempfile.TemporaryDirectory() as scratch:
        box, local = tenant.open(), Path(scratch)
        pod = tenant.pod_of(box.session.name)["metadata"]["name"]
        (local / "large").write_bytes(random.Random(1).randbytes(1 << 20) * 256)
        small = write_tree(local / "small", 5000, 2000)
        settle()

        def compare(work: str, source: str, destination: str, at_most: float) -> Row:
            def copy(program: Callable[..., object], sandbox: str) -> float:
                # Left to pile up, copies would have the kernel writing back and finding fresh memory.
                kubectl("exec", pod, "--", "rm", "-rf", "/tmp/copy")
                (local / "copy").unlink(missing_ok=True)
                return timed(lambda: program("cp", source.format(sandbox), destination.format(sandbox)))

            ours, theirs = in_turns(5, lambda: copy(tenant.cli, box.thread), lambda: copy(kubectl, pod))
            return Row(work, ours, "ms", theirs, "`kubectl cp`", at_most=at_most)

        kubectl("cp", local / "large", f"{pod}:/tmp/large")
        yield compare("A 256 MiB file, in", f"{local}/large", "{}:/tmp/copy", 1 / 3)
        yield compare("A 256 MiB file, out", "{}:/tmp/large", f"{local}/copy", 1 / 3)
        yield compare("5,000 files of 2 kB, in", str(small), "{}:/tmp/copy", 1 / 2)
        box.CloseSession()

        box = tenant.open()
        tenant.cli("cp", write_tree(local / "tree", 10000, 20000), f"{box.thread}:tree")
        settle()
        ripgrep = median(box.Exec(argv=["rg", "-F", "the_needle", "."]).duration_seconds * 1000 for _ in range(9))
        ours = median(drive(tenant, "grep", box.thread, "the_needle", 10))
        yield Row("Grep over 200 MB in 10,000 files", ours, "ms", ripgrep, "ripgrep in the pod", at_most=1.5)
        box.CloseSession()

        box = tenant.open()
        tenant.cli("cp", write_tree(local / "workspace", 2000, 50000), f"{box.thread}:tree")
        box.sh("tar -cf /tmp/all.tar . && mkdir /tmp/0 /tmp/1 /tmp/2")
        settle()
        unpack = median(box.Exec(command=f"tar -xf /tmp/all.tar -C /tmp/{n}").duration_seconds * 1000 for n in range(3))
        resumes = []
        for _ in range(5):
            box.UpdateSession(suspend=True)
            eventually(lambda: not get("pods", selector=f"thimble.dev/session={box.session.name}"), every=0.5)
            tenant.await_warm()
            settle()
            resumes.append(timed(lambda: box.sh("echo hi")))
        beyond_open = median(resumes) - median(warm_opens(tenant, 3))
        yield Row(
            "Resume of 100 MB in 2,000 files, less a warm open",
            beyond_open,
            "ms",
            unpack,
            "`tar -x` in the pod",
            at_most=1.5,
        )
