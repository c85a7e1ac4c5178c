"""Turns rows into conversations, and conversations into the tokens that a model is served."""
