"""The Megatron-Core backend.

Only the subpackages import `megatron`, and each installs the compatibility layer first. So a run
can be planned, or use the other backend, without it.
"""
