"""Images in a model: how they become tokens, and the tower that gives those their features."""
