"""The TypeScript SDK. Its tests are node's, in sdk/typescript/tests, and `make -C sdk build` compiles them."""

import json
import os

import pytest

from harness import ROOT, install, run

PACKAGE = ROOT / "sdk" / "typescript"
BUILD = PACKAGE / "build"


def settings(tenant):
    keys = {"THIMBLE_TOKEN": tenant.keys["agent"], "THIMBLE_APPROVER_TOKEN": tenant.keys["approver"]}
    return os.environ | keys | {"OTHER_CA_FILE": str(install.CA), "LANGSMITH_TRACING": "false"}


@pytest.mark.parametrize("suite", sorted(path.name.split(".")[0] for path in PACKAGE.glob("tests/*.test.ts")))
def test_node_suite(new_tenant, suite):
    tenant = new_tenant(json.loads((ROOT / "sdk" / "scenarios.json").read_text())["policy"])
    done = run("node", "--test-reporter=spec", BUILD / "tests" / f"{suite}.test.js", env=settings(tenant), check=False)
    assert done.returncode == 0, done.stdout + done.stderr


def test_the_tarball_installed_elsewhere_runs_a_command_and_lets_node_exit(tenant, tmp_path):
    (tmp_path / "package.json").write_text("{}")
    offline = ("--offline", "--no-audit", "--no-update-notifier", "--cache", tmp_path / "cache")
    run("npm", "install", *offline, *(BUILD / "packs").glob("*.tgz"), cwd=tmp_path)
    script = """
        const box = await new Client().open("packed");
        process.stdout.write((await box.exec("echo hello")).stdout);
    """
    (tmp_path / "main.mjs").write_text(f'import {{ Client }} from "thimble"; {script}')
    (tmp_path / "main.cjs").write_text(f'const {{ Client }} = require("thimble"); (async () => {{ {script} }})();')
    outputs = [run("node", name, cwd=tmp_path, env=settings(tenant)).stdout for name in ("main.mjs", "main.cjs")]
    assert outputs == ["hello\n", "hello\n"]
