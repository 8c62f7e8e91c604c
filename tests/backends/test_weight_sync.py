"""Weights reach the generator to the bit, from any layout to any other."""

from collections import Counter
from functools import partial
from itertools import product
from unittest.mock import patch

import pytest
import torch
import torch.distributed as dist
from hypothesis import given, settings
from hypothesis import strategies as st

from megatron_rl.config import PlacementConfig
from tests.support.backend import GPP, GTP, PP, TP, open_backend
from tests.support.marks import slow
from tests.support.ranks import on_ranks
from tests.support.runs import read_weights, try_train
from tests.support.syncs import check_both_syncs, sync_perturb_sync

pytestmark = pytest.mark.megatron

# Ranks when colocated; the training and the generating ranks when split; flags.
MOVES = {
    "tp2_pp2_to_one": (4, 4, 1, [TP, 2, PP, 2, GTP, 1, GPP, 1]),
    "one_to_tp2": (2, 1, 2, [GTP, 2]),
    "pp2_to_tp2": (2, 2, 2, [PP, 2, GTP, 2, GPP, 1]),
    "tp2_to_pp2": (2, 2, 2, [TP, 2, GTP, 1, GPP, 2]),
    "dp2_to_dp3": (3, 2, 3, ["--update-weights-interval=2"]),
}
FAMILIES = ["qwen2", "llama_biased", "qwen3", "llama"]
QUICK = [
    ("tp2_pp2_to_one", False, "qwen2"),
    ("one_to_tp2", False, "llama_biased"),
    ("pp2_to_tp2", True, "llama"),
    ("tp2_to_pp2", False, "llama"),
    ("dp2_to_dp3", True, "qwen3"),
]
CASES = [case if case in QUICK else slow(*case) for case in product(MOVES, (False, True), FAMILIES)]


def placed(move, split):
    together, trainers, generators, flags = MOVES[move]
    if split:
        return trainers + generators, [*flags, "--rollout-num-gpus", generators]
    return together, flags


@pytest.mark.parametrize(("move", "split", "family"), CASES)
# A family changes no branch that depends on the device.
@pytest.mark.pretend(kernels=False, only=lambda family, **_: family == "llama_biased")
def test_every_tensor_arrives_twice(tiny, move, split, family, device):
    ranks, flags = placed(move, split)
    seen = on_ranks(ranks, sync_perturb_sync, tiny(family), flags, device=device)
    check_both_syncs(tiny(family), seen)


def with_whole_rows_sent_as_they_lie(folder, flags):
    with patch("megatron_rl.backends.megatron.weights.resharding._DIRECT_BYTES", 1000):
        return sync_perturb_sync(folder, flags)


@pytest.mark.parametrize("split", [False, True])
def test_large_blocks_need_no_bucket(tiny, split):
    ranks, flags = placed("pp2_to_tp2", split)
    seen = on_ranks(ranks, with_whole_rows_sent_as_they_lie, tiny("qwen2"), flags)
    check_both_syncs(tiny("qwen2"), seen)


def traffic(folder, flags):
    """For each rank: the elements that it needs, those it gets, and its largest message."""
    with open_backend(folder, "--weight-sync-bucket-mb=0.02", *flags) as (backend, _):
        real, sizes = dist.all_to_all_single, [(0, 0)]

        def counted(inbox, outbox, *arguments, **options):
            sizes.append((inbox.numel(), outbox.numel()))
            real(inbox, outbox, *arguments, **options)

        with patch.object(dist, "all_to_all_single", counted):
            backend.sync_weights(0)
        job = backend.job
        own = backend.generator_weights.tensors().values() if job.generates else ()
        shared = backend.model and {p.data_ptr() for p in backend.model.parameters()}
        row = {
            "needed": sum(tensor.numel() for tensor in own),
            "received": sum(inbox for inbox, _ in sizes),
            "largest": max(map(max, sizes)),
            "aliased": bool(shared and own) and {t.data_ptr() for t in own} == shared,
        }
        return job.everyone.concatenate([row])


def test_each_byte_arrives_once_in_bounded_buckets(tiny):
    ranks, flags = placed("pp2_to_tp2", True)
    flags += ["--make-vocab-size-divisible-by=32"]
    rows = on_ranks(ranks, traffic, tiny("qwen2"), flags)
    assert [row["received"] for row in rows] == [row["needed"] for row in rows]
    assert rows[-1]["needed"] > 0
    assert all(4 * row["largest"] <= 0.02 * 2**20 + 2 * 4 * 80 for row in rows)  # A row a peer.


@pytest.mark.parametrize("interval", [1, 2])
def test_equal_colocated_layouts_send_nothing(tiny, interval):
    for row in on_ranks(2, traffic, tiny("qwen2"), [TP, 2, "--update-weights-interval", interval]):
        assert row["received"] == 0 and row["aliased"] == (interval == 1)


