"""The built-in memories, one a file."""
