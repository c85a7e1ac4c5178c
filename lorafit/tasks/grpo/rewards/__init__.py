"""Rewards: the built-in ones, and the processes in which any reward runs."""
