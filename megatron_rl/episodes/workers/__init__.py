"""The processes in which tools, environments and agents run, and the pool that keeps them."""
