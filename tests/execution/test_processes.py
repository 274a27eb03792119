"""How commands start, end and are repeated."""

import json
import signal
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest

from harness import BUSYBOX, SYSTEM, Api, Box, eventually, kubectl, refused
from harness.parts import parts
from harness.processes import Events, exists, sleepers
from harness.values import MIB, fields, sha256

# Children that leave the session, lose their parent, and ignore SIGTERM, under a shell that ignores it too.
STUBBORN = """
    sleep 601 &
    trap '' TERM
    sleep 602 &
    setsid sleep 603 &
    (setsid env -i sleep 604 &)
    echo so far; echo and this >&2
    sleep 605
"""
ALL_FIVE = ["601", "602", "603", "604", "605"]
ENDING = ("exit_code", "signal", "timed_out", "cancelled", "stdout", "stderr")
GATED = "echo ran >> runs; until [ -e gate ]; do sleep 0.05; done; echo $RANDOM$RANDOM"


def test_a_background_child_outlives_its_command_and_does_not_hold_up_the_result(box):
    assert box.sh("sleep 600 & echo ok", deadline=20) == "ok\n"
    eventually(lambda: sleepers(box) == ["600"])

    box.sh("(until [ -e gate ]; do sleep 0.05; done; head -c 1000000 /dev/zero && touch wrote) &")
    box.Write(path="gate")
    eventually(lambda: exists(box, "wrote"))


def test_a_timeout_ends_the_whole_tree_and_returns_the_output_so_far(box):
    box.sh("sleep 600 &")
    call = box.Exec(command=STUBBORN, timeout_seconds=5, future=True)
    eventually(lambda: sleepers(box) == ["600", *ALL_FIVE])
    assert fields(call.result(), *ENDING) == {
        "exit_code": 137,
        "signal": 9,
        "timed_out": True,
        "cancelled": False,
        "stdout": b"so far\n",
        "stderr": b"and this\n",
    }
    assert sleepers(box) == ["600"]


def test_a_cancel_or_a_caller_that_leaves_ends_the_whole_tree(box):
    call = box.Exec(command=STUBBORN, future=True)
    eventually(lambda: sleepers(box) == ALL_FIVE)
    (running,) = (process for process in box.ListProcesses().processes if process.running)
    box.ControlProcess(process_id=running.id, control={"cancel": True})
    assert fields(call.result(), *ENDING) == {
        "exit_code": 137,
        "signal": 9,
        "timed_out": False,
        "cancelled": True,
        "stdout": b"so far\n",
        "stderr": b"and this\n",
    }
    assert sleepers(box) == []

    for call in (lambda: box.Exec(command=STUBBORN, future=True), lambda: box.ExecStream(command=STUBBORN)):
        pending = call()
        eventually(lambda: sleepers(box) == ALL_FIVE)
        pending.cancel()
        eventually(lambda: sleepers(box) == [], within=20)


def test_a_thousand_orphans_leave_no_zombie(box):
    box.sh("for i in $(seq 1000); do (: &); done")
    eventually(lambda: box.sh("set -- /proc/[0-9]*; echo $#") == "2\n", within=20)


def test_a_command_gets_its_directory_variables_and_input(tenant):
    box = tenant.open(env={"OF_SESSION": "session", "OF_BOTH": "session"})
    box.MakeDirectory(path="a dir")
    shown = box.sh(
        'pwd; echo "$OF_SESSION $OF_BOTH"; cat', cwd="a dir", env={"OF_BOTH": "two\nlines"}, stdin=b"the input"
    )
    assert shown == "/workspace/a dir\nsession two\nlines\nthe input"
    assert box.sh("pwd; echo $OF_BOTH; cat") == "/workspace\nsession\n"
    assert box.Exec(argv=["printf", "[%s]", "$HOME", "", "a b", "*"]).stdout == b"[$HOME][][a b][*]"
    with refused("FILE_NOT_FOUND"):
        box.Exec(command="true", cwd="missing")

    box.Write(path="plain", content=b"echo with no first line\n")
    assert [box.Exec(argv=[name]).exit_code for name in ("no-such-program", "./plain")] == [127, 126]
    box.Chmod(path="plain", mode=0o755)
    assert box.Exec(argv=["./plain"]).stdout == b"with no first line\n"


