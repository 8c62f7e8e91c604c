"""What vLLM loads from `--save-hf` and `--save-lora` is the model that was trained."""

import json
import re
import shutil
from dataclasses import dataclass
from pathlib import Path

import pytest
from safetensors.torch import save_file

from megatron_rl import load_rollouts
from tests.support.adapters import read_adapter
from tests.support.marks import slow
from tests.support.runs import read_metrics, read_weights, train
from tests.support.stored import restored
from tests.support.tiny import FAMILIES, MIXTURES
from tests.vllm.engines import Engines
from tests.vllm.serving import manuals_flags, served

pytestmark = pytest.mark.vllm

HF, MEGATRON = "--train-backend=hf", "--train-backend=megatron"
ENDS = ["--target-modules", "all-linear", "embed_tokens", "lm_head"]
SAME, DIFFERENT = 1e-4, 1e-2
# The rig's sizes, and settings as in each family's first model, since vLLM assumes them.
_LATENT = {"topk_method": "noaux_tc", "scoring_func": "sigmoid", "attention_bias": False}
_LATENT |= {"rms_norm_eps": 1e-6, "rope_interleave": True}
_ROPE = FAMILIES["gpt_oss"]["rope_parameters"] | {"beta_fast": 32.0, "beta_slow": 1.0}
_CHANGES = {
    "llama_biased": {"head_dim": 16},
    "qwen3_yarn": {"attention_bias": False},
    "mixtral": {"intermediate_size": 32},
    "deepseek_v3": _LATENT,
    "moonlight": _LATENT,
    "glm4_moe_lite": _LATENT,
    "minimax_m2": {"intermediate_size": 32},
    "gpt_oss": {"swiglu_limit": 7.0, "rope_parameters": _ROPE},
}
# On a CPU, vLLM has linear attention in bf16 only.
OTHERS = [
    family
    for family, settings in FAMILIES.items()
    if family not in ("llama", "qwen3_moe") and "linear_key_head_dim" not in settings
]


@dataclass
class Run:
    """Its second step's samples came from the weights of its first step's exports."""

    base: Path
    folder: Path

    def __post_init__(self):
        self.model, self.adapter = self.folder / "model0", self.folder / "lora0"
        self.samples = load_rollouts(self.folder / "1.parquet")[0]
        # So the recorded log-probs are also the trainer's.
        assert read_metrics(self.folder)[1]["actor/rollout_logprob_diff"] < SAME / 20

    def gap(self, log_probs):
        ours = [value for sample in self.samples for value in sample.rollout_log_probs]
        return max(abs(a - b) for a, b in zip(ours, log_probs, strict=True))


@pytest.fixture(scope="session")
def engines():
    with Engines() as running:
        yield running


@pytest.fixture
def trained(run_flags, tiny, tmp_path_factory):
    def run(family, *flags):
        width = {"moe_intermediate_size": 32} if "moe_intermediate_size" in FAMILIES[family] else {}
        base = tiny(family, hidden_size=64, **width, **_CHANGES.get(family, {}))
        folder = tmp_path_factory.mktemp("run")
        outputs = ["--save", folder, "--save-interval=1", "--save-hf", folder / "model{rollout_id}"]
        outputs += ["--save-debug-rollout-data", folder / "{rollout_id}.parquet"]
        if any(str(flag).startswith("--lora-rank") for flag in flags):
            outputs += ["--save-lora", folder / "lora{rollout_id}"]
        length = "--rollout-max-response-len=40"  # Past the windows, and RoPE's original length.
        train(*run_flags, "--hf-checkpoint", base, "--lr=1e-2", length, *outputs, *flags)
        return Run(base, folder)

    return run


def edited(adapter, name, change):
    """A copy of the adapter, in which `change` has replaced each pair of a name and a tensor."""
    folder = shutil.copytree(adapter, adapter.with_name(name))
    tensors = dict(change(*pair) for pair in read_adapter(adapter).items())
    save_file(tensors, folder / "adapter_model.safetensors")
    return folder


def without(adapter, part):
    return edited(adapter, f"without_{part}", lambda name, t: (name, t * (part not in name)))


def adapter_gaps(engines, run, adapters, family, **settings):
    """Under the settings that the manual gives."""
    is_mixed = family in MIXTURES and family != "gpt_oss"
    requests = [{"lora_path": str(at), "is_3d_lora_weight": is_mixed} for at in adapters]
    settings |= {"enable_lora": True, "enable_mixed_moe_lora_format": is_mixed}
    return list(map(run.gap, engines.log_probs(run.base, run.samples, requests, **settings)))


