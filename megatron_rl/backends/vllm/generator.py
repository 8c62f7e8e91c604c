"""Generation on one replica of vLLM, which sees each turn as a request of its own."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from megatron_rl.backends.protocols import PolicyStream
from megatron_rl.backends.vllm.engine import Engine
from megatron_rl.backends.vllm.requests import Completion, Draw, ListedRows
from megatron_rl.backends.vllm.startup import EngineSpec
from megatron_rl.backends.vllm.weights import KeptWeights, checked
from megatron_rl.batch.tokens import TokenBatch
from megatron_rl.engine.sampler import check_finite, draw_width, listed_columns, noise_stream
from megatron_rl.engine.sequences import Request
from megatron_rl.metrics.performance import EngineCounts
from megatron_rl.models.architecture import Architecture
from megatron_rl.models.layer_specs import Experts
from megatron_rl.models.limits import LengthLimit
from megatron_rl.record import ROUTES, Record
from megatron_rl.rollout.generator import Capacity, Deliver, GeneratorInfo
from megatron_rl.runtime.device import current_device, release_cached_memory
from megatron_rl.runtime.ranks import on_host
from megatron_rl.samples import SamplingParams


@dataclass(frozen=True)
class _Turn:
    request: Request
    stop: tuple[str, ...]
    earlier: list[int]  # The tokens before it in which a stop string may have begun.


class VllmGenerator:
    """Construction is collective over the ranks that generate.

    `making_room` frees device memory for the time that vLLM is awake.
    """

    def __init__(
        self,
        spec: EngineSpec,
        stream: PolicyStream,
        limit: LengthLimit,
        making_room: Callable[[], AbstractContextManager[None]],
    ) -> None:
        self.version, self._making_room, self._shapes = 0, making_room, stream.shapes
        ranks, tp, settings = spec.ranks, spec.tp, spec.run.generator
        is_deterministic = settings.model.deterministic_mode
        self.info = GeneratorInfo(
            codec=spec.codec,
            length_limit=limit,
            max_requests=settings.sampling.inference_dynamic_batching_max_requests,
            ranks=ranks,
            replica=on_host(_run_of(ranks.rank, tp)),
            data_parallel=on_host(range(ranks.rank % tp, ranks.size, tp)),
            lockstep_reason="vLLM's rounding depends on the batch" * is_deterministic,
        )
        self._voters = on_host(_run_of(ranks.rank, tp * spec.sharing_experts))
        self._votes = spec.sharing_experts > 1
        self._longest = LengthLimit("the length that vLLM was started for", spec.longest)
        self._dense_layers = _dense_layers(spec) if spec.run.replays_routes else None
        self.kept = KeptWeights(stream.shapes, ranks) if spec.run.placement.is_off_policy else None
        self._sampling, self._top_tokens = SamplingParams(max_new_tokens=1), spec.run.top_tokens
        self._asked: dict[Completion, _Turn] = {}
        self._continued: dict[int, Completion] = {}  # By key, those that may get another turn.
        with making_room():
            self.engine = Engine(spec)
            self.engine.sleep()

    @property
    def counts(self) -> EngineCounts:
        return self.engine.counts

    def load_weights(self, model: Iterable[tuple[str, Tensor]], version: int) -> None:
        """`model` is the stream of the trainer's tensors."""
        release_cached_memory(current_device())
        tensors = checked(model, self._shapes)
        self.engine.load(self.kept.keeping(tensors) if self.kept else tensors)
        self.version = version

    @contextmanager
    def generating(self, sampling: SamplingParams) -> Iterator[None]:
        if self.kept and (version := self.kept.restored_version) is not None:
            self.load_weights(self.kept.stream(), version)
        self._sampling, self.engine.counts = sampling, EngineCounts()
        try:
            with self.awake():
                self.engine.clear_cache()  # An earlier rollout must change no bit of this one.
                yield
        finally:
            self._asked, self._continued = {}, {}

    @contextmanager
    def awake(self) -> Iterator[None]:
        with self._making_room():
            release_cached_memory(current_device())
            with self.engine.awake():
                yield
                self._finish_passes()

    def capacity(self, prompt_tokens: int, group_size: int) -> Capacity:
        engine = self.engine
        blocks_each = 2 + prompt_tokens / engine.block_size / group_size
        free = min(self.info.max_requests - engine.running, int(engine.free_blocks / blocks_each))
        return Capacity(free, engine.running)

    def submit(self, requests: Sequence[Request], *, is_last: bool = False) -> None:
        for request in requests:
            key, given, turn, sample_id, seed, past, _ = request
            assert turn
            if earlier := self._continued.pop(key, None):
                before, prompt_length = earlier.tokens + earlier.sampled, earlier.draw.prompt_length
            elif past:
                before, prompt_length = [*past.prompt, *past.response.tolist()], len(past.prompt)
            else:
                before, prompt_length = [], len(given)
            tokens = [*before, *given]
            self.check_fits(len(tokens), turn.max_new_tokens)
            top = self._top_tokens if draw_width(self._sampling, self._top_tokens) > 2 else None
            listed = ListedRows(top) if top else None
            completion = Completion(
                tokens,
                Draw(self._sampling, noise_stream(seed, sample_id), prompt_length, listed=listed),
                turn.max_new_tokens,
                self.info.codec.eos_ids,
                first_route=max(len(before) - 1, 0),
            )
            self.engine.add(completion)
            begun = tokens[len(tokens) - turn.sampled_before :] if turn.stop else []
            self._asked[completion] = _Turn(request, turn.stop, begun)
            if turn.keeps_pages:
                self._continued[key] = completion

    def step(self, deliver: Deliver) -> bool:
        """Makes exactly one pass, or one vote on a pass, as replicas that share experts must."""
        is_busy, _ = self._agree(self.engine.has_work, may_get_work=True)
        for completion, known in self.engine.step() if is_busy else ():
            if self._asked[completion].stop:
                self._end_at_stop_string(completion, known)
            if completion.is_finished:
                self._deliver(completion, deliver)
        return is_busy

    def abort(self, key: int) -> None:
        del self._continued[key]

    def interrupt(self, deliver: Deliver) -> None:
        for completion in list(self._asked):
            self.engine.abort(completion)
            if completion.sampled:
                self._deliver(completion, deliver)
        self._asked, self._continued = {}, {}

    def wait_for_peers(self) -> None:
        while any(agreed := self._agree(False, may_get_work=False)):
            if agreed[0]:
                self.engine.idle_pass()

    def check_fits(self, prompt_tokens: int, response_tokens: int) -> None:
        for limit in (self.info.length_limit, self._longest):
            limit.check(prompt_tokens, response_tokens)

    def score(self, batch: TokenBatch, temperature: float) -> Tensor:
        """It decodes them, since vLLM's log-probs of a prompt know no temperature."""
        sampling = SamplingParams(max_new_tokens=1, temperature=temperature)
        records, completions = [one for one in batch.records if len(one.response)], []
        for record in records:
            self.check_fits(record.prompt_length, len(record.response))
            draw = Draw(sampling, 0, record.prompt_length, record.response.tolist())
            completions.append(Completion(record.prompt.tolist(), draw, len(record.response)))
        with self.generating(sampling):
            self.complete(completions)
        pairs = zip(completions, records, strict=True)
        trained = [np.array(one.log_probs)[record.trained_mask()] for one, record in pairs]
        return torch.from_numpy(np.concatenate([np.empty(0), *trained])).float()

    def complete(self, completions: Iterable[Completion]) -> None:
        """Runs them to their ends, while it is awake and has no other request."""
        for completion in completions:
            self.engine.add(completion)
        self._finish_passes()

    def _finish_passes(self) -> None:
        while any(agreed := self._agree(self.engine.has_work, may_get_work=False)):
            if agreed[0]:
                self.engine.step()

    def _agree(self, has_work: bool, *, may_get_work: bool) -> tuple[bool, bool]:
        """Returns whether each holds for any of the replicas that share experts."""
        if not self._votes:
            return has_work, may_get_work
        votes = torch.tensor([has_work, may_get_work], dtype=torch.int32)
        if summing := self._voters.start_sum(votes):
            summing.wait()
        return bool(votes[0]), bool(votes[1])

    def _end_at_stop_string(self, completion: Completion, known: int) -> None:
        """A pass that speculates may have gone beyond it."""
        turn, sampled = self._asked[completion], completion.sampled
        for length in range(known + 1, len(sampled) + 1):
            if self.info.codec.is_stop(turn.earlier + sampled[:length], turn.stop):
                self.engine.abort(completion)
                del sampled[length:], completion.log_probs[length:]
                return

    def _deliver(self, completion: Completion, deliver: Deliver) -> None:
        request = self._asked.pop(completion).request
        check_finite(sum(completion.log_probs), request.sample_id)
        rows = own.rows[: len(completion.sampled)] if (own := completion.draw.listed) else []
        listed = listed_columns(rows, self._sampling, self._top_tokens)
        record = Record.of_turn(request.tokens, completion.sampled, completion.log_probs, **listed)
        if self._dense_layers is not None:
            inputs = len(completion.tokens) + len(completion.sampled) - 1 - completion.first_route
            routes = np.sort(np.concatenate(completion.routes)[:inputs]).astype(np.int16)
            routes[:, self._dense_layers] = -1
            record = replace(record, columns={**record.columns, ROUTES: routes})
        deliver(request.key, record)


def _run_of(rank: int, size: int) -> range:
    """Returns the consecutive ranks of this one's group, as vLLM forms them."""
    return range(first := rank // size * size, first + size)


def _dense_layers(spec: EngineSpec) -> list[int]:
    layers = Architecture.of(spec.codec.source).layer_specs
    return [number for number, layer in enumerate(layers) if not isinstance(layer.mlp, Experts)]
