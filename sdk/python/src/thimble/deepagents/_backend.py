"""Deep Agents' backend protocol on the file and command calls. Errors are returned, since one raised ends the run."""

import asyncio
import base64
import copy
import os
import secrets
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from contextvars import copy_context
from dataclasses import replace
from typing import Self, Unpack

from deepagents.backends import protocol

from thimble import (
    ApprovalRequired,
    Client,
    Files,
    PermissionDenied,
    Result,
    Sandbox,
    SessionOptions,
    ThimbleError,
    TokenOptions,
)
from thimble.v1 import files_pb2

from ._approvals import Approvals
from ._threads import Choice, T, Threads

# The middleware keeps its own files at the root, which no sandbox can write.
_ARTIFACTS = ("/large_tool_results/", "/conversation_history/", "/blobs/")
_MAX_BINARY = 512_000
_HEADINGS = {"FILE_NOT_FOUND": "File not found", "NO_MATCH": "Text not found", "AMBIGUOUS_MATCH": "Multiple matches"}
_TRANSFER_ERRORS = {
    "FILE_NOT_FOUND": protocol.FILE_NOT_FOUND,
    "FILE_PERMISSION": protocol.PERMISSION_DENIED,
    "POLICY_DENIED": protocol.PERMISSION_DENIED,
    "NOT_A_FILE": protocol.IS_DIRECTORY,
    "NOT_A_DIRECTORY": protocol.INVALID_PATH,
    "INVALID_ARGUMENT": protocol.INVALID_PATH,
}
# A few long commands would fill asyncio's own pool. Threads start only as they are needed.
_COMMANDS = ThreadPoolExecutor(1024, "thimble-command")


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
        return self._execute(command, timeout, secrets.token_hex(16))

    async def aexecute(self, command: str, *, timeout: int | None = None) -> protocol.ExecuteResponse:
        request_id = secrets.token_hex(16)
        try:
            return await _in_thread(lambda: self._execute(command, timeout, request_id))
        except asyncio.CancelledError:
            with suppress(ThimbleError):
                await _in_thread(lambda: self.sandbox.cancel(request_id))
            raise

    def _execute(self, command: str, timeout: int | None, request_id: str) -> protocol.ExecuteResponse:
        def run(sandbox: Sandbox) -> Result:
            return sandbox.exec(
                command, timeout=timeout or 0, request_id=request_id, report_changes=self._report_changes
            )

        try:
            result = self._approvals.run(self._threads, "execute", {"command": command}, run)
        except ThimbleError as error:
            is_refused = isinstance(error, PermissionDenied | ApprovalRequired)
            return protocol.ExecuteResponse(_explain(error), 126 if is_refused else 125)
        output = ""
        for part in filter(None, (result.stdout, result.stderr, *(f"[{remark}]" for remark in result.remarks))):
            output += part if not output or output.endswith("\n") else f"\n{part}"
        return protocol.ExecuteResponse(output, 124 if result.timed_out else result.exit_code, result.truncated)

    def ls(self, path: str) -> protocol.LsResult:
        try:
            entries = self._at("ls", path, lambda files, path: files.list(path))
        except ThimbleError as error:
            return protocol.LsResult(error=_explain(error))
        return protocol.LsResult(entries=[_describe(entry) for entry in entries])

    def read(self, file_path: str, offset: int = 0, limit: int = 2000) -> protocol.ReadResult:
        if limit <= 0:
            return protocol.ReadResult(file_data={"content": "", "encoding": "utf-8"}, no_lines_requested=True)
        offset = max(offset, 0)
        try:
            return self._at("read_file", file_path, lambda files, path: _read(files, path, offset, limit))
        except ThimbleError as error:
            return protocol.ReadResult(error=_explain(error))

    def write(self, file_path: str, content: str) -> protocol.WriteResult:
        try:
            self._at("write_file", file_path, lambda files, path: files.write(path, content))
        except ThimbleError as error:
            return protocol.WriteResult(error=_explain(error))
        return protocol.WriteResult(path=file_path)

    def edit(self, file_path: str, old_string: str, new_string: str, replace_all: bool = False) -> protocol.EditResult:
        try:
            edited = self._at(
                "edit_file",
                file_path,
                lambda files, path: files.edit(path, old_string, new_string, replace_all=replace_all),
            )
        except ThimbleError as error:
            return protocol.EditResult(error=_explain(error))
        return protocol.EditResult(path=file_path, occurrences=edited.replacements)

    def delete(self, file_path: str) -> protocol.DeleteResult:
        try:
            self._at("delete", file_path, lambda files, path: files.delete(path, recursive=True))
        except ThimbleError as error:
            return protocol.DeleteResult(error=_explain(error))
        return protocol.DeleteResult(path=file_path)

    def glob(self, pattern: str, path: str | None = None) -> protocol.GlobResult:
        # The middleware takes an interrupt here for an error, so this call never asks.
        try:
            found = self._threads.run(lambda box: box.files.glob(pattern, self._locate(path or ""), any_depth=True))
        except ThimbleError as error:
            return protocol.GlobResult(error=_explain(error))
        return protocol.GlobResult(
            matches=[_describe(match) for match in found.matches],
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
            return protocol.GrepResult(error=_explain(error))
        matches = [
            protocol.GrepMatch(path=match.path, line=match.line.number, text=match.line.text.decode(errors="replace"))
            for match in found.matches[:max_count]
        ]
        return protocol.GrepResult(matches=matches, truncated=found.truncated or len(matches) < len(found.matches))

    def upload_files(self, files: list[tuple[str, bytes]]) -> list[protocol.FileUploadResponse]:
        def upload(path: str, content: bytes) -> protocol.FileUploadResponse:
            return protocol.FileUploadResponse(path, self._transfer(path, lambda to, path: to.write(path, content))[1])

        return [upload(path, content) for path, content in files]

    def download_files(self, paths: list[str]) -> list[protocol.FileDownloadResponse]:
        return [protocol.FileDownloadResponse(path, *self._transfer(path, Files.read)) for path in paths]

    def _at(self, tool: str, path: str, action: Callable[[Files, str], T]) -> T:
        args = {"path" if tool in ("ls", "grep") else "file_path": path}
        return self._approvals.run(self._threads, tool, args, lambda sandbox: action(sandbox.files, self._locate(path)))

    def _transfer(self, path: str, action: Callable[[Files, str], T]) -> tuple[T | None, str | None]:
        """One file of a batch. It never asks, since a resume would repeat the files before it."""
        if not path.startswith("/"):
            return None, protocol.INVALID_PATH
        try:
            return self._threads.run(lambda sandbox: action(sandbox.files, self._locate(path))), None
        except ThimbleError as error:
            return None, _TRANSFER_ERRORS.get(error.reason) or _explain(error)

    def _locate(self, path: str) -> str:
        return self._artifacts + path if f"{path}/".startswith(_ARTIFACTS) else path


def _in_thread(work: Callable[[], T]) -> asyncio.Future[T]:
    return asyncio.wrap_future(_COMMANDS.submit(copy_context().run, work))


def _read(files: Files, path: str, offset: int, limit: int) -> protocol.ReadResult:
    part = files.read_lines(path, offset, limit)
    if part.binary or path.lower().endswith(".pdf"):
        if part.size > _MAX_BINARY:
            error = f"File '{path}': Binary file exceeds maximum preview size of {_MAX_BINARY} bytes"
            return protocol.ReadResult(error=error)
        content = part.content if len(part.content) == part.size else files.read_bytes(path, 0, _MAX_BINARY).content
        return protocol.ReadResult(file_data={"content": base64.b64encode(content).decode(), "encoding": "base64"})
    if not part.size:
        return protocol.ReadResult(file_data={"content": "", "encoding": "utf-8"})
    if not part.content:
        return protocol.ReadResult(error=f"File '{path}': the line offset {offset} is past its end.")
    text = part.content.decode(errors="replace").replace("\r\n", "\n").removesuffix("\n")
    end = offset + text.count("\n") + 1
    return protocol.ReadResult(
        file_data={"content": text, "encoding": "utf-8"},
        total_lines=max(part.total_lines, end) if part.HasField("total_lines") else None,
        start_line=offset + 1,
        end_line=end,
        next_offset=end if part.next_offset < part.size else None,
    )


def _describe(file: files_pb2.FileInfo) -> protocol.FileInfo:
    is_dir = files_pb2.FILE_KIND_DIRECTORY in (file.kind, file.target_kind)
    info = protocol.FileInfo(path=file.path, is_dir=is_dir, size=file.size)
    # A command can give a file a time that no calendar has.
    with suppress(ValueError):
        info["modified_at"] = file.modified_at.ToJsonString()
    return info


def _explain(error: ThimbleError) -> str:
    heading = _HEADINGS.get(error.reason)
    text = f"{heading}: {error.message}" if heading else str(error)
    alternative = error.metadata.get("alternative", "")
    return text if alternative in text else f"{text} {alternative}"
