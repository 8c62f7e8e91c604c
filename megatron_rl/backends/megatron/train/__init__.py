"""The trainer: Megatron's schedules and optimizer."""

from megatron_rl.backends.megatron import compat

compat.install()
