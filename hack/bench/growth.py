"""Whether each other feature's time grows no faster than its work."""

import hashlib
import json
import os
import shutil
import tempfile
import time
from collections.abc import Callable, Iterator
from datetime import UTC, datetime
from functools import partial
from pathlib import Path

from harness import Box, Tenant, eventually
from harness.install import STATE
from measuring import Row, new_tenant, settle, typical
from transfers import write_tree

FACTOR = 10
Feature = Callable[[Box, int], Callable[[], object]]


def edit(box: Box, scale: int) -> Callable[[], object]:
    box.Write(path="/tmp/text", content=b"a line of text\n" * 20000 * scale + b"the end\n")
    return lambda: box.Edit(path="/tmp/text", old_text=b"the end", new_text=b"the end.")


def diff(box: Box, _: int) -> Callable[[], object]:
    box.Mark()
    script = "import pathlib\nfor path in pathlib.Path().rglob('*0.txt'): path.open('a').write('more')"
    box.Write(path="change.py", content=script.encode())
    box.sh("python change.py")
    return lambda: list(box.Diff())


FEATURES: dict[str, Feature] = {
    "A script of 100 commands": lambda box, scale: lambda: box.sh("echo a b c >/dev/null; " * 100 * scale + "true"),
    "10 MB of streamed output": lambda box, scale: (
        lambda: list(box.ExecStream(command=f"head -c {scale}0000000 /dev/zero"))
    ),
    "400 kB of stdin": lambda box, scale: lambda: box.sh("wc -c", stdin=bytes(400000 * scale)),
    "Glob over 500 files": lambda box, _: lambda: box.Glob(pattern="**/*7.txt"),
    "Edit of 300 kB": edit,
    "A command's changes, among 500 files": lambda box, _: lambda: box.sh("date +%N >stamp", report_changes=True),
    "Diff of 50 changed files": diff,
    "Snapshot of 5 MB in 500 files": lambda box, _: box.TakeSnapshot,
    "Restore of that": lambda box, _: partial(box.RestoreSnapshot, id=box.TakeSnapshot().id),
}


def measure() -> Iterator[Row]:
    with new_tenant() as tenant, tempfile.TemporaryDirectory() as scratch:
        boxes = {scale: tenant.open() for scale in (1, FACTOR)}
        for scale, box in boxes.items():
            tenant.cli("cp", write_tree(Path(scratch) / str(scale), 500 * scale, 10000), f"{box.thread}:tree")
        settle()
        for name, prepare in FEATURES.items():
            small, large = (typical(prepare(box, scale), 5) for scale, box in boxes.items())
            yield Row(f"{name}, times {FACTOR}", large, "ms", small, "times 1", at_most=FACTOR * 1.2)
        tenant.admin.PurgeTenant()


def add_records(days: Path, tenant: Tenant, threads: range) -> None:
    """Writes 1,000 records for each thread, in the stored format but unsigned, which listing does not check."""
    now = time.time()
    for number in threads:
        thread, moment = f"thread-{number}", datetime.fromtimestamp(now - number % 30 * 86400, UTC)
        hashed = hashlib.sha256(len(thread).to_bytes(8, "little") + thread.encode()).hexdigest()[:24]
        folder, micros = days / moment.strftime("%Y-%m-%d") / hashed, int(moment.timestamp() * 1e6)
        record = {
            "time": moment.isoformat(),
            "kind": "command",
            "tenant": tenant.id,
            "thread": thread,
            "command": "pytest -q",
        }
        line = json.dumps(record | {"writer": "w", "previous": "", "previousDay": ""})[:-1]
        folder.mkdir(parents=True)
        for first in range(1, 1000, 50):
            lines = "".join(f'{line}, "seq": {seq}}}\n' for seq in range(first, first + 50))
            (folder / f"{micros - 1}-{micros + 1}-w-{first}-{first}.jsonl").write_text(lines)


def measure_audit() -> Iterator[Row]:
    with new_tenant() as tenant:
        tenant.open()
        (days,) = eventually(lambda: list(STATE.glob(f"volumes/*/store/v1/tenants/{tenant.id}/audit/days")))

        def list_thread() -> None:
            assert len(tenant.auditor.ListRecords(thread="thread-7", page_size=1000).records) == 1000

        times = []
        for threads in (range(100), range(100, 1000)):
            add_records(days, tenant, threads)
            os.sync()
            settle()
            times.append(typical(list_thread, 50))
        shutil.rmtree(days)
        yield Row("One thread's 1,000 audit records, of a million", times[1], "ms", times[0], "of 100,000", at_most=1.2)
