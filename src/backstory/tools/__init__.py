"""What works on settings or a finished run."""
