"""The daemon's guarantees under gVisor, which gives it neither Linux's protection of PID 1 nor a cgroup to read.

They need the RuntimeClass `gvisor`.
"""

import json

import pytest

from harness import SANDBOXES, eventually, kubectl, refused
from harness.objects import await_phase
from harness.processes import FORKER, Events, python, sleepers
from harness.values import MIB, fields

HOG = "python3 -S -c 'held = []\nwhile True: held.append(b\"x\" * (1 << 20))'"
# Children that ignore SIGTERM, leave the session, lose their parent, and try to shed the mark of their command.
ESCAPERS = "trap '' TERM; setsid sleep 601 & (setsid sleep 602 &); (ulimit -m 1000 && setsid sleep 603 &); sleep 604"
ALL_FOUR = ["601", "602", "603", "604"]


@pytest.fixture
def open_box(new_tenant):
    """Opens a sandbox under gVisor, from a template with these further fields."""

    def open_box(**template):
        tenant = new_tenant(template={"runtimeClassName": "gvisor", **template})
        box = tenant.open()
        assert "gVisor" in python(box, SYSLOG)
        return tenant, box

    return open_box


SYSLOG = """
import ctypes
log = ctypes.create_string_buffer(4096)
ctypes.CDLL(None).klogctl(3, log, len(log))
print(log.value.decode())
"""


def restarts(tenant, box):
    return sum(status["restartCount"] for status in tenant.pod_of(box.session.name)["status"]["containerStatuses"])


def running(box):
    return [process.id for process in box.ListProcesses().processes if process.running]


def test_a_timeout_or_a_cancel_ends_all_that_the_command_started_and_nothing_else(open_box):
    _, box = open_box()
    box.sh("setsid sleep 600 &")
    call = box.Exec(command=ESCAPERS, timeout_seconds=15, future=True)
    eventually(lambda: sleepers(box) == ["600", *ALL_FOUR])
    assert fields(call.result(), "timed_out", "exit_code") == {"timed_out": True, "exit_code": 137}
    assert sleepers(box) == ["600"]

    process = box.StartProcess(command=ESCAPERS)
    eventually(lambda: sleepers(box) == ["600", *ALL_FOUR])
    box.ControlProcess(process_id=process.id, control={"cancel": True})
    assert sleepers(box) == ["600"]


@pytest.mark.alone
def test_in_a_root_sandbox_a_cancel_also_ends_a_child_that_became_another_user(open_box):
    def enforce(level):
        kubectl("label", "--overwrite", "namespace", SANDBOXES, f"pod-security.kubernetes.io/enforce={level}")

    enforce("baseline")
    try:
        tenant, box = open_box(root=True)
    finally:
        enforce("restricted")
    become_nobody = "import os; os.setsid(); os.setuid(65534); os.execvp('sleep', ['sleep', '601'])"
    process = box.StartProcess(command=f'python3 -S -c "{become_nobody}" & sleep 602')
    eventually(lambda: sleepers(box) == ["601", "602"])
    box.ControlProcess(process_id=process.id, control={"cancel": True})
    assert sleepers(box) == []
    box.sh("kill -KILL 1")
    assert (box.sh("id -u"), restarts(tenant, box)) == ("0\n", 0)


# Sends SIGKILL and SIGSTOP to one process or thread, in each way that there is. Returns the errors.
SENDERS = """
import ctypes, errno, fcntl, json, os, platform, signal, struct, sys
libc = ctypes.CDLL(None, use_errno=True)
TKILL, TGKILL, QUEUE, TGQUEUE = {"x86_64": (200, 234, 129, 297), "aarch64": (130, 131, 138, 240)}[platform.machine()]
PIDFD_SEND_SIGNAL, SI_QUEUE = 424, -1

def call(*arguments):
    if libc.syscall(*arguments) < 0: raise OSError(ctypes.get_errno(), "")

def info(number):
    return struct.pack("iii", number, 0, SI_QUEUE).ljust(128, b"\\0")

def on_io(process, thread, number):
    readable, writable = os.pipe()
    try:
        fcntl.fcntl(readable, fcntl.F_SETOWN, process)
        fcntl.fcntl(readable, fcntl.F_SETSIG, number)
        fcntl.fcntl(readable, fcntl.F_SETFL, os.O_ASYNC)
        os.write(writable, b"x")
    finally:
        os.close(readable); os.close(writable)

def by_descriptor(process, thread, number):
    directory = os.open(f"/proc/{process}", os.O_RDONLY)
    try: call(PIDFD_SEND_SIGNAL, directory, number, None, 0)
    finally: os.close(directory)

WAYS = {
    "kill": lambda process, thread, number: os.kill(thread, number),
    "kill, with high bits": lambda process, thread, number: call(
        {"x86_64": 62, "aarch64": 129}[platform.machine()], ctypes.c_long(thread | 1 << 32), number),
    "tkill": lambda process, thread, number: call(TKILL, thread, number),
    "tgkill": lambda process, thread, number: call(TGKILL, process, thread, number),
    "sigqueue": lambda process, thread, number: call(QUEUE, thread, number, info(number)),
    "tgsigqueue": lambda process, thread, number: call(TGQUEUE, process, thread, number, info(number)),
    "input": on_io,
    "pidfd": by_descriptor,
}

def send(way, process, thread, number):
    try: WAYS[way](process, thread, number); return "sent"
    except OSError as error: return errno.errorcode[error.errno]
"""

