"""Settings as JSON data. A user's keywords come back as they were given, or are asked for again."""

from collections import defaultdict
from enum import Enum
from typing import Any

from backstory.settings.references import describe

# An env may compare a keyword with a tuple, which no list equals.
_TUPLE = "<tuple>"


def plain(value: Any) -> Any:
    """`value` as JSON data. Whatever JSON would turn into something else is only described."""
    if isinstance(value, Enum | defaultdict):
        return describe(value)
    if isinstance(value, dict) and all(isinstance(key, str) for key in value):
        return {key: plain(item) for key, item in value.items()}
    if type(value) is tuple:
        return {_TUPLE: [plain(item) for item in value]}
    if isinstance(value, list):
        return [plain(item) for item in value]
    if value is None or isinstance(value, str | int | float):
        return value
    is_scalar = getattr(value, "shape", None) == () and hasattr(value, "item")
    return value.item() if is_scalar else describe(value)


def with_tuples(value: Any) -> Any:
    """Restore the tuples that `plain` tagged. A container that holds none stays the same object."""
    if type(value) is list:
        items = [with_tuples(item) for item in value]
        return value if all(a is b for a, b in zip(items, value, strict=True)) else items
    if type(value) is not dict:
        return value
    if value.keys() == {_TUPLE} and isinstance(value[_TUPLE], list):
        return tuple(with_tuples(value[_TUPLE]))
    entries = {key: with_tuples(item) for key, item in value.items()}
    return value if all(entries[key] is item for key, item in value.items()) else entries
