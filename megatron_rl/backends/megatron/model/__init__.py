"""Megatron's layers and process groups, as the trainer and the generator both use them."""

from megatron_rl.backends.megatron import compat

compat.install()
