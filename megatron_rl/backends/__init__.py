"""What holds the model. The loop sees only the protocols in `protocols.py`."""
