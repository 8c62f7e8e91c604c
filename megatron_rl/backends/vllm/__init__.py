"""vLLM as the generator. Only a rank that generates with it imports it, as it starts."""
