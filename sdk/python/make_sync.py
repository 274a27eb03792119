"""Derives the sync client from the async one, so that each piece of logic is written once."""

import re
from pathlib import Path

PACKAGE = Path(__file__).parent / "src" / "thimble"
NOT_GENERATED = {"__init__.py", "runtime.py"}
# These lint rules ask for forms that the async source cannot use, such as `yield from`.
LINT_EXEMPTIONS = "# ruff: noqa: SIM117, UP028, RUF100\n"
REWRITES = [
    (r"\b(async|await) ", ""),
    (r"\bAsync(?=[A-Z])", ""),
    (r"\b__a(enter|exit)__\b", r"__\1__"),
    (r"\baclosing\b", "closing"),
    (r"\b(Generator\[.+?), None\]", r"\1, None, None]"),
]

for source in sorted((PACKAGE / "_async").glob("*.py")):
    if source.name not in NOT_GENERATED:
        text = source.read_text()
        for pattern, replacement in REWRITES:
            text = re.sub(pattern, replacement, text)
        notice = f"# Generated from _async/{source.name} by `make generate`. Do not edit.\n"
        (PACKAGE / "_sync" / source.name).write_text(notice + LINT_EXEMPTIONS + text)
