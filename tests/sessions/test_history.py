"""Checkpoints as the files change, and undoing to them."""

import json
import os
import random
import time

import pytest

from harness import eventually, outcome, refused
from harness.clock import outlast
from harness.faults import lose_pod
from harness.history import (
    EXACT_INVENTORY,
    changes,
    checkpoint,
    commands,
    history,
    is_stored,
    stored_bytes,
    stored_sizes,
)
from harness.objects import status
from harness.processes import Events, python, sleepers
from harness.trail import records

VOLUME = {"workspace": {"volumeClaim": {"size": "1Gi"}}}
PROMISED_SECONDS = 10


@pytest.mark.parametrize("way", ["Exec", "Write"])
def test_a_change_is_checkpointed_within_ten_seconds_and_survives_the_loss_of_the_pod(tenant, box, way):
    if way == "Exec":
        box.sh("echo kept > file")
    else:
        box.Write(path="file", content=b"kept\n")
    changed_at = time.time()
    # Nothing asks for a checkpoint, and a command that runs on does not hold one off.
    box.StartProcess(command="sleep 600")
    saved_at = eventually(lambda: box.GetSession().saved_at.seconds, every=0.3)
    assert saved_at < changed_at + PROMISED_SECONDS
    lose_pod(tenant, box)
    assert box.sh("cat file") == "kept\n"


@pytest.mark.parametrize("template", [{}, VOLUME], ids=["in the pod", "on a volume claim"])
def test_the_history_names_commands_and_files_and_an_undo_can_be_undone(new_tenant, template):
    box = new_tenant(template=template).open()
    assert history(box) == []
    box.sh("mkdir src && echo one > src/a && echo home > /home/sandbox/.profile")
    first = checkpoint(box), box.sh(EXACT_INVENTORY)
    checkpoint(box)
    box.Write(path="src/b", content=b"two")
    second = checkpoint(box), box.sh(EXACT_INVENTORY)
    checkpoint(box)
    box.sh("rm -r src /home/sandbox/.profile; touch new")
    third = checkpoint(box), box.sh(EXACT_INVENTORY)

    assert [(commands(each), changes(each), each.overlapped) for each in history(box)] == [
        ([], {}, False),
        (
            ["mkdir src && echo one > src/a && echo home > /home/sandbox/.profile"],
            {"src/a": "created", "/home/sandbox/.profile": "created"},
            False,
        ),
        (["write /workspace/src/b"], {"src/b": "created"}, False),
        (
            ["rm -r src /home/sandbox/.profile; touch new"],
            {"new": "created", "src/a": "deleted", "src/b": "deleted", "/home/sandbox/.profile": "deleted"},
            False,
        ),
    ]
    undone = box.Undo()
    assert (undone.checkpoint, undone.previous) == (second[0], third[0])
    assert (commands(undone), changes(undone)["new"]) == (["rm -r src /home/sandbox/.profile; touch new"], "deleted")
    assert box.sh(EXACT_INVENTORY) == second[1]
    assert commands(box.Undo()) == [f"undo --to {second[0]}"]
    assert box.sh(EXACT_INVENTORY) == third[1]

    box.UpdateSession(suspend=True)
    start = history(box)[0].id
    assert box.GetSession().phase == "Suspended"
    box.Undo(to=first[0])
    assert box.sh(EXACT_INVENTORY) == first[1]
    box.Undo(to=start)
    assert box.sh("ls -A . ~").split() == [".:", "/home/sandbox:"]


def test_commands_that_change_nothing_store_nothing(new_tenant):
    tenant = new_tenant(template={"workspace": {"checkpointInterval": "1s"}})
    box = tenant.open()
    box.sh("ls", request_id="first")
    assert (history(box), stored_sizes(tenant)) == ([], {})
    with refused("CHECKPOINT_NOT_FOUND"):
        box.Undo(to="../../snapshots/any")
    with refused("NO_UNDO_POINT"):
        box.Undo()

    box.sh("echo one > file")
    latest = checkpoint(box)
    eventually(lambda: (status(box).get("saved") or {}).get("archive") == latest, every=0.3)
    before = stored_sizes(tenant), status(box)["saved"]
    box.StartProcess(command="sleep 600")
    box.sh("ls; cat file", request_id="second")
    outlast(1, margin=2)
    assert checkpoint(box) == latest
    assert (stored_sizes(tenant), status(box)["saved"]) == before


