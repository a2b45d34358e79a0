"""Picks the loggers that the setting `loggers` names."""

import difflib
import re
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from urllib.parse import SplitResult

from backstory.errors import InputError
from backstory.settings import Settings
from backstory.training.loggers.background import Logger
from backstory.training.loggers.tensorboard import TensorBoard, tensorboard_parts
from backstory.training.loggers.visdom import DEFAULT_URL, Visdom, server_address
from backstory.training.logs import read_reports
from backstory.training.run_folder import METRICS, TENSORBOARD

Opener = Callable[[Path | None, int], Logger]
"""Makes a logger for a run's folder, if it has one, and the env steps that it starts from."""


def choose_loggers(settings: Settings, has_folder: bool) -> dict[str, Opener]:
    """By name. Refuses whatever cannot work, and starts nothing."""
    chosen: dict[str, Opener] = {}
    for entry in settings.loggers:
        kind, equals, url = (part.strip() for part in entry.partition("="))
        if kind.lower() == "visdom":
            url = url if equals else DEFAULT_URL
            chosen[f"visdom={url}"] = partial(_visdom, server_address(url), settings.algo)
        elif kind.lower() == "tensorboard" and not equals:
            if not has_folder:
                raise InputError("loggers: tensorboard writes into the run folder, so it needs out")
            tensorboard_parts()
            chosen["tensorboard"] = _tensorboard
        else:
            nearest = difflib.get_close_matches(kind.lower(), ["tensorboard", "visdom"], 1)
            hint = f"; did you mean {nearest[0]}?" if nearest else ""
            raise InputError(
                f"loggers: {entry[:80]!r} should be tensorboard, visdom or visdom=URL{hint}"
            )
    return chosen


def _tensorboard(folder: Path | None, env_steps: int) -> Logger:
    assert folder is not None
    return TensorBoard(folder / TENSORBOARD, env_steps)


def _visdom(server: SplitResult, algo: str, folder: Path | None, env_steps: int) -> Logger:
    if folder is None:
        return Visdom(server, f"{algo}_{time.strftime('%Y%m%d-%H%M%S')}", ())
    # A sweep's folders differ in their parents too. visdom groups names by what precedes the "_".
    name = re.sub(r"[^\w.-]+", "-", f"{folder.parent.name}_{folder.name}")
    return Visdom(server, name, read_reports(folder / METRICS))
