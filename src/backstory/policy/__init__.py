"""The normaliser, encoder, memory and heads."""
