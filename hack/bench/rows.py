"""One measured figure, and how it is printed."""

from dataclasses import dataclass


def table_line(*cells: str) -> str:
    return f"| {' | '.join(cells)} |"


def table_header(*titles: str) -> str:
    return table_line(*titles) + "\n" + "|---" * len(titles) + "|"


def amount(number: float, unit: str) -> str:
    digits = f"{number:,.0f}" if abs(number) >= 100 else f"{number:.3g}"
    return f"{digits} {unit}".strip()


HEADER = table_header("Work", "Thimble", "Baseline", "Result", "Target", "Met")


@dataclass
class Row:
    # A comparison of two commits pairs rows by this, so it must not contain anything that was measured.
    work: str
    value: float
    unit: str
    # The same work without Thimble, or at a smaller size.
    baseline: float | None = None
    baseline_name: str = ""
    # The target, which is for `result`.
    at_most: float | None = None
    at_least: float | None = None
    by_difference: bool = False

    @property
    def result(self) -> float:
        """The ratio to the baseline, or the difference from it. With no baseline, the value itself."""
        if self.baseline is None:
            return self.value
        if self.by_difference:
            return self.value - self.baseline
        return self.value / self.baseline

    @property
    def result_unit(self) -> str:
        return self.unit if self.baseline is None or self.by_difference else "x"

    @property
    def met(self) -> bool | None:
        if self.at_most is not None:
            return self.result <= self.at_most
        if self.at_least is not None:
            return self.result >= self.at_least
        return None

    @property
    def target(self) -> str:
        if self.at_most is not None:
            return f"at most {amount(self.at_most, self.result_unit)}"
        if self.at_least is not None:
            return f"at least {amount(self.at_least, self.result_unit)}"
        return ""

    def __str__(self) -> str:
        baseline = ""
        result = ""
        if self.baseline is not None:
            baseline = f"{amount(self.baseline, self.unit)}, {self.baseline_name}"
            result = amount(self.result, self.result_unit)
        met = {True: "yes", False: "no", None: ""}[self.met]
        return table_line(self.work, amount(self.value, self.unit), baseline, result, self.target, met)
