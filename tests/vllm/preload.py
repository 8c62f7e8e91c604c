"""For ranks whose vLLM has its runner for CPUs, which it takes if it finds no Triton to use."""

import os
from importlib import import_module

for name in ("TRITON_INTERPRET", "CUDA_VISIBLE_DEVICES"):
    os.environ.pop(name, None)
import_module("tests.vllm.preload_gpu_runner")
