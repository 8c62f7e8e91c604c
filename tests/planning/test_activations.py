"""The formulas for activations, against the bytes that autograd really saves for backward."""

from dataclasses import replace

import pytest
import torch

from megatron_rl.batch.packing import MicroBatch, Packing, pack
from megatron_rl.estimate import layers
from megatron_rl.estimate.parts import share_of_this_machine
from megatron_rl.estimate.state import Models
from megatron_rl.estimate.training import TrainingPasses, trainer_packing
from megatron_rl.estimate.workload import MicroBatches, Sequences
from megatron_rl.models.architecture import Architecture
from megatron_rl.models.source import ModelSource
from megatron_rl.ops.segment_attention import Segment, visible_keys
from megatron_rl.samples import Sample
from tests.support.backend import CP, EP, PP, TP, open_backend
from tests.support.marks import slow
from tests.support.ranks import on_ranks
from tests.support.steps import Experience, token_batch, train_step

pytestmark = pytest.mark.megatron
TOKENS = 256
SELECTIVE = ["--recompute-granularity=selective"]
FULL = ["--recompute-granularity=full", "--recompute-method"]


class Saved:
    """Counts the storages that wait for backward, each once, and but for the weights."""

    def __init__(self, model):
        self.most, self._holders = 0, {}
        self._weights = {p.untyped_storage().data_ptr() for p in model.parameters()}

    def watching(self):
        counter = self

        class Holder:
            def __init__(self, tensor):
                self.tensor, storage = tensor.detach(), tensor.untyped_storage()
                self.key = storage.data_ptr(), storage.nbytes()
                counter.count(self.key, +1)

            def __del__(self):
                counter.count(self.key, -1)

        return torch.autograd.graph.saved_tensors_hooks(Holder, lambda holder: holder.tensor)

    def count(self, key, change):
        self._holders[key] = self._holders.get(key, 0) + change
        held = (key for key, holders in self._holders.items() if holders)
        self.most = max(self.most, sum(size for at, size in held if at not in self._weights))


def passes_of(backend, config, batches):
    models = Models(backend.trainer.architecture, backend.trainer._adapter)
    return TrainingPasses(models, config.spec.policy, share_of_this_machine(1), batches)


def saved_and_foreseen(folder, flags):
    """Under EP one rank's experts get more tokens than another's, so this takes the mean."""
    with open_backend(folder, *flags) as (backend, config):
        tokens, places = torch.randint(60, (TOKENS,)), torch.arange(TOKENS)
        saved = Saved(backend.model)
        with saved.watching():
            backend.model(MicroBatch(tokens, places, [Segment(TOKENS)], places, tokens, 1.0))
        everyone = backend.job.everyone.gather(saved.most)
        passes = passes_of(backend, config, MicroBatches(1, TOKENS, TOKENS))
        foreseen = passes.saved_by(range(backend.trainer.architecture.layers))
        return sum(everyone) / len(everyone), foreseen


@pytest.mark.parametrize(
    ("family", "ranks", "flags"),
    [
        ("qwen3", 1, ["--bf16"]),
        ("deepseek_v3", 1, ["--bf16"]),
        ("gpt_oss", 1, ["--bf16"]),
        ("qwen3_5_moe", 1, ["--bf16"]),
        ("qwen3", 2, ["--bf16", TP, 2, "--sequence-parallel"]),
        ("qwen3", 1, ["--bf16", *FULL, "block", "--recompute-num-layers=1"]),
        slow("qwen2", 1, ["--fp32"]),
        slow("qwen3", 1, ["--bf16", "--lora-rank=8"]),
        slow("qwen3_moe", 1, ["--bf16", "--lora-rank=4"]),
        slow("qwen3", 2, ["--bf16", TP, 2]),
        slow("qwen3", 1, ["--bf16", *SELECTIVE]),
        slow("qwen3", 1, ["--bf16", *SELECTIVE, "--recompute-modules=mlp"]),
        slow("qwen3_5", 1, ["--bf16", *SELECTIVE]),
        slow("qwen3_5", 2, ["--bf16", TP, 2]),
        slow("qwen3_next", 1, ["--fp32"]),
        slow("moonlight", 2, ["--bf16", TP, 2, EP, 2]),
        slow("gemma4", 1, ["--bf16"]),
        slow("gemma4_moe", 1, ["--bf16"]),
        slow("mixtral", 2, ["--bf16", EP, 2]),
    ],
)
def test_the_formula_gives_what_a_forward_pass_saves(tiny, family, ranks, flags):
    # With only one key head on a rank, torch would skip some copies that real models make.
    wider = {"linear_num_key_heads": 4, "linear_num_value_heads": 8} if TP in flags else {}
    folder = tiny(family, **wider) if family == "qwen3_5" else tiny(family)
    saved, foreseen = on_ranks(ranks, saved_and_foreseen, folder, flags)
    # In so narrow a model, RoPE's angles and the token ids are a few percent, and are not counted.
    assert foreseen == pytest.approx(saved, rel=0.05)


