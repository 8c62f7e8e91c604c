"""Generation: the scheduler, the paged KV cache and the sampler. It knows no model."""
