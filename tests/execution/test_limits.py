"""A command cannot take its sandbox, its daemon or its neighbours down, and the agent learns what was lost."""

import json
import signal

from harness import eventually, kubectl, refused
from harness.files import names
from harness.parts import Container
from harness.processes import FORKER, Events, exists, python, sleepers
from harness.values import MIB, fields

HOG = "python3 -S -c 'held = []\nwhile True: held.append(b\"x\" * (1 << 20))'"


def restarts(tenant, box):
    return sum(status["restartCount"] for status in tenant.pod_of(box.session.name)["status"]["containerStatuses"])


def test_running_out_of_memory_is_reported_and_the_session_goes_on(new_tenant):
    tenant = new_tenant(template={"resources": {"memory": "128Mi"}})
    box = tenant.open()
    box.sh("sleep 600 &")
    result = box.Exec(command=f"echo so far; {HOG}")
    assert fields(result, "out_of_memory", "out_of_disk", "exit_code", "stdout") == {
        "out_of_memory": True,
        "out_of_disk": False,
        "exit_code": 137,
        "stdout": b"so far\n",
    }
    assert "ran out of memory" in tenant.cli("exec", box.thread, "-c", HOG, check=False).stderr
    assert not box.Exec(command="kill -KILL $$").out_of_memory
    assert python(box, 'print(len(b"x" * (64 << 20)))') == f"{64 * MIB}\n"
    assert (sleepers(box), restarts(tenant, box)) == (["600"], 0)


def test_the_daemon_stops_a_growing_command_before_the_kernel_does(new_tenant):
    box = new_tenant(template={"resources": {"memory": "64Mi"}}).open()
    slow_hog = "import time\nheld = []\nwhile True: held.append(b'x' * (1 << 20)); time.sleep(0.04)"
    box.Write(path="hog.py", content=slow_hog.encode())
    assert box.Exec(command="python3 -S hog.py").out_of_memory

    box.sh("python3 -S hog.py &")
    assert list(eventually(lambda: box.Exec(command="true").notices, every=0.3)) == [
        "A background process was killed because the sandbox ran out of memory."
    ]
    counters = "/sys/fs/cgroup/memory.events /sys/fs/cgroup/memory/memory.oom_control"
    assert box.sh(f"cat {counters} 2>/dev/null | grep '^oom_kill '") == "oom_kill 0\n"


def test_running_out_of_disk_is_reported_and_the_session_goes_on(new_tenant):
    box = new_tenant(template={"resources": {"disk": "32Mi"}}).open()
    box.sh("echo kept > kept; sleep 600 &")
    one_file = "cat /dev/zero > fill"
    many_files = "for n in $(seq 1000); do head -c 1000000 /dev/zero > /tmp/fill$n; done"
    for command in (one_file, many_files):
        result = box.Exec(command=command)
        assert (result.out_of_disk, result.out_of_memory, result.exit_code > 128) == (True, False, True)
        box.sh("rm -f fill /tmp/fill*")
        box.sh("head -c 8000000 /dev/zero > fits && rm fits")
    assert (box.sh("cat kept"), sleepers(box)) == ("kept\n", ["600"])


def test_the_logs_of_running_commands_cannot_fill_the_pod(box):
    def start(command):
        return box.StartProcess(command=f"{command}; sleep 600").id

    def ended():
        return [process.id for process in box.ListProcesses().processes if not process.running]

    largest = start("head -c 60M /dev/zero; head -c 60M /dev/zero >&2")
    eventually(lambda: box.ListProcesses().processes[0].stderr_bytes == 60 * MIB)
    others = [start("head -c 60M /dev/zero") for _ in range(11)]
    eventually(ended, within=60)
    result = box.WaitProcess(process_id=largest)
    assert result.out_of_disk
    assert "The logs of running commands passed 768 MiB" in result.notices[0]
    eventually(lambda: len(sleepers(box)) == len(others))
    assert not set(ended()) & set(others)


