"""Published models at their real sizes, on the meta device, and their recipes."""

import math
from datetime import timedelta

import pytest
import torch
from torch.overrides import TorchFunctionMode
from transformers import AutoModelForCausalLM

from megatron_rl.backends.megatron.parameters import local_parameters, parameter_specs
from megatron_rl.config import ModelConfig, ModelSettings
from megatron_rl.models.architecture import Architecture
from megatron_rl.models.source import ModelSource
from megatron_rl.models.stored.form import StoredForm
from megatron_rl.models.stored.layout import IN_TRANSFORMERS
from megatron_rl.runtime.job import joined
from tests.support.paths import ROOT
from tests.support.published import write_config
from tests.support.ranks import on_ranks


class OnMeta(TorchFunctionMode):
    """Megatron names the device of each tensor that it makes, so a default would not do."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function is torch.Tensor.to and args[0].is_meta:
            return args[0]
        is_weight = function is torch.empty and "device" in (kwargs or {})
        return function(*args, **(kwargs or {}) | ({"device": "meta"} if is_weight else {}))


def shapes_on_meta(folder):
    """Returns the shapes of Megatron's tensors, and of the ones that an export of them has."""
    from megatron_rl.backends.megatron.model.model_config import transformer_config
    from megatron_rl.backends.megatron.model.policy import PolicyModel
    from megatron_rl.backends.megatron.model.topology import Topology
    from megatron_rl.backends.megatron.parameters import plain_shapes

    model, settings = Architecture.of(ModelSource(folder)), ModelSettings(ModelConfig(bf16=True))
    with joined(torch.device("cpu"), timedelta(minutes=2)):
        topology = Topology.initialise(settings.layout, model.layers, seed=0)
        config = transformer_config(model, settings, topology)
        with OnMeta():
            built = PolicyModel(config, model, topology, model.vocab_size, range(model.layers))
    own = {name: tuple(tensor.shape) for name, tensor in local_parameters(built).items()}
    return own, StoredForm(model, plain_shapes(model), IN_TRANSFORMERS).shapes()


@pytest.mark.megatron
@pytest.mark.parametrize(
    ("name", "billions"),
    [
        ("openai/gpt-oss-20b", 20.9),
        ("moonshotai/Moonlight-16B-A3B-Instruct", 16.0),
        pytest.param("Qwen/Qwen3.5-35B-A3B", 34.7, marks=pytest.mark.slow),
        pytest.param("zai-org/GLM-4.5-Air", 106.9, marks=pytest.mark.slow),
        pytest.param("zai-org/GLM-4.7-Flash", 29.9, marks=pytest.mark.slow),
        pytest.param("MiniMaxAI/MiniMax-M2.5", 228.7, marks=pytest.mark.slow),
        pytest.param("google/gemma-3-27b-it", 27.0, marks=pytest.mark.slow),
        pytest.param("google/gemma-4-26B-A4B", 25.2, marks=pytest.mark.slow),
        pytest.param("deepseek-ai/DeepSeek-V3", 671.0, marks=pytest.mark.slow),
    ],
)
def test_a_model_has_transformers_names_shapes_and_count(tmp_path, name, billions):
    own, exported = on_ranks(1, shapes_on_meta, write_config(tmp_path, name))
    source = ModelSource(tmp_path)
    specs = parameter_specs(Architecture.of(source))
    if Architecture.of(source).tied:
        del specs["output_layer.weight"]
    assert own == {key: spec.shard_shape(1, source.vocab_size) for key, spec in specs.items()}
    with torch.device("meta"):
        theirs = AutoModelForCausalLM.from_config(source.config.get_text_config()).state_dict()
    if Architecture.of(source).tied:
        del theirs["lm_head.weight"]
    assert exported == {key: tuple(tensor.shape) for key, tensor in theirs.items()}
    count = sum(map(math.prod, own.values()))
    assert count == sum(tensor.numel() for tensor in theirs.values())
    assert round(count / 1e9, 1) == billions


def test_the_manuals_example_is_a_whole_family():
    source = (ROOT / "megatron_rl/models/families/smollm3.py").read_text()
    assert source in (ROOT / "docs/adding-a-family.md").read_text() and source.count("\n") < 60
    others = [path for path in (ROOT / "megatron_rl").rglob("*.py") if path.stem != "smollm3"]
    assert not [path for path in others if "smollm3" in path.read_text()]  # Its model_type.
