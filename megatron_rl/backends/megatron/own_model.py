"""The model that a run trains, for a trainer of the user's own."""

import math
import warnings
from collections import deque
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from megatron_rl.algorithms.columns import ENTROPY, LOG_PROB
from megatron_rl.backends.megatron.adapter_places import check_adapter
from megatron_rl.backends.megatron.backend import load_model, stored_form
from megatron_rl.backends.megatron.layout import check_placement
from megatron_rl.backends.megatron.model.adapters import add_adapter, initialise_adapter
from megatron_rl.backends.megatron.model.stock_model import is_stock
from megatron_rl.backends.megatron.model.topology import (
    Model,
    Topology,
    chunks_of,
    gather_updated_weights,
    parts_of,
)
from megatron_rl.backends.megatron.train.optimizer import connect_gradient_sync
from megatron_rl.backends.megatron.train.schedule import packing_for, run_schedule
from megatron_rl.backends.megatron.weights.blocks import gather_adapter
from megatron_rl.backends.megatron.weights.loading import gather_hf_tensors
from megatron_rl.batch.packing import pack
from megatron_rl.batch.share import SampleShare
from megatron_rl.batch.tokens import TokenBatch
from megatron_rl.config import (
    AdapterConfig,
    BatchConfig,
    ModelConfig,
    ModelSettings,
    PlacementConfig,
)
from megatron_rl.config.settings import check_values
from megatron_rl.errors import InputError
from megatron_rl.models.architecture import Architecture
from megatron_rl.models.codec import Codec
from megatron_rl.models.export import check_export_folder, write_adapter, write_export, write_folder
from megatron_rl.models.source import ModelSource
from megatron_rl.record import Record
from megatron_rl.runtime.ranks import Ranks, on_host

# From log-probabilities, entropy and columns, each with an entry for each trained token, to a sum.
TokenLoss = Callable[[Tensor, Tensor, Mapping[str, Tensor]], Tensor]


@dataclass(frozen=True)
class _Origin:
    source: ModelSource
    ranks: Ranks  # All, over gloo.


def load_hf_model(
    hf_checkpoint: str | Path,
    *,
    bf16: bool = False,
    lora_rank: int | None = None,
    lora_alpha: float | None = None,
    target_modules: Sequence[str] = (),
    lora_adapter_path: str | Path | None = None,
    seed: int = ModelConfig.seed,
) -> torch.nn.Module:
    """Collective. Returns this rank's part of a GPTModel, in the layout of `parallel_state`."""
    source, topology = ModelSource(hf_checkpoint), Topology.current()
    architecture, layout = Architecture.of(source), topology.layout
    check_placement(architecture, layout, PlacementConfig(), dist.get_world_size())
    if architecture.experts and topology.groups.expt_tp.size() > 1:
        raise InputError("pass expert_tensor_parallel_size=1 to initialize_model_parallel")
    names = (target_modules,) if isinstance(target_modules, str) else tuple(target_modules)
    path = str(lora_adapter_path) if lora_adapter_path else None
    lora, adapter = AdapterConfig(lora_rank, lora_alpha, names, path), None
    check_values(lora)
    if lora.is_on:
        from megatron_rl.models.adapters.resolve import resolve_adapter  # PEFT is slow to import.

        adapter = resolve_adapter(lora, source.on_backend("megatron"), seed, warnings.warn)
        check_adapter(adapter, architecture, layout)
    elif lora_alpha or names:
        raise InputError("lora_alpha and target_modules need lora_rank or lora_adapter_path")
    settings = ModelSettings(ModelConfig(bf16=bf16, transformer_impl="local"), layout)
    (model,) = chunks_of(load_model(settings, source, topology, None))
    if adapter:
        add_adapter(model, adapter)
        initialise_adapter(model, adapter)
    model.origin = _Origin(source, on_host(range(dist.get_world_size())))
    return model


