"""Converts the configs and launch scripts of other trainers into recipes."""
