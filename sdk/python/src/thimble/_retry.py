"""When a failed call is made again."""

import random
import time

from thimble.errors import (
    IncarnationChanged,
    OutcomeUnknown,
    ResourceExhausted,
    ThimbleError,
    Unauthenticated,
    Unavailable,
)

# The gateway gives these before it has done anything.
_NOTHING_DONE = {"SUSPENDING", "AUDIT_UNAVAILABLE"}
# gRPC tells these cases apart only in its messages. If those change, fewer calls are retried or one fails later.
_NEVER_SENT = "failed to connect to all addresses"
_UNTRUSTED = ("CERTIFICATE_VERIFY_FAILED", "Hostname Verification")
# These say that a retry did nothing, which must not be taken for the outcome of the call.
_SILENT_ON_EARLIER_ATTEMPT = (Unavailable, ResourceExhausted, Unauthenticated, IncarnationChanged)


def is_untrusted(error: ThimbleError) -> bool:
    return error.reason == "UNAVAILABLE" and any(sign in error.message for sign in _UNTRUSTED)


class Backoff:
    """Counts from the first failure, since a command may have run for an hour before its connection broke.

    `has_effect` is false of a call that only reads, or that sets a value: its outcome needs no checking.
    """

    def __init__(self, patience: float, *, is_repeatable: bool, has_effect: bool, has_arrived: bool = False):
        self._deadline = time.monotonic() + patience
        self._is_repeatable, self._has_effect, self._may_have_arrived = is_repeatable, has_effect, has_arrived
        self._pause = 0.05

    def pause_after(self, error: ThimbleError) -> float | None:
        """Seconds to wait before the next attempt, or None to give up."""
        was_sent = not error.message.startswith(_NEVER_SENT)
        self._may_have_arrived |= was_sent and error.reason == "UNAVAILABLE"
        is_safe = self._is_repeatable or error.reason in _NOTHING_DONE or not was_sent
        if not (isinstance(error, Unavailable) and is_safe and time.monotonic() < self._deadline):
            return None
        self._pause = min(self._pause * 2, 1.0)
        return self._pause * random.uniform(0.5, 1)

    def explain(self, error: ThimbleError) -> ThimbleError:
        """What the caller gets, given the error of the last attempt."""
        if not (self._has_effect and self._may_have_arrived and isinstance(error, _SILENT_ON_EARLIER_ATTEMPT)):
            return error
        message = f"Lost the gateway during the call ({error}). Check what was done before repeating it."
        return OutcomeUnknown(message, "OUTCOME_UNKNOWN", "ABORTED")
