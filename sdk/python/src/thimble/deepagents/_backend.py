"""Deep Agents' backend protocol on the file and command calls. Errors are returned, since one raised ends the run."""

import asyncio
import copy
import os
import secrets
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import suppress
from contextvars import copy_context
from dataclasses import replace
from typing import Self, Unpack

from deepagents.backends import protocol

from thimble import (
    Aborted,
    Client,
    Files,
    Result,
    Sandbox,
    SessionOptions,
    ThimbleError,
    TokenOptions,
)
from thimble.v1.approvals_pb2 import Approval

from ._approvals import Approvals
from ._dialect import describe, executed, explain, not_executed, read_page, transfer_error
from ._threads import Choice, T, Threads

# The middleware keeps its own files at the root, which no sandbox can write.
_ARTIFACTS = ("/large_tool_results/", "/conversation_history/", "/blobs/")
# A few long commands would fill asyncio's own pool. Threads start only as they are needed.
_COMMANDS = ThreadPoolExecutor(1024, "thimble-command")
_CANCEL_EVERY = 0.25


class _CommandRun:
    """Shared with the thread that makes the call, which cancelling a task does not stop."""

    def __init__(self) -> None:
        self.request_id = secrets.token_hex(16)
        self._has_begun = self._is_withdrawn = False
        self._lock = threading.Lock()

    def begin(self) -> None:
        with self._lock:
            if self._is_withdrawn:
                raise Aborted("The call was cancelled.", "CANCELLED")
            self._has_begun = True

    def withdraw(self) -> bool:
        """Whether that was in time for the command never to be sent."""
        with self._lock:
            self._is_withdrawn = True
            return not self._has_begun


