"""Envs and actors on Ray workers. Only `num_workers` above 0 imports this, and so Ray."""