def spoil_the_second_sync(how):
    from megatron_rl.backends.megatron.shards import ParameterSpec
    from megatron_rl.backends.megatron.weights.resharding import Resharding

    if how == "plan":  # Every rank agrees on it, and gate and up change places at TP 2.
        boxes = ParameterSpec.boxes

        def swapped(spec, rank, size, rows):
            found = list(boxes(spec, rank, size, rows))
            return found[::-1] if size > 1 and "layers.1.mlp.gate" in str(spec.parts) else found

        ParameterSpec.boxes = swapped
        return
    run, calls = Resharding.run, Counter()

    def forgetful(self, source, target):
        calls["run"] += 1
        name = "decoder.layers.1.mlp.linear_fc1.weight"
        if calls["run"] == 2 and self._devices.rank == 2:
            target = {**target, name: target[name].clone()}
        run(self, source, target)

    Resharding.run = forgetful


@pytest.mark.parametrize(("how", "rank", "steps"), [("stale", 2, 1), ("plan", 1, 0)])
def test_the_check_names_the_tensor_and_the_rank(run_flags, how, rank, steps):
    ranks, flags = placed("one_to_tp2", True)
    flags += ["--check-weight-update-equal"]
    outcome = try_train(
        *run_flags, *flags, ranks=ranks, prepare=partial(spoil_the_second_sync, how)
    )
    assert outcome.statuses == [1] * ranks
    assert f"decoder.layers.1.mlp.linear_fc1.weight on rank {rank} differs" in outcome.output
    assert outcome.output.count("\nstep ") == steps


def new_sync(backend, **placement):
    from megatron_rl.backends.megatron.weights.weight_sync import MegatronWeightSync

    generator, job = backend.generator, backend.job
    sides = (backend.model, generator.model, generator.model.architecture)
    return MegatronWeightSync(*sides, PlacementConfig(**placement), job)


def without_a_bias(folder):
    from megatron_rl.errors import RunError

    with open_backend(folder) as (backend, _):
        backend.model.decoder.layers[1].self_attention.linear_qkv.bias = None
        with pytest.raises(RunError) as caught:
            new_sync(backend)
        return str(caught.value)


def test_a_missing_tensor_is_named(tiny):
    message = on_ranks(1, without_a_bias, tiny("qwen2"))
    assert "has no decoder.layers.1.self_attention.linear_qkv.bias" in message


def sync_from_fused_norms(folder, flags):
    """The trained model keeps its norms where Transformer Engine's layers do."""

    with open_backend(folder, *flags) as (backend, _):
        for layer in backend.model.decoder.layers:
            layer.self_attention.linear_qkv.layer_norm_weight = layer.input_layernorm.weight
            layer.mlp.linear_fc1.layer_norm_weight = layer.pre_mlp_layernorm.weight
            layer.input_layernorm = layer.pre_mlp_layernorm = None
            layer.mlp.linear_fc2.bias = torch.nn.Parameter(torch.empty(0))
        new_sync(backend, check_weight_update_equal=True).run(backend.model)
        return backend.generator.model.decoder.layers[1].pre_mlp_layernorm.weight.data


def test_transformer_engines_names_are_mapped(tiny):
    norm = on_ranks(2, sync_from_fused_norms, tiny("llama"), MOVES["pp2_to_tp2"][3])
    stored = read_weights(tiny("llama"))["model.layers.1.post_attention_layernorm.weight"]
    assert torch.equal(norm, stored)


@settings(derandomize=True, deadline=None, database=None)
@given(
    shapes=st.lists(st.tuples(st.integers(1, 9), st.integers(1, 9)), min_size=1, max_size=6),
    rounds=st.integers(1, 40),
)
def cut_into_rounds(shapes, rounds):
    from megatron_rl.backends.megatron.shards import Box
    from megatron_rl.backends.megatron.weights.blocks import Block
    from megatron_rl.backends.megatron.weights.resharding import _in_rounds

    counts = {str(place): torch.zeros(shape) for place, shape in enumerate(shapes)}
    blocks = [Block(Box(name, 5, 7, *tensor.shape), name, 0) for name, tensor in counts.items()]
    for bucket in _in_rounds({1: blocks}, rounds, 2):
        assert bucket.sizes[1] == sum(b.view(counts).add_(1).numel() for b in bucket.blocks)
        assert bucket.sizes[1] <= sum(t.numel() for t in counts.values()) / rounds + 9
    assert all((tensor == 1).all() for tensor in counts.values())


def run_property():
    cut_into_rounds()
    return True


def test_rounds_cover_each_element_once():
    assert on_ranks(1, run_property)