def random_samples(groups, size, prompt, response):
    def tokens(count):
        return tuple(torch.randint(3, 60, (count,)).tolist())

    torch.manual_seed(0)
    return [
        Sample(prompt_tokens=shared, response_tokens=tokens(response), loss_mask=(1,) * response)
        for shared in [tokens(prompt) for _ in range(groups)]
        for _ in range(size)
    ]


def most_saved_in_an_update(folder, flags):
    with open_backend(folder, "--bf16", "--micro-batch-size=1", *flags) as (backend, config):
        samples, saved = random_samples(8, 1, 1, 128), Saved(backend.model)
        with saved.watching():
            train_step(backend.trainer, [Experience(sample, 1.0) for sample in samples], config)
        passes = passes_of(backend, config, MicroBatches(8, 128, 128))
        foreseen = passes.most_saved(backend.trainer.topology.pp.rank)
        return backend.job.everyone.gather((saved.most, foreseen))


@pytest.mark.parametrize(
    "flags",
    [
        [PP, 2],
        slow([PP, 2, "--num-layers-per-virtual-pipeline-stage=2"]),
        slow([PP, 2, *FULL, "uniform", "--recompute-num-layers=2"]),
    ],
)
def test_each_stage_of_a_pipeline_holds_as_many_micro_batches_as_foreseen(tiny, flags):
    folder = tiny("qwen3", num_hidden_layers=8)
    for saved, foreseen in on_ranks(2, most_saved_in_an_update, folder, flags):
        # The formula also has the outputs that wait to be sent on, which autograd does not save.
        assert 0.95 * saved < foreseen < 1.2 * saved


def trainers_packing_is_foreseen(folder, flags):
    with open_backend(folder, "--bf16", *flags) as (backend, config):
        return replace(backend.trainer.packing, pairs_per_token=None) == trainer_packing(
            config.spec.policy
        )


@pytest.mark.slow
def test_the_estimate_packs_as_the_trainer_does(tiny):
    flags = [TP, 2, CP, 2, "--max-tokens-per-gpu=100"]
    assert on_ranks(4, trainers_packing_is_foreseen, tiny("qwen3"), flags)


@pytest.mark.parametrize(
    "packing",
    [
        Packing(length_multiple=16),
        Packing(max_tokens=300, length_multiple=16),
        Packing(max_tokens=50, length_multiple=16),  # Each sample is longer.
        Packing(max_tokens=150, length_multiple=32, context_ranks=2),
        Packing(max_samples=3, length_multiple=16),
        Packing(pipeline_depth=4, length_multiple=16),
        Packing(max_tokens=280, shares_prompts=False),
    ],
)
def test_no_micro_batch_is_larger_than_foreseen(packing):
    cpu = torch.device("cpu")
    # The hf backend gives each sample a row with its own prompt, as if no two shared one.
    samples = random_samples(*((6, 4) if packing.shares_prompts else (24, 1)), 40, 30)
    plans = pack(token_batch(samples), packing, cpu)
    foreseen = MicroBatches.of([Sequences(24, 4, 40, 30)], packing, 1, cpu)
    largest = max(plan.length for plan in plans) / packing.context_ranks
    assert largest <= foreseen.tokens <= 1.3 * largest
    assert max(plan.trained_tokens for plan in plans) <= foreseen.trained * packing.context_ranks
    listed = [
        sum(len(keys) for _, keys in visible_keys(plan.build().segments, [range(plan.length)]))
        for plan in plans
    ]
    if packing.shares_prompts:
        assert max(listed) / packing.context_ranks <= foreseen.listed <= 1.6 * max(listed)


def test_flash_attentions_backward_counts_a_shared_prompt_for_each_sample(published):
    """It has the keys, the values and their gradients, and those again for each query head."""
    model = Architecture.of(ModelSource(published("Qwen/Qwen3-8B")))
    batches = MicroBatches.of([Sequences(16, 16, 6144, 128)], Packing(16), 1, torch.device("cpu"))
    on = layers.Sharding(model.hidden_size, 2, uses_flash=True)
    a_key = layers.listed_key_bytes(model.layer_specs[0], on, in_backward=True)
    assert a_key == 2 * (8 + 8 + 32) * 128 * 2
    assert batches.listed * a_key == pytest.approx(2.6e9, rel=0.02)
