"""The training algorithms, as single-process code on an Engine."""
