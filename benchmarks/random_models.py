"""Models of real shapes with random weights, for a machine that can download nothing."""

from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch

from megatron_rl.runtime.device import claim_device, current_device


def _shape(family: str, *sizes: int, tied: bool) -> dict[str, Any]:
    names = ("num_hidden_layers", "hidden_size", "intermediate_size", "num_attention_heads")
    names += ("num_key_value_heads", "head_dim", "vocab_size")
    return dict(zip(names, sizes, strict=True), model_type=family, tie_word_embeddings=tied)


SHAPES = {
    "SmolLM2-135M": _shape("llama", 30, 576, 1536, 9, 3, 64, 49152, tied=True),
    "Qwen3-1.7B": _shape("qwen3", 28, 2048, 6144, 16, 8, 128, 151936, tied=True),
    "Qwen3-8B": _shape("qwen3", 36, 4096, 12288, 32, 8, 128, 151936, tied=False),
    "Qwen3-235B-A22B": _shape("qwen3_moe", 94, 4096, 12288, 64, 4, 128, 151936, tied=False),
    "tiny": _shape("qwen3", 2, 32, 64, 4, 1, 16, 49152, tied=True),
    # A third of Qwen3.5-0.8B's layers: two with attention, and six gated delta ones.
    "hybrid": _shape("qwen3_5_text", 8, 1024, 3584, 8, 2, 256, 49152, tied=True)
    | {"linear_num_key_heads": 16, "linear_num_value_heads": 16},
    # Moonlight's attention at half its width, with a dense layer and then 4 of 16 experts a token.
    "latent": _shape("deepseek_v3", 8, 1024, 3584, 16, 16, 64, 49152, tied=True)
    | {"q_lora_rank": None, "first_k_dense_replace": 1, "moe_intermediate_size": 352}
    | {"n_routed_experts": 16, "num_experts_per_tok": 4, "n_group": 1, "topk_group": 1},
}


def write_without_weights(folder: Path, shape: str, **changes: Any) -> Any:
    """Writes a config, which it returns, and a tokenizer whose token n is the word `wn`."""
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import AutoConfig, PreTrainedTokenizerFast

    config = AutoConfig.for_model(**SHAPES[shape] | {"max_position_embeddings": 8192} | changes)
    config.save_pretrained(folder)
    words = Tokenizer(models.WordLevel({f"w{n}": n for n in range(config.vocab_size)}, "w0"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    template = "{% for message in messages %}{{ message.content }} {% endfor %}"
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=words, chat_template=template)
    tokenizer.eos_token = tokenizer.pad_token = "w2"
    tokenizer.save_pretrained(folder)
    return config


def write_random_model(
    folder: Path, mean_length: int | None = None, shape: str = "SmolLM2-135M", **changes: Any
) -> str:
    """So many of its tokens end a response as give it `mean_length`."""
    from transformers import AutoModelForCausalLM

    config = write_without_weights(folder, shape, **changes)
    torch.manual_seed(0)
    with current_device():
        model = AutoModelForCausalLM.from_config(config).bfloat16()
    ends = range(2, config.vocab_size, mean_length or config.vocab_size)
    model.generation_config.eos_token_id = list(ends)
    model.save_pretrained(folder)
    return str(folder)


@contextmanager
def random_generator(shape: str, *flags: str, **changes: Any) -> Iterator[Any]:
    """Yields the product's generator alone, with no trainer, and with no token that ends a turn."""
    from megatron_rl.backends.megatron.backend import build_model
    from megatron_rl.backends.megatron.generate.generator import MegatronGenerator
    from megatron_rl.backends.megatron.generate.spec import GeneratorSpec
    from megatron_rl.backends.megatron.model.topology import Topology
    from megatron_rl.config.flags import parse_flags
    from megatron_rl.models.architecture import Architecture
    from megatron_rl.models.codec import Codec
    from megatron_rl.models.source import ModelSource
    from megatron_rl.runtime.job import joined

    config = parse_flags(["--transformer-impl=local", *flags])
    with TemporaryDirectory() as folder, joined(claim_device(), timedelta(minutes=10)) as job:
        layers = write_without_weights(Path(folder), shape, **changes).num_hidden_layers
        topology = Topology.initialise(config.layout, layers, seed=0)
        codec, settings = Codec(ModelSource(folder)), config.spec.policy
        codec.eos_ids = frozenset()
        spec = GeneratorSpec(
            codec=codec,
            architecture=Architecture.of(codec.source),
            settings=settings,
            sampling=config.sampling,
            placement=config.placement,
            topology=topology,
            job=job,
        )
        model = build_model(settings, spec.architecture, topology, frozen=True)
        for parameter in model.parameters():
            parameter.data.uniform_(-0.03, 0.03)
        generator = MegatronGenerator(model, spec)
        generator.load_weights(model, 0)
        yield generator


@contextmanager
def open_engine(generator: Any, sampling: Any, blocks: Any) -> Iterator[Any]:
    with generator.generating(sampling):
        generator.engine.allocate_cache(blocks)
        yield generator.engine
