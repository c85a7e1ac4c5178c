"""`lorafit doctor --check`: train tiny random models on this machine, and hold the results to references."""
