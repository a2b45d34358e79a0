"""The limits on a settings file. Each can be raised by an environment variable."""

import datetime
import os
from typing import Any, NamedTuple

from backstory.errors import InputError


class Limit(NamedTuple):
    """A bound, how to say that it was passed, and the variable that raises it."""

    default: int
    passed: str
    variable: str

    def read(self) -> int:
        """The bound that holds now."""
        text = os.environ.get(self.variable, "").strip() or str(self.default)
        try:
            if int(text) >= 1:
                return int(text)
        except ValueError:
            pass
        raise InputError(f"{self.variable} = {text[:80]!r} should be a whole number above 0")

    def error(self) -> InputError:
        """The error for a file that passed this bound."""
        return InputError(f"{self.passed.format(self.read())}; {self.variable} raises the limit")


BYTES = Limit(2**20, "is larger than the limit of {:,} bytes", "BACKSTORY_SETTINGS_MAX_BYTES")
DEPTH = Limit(32, "is nested past the depth limit of {:,}", "BACKSTORY_SETTINGS_MAX_DEPTH")
NODES = Limit(100_000, "holds more than the limit of {:,} nodes", "BACKSTORY_SETTINGS_MAX_NODES")


class Budget:
    """Counts the nodes of one document. Every key, value, list and mapping is a node."""

    def __init__(self) -> None:
        self._nodes, self._depth, self._characters = NODES.read(), DEPTH.read(), BYTES.read()

    def spend(self, value: Any, depth: int) -> None:
        """Count one node, without what it holds. The outermost mapping has depth 1."""
        self._nodes -= 1
        if self._nodes < 0:
            raise NODES.error()
        if isinstance(value, dict | list) and depth > self._depth:
            raise DEPTH.error()
        # Aliases could otherwise repeat one long string until it fills the memory.
        self._characters -= len(value) if isinstance(value, str) else 0
        if self._characters < 0:
            raise BYTES.error()

    def copy(self, value: Any, depth: int = 1) -> Any:
        """`value` as plain data that shares nothing with it, with every node counted."""
        self.spend(value, depth)
        if isinstance(value, dict):
            return {self.copy(key): self.copy(item, depth + 1) for key, item in value.items()}
        if isinstance(value, list):
            return [self.copy(item, depth + 1) for item in value]
        return value.isoformat() if isinstance(value, datetime.date | datetime.time) else value
