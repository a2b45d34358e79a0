"""Live curves. A logger is a convenience: nothing that it does may stop or slow the run."""
