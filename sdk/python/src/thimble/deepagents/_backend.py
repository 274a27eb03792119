"""Implements Deep Agents' backend protocol. Errors are returned, because raising one would end the agent's run."""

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
from ._convert import (
    error_text,
    execute_failure,
    execute_response,
    file_info,
    read_page,
    transfer_error,
    truncation_reason,
)
from ._sandboxes import NameSource, SandboxCache, T

# The middleware keeps its own files at the root, which no sandbox can write.
_ARTIFACTS = ("/large_tool_results/", "/conversation_history/", "/blobs/")
# A few long commands would fill asyncio's own pool. Threads start only as they are needed.
_COMMAND_POOL = ThreadPoolExecutor(1024, "thimble-command")
_CANCEL_INTERVAL_SECONDS = 0.25
_MAX_MATCHES = 1 << 31


class _CommandRun:
    """State shared by an async task and the worker thread that runs its command, which a cancel does not stop."""

    def __init__(self) -> None:
        self.request_id = secrets.token_hex(16)
        self._has_begun = False
        self._is_withdrawn = False
        self._lock = threading.Lock()

    def begin(self) -> None:
        with self._lock:
            if self._is_withdrawn:
                raise Aborted("The call was cancelled.", "CANCELLED")
            self._has_begun = True

    def withdraw(self) -> bool:
        """Keeps the command from being sent. Returns False if it is too late for that."""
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
        thread: NameSource = None,
        tenant: NameSource = None,
        artifacts: str = "/home/sandbox/.deepagents",
        report_changes: bool = False,
        **settings: Unpack[SessionOptions],
    ):
        client = client or Client()
        token = os.environ.get("THIMBLE_APPROVER_TOKEN") or None
        token_file = os.environ.get("THIMBLE_APPROVER_TOKEN_FILE") or None
        if not approver and (token or token_file):
            approver = client.using(token=token, token_file=token_file)
        self._sandboxes = SandboxCache(client, thread, tenant, settings)
        self._approvals = Approvals(approver)
        self._artifacts = artifacts.rstrip("/")
        self._report_changes = report_changes

    @property
    def id(self) -> str:
        try:
            _tenant, thread = self._sandboxes.current()
        except ThimbleError:
            return "thimble"
        return f"thimble:{thread}"

    @property
    def sandbox(self) -> Sandbox:
        """The calling run's sandbox, for tools of your own."""
        return self._sandboxes.sandbox()

    def scoped(self, agent: str, **scope: Unpack[TokenOptions]) -> Self:
        """A backend for a sub-agent: the same sandboxes, through tokens that are narrowed and renewed."""
        if self._sandboxes.sub_agent:
            raise ValueError("A sub-agent's backend cannot be narrowed again.")
        other = copy.copy(self)
        other._sandboxes = replace(self._sandboxes, sub_agent=(agent, scope))
        return other

    def execute(self, command: str, *, timeout: int | None = None) -> protocol.ExecuteResponse:
        return self._execute(command, timeout, _CommandRun())

    async def aexecute(self, command: str, *, timeout: int | None = None) -> protocol.ExecuteResponse:
        command_run = _CommandRun()
        work = _COMMAND_POOL.submit(copy_context().run, self._execute, command, timeout, command_run)

        def end_command() -> None:
            # Repeat the cancel, since one that reaches the gateway before the command finds nothing to end.
            while not work.done():
                with suppress(ThimbleError):
                    self.sandbox.cancel(command_run.request_id)
                wait([work], _CANCEL_INTERVAL_SECONDS)

        try:
            return await asyncio.wrap_future(work)
        except asyncio.CancelledError:
            if not command_run.withdraw():
                ending = _COMMAND_POOL.submit(copy_context().run, end_command)
                await asyncio.wrap_future(ending)
            raise

    def _execute(self, command: str, timeout: int | None, command_run: _CommandRun) -> protocol.ExecuteResponse:
        def run(sandbox: Sandbox, text: str = command) -> Result:
            command_run.begin()
            return sandbox.exec(
                text, timeout=timeout or 0, request_id=command_run.request_id, report_changes=self._report_changes
            )

        def run_edited(sandbox: Sandbox, approval: Approval) -> Result:
            # The gateway substitutes the edit only while the original still needs this approval. If a grant or a
            # policy change has allowed the original meanwhile, the edit itself must be sent.
            check = sandbox.check(command)
            if check.verdict != "allow" or check.approval == approval.id:
                return run(sandbox)
            result = run(sandbox, approval.edited_command)
            result.raw.edited_command = result.edited_command or approval.edited_command
            return result

        try:
            result = self._approvals.run(self._sandboxes, "execute", {"command": command}, run, run_edited)
            return execute_response(result)
        except ThimbleError as error:
            return execute_failure(error)

    def ls(self, path: str) -> protocol.LsResult:
        try:
            entries = self._run_file_tool("ls", path, lambda files, path: files.list(path))
        except ThimbleError as error:
            return protocol.LsResult(error=error_text(error))
        return protocol.LsResult(entries=[file_info(entry) for entry in entries])

    def read(self, file_path: str, offset: int = 0, limit: int = 2000) -> protocol.ReadResult:
        if limit <= 0:
            return protocol.ReadResult(file_data={"content": "", "encoding": "utf-8"}, no_lines_requested=True)
        offset = max(offset, 0)
        try:
            return self._run_file_tool(
                "read_file", file_path, lambda files, path: read_page(files, path, offset, limit)
            )
        except ThimbleError as error:
            return protocol.ReadResult(error=error_text(error))

    def write(self, file_path: str, content: str) -> protocol.WriteResult:
        try:
            self._run_file_tool("write_file", file_path, lambda files, path: files.write(path, content))
        except ThimbleError as error:
            return protocol.WriteResult(error=error_text(error))
        return protocol.WriteResult(path=file_path)

    def edit(self, file_path: str, old_string: str, new_string: str, replace_all: bool = False) -> protocol.EditResult:
        try:
            edited = self._run_file_tool(
                "edit_file",
                file_path,
                lambda files, path: files.edit(path, old_string, new_string, replace_all=replace_all),
            )
        except ThimbleError as error:
            return protocol.EditResult(error=error_text(error))
        return protocol.EditResult(path=file_path, occurrences=edited.replacements)

    def delete(self, file_path: str) -> protocol.DeleteResult:
        try:
            self._run_file_tool("delete", file_path, lambda files, path: files.delete(path, recursive=True))
        except ThimbleError as error:
            return protocol.DeleteResult(error=error_text(error))
        return protocol.DeleteResult(path=file_path)

    def glob(self, pattern: str, path: str | None = None) -> protocol.GlobResult:
        # The middleware treats an interrupt in glob as an error, so this call never pauses for approval.
        try:
            found = self._sandboxes.run(
                lambda box: box.files.glob(pattern, self._real_path(path or ""), any_depth=True)
            )
        except ThimbleError as error:
            return protocol.GlobResult(error=error_text(error))
        return protocol.GlobResult(
            matches=[file_info(match) for match in found.matches],
            truncated=found.truncated or bool(found.unreadable),
            truncation_reason=truncation_reason(found),
        )

    def grep(
        self, pattern: str, path: str | None = None, glob: str | None = None, *, max_count: int | None = None
    ) -> protocol.GrepResult:
        # To the gateway 0 means its default, so a `max_count` of 0 asks for one match and drops it below.
        max_matches = 0 if max_count is None else min(max(max_count, 1), _MAX_MATCHES)
        try:
            found = self._run_file_tool(
                "grep",
                path or "",
                lambda files, path: files.grep(pattern, path, glob=glob or "", max_matches=max_matches),
            )
        except ThimbleError as error:
            return protocol.GrepResult(error=error_text(error))
        matches = [
            protocol.GrepMatch(path=match.path, line=match.line.number, text=match.line.text.decode(errors="replace"))
            for match in found.matches[:max_count]
        ]
        is_partial = found.truncated or bool(found.unreadable) or len(matches) < len(found.matches)
        return protocol.GrepResult(matches=matches, truncated=is_partial)

    def upload_files(self, files: list[tuple[str, bytes]]) -> list[protocol.FileUploadResponse]:
        def upload(path: str, content: bytes) -> protocol.FileUploadResponse:
            _, error = self._transfer(path, lambda sandbox_files, real_path: sandbox_files.write(real_path, content))
            return protocol.FileUploadResponse(path, error)

        return [upload(path, content) for path, content in files]

    def download_files(self, paths: list[str]) -> list[protocol.FileDownloadResponse]:
        def download(path: str) -> protocol.FileDownloadResponse:
            content, error = self._transfer(path, Files.read)
            return protocol.FileDownloadResponse(path, content, error)

        return [download(path) for path in paths]

    def _run_file_tool(self, tool: str, path: str, action: Callable[[Files, str], T]) -> T:
        """Runs a file tool's `action` on the real path, and pauses the graph if the policy asks."""

        def act(sandbox: Sandbox) -> T:
            return action(sandbox.files, self._real_path(path))

        # Never pause for an artifact: it is saved in the same step as its command, which a resume would run again.
        if _is_artifact(path):
            return self._sandboxes.run(act)
        argument_name = "path" if tool in ("ls", "grep") else "file_path"
        return self._approvals.run(self._sandboxes, tool, {argument_name: path}, act)

    def _transfer(self, path: str, action: Callable[[Files, str], T]) -> tuple[T | None, str | None]:
        """The result or the error for one file of a batch. It never pauses: a resume would repeat the earlier files."""
        if not (path.startswith(("/", "~/")) or path == "~"):
            return None, protocol.INVALID_PATH
        try:
            result = self._sandboxes.run(lambda sandbox: action(sandbox.files, self._real_path(path)))
        except ThimbleError as error:
            return None, transfer_error(error)
        return result, None

    def _real_path(self, path: str) -> str:
        return self._artifacts + path if _is_artifact(path) else path


def _is_artifact(path: str) -> bool:
    return f"{path}/".startswith(_ARTIFACTS)
