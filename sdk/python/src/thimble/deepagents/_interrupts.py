"""Keeps the question that a call has asked in the graph's checkpoint, so that any process can resume the graph.

LangGraph runs a paused task again from its start when the graph is resumed. The call must then read the person's
answer before it tries anything: if a grant or a policy change has allowed the call meanwhile, trying first would run
it even though the person rejected it. So the call has to know that it was paused.

LangGraph has no public way to learn that, but it does checkpoint the answers that a task has been given. So before
pausing, a call adds a marker that holds its question to those answers, and looks for the marker when it runs again.
"""

import hashlib
import json
import threading
from collections import Counter
from typing import Any
from weakref import WeakKeyDictionary

from langgraph.types import interrupt

from thimble import Aborted

from ._sandboxes import current_config

Question = dict[str, Any]
# How often each call has been made in each run of a task. The count tells two identical calls apart.
_call_counts: WeakKeyDictionary[object, Counter[str]] = WeakKeyDictionary()
_lock = threading.Lock()


def current_scratchpad() -> Any:
    """LangGraph's state for the running task, or None outside one. Its `resume` holds the answers, in order."""
    return current_config().get("configurable", {}).get("__pregel_scratchpad")


class CallInterrupt:
    """Pauses the graph for one call of a task. `call` is a JSON value that distinguishes it from the task's others."""

    def __init__(self, scratchpad: Any, call: object):
        digest = hashlib.sha256(json.dumps(call).encode()).hexdigest()
        with _lock:
            # A scratchpad cannot be weakly referenced, so the key is a function that it owns and that lives as long.
            calls = _call_counts.setdefault(scratchpad.get_null_resume, Counter())
            calls[digest] += 1
            self._key = f"{digest}-{calls[digest]}"
        self._answers: list[Any] = scratchpad.resume

    def earlier_question(self) -> Question | None:
        """The question that this call asked before the graph was resumed, if any."""
        for answer in self._answers:
            if self._is_own_marker(answer):
                question: Question = answer["question"]
                return question
        return None

    def ask(self, question: Question) -> object:
        """Pauses the graph, and returns the answer once it is resumed."""
        if self.earlier_question() is None:
            self._answers.append({"thimble_call": self._key, "question": question})
        # This first interrupt returns the marker, which makes LangGraph checkpoint it. Answers are matched to
        # interrupts by position, so getting our own marker also proves that the next answer is for this call.
        marker = interrupt(question)
        if not self._is_own_marker(marker):
            raise Aborted("Nothing was done: the resumed run's answer is not for this call. Repeat it.", "INTERRUPTED")
        return interrupt(question)

    def _is_own_marker(self, answer: object) -> bool:
        return isinstance(answer, dict) and answer.get("thimble_call") == self._key
