"""The Megatron-Core backend: the only package that imports `megatron`."""

from megatron_rl.backends.megatron import compat

# Here, so that it comes before any module of this package imports megatron.
compat.install()
