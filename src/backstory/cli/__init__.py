"""The backstory command.

No module here imports torch or Numba until its input has been checked: they take seconds to load.
"""

from backstory.cli.app import main

__all__ = ["main"]
