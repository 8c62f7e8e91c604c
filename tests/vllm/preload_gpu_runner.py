"""For ranks whose vLLM has the model runner of GPUs, with its kernels in Triton's interpreter."""

import os
from importlib import import_module

from tests.vllm.rig import GPU_RUNNER

os.environ.update(GPU_RUNNER)
import_module("tests.vllm.preload")
