"""A batch that is already deep into its responses, for measuring single decode steps.

The model must have full attention in every layer.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from benchmarks.random_models import open_engine
from megatron_rl import SamplingParams
from megatron_rl.engine.sequences import Turn


@dataclass(frozen=True)
class LongBatch:
    groups: int = 12
    group_size: int = 8
    prompt: int = 1024
    response: int = 3072

    def __str__(self) -> str:
        rows, tokens = self.groups * self.group_size, self.prompt + self.response
        return f"{rows} rows of {tokens:,} tokens, {self.prompt:,} shared by {self.group_size}"

    @contextmanager
    def decoding(self, generator: Any, steps: int) -> Iterator[Any]:
        """Yields the engine with `steps` steps to go. The KV is random, and was never computed."""
        prompts = [(group,) * self.prompt for group in range(self.groups)] * self.group_size
        turn = Turn(max_new_tokens=self.response + steps)
        blocks = generator.cache.footprint.blocks_to_run(prompts, turn.max_new_tokens, len(prompts))
        with open_engine(generator, SamplingParams(max_new_tokens=1), blocks) as engine:
            for layer in generator.cache.layers:
                layer.keys.uniform_(-1, 1), layer.values.uniform_(-1, 1)
            for place, prompt in enumerate(prompts):
                engine.submit(prompt, turn, sample_id=place, seed=0).response = [1] * self.response
            while engine.scheduler.next_prefill():
                pass  # The scheduler now takes these tokens to be cached.
            yield engine

    def least_bytes(self, generator: Any, layers: int) -> int:
        """Returns the bytes of the weights that a step multiplies by, and of the distinct KV."""
        model, cache = generator.model, generator.cache
        tokens = self.groups * (self.prompt + self.group_size * self.response)
        kv = tokens * cache.page_bytes // cache.page_size // len(model.decoder.layers)
        layer = sum(parameter.nbytes for parameter in model.decoder.layers[0].parameters())
        return layers * (layer + kv) + model.embedding.word_embeddings.weight.nbytes  # The head's.