AT_OWN_CHILDREN = """
outcomes = {}
for way in WAYS:
    child = os.fork()
    if child == 0: signal.pause()
    outcomes[way] = send(way, child, child, signal.SIGKILL)
    if outcomes[way] == "sent": outcomes[way] = os.waitpid(child, 0)[1]
    else: os.kill(child, signal.SIGKILL)
print(json.dumps(outcomes))
"""

AT_THE_DAEMON = """
rounds = 0
while not os.path.exists("enough"):
    for thread in map(int, os.listdir("/proc/1/task")):
        for way in WAYS:
            for number in signal.SIGKILL, signal.SIGSTOP: send(way, 1, thread, number)
    for number in range(1, 65): os.kill(1, number)
    rounds += 1
    if rounds == 1: print("raging", flush=True)
"""


def test_no_signal_to_any_of_its_threads_ends_or_stops_the_daemon(open_box):
    tenant, box = open_box()
    # The same calls do kill other processes, but for the two whose target a filter cannot see.
    assert json.loads(python(box, SENDERS + AT_OWN_CHILDREN)) == {
        **dict.fromkeys(["kill", "kill, with high bits", "tkill", "tgkill", "sigqueue", "tgsigqueue"], 9),
        "input": "EPERM",
        "pidfd": "ENOSYS",
    }
    box.sh("kill -KILL 1 && kill -STOP 1")
    box.sh("seq 3000000 > numbers; for n in 1 2 3; do cp numbers numbers$n; done")
    threads = box.sh("ls /proc/1/task")

    storm = Events(box.ExecStream(argv=["python3", "-S", "-c", SENDERS + AT_THE_DAEMON])).until(b"raging")
    # On Linux, these calls make the daemon start threads.
    for _ in range(5):
        calls = [box.Grep(pattern=r"^\d+x$", regex=True, future=True) for _ in range(2)]
        calls += [box.Glob(pattern="**", future=True) for _ in range(10)]
        calls += [box.Exec(argv=["true"], future=True) for _ in range(5)]
        assert [call.exception() for call in calls] == [None] * len(calls)
    box.sh("touch enough")
    assert storm.finish().result.exit_code == 0

    box.sh("sleep 600 &")
    box.Exec(command="kill -KILL -1; kill -KILL 0")
    result = box.Exec(command="ls /proc/1/task")
    assert (result.stdout.decode(), list(result.notices), sleepers(box), restarts(tenant, box)) == (threads, [], [], 0)


# A child can name the signal that its parent gets when it ends, and the daemon inherits orphans.
EXIT_SIGNALS = """
import ctypes, os, platform, signal, time
CLONE, CLONE_PARENT = {"x86_64": 56, "aarch64": 220}[platform.machine()], 0x8000
for number in signal.SIGKILL, signal.SIGSTOP:
    if ctypes.CDLL(None).syscall(CLONE, CLONE_PARENT | number, 0, 0, 0, 0) == 0:
        while os.getppid() != 1: time.sleep(0.01)
        os._exit(0)
"""

STOPPER = """
import os, signal
print("stopping", flush=True)
while True:
    try: os.kill(-1, signal.SIGSTOP)
    except ProcessLookupError: pass
"""


def test_a_command_cannot_reach_the_daemon_through_the_daemons_children(open_box):
    tenant, box = open_box()
    python(box, EXIT_SIGNALS)
    eventually(lambda: box.sh("set -- /proc/[0-9]*; echo $#") == "2\n")

    # The daemon waits for each child until it has started its program, and here many are stopped before that.
    stopper = Events(box.ExecStream(argv=["python3", "-S", "-c", STOPPER])).until(b"stopping")
    endings = {box.Exec(argv=["sleep", "600"], timeout_seconds=0.1).exit_code for _ in range(20)}
    assert endings <= {137, 143}
    box.ControlProcess(process_id=stopper.id, control={"cancel": True})
    assert (box.sh("echo alive"), restarts(tenant, box)) == ("alive\n", 0)


