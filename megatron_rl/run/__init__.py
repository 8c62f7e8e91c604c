"""A training run: its plan, its assembly, the loop, the update and saving."""
