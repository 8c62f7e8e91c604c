"""The Megatron backend with an adapter, beside PEFT with the same one."""

from functools import cache

import pytest
import torch

from megatron_rl.samples import make_groups
from tests.support import batches, reference
from tests.support.adapters import load_with_peft, peft_gradients, save_peft_adapter
from tests.support.backend import CP, EP, GPP, GTP, LAYOUTS, PP, TP, open_backend
from tests.support.gradients import FULL_RECOMPUTE
from tests.support.marks import slow
from tests.support.parity import FROZEN, SAMPLING
from tests.support.ranks import on_ranks
from tests.support.steps import train_step
from tests.support.tiny import FAMILIES, MIXTURES

pytestmark = [pytest.mark.megatron, pytest.mark.filterwarnings("ignore:.*tie:UserWarning")]

PLACEMENTS = LAYOUTS | {
    "tp2_sp": (2, [TP, 2, "--sequence-parallel", GTP, 1, GPP, 2]),
    "cp2": (2, [CP, 2]),
    "recompute": (1, [*FULL_RECOMPUTE, "--recompute-num-layers=1"]),
    "virtual": (2, [PP, 2, "--num-layers-per-virtual-pipeline-stage=1"]),
    "ep2_whole_generator": (2, [EP, 2, "--rl-inference-expert-model-parallel-size=1"]),
}
BETA, MOVE = 0.3, 0.5


def observe(folder, adapter, flags, prepare=None):
    from megatron_rl.backends.megatron.model.adapters import adapter_parameters

    if prepare:
        prepare()
    flags = ["--lora-adapter-path", adapter, "--grpo-kl-beta", BETA, *flags]
    with open_backend(folder, *FROZEN, "--check-weight-update-equal", *flags) as (backend, config):
        trainer = backend.trainer
        for name, parameter in adapter_parameters(backend.model).items():
            parameter.data *= MOVE if name.endswith("lora_B") else 1
        trainer.optimizer.reload_model_params()
        backend.sync_weights(0)
        seen = {"sampled": backend.generate(make_groups(batches.prompts()[1::2], 2), SAMPLING)}
        seen["merged"] = dict(trainer.hf_tensors())
        seen["norm"] = train_step(trainer, batches.experiences(), config)["actor/grad_norm"]
        own = set(adapter_parameters(backend.model).values())
        assert {p for p in backend.model.parameters() if hasattr(p, "main_grad")} == own
        for parameter in own:
            parameter.data.copy_(parameter.main_grad)
        return seen | {"gradients": trainer.adapter_tensors()}


def moved(folder, adapter):
    """As in `observe`, the adapter has left its start, or KL would have no gradient."""
    model = load_with_peft(folder, adapter)
    for name, parameter in model.named_parameters():
        if "lora_B" in name or "lora_embedding_B" in name:
            parameter.data *= MOVE
    return model


@cache
def expected(folder, adapter):
    model, initial = moved(folder, adapter), load_with_peft(folder, adapter)
    terms = {"temperature": 0.6, "initial": initial, "beta": BETA}
    return model, peft_gradients(model, batches.experiences(), **terms)


def check(seen, folder, adapter):
    model, gradients = expected(folder, adapter)
    assert reference.relative_error(seen["gradients"], gradients) < 1e-4
    norm = torch.cat([gradient.flatten() for gradient in gradients.values()]).norm()
    assert seen["norm"] == pytest.approx(float(norm), rel=1e-4)
    for sample in seen["sampled"]:
        theirs = reference.log_probs(model, sample, 0.6)
        assert (torch.tensor(sample.rollout_log_probs) - theirs).abs().max() < 1e-4
    merged = moved(folder, adapter)
    head = getattr(merged.lm_head, "base_layer", merged.lm_head)
    head.weight = torch.nn.Parameter(head.weight.clone())  # PEFT's advice for a tied one.
    merged = merged.merge_and_unload()
    weights = reference.revert_weight_conversion(merged, merged.state_dict())
    assert max((t - weights[name]).abs().max() for name, t in seen["merged"].items()) < 1e-6


@pytest.fixture(scope="module")
def adapter_of(tmp_path_factory):
    return cache(lambda folder: save_peft_adapter(folder, tmp_path_factory.mktemp("adapter")))


QUICK = [
    ("llama", "one"),
    ("llama_biased", "tp2_sp"),
    ("qwen3_5", "pp2"),
    ("deepseek_v3", "ep2"),
    ("gpt_oss", "recompute"),
]
FURTHER = [
    *((family, layout) for family in FAMILIES for layout in ("one", "tp2")),
    *((family, layout) for family in MIXTURES for layout in ("pp2", "ep2")),
    *(("llama", layout) for layout in ("dp2", "pp2", "tp2_pp2", "cp2", "recompute")),
    *((family, "tp2_sp") for family in ("qwen3_yarn", "qwen3_5")),
    *(("glm4_moe", layout) for layout in ("tp2_ep2", "tp2_dp2_ep2", "ep2_whole_generator")),
]


@pytest.mark.parametrize(
    ("family", "layout"), [*QUICK, *(slow(*case) for case in FURTHER if case not in QUICK)]
)
def test_gradients_samples_and_merged_weights_equal_pefts(tiny, adapter_of, family, layout):
    folder, (ranks, flags) = tiny(family), PLACEMENTS[layout]
    check(on_ranks(ranks, observe, folder, adapter_of(folder), flags), folder, adapter_of(folder))


