"""When a failed call is made again. The TypeScript SDK's retry.ts follows the same rules."""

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
    *("GetSession", "ListSessions", "ListBlockedHosts", "ListSnapshots"),
    *("Check", "ListProcesses", "WaitProcess", "AttachProcess", "ListTools"),
    *("Stat", "List", "Read", "Download", "Glob", "Grep", "DownloadDirectory", "Diff"),
    *("ListApprovals", "WatchApprovals", "GetApproval", "ListGrants"),
    *("ListRecords", "FollowRecords", "VerifyRecords", "GetReport"),
}
_SETTERS = {
    *("OpenSession", "UpdateSession", "CloseSession", "KeepAlive", "IssueToken", "RevokeTokens", "SetCredential"),
    *("MakeDirectory", "Chmod", "ResetBreaker"),
}
_COMMANDS = {"Exec", "ExecStream", "StartProcess", "CallTool"}
# A gateway that stops ends these with a refusal, and not by breaking the connection.
_WATCHES = {"WatchApprovals", "FollowRecords"}
# An attempt that lasted this long had a working gateway, so its loss begins a new outage.
_HEALTHY_SECONDS = 1.0
_FIRST_PAUSE = 0.05
_LONGEST_PAUSE = 1.0
# These say that a retry did nothing, which must not be taken for the outcome of the call.
_SILENT_ON_EARLIER_ATTEMPT = (Unavailable, ResourceExhausted, Unauthenticated, IncarnationChanged)


class Idempotence(Enum):
    # It reads, or sets a value, so its outcome needs no checking.
    FULL = auto()
    # The SDK can repeat it, but a caller who does has a new request id.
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
    """The gateway gives each of its own refusals a reason."""
    return error.reason == "UNAVAILABLE"


class Attempts:
    """The attempts at one call. `patience` is for each outage, since a command may outlast many connections."""

    def __init__(
        self,
        method: str,
        request: Message | Iterable[Message],
        patience: float,
        *,
        is_repeatable: bool = False,
        restarts: bool = False,
    ):
        self._method = method
        self._request = request
        self._patience = patience
        self._is_repeatable = is_repeatable
        self._restarts = restarts
        self._deadline: float | None = None
        self._pause = _FIRST_PAUSE
        self._sent_at: float | None = None
        self._has_replied = False
        self._was_cut = False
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
        self._was_cut |= self._has_replied or (is_broken and was_sent)
        self._may_have_run |= self._was_cut or retry == "if_idempotent"

        has_lasted = self._sent_at is not None and now - self._sent_at >= _HEALTHY_SECONDS
        was_healthy = self._has_replied or (has_lasted and (is_broken or self._method in _WATCHES))
        if self._deadline is None or was_healthy:
            self._deadline = now + self._patience
            self._pause = _FIRST_PAUSE

        # An iterator cannot be read twice, and most streams' readers cannot skip what they have seen.
        is_spent = (was_sent and isinstance(self._request, Iterator)) or (self._has_replied and not self._restarts)
        is_idempotent = self._is_repeatable or self._idempotence() is not Idempotence.NONE
        is_harmless = retry == "always" and not self._has_replied
        is_allowed = is_harmless or (is_idempotent and retry in ("always", "if_idempotent"))
        if is_spent or not is_allowed or now >= self._deadline:
            return None
        self._sent_at = None
        self._has_replied = False
        self._pause = min(self._pause * 2, _LONGEST_PAUSE)
        return self._pause * random.uniform(0.5, 1)

    def explain(self, error: ThimbleError) -> ThimbleError:
        """What the caller gets, given the error of the last attempt."""
        admits_doubt = error.metadata.get("retry") == "if_idempotent" and not self._was_cut
        hides_doubt = self._may_have_run and isinstance(error, _SILENT_ON_EARLIER_ATTEMPT) and not admits_doubt
        if not hides_doubt or self._idempotence() is Idempotence.FULL:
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
