"""What the Python SDK adds to the API: settings, retries, contexts, streams and copying."""

import asyncio
import io
import os
import pickle
import socket
import tarfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import aclosing, closing, suppress
from pathlib import Path

import pytest

import thimble
from harness import eventually, install
from harness.sdk import POLICY, Relay, client
from thimble import _archives, _settings

AWAIT_GO = "until [ -e go ]; do sleep 0.1; done"


def test_leaving_a_sandbox_keeps_it_unless_it_is_ephemeral(tenant, monkeypatch):
    monkeypatch.setenv("THIMBLE_TOKEN", tenant.keys["agent"])
    sizes = {"processes": 100, "cpu": 1}
    with thimble.Sandbox("chat", ttl="1h", env={"WHO": "me"}, egress=[], resources=sizes) as first:
        first.exec("echo $WHO > note")
    with pytest.raises(thimble.AlreadyExists, match="SESSION_CONFLICT"):
        thimble.Sandbox("chat", env={"WHO": "you"}).open()

    async def next_turn():
        async with thimble.AsyncSandbox("chat", ephemeral=True, incarnation=first.incarnation) as box:
            both = await asyncio.gather(box.exec(f"{AWAIT_GO}; cat note"), box.exec("touch go"))
            return box.created, [result.stdout for result in both], [s.thread for s in await box.client.sessions()]

    assert (first.created, *asyncio.run(next_turn())) == (True, False, ["me\n", ""], ["chat"])
    assert client(tenant).sessions() == []

    with thimble.Sandbox("chat", incarnation=first.incarnation) as later:
        with pytest.raises(thimble.IncarnationChanged, match="files were lost"):
            later.files.list()
        assert later.files.list() == []
    unchecked = thimble.Sandbox("chat", incarnation=None).open()
    assert (unchecked.exec("true").exit_code, unchecked.incarnation) == (0, None)


def test_a_token_file_is_read_again_when_it_rotates(tenant, tmp_path, monkeypatch):
    file = tmp_path / "token"
    monkeypatch.delenv("THIMBLE_TOKEN")
    monkeypatch.setenv("THIMBLE_TOKEN_FILE", str(file))
    with thimble.Client() as rotating:
        with pytest.raises(thimble.ConfigurationError, match="Cannot read"):
            rotating.sessions()
        file.write_text("thimble_stale\n")
        with pytest.raises(thimble.Unauthenticated):
            rotating.sessions()
        file.write_text(tenant.keys["agent"] + "\n")
        assert rotating.sessions() == []


def test_wrong_settings_are_explained(monkeypatch, tmp_path):
    began = time.monotonic()
    with pytest.raises(thimble.Unavailable, match="CERTIFICATE_VERIFY_FAILED"):
        thimble.Client(ca_file=install.CA, retry_for=300).sessions()
    assert time.monotonic() - began < 300
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        with pytest.raises(thimble.Unavailable, match="refused"):
            thimble.Client(f"127.0.0.1:{unused.getsockname()[1]}", retry_for=0).sessions()
    with pytest.raises(thimble.ConfigurationError, match="characters"):
        thimble.Client(token="two words").sessions()
    with pytest.raises(thimble.ConfigurationError, match="empty"):
        thimble.Client().using(token="")
    monkeypatch.delenv("THIMBLE_TOKEN")
    monkeypatch.setattr(_settings, "MOUNTED", tmp_path)
    with pytest.raises(thimble.ConfigurationError, match="THIMBLE_TOKEN"):
        thimble.Client()


def test_a_client_picks_up_a_rotated_ca(tenant, tmp_path):
    ca = tmp_path / "ca.crt"
    ca.write_bytes(install.CA.read_bytes())
    with client(tenant, ca_file=ca) as old:
        ca.write_bytes(Path(os.environ["THIMBLE_CA_FILE"]).read_bytes())
        assert old.sessions() == []


def test_every_call_under_way_picks_up_a_rotated_ca(tenant, tmp_path):
    async def call_together():
        ca = tmp_path / "ca.crt"
        ca.write_bytes(install.CA.read_bytes())
        async with client(tenant, kind=thimble.AsyncClient, ca_file=ca) as old:
            ca.write_bytes(Path(os.environ["THIMBLE_CA_FILE"]).read_bytes())
            return await asyncio.gather(*(old.sessions() for _ in range(5)))

    assert asyncio.run(call_together()) == [[]] * 5


