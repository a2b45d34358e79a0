"""The actor, and the sources that bring it observations."""
