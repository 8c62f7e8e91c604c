"""What the host asks of a GPU, as the pretend one counts it."""

import time
from unittest.mock import patch

import pytest
import torch
import torch.distributed as dist

from megatron_rl import SamplingParams
from megatron_rl.engine.capacity import Blocks
from megatron_rl.engine.sequences import Turn
from megatron_rl.ops.segment_attention import Segment, segment_attention
from tests.support import batches
from tests.support.backend import LAYOUTS, open_backend, open_engine
from tests.support.marks import slow
from tests.support.pretend_gpu import counting
from tests.support.ranks import launch, on_ranks
from tests.support.steps import train_step

pytestmark = [pytest.mark.megatron, pytest.mark.triton]

SAMPLING = SamplingParams(max_new_tokens=2, top_p=0.9)
LIBRARY_PRODUCTS = {"aten.mm", "aten.addmm", "aten.addmm_", "aten.bmm", "aten.mv"}


def passes_and_their_counts(folder, flags):
    """Returns the counts of all the passes, and of a mixed one and two replayed steps."""
    with open_backend(folder, "--bf16", *flags) as (backend, _):
        generator = backend.generator
        generator.info.codec.eos_ids = frozenset()
        backend.sync_weights(0)
        with open_engine(generator, SAMPLING, Blocks(4, 4, 4)) as engine, counting() as every:
            first = engine.submit((3, 4), Turn(max_new_tokens=6), sample_id=0, seed=0)
            while engine.batches_started < 3:
                engine.step()
            drawn = len(first.response)
            with counting() as late:
                engine.submit((5, 6, 7), Turn(max_new_tokens=1), sample_id=1, seed=0)
                while engine.has_work:
                    engine.step()
        return every, late, 6 - drawn


@pytest.mark.parametrize(
    ("family", "layout", "more"),
    [
        ("qwen3", "one", []),
        slow("qwen3", "tp2", []),
        slow("gpt_oss", "ep2", ["--use-rollout-routing-replay"]),
        slow("qwen3_next", "one", ["--lora-rank=2"]),
        slow("deepseek_v3", "one", ["--lora-rank=2"]),
    ],
)
def test_a_pass_waits_only_for_its_tokens_and_uses_no_librarys_product(tiny, family, layout, more):
    ranks, flags = LAYOUTS[layout]
    every, late, passes = on_ranks(
        ranks, passes_and_their_counts, tiny(family), [*flags, *more], device="pretend"
    )
    ((line, count),) = late.syncs.items()
    assert line.startswith("megatron_rl/runtime/device.py") and count == passes
    assert late.launches["graph.replay"] == 2
    assert not every.compiled and not LIBRARY_PRODUCTS & set(every.launches)


@pytest.mark.slow
def test_cublas_multiplies_without_deterministic_mode(tiny):
    flags = ["--no-deterministic-mode"]
    every, *_ = on_ranks(1, passes_and_their_counts, tiny("qwen3"), flags, device="pretend")
    assert LIBRARY_PRODUCTS & set(every.launches)


def counts_of_an_update(folder, flags):
    with open_backend(folder, "--bf16", *flags) as (backend, config), counting() as counts:
        train_step(backend.trainer, batches.experiences(), config)
    return counts


@pytest.mark.parametrize(("family", "layout"), [("qwen3", "tp2"), slow("gpt_oss", "one")])
def test_training_compiles_nothing_and_multiplies_whole_matrices(tiny, family, layout):
    ranks, flags = LAYOUTS[layout]
    counts = on_ranks(ranks, counts_of_an_update, tiny(family), flags, device="pretend")
    assert counts.launches["aten.mm"] and not counts.launches["aten.bmm"] and not counts.compiled


def largest_saved_in_fp32(tokens):
    sizes = []
    inputs = torch.ones(3, tokens, 2, 8, device="cuda").requires_grad_()
    out = segment_attention(*inputs, [Segment(tokens)], 1.0)
    nodes = [out.grad_fn]
    while node := nodes and nodes.pop():
        saved = [getattr(node, name) for name in dir(node) if name.startswith("_saved_")]
        saved += getattr(node, "saved_tensors", ())
        sizes += [value.numel() for value in saved if isinstance(value, torch.Tensor)]
        nodes += [earlier for earlier, _ in node.next_functions if earlier]
    return max(sizes)


def test_attention_in_fp32_keeps_no_matrix_of_weights():
    assert on_ranks(1, largest_saved_in_fp32, 300, device="pretend") == 300 * 2 * 8


def longest_send_of_an_export(folder, flags):
    with open_backend(folder, *flags) as (backend, _):
        seconds, send = [0], dist.send

        def timed(*arguments):
            start = time.monotonic()
            send(*arguments)
            seconds.append(time.monotonic() - start)

        with patch.object(dist, "send", timed):
            for place, _ in enumerate(backend.trainer.hf_tensors()):
                time.sleep(2 * (place == 0))  # As a slow disk would.
        return backend.job.everyone.concatenate(seconds)


def test_ranks_wait_for_an_export_on_the_host(tiny):
    ranks, flags = LAYOUTS["tp2"]
    seconds = on_ranks(ranks, longest_send_of_an_export, tiny("qwen3"), flags, device="pretend")
    assert len(seconds) > 10 and max(seconds) < 1.5


KEPT = []


def leave_graphs_alive(folder, ending):
    """As a program with its own trainer does, it sets the process groups up itself."""
    from megatron_rl import MegatronGenerator, MegatronRolloutMixin
    from megatron_rl.backends.megatron.backend import load_model
    from megatron_rl.backends.megatron.model.topology import Topology
    from megatron_rl.config.flags import parse_flags
    from megatron_rl.engine import graphs
    from megatron_rl.models.source import ModelSource
    from megatron_rl.runtime.device import claim_device

    claim_device()
    dist.init_process_group("nccl")
    settings = parse_flags([*map(str, LAYOUTS["tp2"][1]), "--transformer-impl=local"]).spec.policy
    host = MegatronRolloutMixin()
    topology = Topology.initialise(settings.layout, 2, 0)
    host.model = load_model(settings, ModelSource(folder), topology, None)
    host.generator = MegatronGenerator(host.model, folder)
    KEPT.append(host)
    if ending == "planted":
        graphs._free_before_nccl_ends = set
    host.sync_weights(0)
    host.generate(batches.prompts()[:1], SAMPLING)
    own = host.generator.runner.graphs
    assert len(own) > 0
    if ending == "close":
        host.generator.close()
        assert len(own) == 0
    if ending != "nothing":
        dist.destroy_process_group()


@pytest.mark.gpu
@pytest.mark.parametrize("ending", ["destroy", slow("close"), slow("nothing")])
def test_a_program_exits_however_it_ends(tiny, ending):
    outcome = launch(2, leave_graphs_alive, tiny("qwen3"), ending, device="cuda")
    assert outcome.statuses == [0, 0], outcome.output


@pytest.mark.slow
def test_graphs_that_outlive_nccl_would_show(tiny):
    outcome = launch(2, leave_graphs_alive, tiny("qwen3"), "planted", device="pretend")
    assert "NCCL would hang" in outcome.output
