"""Built-in envs, and one way to step any env."""
