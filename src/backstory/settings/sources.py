"""Joins a settings file or preset with the values that override it."""

import difflib
import os
import sys
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, get_args

from pydantic.fields import FieldInfo

from backstory.errors import InputError
from backstory.settings import rllib
from backstory.settings.catalogue import ALGORITHMS
from backstory.settings.files import FORMATS, read_settings_file

_PRESETS = Path(__file__).with_name("presets")


def presets() -> dict[str, Path]:
    """The file of each preset, by name."""
    return {path.stem: path for path in sorted(_PRESETS.glob("*.toml"))}


def declarations() -> dict[str, dict[str, FieldInfo]]:
    """Every setting by name: its field in each algorithm that has it."""
    found: dict[str, dict[str, FieldInfo]] = {}
    for algo, settings_class in ALGORITHMS.items():
        for name, field in settings_class.model_fields.items():
            found.setdefault(name, {})[algo] = field
    return found


def is_source(text: str) -> bool:
    """Whether `text` is named like a settings file, or is a preset."""
    return Path(text).suffix.lower() in FORMATS or text.lower() in presets()


def _to_stderr(text: str) -> None:
    print(text, file=sys.stderr)


def gather(
    source: str | None, overrides: Mapping[str, Any], tell: Callable[[str], None] = _to_stderr
) -> dict[str, Any]:
    """The flat, unvalidated values of a file or preset, with `overrides` on top.

    `tell` gets the report of an RLlib config's translation.
    """
    overrides = _with_nulls(overrides)
    values = {} if source is None else _read_flat(_locate(source), overrides, tell)
    return _with_nulls(values) | overrides


def _with_nulls(given: Mapping[str, Any]) -> dict[str, Any]:
    values = dict(given)
    # TOML and flags have no null, so a setting that may be left unset takes the word for it.
    for name, fields in declarations().items():
        optional = any(type(None) in get_args(field.annotation) for field in fields.values())
        value = values.get(name)
        if optional and isinstance(value, str) and value.strip().lower() in ("null", "none"):
            values[name] = None
    return values


def _read_flat(path: Path, flags: Mapping[str, Any], tell: Callable[[str], None]) -> dict[str, Any]:
    """A file as flat settings."""
    data = read_settings_file(path)
    if not rllib.is_rllib(data):
        return data
    try:
        values, report = rllib.translate(data, flags)
    except InputError as error:
        raise InputError(f"{path}: {error}") from None
    tell(f"{path} is read as an RLlib config.\n{report}\n")
    return values


def _locate(source: str) -> Path:
    known, path = presets(), Path(source)
    if source.lower() in known:
        return known[source.lower()]
    if path.suffix or len(path.parts) > 1 or os.path.exists(path):
        return path
    nearest = difflib.get_close_matches(source.lower(), known, 1)
    hint = f"did you mean {nearest[0]}?" if nearest else f"the presets are {', '.join(known)}"
    raise InputError(f"{source[:80]!r} is no file or preset (an env goes after --env); {hint}")
