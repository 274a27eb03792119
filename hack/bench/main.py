"""Builds Thimble, installs it on the local cluster and measures it: alone, or in turns with another commit."""

import argparse
import dataclasses
import json
import os
import secrets
import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path

import comparison
import rows
from comparison import Side
from rows import Row
from sections import SECTIONS
from short_sections import SHORT_SECTIONS

HERE = Path(__file__).resolve().parent
CLUSTER = HERE.parent / "cluster"


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="hack/bench/run", description=__doc__)
    parser.add_argument("--json", action="store_true", help="print one JSON object for each row")
    parser.add_argument("--against", metavar="REV", help="compare the checkout with this commit")
    parser.add_argument(
        "--rounds",
        metavar="N",
        type=int,
        help=f"turns for each side; default, and the fewest that can give a verdict: {comparison.FEWEST_ROUNDS}",
    )
    parser.add_argument("--build-only", action="store_true", help="build what a run needs, and start no cluster")
    parser.add_argument(
        "sections",
        metavar="SECTION",
        nargs="*",
        help=f"of {', '.join(SECTIONS)}; default: all, or with --against {', '.join(SHORT_SECTIONS)}",
    )
    arguments = parser.parse_intermixed_args()
    if unknown := set(arguments.sections) - set(SECTIONS):
        parser.error(f"no such section: {', '.join(sorted(unknown))}")
    if arguments.rounds is None:
        arguments.rounds = comparison.FEWEST_ROUNDS
    elif arguments.against is None:
        parser.error("--rounds needs --against")
    elif arguments.rounds < 1:
        parser.error("--rounds must be at least 1")
    return arguments


def build(*revision: str) -> Path:
    """Builds a commit, or with no argument the checkout. The folder that it returns has bin/ and chart/."""
    done = subprocess.run([HERE / "build", *revision], stdout=subprocess.PIPE, text=True, check=True)
    return Path(done.stdout.strip())


def install(built: Path) -> None:
    """Helm does not upgrade CRDs, but the chart's pre-upgrade hook applies those of the image being installed."""
    flags = ["--set-string", "sandboxes.resourceQuota.pods=20000"]
    # A new annotation restarts the parts even if this build is the one installed. Otherwise two turns in a row would
    # share their processes, and with them any luck in memory layout, which the statistics would count twice.
    token = secrets.token_hex(4)
    for part in ("operator", "gateway", "egress"):
        flags += ["--set-string", f"{part}.podAnnotations.bench-install={token}"]
    variables = {"THIMBLE_BINARIES": str(built / "bin"), "THIMBLE_CHART": str(built / "chart")}
    subprocess.run([CLUSTER, "up", *flags], env=os.environ | variables, stdout=sys.stderr, check=True)


def measure(checkout: Path, *arguments: str) -> Iterator[Row]:
    """Runs sections.py against whatever is installed, with the checkout's clients."""
    command = [str(HERE / "in-cluster"), str(checkout / "bin"), sys.executable, str(HERE / "sections.py"), *arguments]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        for line in process.stdout or ():
            yield Row(**json.loads(line))
    if process.returncode:
        raise subprocess.CalledProcessError(process.returncode, command)


def measure_alone(checkout: Path, arguments: argparse.Namespace) -> None:
    install(checkout)
    if not arguments.json:
        print(rows.HEADER)
    for row in measure(checkout, *(arguments.sections or SECTIONS)):
        fields = dataclasses.asdict(row) | {"met": row.met}
        print(json.dumps(fields) if arguments.json else row, flush=True)


def compare(base: Path, checkout: Path, arguments: argparse.Namespace) -> None:
    names = {Side.BASE: arguments.against, Side.CHECKOUT: "the checkout"}
    builds = {Side.BASE: base, Side.CHECKOUT: checkout}

    def take_turn(round_number: int, side: Side) -> list[Row]:
        began = time.monotonic()
        install(builds[side])
        measured = list(measure(checkout, "--short", *(arguments.sections or SHORT_SECTIONS)))
        seconds = time.monotonic() - began
        print(f"Round {round_number} of {arguments.rounds}: {names[side]} took {seconds:.0f} s", file=sys.stderr)
        return measured

    results = comparison.compare(arguments.rounds, take_turn)
    if arguments.json:
        for result in results:
            print(json.dumps(result.to_json() | {"base_commit": base.name}))
    else:
        print(comparison.table(results, arguments.against))


def main() -> None:
    arguments = parse_arguments()
    base = None if arguments.against is None else build(arguments.against)
    checkout = build()
    if arguments.build_only:
        return
    if base is None:
        measure_alone(checkout, arguments)
    else:
        compare(base, checkout, arguments)


if __name__ == "__main__":
    try:
        main()
    except subprocess.CalledProcessError as error:
        # The program has printed its own reason.
        sys.exit(f"{error.cmd[0]} failed with status {error.returncode}.")
