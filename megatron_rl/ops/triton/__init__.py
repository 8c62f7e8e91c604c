"""Triton kernels. A GPU compiles them, and a CPU runs them under `TRITON_INTERPRET=1`."""
