"""The calls into a running vLLM."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from itertools import count
from typing import Any

import torch
from torch import Tensor

from megatron_rl.backends.vllm.requests import Completion
from megatron_rl.backends.vllm.startup import EngineSpec, start, takes_processors
from megatron_rl.backends.vllm.weights import checking_parameters, name_loaders
from megatron_rl.errors import RunError
from megatron_rl.metrics.performance import EngineCounts
from megatron_rl.runtime.determinism import deterministic_algorithms
from megatron_rl.runtime.device import current_device
from megatron_rl.util.text import excerpt


class Engine:
    """Takes tokens straight from vLLM's core, whose front end is for text and for whole replies.

    Construction is collective over the ranks that generate.
    """

    def __init__(self, spec: EngineSpec) -> None:
        self.counts, self._spec = EngineCounts(), spec
        self._numbers = count()
        self._running: dict[str, tuple[Completion, Any]] = {}  # With vLLM's own request, by its id.
        self._ids: dict[Completion, str] = {}
        self._stream = torch.cuda.Stream() if current_device().type == "cuda" else None
        with self._its_turn():
            self._llm = start(spec)
        self._client = self._llm.llm_engine.engine_core
        self._core = self._client.engine_core
        self._runner = self._core.model_executor.driver_worker.model_runner
        if not takes_processors():
            self._add_sampler()

    @property
    def has_work(self) -> bool:
        """It takes a further step to release a request that has ended."""
        return bool(self._core.scheduler.has_requests() or self._core.batch_queue)

    @property
    def running(self) -> int:
        return self._core.scheduler.get_request_counts()[0]

    @property
    def block_size(self) -> int:
        return self._core.vllm_config.cache_config.block_size

    @property
    def free_blocks(self) -> int:
        return self._core.scheduler.kv_cache_manager.block_pool.get_num_free_blocks()

    def add(self, completion: Completion) -> None:
        from vllm import SamplingParams

        from megatron_rl.backends.vllm.sampler import DRAW

        params = SamplingParams(
            temperature=0,
            max_tokens=completion.max_new_tokens,
            ignore_eos=True,
            stop_token_ids=list(completion.end_ids),
            logprobs=0,
            detokenize=False,
            routed_experts_prompt_start=completion.first_route,
            extra_args={
                DRAW: completion.draw._replace(banned=self._spec.codec.source.placeholders)
            },
            skip_clone=True,
        )
        own_id = self._ids[completion] = str(next(self._numbers))
        prompt = {"type": "token", "prompt_token_ids": list(completion.tokens)}
        self._client.add_request(
            self._llm.llm_engine.input_processor.process_inputs(
                own_id, prompt, params, supported_tasks=("generate",)
            )
        )
        self._running[own_id] = completion, self._core.scheduler.requests[own_id]

    def step(self) -> list[tuple[Completion, int]]:
        """Makes one pass. Returns the completions that grew, each with its earlier length."""
        outputs, grown = self._client.get_output(), []
        if self._client.last_step_model_executed:
            self.counts.decode_steps += 1
        elif self._spec.sharing_experts > 1:
            self.idle_pass()
        self.counts.peak_running = max(self.counts.peak_running, len(outputs.outputs))
        if outputs.packed_logprobs:
            values = outputs.packed_logprobs.logprobs[:, 0].tolist()
            starts = outputs.packed_logprobs.cu_num_generated_tokens
        for place, output in enumerate(outputs.outputs):
            completion, tokens = self._running[output.request_id][0], output.new_token_ids
            if not tokens:
                raise RunError(f"vLLM gave up a request: {excerpt(output.error, 300)}")
            grown.append((completion, len(completion.sampled)))
            if listed := completion.draw.listed:
                given = len(completion.tokens) - completion.draw.prompt_length
                first = given + len(completion.sampled)
                listed.accept(range(first, first + len(tokens)))
            completion.sampled += tokens
            completion.log_probs += values[starts[place] : starts[place] + len(tokens)]
            if output.routed_experts is not None:
                completion.routes.append(output.routed_experts)
            if prefill := output.prefill_stats:
                completion.cached_tokens = prefill.num_cached_tokens
                self.counts.prefill_tokens += prefill.num_computed_tokens
            if output.finished:
                self._finish(completion)
        return grown

    def idle_pass(self) -> None:
        """Serves the tokens of the replicas that share this one's experts."""
        self._client.execute_dummy_batch()

    def abort(self, completion: Completion) -> None:
        if not completion.is_finished:
            self._client.abort_requests([self._ids[completion]])
            self._finish(completion)

    def load(self, tensors: Iterable[tuple[str, Tensor]]) -> None:
        """Takes a whole model under its stored names, and needs each tensor only until the next."""
        executor = self._core.model_executor
        is_quantized = bool(self._core.vllm_config.model_config.quantization)
        name_loaders(model := self._runner.get_model())
        with self._its_turn(), checking_parameters(model, is_quantized=is_quantized):
            if "weights" in executor.sleeping_tags:
                self._llm.wake_up(["weights"])
            self._llm.start_weight_update()
            self._llm.update_weights({"update_info": {"weights": tensors}})
            self._llm.finish_weight_update()
        self.clear_cache()

    def clear_cache(self) -> None:
        if not self._llm.reset_prefix_cache():
            raise RunError("vLLM did not clear its prefix cache, which older weights have filled")

    @contextmanager
    def awake(self) -> Iterator[None]:
        """Afterwards, beside a trainer, the weights wait on the host and the cache is freed."""
        with self._its_turn():
            if self._llm.llm_engine.is_sleeping():
                self._llm.wake_up()
            try:
                yield
            finally:
                for completion in list(self._ids):
                    self.abort(completion)
        self.sleep()

    def sleep(self) -> None:
        if self._spec.run.is_colocated:
            with self._its_turn():
                self._llm.sleep(level=1)

    def close(self) -> None:
        """Frees its memory and its graphs, for which NCCL would wait, and ends all groups."""
        self._client.shutdown()
        del self._llm, self._client, self._core, self._runner

    @contextmanager
    def _its_turn(self) -> Iterator[None]:
        """Lifts torch's refusal of some of its ops, and on a GPU gives it back its own stream.

        It moves the thread to that stream as it starts, where our other threads would not wait.
        """
        with deterministic_algorithms(False):
            if self._stream is None:
                yield
                return
            ours = torch.cuda.current_stream()
            self._stream.wait_stream(ours)
            torch.cuda.set_stream(self._stream)
            try:
                yield
            finally:
                self._stream = torch.cuda.current_stream()
                ours.wait_stream(self._stream)
                torch.cuda.set_stream(ours)

    def _finish(self, completion: Completion) -> None:
        completion.is_finished = True
        self.counts.preemptions += self._running.pop(self._ids.pop(completion))[1].num_preemptions

    def _add_sampler(self) -> None:
        from megatron_rl.backends.vllm.sampler import KeyedLogitsProcessor

        sampler = self._runner.sampler
        own = KeyedLogitsProcessor(self._core.vllm_config, sampler.req_states)
        sampler.logits_processors.append(own)
