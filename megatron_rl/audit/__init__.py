"""Checks what a run left on disk, in one process and without Megatron."""
