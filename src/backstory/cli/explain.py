"""The command `backstory explain`."""

import json
from typing import Annotated, Any

import backstory
from backstory.cli.flags import NO_FLAGS, SettingFlags, Source, option, settings_from
from backstory.cli.terminal import reserved_stdout, write_line


def explain(
    source: Source = None,
    /,
    *,
    episode_steps: Annotated[
        str | None, option("N", "The length of every episode. Default: the time limit, or 100.")
    ] = None,
    at_iteration: Annotated[str, option("K", "The iteration whose counters are shown.")] = "1",
    as_json: Annotated[bool, option(None, "Print the same facts as JSON.", "--json")] = False,
    flags: SettingFlags = NO_FLAGS,
) -> None:
    """Say what training will do with every step, without training."""
    # The numbers stay text, so that they are read as settings are: 1e6 is a whole number.
    numbers: Any = episode_steps, at_iteration
    with reserved_stdout() as results:
        explanation = backstory.explain(settings_from(source, flags), *numbers)
        write_line(results, json.dumps(explanation) if as_json else str(explanation))
