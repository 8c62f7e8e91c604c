"""Asks PEFT what an adapter's settings mean, on a model that has no weights."""

import math
import re
import warnings
from collections.abc import Callable, Mapping, Sequence
from copy import deepcopy
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from peft import LoraConfig, get_peft_model, get_peft_model_state_dict, set_peft_model_state_dict
from peft.tuners.lora import Embedding, Linear, LoraLayer, ParamWrapper
from torch import Tensor

from megatron_rl.config import AdapterConfig
from megatron_rl.errors import InputError
from megatron_rl.models.adapters.adapter import (
    PEFT_PREFIX,
    Adapter,
    Projection,
    PublishedClass,
    Vocabulary,
)
from megatron_rl.models.adapters.files import BASE_NAME, HONOURED, TIES, read_settings, read_tensors
from megatron_rl.models.causal_lm import auto_class, with_trained_parts
from megatron_rl.models.source import ModelSource
from megatron_rl.util.text import excerpt

_ALL = "all-linear"
_DEFAULT_ALPHA = 32
_TARGETS = torch.nn.Linear | torch.nn.Embedding
# transformers stacks the experts' projections into these parameters, which are no modules.
_STACKED = {"gate_up_proj": {"gate_proj", "up_proj"}, "down_proj": {"down_proj"}}
_OLDER_NAMES = {"w1": "gate_proj", "w3": "up_proj", "w2": "down_proj"}
_ROUTER, _ROUTER_WEIGHT = "gate", "gate.weight"
_ROUTER_MODULE = "router.proj"  # Gemma 4's is a linear layer.
_STORED_MLPS = dict.fromkeys(("mixtral", "minimax", "minimax_m2", "phimoe"), "block_sparse_moe")


def resolve_adapter(
    config: AdapterConfig,
    source: ModelSource,
    seed: int,
    note: Callable[[str], None],
    checkpoint: str | None = None,
) -> Adapter:
    """`checkpoint` holds the base's weights, if the source does not."""
    base = checkpoint or source.name
    if path := config.lora_adapter_path:
        adapter = _stored(path, config, source, seed, base, note)
    else:
        assert config.lora_rank
        adapter = _new(config.lora_rank, config.lora_alpha, config.target_modules, source, seed)
    tower = source.vision.parts if source.vision and source.vision.is_trained else ()
    if tower and not any(weight.startswith(tower) for weight in adapter.projections):
        raise InputError(
            "--train-vision-tower would train nothing, as the adapter has no module of the tower; "
            "start one with --target-modules all-linear, or leave the flag out"
        )
    routers = f".{_ROUTER_WEIGHT}", f".{_ROUTER_MODULE}.weight"
    if any(weight.endswith(routers) for weight in adapter.projections):
        note(
            "the adapter changes the routers, and vLLM skips those pairs in most families without "
            "a word; serve the merged model of --save-hf"
        )
    revision = {"revision": source.commit} if source.commit and not checkpoint else {}
    return replace(adapter, settings={**adapter.settings, BASE_NAME: base, **revision})


def alike_adapter(adapter: Adapter, source: ModelSource) -> Adapter:
    """Returns a new adapter for another model, with the same rank and kinds of module."""
    settings, targets, source = adapter.settings, set(), source.with_frozen_tower
    for own in adapter.projections.values():
        name = own.weight.removesuffix(".weight").rpartition(".")[2]
        targets |= _STACKED[name] if own.experts else {name}
    model = _without_weights(source)
    known = {name.rpartition(".")[2] for name, _ in model.named_modules()}
    known = known.union(*(_STACKED[name] for name in _stacked_targets([_ALL], model)))
    if not (alike := sorted(targets & known)):
        raise InputError(f"it has none of the adapter's modules: {', '.join(sorted(targets))}")
    return _new(settings["r"], settings["lora_alpha"], alike, source, adapter.seed)


def _stored(
    path: str,
    config: AdapterConfig,
    source: ModelSource,
    seed: int,
    base: str,
    note: Callable[[str], None],
) -> Adapter:
    try:
        settings = read_settings(Path(path), base, note)
        adapter = _resolved(settings, source, seed, read_tensors(Path(path)))
    except InputError as error:
        raise InputError(f"--lora-adapter-path {path}: {error}") from None
    rank, alpha = settings["r"], settings["lora_alpha"]
    agreement = {
        "--lora-rank": config.lora_rank in (None, rank),
        "--lora-alpha": config.lora_alpha in (None, alpha),
        "--target-modules": not config.target_modules
        or _new(rank, alpha, config.target_modules, source, seed).projections.keys()
        == adapter.projections.keys(),
    }
    for flag in (flag for flag, agrees in agreement.items() if not agrees):
        raise InputError(f"{flag} disagrees with {path}, which has {adapter.description}; omit it")
    return adapter


