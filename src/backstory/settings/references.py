"""Turns `module:name` into the object that it names, and an object into a name."""

import os
import sys
from collections.abc import Mapping
from functools import reduce
from importlib import import_module
from types import ModuleType
from typing import Any

from backstory.errors import InputError


def import_user_module(name: str, setting: str) -> ModuleType:
    """Import a module that `setting` names. The current folder is searched last."""
    if os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())
    try:
        return import_module(name)
    except Exception as error:
        cause = f"{type(error).__name__}: {error}"
        hint = "; name the module, without .py or slashes" if name.endswith(".py") else ""
        raise InputError(f"{setting}: cannot import the module {name!r} ({cause}){hint}") from error


def resolve(reference: str, setting: str) -> Any:
    """The object that `module:name` stands for."""
    module, _, name = reference.partition(":")
    try:
        return reduce(getattr, name.split("."), import_user_module(module, setting))
    except AttributeError:
        raise InputError(f"{setting}: the module {module!r} has no {name!r}") from None


def describe(value: Any) -> str:
    """A name for a Python object, for people to read. It is never imported."""
    named = value if hasattr(value, "__qualname__") else type(value)
    return f"<python {named.__module__}.{named.__qualname__}>"


def is_description(value: Any) -> bool:
    """Whether a saved value only describes a Python object, which must be given again."""
    return isinstance(value, str) and value.startswith("<python ")


def holds_description(value: Any) -> bool:
    """Whether a description lies anywhere in a saved value."""
    if isinstance(value, dict | list | tuple):
        return any(map(holds_description, value.values() if isinstance(value, dict) else value))
    return is_description(value)


def refuse_descriptions(keywords: Mapping[str, Any], setting: str) -> None:
    """A user's code must not get an object's description in place of the object."""
    for name, value in keywords.items():
        if holds_description(value):
            raise InputError(f"the run was given {name} = {value}; pass {setting} again")
