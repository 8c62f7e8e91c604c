"""Generation on one replica, through a second instance of Megatron's layers."""

from collections.abc import Iterator
from collections.abc import Sequence as Several
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from torch import Tensor

from megatron_rl.backends.megatron.cache_shapes import cache_shapes
from megatron_rl.backends.megatron.generate.model_runner import (
    ModelRunner,
    invariance_problem,
    use_invariant_gates,
)
from megatron_rl.backends.megatron.generate.spec import GeneratorSpec, spec_of_model
from megatron_rl.backends.megatron.model.adapters import add_adapter
from megatron_rl.backends.megatron.model.model_config import decoding_config, padded_vocab_size
from megatron_rl.backends.megatron.model.policy import PolicyModel
from megatron_rl.backends.megatron.model.topology import Model, gather_updated_weights
from megatron_rl.backends.towers import frozen_tower
from megatron_rl.batch.packing import MicroBatch, Packing, score_tokens
from megatron_rl.batch.tokens import TokenBatch
from megatron_rl.config import PlacementConfig, SamplingConfig
from megatron_rl.engine.cache import KVCache
from megatron_rl.engine.capacity import Blocks, Budget, LongestRequests, RankMemory, pages_for
from megatron_rl.engine.engine import Engine
from megatron_rl.engine.sampler import listed_columns
from megatron_rl.engine.sequences import Request, Sequence
from megatron_rl.errors import InputError, RunError
from megatron_rl.metrics.performance import EngineCounts
from megatron_rl.record import ROUTES, Record
from megatron_rl.rollout.generator import Capacity, Deliver, GeneratorInfo
from megatron_rl.runtime.device import default_cache_bytes, steady_cache_bytes
from megatron_rl.runtime.ranks import on_host
from megatron_rl.samples import SamplingParams