def test_a_broken_connection_repeats_no_command_and_no_output(tenant, box):
    with Relay() as relay, ThreadPoolExecutor() as pool, client(tenant, address=relay.address) as relayed:
        sandbox = thimble.Sandbox(box.thread, client=relayed).open()
        running = pool.submit(sandbox.exec, f"echo x >> log; {AWAIT_GO}; cat log")
        events = sandbox.stream(f"echo one; {AWAIT_GO}; echo two")
        first = next(events)
        eventually(lambda: box.sh("ls") == "log\n")
        relay.cut()
        box.sh("touch go")
        *rest, result = events
        assert (running.result().stdout, running.result().replayed) == ("x\n", True)
        assert ([piece.text for piece in (first, *rest)], result.exit_code) == (["one\n", "two\n"], 0)

        # An append is unsafe to repeat, but not when it was never sent.
        relay.is_down, before = True, relay.connections
        relay.cut()
        with pytest.raises(thimble.Unavailable):
            client(tenant, address=relay.address, retry_for=0).sessions()
        with client(tenant, address=relay.address) as patient:
            appending = pool.submit(thimble.Sandbox(box.thread, client=patient).files.write, "log", "y\n", append=True)
            eventually(lambda: relay.connections > before + 2)
            relay.is_down = False
            assert appending.result().size == 4


def test_a_call_that_is_unsafe_to_repeat_is_not_retried(new_tenant):
    tenant = new_tenant("coding")
    with Relay() as relay, ThreadPoolExecutor() as pool, client(tenant, address=relay.address) as relayed:
        sandbox = thimble.Sandbox("t", client=relayed, approval_wait=60).open()
        sandbox.files.write("a", "a")
        deleting = pool.submit(sandbox.files.delete, "a")
        eventually(client(tenant, "approver").approvals)
        relay.cut()
        assert type(deleting.exception()) is thimble.OutcomeUnknown


@pytest.mark.parametrize("retry", ["finds no gateway", "is refused"])
def test_a_retry_that_does_nothing_is_not_taken_for_the_outcome_of_a_command(new_tenant, retry):
    tenant, is_down = new_tenant(), retry == "finds no gateway"
    box = tenant.open()
    tokens = [tenant.keys["agent"]]
    with Relay() as relay, ThreadPoolExecutor() as pool:
        relayed = thimble.Client(relay.address, token=lambda: tokens[-1], retry_for=1 if is_down else 30)
        sandbox = thimble.Sandbox(box.thread, client=relayed)
        running = pool.submit(sandbox.exec, f"echo > begun; {AWAIT_GO}")
        events = sandbox.stream(f"echo one; {AWAIT_GO}")
        next(events)
        eventually(lambda: box.sh("ls") == "begun\n")
        relay.is_down = is_down
        tokens.append("thimble_revoked")
        relay.cut()
        with pytest.raises(thimble.OutcomeUnknown):
            next(events)
        assert type(running.exception()) is thimble.OutcomeUnknown
        with pytest.raises(thimble.Unavailable if is_down else thimble.Unauthenticated):
            sandbox.exec("true")


def test_streams_and_processes(tenant, box):
    sandbox = thimble.Sandbox(box.thread, client=client(tenant))
    events = sandbox.stream(rf"printf 'a\303'; {AWAIT_GO}; printf '\251\303'")
    assert next(events) == thimble.Output("stdout", "a", b"a\xc3")
    box.sh("touch go")
    assert "".join(event.text for event in events if isinstance(event, thimble.Output)) == "é\ufffd"

    async def leave_early():
        async with client(tenant, kind=thimble.AsyncClient) as other:
            sandbox = thimble.AsyncSandbox(box.thread, client=other)
            async with aclosing(sandbox.stream("echo a; sleep 99")) as events:
                await anext(events)
            running = asyncio.create_task(sandbox.exec("touch begun; sleep 99"))
            await sandbox.exec("until [ -e begun ]; do sleep 0.1; done")
            running.cancel()
            await asyncio.wait([running])

    asyncio.run(leave_early())
    with closing(sandbox.stream("echo a; sleep 99")) as events:
        next(events)
    eventually(lambda: not any(process.running for process in sandbox.processes()), within=15)

    started = sandbox.start("stty size; read; stty size; exec sleep 99", terminal=(24, 80), open_stdin=True)
    process = thimble.Sandbox(box.thread, client=client(tenant)).process(started.id)
    with closing(process.output()) as events:
        assert next(events).text.startswith("24 80")
    process.resize(30, 100)
    process.send("\n")
    assert any("30 100" in event.text for event in process.output(stdout_offset=5))
    process.signal(15)
    assert process.wait().exit_code == 143


