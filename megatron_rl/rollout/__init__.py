"""Where a step's samples come from, and which weights sample them."""