def test_a_result_tells_how_the_command_ended_what_it_cost_and_what_allowed_it(new_tenant):
    rule = {"name": "snippets", "verdict": "allow", "match": ["python3 ..."], "inlineCode": True}
    box = new_tenant({"extends": "open", "rules": [rule]}).open()
    source = """
import sys, time
held = b"x" * (64 << 20)
while time.process_time() < 0.3: pass
time.sleep(0.3)
print("out"); print("errors", file=sys.stderr); sys.exit(3)
"""
    argv = ["python3", "-c", source]
    result = box.Exec(argv=argv)
    expected = {
        "exit_code": 3,
        "signal": 0,
        "timed_out": False,
        "out_of_memory": False,
        "stdout_bytes": 4,
        "stderr_bytes": 7,
        "stdout_sha256": sha256(b"out\n"),
        "stderr_sha256": sha256(b"errors\n"),
        "rule": "snippets",
        "policy_version": box.Check(argv=argv).policy_version,
        "incarnation": box.session.incarnation,
    }
    assert fields(result, *expected) == expected
    assert result.policy_version
    assert 0.29 < result.cpu_seconds < result.duration_seconds - 0.25
    assert 64 * MIB < result.peak_memory_bytes < 128 * MIB
    assert fields(box.Exec(command="kill -USR1 $$"), "exit_code", "signal") == {"exit_code": 138, "signal": 10}


def test_a_script_too_long_for_an_argument_runs_and_keeps_its_stdin(box):
    text = "".join(f"line {number} of $no `expansion`\n" for number in range(20_000))
    assert len(text) > 4 * (128 << 10)
    assert box.sh(f"cat > long.txt <<'END'\n{text}END\ncat", stdin=b"the input") == "the input"
    assert box.Read(path="long.txt").content == text.encode()
    with refused("INVALID_ARGUMENT"):
        box.Exec(command="echo " + "x" * MIB)


def test_an_image_without_bash_runs_plain_commands_and_posix_scripts(new_tenant):
    box = new_tenant(template={"image": BUSYBOX}).open()
    assert not exists(box, "/bin/bash")
    assert box.sh("echo plain") == "plain\n"
    assert box.sh('for n in 1 2; do echo "$n" | tr 12 ab; done > out && cat out') == "a\nb\n"
    with refused("NO_SHELL") as refusal:
        box.Exec(command="touch ran; words=(a b); echo ${words[1]}")
    assert "bash" in refusal.message
    assert not exists(box, "ran")


def test_a_request_id_sent_twice_at_once_runs_once(box):
    with ThreadPoolExecutor(8) as pool:
        calls = [pool.submit(box.Exec, command=GATED, request_id="once") for _ in range(8)]
        eventually(lambda: exists(box, "runs"))
        box.Write(path="gate")
        results = [call.result() for call in calls]
    assert box.sh("cat runs") == "ran\n"
    assert len({(result.process_id, result.stdout) for result in results}) == 1
    assert sorted(result.replayed for result in results) == [False] + [True] * 7

    with refused("REQUEST_ID_REUSED"):
        box.Exec(command="echo another", request_id="once")
    assert not box.Exec(command=GATED, request_id="twice").replayed
    assert box.sh("cat runs") == "ran\nran\n"


def test_a_retry_after_a_lost_reply_gets_the_result_of_the_first_run(tenant, box):
    doomed = Box(Api(tenant.keys["agent"]), box.thread, box.session)
    first = doomed.Exec(command=GATED, request_id="once", future=True)
    eventually(lambda: exists(box, "runs"))
    doomed.api.channel.close()
    assert first.code() == grpc.StatusCode.CANCELLED
    box.Write(path="gate")
    eventually(lambda: not any(process.running for process in box.ListProcesses().processes))

    retried = box.Exec(command=GATED, request_id="once")
    assert fields(retried, "exit_code", "cancelled", "replayed") == {
        "exit_code": 0,
        "cancelled": False,
        "replayed": True,
    }
    assert Events(box.ExecStream(command=GATED, request_id="once")).finish().stdout == retried.stdout != b""
    assert box.sh("cat runs") == "ran\n"


