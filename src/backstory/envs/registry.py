"""Makes the built-in envs known to Gymnasium."""


def register_with_gymnasium() -> None:
    """Register every built-in env."""