class ThimbleBackend(protocol.SandboxBackendProtocol):
    """Serves every thread of a graph, and opens each one's sandbox at its first use.

    `thread` defaults to the run's `thread_id`. It and `tenant` may be functions of the run's config.
    With an `approver`, or THIMBLE_APPROVER_TOKEN or THIMBLE_APPROVER_TOKEN_FILE, an `ask` interrupts the graph.
    `report_changes` has the audit trail list the files that each command changed.
    """

    def __init__(
        self,
        client: Client | None = None,
        *,
        approver: Client | None = None,
        thread: Choice = None,
        tenant: Choice = None,
        artifacts: str = "/home/sandbox/.deepagents",
        report_changes: bool = False,
        **settings: Unpack[SessionOptions],
    ):
        client = client or Client()
        token, token_file = (os.environ.get(f"THIMBLE_APPROVER_{name}") or None for name in ("TOKEN", "TOKEN_FILE"))
        if not approver and (token or token_file):
            approver = client.using(token=token, token_file=token_file)
        self._threads = Threads(client, thread, tenant, settings)
        self._approvals = Approvals(approver)
        self._artifacts = artifacts.rstrip("/")
        self._report_changes = report_changes

    @property
    def id(self) -> str:
        try:
            return f"thimble:{self._threads.current()[1]}"
        except ThimbleError:
            return "thimble"

    @property
    def sandbox(self) -> Sandbox:
        """The calling run's sandbox, for tools of your own."""
        return self._threads.sandbox()

    def scoped(self, agent: str, **scope: Unpack[TokenOptions]) -> Self:
        """A backend for a sub-agent: the same sandboxes, through tokens that are narrowed and renewed."""
        if self._threads.sub_agent:
            raise ValueError("A sub-agent's backend cannot be narrowed again.")
        other = copy.copy(self)
        other._threads = replace(self._threads, sub_agent=(agent, scope))
        return other

    def execute(self, command: str, *, timeout: int | None = None) -> protocol.ExecuteResponse:
        return self._execute(command, timeout, _CommandRun())

    async def aexecute(self, command: str, *, timeout: int | None = None) -> protocol.ExecuteResponse:
        command_run = _CommandRun()
        work = _COMMANDS.submit(copy_context().run, self._execute, command, timeout, command_run)

        def end_command() -> None:
            # A cancel that arrives before the command finds nothing to end.
            while not work.done():
                with suppress(ThimbleError):
                    self.sandbox.cancel(command_run.request_id)
                wait([work], _CANCEL_EVERY)

        try:
            return await asyncio.wrap_future(work)
        except asyncio.CancelledError:
            if not command_run.withdraw():
                await asyncio.wrap_future(_COMMANDS.submit(copy_context().run, end_command))
            raise

    def _execute(self, command: str, timeout: int | None, command_run: _CommandRun) -> protocol.ExecuteResponse:
        def run(sandbox: Sandbox, text: str = command) -> Result:
            command_run.begin()
            return sandbox.exec(
                text, timeout=timeout or 0, request_id=command_run.request_id, report_changes=self._report_changes
            )

        def run_edited(sandbox: Sandbox, approval: Approval) -> Result:
            # The gateway swaps in the edit only while it needs this approval. Otherwise the original would run.
            check = sandbox.check(command)
            if check.verdict != "allow" or check.approval == approval.id:
                return run(sandbox)
            result = run(sandbox, approval.edited_command)
            result.raw.edited_command = result.edited_command or approval.edited_command
            return result

        try:
            return executed(self._approvals.run(self._threads, "execute", {"command": command}, run, run_edited))
        except ThimbleError as error:
            return not_executed(error)

    def ls(self, path: str) -> protocol.LsResult:
        try:
            entries = self._at("ls", path, lambda files, path: files.list(path))
        except ThimbleError as error:
            return protocol.LsResult(error=explain(error))
        return protocol.LsResult(entries=[describe(entry) for entry in entries])

    def read(self, file_path: str, offset: int = 0, limit: int = 2000) -> protocol.ReadResult:
        if limit <= 0:
            return protocol.ReadResult(file_data={"content": "", "encoding": "utf-8"}, no_lines_requested=True)
        offset = max(offset, 0)
        try:
            return self._at("read_file", file_path, lambda files, path: read_page(files, path, offset, limit))
        except ThimbleError as error:
            return protocol.ReadResult(error=explain(error))

    def write(self, file_path: str, content: str) -> protocol.WriteResult:
        try:
            self._at("write_file", file_path, lambda files, path: files.write(path, content))
        except ThimbleError as error:
            return protocol.WriteResult(error=explain(error))
        return protocol.WriteResult(path=file_path)

    def edit(self, file_path: str, old_string: str, new_string: str, replace_all: bool = False) -> protocol.EditResult:
        try:
            edited = self._at(
                "edit_file",
                file_path,
                lambda files, path: files.edit(path, old_string, new_string, replace_all=replace_all),
            )
        except ThimbleError as error:
            return protocol.EditResult(error=explain(error))
        return protocol.EditResult(path=file_path, occurrences=edited.replacements)

    def delete(self, file_path: str) -> protocol.DeleteResult:
        try:
            self._at("delete", file_path, lambda files, path: files.delete(path, recursive=True))
        except ThimbleError as error:
            return protocol.DeleteResult(error=explain(error))
        return protocol.DeleteResult(path=file_path)

    def glob(self, pattern: str, path: str | None = None) -> protocol.GlobResult:
        # The middleware takes an interrupt here for an error, so this call never asks.
        try:
            found = self._threads.run(lambda box: box.files.glob(pattern, self._locate(path or ""), any_depth=True))
        except ThimbleError as error:
            return protocol.GlobResult(error=explain(error))
        return protocol.GlobResult(
            matches=[describe(match) for match in found.matches],
            truncated=found.truncated or bool(found.unreadable),
            truncation_reason="budget" if found.truncated else "unreadable" if found.unreadable else None,
        )

    def grep(
        self, pattern: str, path: str | None = None, glob: str | None = None, *, max_count: int | None = None
    ) -> protocol.GrepResult:
        most = 0 if max_count is None else min(max(max_count, 1), 1 << 31)
        try:
            found = self._at(
                "grep", path or "", lambda files, path: files.grep(pattern, path, glob=glob or "", max_matches=most)
            )
        except ThimbleError as error:
            return protocol.GrepResult(error=explain(error))
        matches = [
            protocol.GrepMatch(path=match.path, line=match.line.number, text=match.line.text.decode(errors="replace"))
            for match in found.matches[:max_count]
        ]
        is_partial = found.truncated or bool(found.unreadable) or len(matches) < len(found.matches)
        return protocol.GrepResult(matches=matches, truncated=is_partial)

    def upload_files(self, files: list[tuple[str, bytes]]) -> list[protocol.FileUploadResponse]:
        def upload(path: str, content: bytes) -> protocol.FileUploadResponse:
            return protocol.FileUploadResponse(path, self._transfer(path, lambda to, path: to.write(path, content))[1])

        return [upload(path, content) for path, content in files]

    def download_files(self, paths: list[str]) -> list[protocol.FileDownloadResponse]:
        return [protocol.FileDownloadResponse(path, *self._transfer(path, Files.read)) for path in paths]

    def _at(self, tool: str, path: str, action: Callable[[Files, str], T]) -> T:
        def act(sandbox: Sandbox) -> T:
            return action(sandbox.files, self._locate(path))

        # A large result is saved in the same step as its command, which a resume would run again.
        if _is_artifact(path):
            return self._threads.run(act)
        args = {"path" if tool in ("ls", "grep") else "file_path": path}
        return self._approvals.run(self._threads, tool, args, act)

    def _transfer(self, path: str, action: Callable[[Files, str], T]) -> tuple[T | None, str | None]:
        """One file of a batch. It never asks, since a resume would repeat the files before it."""
        if not (path.startswith(("/", "~/")) or path == "~"):
            return None, protocol.INVALID_PATH
        try:
            return self._threads.run(lambda sandbox: action(sandbox.files, self._locate(path))), None
        except ThimbleError as error:
            return None, transfer_error(error)

    def _locate(self, path: str) -> str:
        return self._artifacts + path if _is_artifact(path) else path


def _is_artifact(path: str) -> bool:
    return f"{path}/".startswith(_ARTIFACTS)