def test_a_detached_process_is_listed_fed_signalled_and_awaited(box):
    script = """
import signal, sys
signal.signal(signal.SIGUSR1, lambda *_: sys.exit(7))
for line in sys.stdin: print(line.upper(), end="", flush=True)
print("closed", flush=True)
signal.pause()
"""
    process = box.StartProcess(argv=["python3", "-c", script], open_stdin=True)
    assert [(listed.id, listed.running) for listed in box.ListProcesses().processes] == [(process.id, True)]
    box.ControlProcess(process_id=process.id, control={"stdin": b"one\n"})
    for action in ("cancel", "close_stdin"):
        with refused("INVALID_ARGUMENT"):
            box.ControlProcess(process_id=process.id, control={action: False})
    box.ControlProcess(process_id=process.id, control={"close_stdin": True})
    Events(box.AttachProcess(process_id=process.id)).until(b"ONE\nclosed\n").call.cancel()
    with refused("NO_INPUT"):
        box.ControlProcess(process_id=process.id, control={"stdin": b"late\n"})

    box.ControlProcess(process_id=process.id, control={"signal": signal.SIGUSR1})
    result = box.WaitProcess(process_id=process.id)
    assert (result.exit_code, result.stdout) == (7, b"ONE\nclosed\n")
    assert [(listed.running, listed.exit_code) for listed in box.ListProcesses().processes] == [(False, 7)]
    assert Events(box.AttachProcess(process_id=process.id, stdout_offset=4), 4).finish().stdout == b"closed\n"
    with refused("PROCESS_NOT_FOUND"):
        box.WaitProcess(process_id="unknown")


def test_the_cli_manages_detached_processes(tenant, box):
    def process(verb, *args, **options):
        return tenant.cli("process", verb, box.thread, *args, **options)

    copier = process("start", "--interactive", "-c", "cat; echo end >&2; exit 5").stdout.strip()
    process("write", copier, "--close", input="typed\n")
    waited = process("wait", copier, check=False)
    assert (waited.returncode, waited.stdout, waited.stderr) == (5, "typed\n", "end\n")
    attached = process("attach", copier, "--stdout-offset", "2", "--stderr-offset", "4", check=False)
    assert (attached.returncode, attached.stdout, attached.stderr) == (5, "ped\n", "")

    signalled, cancelled, _ = (process("start", "--", "sleep", "600").stdout.strip() for _ in range(3))
    process("signal", signalled, "2")
    process("cancel", cancelled)
    assert process("wait", signalled, check=False).returncode == 130
    assert "cancelled" in process("wait", cancelled, check=False).stderr
    states = [" ".join(line.split()[-4:]) for line in process("list").stdout.splitlines()[2:]]
    assert states[:2] == ["exit 130 sleep 600", "exit 143 sleep 600"]
    assert states[2].endswith("running sleep 600")
    assert len(json.loads(process("list", "-o", "json").stdout)["processes"]) == 4

    late = tenant.cli("exec", box.thread, "--timeout", "1s", "-c", "echo so far; sleep 600", check=False)
    assert (late.returncode, late.stdout) == (124, "so far\n")


@pytest.mark.alone
def test_processes_survive_a_gateway_restart_and_output_resumes_with_no_gap_or_repeat(box):
    count = "n=0; until [ -e gate ]; do echo $((n += 1)); echo -$n >&2; sleep 0.02; done; echo $n > last"
    process = box.StartProcess(command=count)
    before = Events(box.AttachProcess(process_id=process.id)).until(b"\n5\n")
    pending = box.Exec(command=GATED, request_id="once", future=True)
    eventually(lambda: exists(box, "runs"))

    kubectl("delete", "pod", *(pod["metadata"]["name"] for pod in parts("gateway")), "--wait=false", namespace=SYSTEM)
    with refused("UNAVAILABLE"):
        before.finish()
    assert pending.code() == grpc.StatusCode.UNAVAILABLE
    kubectl("rollout", "status", "deployment/thimble-gateway", "--timeout=120s", namespace=SYSTEM)

    def listed():
        try:
            return box.ListProcesses(deadline=2).processes[0]
        except grpc.RpcError:
            return None

    assert eventually(listed).running
    eventually(lambda: box.ListProcesses().processes[0].stdout_bytes > len(before.stdout))
    offsets = {f"{name}_offset": offset for name, offset in before.offsets.items()}
    after = Events(box.AttachProcess(process_id=process.id, **offsets), **offsets)
    box.Write(path="gate")
    assert after.finish().result.exit_code == 0
    numbers = range(1, int(box.sh("cat last")) + 1)
    assert (before.stdout + after.stdout).decode() == "".join(f"{number}\n" for number in numbers)
    assert (before.stderr + after.stderr).decode() == "".join(f"-{number}\n" for number in numbers)

    retried = box.Exec(command=GATED, request_id="once")
    assert (retried.exit_code, retried.replayed, box.sh("cat runs")) == (0, True, "ran\n")