def export_gap(engines, run, folder):
    return run.gap(*engines.log_probs(folder, run.samples))


@pytest.mark.parametrize(
    ("family", "backend"),
    [
        ("llama", MEGATRON),
        ("qwen3_moe", HF),
        slow("llama", HF),
        slow("qwen3_moe", MEGATRON),
        *(slow(family, MEGATRON) for family in OTHERS),
    ],
)
def test_an_export_gives_the_trainers_log_probs(engines, trained, family, backend):
    run = trained(family, backend)
    assert export_gap(engines, run, run.model) < SAME


def test_an_export_with_one_stale_tensor_is_caught(engines, trained, tmp_path):
    run, name = trained("qwen3_moe"), "model.layers.1.mlp.experts.2.up_proj.weight"
    tensors = read_weights(run.model) | {name: read_weights(run.base)[name]}
    assert export_gap(engines, run, run.model) < SAME
    assert export_gap(engines, run, restored(run.model, tmp_path / "stale", tensors)) > DIFFERENT


@pytest.mark.parametrize(
    ("family", "backend"),
    [
        ("llama", HF),
        ("qwen3_moe", HF),
        ("mixtral", MEGATRON),
        slow("mixtral", HF),
        slow("llama", MEGATRON),
        slow("qwen3_moe", MEGATRON),
        *(slow(family, MEGATRON) for family in OTHERS if family != "mixtral"),
    ],
)
def test_an_adapter_gives_the_trainers_log_probs(engines, trained, family, backend):
    run = trained(family, backend, "--lora-rank=3")
    parts = ["o_proj", "experts.base_layer", "experts.lora"] if family in MIXTURES else ["up_proj"]
    faults = [without(run.adapter, part) for part in parts]
    if family == "mixtral":  # As PEFT names them.
        rename = re.compile("block_sparse_moe").sub
        faults.append(edited(run.adapter, "renamed", lambda name, t: (rename("mlp", name), t)))
    whole, *faulty = adapter_gaps(engines, run, [run.adapter, *faults], family)
    assert whole < SAME and min(faulty) > DIFFERENT


@pytest.mark.parametrize("family", ["llama", slow("qwen3"), slow("qwen3_moe")])
def test_an_adapted_embedding_and_output_layer_are_served(engines, trained, family):
    """All but Qwen3 tie the two, which the merged model must not."""
    run = trained(family, "--lora-rank=3", *ENDS)
    assert export_gap(engines, run, run.model) < SAME
    adapters = [run.adapter, *(without(run.adapter, part) for part in ENDS[2:])]
    whole, *faulty = adapter_gaps(
        engines, run, adapters, family, enable_lora_embedding_modules=True
    )
    assert whole < SAME and min(faulty) > DIFFERENT


@pytest.mark.slow
def test_vllm_still_skips_the_pairs_that_the_manual_warns_of(engines, trained):
    for family, targets in ("qwen3_moe", [*ENDS[:2], "gate"]), ("llama", ENDS):
        run = trained(family, "--lora-rank=3", *targets)
        assert adapter_gaps(engines, run, [run.adapter], family)[0] > DIFFERENT
        assert export_gap(engines, run, run.model) < SAME


def test_the_manuals_command_serves_an_adapter_on_experts(trained, tmp_path):
    flags = manuals_flags("adapters.md")
    run = trained("qwen3_moe", "--lora-rank=16")
    adapter = json.loads(flags[flags.index("--lora-modules") + 1])
    shutil.copytree(run.adapter, tmp_path / adapter["path"])

    def gap(model):
        found = []
        for sample in run.samples:
            prompt = [*sample.prompt_tokens, *sample.response_tokens]
            body = {"model": model, "prompt": prompt, "max_tokens": 0, "echo": True, "logprobs": 0}
            (choice,) = server.ask("/v1/completions", body)["choices"]
            found += choice["logprobs"]["token_logprobs"][len(sample.prompt_tokens) :]
        return run.gap(found)

    with served(tmp_path, run.base, *flags, "--dtype=float32") as server:
        assert gap(adapter["name"]) < SAME
        assert gap(str(run.base)) > DIFFERENT
