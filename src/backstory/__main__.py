"""Runs the backstory command as `python -m backstory`."""

from backstory.cli import main

if __name__ == "__main__":
    raise SystemExit(main())