def forward_backward(
    model: Model,
    records: Iterable[Record],
    loss: TokenLoss,
    *,
    temperature: float,
    columns: Sequence[str] = (),
    max_tokens_per_gpu: int | None = None,
) -> float:
    """Collective. Returns the loss over all ranks' records, and leaves its gradient in the model.

    Each record is passed by one rank, and goes to the replica that evens out the work.
    """
    chunk, ranks = chunks_of(model)[0], _origin(model).ranks
    topology, limit = Topology.of(model), BatchConfig(max_tokens_per_gpu=max_tokens_per_gpu)
    packing = packing_for(chunk.architecture, topology, limit, with_routes=True)
    own, wrapped = list(records), parts_of(model)
    ranks.agree_on(lambda: _check_step(wrapped[0], own, temperature))
    connect_gradient_sync(wrapped)
    first = sum(ranks.gather(len(own))[: ranks.rank])
    share = SampleShare.gather(dict(enumerate(own, first)), ranks)
    places = packing.share_out(share.table, topology.dp.size)[topology.dp.rank]
    found = share.fetch_bare(places, ranks, with_pixels=packing.takes_pixels)
    batch = TokenBatch([segment for place in places for segment in found[place]])
    plans = pack(batch, packing, topology.device, temperature or 1.0)
    ranks.agree_on(lambda: deque((plan.columns(columns) for plan in plans), maxlen=0))

    def finish(place: int, scores: dict[str, Tensor]) -> tuple[Tensor, Tensor | float]:
        log_probs, entropy = scores[LOG_PROB], scores[ENTROPY]
        if not len(log_probs):  # The rank is here only to join the collectives.
            return log_probs.sum(), 0.0
        total = loss(log_probs, entropy, plans[place].columns(columns))
        if not (isinstance(total, Tensor) and total.numel() == 1):
            raise InputError("the loss must return a tensor of one number: its sum over the tokens")
        return total, total.detach().clone()  # Reading it here would wait for the device.

    done = run_schedule(wrapped, plans, finish, topology, packing, replays_routes=True)
    counts = topology.tp.rank == topology.cp.rank == 0  # The others have the same loss.
    return sum(ranks.concatenate(list(map(float, done.reports)) if counts else []))


def _check_step(model: Any, records: Sequence[Record], temperature: float) -> None:
    if not hasattr(model, "ddp_config"):
        raise InputError("wrap the model in Megatron's DistributedDataParallel")
    if not 0 <= temperature < math.inf:
        raise InputError(f"temperature={temperature!r} must be the one that was sampled with")
    for record in records:
        if not isinstance(record, Record):
            raise InputError(f"expected records, not {type(record).__name__}; see Record.of")
        if not record.prompt_length:
            raise InputError(f"the record of sample {record.info.index} has no prompt tokens")
    gradients = (p.main_grad for p in model.parameters() if p.requires_grad)
    if torch.is_grad_enabled() and torch.stack([part.any() for part in gradients]).any():
        # They are sums over the ranks already, and would be summed again.
        raise InputError(
            "the model still has gradients; call its zero_grad_buffer, and pass all of an "
            "update's records in one call"
        )


def save_hf_model(model: Model, folder: str | Path) -> None:
    """Collective. Writes its adapter for PEFT if it has one, and else itself for transformers."""
    chunk, origin, folder = chunks_of(model)[0], _origin(model), Path(folder)
    ranks, adapter, codec = origin.ranks, chunk.adapter, Codec(origin.source)
    ranks.agree_on(lambda: None if ranks.rank else check_export_folder(folder, "the folder"))
    gather_updated_weights(model)

    def write() -> None:
        if adapter:
            if pairs := gather_adapter(model, ranks):
                tensors = adapter.in_peft_form(pairs)
                write_folder(folder, lambda at: write_adapter(at, adapter, tensors, codec))
            return
        plain = gather_hf_tensors(chunk, chunk.architecture, host=ranks)
        try:
            if ranks.rank == 0:
                form = stored_form(origin.source, None)
                write_export(folder, form.export(plain, chunk.config.params_dtype), codec)
        finally:
            deque(plain, maxlen=0)  # The other ranks are sending theirs.

    ranks.agree_on(write)


def _origin(model: Model) -> _Origin:
    if is_stock(chunk := chunks_of(model)[0]):
        raise InputError("this takes a model from load_hf_model, and not a GPTModel of your own")
    return chunk.origin