def with_peft_layers(model: Any, settings: Mapping[str, Any]) -> Any:
    """Returns a PeftModel around the model, whose adapter has no values yet."""
    config = LoraConfig(
        task_type="CAUSAL_LM", **{k: deepcopy(v) for k, v in settings.items() if k in HONOURED}
    )
    with warnings.catch_warnings(action="ignore"):  # They are of what PEFT then sets right itself.
        return get_peft_model(model, config, low_cpu_mem_usage=True, autocast_adapter_dtype=False)


def _new(
    rank: int, alpha: float | None, given: Sequence[str], source: ModelSource, seed: int
) -> Adapter:
    targets = [name for word in given for name in word.split(",") if name] or [_ALL]
    alpha = alpha or _DEFAULT_ALPHA
    if _ALL in targets:
        return _all_and_more(rank, alpha, [name for name in targets if name != _ALL], source, seed)
    return _as_in_peft(rank, alpha, targets, source, seed)


def _as_in_peft(
    rank: int, alpha: float, targets: list[str], source: ModelSource, seed: int
) -> Adapter:
    model = _without_weights(source)
    stacked = _stacked_targets(targets, model)
    # As in PEFT, the gate's and the up projection's pairs become one of twice the rank.
    fused = [rf".*\.{name}" for name in stacked if len(_STACKED[name]) == 2]
    settings = {
        "r": rank,
        "lora_alpha": int(alpha) if alpha == int(alpha) else alpha,
        "target_modules": _ALL if targets == [_ALL] else targets,
        "target_parameters": stacked or None,
        "rank_pattern": dict.fromkeys(fused, 2 * rank),
        "alpha_pattern": dict.fromkeys(fused, 2 * alpha),
    }
    known = [f".{name}" for name, _ in model.named_modules()]
    known += [f".{n}" for name in stacked for n in (*_STACKED[name], *_OLDER_NAMES)]
    for target in targets if targets != [_ALL] else ():
        if not any(name.endswith(f".{target}") for name in known):
            linears = (n for n, m in model.named_modules() if isinstance(m, _TARGETS))
            names = dict.fromkeys(name.rpartition(".")[2] for name in linears)
            raise InputError(
                f"--target-modules {excerpt(target)} is no module of {source.name}, which has "
                f"{', '.join(names)}"
            )
    try:
        return _resolved(settings, source, seed)
    except InputError as error:
        raise InputError(f"--target-modules {excerpt(' '.join(targets))}: {error}") from None


def _all_and_more(
    rank: int, alpha: float, more: list[str], source: ModelSource, seed: int
) -> Adapter:
    """PEFT's all-linear leaves out the embedding and the output layer, and takes no other name.

    In some families it has the routers. Ours has those only on request, as vLLM would skip them.
    """
    layers = _as_in_peft(rank, alpha, [_ALL], source, seed)
    parameters = layers.settings["target_parameters"] or []
    embedding, head, _ = layers.vocabulary
    ends = [weight.removesuffix(".weight").rpartition(".")[2] for weight in (embedding, head)]
    allowed = [*ends, _ROUTER] if _ROUTER_WEIGHT in parameters else ends
    modules = layers.settings["target_modules"]
    if any(weight.endswith(f".{_ROUTER_MODULE}.weight") for weight in layers.projections):
        allowed = [*ends, _ROUTER_MODULE]
        if _ROUTER_MODULE not in more:  # PEFT lists it by any ending of its name.
            modules = [name for name in modules if name.rpartition(".")[2] != "proj"]
    if not set(more) <= set(allowed):
        raise InputError(f"--target-modules takes only {' and '.join(allowed)} beside {_ALL}")
    changes: dict[str, list[str]] = {}
    named = [name for name in more if name in ends]
    if named or modules != layers.settings["target_modules"]:
        changes["target_modules"] = [*modules, *named]
    if _ROUTER_WEIGHT in parameters and _ROUTER not in more:
        changes["target_parameters"] = [name for name in parameters if name != _ROUTER_WEIGHT]
    return _resolved({**layers.settings, **changes}, source, seed) if changes else layers


def _stacked_targets(targets: Sequence[str], model: Any) -> list[str]:
    """PEFT finds the experts by these names in some families only."""
    present = {name.rpartition(".")[2] for name, p in model.named_parameters() if p.dim() == 3}
    wanted, found = {_OLDER_NAMES.get(target, target) for target in targets}, []
    for name, parts in _STACKED.items():
        if name in present and (_ALL in wanted or parts <= wanted):
            found.append(name)
        elif name in present and parts & wanted:
            raise InputError(
                f"--target-modules must name both or neither of {' and '.join(sorted(parts))}: "
                "this model's experts hold them as one matrix"
            )
    return found


