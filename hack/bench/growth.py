"""Whether a call's time grows no faster than the size of its job."""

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
from measuring import median_time, new_tenant, settle
from rows import Row
from transfers import write_tree

FACTOR = 10
Call = Callable[[], object]


def long_script(box: Box, scale: int) -> Call:
    return lambda: box.sh("echo a b c >/dev/null; " * 100 * scale + "true")


def streamed_output(box: Box, scale: int) -> Call:
    return lambda: list(box.ExecStream(command=f"head -c {10_000_000 * scale} /dev/zero"))


def large_stdin(box: Box, scale: int) -> Call:
    return lambda: box.sh("wc -c", stdin=bytes(400_000 * scale))


def glob(box: Box, _scale: int) -> Call:
    return lambda: box.Glob(pattern="**/*7.txt")


def edit(box: Box, scale: int) -> Call:
    box.Write(path="/tmp/text", content=b"a line of text\n" * 20000 * scale + b"the end\n")
    return lambda: box.Edit(path="/tmp/text", old_text=b"the end", new_text=b"the end.")


def reported_changes(box: Box, _scale: int) -> Call:
    return lambda: box.sh("date +%N >stamp", report_changes=True)


def diff(box: Box, _scale: int) -> Call:
    box.Mark()
    script = "import pathlib\nfor path in pathlib.Path().rglob('*0.txt'): path.open('a').write('more')"
    box.Write(path="change.py", content=script.encode())
    box.sh("python change.py")
    return lambda: list(box.Diff())


def snapshot(box: Box, _scale: int) -> Call:
    return box.TakeSnapshot


def restore(box: Box, _scale: int) -> Call:
    return partial(box.RestoreSnapshot, id=box.TakeSnapshot().id)


# Each function prepares a job and returns the call to time. The sandbox already holds 500 files times the scale.
JOBS: dict[str, Callable[[Box, int], Call]] = {
    "A script of 100 commands": long_script,
    "10 MB of streamed output": streamed_output,
    "400 kB of stdin": large_stdin,
    "Glob over 500 files": glob,
    "Edit of 300 kB": edit,
    "A command's changes, among 500 files": reported_changes,
    "Diff of 50 changed files": diff,
    "Snapshot of 5 MB in 500 files": snapshot,
    "Restore of that snapshot": restore,
}


def measure() -> Iterator[Row]:
    with new_tenant() as tenant, tempfile.TemporaryDirectory() as scratch:
        boxes = {scale: tenant.open() for scale in (1, FACTOR)}
        for scale, box in boxes.items():
            tree = write_tree(Path(scratch) / str(scale), files=500 * scale, size=10000)
            tenant.cli("cp", tree, f"{box.thread}:tree")
        settle()
        for name, prepare in JOBS.items():
            small = median_time(prepare(boxes[1], 1), 5)
            large = median_time(prepare(boxes[FACTOR], FACTOR), 5)
            yield Row(f"{name}, times {FACTOR}", large, "ms", small, "times 1", at_most=FACTOR * 1.2)
        tenant.admin.PurgeTenant()


def add_records(days: Path, tenant: Tenant, threads: range) -> None:
    """Writes 1,000 records for each thread, in the stored format but unsigned, which listing does not check."""
    now = time.time()
    for number in threads:
        thread = f"thread-{number}"
        days_ago = number % 30
        moment = datetime.fromtimestamp(now - days_ago * 86400, UTC)
        micros = int(moment.timestamp() * 1e6)
        hashed = hashlib.sha256(len(thread).to_bytes(8, "little") + thread.encode()).hexdigest()[:24]
        folder = days / moment.strftime("%Y-%m-%d") / hashed
        record = {
            "time": moment.isoformat(),
            "kind": "command",
            "tenant": tenant.id,
            "thread": thread,
            "command": "pytest -q",
            "writer": "w",
            "previous": "",
            "previousDay": "",
        }
        # Encoding a million records one by one is slow, so each line is this with its own number and closing brace.
        line_start = json.dumps(record).removesuffix("}")
        folder.mkdir(parents=True)
        for first in range(1, 1000, 50):
            lines = "".join(f'{line_start}, "seq": {seq}}}\n' for seq in range(first, first + 50))
            (folder / f"{micros - 1}-{micros + 1}-w-{first}-{first}.jsonl").write_text(lines)


def measure_audit() -> Iterator[Row]:
    with new_tenant() as tenant:
        tenant.open()
        (days,) = eventually(lambda: list(STATE.glob(f"volumes/*/store/v1/tenants/{tenant.id}/audit/days")))

        def list_thread() -> None:
            assert len(tenant.auditor.ListRecords(thread="thread-7", page_size=1000).records) == 1000

        def time_after_adding(threads: range) -> float:
            add_records(days, tenant, threads)
            os.sync()
            settle()
            return median_time(list_thread, 50)

        small = time_after_adding(range(100))
        large = time_after_adding(range(100, 1000))
        shutil.rmtree(days)
        yield Row("One thread's 1,000 audit records, of a million", large, "ms", small, "of 100,000", at_most=1.2)