def test_errors_and_approvals_carry_their_details(new_tenant):
    tenant = new_tenant(POLICY)
    sandbox, approver = thimble.Sandbox("t", client=client(tenant)).open(), client(tenant, "approver")
    with pytest.raises(thimble.PolicyDenied) as denied:
        sandbox.exec("git push")
    copy = pickle.loads(pickle.dumps(denied.value))
    assert (type(copy), copy.code, copy.metadata["rule"]) == (thimble.PolicyDenied, "PERMISSION_DENIED", "no-push")
    assert "Pushing is left to a person." in str(copy)

    with ThreadPoolExecutor() as pool, closing(approver.watch_approvals()) as approvals:
        waiting = pool.submit(sandbox.exec, "touch a", intent="Mark the spot", approval_wait=60, report_changes=True)
        asked = next(approvals)
        assert (asked.command, asked.intent, approver.approvals()) == ("touch a", "Mark the spot", [asked])
        approver.approve(asked.id, for_session=True, on_behalf_of="on-call")
        assert [change.path for change in waiting.result().raw.changes.files] == ["a"]
    assert sandbox.exec("touch b").exit_code == 0

    reader = sandbox.scoped("reader", operations=["read_files"], limits={"calls_per_minute": 2})
    with pytest.raises(thimble.PermissionDenied, match="OUT_OF_SCOPE"):
        reader.exec("true")
    with pytest.raises(thimble.RateLimited) as limited:
        [reader.files.stat("a") for _ in range(5)]
    assert 0 < limited.value.retry_after <= 60

    snapshot = sandbox.snapshot("two files")
    assert sandbox.client.snapshots("t") == [snapshot]
    sandbox.client.delete_snapshot(snapshot.id)
    assert (sandbox.client.snapshots(), sandbox.blocked_hosts(), sandbox.keep_alive().phase) == ([], [], "Ready")
    assert sandbox.update(restrict=["readonly"]).restrict == ["readonly"]
    assert sandbox.suspend().phase == "Suspended"
    assert sandbox.exec("ls").stdout == "a\nb\n"


def test_files_and_directories_are_copied_both_ways(tenant, box, tmp_path):
    source, content = tmp_path / "in", os.urandom(5 << 20)
    (source / "bin").mkdir(parents=True)
    (source / "bin" / "tool").write_text("#!/bin/sh\necho ran\n")
    (source / "bin" / "tool").chmod(0o755)
    (source / ".env").write_text("KEY=1")
    (source / "link").symlink_to("bin/tool")
    files = thimble.Sandbox(box.thread, client=client(tenant)).files

    assert files.upload_directory(source, "project").secrets == [".env"]
    files.upload(source / "bin" / "tool", "/tmp/tool")
    assert box.sh("project/link; /tmp/tool; ln -s /etc/passwd project/out") == "ran\nran\n"
    assert files.download_directory("project", tmp_path / "out").skipped == ["out"]
    assert sorted(os.listdir(tmp_path / "out")) == ["bin", "link"]
    assert (tmp_path / "out" / "link").read_text() == "#!/bin/sh\necho ran\n"

    async def round_trip():
        async with client(tenant, kind=thimble.AsyncClient) as other:
            files = thimble.AsyncSandbox(box.thread, client=other).files
            await files.write("/tmp/big", content)
            await files.download("/tmp/big", tmp_path / "big")

    asyncio.run(round_trip())
    with pytest.raises(thimble.FileNotFound):
        files.download("missing", tmp_path / "big")
    assert (tmp_path / "big").read_bytes() == content

    files.mark()
    files.write("new", "text\n")
    patch = files.diff()
    files.mkdir("elsewhere")
    files.apply_patch(patch, "elsewhere")
    files.chmod("elsewhere/new", 0o600)
    assert (files.read("elsewhere/new"), files.stat("elsewhere/new").info.mode) == (b"text\n", 0o600)

    files.chmod("elsewhere/new", 0)
    with pytest.raises(thimble.FailedPrecondition, match=r"PATCH_INCOMPLETE.*elsewhere/new"):
        files.diff()
    assert files.diff(allow_partial=True) == patch


