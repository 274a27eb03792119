"""Short forms of the main sections, which make up one turn in a comparison of two commits.

The shorter a turn, the likelier that both sides of a round meet the same host. So these use less data than the full
sections, share one tenant, and skip the baselines: the other commit is the baseline.
"""

import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from statistics import median

from commands import command_rate, command_times, copy_driver, drive_in_pod, open_many
from harness import Box, Tenant, kubectl
from measuring import drive, median_time, new_tenant, p99, pod_name, resident_mib, settle, timed
from opens import POOL_SIZE, time_opens
from rows import Row
from transfers import NEEDLE, time_resume, write_large_file, write_tree

# A host that stays busy would otherwise make each wait for quiet last its full 20 seconds.
SETTLE_SECONDS = 3
WARM_UP_COMMANDS = 300


def warmed_up(repeats: int, measure: Callable[[], float]) -> float:
    """The median of several measurements, after one that is not counted."""
    measure()
    return median(measure() for _ in range(repeats))


def measure_commands(tenant: Tenant, box: Box, _scratch: Path) -> Iterator[Row]:
    pod = pod_name(tenant, box)
    copy_driver(pod)
    spawns = drive_in_pod(pod, "spawn", 300)
    yield Row("Control: a bare spawn, which uses neither commit", median(spawns), "ms")

    times = command_times(tenant, box.thread, 1000)
    yield Row("`Exec` of `echo hi`, p50", median(times), "ms")
    yield Row("`Exec` of `echo hi`, p99", p99(times), "ms")
    yield Row("The daemon's memory after those commands", resident_mib(tenant.pod_of(box.session.name)), "MiB")

    def stream() -> float:
        return timed(lambda: list(box.ExecStream(command="head -c 10000000 /dev/zero")))

    yield Row("10 MB of streamed output", warmed_up(7, stream), "ms")

    threads = open_many(tenant, 4)
    settle(within=SETTLE_SECONDS)
    rate = warmed_up(3, lambda: command_rate(tenant, threads, seconds=1))
    yield Row("Commands a second, over 4 sessions", rate, "/s")


def measure_transfers(tenant: Tenant, box: Box, scratch: Path) -> Iterator[Row]:
    calls: dict[str, Callable[[], object]] = {
        "`Write` of 4 kB, p50": lambda: box.Write(path="note.txt", content=b"x" * 4000),
        "`Read` of 4 kB, p50": lambda: box.Read(path="note.txt"),
    }
    for work, call in calls.items():
        yield Row(work, median_time(call, 200), "ms")

    pod = pod_name(tenant, box)
    large = write_large_file(scratch / "large", mebibytes=64)
    small = write_tree(scratch / "small", files=2000, size=2000)
    tenant.cli("cp", large, f"{box.thread}:/tmp/large")

    def copy_in(source: Path) -> float:
        # Not through Thimble, whose `coding` policy would ask for approval.
        kubectl("exec", pod, "--", "rm", "-rf", "/workspace/copy")
        return timed(lambda: tenant.cli("cp", source, f"{box.thread}:copy"))

    def copy_out() -> float:
        (scratch / "copy").unlink(missing_ok=True)
        return timed(lambda: tenant.cli("cp", f"{box.thread}:/tmp/large", scratch / "copy"))

    yield Row("A 64 MiB file, in", warmed_up(3, lambda: copy_in(large)), "ms")
    yield Row("A 64 MiB file, out", warmed_up(3, copy_out), "ms")
    yield Row("2,000 files of 2 kB, in", warmed_up(3, lambda: copy_in(small)), "ms")
    # The last of those copies is still in the workspace.
    yield Row("Grep over 4 MB in 2,000 files", median(drive(tenant, "grep", box.thread, NEEDLE, 20)), "ms")


def measure_opens(tenant: Tenant, _box: Box, scratch: Path) -> Iterator[Row]:
    yield Row("Cold `OpenSession` to first output", median(time_opens(tenant, 2, SETTLE_SECONDS)), "ms")

    box = tenant.open()
    tenant.set_template(warm=POOL_SIZE)
    tenant.cli("cp", write_tree(scratch / "workspace", files=500, size=40000), f"{box.thread}:tree")
    yield Row("Resume of 20 MB in 500 files, on a warm pod", time_resume(tenant, box, SETTLE_SECONDS), "ms")
    yield Row("Warm `OpenSession` to first output", median(time_opens(tenant, 3, SETTLE_SECONDS)), "ms")


# They run in this order. `opens` is last because it gives the shared tenant warm pods.
SHORT_SECTIONS = {
    "commands": measure_commands,
    "transfers": measure_transfers,
    "opens": measure_opens,
}


def measure(names: list[str]) -> Iterator[Row]:
    with new_tenant() as tenant, tempfile.TemporaryDirectory() as scratch:
        # The parts have just started. This open and these commands fill their caches and make their connections.
        box = tenant.open()
        command_times(tenant, box.thread, WARM_UP_COMMANDS)
        for name, section in SHORT_SECTIONS.items():
            if name in names:
                settle(within=SETTLE_SECONDS)
                yield from section(tenant, box, Path(scratch))
