"""What the fork server imports once, for all the ranks that it starts."""

from importlib import import_module

from megatron_rl.cli.quiet import silence_libraries

silence_libraries()
for module in (
    "megatron_rl.backends.megatron.backend",
    "megatron_rl.backends.hf.backend",
    "megatron_rl.cli.run",
    "tests.support.backend",
    "tests.support.reference",
    "tests.support.runs",
    "hypothesis",
    "pytest",
):
    import_module(module)
