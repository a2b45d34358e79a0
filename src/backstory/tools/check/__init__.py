"""Tests an env and a model against the rules that training relies on."""

from backstory.tools.check.plan import check_all

__all__ = ["check_all"]
