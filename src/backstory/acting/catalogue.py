"""Picks the source that the settings ask for."""

from backstory.acting.local import LocalSource
from backstory.acting.source import Source
from backstory.settings import Settings


def open_source(settings: Settings) -> Source:
    """Make the envs, here or on workers."""
    return LocalSource(settings)
