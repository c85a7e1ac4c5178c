"""Processes that run the user's rewards, tools and environments."""