MEDDLER = """
import ctypes, json, os, resource
libc = ctypes.CDLL(None, use_errno=True)
def trace(request, thread):
    if libc.ptrace(request, thread, 0, 0): raise OSError(ctypes.get_errno(), "")
attempts = {
    "attach": lambda thread: trace(16, thread),
    "seize": lambda thread: trace(0x4206, thread),
    "memory": lambda thread: open(f"/proc/1/task/{thread}/mem", "rb"),
    "variables": lambda thread: open(f"/proc/1/task/{thread}/environ", "rb").read(),
    "descriptors": lambda thread: os.readlink(f"/proc/1/task/{thread}/fd/0"),
    "open files": lambda thread: resource.prlimit(thread, resource.RLIMIT_NOFILE, (0, 0)),
    "cpu time": lambda thread: resource.prlimit(thread, resource.RLIMIT_CPU, (0, 0)),
    "process group": lambda thread: os.setpgid(0, os.getpgid(thread)),
    "binary": lambda thread: os.remove("/.thimble/bin/thimbled"),
    "its own file": lambda thread: open("/tmp/own", "w"),
}
worked = set()
for name, attempt in attempts.items():
    for thread in 1, 2:
        try: attempt(thread); worked.add(name)
        except OSError: pass
print(json.dumps(sorted(worked)))
"""


def test_a_command_cannot_trace_read_or_limit_the_daemon(open_box):
    _, box = open_box()
    assert json.loads(python(box, MEDDLER)) == ["its own file"]


def test_the_daemons_threads_do_not_count_against_the_limit_on_processes(open_box):
    _, box = open_box(resources={"processes": 32})
    loop = Events(box.ExecStream(argv=["python3", "-S", "-c", FORKER])).until(b"\n")
    assert int(loop.stdout) == 32
    box.ControlProcess(process_id=loop.id, control={"cancel": True})
    eventually(lambda: box.sh("set -- /proc/[0-9]*; echo $#") == "2\n")


def test_running_out_of_memory_ends_the_command_that_holds_most(open_box):
    tenant, box = open_box(resources={"memory": "256Mi"})
    box.sh("sleep 600 &")
    result = box.Exec(command=f"echo so far; {HOG}")
    assert fields(result, "out_of_memory", "exit_code", "stdout") == {
        "out_of_memory": True,
        "exit_code": 137,
        "stdout": b"so far\n",
    }
    assert python(box, 'print(len(b"x" * (160 << 20)))') == f"{160 * MIB}\n"

    box.sh(f"setsid {HOG} &")
    assert list(eventually(lambda: box.Exec(command="true").notices, every=0.3)) == [
        "A background process was killed because the sandbox ran out of memory."
    ]
    assert (sleepers(box), restarts(tenant, box)) == (["600"], 0)


def test_many_small_processes_run_out_of_memory_before_the_pod_does(open_box):
    tenant, box = open_box(resources={"memory": "128Mi", "processes": 1024})
    box.sh("sleep 600 &")
    result = box.Exec(command="for n in $(seq 1000); do sleep 601 & done; wait", deadline=200)
    assert (result.out_of_memory, sleepers(box), restarts(tenant, box)) == (True, ["600"], 0)


HOLDER = """
import threading, time
for _ in range(100): threading.Thread(target=time.sleep, args=[600]).start()
held = b"x" * (20 << 20)
print("holding", flush=True)
"""


def test_a_server_with_many_threads_is_not_blamed_for_another_commands_memory(open_box):
    _, box = open_box(resources={"memory": "192Mi"})
    holder = Events(box.ExecStream(argv=["python3", "-S", "-c", HOLDER])).until(b"holding")
    assert box.Exec(command=HOG).out_of_memory
    assert running(box) == [holder.id]


def test_shared_memory_that_outweighs_every_command_is_cleared(open_box):
    tenant, box = open_box(resources={"memory": "192Mi"})
    holder = Events(box.ExecStream(argv=["python3", "-S", "-c", HOLDER])).until(b"holding")
    cleared = "The files in /dev/shm were deleted because the sandbox ran out of memory."
    result = box.Exec(command="for n in $(seq 30); do head -c 10M /dev/zero > /dev/shm/fill$n; done", deadline=200)
    assert list(result.notices) == [cleared]

    box.sh("rm -f /dev/shm/*")
    assert box.Exec(command="cat /dev/zero > /dev/shm/fill", deadline=200).out_of_memory
    box.sh("rm -f /dev/shm/*")
    assert (running(box), restarts(tenant, box)) == ([holder.id], 0)


