"""What holds on every platform. A node may be emulated, so nothing here depends on speed."""

import os
import socket

import pytest

from harness import SYSTEM, eventually, get, run, web, world
from harness.history import EXACT_INVENTORY, checkpoint
from harness.install import NODE, STATE, current_values
from harness.objects import await_phase
from harness.processes import FORKER, Events, python, sleepers
from harness.values import MIB, fields, sha256

DAEMON_PORT = 7411
KUBELET_PORT = 10250

# The output comes last, so that it shows that every child had started before the timeout.
STUBBORN = """
    trap '' TERM
    sleep 601 &
    setsid sh -c 'touch left; exec sleep 602' &
    (setsid env -i sh -c 'touch orphaned; exec sleep 603' &)
    until [ -e left ] && [ -e orphaned ]; do sleep 0.1; done
    echo started
    sleep 604
"""

SIGNALLER = """
import contextlib, os
for number in range(1, 65):
    with contextlib.suppress(PermissionError): os.kill(1, number)
"""

# It grows at a pace that the daemon can see. On cgroup v2 the kernel's own kill would end the whole container.
HOG = """
import time
held = []
while True:
    held.append(b"x" * (1 << 20))
    time.sleep(0.04)
"""


@pytest.fixture
def tenant(platform_tenant):
    return platform_tenant()


def assert_undisturbed(box):
    """The `sleep 600` that the test began with is all that runs, and no loss is reported."""
    assert list(box.Exec(command="true").notices) == []
    assert sleepers(box) == ["600"]


def test_the_sandbox_is_on_the_platform_that_was_asked_for(platform, tenant, box):
    pod = tenant.pod_of(box.session.name)
    own_enforcer = (STATE / "netpol-mode.applied").read_text() != "off"
    match platform:
        case "runc":
            assert (box.sh("uname -r").strip(), own_enforcer) == (os.uname().release, True)
        case "gvisor":
            assert "gVisor" in box.sh("dmesg")
        case "kube-router":
            assert not own_enforcer
            eventually(lambda: pod["metadata"]["name"] in run("iptables-save").stdout, every=1)
        case "vm-node":
            assert (pod["spec"]["nodeName"], box.sh("stat -fc %T /sys/fs/cgroup")) == ("vm", "cgroup2fs\n")
        case "registry":
            assert any(":5000/thimble@" in status["imageID"] for status in pod["status"]["containerStatuses"])
        case _:
            pytest.fail(f"nothing shows that a sandbox is on {platform}")


def test_commands_give_their_output_and_exit_code_and_git_works(box):
    result = box.Exec(command="echo out; echo err >&2; exit 3")
    assert fields(result, "stdout", "stderr", "exit_code") == {"stdout": b"out\n", "stderr": b"err\n", "exit_code": 3}
    commit = "git -c user.name=test -c user.email=test@example.com commit -q --allow-empty -m first"
    assert box.sh(f"git init -q && {commit} && git log --format=%s") == "first\n"
    assert Events(box.ExecStream(command="head -c 3000000 /dev/zero")).finish().stdout == bytes(3_000_000)


def test_a_timeout_ends_children_that_left_the_session_and_no_others(box):
    box.sh("sleep 600 &")
    result = box.Exec(command=STUBBORN, timeout_seconds=10)
    assert fields(result, "timed_out", "stdout") == {"timed_out": True, "stdout": b"started\n"}
    assert_undisturbed(box)


def test_no_signal_to_pid_1_ends_or_stops_the_daemon(box):
    box.sh("sleep 600 &")
    python(box, SIGNALLER, deadline=60)
    assert_undisturbed(box)


def test_a_fork_loop_stops_at_the_process_limit(platform_tenant):
    box = platform_tenant(resources={"processes": 32}).open()
    loop = Events(box.ExecStream(argv=["python3", "-S", "-c", FORKER])).until(b"\n")
    # gVisor lets one more start than Linux does.
    assert int(loop.stdout) in (32, 33)
    box.ControlProcess(process_id=loop.id, control={"cancel": True})
    assert loop.finish().result.cancelled
    eventually(lambda: box.sh("set -- /proc/[0-9]*; echo $#") == "2\n", every=0.5)


def test_running_out_of_memory_is_reported_and_ends_only_the_culprit(platform_tenant):
    box = platform_tenant(resources={"memory": "256Mi"}).open()
    box.sh("sleep 600 &")
    result = box.Exec(argv=["python3", "-S", "-c", HOG])
    assert fields(result, "out_of_memory", "exit_code") == {"out_of_memory": True, "exit_code": 137}
    assert_undisturbed(box)


def test_running_out_of_disk_is_reported_and_ends_only_the_culprit(platform_tenant):
    box = platform_tenant(resources={"disk": "32Mi"}).open()
    box.sh("sleep 600 &")
    result = box.Exec(command="for n in $(seq 200); do head -c 1000000 /dev/zero > fill$n; sleep 0.05; done")
    assert (result.out_of_disk, result.exit_code > 128) == (True, True)
    box.sh("rm fill*")
    assert_undisturbed(box)


