"""What the fork server imports once, for all the ranks that it starts."""

import gc
from importlib import import_module

from megatron_rl.cli.quiet import silence_libraries
from tests.support.pretend_gpu import has_card

gc.disable()  # Imports leave little to collect.
silence_libraries()
if not has_card():  # Importing Megatron starts CUDA, after which a process cannot fork.
    import_module("megatron_rl.backends.megatron.backend")
for module in (
    "megatron_rl.backends.hf.backend",
    "megatron_rl.backends.hf.adapters",
    "megatron_rl.config.checks",
    "megatron_rl.run.training",
    "megatron_rl.cli.train",
    "megatron_rl.api",
    "pandas",  # pyarrow imports it as soon as a run writes a recording.
    "torch.utils.serialization",
    "transformers.models.llama.modeling_llama",
    "transformers.models.qwen3.modeling_qwen3",
    "tests.support.backend",
    "tests.support.reference",
    "tests.support.runs",
    "hypothesis",
    "pytest",
):
    import_module(module)
gc.freeze()  # A rank's collector would otherwise walk, and so copy, all of this.
gc.enable()
