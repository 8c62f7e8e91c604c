"""For ranks that run vLLM, which takes long to import."""

from importlib import import_module

from megatron_rl.backends.vllm.startup import set_variables

set_variables()
for module in ("vllm.entrypoints.llm", "vllm.v1.engine.core", "vllm.v1.worker.cpu_worker"):
    import_module(module)