def _resolved(
    settings: Mapping[str, Any],
    source: ModelSource,
    seed: int,
    tensors: dict[str, Tensor] | None = None,
) -> Adapter:
    try:
        model = _without_weights(source)
        vocabulary, published = _vocabulary(model), PublishedClass.of(source, model)
        if published and tensors is not None:
            settings, tensors = published.as_causal(settings, tensors)
        copies = _take_base_copies(tensors or {}, vocabulary)
        model = with_peft_layers(model, settings)
        projections = _projections(model)
        is_on_ends = {vocabulary.embedding, vocabulary.head} & projections.keys()
        if settings.get(TIES) and vocabulary.is_tied and is_on_ends:
            raise InputError(
                f"its {TIES} shares one pair between the embedding and the output layer, which is "
                "not supported; merge the adapter with PEFT, and pass the result as --hf-checkpoint"
            )
        stored = None if tensors is None else _loaded(model, tensors)
    except InputError:
        raise
    except (ValueError, TypeError, RuntimeError, AttributeError, KeyError, re.error) as error:
        raise InputError(f"PEFT cannot fit it to {source.name}: {excerpt(error, 300)}") from None
    final = model.peft_config["default"].to_dict()
    return Adapter(
        {k: sorted(v) if isinstance(v := final[k], set) else v for k in HONOURED}
        | {"peft_type": "LORA", "task_type": "CAUSAL_LM"},
        projections,
        seed,
        stored,
        vocabulary,
        published,
        copies,
        _STORED_MLPS.get(source.config.model_type, "mlp"),
    )


def _vocabulary(model: Any) -> Vocabulary:
    names = {module: f"{name}.weight" for name, module in model.named_modules()}
    embedding, head = model.get_input_embeddings(), model.get_output_embeddings()
    return Vocabulary(names[embedding], names[head], embedding.weight is head.weight)


def _take_base_copies(tensors: dict[str, Tensor], vocabulary: Vocabulary) -> dict[str, Tensor]:
    keys = {
        name: f"{PEFT_PREFIX}{name.removesuffix('.weight')}.base_layer.weight"
        for name in (vocabulary.embedding, vocabulary.head)
    }
    return {name: tensors.pop(key) for name, key in keys.items() if key in tensors}


def _without_weights(source: ModelSource) -> Any:
    with torch.device("meta"):
        config = deepcopy(source.causal_config)
        model = auto_class(source).from_config(config, trust_remote_code=False)
        return with_trained_parts(model, source)


def _projections(model: Any) -> dict[str, Projection]:
    found = {}
    for key, layer in model.named_modules():
        if not isinstance(layer, LoraLayer):
            continue
        owner = key.removeprefix(PEFT_PREFIX).replace(".base_layer", "")
        if not isinstance(layer, Linear | ParamWrapper | Embedding):
            raise InputError(f"{owner} cannot have an adapter; only matrices can")
        if not math.isfinite(layer.scaling["default"]):
            raise InputError(f"the alpha of {owner} is not a finite number")
        name = f"{owner}.{getattr(layer, 'parameter_name', 'weight')}"
        is_stacked = isinstance(layer, ParamWrapper) and layer.get_param().dim() == 3
        if is_embedding := isinstance(layer, Embedding):
            a, b = layer.lora_embedding_A["default"], layer.lora_embedding_B["default"]
        else:
            a, b = layer.lora_A["default"].weight, layer.lora_B["default"].weight
        found[name] = Projection(
            weight=name,
            key=key,
            inputs=a.shape[1],
            outputs=len(b),
            rank=layer.r["default"],
            scale=layer.scaling["default"],
            experts=layer.num_experts if is_stacked else 0,
            is_parameter=isinstance(layer, ParamWrapper),
            is_embedding=is_embedding,
        )
    return found


def _loaded(model: Any, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """PEFT also joins the pairs of an adapter from before transformers stacked the experts."""
    given: dict[str, Tensor] = {}
    # A model without weights keeps none of what it loads, so the tensors are caught on their way.
    model.register_load_state_dict_pre_hook(lambda _, state, *rest: given.update(state))
    result = set_peft_model_state_dict(model, tensors, low_cpu_mem_usage=True)
    for name in (*result.unexpected_keys, *(name for name in given if ".lora_" not in name)):
        raise InputError(f"it has the tensor {excerpt(name)}, for which its settings have no place")
    for name in (name for name in result.missing_keys if ".lora_" in name):
        raise InputError(f"it lacks the tensor {name.replace('.default', '')}")
    return get_peft_model_state_dict(model, given, save_embedding_layers=False)