def test_a_long_command_is_checkpointed_as_it_runs_and_is_taken_back_whole(new_tenant):
    box = new_tenant(template={"workspace": {"checkpointInterval": "1s"}}).open()
    box.sh("echo before > file")
    point = checkpoint(box)
    script = "echo half > file; echo begun; until [ -e /tmp/go ]; do sleep 0.1; done; echo whole > file"
    running = Events(box.ExecStream(command=script)).until(b"begun")
    # Asking for the history would take one, so this waits for the interval's.
    eventually(lambda: (status(box).get("saved") or {}).get("archive", "") > point, every=0.3)
    during = history(box)[-1]
    assert (during.overlapped, changes(during)) == (True, {"file": "modified"})
    with refused("COMMAND_RUNNING"):
        box.Undo()

    box.sh("touch /tmp/go")
    assert running.finish().result.exit_code == 0
    with refused("NO_UNDO_POINT"):
        box.Undo(to=during.id)
    undone = box.Undo()
    assert (undone.checkpoint, box.sh("cat file")) == (point, "before\n")
    assert sum("echo half" in command for command in commands(undone)) == 1


def test_a_server_goes_on_through_an_undo_and_a_sub_agent_cannot_ask_for_one(box):
    box.StartProcess(command="sleep 601")
    box.sh("echo one > file")
    checkpoint(box)
    box.sh("echo two > file")
    helper = box.sub_agent()
    assert {outcome(call) for call in (helper.Undo, helper.ListHistory, helper.EraseHistory)} == {"OUT_OF_SCOPE"}
    assert commands(box.Undo()) == ["echo two > file"]
    assert (box.sh("cat file"), sleepers(box)) == ("one\n", ["601"])
    assert box.sh("ps -o state= -C sleep") == "S\n"


def test_erased_history_leaves_no_trace_of_a_deleted_file_in_the_store(tenant, box):
    secret, kept = os.urandom(2000), os.urandom(2000)
    box.Write(path="secret", content=secret)
    box.Write(path="kept", content=kept)
    old = checkpoint(box)
    box.sh("rm secret")
    assert is_stored(tenant, secret[500:600])
    assert box.EraseHistory().checkpoints >= 2
    assert (is_stored(tenant, secret[500:600]), is_stored(tenant, kept[500:600])) == (False, True)
    assert [each.follows_gap for each in history(box)] == [True]
    with refused("CHECKPOINT_NOT_FOUND"):
        box.Undo(to=old)
    lose_pod(tenant, box)
    assert box.Read(path="kept").content == kept


def test_history_is_dropped_before_a_save_fails_for_room(new_tenant):
    tenant = new_tenant(quota={"storage": "5Mi"})
    busy, other = tenant.open(), tenant.open()
    for _ in range(4):
        busy.sh("head -c 1000000 /dev/urandom > file")
        checkpoint(busy)
    assert len(history(busy)) >= 5
    digest = busy.sh("sha256sum file")

    other.sh("head -c 3500000 /dev/urandom > file")
    other.UpdateSession(suspend=True)
    assert (len(history(busy)), stored_bytes(tenant) < 5 << 20) == (1, True)
    lose_pod(tenant, busy)
    assert busy.sh("sha256sum file") == digest


def test_a_volume_claims_history_that_finds_no_room_costs_neither_a_warning_nor_a_suspension(new_tenant):
    box = new_tenant(template={"workspace": {"volumeClaim": {"size": "8Mi"}}}, quota={"storage": "8Mi"}).open()
    digest = box.sh("head -c 6000000 /dev/urandom > file; sha256sum file")
    assert history(box) == []
    assert list(box.Exec(command="true").notices) == []
    box.UpdateSession(suspend=True)
    assert box.sh("sha256sum file") == digest


def test_a_template_can_turn_history_off(new_tenant):
    tenant = new_tenant(template={"workspace": {"history": False}})
    box = tenant.open()
    box.sh("echo one > file")
    assert {outcome(box.ListHistory), outcome(box.Undo)} == {"NO_UNDO_POINT"}
    # A report would wait for a checkpoint that was due.
    tenant.auditor.GetReport(thread=box.thread)
    assert stored_sizes(tenant) == {}
    for _ in range(3):
        box.sh("echo more >> file")
        box.UpdateSession(suspend=True)
    # The one that was replaced last goes with the next save.
    assert len([name for name in stored_sizes(tenant, "sessions") if name.name == "manifest.json"]) == 2
    assert box.sh("cat file") == "one\nmore\nmore\nmore\n"