class MegatronGenerator:
    """What `MegatronRolloutMixin` generates with. Only its constructor and `close` are public.

    `model` is the one under training, or its list of chunks, and gives the precision, the adapter
    and the default layout. `hf_checkpoint` is the name or folder that has its config and tokenizer.
    A run passes a whole spec in its place, and no model on a rank that only generates.

    Construction is collective. In the model's own layout, the weights are shared, not copied.
    """

    def __init__(
        self,
        model: Model | None,
        hf_checkpoint: str | Path | GeneratorSpec,
        *,
        cache_gb: float | None = None,
        max_requests: int = 256,
        tensor_model_parallel_size: int | None = None,
        pipeline_model_parallel_size: int | None = None,
        expert_model_parallel_size: int | None = None,
        check_weights: bool = False,
        deterministic_mode: bool = True,
        routing_replay: bool = False,
    ) -> None:
        if max_requests < 1:
            raise InputError(f"max_requests={max_requests} must be 1 or more")
        if not isinstance(spec := hf_checkpoint, GeneratorSpec):
            assert model is not None
            sampling = SamplingConfig(
                inference_dynamic_batching_buffer_size_gb=cache_gb,
                inference_dynamic_batching_max_requests=max_requests,
            )
            placement = PlacementConfig(
                rl_inference_tensor_model_parallel_size=tensor_model_parallel_size,
                rl_inference_pipeline_model_parallel_size=pipeline_model_parallel_size,
                rl_inference_expert_model_parallel_size=expert_model_parallel_size,
                check_weight_update_equal=check_weights,
            )
            options = {"deterministic_mode": deterministic_mode, "keeps_routes": routing_replay}
            spec = spec_of_model(model, spec, sampling, placement, **options)
        self._topology = spec.topology.with_layout(spec.settings.layout)
        self._cache_gb = spec.sampling.inference_dynamic_batching_buffer_size_gb
        self._making_room, self._pooled_samples = spec.making_room, spec.pooled_samples
        self._build_engine(spec)
        if spec is not hf_checkpoint and spec.architecture.vision and self.model.pre_process:
            dtype = self.model.config.params_dtype
            self.model.tower = frozen_tower(spec.codec.source, None, dtype)
        self._version: int | None = None
        self._longest = LongestRequests(self.cache.footprint)
        self._budget: Budget | None = None  # While it generates.
        self._kept: dict[int, Sequence] = {}  # By key, those that may get another turn.
        self._asked: dict[Sequence, Request] = {}  # Those in the middle of a turn.
        self._weight_sync = spec.weight_sync(model, self.model)

    def _build_engine(self, spec: GeneratorSpec) -> None:
        architecture, settings, topology = spec.architecture, spec.settings, self._topology
        max_requests = spec.sampling.inference_dynamic_batching_max_requests
        layers = settings.layout.stages(architecture.layers)[topology.pp.rank][0]
        self.model = PolicyModel(
            decoding_config(architecture, settings, topology),
            architecture,
            topology,
            padded_vocab_size(architecture, settings.model, topology),
            layers,
        )
        self.cache = KVCache(
            cache_shapes(architecture, topology.tp.size),
            self.model.config.params_dtype,
            max_requests,
            topology.device,
            stage=slice(layers.start, layers.stop),
        )
        is_deterministic = settings.model.deterministic_mode
        lockstep_reason = invariance_problem(self.model, self.cache) * is_deterministic
        if is_invariant := is_deterministic and not lockstep_reason:
            use_invariant_gates(self.model)
        if spec.adapter:
            add_adapter(self.model, spec.adapter)
        self.model.eval().requires_grad_(False)
        self.runner = ModelRunner(
            self.model,
            topology,
            self.cache,
            graphed=spec.sampling.decode_graphs,
            is_invariant=is_invariant,
            keeps_routes=spec.keeps_routes,
            top_tokens=spec.top_tokens,
        )
        self.engine = Engine(self.runner, self.cache, spec.codec, max_requests)
        self._stages = on_host(topology.pp.members)
        self.info = GeneratorInfo(
            codec=spec.codec,
            length_limit=spec.length_limit or architecture.length_limit,
            max_requests=max_requests,
            ranks=spec.job.role,
            replica=on_host(topology.replica.members),
            data_parallel=on_host(topology.dp.members),
            lockstep_reason=lockstep_reason,
            divides_cache=sum(map(bool, self.cache.footprint.limits)) > 1,
        )

    @property
    def counts(self) -> EngineCounts:
        return self.engine.scheduler.counts

    @property
    def version(self) -> int:
        return self._version or 0

    def load_weights(self, model: Model | None, version: int) -> None:
        gather_updated_weights(model or [])
        self._weight_sync.run(model)
        self.set_version(version)

    def set_version(self, version: int) -> None:
        """Call it whenever the weights have changed. Nothing cached survives it."""
        self.engine.free_cache()
        self._version = version
        if self.model.tower:
            self.model.tower.start_pass()

    def close(self) -> None:
        """Collective. Frees the graphs and their memory. A later rollout captures them anew."""
        self.runner.graphs.clear()

    @contextmanager
    def generating(self, sampling: SamplingParams) -> Iterator[None]:
        """The cache is allocated at the first `submit`, which may show that a small one will do."""
        if self._version is None:
            raise RunError("call sync_weights before generate")
        self.runner.sample_with(sampling)
        self.engine.scheduler.counts = EngineCounts()
        try:
            with self._making_room():
                self._budget = self.budget()
                with self.runner.frozen():
                    yield
                    self.runner.serve_experts()
                    self.engine.free_cache()
        except BaseException:
            # Batches in flight may never come back, so they are dropped with their engine.
            self.engine = Engine(self.runner, self.cache, self.info.codec, self.info.max_requests)
            self.cache.free()
            raise
        finally:
            self._budget, self._kept, self._asked = None, {}, {}
            if self.runner.routes:
                self.runner.routes.clear()

    def capacity(self, prompt_tokens: int, group_size: int) -> Capacity:
        footprint, scheduler = self.cache.footprint, self.engine.scheduler
        free = scheduler.blocks.free if self.cache.layers else self._divided_budget()
        own, shared = map(footprint.blocks_for, (2 * footprint.page_size, prompt_tokens))
        to_start = [a + b / group_size for a, b in zip(own, shared, strict=True)]
        by_kind = [int(count / each) for count, each in zip(free, to_start, strict=True) if each]
        return Capacity(
            min(self.info.max_requests - scheduler.running, *by_kind), scheduler.running
        )

    def submit(self, requests: Several[Request], *, is_last: bool = False) -> None:
        prompts: dict[int, int] = {}  # The longest, by the limit of its response.
        for key, tokens, turn, _, _, past, _ in requests:
            if turn and key not in self._kept and not past:
                prompts[turn.max_new_tokens] = max(prompts.get(turn.max_new_tokens, 0), len(tokens))
        for most, longest in prompts.items():
            self.check_fits(longest, most)
        if not self.cache.layers:
            self.engine.allocate_cache(self._divided_budget(requests if is_last else None))
        for request in requests:
            key, tokens, turn, sample_id, seed, past, images = request
            assert turn
            if sequence := self._kept.get(key):
                self.engine.extend(sequence, tokens, turn, images)
            else:
                prompt = past.prompt if past else tokens
                given = [*past.response.tolist(), *tokens] if past else []
                images = past.images + images if past else images
                sequence = self.engine.submit(
                    prompt, turn, sample_id=sample_id, seed=seed, response=given, images=images
                )
            self._asked[sequence] = request
            if turn.keeps_pages:
                self._kept[key] = sequence

    def step(self, deliver: Deliver) -> bool:
        """Makes exactly one pass, or one vote on a pass, as replicas that share experts must."""
        engine, started = self.engine, self.engine.batches_started
        while engine.has_work and engine.batches_started == started:
            for sequence in engine.step():
                request = self._asked.pop(sequence)
                deliver(request.key, self._last_turn(sequence, request.tokens))
        return engine.batches_started > started or self.runner.serve_experts_once()

    def abort(self, key: int) -> None:
        self.engine.abort(self._kept.pop(key))

    def interrupt(self, deliver: Deliver) -> None:
        for sequence in (*self._asked, *self._kept.values()):
            self.engine.abort(sequence)
        while self.engine.has_work:
            self.engine.step()  # It discards what was in flight.
        for sequence, request in self._asked.items():
            if len(sequence.response) > sequence.turn_start:
                deliver(request.key, self._last_turn(sequence, request.tokens))
        self._kept, self._asked = {}, {}

    def wait_for_peers(self) -> None:
        self.runner.serve_experts()

    def check_fits(self, prompt_tokens: int, response_tokens: int) -> None:
        self.info.length_limit.check(prompt_tokens, response_tokens)
        self._longest.check(prompt_tokens, response_tokens, self._budget or self.budget())
        # A run asks at its start, so its graphs never need wider tables.
        self.cache.widen_tables(pages_for(self.cache.page_size, prompt_tokens - 1, response_tokens))

    def budget(self) -> Budget:
        """Collective over the replica, whose schedulers must agree whatever each rank has free."""
        device, gb = self._topology.device, self._cache_gb
        default = steady_cache_bytes if self.info.lockstep_reason else default_cache_bytes
        allowed = default(device) if gb is None else gb * 2**30
        return Budget(self._topology.replica.gather(RankMemory(allowed, self.cache.block_bytes)))

    def score(self, batch: TokenBatch, temperature: float) -> Tensor:
        def from_last_stage(micro_batch: MicroBatch) -> Tensor:
            return self._stages.broadcast(self.runner.score(micro_batch), self._stages.size - 1)

        with self.runner.frozen():
            scores = score_tokens(
                batch, Packing(), self._topology.device, temperature, from_last_stage
            )
            self.runner.serve_experts()
        return scores

    def _divided_budget(self, only: Several[Request] | None = None) -> Blocks:
        """Returns the cache's blocks, for any requests or only for these."""
        assert self._budget
        footprint, running = self.cache.footprint, self.info.max_requests
        most = footprint.most_blocks(max(running, self._pooled_samples))
        if only is not None:
            prompts, images = [one.tokens for one in only], [one.images for one in only]
            most = footprint.blocks_to_run(
                prompts, self.runner.params.max_new_tokens, running, images
            )
        return self._budget.divide(self._longest.blocks, most)

    def _last_turn(self, sequence: Sequence, given: Several[int]) -> Record:
        """With routes, it is collective over the pipeline."""
        start = sequence.turn_start
        listed = listed_columns(sequence.listed, self.runner.params, self.runner.top_tokens)
        record = Record.of_turn(
            given, sequence.response[start:], sequence.log_probs[start:], **listed
        )
        if log := self.runner.routes:
            routes = log.latest(sequence, len(record.tokens), self._stages)
            return replace(record, columns={**record.columns, ROUTES: routes})
        return record
