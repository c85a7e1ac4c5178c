"""The methods. Each file shows a whole algorithm, uses only public names, and runs as a script if it is copied."""