def test_a_write_to_mapped_memory_is_saved_though_it_changes_no_time(box):
    mapper = """
import mmap, os, sys
file = os.open("database", os.O_RDWR | os.O_CREAT)
os.ftruncate(file, 4096)
memory = mmap.mmap(file, 0)
for line in sys.stdin:
    memory[:4] = line.encode()
    print(line, end="", flush=True)
"""
    process = box.StartProcess(argv=["python3", "-S", "-c", mapper], open_stdin=True)
    events = Events(box.AttachProcess(process_id=process.id))
    for word in (b"one\n", b"two\n"):
        box.ControlProcess(process_id=process.id, control={"stdin": word})
        events.until(word)
        # Until the file's time is old enough to be trusted.
        time.sleep(0.2)
        if word == b"one\n":
            checkpoint(box)
    box.UpdateSession(suspend=True)
    assert box.sh("head -c 4 database") == "two\n"


def test_make_and_git_see_no_change_after_a_resume(box):
    box.sh("git init -q && echo source > a.c && git add a.c && touch a.o && ln -s a.o link")
    before = box.sh(EXACT_INVENTORY)
    box.UpdateSession(suspend=True)
    assert box.sh(EXACT_INVENTORY) == before
    assert python(box, "import os; print(os.stat('a.o').st_mtime_ns >= os.stat('a.c').st_mtime_ns)") == "True\n"
    assert box.sh("git status --porcelain -- a.c") == "A  a.c\n"


def test_the_report_has_the_files_of_a_command_that_did_not_report_them(tenant, box):
    box.sh("mkdir many && (cd many && touch $(seq 300)) && echo x > named")
    box.sh("ls")
    box.CloseSession()
    report = json.loads(tenant.cli("audit", "report", box.thread, "-o", "json", role="auditor").stdout)
    assert (report["filesChanged"], report["unrecordedChanges"]) == (["/workspace/many/", "/workspace/named"], 0)
    assert "checkpoint" in [record["event"] for record in records(tenant, "lifecycle")]


def test_the_cli_lists_undoes_and_erases(tenant, box):
    box.sh("echo first > file")
    point = checkpoint(box)
    box.sh("API_TOKEN=hush-hush-hush touch $'odd\\e[2J'")
    listing = tenant.cli("history", box.thread).stdout
    assert f"    created /workspace/file\n{point}  " in listing
    assert ("hush" in listing, "\x1b" in listing, "created /workspace/odd\\u{1b}[2J" in listing) == (False, False, True)
    assert f"The files are those of {point} again:\n    deleted " in tenant.cli("undo", box.thread).stdout
    assert tenant.cli("history", box.thread, "--erase").stdout == "Erased 3 checkpoints.\n"
    failure = tenant.cli("undo", box.thread, "--to", point, check=False)
    assert (failure.returncode != 0, "no checkpoint with that id" in failure.stderr) == (True, True)


EDITS = [
    "mkdir -p {0}/{1}",
    "mkdir -p {0}; head -c {size} /dev/urandom > {0}/{1}",
    "head -c {size} /dev/urandom >> {0}",
    "truncate -s {size} {0}",
    "ln -s {1} {0}",
    "ln {0} {1}",
    "mv {0} {1}",
    "chmod {mode} {0}",
    "touch -h -d @{size}.123456789 {0}",
    "chmod -R u+rwx {0}; rm -rf {0}",
]


def test_every_point_of_a_seeded_history_comes_back_exactly(box):
    """crates/files has the same with many more seeds. This one goes through the gateway, and not as root."""
    seeded = random.Random(16)
    names = ["a", "b", "a/a", "a/b", "b/a", "~/a"]

    def edit():
        size, mode = seeded.choice([0, 9, 70_000, 900_000]), seeded.choice([500, 555, 700, 755])
        return seeded.choice(EDITS).format(*seeded.sample(names, 2), size=size, mode=mode)

    points = {}
    for _ in range(8):
        box.Exec(command="; ".join(edit() for _ in range(12)))
        points[checkpoint(box)] = box.sh(EXACT_INVENTORY)
    assert len(set(points.values())) >= 6
    for number, point in enumerate(seeded.sample(sorted(points), len(points))):
        box.Undo(to=point)
        if number == 3:
            box.UpdateSession(suspend=True)
        assert box.sh(EXACT_INVENTORY) == points[point], point
