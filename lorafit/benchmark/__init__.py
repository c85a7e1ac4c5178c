"""Timing the training step beside its peers and the floor."""
