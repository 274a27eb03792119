"""Rows of the table, and what every section needs to fill them."""

import json
import os
import statistics
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from harness import Tenant, eventually, get, run
from harness.parts import Container

DRIVER = os.environ["BENCH_DRIVER"]
median = statistics.median
# Room for every section, so that no quota or CPU limit is what gets measured.
TEMPLATE = {"resources": {"cpu": "2"}, "requests": {"cpu": "1m"}, "idleTimeout": "1d"}


@dataclass
class Row:
    work: str
    value: float
    unit: str
    baseline: float | None = None
    baseline_name: str = ""
    # The target is for the ratio to the baseline, for the difference if `over` is set, or else for the value.
    at_most: float | None = None
    at_least: float | None = None
    over: bool = False

    @property
    def result(self) -> float:
        if self.baseline is None:
            return self.value
        return self.value - self.baseline if self.over else self.value / self.baseline

    @property
    def met(self) -> bool | None:
        if self.at_most is not None:
            return self.result <= self.at_most
        return None if self.at_least is None else self.result >= self.at_least

    def __str__(self) -> str:
        def amount(number: float, unit: str = self.unit) -> str:
            return f"{number:,.0f} {unit}".strip() if abs(number) >= 100 else f"{number:.3g} {unit}".strip()

        unit = "x" if self.baseline is not None and not self.over else self.unit
        bounds = (("at most", self.at_most), ("at least", self.at_least))
        target = "".join(f"{word} {amount(bound, unit)}" for word, bound in bounds if bound is not None)
        compared = (
            ("", "")
            if self.baseline is None
            else (f"{amount(self.baseline)}, {self.baseline_name}", amount(self.result, unit))
        )
        met = {True: "yes", False: "no", None: ""}[self.met]
        return f"| {' | '.join((self.work, amount(self.value), *compared, target, met))} |"


def p99(times: list[float]) -> float:
    return sorted(times)[min(len(times) - 1, len(times) * 99 // 100)]


def timed(work: Callable[[], object]) -> float:
    began = time.perf_counter()
    work()
    return (time.perf_counter() - began) * 1000


def typical(work: Callable[[], object], count: int) -> float:
    return median(timed(work) for _ in range(count))


def in_turns(rounds: int, *measures: Callable[[], float]) -> list[float]:
    """The median of each. Taken in turns, so that a slow spell of the machine falls on all."""
    taken = [[measure() for measure in measures] for _ in range(rounds)]
    return [median(figures) for figures in zip(*taken, strict=True)]


def environment(tenant: Tenant) -> dict[str, str]:
    return os.environ | {"THIMBLE_TOKEN": tenant.keys["agent"]}


def drive(tenant: Tenant, *arguments: object) -> Any:
    return json.loads(run(DRIVER, *arguments, env=environment(tenant), timeout=3600).stdout)


def settle(within: float = 20) -> None:
    """Waits for the machine to be mostly idle, as it is not while a pod starts or ends."""
    deadline = time.monotonic() + within

    def idle_ticks() -> int:
        return int(Path("/proc/stat").read_text().split()[4])

    while time.monotonic() < deadline:
        before = idle_ticks()
        time.sleep(0.25)
        if idle_ticks() - before >= 0.7 * 25 * (os.cpu_count() or 1):
            return


def status_of(pid: object) -> dict[str, int]:
    rows = (line.split() for line in Path(f"/proc/{pid}/status").read_text().splitlines())
    return {row[0].rstrip(":"): int(row[1]) for row in rows if len(row) > 1 and row[1].isdigit()}


def pid_in(pod: dict[str, Any]) -> int:
    """The pod is read again, as its status may not have named its container yet."""
    name, namespace = pod["metadata"]["name"], pod["metadata"]["namespace"]
    return eventually(lambda: Container.find(get("pod", name, namespace=namespace)), every=0.5).pid


@contextmanager
def new_tenant(policy: Any = "coding", template: dict[str, Any] | None = None, **spec: Any) -> Iterator[Tenant]:
    tenant = Tenant(policy, TEMPLATE | (template or {}), **({"quota": {"sessions": 20000}} | spec))
    try:
        yield tenant
    finally:
        tenant.delete()
        eventually(lambda: not get("pods", selector=f"thimble.dev/template={tenant.id}"), within=600, every=1)