def test_a_container_restart_keeps_the_files_and_the_next_call_learns_of_it(tenant, box):
    same_files = {"incarnation": box.session.incarnation}
    box.sh("echo kept | tee kept /tmp/kept ~/kept")
    box.Mark()
    server = box.StartProcess(command="sleep 600")
    once = {"command": "echo ran >> runs; sleep 600", "request_id": "once"}
    caught = box.Exec(**once, future=True)
    eventually(lambda: exists(box, "runs"))

    Container.daemon(tenant, box).signal(signal.SIGKILL)
    with refused("OUTCOME_UNKNOWN"):
        caught.result()
    result = box.Exec(command="cat kept /tmp/kept ~/kept", options=same_files)
    assert (result.stdout, result.incarnation) == (b"kept\n" * 3, box.session.incarnation)
    assert list(result.notices) == [
        "Every process of the sandbox was lost: its container restarted (Error). Its files are intact."
    ]
    assert list(box.Exec(command="true").notices) == []

    with refused("PROCESS_NOT_FOUND"):
        box.WaitProcess(process_id=server.id)
    with refused("OUTCOME_UNKNOWN"):
        box.Exec(**once)
    assert box.sh("cat runs") == "ran\n"
    assert list(box.Diff())[-1].files == 1


def test_a_restart_for_memory_names_that_cause(new_tenant):
    tenant = new_tenant(template={"resources": {"memory": "64Mi"}})
    box = tenant.open()
    box.sh("echo kept > kept")
    daemon = Container.daemon(tenant, box)
    # On cgroup v2 the kernel ends the whole container once it has killed one process. Here the test does that.
    # The daemon is paused, or it might step in first.
    box.StartProcess(command=f"touch waiting; until [ -e gate ]; do sleep 0.05; done; {HOG}; touch killed")
    workspace = daemon.path / "root" / "workspace"
    # A starting shell looks its user up, with a `connect` that a paused daemon would hold.
    eventually((workspace / "waiting").exists)
    daemon.signal(signal.SIGSTOP)
    try:
        (workspace / "gate").touch()
        eventually((workspace / "killed").exists)
    finally:
        daemon.signal(signal.SIGKILL)
    eventually(lambda: restarts(tenant, box), every=0.5)

    result = box.Exec(command="cat kept")
    assert (result.stdout, result.incarnation) == (b"kept\n", box.session.incarnation)
    assert list(result.notices) == [
        "Every process of the sandbox was lost: its container restarted because it ran out of memory. "
        "Its files are intact."
    ]


def test_when_the_pod_is_lost_the_next_call_learns_what_was_lost_and_why(tenant, box):
    box.sh("echo gone > gone")
    pod = tenant.pod_of(box.session.name)["metadata"]["name"]
    # A pod that is deleted while its daemon runs has its files saved, so this one is evicted as by the kubelet.
    status = {"phase": "Failed", "reason": "Evicted", "message": "The node was low on resource: memory."}
    kubectl("patch", "pod", pod, "--subresource=status", "--type=merge", "-p", json.dumps({"status": status}))
    eventually(lambda: box.GetSession().incarnation != box.session.incarnation, every=0.3)

    loss = (
        "The sandbox's pod was lost (The node was low on resource: memory). No checkpoint had been saved; "
        "later changes, /tmp and all processes are gone."
    )
    with refused("INCARNATION_CHANGED") as refusal:
        box.Exec(command="touch ran", options={"incarnation": box.session.incarnation})
    assert loss in refusal.message
    result = box.Exec(command="true", options=refusal.metadata)
    assert (list(result.notices), names(box), box.GetSession().loss) == ([loss], [], loss)


MEDDLER = """
import ctypes, json, os, resource
libc = ctypes.CDLL(None, use_errno=True)
def trace(request):
    if libc.ptrace(request, 1, 0, 0): raise OSError(ctypes.get_errno(), "")
attempts = {
    "attach": lambda: trace(16),
    "seize": lambda: trace(0x4206),
    "memory": lambda: open("/proc/1/mem", "rb"),
    "variables": lambda: open("/proc/1/environ", "rb"),
    "descriptors": lambda: os.readlink("/proc/1/fd/0"),
    "oom score": lambda: open("/proc/1/oom_score_adj", "w"),
    "open files": lambda: resource.prlimit(1, resource.RLIMIT_NOFILE, (0, 0)),
    "cpu time": lambda: resource.prlimit(1, resource.RLIMIT_CPU, (0, 0)),
    "nice": lambda: os.setpriority(os.PRIO_PROCESS, 1, 19),
    "nice of the user": lambda: os.setpriority(os.PRIO_USER, os.getuid(), 19),
    "scheduler": lambda: os.sched_setscheduler(1, os.SCHED_IDLE, os.sched_param(0)),
    "affinity": lambda: os.sched_setaffinity(1, {0}),
    "binary": lambda: os.remove("/.thimble/bin/thimbled"),
    "trust": lambda: open("/.thimble/trust/internal-ca.crt", "w"),
    "its own file": lambda: open("/tmp/own", "w"),
}
worked = []
for name, attempt in attempts.items():
    try: attempt(); worked.append(name)
    except OSError: pass
print(json.dumps(worked))
"""

