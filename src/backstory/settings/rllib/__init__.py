"""Reads old-style RLlib configs. Each key is translated, said to have no effect, or refused.

`layout` finds the keys, `spellings` and `leftovers` list them, `run`, `model` and `learning`
translate them, and a `Ledger` accounts for every one. A key that is absent takes its default from
Ray 1.x, because the keys that are present were tuned beside those defaults.
"""

from collections.abc import Mapping
from typing import Any

from backstory.settings.rllib import learning, leftovers, model, run
from backstory.settings.rllib.layout import flatten, is_rllib
from backstory.settings.rllib.ledger import Ledger

__all__ = ["is_rllib", "translate"]


def translate(data: Mapping[str, Any], flags: Mapping[str, Any]) -> tuple[dict[str, Any], str]:
    """Flat settings, for `flags` to go on top of, and the report of how they were found."""
    ledger = Ledger(flatten(data), flags)
    trainer = run.choose_algorithm(ledger)
    run.translate_envs(ledger, trainer)
    model.translate(ledger, trainer)
    learning.translate(ledger, trainer)
    run.translate_schedule(ledger)
    leftovers.settle(ledger)
    return ledger.close()
