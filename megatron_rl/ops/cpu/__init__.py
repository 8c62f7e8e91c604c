"""The calls of the C++ kernels in `csrc/`."""
