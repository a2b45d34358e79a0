"""Picks the settings class that the key `algo` names."""

from collections.abc import Mapping
from typing import Any

from backstory.errors import InputError
from backstory.settings.base import ALGORITHMS, Settings

__all__ = ["ALGORITHMS", "from_mapping"]


def from_mapping(values: Mapping[str, Any]) -> Settings:
    """Validate flat settings. Without `algo` they are PPO's."""
    algo = values.get("algo", "ppo")
    chosen = ALGORITHMS.get(str(algo).strip().lower())
    if chosen is None:
        raise InputError(f"algo = {str(algo)[:80]!r} should be one of {', '.join(ALGORITHMS)}")
    return chosen(**values)