@pytest.mark.parametrize(
    ("family", "changes", "layout"),
    [
        slow("llama", {"num_hidden_layers": 4}, "virtual"),
        # Without experts, latent attention can go without sequence parallelism.
        slow("deepseek_v3", {"first_k_dense_replace": 3}, "tp2"),
    ],
)
def test_other_shapes_of_model(tiny, adapter_of, family, changes, layout):
    folder, (ranks, flags) = tiny(family, **changes), PLACEMENTS[layout]
    check(on_ranks(ranks, observe, folder, adapter_of(folder), flags), folder, adapter_of(folder))


PATTERNS = {
    "target_modules": ["q_proj", "v_proj", "up_proj"],
    "rank_pattern": {"v_proj": 1, "layers.1.mlp.up_proj": 7},
    "alpha_pattern": {"q_proj": 11},
    "use_rslora": True,
}


@pytest.mark.parametrize(
    ("family", "layout", "settings"),
    [
        ("qwen3_yarn", "tp2", PATTERNS),
        slow("llama", "recompute", {"target_modules": ["down_proj"], "layers_to_transform": [1]}),
        slow("llama", "one", {"target_modules": r".*\.0\.self_attn\.(k|o)_proj"}),
        slow("mixtral", "ep2", {"target_modules": ["w1", "w2", "w3"]}),
        slow("mixtral", "tp2_ep2", {"target_modules": ["q_proj"]}),
    ],
)
def test_an_adapters_own_settings_are_honoured(tiny, tmp_path, family, layout, settings):
    folder, (ranks, flags) = tiny(family), PLACEMENTS[layout]
    adapter = save_peft_adapter(folder, tmp_path, **settings)
    check(on_ranks(ranks, observe, folder, adapter, flags), folder, adapter)


ENDS = ["embed_tokens", "lm_head"]
PLACEMENTS["tp2_all_padding"] = (2, [TP, 2, "--make-vocab-size-divisible-by=64"])
PLACEMENTS["deterministic"] = (1, ["--deterministic-mode"])


@pytest.mark.parametrize(
    ("family", "layout", "targets"),
    [
        ("llama", "tp2_sp", [*ENDS, "q_proj"]),
        slow("qwen3", "pp2", ENDS),
        slow("llama", "tp2", ENDS),
        slow("llama", "tp2_pp2", ENDS),
        slow("llama", "cp2", ENDS),
        slow("llama", "recompute", ["embed_tokens"]),
        slow("llama", "deterministic", ENDS),
        slow("qwen3", "tp2_all_padding", ["lm_head"]),
        slow("qwen3_moe", "tp2_ep2", ENDS),
    ],
    ids=str,
)
def test_the_embedding_and_the_output_layer_are_adapted_as_in_peft(
    tiny, tmp_path, family, layout, targets
):
    """Llama's are tied. The padding token is in the samples, and its row must get no gradient."""
    folder, (ranks, flags) = tiny(family, pad_token_id=7), PLACEMENTS[layout]
    adapter = save_peft_adapter(folder, tmp_path, target_modules=targets)
    check(on_ranks(ranks, observe, folder, adapter, flags), folder, adapter)


@pytest.mark.triton
@pytest.mark.parametrize(
    ("family", "layout"),
    [slow("qwen3_next", "one"), slow("gpt_oss", "ep2"), slow("moonlight", "one")],
)
# The pretend GPU has time for one. The `cpu` cases interpret the same kernels.
@pytest.mark.pretend(only=lambda family, **_: family == "gpt_oss")
def test_the_gpus_kernels_apply_the_adapter(tiny, adapter_of, family, layout, device):
    if device == "cuda_te":
        pytest.skip("adapters take Megatron's own layers")
    folder, (ranks, flags) = tiny(family), PLACEMENTS[layout]
    options = {"env": {"MEGATRON_RL_KERNELS": "triton"}, "device": device}
    seen = on_ranks(ranks, observe, folder, adapter_of(folder), flags, **options)
    check(seen, folder, adapter_of(folder))


@pytest.mark.slow
@pytest.mark.triton
@pytest.mark.pretend
def test_the_gpus_kernels_apply_it_to_the_output_layer(tiny, tmp_path, device):
    if device == "cuda_te":
        pytest.skip("adapters take Megatron's own layers")
    folder = tiny("llama")
    adapter = save_peft_adapter(folder, tmp_path, target_modules=ENDS)
    options = {"env": {"MEGATRON_RL_KERNELS": "triton"}, "device": device}
    check(on_ranks(1, observe, folder, adapter, [], **options), folder, adapter)


def skip_the_sum_over_tp():
    from megatron_rl.backends.megatron.train import optimizer

    optimizer.sum_adapter_gradients = lambda model: None


def keep_the_adapter_on_for_the_reference():
    from megatron_rl.backends.frozen import FrozenModel
    from megatron_rl.backends.megatron import backend

    backend.starting_model = lambda model, adapter: FrozenModel(model)


@pytest.mark.parametrize(
    "fault", [skip_the_sum_over_tp, slow(keep_the_adapter_on_for_the_reference)]
)
def test_a_planted_fault_would_show(tiny, adapter_of, fault):
    folder = tiny("llama")
    seen = on_ranks(2, observe, folder, adapter_of(folder), [TP, 2], fault)
    with pytest.raises(AssertionError):
        check(seen, folder, adapter_of(folder))
