"""Runs a logger in a thread of its own, where it may fail or hang without harm."""

import threading
from collections import deque
from collections.abc import Sequence
from typing import Protocol

from backstory.errors import warn
from backstory.training.reports import Report

MAX_WAITING_REPORTS = 10_000
PAUSE_SECONDS = 1.0
CLOSE_SECONDS = 5.0


class Logger(Protocol):
    """Shows reports somewhere. Only `write` may touch a disk or a network."""

    def write(self, reports: Sequence[Report]) -> None:
        """Take the reports since the last call. It is called again even after it has failed."""


class Background:
    """Hands a logger its reports in batches, and warns once if that goes wrong."""

    def __init__(self, name: str, logger: Logger) -> None:
        self._name, self._logger = name, logger
        self._waiting: deque[Report] = deque(maxlen=MAX_WAITING_REPORTS)
        self._closing = threading.Event()
        self._trouble: str | None = None
        self._warned = False
        # A daemon, so that a logger that hangs cannot keep the process alive.
        self._thread = threading.Thread(target=self._work, name=f"backstory-{name}", daemon=True)
        self._thread.start()

    def write(self, report: Report) -> None:
        """Returns at once."""
        if len(self._waiting) == self._waiting.maxlen:
            self._trouble = "cannot keep up, and skips reports"
        self._waiting.append(report)
        self._warn_of_trouble()

    def close(self) -> None:
        """Give the logger a few seconds for the last reports."""
        self._closing.set()
        if threading.current_thread() is self._thread:  # The garbage collector runs anywhere.
            return
        self._thread.join(CLOSE_SECONDS)
        if self._thread.is_alive():
            self._trouble = f"did not finish within {CLOSE_SECONDS:g} s"
        self._warn_of_trouble()

    def _work(self) -> None:
        closing = False
        while not closing:
            # Batches keep this thread from taking the GIL at every iteration.
            closing = self._closing.wait(PAUSE_SECONDS)
            reports = [self._waiting.popleft() for _ in range(len(self._waiting))]
            try:
                if reports:
                    self._logger.write(reports)
            except Exception as error:
                self._trouble = f"failed ({type(error).__name__}: {error})"

    def _warn_of_trouble(self) -> None:
        if self._trouble and not self._warned:
            self._warned = True
            warn(f"the logger {self._name} {self._trouble}. Training is not affected.")
