"""Moves weights between layouts, and to and from Hugging Face tensors."""

from megatron_rl.backends.megatron import compat

compat.install()
