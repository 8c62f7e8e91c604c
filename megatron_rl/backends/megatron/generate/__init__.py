"""The generator: the engine's batches on Megatron's layers."""

from megatron_rl.backends.megatron import compat

compat.install()
