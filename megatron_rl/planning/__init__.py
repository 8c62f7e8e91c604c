"""Everything about a run that is settled, or refused, before the weights load."""
