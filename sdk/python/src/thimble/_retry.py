"""When a failed call is made again."""

import random
import time

from thimble.errors import ThimbleError, Unavailable

# The gateway gives these before it has done anything.
_NOTHING_DONE = {"SUSPENDING", "AUDIT_UNAVAILABLE"}
# gRPC tells these cases apart only in its messages. If those change, fewer calls are retried or one fails later.
_NEVER_SENT = "failed to connect to all addresses"
_UNTRUSTED = ("CERTIFICATE_VERIFY_FAILED", "Hostname Verification")


def is_untrusted(error: ThimbleError) -> bool:
    return error.reason == "UNAVAILABLE" and any(sign in error.message for sign in _UNTRUSTED)


class Backoff:
    """Counts from the first failure, since a command may have run for an hour before its connection broke."""

    def __init__(self, patience: float, is_repeatable: bool):
        self._deadline = time.monotonic() + patience
        self._is_repeatable = is_repeatable
        self._pause = 0.05

    def pause_after(self, error: ThimbleError) -> float | None:
        """Seconds to wait before the next attempt, or None to give up."""
        is_safe = self._is_repeatable or error.reason in _NOTHING_DONE or error.message.startswith(_NEVER_SENT)
        if not (isinstance(error, Unavailable) and is_safe and time.monotonic() < self._deadline):
            return None
        self._pause = min(self._pause * 2, 1.0)
        return self._pause * random.uniform(0.5, 1)
