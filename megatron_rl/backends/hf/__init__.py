"""The Hugging Face backend: any causal LM that transformers loads, data-parallel."""
