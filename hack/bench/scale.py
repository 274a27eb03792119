"""Many sessions: real ones on this node, and simulated ones against the real API server."""

import os
import subprocess
import time
from collections.abc import Iterator

from harness import SYSTEM, Tenant, eventually, kubectl
from harness.parts import metric, parts
from harness.tenant import resource
from measuring import DRIVER, Row, drive, median, new_tenant, pid_in, settle, status_of, timed
from opens import warm_opens

SIZES = [int(size) for size in os.environ.get("BENCH_SESSIONS", "1000,10000").split(",")]
# No scheduler has this name, so the driver can play their kubelet. They have no daemon to ask about idleness.
SIMULATED = {
    "image": "simulated.test/none:1",
    "warm": 0,
    "idleTimeout": "7d",
    "workspace": {"checkpointInterval": "7d"},
    "podTemplate": {"spec": {"schedulerName": "simulated"}},
}


def measure_real() -> Iterator[Row]:
    with new_tenant() as tenant:
        box = tenant.open()
        settle()
        alone = median(drive(tenant, "exec", box.thread, "echo hi", 1000))
        burst = drive(tenant, "burst", "real", tenant.id, 149)
        yield Row("149 cold opens of real sandboxes at once", burst["millis"] / 1000, "s")
        yield Row("errors among them", len(burst["errors"]), "", at_most=0)
        settle()
        crowded = median(drive(tenant, "exec", box.thread, "echo hi", 1000))
        yield Row("`Exec` among 150 real sandboxes, p50", crowded, "ms", alone, "alone")


def latencies(tenant: Tenant, thread: str) -> tuple[float, float]:
    tenant.await_warm()
    settle()
    return median(drive(tenant, "exec", thread, "echo hi", 2000)), median(warm_opens(tenant, 15))


def measure_simulated() -> Iterator[Row]:
    with new_tenant(template={"warm": 4}) as tenant:
        name = f"{tenant.id}-simulated"
        tenant.apply(resource("SandboxTemplate", name, SIMULATED))
        tenant.set_spec(templates=[tenant.id, name])
        with subprocess.Popen([DRIVER, "simulate", name]) as kubelet:
            try:
                yield from grow(tenant, name)
            finally:
                kubelet.kill()


def grow(tenant: Tenant, template: str) -> Iterator[Row]:
    box, count = tenant.open(), 0

    def populate(size: int) -> None:
        nonlocal count
        drive(tenant, "populate", tenant.id, template, count, size)
        count = size
        eventually(lambda: metric("operator", 'thimble_sessions{phase="Ready"}') > size, within=3600, every=2)
        settle(within=120)

    populate(9)
    few = latencies(tenant, box.thread)
    for size in SIZES:
        populate(size)
        many, at = latencies(tenant, box.thread), f"at {size:,} simulated sessions"
        for work, now, before in zip(("`Exec`", "A warm open"), many, few, strict=True):
            yield Row(f"{work} on a real pod {at}, p50", now, "ms", before, "at 10", at_most=1.2)
        for part in ("operator", "gateway", "egress"):
            resident = max(status_of(pid_in(pod))["VmRSS"] for pod in parts(part)) / 1024
            yield Row(f"The {part} {at}, resident", resident, "MiB", at_most=None if part == "egress" else 250)

    def writes() -> float:
        return sum(metric(part, "thimble_api_writes_total") for part in ("operator", "gateway", "egress"))

    # The gateway saves the last commands' usage within 35 seconds.
    time.sleep(35)
    before = writes()
    time.sleep(20)
    yield Row(f"API writes in 20 idle seconds {at}, the lease apart", writes() - before, "", at_most=0)
    burst = drive(tenant, "burst", "burst", template, 300)
    yield Row(
        f"Errors in a burst of 300 opens {at}, which took {burst['millis'] / 1000:.0f} s",
        len(burst["errors"]),
        "",
        at_most=0,
    )
    settle(within=60)

    def restart() -> None:
        kubectl("delete", "pods", "-l", "app.kubernetes.io/component=operator", namespace=SYSTEM)
        tenant.open()

    yield Row(f"From deleting both operators to a warm open {at}", timed(restart) / 1000, "s", at_most=15)
