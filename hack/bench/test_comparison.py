"""The statistics and the order of turns, against a simulated host. Run with `pytest hack/bench`."""

import json
import random
from collections.abc import Callable

import pytest

from comparison import CONFIDENCE, FEWEST_ROUNDS, Comparison, Interval, Side, compare, median_interval, schedule, table
from rows import Row


def simulate(rounds: int, true_ratio: float, host_slowness: Callable[[int], float]) -> Comparison:
    """Compares one time. `host_slowness` takes the number of turns so far."""
    turns: list[Side] = []

    def take_turn(_round: int, side: Side) -> list[Row]:
        cost = true_ratio if side is Side.CHECKOUT else 1
        value = cost * host_slowness(len(turns))
        turns.append(side)
        return [Row("work", value, "ms")]

    (result,) = compare(rounds, take_turn)
    return result


@pytest.mark.parametrize(("rounds", "expected"), [(1, "BC"), (2, "CBBC"), (3, "BCCBBC"), (6, "CBBCCBBCCBBC")])
def test_the_order_alternates_and_ends_with_the_checkout(rounds: int, expected: str) -> None:
    assert "".join(side.name[0] for sides in schedule(rounds) for side in sides) == expected


@pytest.mark.parametrize(
    ("rounds", "expected"),
    [
        (1, Interval(1, 1, 0)),
        (5, Interval(1, 5, 1 - 2 / 32)),
        (6, Interval(1, 6, 1 - 2 / 64)),
        (8, Interval(1, 8, 1 - 2 / 256)),
        (10, Interval(2, 9, 1 - 22 / 1024)),
        (12, Interval(3, 10, 1 - 158 / 4096)),
    ],
)
def test_the_interval_is_that_of_the_sign_test(rounds: int, expected: Interval) -> None:
    assert median_interval([float(rank) for rank in range(rounds, 0, -1)]) == expected


@pytest.mark.parametrize(
    ("unit", "base", "checkout", "expected"),
    [
        ("ms", 2, 3, "slower"),
        ("s", 3, 2, "faster"),
        ("/s", 2, 3, "faster"),
        ("MB/s", 3, 2, "slower"),
        ("MiB", 2, 3, "more"),
        ("", 0, 1, "more"),
        ("", 1, 0, "less"),
        ("", 0, 0, "no clear difference"),
    ],
)
def test_the_verdict_depends_on_the_unit(unit: str, base: float, checkout: float, expected: str) -> None:
    result = Comparison("work", unit, [base] * FEWEST_ROUNDS, [checkout] * FEWEST_ROUNDS)
    assert json.loads(json.dumps(result.to_json(), allow_nan=False))["verdict"] == expected


def test_too_few_rounds_give_no_verdict() -> None:
    result = simulate(FEWEST_ROUNDS - 1, 2, lambda _: 1)
    assert result.verdict == "too few rounds"
    assert table([result], "v1").endswith("A verdict needs at least 6 rounds.")


@pytest.mark.parametrize("drift", [0.9, 1.1])
def test_a_drifting_host_fakes_no_difference(drift: float) -> None:
    assert simulate(6, 1, lambda turn: drift**turn).verdict == "no clear difference"


def test_a_small_loss_shows_though_the_host_changes_twofold_between_rounds() -> None:
    result = simulate(6, 1.05, lambda turn: 2 if turn // 2 in (1, 2, 5) else 1)
    assert str(result) == "| work | 1.5 ms | 1.58 ms | 1.050 | 1.050 to 1.050 | slower |"


def test_one_spoilt_turn_widens_the_interval_until_there_are_more_rounds() -> None:
    def host_slowness(turn: int) -> float:
        return 2 if turn == 1 else 1

    assert str(simulate(6, 1.2, host_slowness)).endswith("| 1.200 | 0.600 to 1.200 | no clear difference |")
    assert str(simulate(10, 1.2, host_slowness)).endswith("| 1.200 | 1.200 to 1.200 | slower |")


@pytest.mark.parametrize("rounds", [6, 10, 12])
@pytest.mark.parametrize("true_ratio", [1, 1.1])
def test_the_interval_holds_the_true_ratio_as_often_as_promised(rounds: int, true_ratio: float) -> None:
    seeded = random.Random(rounds)

    def host_slowness(turn: int) -> float:
        busy_spell = 2 if seeded.random() < 0.1 else 1
        return 1.01**turn * busy_spell * seeded.lognormvariate(0, 0.05)

    intervals = [simulate(rounds, true_ratio, host_slowness).interval for _ in range(2000)]
    held = sum(interval.low <= true_ratio <= interval.high for interval in intervals)
    assert held / len(intervals) >= CONFIDENCE


def test_turns_that_measure_different_rows_are_refused() -> None:
    with pytest.raises(ValueError, match="but the one before measured"):
        compare(1, lambda _round, side: [Row(side.value, 1, "ms")])
