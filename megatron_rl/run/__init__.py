"""A training run: its assembly, the loop, the update, saving and logging."""
