"""Hugging Face model folders: reading them, their tokenizers, and writing them."""
