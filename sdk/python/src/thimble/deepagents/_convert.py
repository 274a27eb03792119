"""Converts Thimble's results and errors to the shapes that Deep Agents expects."""

import base64
from contextlib import suppress
from typing import Literal

from deepagents.backends import protocol

from thimble import ApprovalRequired, Files, PermissionDenied, Result, ThimbleError
from thimble.v1 import files_pb2

_EXIT_TIMED_OUT = 124
_EXIT_FAILED = 125
_EXIT_DENIED = 126
_MAX_BINARY_BYTES = 512_000
_HEADINGS = {"FILE_NOT_FOUND": "File not found", "NO_MATCH": "Text not found", "AMBIGUOUS_MATCH": "Multiple matches"}
_TRANSFER_ERRORS = {
    "FILE_NOT_FOUND": protocol.FILE_NOT_FOUND,
    "FILE_PERMISSION": protocol.PERMISSION_DENIED,
    "POLICY_DENIED": protocol.PERMISSION_DENIED,
    "NOT_A_FILE": protocol.IS_DIRECTORY,
    "NOT_A_DIRECTORY": protocol.INVALID_PATH,
    "INVALID_ARGUMENT": protocol.INVALID_PATH,
}


def execute_response(result: Result) -> protocol.ExecuteResponse:
    remarks = [f"[{remark}]" for remark in result.remarks]
    output = _join_on_new_lines([result.stdout, result.stderr, *remarks])
    exit_code = _EXIT_TIMED_OUT if result.timed_out else result.exit_code
    return protocol.ExecuteResponse(output, exit_code, result.truncated)


def _join_on_new_lines(parts: list[str]) -> str:
    """Joins the parts that are not empty, so that each starts on a new line."""
    joined = ""
    for part in filter(None, parts):
        if joined and not joined.endswith("\n"):
            joined += "\n"
        joined += part
    return joined


def execute_failure(error: ThimbleError) -> protocol.ExecuteResponse:
    is_refused = isinstance(error, PermissionDenied | ApprovalRequired)
    return protocol.ExecuteResponse(error_text(error), _EXIT_DENIED if is_refused else _EXIT_FAILED)


def read_page(files: Files, path: str, offset: int, limit: int) -> protocol.ReadResult:
    part = files.read_lines(path, offset, limit)
    if part.binary or path.lower().endswith(".pdf"):
        if part.size > _MAX_BINARY_BYTES:
            error = f"File '{path}': Binary file exceeds maximum preview size of {_MAX_BINARY_BYTES} bytes"
            return protocol.ReadResult(error=error)
        content = part.content
        if len(content) != part.size:
            content = files.read_bytes(path, 0, _MAX_BINARY_BYTES).content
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


def file_info(file: files_pb2.FileInfo) -> protocol.FileInfo:
    is_dir = files_pb2.FILE_KIND_DIRECTORY in (file.kind, file.target_kind)
    info = protocol.FileInfo(path=file.path, is_dir=is_dir, size=file.size)
    # A command can give a file a time outside the range that a timestamp can express.
    with suppress(ValueError):
        info["modified_at"] = file.modified_at.ToJsonString()
    return info


def truncation_reason(found: files_pb2.GlobResponse) -> Literal["budget", "unreadable"] | None:
    if found.truncated:
        return "budget"
    return "unreadable" if found.unreadable else None


def error_text(error: ThimbleError) -> str:
    heading = _HEADINGS.get(error.reason)
    text = f"{heading}: {error.message}" if heading else str(error)
    alternative = error.metadata.get("alternative", "")
    return text if alternative in text else f"{text} {alternative}"


def transfer_error(error: ThimbleError) -> str:
    return _TRANSFER_ERRORS.get(error.reason) or error_text(error)
