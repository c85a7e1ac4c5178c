"""Samplers on the ranks, and the sync of their weights."""
