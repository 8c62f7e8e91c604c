"""Without Transformer Engine, experts train as grouped products."""

import os

import pytest
import torch

from tests.support import batches, reference
from tests.support.adapters import load_with_peft, peft_gradients, save_peft_adapter
from tests.support.backend import EP, open_backend
from tests.support.experts import use_megatrons_experts
from tests.support.gradients import FROZEN, FULL_RECOMPUTE, OVERLAPPED, one_gradient
from tests.support.marks import slow
from tests.support.pretend_gpu import counting
from tests.support.ranks import on_ranks
from tests.support.steps import train_step

pytestmark = pytest.mark.megatron

TRITON = {"MEGATRON_RL_KERNELS": "triton"}
LORA = ["--lora-rank=3"]


@pytest.fixture
def local_device(device):
    if device == "cuda_te":
        pytest.skip("Transformer Engine has its own experts")
    return device


def first_mixture(backend):
    return backend.model.decoder.layers[0].mlp


def random_tokens(backend):
    return torch.randn(4, 1, 48).to(backend.trainer.device, backend.trainer.dtype).requires_grad_()


def layer_costs(folders, flags, prepare=None):
    """Of a micro-batch's forward and backward through one layer, with DDP's hooks."""
    if prepare:
        prepare()
    os.environ["CUBLAS_WORKSPACE_CONFIG"] = ":4096:8"
    torch.use_deterministic_algorithms(True)  # It refuses an op that has no fixed order on CUDA.
    found = []
    for folder in folders:
        with open_backend(folder, "--bf16", *flags) as (backend, _):
            backend.trainer.wrapped[0].zero_grad_buffer()
            hidden = random_tokens(backend)
            with counting() as costs:
                first_mixture(backend)(hidden)[0].sum().backward()
            found.append((costs.launches, costs.syncs))
    return found


def with_4_and_16_experts(tiny, family):
    return [tiny(family, num_local_experts=count) for count in (4, 16)]


@pytest.mark.triton
@pytest.mark.parametrize(
    ("family", "ranks", "flags"),
    [
        ("mixtral", 1, []),
        ("mixtral", 2, [EP, 2, *LORA]),
        slow("mixtral", 1, LORA),
        slow("mixtral", 2, [EP, 2]),
        slow("gpt_oss", 1, []),
        slow("gpt_oss", 2, [EP, 2, *LORA]),
    ],
)
def test_launches_and_syncs_do_not_grow_with_the_experts(tiny, family, ranks, flags):
    folders = with_4_and_16_experts(tiny, family)
    few, many = on_ranks(ranks, layer_costs, folders, flags, device="pretend")
    assert few == many
    launches, syncs = many
    assert syncs.total() == (EP in flags)
    assert launches["triton._sum_rows"] and not any("index_add" in name for name in launches)


@pytest.mark.triton
def test_megatrons_own_layer_fails_that_check(tiny):
    folders = with_4_and_16_experts(tiny, "mixtral")
    few, many = on_ranks(1, layer_costs, folders, [], use_megatrons_experts, device="pretend")
    assert many[0].total() > 2 * few[0].total() and few[1].total() > 0


def sum_of_one_large_part_and_four_small(folder):
    """Each expert gives only its bias, and has an eighth of each token."""
    with open_backend(folder, "--bf16") as (backend, _), torch.no_grad():
        mlp = first_mixture(backend)
        for parameter in mlp.parameters():
            parameter.zero_()
        for expert, part in zip(mlp.experts.local_experts, (256, 1, 1, 1, 1, 0, 0, 0), strict=True):
            expert.linear_fc2.bias.fill_(8 * part)
        return mlp(mlp.router.weight.new_ones(3, 1, 48))[0].unique().tolist()


def test_in_bf16_a_tokens_experts_are_summed_in_fp32(tiny, local_device):
    folder = tiny("gpt_oss", num_local_experts=8, num_experts_per_tok=8)
    assert on_ranks(1, sum_of_one_large_part_and_four_small, folder, device=local_device) == [260]


