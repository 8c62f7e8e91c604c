"""Multi-turn episodes: tools, environments and agents, exact to the token."""
