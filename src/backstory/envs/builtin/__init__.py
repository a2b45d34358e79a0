"""Three small tasks that need memory, as single Gymnasium envs and natively vectorised."""
