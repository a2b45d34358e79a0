"""Envs in subprocesses, one each, started afresh and never forked."""
