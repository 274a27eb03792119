"""Commands on a terminal, through the API and `thimble shell`."""

import os
import pty
import select
import termios
from contextlib import contextmanager

from harness import eventually, refused, unique
from harness.processes import exists, interaction, sleepers

SIZE = {"rows": 24, "columns": 80}


def test_a_terminal_has_a_size_that_can_change_and_keys_that_signal(box):
    # bash ignores an interrupt that comes just as a child ends, so the size is printed only after stty has gone.
    script = "trap 'echo $(stty size)' WINCH; test -t 0 -a -t 2 && stty size >&2; while :; do read -t 0.1; done"
    with interaction(box, command=script, terminal=SIZE) as (events, send):
        events.until(b"24 80\r\n")
        send(resize={"rows": 50, "columns": 132})
        events.until(b"50 132\r\n")
        send(stdin=b"\x03")
        assert (events.finish().result.signal, events.stderr) == (2, b"")

    with interaction(box, argv=["tr", "a-z", "A-Z"], terminal=SIZE) as (events, send):
        send(stdin=b"typed\r")
        send(close_stdin=True)
        assert (events.finish().stdout, events.result.exit_code) == (b"typed\r\nTYPED\r\n", 0)


def test_terminals_and_streamed_stdin_each_need_the_permission_of_the_policy(tenant, box):
    def held_to(permit):
        return box.held_to(tenant.set_policy({"default": "allow", "permit": permit}, unique("policy")))

    closed, streams = held_to({}), held_to({"streamedStdin": "allow"})
    for agent, way in ((closed, {"terminal": SIZE}), (closed, {"open_stdin": True}), (streams, {"terminal": SIZE})):
        with refused("POLICY_DENIED"), interaction(agent, argv=["touch", "ran"], **way):
            pass
        with refused("POLICY_DENIED"):
            agent.StartProcess(argv=["touch", "ran"], **way)
    assert not exists(box, "ran")

    # Nor can input be slipped to a command that did not ask for it.
    process = closed.StartProcess(argv=["sleep", "600"], stdin=b"given with the request")
    with refused("NO_INPUT"):
        closed.ControlProcess(process_id=process.id, control={"stdin": b"later"})
    with interaction(streams, argv=["head", "-1"], open_stdin=True) as (events, send):
        send(stdin=b"later\n")
        assert events.finish().stdout == b"later\n"


class Screen:
    """A user's end of a terminal."""

    def __init__(self):
        self.master, self.slave = pty.openpty()
        self.unread = b""

    def type(self, keys):
        os.write(self.master, keys)

    def expect(self, text):
        while text not in self.unread:
            assert select.select([self.master], [], [], 30)[0], f"no {text!r} in {self.unread!r}"
            self.unread += os.read(self.master, 4096)
        self.unread = self.unread.partition(text)[2]


@contextmanager
def shell(tenant, box, screen):
    ends = dict.fromkeys(("stdin", "stdout", "stderr"), screen.slave)
    try:
        with tenant.spawn("shell", box.thread, through=("setsid", "--ctty"), **ends) as process:
            yield process
    finally:
        os.close(screen.master)
        os.close(screen.slave)


def test_shell_joins_the_users_terminal_to_the_sandbox_and_gives_it_back(tenant, box):
    screen = Screen()
    termios.tcsetwinsize(screen.master, (30, 100))
    settings = termios.tcgetattr(screen.slave)
    with shell(tenant, box, screen) as process:
        screen.expect(b"$ ")
        screen.type(b"echo $(stty size) in $PWD\r")
        screen.expect(b"30 100 in /workspace\r\n")
        termios.tcsetwinsize(screen.master, (40, 120))
        screen.type(b"while [ \"$(stty size)\" = '30 100' ]; do sleep 0.1; done; stty size\r")
        screen.expect(b"40 120\r\n")

        screen.type(b"sleep 600\r")
        eventually(lambda: sleepers(box) == ["600"])
        screen.type(b"\x03")
        eventually(lambda: sleepers(box) == [])
        screen.type(b"exit 7\r")
        assert process.wait(30) == 7
        assert termios.tcgetattr(screen.slave) == settings


def test_a_shell_ends_with_its_jobs_when_the_user_is_cut_off(tenant, box):
    screen = Screen()
    with shell(tenant, box, screen):
        screen.expect(b"$ ")
        screen.type(b"sleep 600 & sleep 601\r")
        eventually(lambda: sleepers(box) == ["600", "601"])
    eventually(lambda: sleepers(box) == [], within=20)