CALLER = """
import socket, ssl, sys
context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
for host in "127.0.0.1", sys.argv[1]:
    tcp = socket.create_connection((host, 7411), 10)
    try: context.wrap_socket(tcp); print("handshake")
    except (ssl.SSLError, ConnectionError): print("dropped")
held = [socket.create_connection(("127.0.0.1", 7411), 10) for _ in range(500)]
print("holding", flush=True)
sys.stdin.read()
"""


STORM = """
import os
print("raging", flush=True)
while True:
    for number in range(1, 65): os.kill(1, number)
"""


def test_no_storm_of_signals_ends_the_daemon_while_it_starts_threads_and_commands(tenant, box):
    storm = Events(box.ExecStream(argv=["python3", "-S", "-c", STORM]))
    storm.until(b"raging")
    for _ in range(60):
        calls = [box.Glob(pattern="**", future=True) for _ in range(20)]
        calls += [box.Exec(argv=["true"], future=True) for _ in range(10)]
        assert not any(call.exception() for call in calls)
        assert box.sh("grep -E '^Sig(Blk|Ign)' /proc/self/status | cut -f2") == f"{0:016}\n" * 2
    assert [process.id for process in box.ListProcesses().processes if process.running] == [storm.id]
    assert restarts(tenant, box) == 0


def test_a_command_cannot_stop_starve_trace_or_command_the_daemon(tenant, box):
    assert json.loads(python(box, MEDDLER)) == ["its own file"]

    address = tenant.pod_of(box.session.name)["status"]["podIP"]
    caller = Events(box.ExecStream(argv=["python3", "-c", CALLER, address], open_stdin=True))
    assert caller.until(b"holding\n").stdout == b"dropped\ndropped\nholding\n"

    busy = box.StartProcess(command="for n in $(seq 16); do while :; do :; done & done; wait")
    assert box.Exec(command="sleep 600", timeout_seconds=0.5, deadline=20).timed_out
    box.ControlProcess(process_id=busy.id, control={"cancel": True}, deadline=20)

    box.Exec(command="kill -KILL -1")
    result = box.Exec(command="echo alive")
    assert (result.stdout, list(result.notices), restarts(tenant, box)) == (b"alive\n", [], 0)


OPENER = """
import os, resource
try: resource.setrlimit(resource.RLIMIT_NOFILE, (100_000, 100_000))
except ValueError: pass
try:
    while (last := os.dup(0)) < 50_000: pass
except OSError: pass
print(last + 1)
"""


def test_a_fork_loop_stops_at_the_limit_while_another_sandbox_still_runs_commands(new_tenant):
    tenant = new_tenant(template={"resources": {"processes": 32}})
    boxes = tenant.open(), tenant.open()
    loops = []
    for box in boxes:
        assert box.sh("echo one | cat | cat") == "one\n"
        loops.append(Events(box.ExecStream(argv=["python3", "-S", "-c", FORKER])).until(b"\n"))
    # The neighbour gets as many as the first, which is still at its limit.
    assert [int(loop.stdout) for loop in loops] == [32, 32]

    full = boxes[0]
    full.Write(path="note", content=b"files still work")
    assert full.Read(path="note").content == b"files still work"
    full.ControlProcess(process_id=loops[0].id, control={"cancel": True})
    eventually(lambda: full.sh("set -- /proc/[0-9]*; echo $#") == "2\n")
    assert python(full, OPENER) == "16384\n"