def test_the_file_api_and_commands_see_the_same_files(box):
    content = os.urandom(MIB)
    box.Write(path="folder/written", content=content)
    assert box.sh("sha256sum < folder/written").split()[0] == sha256(content)
    box.sh("echo made > folder/made && ln -s made folder/link")
    assert box.Read(path="folder/link").content == b"made\n"


def test_a_listed_host_answers_with_and_without_the_proxy_variables_and_no_other(platform_tenant, tmp_path):
    with web.serving_on_web_ports(tmp_path) as site:
        box = web.trusting(platform_tenant(egress=[{"hosts": ["api.test"]}]).open())

        def fetch(host):
            return [web.curl(box, "--cacert", web.CA, f"https://{host}/", proxy=proxy) for proxy in (True, False)]

        assert fetch("api.test") == ["hello", "hello"]
        assert fetch("shared-ip.test") == [web.TUNNEL_REFUSED, web.UNRESOLVED]
        assert web.reachable(box, f"{world.API}:443") == []
        assert site.hosts() == {"api.test"}


def test_a_listed_address_and_port_answer_and_no_other(platform_tenant, site):
    box = platform_tenant(egress=[{"cidrs": [f"{world.API}/32"], "ports": [site.http]}]).open()
    listed = f"{world.API}:{site.http}"
    eventually(lambda: web.reachable(box, listed))
    assert web.reachable(box, listed, f"{world.API}:{site.https}", f"{world.OTHER}:{site.http}") == [listed]


def test_a_sandbox_reaches_no_neighbour_and_nothing_of_the_cluster(tenant, box, site):
    neighbour = tenant.open()
    neighbour.StartProcess(argv=["python3", "-m", "http.server", "8000"])
    eventually(lambda: web.reachable(neighbour, "127.0.0.1:8000"), every=0.5)
    neighbour_address = tenant.pod_of(neighbour.session.name)["status"]["podIP"]
    gateway = get("pods", selector="app.kubernetes.io/component=gateway", namespace=SYSTEM)[0]["status"]["podIP"]
    shared = [
        (world.API, site.http),
        (NODE, int(os.environ["TESTBED_PORT"])),
        (get("service", "kubernetes", namespace="default")["spec"]["clusterIP"], 443),
        (gateway, 8443),
    ]
    if not current_values().get("allowNodeAccess"):
        shared.append((tenant.pod_of(box.session.name)["status"]["hostIP"], KUBELET_PORT))
    # The node reaches these, which shows that silence below is the policy's doing.
    for target in shared:
        socket.create_connection(target, timeout=10).close()
    targets = [*shared, (neighbour_address, 8000), (neighbour_address, DAEMON_PORT)]
    assert web.reachable(box, *(f"{host}:{port}" for host, port in targets)) == []


def test_a_sandbox_is_unprivileged_and_cannot_change_its_image_or_whom_the_daemon_trusts(box):
    assert box.sh("id -u") != "0\n"
    assert box.sh("grep CapEff /proc/self/status").split() == ["CapEff:", "0" * 16]
    box.sh("touch /workspace/new /tmp/new ~/new")
    for folder in ("/var/tmp", "/.thimble/trust"):
        assert b"Read-only file system" in box.Exec(argv=["touch", f"{folder}/new"]).stderr


def test_a_suspended_sandbox_resumes_on_a_new_pod_with_its_files(tenant, box):
    box.sh("head -c 3000000 /dev/urandom > random; chmod 400 random; echo home > ~/kept; touch /tmp/scratch")
    inventory = "sha256sum random ~/kept; stat -c %a random"
    before = box.sh(inventory)
    first = tenant.pod_of(box.session.name)["metadata"]["uid"]
    box.UpdateSession(suspend=True)
    await_phase(box, "Suspended")
    assert box.sh(f"{inventory}; ls /tmp") == before
    assert tenant.pod_of(box.session.name)["metadata"]["uid"] != first


def test_an_undo_takes_back_a_command_and_a_suspension_sees_a_write_to_mapped_memory(box):
    box.sh("head -c 3000000 /dev/urandom > large; mkdir small; cd small; touch $(seq 600); echo old > ../mapped")
    before = box.sh(EXACT_INVENTORY)
    box.sh("sleep 600 &")
    checkpoint(box)
    box.sh("rm -r small; echo more >> large")
    box.Undo()
    assert (box.sh(EXACT_INVENTORY), sleepers(box)) == (before, ["600"])

    checkpoint(box)
    python(box, "import mmap; file = open('mapped', 'r+b'); mmap.mmap(file.fileno(), 0)[:3] = b'new'")
    box.UpdateSession(suspend=True)
    assert box.sh("cat mapped") == "new\n"
