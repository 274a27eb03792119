"""Many sessions: real ones on this node, and simulated ones against the real API server."""

import os
import subprocess
import time
from collections.abc import Iterator
from statistics import median

from commands import command_times
from harness import SYSTEM, Tenant, eventually, kubectl
from harness.parts import metric, parts
from harness.tenant import resource
from measuring import DRIVER, PARTS, drive, new_tenant, resident_mib, settle, timed
from opens import time_opens
from rows import Row

SIZES = [int(size) for size in os.environ.get("BENCH_SESSIONS", "1000,10000").split(",")]
# No scheduler has the name given here, so these pods reach no node and the driver can play their kubelet. They have no
# daemon, so the timers that would make the operator call one are set beyond the length of the run.
SIMULATED_TEMPLATE = {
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
        alone = median(command_times(tenant, box.thread, 1000))
        burst = drive(tenant, "burst", "real", tenant.id, 149)
        yield Row("149 cold opens of real sandboxes at once", burst["millis"] / 1000, "s")
        yield Row("Errors among those opens", len(burst["errors"]), "", at_most=0)
        settle()
        crowded = median(command_times(tenant, box.thread, 1000))
        yield Row("`Exec` among 150 real sandboxes, p50", crowded, "ms", alone, "alone")


def measure_simulated() -> Iterator[Row]:
    with new_tenant(template={"warm": 4}) as tenant:
        template = f"{tenant.id}-simulated"
        tenant.apply(resource("SandboxTemplate", template, SIMULATED_TEMPLATE))
        tenant.set_spec(templates=[tenant.id, template])
        with subprocess.Popen([DRIVER, "simulate", template]) as kubelet:
            try:
                yield from measure_each_size(tenant, template)
                yield from measure_largest_size(tenant, template)
            finally:
                kubelet.kill()


def add_simulated_sessions(tenant: Tenant, template: str, existing: int, wanted: int) -> None:
    drive(tenant, "populate", tenant.id, template, existing, wanted)
    # One real session is ready too.
    eventually(lambda: metric("operator", 'thimble_sessions{phase="Ready"}') > wanted, within=3600, every=2)
    settle(within=120)


def latencies(tenant: Tenant, thread: str) -> dict[str, float]:
    tenant.await_warm()
    settle()
    return {
        "`Exec`": median(command_times(tenant, thread, 2000)),
        "A warm open": median(time_opens(tenant, 15)),
    }


def measure_each_size(tenant: Tenant, template: str) -> Iterator[Row]:
    box = tenant.open()
    existing = 9
    add_simulated_sessions(tenant, template, 0, existing)
    at_ten = latencies(tenant, box.thread)
    for size in SIZES:
        add_simulated_sessions(tenant, template, existing, size)
        existing = size
        at_size = f"at {size:,} simulated sessions"
        for work, latency in latencies(tenant, box.thread).items():
            yield Row(f"{work} on a real pod {at_size}, p50", latency, "ms", at_ten[work], "at 10", at_most=1.2)
        for part in PARTS:
            resident = max(resident_mib(pod) for pod in parts(part))
            name = "proxy" if part == "egress" else part
            target = None if part == "egress" else 250
            yield Row(f"The {name}'s memory {at_size}", resident, "MiB", at_most=target)


def api_writes() -> float:
    return sum(metric(part, "thimble_api_writes_total") for part in PARTS)


def measure_largest_size(tenant: Tenant, template: str) -> Iterator[Row]:
    at_size = f"at {SIZES[-1]:,} simulated sessions"
    # The gateway saves the last commands' usage within 35 seconds.
    time.sleep(35)
    before = api_writes()
    time.sleep(20)
    writes = api_writes() - before
    yield Row(f"API writes in 20 idle seconds {at_size}, not counting the operators' lease", writes, "", at_most=0)

    burst = drive(tenant, "burst", "burst", template, 300)
    yield Row(f"A burst of 300 opens {at_size}", burst["millis"] / 1000, "s")
    yield Row("Errors in that burst", len(burst["errors"]), "", at_most=0)
    settle(within=60)

    def restart() -> None:
        kubectl("delete", "pods", "-l", "app.kubernetes.io/component=operator", namespace=SYSTEM)
        tenant.open()

    yield Row(f"From deleting both operators to a warm open {at_size}", timed(restart) / 1000, "s", at_most=15)
