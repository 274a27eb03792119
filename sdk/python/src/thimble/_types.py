"""Options and results that both clients share. Other results are the API's own messages, from `thimble.v1`."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, Self, TypedDict

from thimble.v1.exec_pb2 import ExecResponse

Command = str | Sequence[str]
Operation = Literal["exec", "read_files", "write_files", "tools", "forward"]


class SessionOptions(TypedDict, total=False):
    """A new session's settings. One that differs from an existing session's is refused."""

    template: str
    ttl: str
    idle_timeout: str
    resources: Mapping[str, str | int]
    env: Mapping[str, str]
    egress: Sequence[Mapping[str, Any]]
    restrict: Sequence[str]
    snapshot: str


class CallOptions(TypedDict, total=False):
    intent: str
    approval_wait: int
    request_id: str
    max_output_bytes: int
    report_changes: bool


class ExecOptions(CallOptions, total=False):
    cwd: str
    env: Mapping[str, str]
    stdin: str | bytes
    timeout: float
    terminal: tuple[int, int]


class TokenOptions(TypedDict, total=False):
    """What a sub-agent's token is narrowed to."""

    ttl: str
    restrict: Sequence[str]
    operations: Sequence[Operation]
    tools: Sequence[str]
    limits: Mapping[str, float]


@dataclass(slots=True)
class Result:
    """How a command ended. `raw` is the gateway's whole response, with the exact bytes of the output."""

    exit_code: int
    stdout: str
    stderr: str
    raw: ExecResponse = field(repr=False, compare=False)

    @classmethod
    def of(cls, raw: ExecResponse) -> Self:
        stdout = raw.stdout.decode(errors="replace")
        stderr = raw.stderr.decode(errors="replace")
        return cls(raw.exit_code, stdout, stderr, raw)

    @property
    def timed_out(self) -> bool:
        return self.raw.timed_out

    @property
    def cancelled(self) -> bool:
        return self.raw.cancelled

    @property
    def truncated(self) -> bool:
        return self.raw.stdout_truncated or self.raw.stderr_truncated

    @property
    def replayed(self) -> bool:
        """It is the result of an earlier call with the same request id."""
        return self.raw.replayed

    @property
    def edited_command(self) -> str:
        """What ran instead, if an approver edited the command."""
        return self.raw.edited_command

    @property
    def remarks(self) -> list[str]:
        """What a model should be told besides the output."""
        raw = self.raw
        remarks = []
        if raw.timed_out:
            remarks.append("the command timed out")
        if raw.cancelled:
            remarks.append("the command was cancelled")
        if raw.out_of_memory:
            remarks.append("the command ran out of memory")
        if raw.out_of_disk:
            remarks.append("the command ran out of disk")
        if raw.edited_command:
            remarks.append(f"an approver ran this instead: {raw.edited_command}")
        remarks.extend(f"{blocked.host} was blocked: {blocked.reason}" for blocked in raw.blocked_hosts)
        remarks.extend(raw.notices)
        return remarks


@dataclass(slots=True)
class Output:
    """A piece of a command's output. A character that is split between pieces is in the `text` of the later one."""

    stream: Literal["stdout", "stderr"]
    text: str
    data: bytes = field(repr=False)


@dataclass(slots=True)
class Decision:
    """The policy's verdict on a command. `approval` is the id of the approval or grant behind it, if any."""

    verdict: Literal["allow", "ask", "deny"]
    policy: str
    rule: str
    reason: str
    alternative: str
    approval: str = ""


def encoded(content: str | bytes) -> bytes:
    return content.encode() if isinstance(content, str) else content
