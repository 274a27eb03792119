"""Compares two commits that are measured in turns. Nothing here touches a cluster or a clock.

A round is one turn of each side, and gives each row one ratio. A change in the host's speed that lasts the round
cancels out of that ratio; a shorter one spoils it. The ratios are therefore summarised by their median and the sign
test's interval, which assume only that rounds are independent, and nothing about the shape of the noise.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum
from statistics import median

from rows import Row, amount, table_header, table_line

CONFIDENCE = 0.95
# With five rounds, even the range from the lowest ratio to the highest has a confidence of only 94%.
FEWEST_ROUNDS = 6
TIME_UNITS = ("ms", "s")


class Side(Enum):
    BASE = "base"
    CHECKOUT = "checkout"


def schedule(rounds: int) -> list[tuple[Side, Side]]:
    """A B, B A, A B..., so that a steady drift favours each side as often. The checkout is left installed."""
    orders = [(Side.BASE, Side.CHECKOUT), (Side.CHECKOUT, Side.BASE)]
    return [orders[rounds_after % 2] for rounds_after in reversed(range(rounds))]


def confidence(rounds: int, dropped: int) -> float:
    """The chance that the ratios span the true median once the `dropped` lowest and highest are left out."""
    ways_to_miss_below = sum(math.comb(rounds, count) for count in range(dropped + 1))
    return 1 - 2 * ways_to_miss_below / 2**rounds


@dataclass(frozen=True)
class Interval:
    low: float
    high: float
    confidence: float


def median_interval(ratios: list[float]) -> Interval:
    """The narrowest interval for the median that reaches `CONFIDENCE`, or the whole range if none does."""
    dropped = 0
    while confidence(len(ratios), dropped + 1) >= CONFIDENCE:
        dropped += 1
    ordered = sorted(ratios)
    return Interval(ordered[dropped], ordered[-1 - dropped], confidence(len(ratios), dropped))


def ratio_of(checkout: float, base: float) -> float:
    """Counts, such as that of errors, are often zero."""
    if checkout == base:
        return 1
    return checkout / base if base else math.inf


@dataclass(frozen=True)
class Comparison:
    """One row, with each side's figure for each round."""

    work: str
    unit: str
    base: list[float]
    checkout: list[float]

    @property
    def ratios(self) -> list[float]:
        return [ratio_of(checkout, base) for checkout, base in zip(self.checkout, self.base, strict=True)]

    @property
    def interval(self) -> Interval:
        return median_interval(self.ratios)

    @property
    def verdict(self) -> str:
        """What can be said of the checkout."""
        interval = self.interval
        if interval.confidence < CONFIDENCE:
            return "too few rounds"
        if interval.low <= 1 <= interval.high:
            return "no clear difference"
        is_higher = interval.low > 1
        if self.unit in TIME_UNITS:
            return "slower" if is_higher else "faster"
        if self.unit.endswith("/s"):
            return "faster" if is_higher else "slower"
        return "more" if is_higher else "less"

    def to_json(self) -> dict[str, object]:
        def finite(number: float) -> float | None:
            return number if math.isfinite(number) else None

        return {
            "work": self.work,
            "unit": self.unit,
            "base": median(self.base),
            "checkout": median(self.checkout),
            "ratio": finite(median(self.ratios)),
            "interval": [finite(self.interval.low), finite(self.interval.high)],
            "confidence": self.interval.confidence,
            "verdict": self.verdict,
            "base_rounds": self.base,
            "checkout_rounds": self.checkout,
        }

    def __str__(self) -> str:
        return table_line(
            self.work,
            amount(median(self.base), self.unit),
            amount(median(self.checkout), self.unit),
            f"{median(self.ratios):.3f}",
            f"{self.interval.low:.3f} to {self.interval.high:.3f}",
            self.verdict,
        )


def compare(rounds: int, take_turn: Callable[[int, Side], list[Row]]) -> list[Comparison]:
    """Calls `take_turn` with the round, counted from 1, and the side. Every turn must give the same rows."""
    turns: dict[Side, list[list[Row]]] = {side: [] for side in Side}
    expected = None
    for round_number, sides in enumerate(schedule(rounds), start=1):
        for side in sides:
            measured = take_turn(round_number, side)
            names = [row.work for row in measured]
            if expected is not None and names != expected:
                raise ValueError(f"a turn measured {names}, but the one before measured {expected}")
            expected = names
            turns[side].append(measured)

    def figures(side: Side, index: int) -> list[float]:
        return [turn[index].value for turn in turns[side]]

    return [
        Comparison(row.work, row.unit, figures(Side.BASE, index), figures(Side.CHECKOUT, index))
        for index, row in enumerate(turns[Side.BASE][0])
    ]


def table(comparisons: list[Comparison], base_name: str) -> str:
    rounds = len(comparisons[0].ratios)
    reached = comparisons[0].interval.confidence
    header = table_header("Work", base_name, "Checkout", "Ratio", f"{reached:.0%} interval", "Verdict")
    notes = [f"The ratio is the checkout's figure over {base_name}'s in the same round: the median of {rounds}."]
    if reached < CONFIDENCE:
        notes.append(f"A verdict needs at least {FEWEST_ROUNDS} rounds.")
    else:
        notes.append(f"Chance alone gives a verdict to about one unchanged row in {1 / (1 - reached):.0f}.")
        notes.append('"No clear difference" leaves open any change within the interval. More rounds narrow it.')
    return "\n".join([header, *map(str, comparisons), "", *notes])
