"""Refusals as exceptions: a class for each gRPC code, and subclasses for the reasons that callers act on."""

from collections.abc import Mapping
from typing import Any

from google.rpc.error_details_pb2 import ErrorInfo
from google.rpc.status_pb2 import Status


class ThimbleError(Exception):
    """`reason` is Thimble's, such as POLICY_DENIED, or the gRPC code if the gateway gave none."""

    def __init__(self, message: str, reason: str = "", code: str = "", metadata: Mapping[str, str] | None = None):
        super().__init__(message)
        self.message = message
        self.reason = reason
        self.code = code
        self.metadata = dict(metadata or {})

    def __str__(self) -> str:
        return f"{self.reason}: {self.message}" if self.reason else self.message


class ConfigurationError(ThimbleError):
    """The client lacks a setting, or cannot read a file that one names."""


class Unauthenticated(ThimbleError):
    """The credential is unknown or has expired."""


class InvalidArgument(ThimbleError):
    """The request is malformed or too large."""


class PermissionDenied(ThimbleError):
    """The caller may not do this."""


class PolicyDenied(PermissionDenied):
    """The policy denies it. `metadata` has the `policy`, the `rule` and perhaps an `alternative`."""


class ApprovalRejected(PermissionDenied):
    """An approver said no. `metadata` has their `message`."""


class NotFound(ThimbleError):
    """What the call names does not exist, or belongs to another tenant."""


class SessionNotFound(NotFound):
    """The thread has no session. Open one."""


class FileNotFound(NotFound):
    """The sandbox has no such file."""


class CheckpointNotFound(NotFound):
    """The session's history has no such checkpoint."""


class AlreadyExists(ThimbleError):
    """A file is in the way, or the thread's session has other settings."""


class FailedPrecondition(ThimbleError):
    """The call does not fit the state that things are in."""


class ApprovalRequired(FailedPrecondition):
    """Nothing was done. Repeat the call once the approval is decided."""

    @property
    def approval_id(self) -> str:
        return self.metadata["approval"]


class IncarnationChanged(FailedPrecondition):
    """Nothing was done, because files were lost since the last call. The next call goes ahead."""


class SessionExpired(FailedPrecondition):
    """The session's TTL has passed, which also stops a command that is running. Opening the thread starts a new one."""


class CommandRunning(FailedPrecondition):
    """Nothing was done. Repeat the call once the command has ended."""


class NoUndoPoint(FailedPrecondition):
    """The history has nothing to return to."""


class ResumeRequired(FailedPrecondition):
    """The sandbox is from an earlier version of Thimble. Suspend the session, and call again."""


class ResourceExhausted(ThimbleError):
    """A quota, rate, budget or circuit breaker stands in the way."""

    @property
    def retry_after(self) -> float | None:
        """Seconds, if waiting is known to help."""
        seconds = self.metadata.get("retry_after_seconds")
        return float(seconds) if seconds else None


class QuotaExceeded(ResourceExhausted):
    """The tenant has used up its quota."""


class RateLimited(ResourceExhausted):
    """Too many calls. See `retry_after`."""


class Aborted(ThimbleError):
    """The call was cut short."""


class OutcomeUnknown(Aborted):
    """The call may or may not have had its effect, and was not made again."""


class Unavailable(ThimbleError):
    """The gateway or the sandbox cannot be reached.

    The call was not made, or is safe to make again, unless `metadata["retry"]` is `if_idempotent`.
    """


_CLASSES: dict[str, type[ThimbleError]] = {
    "UNAUTHENTICATED": Unauthenticated,
    "INVALID_ARGUMENT": InvalidArgument,
    "PERMISSION_DENIED": PermissionDenied,
    "POLICY_DENIED": PolicyDenied,
    "APPROVAL_REJECTED": ApprovalRejected,
    "NOT_FOUND": NotFound,
    "SESSION_NOT_FOUND": SessionNotFound,
    "FILE_NOT_FOUND": FileNotFound,
    "CHECKPOINT_NOT_FOUND": CheckpointNotFound,
    "ALREADY_EXISTS": AlreadyExists,
    "FAILED_PRECONDITION": FailedPrecondition,
    "APPROVAL_REQUIRED": ApprovalRequired,
    "INCARNATION_CHANGED": IncarnationChanged,
    "SESSION_EXPIRED": SessionExpired,
    "COMMAND_RUNNING": CommandRunning,
    "NO_UNDO_POINT": NoUndoPoint,
    "RESUME_REQUIRED": ResumeRequired,
    "RESOURCE_EXHAUSTED": ResourceExhausted,
    "QUOTA_EXCEEDED": QuotaExceeded,
    "RATE_LIMITED": RateLimited,
    "ABORTED": Aborted,
    "OUTCOME_UNKNOWN": OutcomeUnknown,
    "UNAVAILABLE": Unavailable,
}


def from_rpc(error: Any) -> ThimbleError:
    """Converts the error of a failed call. It is `Any` because gRPC's sync and async errors share no typed base."""
    info = ErrorInfo()
    for key, value in error.trailing_metadata() or ():
        if key == "grpc-status-details-bin":
            for detail in Status.FromString(value).details:
                if detail.TypeName() == info.DESCRIPTOR.full_name:
                    detail.Unpack(info)
    code = error.code().name
    error_class = _CLASSES.get(info.reason) or _CLASSES.get(code, ThimbleError)
    return error_class(error.details() or "", info.reason or code, code, info.metadata)
