"""A batch of token sequences, packed into micro-batches and dealt to the ranks."""
