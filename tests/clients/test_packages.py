"""The Python SDK and the CLI as users install them. `make packages` gathers what these tests cannot download."""

import os
import shutil
import sys
import venv

import pytest

from harness import ROOT, run

PACKAGE = ROOT / "sdk" / "python"
PROGRAM = """
import importlib.metadata, importlib.resources, sys, thimble
assert importlib.metadata.packages_distributions()["thimble"] == ["thimble-sandbox"]
assert thimble.__file__.startswith(sys.prefix) and (importlib.resources.files(thimble) / "py.typed").is_file()
with thimble.Sandbox("packaged", ephemeral=True) as sandbox:
    sandbox.files.write("greeting", "hello\\n")
    try:
        sandbox.files.read("missing")
    except thimble.FileNotFound:
        print(sandbox.exec("cat greeting").stdout, end="")
"""


def wheel(_):
    (built,) = (PACKAGE / "build" / "dist").glob("*.whl")
    return built


def git_url(folder):
    """A repository of the working tree's files, so that what is not yet committed is tested too."""
    repository = folder / "repository"
    shutil.copytree(PACKAGE, repository / "sdk" / "python", ignore=shutil.ignore_patterns("build", ".*", "__pycache__"))
    author = ("-c", "user.name=Test", "-c", "user.email=test@example.com")
    for command in (("init",), ("add", "."), (*author, "commit", "-m", "Add the SDK")):
        run("git", *command, cwd=repository)
    return f"git+file://{repository}#subdirectory=sdk/python"


@pytest.mark.parametrize(("source", "versions"), [(wheel, "oldest"), (wheel, "newest"), (git_url, "newest")])
def test_an_install_outside_the_checkout_runs_a_command_without_protoc(tenant, tmp_path, source, versions):
    venv.create(tmp_path / "venv")
    python = tmp_path / "venv" / "bin" / "python"
    tools = tmp_path / "tools"
    tools.mkdir()
    (tools / "git").symlink_to(shutil.which("git"))
    settings = {name: os.environ[name] for name in ("THIMBLE_ADDR", "THIMBLE_CA_FILE")}
    options = {"cwd": tmp_path, "env": settings | {"PATH": str(tools), "THIMBLE_TOKEN": tenant.keys["agent"]}}
    offline = ("--no-index", "--no-cache-dir", "--no-compile", "--find-links", PACKAGE / "build" / "wheelhouse")
    pinned = ("--constraint", PACKAGE / "versions" / f"{versions}.txt")
    run(sys.executable, "-m", "pip", "--python", python, "install", *offline, *pinned, source(tmp_path), **options)
    assert run(python, "-W", "error", "-c", PROGRAM, **options).stdout == "hello\n"


def test_the_cli_installed_from_a_git_url_runs_a_command(tenant, box):
    cli = ROOT / "target" / "installed" / "bin" / "thimble"
    assert cli.exists(), "run `make packages` first"
    settings = os.environ | {"THIMBLE_TOKEN": tenant.keys["agent"]}
    assert run(cli, "exec", box.thread, "--", "echo", "hello", env=settings).stdout == "hello\n"
