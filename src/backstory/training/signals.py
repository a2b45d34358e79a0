"""Turns Ctrl-C and SIGTERM into a request to stop."""

import math
import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

# Launchers such as `timeout` pass on a signal that the whole process group has already had.
ECHO_SECONDS = 0.5


@contextmanager
def stop_on_signals(stop: Callable[[str], None]) -> Iterator[list[int]]:
    """Call `stop` with a signal's name, and add its number to the list.

    A second Ctrl-C raises `KeyboardInterrupt` at once. Only the main thread can take signals.
    """
    caught: list[int] = []
    if threading.current_thread() is not threading.main_thread():
        yield caught
        return
    first_interrupt = math.inf

    def handle(number: int, _: object) -> None:
        nonlocal first_interrupt
        if number == signal.SIGINT:
            first_interrupt = min(first_interrupt, time.monotonic())
            if time.monotonic() - first_interrupt > ECHO_SECONDS:
                raise KeyboardInterrupt
        caught.append(number)
        stop(signal.Signals(number).name)

    earlier = {number: signal.signal(number, handle) for number in (signal.SIGINT, signal.SIGTERM)}
    try:
        yield caught
    finally:
        for number, handler in earlier.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)
