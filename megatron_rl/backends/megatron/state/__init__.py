"""The trainer's state in Megatron's distributed checkpoints."""

from megatron_rl.backends.megatron import compat

compat.install()
