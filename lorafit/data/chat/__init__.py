"""Rows to conversations, and conversations to the tokens that a model is served."""
