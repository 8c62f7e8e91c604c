"""A user's own trainer gets what a run gets, through the public names alone."""

import re
import runpy
import sys
from functools import partial
from unittest.mock import patch

import pytest
import torch

import megatron_rl
from megatron_rl import InputError, Sample, SamplingParams
from megatron_rl.errors import RunError
from megatron_rl.models.codec import Codec
from megatron_rl.models.source import ModelSource
from megatron_rl.rollout.mixin import RolloutMixin
from tests.support import reference
from tests.support.adapters import load_with_peft, peft_gradients, read_adapter, save_peft_adapter
from tests.support.marks import slow
from tests.support.paths import ROOT
from tests.support.ranks import launch, on_ranks
from tests.support.runs import read_weights, train
from tests.support.steps import Experience

pytestmark = pytest.mark.megatron

GROUPS = [[{"prompt": f"{n}+1"}] * size for n, size in enumerate((3, 1, 4))]
SAMPLING = SamplingParams(max_new_tokens=7, temperature=0.7)


def start_megatron(**layout):
    megatron_rl.load_hf_model  # noqa: B018 - it lets Megatron run on a CPU
    from megatron.core import parallel_state, tensor_parallel

    torch.distributed.init_process_group("gloo")
    parallel_state.initialize_model_parallel(expert_tensor_parallel_size=1, **layout)
    tensor_parallel.model_parallel_cuda_manual_seed(0)


def advantage_of(record):
    return record.info.index % 3 - 0.8


def one_step(base, saved, layout, lora, routes, overlap):
    """The step is the gradient."""
    overlaps = dict.fromkeys(["use_distributed_optimizer", "overlap_param_gather"], overlap)
    start_megatron(**layout)
    from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig
    from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer

    actor, model = megatron_rl.MegatronRolloutMixin(), megatron_rl.load_hf_model(base, **lora)
    ddp = DistributedDataParallelConfig(**overlaps, overlap_grad_reduce=overlap)
    actor.model = DistributedDataParallel(model.config, ddp, model)
    # Far below its epsilon, Adam's first step is SGD's, and the distributed optimizer takes it.
    settings = OptimizerConfig(lr=1e6, adam_eps=1e6, weight_decay=0, clip_grad=0, **overlaps)
    optimizer = get_megatron_optimizer(settings, [actor.model])
    actor.generator = megatron_rl.MegatronGenerator(actor.model, base, routing_replay=routes)
    ranks = actor.generator.info.ranks

    with pytest.raises(RunError, match="call sync_weights"):
        actor.generate(GROUPS[0], SAMPLING)
    actor.sync_weights(0)
    own = actor.generate_groups(GROUPS, SAMPLING)
    records = [one for group in own.values() for one in group]
    tokens = sum(ranks.gather(sum(len(one.response) for one in records)))
    step = partial(
        megatron_rl.forward_backward,
        actor.model,
        [one.with_columns(advantage=advantage_of(one)) for one in records],
        lambda log_probs, _, columns: -(columns["advantage"] * log_probs).sum() / tokens,
        columns=["advantage"],
        temperature=SAMPLING.temperature,
    )
    step()
    with pytest.raises(InputError, match="still has gradients"):
        step()
    actor.model.zero_grad_buffer()
    loss = step(max_tokens_per_gpu=16)  # In more micro-batches than before.
    optimizer.step()
    megatron_rl.save_hf_model(actor.model, saved)
    actor.sync_weights(1)
    return ranks.gather(own), loss, actor.generate(GROUPS[0], SAMPLING)