def expert_gradients_when_one_rank_gets_every_token(folder):
    with open_backend(folder, "--fp32", EP, 2) as (backend, _):
        backend.trainer.wrapped[0].zero_grad_buffer()
        mlp = first_mixture(backend)
        mlp.router.bias.data[:2] = 100
        hidden = random_tokens(backend)
        mlp(hidden)[0].sum().backward()
        assert hidden.grad.isfinite().all() and hidden.grad.any()
        own = {bool(parameter.main_grad.any()) for parameter in mlp.experts.parameters()}
        return backend.job.everyone.gather(own)


@pytest.mark.parametrize("kernels", ["1", slow("triton")])
def test_a_rank_may_get_no_token(tiny, kernels, local_device):
    options = {"env": {"MEGATRON_RL_KERNELS": kernels}, "device": local_device}
    found = on_ranks(2, expert_gradients_when_one_rank_gets_every_token, tiny("gpt_oss"), **options)
    assert found == [{True}, {False}]


@pytest.mark.triton
@pytest.mark.parametrize(
    ("family", "ranks", "flags"),
    [
        slow("gpt_oss", 1, []),
        slow("qwen3_moe", 2, [EP, 2, "--overlap-grad-reduce", "--micro-batch-size=2"]),
        slow("glm4_moe", 1, [*FULL_RECOMPUTE, "--recompute-num-layers=1"]),
    ],
)
def test_the_kernels_give_transformers_gradient(tiny, family, ranks, flags, local_device):
    _, found = on_ranks(ranks, one_gradient, tiny(family), flags, env=TRITON, device=local_device)
    expected = reference.gradients(reference.load(tiny(family)), batches.experiences())
    assert reference.relative_error(found, expected) < 1e-4


def adapter_gradients(folder, flags):
    from megatron_rl.backends.megatron.model.adapters import adapter_parameters

    with open_backend(folder, *FROZEN, *flags) as (backend, config):
        train_step(backend.trainer, batches.experiences(), config)
        for parameter in adapter_parameters(backend.model).values():
            parameter.data.copy_(parameter.main_grad)
        return backend.trainer.adapter_tensors()


@pytest.mark.triton
@pytest.mark.parametrize(
    ("family", "ranks", "flags", "settings"),
    [
        slow("gpt_oss", 1, [], {}),
        slow("mixtral", 2, [EP, 2, "--micro-batch-size=2"], {}),
        slow("gpt_oss", 1, [], {"target_parameters": ["experts.down_proj"]}),
    ],
)
def test_the_kernels_give_pefts_gradient(
    tiny, tmp_path, family, ranks, flags, settings, local_device
):
    folder = tiny(family)
    flags = [*flags, "--lora-adapter-path", save_peft_adapter(folder, tmp_path, **settings)]
    found = on_ranks(ranks, adapter_gradients, folder, flags, env=TRITON, device=local_device)
    expected = peft_gradients(load_with_peft(folder, tmp_path), batches.experiences())
    assert reference.relative_error(found, expected) < 1e-4


def skip_the_wait_for_parameters():
    from megatron_rl.backends.megatron.model import experts

    experts._await_parameters = lambda modules: None


def weights_after_two_updates(folder, flags, prepare=None):
    """Within a step, only the second update's forward pass gathers what the first one changed."""
    if prepare:
        prepare()
    flags = ["--fp32", "--lr=1e-3", "--adam-eps=1e-4", "--grpo-iterations=2", *flags]
    with open_backend(folder, *flags) as (backend, config):
        train_step(backend.trainer, batches.experiences(), config)
        return dict(backend.trainer.hf_tensors())


@pytest.mark.slow
@pytest.mark.parametrize("flags", [[], [*LORA, "--ddp-bucket-size=200"]], ids=["whole", "adapter"])
def test_overlapped_collectives_change_nothing(tiny, flags):
    folder, overlapped = tiny("gpt_oss"), [*OVERLAPPED, *flags]
    expected = on_ranks(2, weights_after_two_updates, folder, flags)
    found = on_ranks(2, weights_after_two_updates, folder, overlapped)
    assert reference.largest_difference(found, expected) < 1e-6
    stale = on_ranks(2, weights_after_two_updates, folder, overlapped, skip_the_wait_for_parameters)
    assert reference.largest_difference(stale, expected) > 1e-5
