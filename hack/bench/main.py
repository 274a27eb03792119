"""Runs the benchmark's sections, and prints a table or JSON."""

import argparse
import dataclasses
import json

import commands
import growth
import network
import opens
import scale
import transfers

SECTIONS = {
    "commands": commands.measure,
    "clients": commands.measure_clients,
    "opens": opens.measure,
    "transfers": transfers.measure,
    "network": network.measure,
    "growth": growth.measure,
    "audit": growth.measure_audit,
    "crowd": scale.measure_real,
    "scale": scale.measure_simulated,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--json", action="store_true", help="one JSON object for each row")
    parser.add_argument("sections", nargs="*", help=f"of {', '.join(SECTIONS)}; default: all")
    arguments = parser.parse_args()
    if unknown := set(arguments.sections) - set(SECTIONS):
        parser.error(f"no such section: {', '.join(unknown)}")
    if not arguments.json:
        print("| Work | Thimble | Baseline | Result | Target | Met |\n|---|---|---|---|---|---|")
    for name in arguments.sections or SECTIONS:
        for row in SECTIONS[name]():
            print(json.dumps(dataclasses.asdict(row) | {"met": row.met}) if arguments.json else row, flush=True)


if __name__ == "__main__":
    main()
