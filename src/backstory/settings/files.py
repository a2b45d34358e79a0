"""Reads a TOML, YAML or JSON settings file as plain data."""

import json
import os
import re
import tomllib
from collections.abc import Callable
from pathlib import Path
from typing import Any

from backstory.errors import InputError
from backstory.settings.limits import BYTES, DEPTH, NODES, Budget
from backstory.settings.syntax import syntax_error
from backstory.settings.yaml_data import parse_yaml

# Closing quotes are optional so that every match succeeds, which keeps the scan linear.
_TOML_TEXT = re.compile(
    r'"""(?:[^"\\]|\\.|"(?!""))*+"{0,5}'
    r"|'''(?:[^']|'(?!''))*+'{0,5}"
    r'|"(?:[^"\\\n]|\\.)*+"?'
    r"|'[^'\n]*+'?"
    r"|#[^\n]*+",
    re.DOTALL,
)
_TOML_PLACE = re.compile(r"(.*) \(at (?:line (\d+), column \d+|end of document)\)", re.DOTALL)


def read_settings_file(path: str | os.PathLike[str]) -> dict[str, Any]:
    """The settings in a file, not yet validated.

    A dash in an outermost key is read as an underscore. Nested values are left as they are.
    """
    path = Path(path)
    try:
        text = _read_text(path)
        return _by_name(FORMATS[path.suffix.lower()](text) if text.strip() else None)
    except RecursionError:
        raise InputError(f"{path}: {DEPTH.error()}") from None
    except InputError as error:
        raise InputError(f"{path}: {error}") from None


def _read_text(path: Path) -> str:
    suffixes = ", ".join(FORMATS)
    try:
        if path.is_dir():
            raise InputError(f"is a directory, not a settings file ({suffixes})")
        if path.suffix.lower() not in FORMATS:
            raise InputError(f"the name of a settings file should end in one of {suffixes}")
        with path.open("rb") as file:
            data = file.read(BYTES.read() + 1)
    except OSError as error:
        raise InputError(f"cannot be read ({error.strerror})") from None
    if len(data) > BYTES.read():
        raise BYTES.error()
    # It knows the byte-order marks, and tells UTF-16 and UTF-32 without one by their zero bytes.
    encoding = json.detect_encoding(data)
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        name = encoding.removesuffix("-sig").upper()
        raise InputError(f"line {line} is not {name} text; save the file as UTF-8") from None
    return text.lstrip("\ufeff").replace("\r\n", "\n").replace("\r", "\n")


def _by_name(data: Any) -> dict[str, Any]:
    if data is None or data == {}:
        raise InputError("is empty: it holds no settings")
    if not isinstance(data, dict):
        raise InputError(f"should map names to values, but holds only {str(data)[:80]!r}")
    return _unique([(str(key).replace("-", "_"), value) for key, value in data.items()])


def _unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    mapping: dict[str, Any] = {}
    for key, value in pairs:
        if key in mapping:
            raise InputError(f"duplicate key {key[:80]!r}")
        mapping[key] = value
    return mapping


def parse_json(text: str) -> Any:
    """JSON within the limits, in which no object has a key twice."""
    try:
        return Budget().copy(json.loads(text, object_pairs_hook=_unique))
    except json.JSONDecodeError as error:
        raise syntax_error(text, error.lineno, error.msg.removesuffix(" at")) from None
    except RecursionError:
        raise DEPTH.error() from None
    except InputError:
        raise
    except ValueError:
        raise InputError("a number has too many digits") from None


def _parse_toml(text: str) -> Any:
    # tomllib takes quadratic time over a long dotted key, so the limits are first held roughly.
    bare = _TOML_TEXT.sub(lambda match: "s" + "\n" * match[0].count("\n"), text)
    if bare.count(",") + bare.count("=") > NODES.read():
        raise NODES.error()
    if max(part.count(".") for part in re.split(r"[\n=,]", bare)) > DEPTH.read():
        raise DEPTH.error()
    try:
        data = tomllib.loads(text + "\n")
    except tomllib.TOMLDecodeError as error:
        raise _toml_error(str(error), text, bare) from None
    except ValueError:
        raise InputError("a number has too many digits") from None
    return Budget().copy(data)


def _toml_error(message: str, text: str, bare: str) -> InputError:
    place = _TOML_PLACE.fullmatch(message)
    if place is None:
        return InputError(message)
    problem, line = place[1], int(place[2] or text.rstrip().count("\n") + 1)
    if problem == "Cannot overwrite a value":
        # tomllib names the line where the value ends, and not the key.
        problem, lines, unclosed = "duplicate key", bare.split("\n")[:line], 0
        while lines:
            line, last = len(lines), lines.pop()
            unclosed += last.count("]") - last.count("[")
            if unclosed <= 0 and last.strip():
                break
    return syntax_error(text, line, problem)


FORMATS: dict[str, Callable[[str], Any]] = {
    ".toml": _parse_toml,
    ".yaml": parse_yaml,
    ".yml": parse_yaml,
    ".json": parse_json,
}
"""The parser of each suffix."""
