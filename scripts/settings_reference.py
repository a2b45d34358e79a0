"""Writes docs/settings.md from the settings classes, the commands and the presets."""

import inspect
import json
import tomllib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from cyclopts import Argument
from pydantic.fields import FieldInfo

from backstory.cli.app import COMMANDS, build_app
from backstory.cli.flags import flag
from backstory.settings import ALGORITHMS
from backstory.settings.sources import declarations, presets

PAGE = Path(__file__).parents[1] / "docs/settings.md"
OPENING = """\
<!-- Written by `make docs`, from the code. -->

# Settings and commands

A setting has one name: `seq_len` as a keyword or a file's key, and `--seq-len` as a flag. In a file
or on the command line, `algo` picks the class: {algos}. The default is `ppo`.
[Formats and limits](formats.md#settings-files) says how values are written.

A name that ends in `_steps` counts env steps over all envs, and one in `_len` counts along one
episode. A setting that is misspelt, or has no effect beside the others, is an error.

In Python, settings are frozen. `settings.replace(lr=0.01)` is a validated copy, and
`settings.to_dict()` is JSON data.

Where a default begins with the names of algorithms, only those have the setting."""
COMMANDS_OPENING = """\
`python -m backstory` is the same command. Flags override the file or preset.
See also [exit status and output](formats.md#exit-status-and-output)."""


def render() -> str:
    """The whole page."""
    parts = [OPENING.format(algos=", ".join(f"`{algo}`" for algo in ALGORITHMS))]
    parts += [*_settings(), "## Presets", _presets(), "## Commands", COMMANDS_OPENING, *_commands()]
    return "\n\n".join(parts) + "\n"


def _table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = ["| " + " | ".join(cell.replace("|", r"\|") for cell in row) + " |" for row in rows]
    return "\n".join(["| " + " | ".join(header) + " |", "|---" * len(header) + "|", *lines])


def _value(value: Any) -> str:
    if value is None:
        return "unset"
    return f"`{value if isinstance(value, str) else json.dumps(value)}`"


def _settings() -> Iterator[str]:
    groups: dict[str, list[list[str]]] = {}
    for name, fields in declarations().items():
        first = next(iter(fields.values()))
        assert isinstance(first.json_schema_extra, dict)
        others = {a: f.description for a, f in fields.items() if f.description != first.description}
        meaning = [str(first.description), *(f"{a.upper()}: {text}" for a, text in others.items())]
        row = [f"`{name}`", _defaults(fields), " ".join(meaning)]
        groups.setdefault(str(first.json_schema_extra["group"]), []).append(row)
    for title, rows in groups.items():
        yield f"## {title}"
        yield _table(["Setting", "Default", "Meaning"], rows)


def _defaults(fields: Mapping[str, FieldInfo]) -> str:
    owners: dict[str, list[str]] = {}
    for algo, field in fields.items():
        owners.setdefault(_value(field.default), []).append(algo.upper())
    cells = {value: f"{', '.join(algos)} {value}" for value, algos in owners.items()}
    if len(fields) < len(ALGORITHMS):
        return "; ".join(cells.values())
    usual = max(owners, key=lambda value: len(owners[value]))
    return "; ".join([usual, *(cell for value, cell in cells.items() if value != usual)])


def _presets() -> str:
    rows = []
    for name, path in presets().items():
        values = tomllib.loads(path.read_text()).items()
        rows.append([f"`{name}`", ", ".join(f"`{key}={json.dumps(v)}`" for key, v in values)])
    return _table(["Preset", "Sets"], rows)


def own_arguments(command: str) -> tuple[list[Argument], bool]:
    """A command's arguments that are no settings, and whether it takes the settings as well."""
    arguments = [a for a in build_app()[command].assemble_argument_collection() if a.show]
    settings = {flag(name) for name in ("algo", *declarations())}
    takes_settings = settings <= {argument.name for argument in arguments}
    return [a for a in arguments if not (takes_settings and a.name in settings)], takes_settings


def usage(command: str) -> str:
    """The command with its positional arguments and the flags that it cannot do without."""
    arguments, takes_settings = own_arguments(command)
    words = ["backstory", command]
    for argument in arguments:
        if argument.field_info.kind is inspect.Parameter.VAR_POSITIONAL:
            words.append(f"{argument.name}...")
        elif argument.required:
            words.append(spelling(argument))
        elif not argument.name.startswith("-"):
            words.append(f"[{argument.name.replace('-', ' ')}]")
    return " ".join(words + ["[--setting V]..."] * takes_settings)


def spelling(argument: Argument) -> str:
    """A flag with a word for its value, if it takes one."""
    return f"{argument.name} {argument.parameter.metavar or ''}".strip()


def _commands() -> Iterator[str]:
    for name, function in COMMANDS.items():
        yield f"### {name}"
        yield f"`{usage(name)}`\n\n{inspect.getdoc(function)}"
        rows = []
        for argument in own_arguments(name)[0]:
            default = argument.field_info.default
            shown = f" Default: {default}." if type(default) in (str, int) else ""
            text = str(argument.parameter.help).replace("[default: ", "Default: ").replace("]", ".")
            if argument.name.startswith("-"):
                rows.append([f"`{spelling(argument)}`", text + shown])
        if rows:
            yield _table(["Option", "Meaning"], rows)


if __name__ == "__main__":
    PAGE.write_text(render())
