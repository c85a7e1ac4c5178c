"""A frozen base on its ranks, and adapters as handles on it."""
