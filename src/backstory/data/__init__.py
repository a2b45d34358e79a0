"""Spaces, steps, sequences and replay: arrays and index arithmetic, without torch."""
