"""Runs the snippets of the README and the docs, each page's in order and as the tenant demo.

Those are the python and typescript blocks, the yaml blocks of Thimble's resources (as a dry run on the server), and the
sh blocks whose commands all start with one of RUNNABLE. `<!-- not run: reason -->` before a block leaves it out.
Later blocks find a resource in the file NAME.yaml.
"""

import json
import os
import re
import shlex
import subprocess
import sys
import textwrap
from contextlib import contextmanager
from dataclasses import dataclass

import pytest
import yaml

from harness import PYTHON, ROOT, Api, kubectl, run
from harness.node import taking_turns

RUNNABLE = {"thimble", "kubectl", "grpcurl", "echo", "export"}
BLOCK = re.compile(r"(<!-- not run: \S[^\n]*-->\s*?)?^( *)```(\w*)\n(.*?)^\2```$", re.DOTALL | re.MULTILINE)
HERE_DOCUMENT = re.compile(r"<<-?\s*['\"]?(\w+)['\"]?([^\n]*)\n.*?^\1$", re.DOTALL | re.MULTILINE)
# What that page applies.
GETTING_STARTED = ["sandboxtenant/app", "sandboxtemplate/app-python", "commandpolicy/app-policy", "namespace/app"]
# Runs each line of its input as a block, all in one namespace, and says when it has.
INTERPRETER = """
import json, os, sys
done, sys.stdout, names = sys.stdout, sys.stderr, {"__name__": "__main__"}
for line in sys.stdin:
    code, place, env = json.loads(line)
    os.environ.update(env)
    exec(compile(code, place, "exec"), names)
    print("done", file=done, flush=True)
"""


@dataclass
class Block:
    line: int
    language: str
    code: str


def programs(script):
    """The first word of each line that starts a command."""
    found, command = [], ""
    for line in HERE_DOCUMENT.sub(r"\2", script).replace("\\\n", " ").splitlines():
        command += line + "\n"
        try:
            words = shlex.split(command, comments=True)
        except ValueError:
            continue  # A quotation goes on.
        if not words or words[-1] not in ("|", "||", "&&"):
            found, command = found + words[:1], ""
    return set(found)


def blocks(text):
    for match in BLOCK.finditer(text):
        is_excused, language, code = match[1], match[3], textwrap.dedent(match[4])
        is_wanted = {
            "python": True,
            "typescript": True,
            "yaml": re.search(r"^(apiVersion: thimble\.dev/|kind: (Sandbox|CommandPolicy))", code, re.MULTILINE),
            "sh": language == "sh" and programs(code) <= RUNNABLE,
        }
        if is_wanted.get(language) and not is_excused:
            yield Block(text.count("\n", 0, match.start(4)), language, code)


PAGES = [page for page in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))) if any(blocks(page.read_text()))]


@contextmanager
def demo_tenant(text):
    """Pages take turns, as they share a quota and names. What a page leaves behind is removed."""
    api = Api(os.environ["THIMBLE_TOKEN"])
    with taking_turns("docs"), api.channel:
        before = {session.thread for session in api.ListSessions().sessions}
        try:
            yield
        finally:
            for session in api.ListSessions().sessions:
                if session.thread not in before and session.thread in text:
                    api.CloseSession(thread=session.thread)
            if "kubectl create namespace app" in text:
                kubectl("delete", "--ignore-not-found", *GETTING_STARTED)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_snippets_of_a_page_run(page, tmp_path):
    # Snippets name the checkout's files, and must write none there.
    for name in ("deploy", "charts", "crds", "proto", "examples"):
        (tmp_path / name).symlink_to(ROOT / name)
    text, env = page.read_text(), os.environ | {"PYTHONPATH": str(ROOT / "sdk" / "python" / "src")}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with (
        demo_tenant(text),
        subprocess.Popen([sys.executable, "-c", INTERPRETER], cwd=tmp_path, env=env, **pipes) as python,
    ):
        try:
            for block in blocks(text):
                print(place := f"{page.name}:{block.line}")
                if block.language == "python":
                    print(json.dumps(["\n" * block.line + block.code, str(page), env]), file=python.stdin, flush=True)
                    assert python.stdout.readline() == "done\n", place
                elif block.language == "typescript":
                    run("node", ROOT / "sdk/typescript/tests/run-snippet.js", input=block.code, cwd=tmp_path, env=env)
                elif block.language == "yaml":
                    kubectl("apply", "--dry-run=server", "-f", "-", input=block.code)
                    name = next(yaml.safe_load_all(block.code))["metadata"]["name"]
                    (tmp_path / f"{name}.yaml").write_text(block.code.replace("python:3.13", PYTHON))
                else:
                    run(
                        "bash",
                        "-euo",
                        "pipefail",
                        "-c",
                        f"{block.code}env -0 >.env",
                        cwd=tmp_path,
                        env=env,
                        timeout=120,
                    )
                    env = dict(entry.split("=", 1) for entry in (tmp_path / ".env").read_text().split("\0") if entry)
        finally:
            python.kill()


def test_blocks_are_chosen_by_language_and_commands():
    runs = [
        ("python", "1"),
        ("yaml", "apiVersion: thimble.dev/v1alpha1"),
        ("sh", "# why\nthimble a \\\n  b |\n  tail\necho 'c\nd'\nkubectl apply -f - <<'END'\nkind: X\nEND"),
    ]
    others = [("yaml", "image: {}"), ("sh", "thimble a\nhelm b"), ("text", "thimble a"), ("", "thimble a")]
    text = "".join(f"```{language}\n{code}\n```\n\n" for language, code in others + runs)
    text += "<!-- not run: it never ends -->\n```sh\nthimble approvals watch\n```\n"
    assert [(block.language, block.code.strip()) for block in blocks(text)] == runs
