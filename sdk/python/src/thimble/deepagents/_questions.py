"""Keeps the question that a call has asked in the graph's checkpoint, so that any process can resume the graph.

A paused call starts again on resume. Were it tried before its answer is read, a grant or a policy change meanwhile
would run it though it was rejected. LangGraph has no public way to learn whether a call was paused, but it saves the
answers that a task has been given. So a call that asks first gives itself an answer: a note of its question.
"""

import hashlib
import json
import threading
from collections import Counter
from typing import Any
from weakref import WeakKeyDictionary

from langgraph.types import interrupt

from thimble import Aborted

from ._threads import current_config

Question = dict[str, Any]
# The calls made so far in each run of a task, which tell two equal calls apart.
_calls: WeakKeyDictionary[object, Counter[str]] = WeakKeyDictionary()
_lock = threading.Lock()


def current_scratchpad() -> Any:
    """None outside a graph's task."""
    return current_config().get("configurable", {}).get("__pregel_scratchpad")


class Questioner:
    """For one call of a task. `call` is whatever tells it from the task's other calls."""

    def __init__(self, scratchpad: Any, call: object):
        digest = hashlib.sha256(json.dumps(call).encode()).hexdigest()
        with _lock:
            # A scratchpad takes no weak reference, but this function of its own lives just as long.
            calls = _calls.setdefault(scratchpad.get_null_resume, Counter())
            calls[digest] += 1
            self._key = f"{digest}-{calls[digest]}"
        self._answers: list[Any] = scratchpad.resume

    def earlier_question(self) -> Question | None:
        return next((answer["question"] for answer in self._answers if self._is_note(answer)), None)

    def ask(self, question: Question) -> object:
        """Pauses the graph, and returns the answer once it is resumed."""
        if self.earlier_question() is None:
            self._answers.append({"thimble_call": self._key, "question": question})
        # Reading the note is what saves it. Answers go by position, so it also shows that the next is this call's.
        if not self._is_note(interrupt(question)):
            raise Aborted("Nothing was done: the resumed run's answer is not for this call. Repeat it.", "INTERRUPTED")
        return interrupt(question)

    def _is_note(self, answer: object) -> bool:
        return isinstance(answer, dict) and answer.get("thimble_call") == self._key