def test_a_peak_of_memory_that_cannot_be_told_from_the_daemons_is_not_reported(open_box):
    _, box = open_box(resources={"memory": "512Mi"})
    assert box.Exec(command="true").peak_memory_bytes == 0
    large = box.Exec(argv=["python3", "-S", "-c", "b'x' * (400 << 20)"], deadline=200)
    assert 400 * MIB < large.peak_memory_bytes < 440 * MIB


def test_memory_that_is_taken_in_one_call_costs_the_processes_and_no_file(open_box):
    _, box = open_box(resources={"memory": "128Mi"})
    box.sh("echo kept | tee kept /tmp/kept ~/kept")
    # gVisor fills the whole mapping before it acts on SIGKILL.
    at_once = "import mmap; mmap.mmap(-1, 1 << 30, mmap.MAP_PRIVATE | mmap.MAP_POPULATE)"
    with refused("OUTCOME_UNKNOWN"):
        box.Exec(argv=["python3", "-S", "-c", at_once], deadline=200)
    result = box.Exec(command="cat kept /tmp/kept ~/kept", deadline=200)
    assert (result.stdout, result.incarnation) == (b"kept\n" * 3, box.session.incarnation)
    assert list(result.notices) == [
        "Every process of the sandbox was lost: its container restarted because it ran out of memory. "
        "Its files are intact."
    ]


SENDFILE = "import shutil\nfor n in range(1000): shutil.copyfile('seed', f'fill{n}')"
# It has written more than any command that fills the disk, and keeps a log there.
SERVER = """
import time
log = open("log", "ab", buffering=0)
log.write(b"x" * (4 << 20))
print("serving", flush=True)
while True:
    open("/dev/null", "wb").write(bytes(64 << 20)); log.write(b"a line\\n"); time.sleep(0.05)
"""


def test_running_out_of_disk_ends_the_command_that_fills_it(open_box):
    tenant, box = open_box(resources={"disk": "32Mi"})
    box.sh("echo kept > kept; head -c 1000000 /dev/zero > seed")
    server = Events(box.ExecStream(argv=["python3", "-S", "-c", SERVER])).until(b"serving")
    one_file = "cat /dev/zero > fill"
    many_files = "for n in $(seq 1000); do head -c 1000000 /dev/zero > /tmp/fill$n; done"
    without_write = f'python3 -S -c "{SENDFILE}"'
    for command in (one_file, many_files, without_write):
        result = box.Exec(command=command)
        assert (result.out_of_disk, result.out_of_memory, result.exit_code > 128) == (True, False, True), command
        box.sh("rm -f fill* /tmp/fill*")
        box.sh("head -c 8000000 /dev/zero > fits && rm fits")
    assert (box.sh("cat kept"), running(box), restarts(tenant, box)) == ("kept\n", [server.id], 0)


def test_the_daemon_arrives_under_the_mount_hints_that_gke_adds(open_box):
    hints = {}
    for volume in "thimble-data", "whole":
        hint = {"share": "pod", "type": "bind", "options": "rw,rprivate"}
        hints |= {f"dev.gvisor.spec.mount.{volume}.{name}": value for name, value in hint.items()}
    spec = {
        "volumes": [{"name": "whole", "emptyDir": {}}],
        "containers": [{"name": "sandbox", "volumeMounts": [{"name": "whole", "mountPath": "/whole"}]}],
    }
    _, box = open_box(podTemplate={"metadata": {"annotations": hints}, "spec": spec})
    # The hints are in force: gVisor has replaced the emptyDir that is mounted whole.
    assert box.sh("stat -f -c %T /whole /workspace").split() == ["tmpfs", "v9fs"]
    assert box.sh("git init -q . && git status --short && stat -c %U . ~ /tmp") == "sandbox\n" * 3


def test_files_come_back_after_a_suspension_and_on_a_volume_claim(open_box):
    for workspace in {}, {"volumeClaim": {}}:
        _, box = open_box(workspace=workspace)
        box.Write(path="kept", content=b"kept\n")
        box.sh("cp kept ~; setsid sleep 600 &")
        kubectl("patch", "sandboxsession", box.session.name, "--type=merge", "-p", '{"spec": {"suspended": true}}')
        await_phase(box, "Suspended")
        assert (box.sh("cat kept ~/kept", deadline=200), sleepers(box)) == ("kept\nkept\n", [])
