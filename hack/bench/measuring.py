"""What every section needs: clocks, the Rust driver, a tenant, and a quiet machine."""

import json
import os
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from statistics import median
from typing import Any

from harness import SYSTEM, Box, Tenant, eventually, get, run
from harness.parts import Container, await_gateway, await_parts

# The program in driver/, which `in-cluster` puts on the path.
DRIVER = "thimble-bench"
PARTS = ("operator", "gateway", "egress")
# Room for every section, so that no quota or CPU limit is what gets measured.
TEMPLATE = {"resources": {"cpu": "2"}, "requests": {"cpu": "1m"}, "idleTimeout": "1d"}
QUOTA = {"sessions": 20000}
SETTLE_SECONDS = 20

Pod = dict[str, Any]


def p99(times: list[float]) -> float:
    return sorted(times)[len(times) * 99 // 100]


def timed(work: Callable[[], object]) -> float:
    """In milliseconds."""
    began = time.perf_counter()
    work()
    return (time.perf_counter() - began) * 1000


def median_time(work: Callable[[], object], count: int) -> float:
    return median(timed(work) for _ in range(count))


def in_turns(rounds: int, *measures: Callable[[], float]) -> list[float]:
    """The median of each measure. They take turns, so that a change in the host's load affects them alike."""
    by_round = [[measure() for measure in measures] for _ in range(rounds)]
    return [median(figures) for figures in zip(*by_round, strict=True)]


def environment(tenant: Tenant) -> dict[str, str]:
    return os.environ | {"THIMBLE_TOKEN": tenant.keys["agent"]}


def drive(tenant: Tenant, *arguments: object) -> Any:
    """Runs the driver as the tenant's agent, and returns the JSON value that it prints."""
    return json.loads(run(DRIVER, *arguments, env=environment(tenant), timeout=3600).stdout)


def idle_seconds() -> float:
    """The time that all cores together have been idle since boot."""
    ticks = int(Path("/proc/stat").read_text().split()[4])
    return ticks / os.sysconf("SC_CLK_TCK")


def settle(within: float = SETTLE_SECONDS) -> None:
    """Waits for the machine to be 70% idle, which it is not while a pod starts or ends. Gives up in silence."""
    deadline = time.monotonic() + within
    period = 0.25
    cores = os.cpu_count() or 1
    while time.monotonic() < deadline:
        before = idle_seconds()
        time.sleep(period)
        if idle_seconds() - before >= 0.7 * period * cores:
            return


def process_status(pid: object) -> dict[str, int]:
    """The numeric fields of /proc/PID/status. Sizes are in KiB."""
    lines = (line.split() for line in Path(f"/proc/{pid}/status").read_text().splitlines())
    return {words[0].rstrip(":"): int(words[1]) for words in lines if len(words) > 1 and words[1].isdigit()}


def main_pid(pod: Pod) -> int:
    """The first process of a part or a sandbox. The pod is read again, as its status may not name its container yet."""
    name = pod["metadata"]["name"]
    namespace = pod["metadata"]["namespace"]
    return eventually(lambda: Container.find(get("pod", name, namespace=namespace)), every=0.5).pid


def resident_mib(pod: Pod) -> float:
    return process_status(main_pid(pod))["VmRSS"] / 1024


def pod_name(tenant: Tenant, box: Box) -> str:
    return tenant.pod_of(box.session.name)["metadata"]["name"]


def await_install() -> None:
    """Waits until nothing is left of the install before this one.

    Helm returns while the old parts are still ending. An old operator that still leads would give new sandboxes its own
    commit's daemon, and replacing the default template's warm pods would load the machine.
    """
    await_parts()
    gateway = get("deployment", "thimble-gateway", namespace=SYSTEM)
    image = gateway["spec"]["template"]["spec"]["containers"][0]["image"]

    def assert_current(pods: list[Pod]) -> None:
        for pod in pods:
            name = pod["metadata"]["name"]
            containers = pod["spec"]["containers"] + pod["spec"].get("initContainers", [])
            assert "deletionTimestamp" not in pod["metadata"], f"{name} is still ending"
            assert any(container["image"] == image for container in containers), f"{name} does not use {image}"
            assert pod["status"]["phase"] == "Running", f"{name} has not started"

    def only_current_pods_are_left() -> bool:
        assert_current(get("pods", selector=f"app.kubernetes.io/component in ({','.join(PARTS)})", namespace=SYSTEM))
        warm_pods = get("pods", selector="thimble.dev/template=default,!thimble.dev/session")
        assert_current(warm_pods)
        return bool(warm_pods)

    # The parts have a grace period of 120 seconds.
    eventually(only_current_pods_are_left, within=150, every=0.5)
    await_gateway()


@contextmanager
def new_tenant(policy: Any = "coding", template: dict[str, Any] | None = None) -> Iterator[Tenant]:
    """A tenant with a template of its own. At the end, waits until its pods are gone."""
    tenant = Tenant(policy, TEMPLATE | (template or {}), quota=QUOTA)
    try:
        yield tenant
    finally:
        tenant.delete()
        eventually(lambda: not get("pods", selector=f"thimble.dev/template={tenant.id}"), within=600, every=1)
