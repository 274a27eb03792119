"""Decides whether a failed call is retried, and which error the caller gets.

The TypeScript SDK's retry.ts follows the same rules.
"""

import random
import time
from collections.abc import Iterable, Iterator
from enum import Enum, auto
from typing import Any

from google.protobuf.message import Message

from thimble.errors import (
    IncarnationChanged,
    OutcomeUnknown,
    ResourceExhausted,
    ThimbleError,
    Unauthenticated,
    Unavailable,
)

_READS = {
    *("GetSession", "ListSessions", "ListBlockedHosts", "ListSnapshots", "ExportSnapshot", "ListHistory"),
    *("Check", "ListProcesses", "WaitProcess", "AttachProcess", "ListTools"),
    *("Stat", "List", "Read", "Download", "Glob", "Grep", "DownloadDirectory", "Diff"),
    *("ListApprovals", "WatchApprovals", "GetApproval", "ListGrants"),
    *("ListRecords", "FollowRecords", "VerifyRecords", "GetReport"),
}
_SETTERS = {
    *("OpenSession", "UpdateSession", "CloseSession", "KeepAlive", "IssueToken", "RevokeTokens", "SetCredential"),
    *("MakeDirectory", "Chmod", "ResetBreaker", "EraseHistory"),
}
_COMMANDS = {"Exec", "ExecStream", "StartProcess", "CallTool"}
# A gateway that shuts down ends these streams with an error status, not by breaking the connection.
_WATCHES = {"WatchApprovals", "FollowRecords"}
# An attempt that lasted this long had a working gateway, so its loss begins a new outage.
_HEALTHY_SECONDS = 1.0
_FIRST_PAUSE_SECONDS = 0.05
_LONGEST_PAUSE_SECONDS = 1.0
# These errors say that the last attempt did nothing. An earlier attempt may still have had its effect.
_NO_EFFECT_ERRORS = (Unavailable, ResourceExhausted, Unauthenticated, IncarnationChanged)


class Idempotence(Enum):
    # The call reads or sets a value, so anyone can repeat it.
    FULL = auto()
    # The SDK can repeat it with the same id. A caller who repeats it gets a new id, and runs it twice.
    BY_REQUEST_ID = auto()
    NONE = auto()


def idempotence(method: str, request: Any) -> Idempotence:
    """For a method that streams requests, `request` is the first."""
    if method in _COMMANDS:
        return Idempotence.BY_REQUEST_ID if request.request_id else Idempotence.NONE
    if method in ("Write", "Upload"):
        is_idempotent = not (request.append or request.create_only or request.expected_sha256)
    elif method == "ControlProcess":
        is_idempotent = request.control.WhichOneof("action") in ("cancel", "resize")
    else:
        is_idempotent = method in _READS or method in _SETTERS
    return Idempotence.FULL if is_idempotent else Idempotence.NONE


def is_broken_connection(error: ThimbleError) -> bool:
    """The gateway gives each of its errors a reason, so a bare UNAVAILABLE comes from gRPC or a proxy."""
    return error.reason == "UNAVAILABLE"


class Attempts:
    """The retry state of one call. `retry_for` applies to each outage, as a command may outlast many connections."""

    def __init__(
        self,
        method: str,
        request: Message | Iterable[Message],
        retry_for: float,
        *,
        is_repeatable: bool = False,
        restarts: bool = False,
    ):
        self._method = method
        self._request = request
        self._retry_for = retry_for
        self._is_repeatable = is_repeatable
        self._restarts = restarts
        # When to give up on the current outage.
        self._deadline: float | None = None
        self._pause = _FIRST_PAUSE_SECONDS
        # When the current attempt was sent, if it was.
        self._sent_at: float | None = None
        self._has_replied = False
        # Some attempt lost its connection after it was sent, or failed after a reply.
        self._was_interrupted = False
        # Some attempt may have had its effect.
        self._may_have_run = False

    def sending(self) -> None:
        self._sent_at = time.monotonic()

    def replied(self) -> None:
        self._has_replied = True

    def pause_after(self, error: ThimbleError) -> float | None:
        """Seconds to wait before the next attempt, or None to give up."""
        now = time.monotonic()
        was_sent = self._sent_at is not None
        is_broken = is_broken_connection(error)
        retry = error.metadata.get("retry")
        if is_broken:
            retry = "if_idempotent" if was_sent else "always"
        self._was_interrupted |= self._has_replied or (is_broken and was_sent)
        self._may_have_run |= self._was_interrupted or retry == "if_idempotent"

        has_lasted = self._sent_at is not None and now - self._sent_at >= _HEALTHY_SECONDS
        was_healthy = self._has_replied or (has_lasted and (is_broken or self._method in _WATCHES))
        if self._deadline is None or was_healthy:
            self._deadline = now + self._retry_for
            self._pause = _FIRST_PAUSE_SECONDS

        # An iterator of requests cannot be read twice.
        are_requests_consumed = was_sent and isinstance(self._request, Iterator)
        # Only the reader of a stream that `restarts` skips the replies that it has already seen.
        would_repeat_replies = self._has_replied and not self._restarts
        is_idempotent = self._is_repeatable or self._idempotence() is not Idempotence.NONE
        is_harmless = retry == "always" and not self._has_replied
        is_allowed = is_harmless or (is_idempotent and retry in ("always", "if_idempotent"))
        if are_requests_consumed or would_repeat_replies or not is_allowed or now >= self._deadline:
            return None
        self._sent_at = None
        self._has_replied = False
        self._pause = min(self._pause * 2, _LONGEST_PAUSE_SECONDS)
        return self._pause * random.uniform(0.5, 1)

    def final_error(self, error: ThimbleError) -> ThimbleError:
        """What the caller gets, given the error of the last attempt."""
        # An error marked `if_idempotent` already tells the caller that the call may have run.
        reports_uncertainty = error.metadata.get("retry") == "if_idempotent" and not self._was_interrupted
        implies_no_effect = isinstance(error, _NO_EFFECT_ERRORS) and not reports_uncertainty
        is_misleading = self._may_have_run and implies_no_effect
        if not is_misleading or self._idempotence() is Idempotence.FULL:
            return error
        message = f"Lost the gateway during the call ({error}). Check what was done before repeating it."
        return OutcomeUnknown(message, "OUTCOME_UNKNOWN", "ABORTED")

    def _idempotence(self) -> Idempotence:
        if isinstance(self._request, Message):
            return idempotence(self._method, self._request)
        if isinstance(self._request, Iterator):
            return Idempotence.NONE
        first = next(iter(self._request), None)
        return Idempotence.NONE if first is None else idempotence(self._method, first)
