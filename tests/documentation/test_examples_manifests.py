"""The manifests in deploy/examples, with the local cluster's image in place of theirs."""

import os
import re
import sysconfig
from pathlib import Path

import pytest
import yaml
from grpc._cython import cygrpc

import thimble
from harness import PYTHON, ROOT, apply, eventually, kubectl, run, unique
from harness.sdk import client

EXAMPLES = ROOT / "deploy" / "examples"


def load(name):
    return {item["kind"]: item for item in yaml.safe_load_all((EXAMPLES / f"{name}.yaml").read_text())}


@pytest.fixture
def sandbox_of(new_tenant):
    """Applies an example under a tenant's own names, and opens a sandbox of its template."""

    def make(objects):
        template = objects.pop("SandboxTemplate")["spec"] | {"image": PYTHON, "warm": 0}
        policy = objects.pop("CommandPolicy", {}).get("spec")
        named = template.pop("policy")
        tenant = new_tenant(policy or named, template)
        if objects:
            tenant.apply(*objects.values())
        return thimble.Sandbox("example", client=client(tenant)).open()

    return make


def test_the_api_server_accepts_every_example_as_it_is():
    text = "\n---\n".join(path.read_text() for path in EXAMPLES.glob("*.yaml"))
    run("kubectl", "apply", "--dry-run=server", "-f", "-", input=text.replace("namespace: app", "namespace: default"))


def test_the_verifier_runs_the_tests_and_nothing_else(sandbox_of):
    sandbox = sandbox_of(load("verifier"))
    sandbox.files.upload_directory(ROOT / "examples" / "coding_agent" / "repository")
    result = sandbox.exec("python -m pytest -q")
    assert (result.exit_code, "1 failed" in result.stdout) == (1, True)
    with pytest.raises(thimble.PolicyDenied):
        sandbox.exec("python -m pytest -q || true")


def test_data_can_be_read_but_neither_changed_nor_sent(sandbox_of):
    sandbox = sandbox_of(load("data-analysis"))
    total = "import csv; print(sum(int(row['amount']) for row in csv.DictReader(open('/data/sales.csv'))))"
    assert sandbox.exec(["python", "-c", total]).stdout == "200\n"
    assert "Read-only file system" in sandbox.exec("touch /data/new").stderr
    assert sandbox.exec("RES_OPTIONS='timeout:1 attempts:1' getent hosts api.test").exit_code == 2
    with pytest.raises(thimble.PermissionDenied, match="NOT_GRANTED"):
        sandbox.update(egress=[{"hosts": ["api.test"]}])


def test_the_calculator_calculates_and_the_search_is_rate_limited(sandbox_of):
    objects = load("tools")
    # With no egress, each search fails at once, inside the sandbox.
    objects["SandboxTemplate"]["spec"] |= {"egress": [], "env": {"https_proxy": "http://127.0.0.1:1"}}
    sandbox = sandbox_of(objects)
    assert sandbox.call_tool("calculate", {"a": -1.5, "operation": "mul", "b": 4}).stdout == "-6.0\n"
    with pytest.raises(thimble.InvalidArgument):
        sandbox.call_tool("calculate", {"a": 1, "operation": "pow", "b": 1})
    with pytest.raises(thimble.PolicyDenied):
        sandbox.exec("ls")
    could_not_connect = 7
    assert [sandbox.call_tool("search", {"query": "a; b"}).exit_code for _ in range(5)] == [could_not_connect] * 5
    with pytest.raises(thimble.RateLimited):
        [sandbox.call_tool("search", {"query": "more"}) for _ in range(5)]


def test_commands_reach_the_browser_sidecar(sandbox_of):
    objects = load("browser")
    (browser,) = objects["SandboxTemplate"]["spec"]["podTemplate"]["spec"]["containers"]
    # The local cluster has no browser, so a web server stands in at its port.
    server = "echo browser > /tmp/index.html; exec python -m http.server -b 127.0.0.1 -d /tmp 9222"
    browser |= {"image": PYTHON, "command": ["sh", "-c", server], "args": []}
    sandbox = sandbox_of(objects)
    sandbox.files.write("visit.sh", "curl -s http://localhost:9222/")
    eventually(lambda: sandbox.exec("sh visit.sh").stdout == "browser\n", every=0.5)


def sdk_archive():
    """The SDK and all that it needs, since the pod can install nothing. The image lacks gRPC's C++ library."""
    packages = Path(sysconfig.get_path("purelib"))
    library = Path(re.search(r"/\S+/libstdc\+\+\S+", run("ldd", cygrpc.__file__).stdout)[0])
    parts = {
        packages: ("grpc", "google/protobuf", "google/_upb", "google/rpc", "typing_extensions.py"),
        library.parent: (library.name,),
        ROOT / "sdk" / "python" / "src": ("thimble",),
    }
    arguments = [word for folder, names in parts.items() for word in ("-C", folder, *names)]
    return run("tar", "-ch", *arguments, text=False).stdout


def test_a_backend_pod_needs_no_settings(new_tenant):
    objects, namespace = load("backend"), unique("app")
    (access,) = objects.pop("SandboxTenant")["spec"]["access"]
    access["serviceAccount"]["namespace"] = namespace
    new_tenant(access=[access])
    pod = objects["Deployment"]["spec"]["template"]["spec"]
    pod["containers"][0] |= {"image": PYTHON, "command": ["sleep", "600"]}
    pod["terminationGracePeriodSeconds"] = 0
    for item in objects.values():
        item["metadata"]["namespace"] = namespace
    labels = {"pod-security.kubernetes.io/enforce": "restricted"}
    apply({"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": namespace, "labels": labels}})
    try:
        ca = f"--from-file=ca.crt={os.environ['THIMBLE_CA_FILE']}"
        kubectl("create", "configmap", "thimble-ca", ca, namespace=namespace)
        apply(*objects.values(), namespace=namespace)
        kubectl("rollout", "status", "deployment/backend", "--timeout=120s", namespace=namespace)
        code = "import thimble; print(thimble.Sandbox('t').open().exec('echo hello').stdout, end='')"
        script = f'cd /tmp && tar -x && LD_LIBRARY_PATH=/tmp python -c "{code}"'
        done = kubectl(
            "exec",
            "-i",
            "deployment/backend",
            "--",
            "sh",
            "-c",
            script,
            namespace=namespace,
            input=sdk_archive(),
            text=False,
        )
        assert done.stdout == b"hello\n"
    finally:
        kubectl("delete", "namespace", namespace, "--wait=false")
