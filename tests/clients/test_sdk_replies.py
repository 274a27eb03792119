"""What the SDKs make of replies that the real gateway gives only when something is wrong."""

import asyncio
import os
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest

import thimble
from harness.mock_gateway import MockGateway
from harness.sdk import node
from thimble.deepagents import ThimbleBackend

NOTICES = ["Files were lost, at 12:00.", "Saves fail: naïve quota."]


def with_notices(attempt):
    """Each notice names the path or command. The path `quiet` has none."""
    subject = getattr(attempt.request, "path", "") or getattr(attempt.request, "command", "")
    notices = [subject, *NOTICES] if subject not in ("", "quiet") else []
    if attempt.method.startswith("Exec"):
        return {"notices": notices} if attempt.method == "Exec" else [{"result": {"notices": notices}}]
    attempt.context.send_initial_metadata([("thimble-notice-bin", notice.encode()) for notice in notices])
    # The gateway ends every download with a message. Without one, grpc.aio sometimes drops the headers.
    return [{}] if attempt.method == "Download" else None


@pytest.mark.parametrize("sdk", ["sync", "async", "typescript"])
def test_a_sandbox_has_the_notices_of_its_latest_file_call_or_command(tmp_path, sdk):
    def calls(box):
        yield box.files.stat("stat")
        yield box.keep_alive()
        yield box.files.read("download")
        yield box.files.write("upload", bytes(2 << 20))
        yield box.exec("exec")
        yield box.files.stat("quiet")

    async def call_async(gateway):
        async with gateway.client(kind=thimble.AsyncClient) as caller:
            box = thimble.AsyncSandbox("t", client=caller)
            seen = []
            for call in calls(box):
                await call
                seen.append(box.notices)
            return seen + [box.notices async for _ in box.stream("stream")]

    program = """
        import { Client } from "thimble";
        const box = await new Client().open("t");
        const seen = [];
        for (const call of [
          () => box.files.stat("stat"),
          () => box.keepAlive(),
          () => box.files.read("download"),
          () => box.files.write("upload", Buffer.alloc(2 << 20)),
          () => box.exec("exec"),
          () => box.files.stat("quiet"),
        ]) seen.push(await call().then(() => box.notices));
        for await (const _ of box.stream("stream")) seen.push(box.notices);
        console.log(JSON.stringify(seen));
    """
    with MockGateway(tmp_path, with_notices) as gateway, gateway.client() as caller:
        if sdk == "sync":
            box = thimble.Sandbox("t", client=caller)
            seen = [box.notices for _ in calls(box)] + [box.notices for _ in box.stream("stream")]
        else:
            seen = asyncio.run(call_async(gateway)) if sdk == "async" else node(program, **gateway.variables())
    told = [[subject, *NOTICES] for subject in ("stat", "stat", "download", "upload", "exec")]
    assert seen == [*told, [], ["stream", *NOTICES]]


@pytest.mark.parametrize("sdk", ["python", "typescript"])
def test_a_model_hears_that_the_ttl_stopped_its_command_and_not_that_nothing_was_done(tmp_path, sdk):
    def answer(attempt):
        refused = grpc.StatusCode.FAILED_PRECONDITION
        if attempt.method == "OpenSession":
            return {"session": {"incarnation": str(attempt.number)}}
        if attempt.number == 1:
            attempt.refuse("SESSION_EXPIRED", refused, "The TTL stopped the command.")
        if attempt.request.options.incarnation != "2":
            attempt.refuse("INCARNATION_CHANGED", refused, "Nothing was done.", incarnation="2")
        return {"stdout": b"ran"}

    program = """
        import { ThimbleBackend } from "thimble/deepagents";
        const backend = new ThimbleBackend({ thread: "t" });
        console.log(JSON.stringify([(await backend.execute("a")).output, (await backend.execute("b")).output]));
    """
    with MockGateway(tmp_path, answer) as gateway, gateway.client() as caller:
        if sdk == "python":
            backend = ThimbleBackend(caller, thread="t")
            outputs = [backend.execute(command).output.removeprefix("SESSION_EXPIRED: ") for command in "ab"]
        else:
            outputs = node(program, **gateway.variables())
    assert outputs == ["The TTL stopped the command. The thread now has a new sandbox, and its files were lost.", "ran"]


