"""The training commands, as Python functions."""
