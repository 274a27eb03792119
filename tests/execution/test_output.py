"""Input and output arrive exactly, at any size and any pace."""

import os
import random
import select
import socket
import threading
import time
from contextlib import contextmanager, suppress

from harness import Api, Box
from harness.cluster import plateau
from harness.files import upload
from harness.parts import Container, flat_gateway, flat_memory
from harness.processes import Events, interaction
from harness.values import MIB, fields, sha256

AWKWARD = b"\xff\xfe\x00\x00caf\xe9 \xc3\r\n\x1b[2J" + bytes(range(256)) + b"no final newline"


def test_output_is_byte_exact_by_every_route(tenant, box):
    box.Write(path="out", content=AWKWARD)
    box.Write(path="err", content=AWKWARD[::-1])
    command, expected = "cat out; cat err >&2", (AWKWARD, AWKWARD[::-1])
    result = box.Exec(command=command)
    routes = [
        result,
        Events(box.ExecStream(command=command)).finish(),
        Events(box.AttachProcess(process_id=result.process_id)).finish(),
        box.WaitProcess(process_id=result.process_id),
        tenant.cli("exec", box.thread, "-c", command, text=False),
    ]
    assert [(route.stdout, route.stderr) for route in routes] == [expected] * len(routes)
    assert box.Exec(argv=["cat"], stdin=AWKWARD).stdout == AWKWARD
    for flag in ("--stdin", "--interactive"):
        assert tenant.cli("exec", box.thread, flag, "--", "cat", input=AWKWARD, text=False).stdout == AWKWARD


def test_output_streams_while_the_command_waits_for_input_and_signals(box):
    script = "trap 'echo caught; exit 4' INT; printf 'name? '; read name; echo hello $name; read never"
    with interaction(box, command=script, open_stdin=True) as (events, send):
        events.until(b"name? ")
        send(stdin=b"world\n")
        events.until(b"hello world\n")
        send(signal=2)
        assert (events.finish().stdout, events.result.exit_code) == (b"name? hello world\ncaught\n", 4)


def test_cat_returns_all_of_50_mib_of_stdin_after_it_is_closed(box):
    data = random.randbytes(50 * MIB)
    start = {"start": {"thread": box.thread, "argv": ["cat"], "open_stdin": True}}
    parts = ({"control": {"stdin": data[at : at + MIB]}} for at in range(0, len(data), MIB))
    events = Events(box.api.Interact([start, *parts])).finish()
    assert (events.result.exit_code, len(events.stdout), sha256(events.stdout)) == (0, len(data), sha256(data))


def test_output_over_the_cap_comes_as_head_and_tail_and_the_log_has_it_all(box):
    data = random.randbytes(6 * MIB)
    upload(box, "data", data)
    result = box.Exec(command="cat data; echo small >&2", max_output_bytes=100)
    expected = {
        "stdout": data[:50] + f"\n[... {len(data) - 100} bytes cut ...]\n".encode() + data[-50:],
        "stdout_truncated": True,
        "stdout_bytes": len(data),
        "stdout_sha256": sha256(data),
        "stderr": b"small\n",
        "stderr_truncated": False,
    }
    assert fields(result, *expected) == expected
    assert sha256(Events(box.AttachProcess(process_id=result.process_id)).finish().stdout) == sha256(data)

    # Whatever the caller asks for, the result fits a message of the default size.
    most = box.Exec(command="cat data; cat data >&2", max_output_bytes=100 * MIB)
    assert (most.stdout_truncated, most.stderr_truncated) == (True, True)
    assert MIB < len(most.stdout) == len(most.stderr) < MIB + 100


def test_a_log_past_its_limit_keeps_its_head_and_its_latest_part(box):
    size = 70 * MIB
    result = box.Exec(command=f"head -c {size - 3} /dev/zero; printf end", max_output_bytes=6)
    assert (result.stdout_bytes, result.stdout[-3:]) == (size, b"end")
    events = box.AttachProcess(process_id=result.process_id, stdout_offset=4 * MIB - 1)
    _, last_of_head, first_of_rest = next(events), next(events).stdout, next(events).stdout
    events.cancel()
    assert (last_of_head.offset, last_of_head.data, first_of_rest.offset) == (4 * MIB - 1, b"\0", size - 60 * MIB)


def test_yes_with_a_stalled_reader_waits_and_leaves_memory_flat(tenant, box):
    reader = Box(Api(tenant.keys["agent"]), box.thread, box.session)
    with flat_gateway(), flat_memory(Container.daemon(tenant, box), 16):
        events = Events(reader.ExecStream(argv=["yes"])).until(b"y\n")
        written = plateau(lambda: box.ListProcesses().processes[0].stdout_bytes)
        assert written < 48 * MIB
        assert box.sh("echo others still run") == "others still run\n"
        while len(events.stdout) <= written:
            events.step()
    assert events.stdout.count(b"y\n") == len(events.stdout) // 2
    reader.api.channel.close()


@contextmanager
def load_balancer(idle_seconds):
    """Yields an address that leads to the gateway, for one connection, which is cut when it is idle."""
    host, port = os.environ["THIMBLE_ADDR"].rsplit(":", 1)

    def relay():
        with suppress(OSError), listener.accept()[0] as client, socket.create_connection((host, port)) as gateway:
            while ready := select.select([client, gateway], [], [], idle_seconds)[0]:
                if not (data := ready[0].recv(1 << 16)):
                    return
                (gateway if ready[0] is client else client).sendall(data)

    with socket.create_server(("127.0.0.1", 0)) as listener:
        threading.Thread(target=relay, daemon=True).start()
        yield f"127.0.0.1:{listener.getsockname()[1]}"


def test_a_silent_command_outlives_idle_timeouts(tenant):
    box = tenant.open(idle_timeout="10s")
    with load_balancer(idle_seconds=30) as address:
        api, began = Api(tenant.keys["agent"], address), time.monotonic()
        result = api.Exec(thread=box.thread, command="sleep 35; echo awake", deadline=90)
        api.channel.close()
    assert (result.exit_code, result.stdout, list(result.notices)) == (0, b"awake\n", [])
    assert time.monotonic() - began > 35
