"""Runs sections against the installed Thimble, and prints each row as JSON. main.py starts it in the node's network."""

import argparse
import dataclasses
import json
from collections.abc import Iterator

import commands
import growth
import network
import opens
import saves
import scale
import short_sections
import transfers
from measuring import await_install
from rows import Row

SECTIONS = {
    "commands": commands.measure,
    "clients": commands.measure_clients,
    "opens": opens.measure,
    "transfers": transfers.measure,
    "saves": saves.measure,
    "network": network.measure,
    "growth": growth.measure,
    "audit": growth.measure_audit,
    "crowd": scale.measure_real,
    "scale": scale.measure_simulated,
}


def measure(names: list[str], prefer_short: bool) -> Iterator[Row]:
    await_install()
    short = [name for name in names if prefer_short and name in short_sections.SHORT_SECTIONS]
    if short:
        yield from short_sections.measure(short)
    for name in names:
        if name not in short:
            yield from SECTIONS[name]()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--short", action="store_true", help="run the short form of each section that has one")
    parser.add_argument("sections", nargs="+", choices=SECTIONS)
    arguments = parser.parse_args()
    for row in measure(arguments.sections, arguments.short):
        print(json.dumps(dataclasses.asdict(row)), flush=True)


if __name__ == "__main__":
    main()