@pytest.mark.parametrize(
    ("family", "ranks", "layout", "has_adapter"),
    [
        ("qwen3_5_moe", 2, {"expert_model_parallel_size": 2}, True),
        ("llama", 2, {}, False),
        slow("qwen3_5", 2, {"tensor_model_parallel_size": 2}, True),
        slow("deepseek_v3", 2, {"pipeline_model_parallel_size": 2}, False),
        slow("gpt_oss", 1, {}, False),
        slow("llama", 2, {"context_parallel_size": 2}, False),
        slow("qwen3", 4, {}, True),
    ],
)
def test_a_step_equals_transformers(tiny, tmp_path, family, ranks, layout, has_adapter):
    base, saved, lora = tiny(family), tmp_path / "saved", {}
    routes = family in ("qwen3_5_moe", "deepseek_v3", "gpt_oss")
    if has_adapter:
        lora = {"lora_adapter_path": save_peft_adapter(base, tmp_path / "adapter")}
    by_rank, loss, later = on_ranks(ranks, one_step, base, saved, layout, lora, routes, not layout)

    groups = sorted(item for own in by_rank for item in own.items())
    assert [(n, len(group)) for n, group in groups] == list(enumerate(map(len, GROUPS)))
    assert sum(map(bool, by_rank)) > 1 or ranks == 1
    assert all(one.info.group_index == number for number, group in groups for one in group)
    records = [one for _, group in groups for one in group]
    assert all(("routes" in one.columns) == routes for one in records)
    experiences = [Experience(one.sample(), advantage_of(one)) for one in records]
    heat = {"temperature": SAMPLING.temperature}
    if has_adapter:
        before, after = (load_with_peft(base, at) for at in (tmp_path / "adapter", saved))
        expected = peft_gradients(before, experiences, **heat)
        old, new = read_adapter(tmp_path / "adapter"), read_adapter(saved)
    else:
        before, after = reference.load(base), reference.load(saved)
        expected = reference.gradients(before, experiences, **heat)
        old, new = read_weights(base), read_weights(saved)
    assert reference.relative_error({n: old[n] - new[n] for n in expected}, expected) < 1e-3
    terms = [e.advantage * reference.log_probs(before, e.sample, **heat) for e in experiences]
    assert loss == pytest.approx(-torch.cat(terms).mean().item(), abs=1e-4)
    for model, samples in ((before, [e.sample for e in experiences]), (after, later)):
        for sample in samples:
            theirs = reference.log_probs(model, sample, **heat).tolist()
            assert sample.rollout_log_probs == pytest.approx(theirs, abs=2e-4)


def name_the_mixins_calls():
    def named(method):
        return lambda *arguments: print("calls", method.__name__) or method(*arguments)

    RolloutMixin.sync_weights = named(RolloutMixin.sync_weights)
    RolloutMixin.generate_groups = named(RolloutMixin.generate_groups)


def run_example(*arguments):
    name_the_mixins_calls()
    with patch.object(sys, "argv", ["", *map(str, arguments)]):
        runpy.run_path(ROOT / "examples/own_trainer.py", run_name="__main__")


def chance_of_a_digit(model, folder):
    """As transformers computes it, over the places of a fixed response."""
    codec = Codec(ModelSource(folder))
    tokens = codec.encode("name a number", {})
    sample = Sample(prompt_tokens=tokens, response_tokens=tuple(range(5, 45)))
    digits = codec.tokenizer.convert_tokens_to_ids(list("0123456789"))
    return reference.response_distributions(model, sample).exp()[:, digits].sum(1).mean().item()


def test_the_example_teaches_qwen3_5_through_a_runs_methods(tiny, tmp_path, run_flags):
    outcome = launch(2, run_example, tiny("qwen3_5"), tmp_path)
    assert outcome.statuses == [0, 0], outcome.output
    base = tiny("qwen3_5")
    before, after = (
        chance_of_a_digit(model, base)
        for model in (reference.load(base), load_with_peft(base, tmp_path))
    )
    assert after > 1.05 * before

    run = train(*run_flags, prepare=name_the_mixins_calls)
    calls = [re.findall(r"calls (\w+)", one.outputs[0])[:4] for one in (outcome, run)]
    assert calls == [["sync_weights", "generate_groups"] * 2] * 2


def misuse(base, folder):
    with pytest.raises(InputError, match="initialize_model_parallel"):
        megatron_rl.load_hf_model(base)
    start_megatron()
    from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig

    for wrong, cause in (
        ({"lora_rank": -1}, "lora_rank=-1"),
        ({"lora_alpha": 2}, "need lora"),
    ):
        with pytest.raises(InputError, match=cause):
            megatron_rl.load_hf_model(base, **wrong)
    model = megatron_rl.load_hf_model(base)
    with pytest.raises(InputError, match="with experts"):
        megatron_rl.MegatronGenerator(model, base, routing_replay=True)
    record = megatron_rl.Record.of(Sample(prompt_tokens=(5,), response_tokens=(6, 7)))
    step = partial(megatron_rl.forward_backward, loss=lambda values, *_: values, temperature=1)
    with pytest.raises(InputError, match="wrap the model"):
        step(model, [record])
    model = DistributedDataParallel(model.config, DistributedDataParallelConfig(), model)
    for records, options, cause in (
        ([record], {"columns": ["advantage"]}, "no column 'advantage'"),
        ([record], {"temperature": -1}, "temperature=-1"),
        ([record.sample()], {}, "not Sample"),
        ([megatron_rl.Record.of(Sample(prompt="a", response="b"))], {}, "no prompt tokens"),
        ([record], {}, "one number"),
    ):
        with pytest.raises(InputError, match=cause):
            step(model, records, **options)
    (folder / "notes.txt").write_text("mine")
    with pytest.raises(InputError, match="is not empty"):
        megatron_rl.save_hf_model(model, folder)


def test_misuse_is_named(tiny, tmp_path):
    on_ranks(1, misuse, tiny("llama"), tmp_path)
