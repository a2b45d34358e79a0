"""The loop, its schedule and its files."""
