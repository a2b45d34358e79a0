"""Talks to many workers at once, from one thread, with a deadline on every answer.

A dialogue is a generator. It yields each call that it has made, and is sent the answer, or has
`LostError` thrown into it. So what is said to one worker reads from top to bottom.
"""

import time
from collections.abc import Generator, Sequence
from typing import Any, Generic, NamedTuple, TypeVar

import ray
from ray.exceptions import RayError

Result = TypeVar("Result")
_POLL_SECONDS = 0.05


class LostError(Exception):
    """A worker died, or did not answer. The message goes on from "worker 3"."""


class SilentError(LostError):
    """The deadline has passed."""


class Call(NamedTuple):
    """Ray's reference to an answer, and how long to wait for it."""

    answer: Any
    seconds: float


Dialogue = Generator[Call, Any, Result]


class Together(Generic[Result]):
    """Dialogues that run side by side. Each one's first call is made at once."""

    def __init__(self, dialogues: Sequence[Dialogue[Result]]) -> None:
        self._dialogues = dialogues
        self._waiting: dict[int, Call] = {}
        self._results: dict[int, Result] = {}
        for index in range(len(dialogues)):
            self._advance(index, None)

    def results(self) -> list[Result]:
        """Wait for all to end. The time that the caller spent elsewhere is no worker's silence."""
        since = dict.fromkeys(self._waiting, time.monotonic())
        while self._waiting:
            answers = [call.answer for call in self._waiting.values()]
            # Read before the wait: if this process is suspended, no answer is taken for late.
            now = time.monotonic()
            ready = set(ray.wait(answers, num_returns=len(answers), timeout=_POLL_SECONDS)[0])
            for index, call in list(self._waiting.items()):
                if call.answer in ready:
                    self._advance(index, _read(call))
                elif now - since[index] > call.seconds:
                    self._advance(index, SilentError(f"gave no answer for {call.seconds:g} s"))
                else:
                    continue
                since[index] = time.monotonic()
        return [self._results[index] for index in range(len(self._dialogues))]

    def _advance(self, index: int, answer: Any) -> None:
        dialogue = self._dialogues[index]
        self._waiting.pop(index, None)
        try:
            lost = isinstance(answer, LostError)
            self._waiting[index] = dialogue.throw(answer) if lost else dialogue.send(answer)
        except StopIteration as end:
            self._results[index] = end.value


def together(dialogues: Sequence[Dialogue[Result]]) -> list[Result]:
    """Run dialogues to their ends: their results, in order."""
    return Together(dialogues).results()


def _read(call: Call) -> Any:
    try:
        return ray.get(call.answer, timeout=call.seconds)
    except RayError as error:
        # Ray lists the actor's ids, each on an indented line, and then gives the cause.
        lines = [line for line in str(error).splitlines() if line and not line[0].isspace()]
        cause = " ".join(lines[1:] or lines)
        return LostError(f"died ({cause.rpartition('exit detail: ')[2][:400].rstrip('. ')})")
