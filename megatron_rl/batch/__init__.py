"""A step's samples: the table on every rank, the exchange, and packing."""