def test_a_command_is_undone_and_the_history_is_erased(tenant, box):
    sandbox = thimble.Sandbox(box.thread, client=client(tenant)).open()
    with pytest.raises(thimble.NoUndoPoint):
        sandbox.undo()
    sandbox.exec("echo one > note")
    first = sandbox.history()[-1]
    sandbox.exec("echo two > note")
    commands = [[ran.command for ran in checkpoint.commands] for checkpoint in sandbox.history()]
    assert commands == [[], ["echo one > note"], ["echo two > note"]]

    undone = sandbox.undo()
    assert (undone.checkpoint, [ran.command for ran in undone.commands]) == (first.id, ["echo two > note"])
    assert sandbox.files.read_text("note") == "one\n"
    sandbox.undo(undone.previous)
    assert sandbox.files.read_text("note") == "two\n"

    count = len(sandbox.history())
    assert (sandbox.erase_history(), len(sandbox.history())) == (count - 1, 1)
    with pytest.raises(thimble.CheckpointNotFound):
        sandbox.undo(first.id)


def test_a_snapshot_is_exported_as_a_tar(tenant, box, tmp_path):
    sandbox = thimble.Sandbox(box.thread, client=client(tenant))
    content = os.urandom(5 << 20)
    sandbox.files.write("big", content)
    sandbox.files.write("~/note", "text")
    sandbox.client.export_snapshot(sandbox.snapshot().id, tmp_path / "files.tar")
    with tarfile.open(tmp_path / "files.tar", "r:") as tar:
        assert [tar.extractfile(name).read() for name in ("workspace/big", "home/note")] == [content, b"text"]


def test_an_archive_cannot_write_or_lead_outside_its_directory(tmp_path):
    entries = {"../up": None, "d/f": None, "d/top": "..", "d/top/through": None, "a": "b/..", "b": ".", "abs": "/"}
    archive = io.BytesIO()
    with tarfile.open(fileobj=archive, mode="w") as tar:
        for name, target in entries.items():
            entry = tarfile.TarInfo(name)
            if target:
                entry.type, entry.linkname = tarfile.SYMTYPE, target
            tar.addfile(entry)
    assert _archives.unpack(archive, tmp_path / "out") == ["../up", "d/top/through", "a", "abs"]
    assert (os.listdir(tmp_path), sorted(os.listdir(tmp_path / "out"))) == (["out"], ["b", "d"])


def test_grants_are_given_in_part_listed_and_revoked_and_so_are_tokens(new_tenant):
    tenant = new_tenant(POLICY)
    sandbox = thimble.Sandbox("t", client=client(tenant)).open()
    approver = client(tenant, "approver")
    with pytest.raises(thimble.ApprovalRequired) as required:
        sandbox.exec("touch a; ln -s a b", env={"API_TOKEN": "hunter2hunter2"})
    id = required.value.approval_id
    assert sorted(asking.rule for asking in approver.approval(id).rules) == ["linking", "touching"]
    values = [approver.approval(id, reveal=reveal).env["API_TOKEN"] for reveal in (False, True)]
    assert values == ["[redacted]", "hunter2hunter2"]

    granted = approver.approve(id, for_session=True, rules=["touching"]).granted_rules
    assert [rule.rpartition("/")[2] for rule in granted] == ["touching"]
    eventually(lambda: [grant.id for grant in approver.grants("t")] == [id])
    eventually(lambda: sandbox.check("touch c").approval == id)
    assert [sandbox.check(command).verdict for command in ("touch c", "ln -s a c")] == ["allow", "ask"]
    assert approver.revoke(id, rules=["touching"]).granted_rules == []
    eventually(lambda: approver.grants() == [] and sandbox.check("touch c").verdict == "ask")

    def works(box):
        with suppress(thimble.Unauthenticated):
            return box.exec("true").exit_code == 0
        return False

    helpers = [sandbox.scoped(name) for name in ("first", "second")]
    sandbox.revoke_tokens("first")
    eventually(lambda: [works(helper) for helper in helpers] == [False, True])
    approver.revoke_tokens("t")
    eventually(lambda: not works(helpers[1]))


def test_a_file_call_brings_the_notice_of_stopped_processes_until_a_command_has_told_it(tenant, box):
    sandbox = thimble.Sandbox(box.thread, client=client(tenant)).open()
    sandbox.start("sleep 600")
    sandbox.suspend()
    sandbox.files.list()
    notices = sandbox.notices
    assert notices != []
    assert sandbox.exec("true").remarks == sandbox.notices == notices

    def is_quiet():
        sandbox.files.list()
        return sandbox.notices == []

    # That the agent was told is written down after the command's reply.
    eventually(is_quiet)