@pytest.mark.parametrize("sdk", ["python", "typescript"])
def test_a_history_is_gathered_from_all_of_its_pages(tmp_path, sdk):
    pages = {
        ("t", ""): {"checkpoints": [{"id": "a"}, {"id": "b"}], "next_page_token": "more"},
        ("t", "more"): {"checkpoints": [{"id": "c"}]},
    }

    def answer(attempt):
        return pages[attempt.request.thread, attempt.request.page_token] if attempt.method == "ListHistory" else None

    program = """
        import { Client } from "thimble";
        const box = await new Client().open("t");
        console.log(JSON.stringify((await box.history()).map(({ id }) => id)));
    """
    with MockGateway(tmp_path, answer) as gateway, gateway.client() as caller:
        if sdk == "python":
            ids = [checkpoint.id for checkpoint in thimble.Sandbox("t", client=caller).history()]
        else:
            ids = node(program, **gateway.variables())
    assert ids == ["a", "b", "c"]


@pytest.mark.parametrize("sdk", ["python", "typescript"])
@pytest.mark.parametrize(
    ("reason", "code", "name"),
    [
        ("CHECKPOINT_NOT_FOUND", "NOT_FOUND", "CheckpointNotFound"),
        ("COMMAND_RUNNING", "FAILED_PRECONDITION", "CommandRunning"),
        ("NO_UNDO_POINT", "FAILED_PRECONDITION", "NoUndoPoint"),
        ("RESUME_REQUIRED", "FAILED_PRECONDITION", "ResumeRequired"),
    ],
)
def test_each_refusal_of_the_history_has_a_class(tmp_path, sdk, reason, code, name):
    def answer(attempt):
        if attempt.method == "Undo":
            attempt.refuse(attempt.request.to, grpc.StatusCode[code])

    program = """
        import * as thimble from "thimble";
        const box = await new thimble.Client().open("t");
        const error = await box.undo(process.env.REASON).catch((error) => error);
        console.log(JSON.stringify(error instanceof thimble[process.env.CLASS]));
    """
    with MockGateway(tmp_path, answer) as gateway, gateway.client() as caller:
        if sdk == "python":
            with pytest.raises(getattr(thimble, name)):
                thimble.Sandbox("t", client=caller).undo(reason)
        else:
            assert node(program, REASON=reason, CLASS=f"{name}Error", **gateway.variables())


def export_of_the_id(attempt):
    """The archive is the snapshot's id. That of `cut` then fails."""
    yield {"data": attempt.request.id.encode()}
    if attempt.request.id == "cut":
        attempt.refuse("INTERNAL", grpc.StatusCode.INTERNAL)


@pytest.mark.parametrize("sdk", ["sync", "async"])
def test_an_export_that_fails_leaves_the_local_files_as_they_were(tmp_path, sdk):
    folder = tmp_path / "exports"
    folder.mkdir()

    async def export_async(id, name):
        async with gateway.client(kind=thimble.AsyncClient) as caller:
            await caller.export_snapshot(id, folder / name)

    def export(id, name):
        return caller.export_snapshot(id, folder / name) if sdk == "sync" else asyncio.run(export_async(id, name))

    with MockGateway(tmp_path, export_of_the_id) as gateway, gateway.client() as caller:
        export("whole", "old.tar")
        for name in ("old.tar", "new.tar"):
            with pytest.raises(thimble.ThimbleError, match="INTERNAL"):
                export("cut", name)
    assert {path.name: path.read_text() for path in folder.iterdir()} == {"old.tar": "whole"}


def test_an_export_goes_through_a_link_or_a_pipe_and_replaces_neither(tmp_path):
    link = tmp_path / "link"
    link.symlink_to("target")
    pipe = tmp_path / "pipe"
    os.mkfifo(pipe)
    with MockGateway(tmp_path, export_of_the_id) as gateway, gateway.client() as caller, ThreadPoolExecutor() as pool:
        caller.export_snapshot("linked", link)
        piped = pool.submit(pipe.read_text)
        caller.export_snapshot("piped", pipe)
    assert ((tmp_path / "target").read_text(), piped.result()) == ("linked", "piped")
    assert (link.is_symlink(), pipe.is_fifo()) == (True, True)
