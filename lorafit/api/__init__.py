"""What the commands do. Nothing here prints: it logs, emits events and returns results."""
