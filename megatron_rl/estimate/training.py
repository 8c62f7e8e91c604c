"""A training rank's working memory: the activations and the logits of its micro-batches."""

from dataclasses import dataclass
from functools import cached_property

from megatron_rl.batch.packing import LENGTH_MULTIPLE, Packing
from megatron_rl.config.spec import TrainedRole
from megatron_rl.estimate import layers
from megatron_rl.estimate.parts import Hardware, Part, PartSizes
from megatron_rl.estimate.state import (
    Models,
    adapter_parameters,
    layers_of,
    number_bytes,
    vocabulary_rows,
)
from megatron_rl.estimate.workload import MicroBatches
from megatron_rl.models.architecture import Architecture
from megatron_rl.models.layer_specs import Layer
from megatron_rl.ops.log_probs import CPU_BLOCK_WIDTH, GPU_BLOCK_WIDTH, KEPT_BYTES


def trainer_packing(role: TrainedRole) -> Packing:
    tp, pp, cp, _ = role.layout.sizes.values()
    batch = role.batch
    return Packing(
        batch.micro_batch_size, batch.max_tokens_per_gpu, LENGTH_MULTIPLE * tp * cp, pp, cp
    )


@dataclass(frozen=True)
class TrainingPasses:
    """Every method returns bytes on one rank."""

    models: Models
    role: TrainedRole
    hardware: Hardware
    batches: MicroBatches

    def of_update(self, stage: int) -> PartSizes:
        """The peak comes as the first backward pass starts, with the pipeline full."""
        model = self.models.trained
        kinds = {model.layer_specs[n] for n in layers_of(model, self.role.layout, stage)}
        in_a_layer = max(map(self._in_backward, kinds))
        # The embedding's gradient comes last, when the layers' are gone.
        gradients = max(in_a_layer, self._vocabulary_gradient * (stage == 0))
        logits = self._logits() if self._is_last(stage) and not model.has_value_head else 0
        return {Part.ACTIVATIONS: self.most_saved(stage) + gradients, Part.LOGITS: logits}

    def most_saved(self, stage: int) -> float:
        """Returns what all waiting micro-batches have saved, and what recompute adds to that."""
        chunks = self.role.layout.stages(self.models.trained.layers)[stage]
        waiting = self._in_flight(stage, len(chunks)) * max(map(self.saved_by, chunks))
        groups = [group for chunk in chunks for group in self._recomputed_groups(chunk)]
        return waiting + max((sum(map(self._saved_in_layer, own)) for own in groups), default=0)

    def of_scoring(self, model: Architecture, stage: int) -> PartSizes:
        """A frozen model scores one micro-batch at a time, and keeps nothing."""
        on = self._sharding(model)
        in_a_layer = max(
            self.batches.tokens * layers.inference_bytes(layer, on)
            + self.batches.listed * layers.listed_key_bytes(layer, on, in_backward=False)
            for layer in set(model.layer_specs)
        )
        logits = self._block_of_logits(model) if self._is_last(stage) else 0
        return {Part.ACTIVATIONS: in_a_layer, Part.LOGITS: logits}

    def saved_by(self, chunk: range) -> float:
        """Returns what a micro-batch leaves in a run of layers, until its backward pass."""
        layout, a_boundary = self.role.layout, self.batches.tokens * self._on.hidden_bytes
        groups = self._recomputed_groups(chunk)
        plain = chunk[sum(map(len, groups)) :]
        split = "distribute_saved_activations" in self.role.megatron
        inputs = len(groups) * a_boundary / (layout.tensor_model_parallel_size if split else 1)
        # The last term is the output.
        return inputs + sum(map(self._saved_in_layer, plain)) + a_boundary

    def _in_backward(self, layer: Layer) -> float:
        batches, on, is_on = self.batches, self._on, self.role.model.deterministic_mode
        sums = layers.query_sum_bytes(layer, on, batches.samples, is_deterministic=is_on)
        keys = batches.listed * layers.listed_key_bytes(layer, on, in_backward=True)
        return batches.tokens * (layers.backward_bytes(layer, on) + sums) + keys

    def _recomputed_groups(self, chunk: range) -> list[range]:
        """Returns the runs of layers of which full recompute keeps only the input."""
        layout = self.role.layout
        if not (size := layout.recompute_num_layers):
            return []
        if layout.recompute_method == "block":
            return [range(number, number + 1) for number in chunk[:size]]
        return [chunk[start : start + size] for start in range(0, len(chunk), size)]

    def _saved_in_layer(self, number: int) -> float:
        layer, adapted = self.models.trained.layer_specs[number], self.models.adapted[number]
        saved = self.batches.tokens * layers.kept_bytes(layer, self._on)
        if not adapted:
            return saved
        # Each pair keeps a token's low-rank vector, and each pass builds the factors anew, but
        # for the experts', which are multiplied as they are.
        copies = getattr(layer.mlp, "top_k", 0) / self._on.sp
        ranks = sum(own.rank * (copies if own.experts else 1) for own in adapted)
        factors = adapter_parameters(adapted, self.role.layout).dense
        return saved + (self.batches.tokens * ranks + 2 * factors) * self._on.width

    def _in_flight(self, stage: int, chunks: int) -> int:
        """Counts the forward passes, each through one chunk, that Megatron's schedules hold."""
        depth, count = self.role.layout.pipeline_model_parallel_size, self.batches.count
        if chunks == 1:
            return min(depth - stage, count)
        warm_up = 2 * (depth - stage - 1) + (chunks - 1) * depth
        return min(warm_up + 1, (count + -count % depth) * chunks)

    def _logits(self) -> float:
        model, width = self.models.trained, self._on.width
        rows = vocabulary_rows(model, self.role)
        kept = min(self.batches.trained * rows * width, KEPT_BYTES)
        # The trained tokens' hidden states are copied, and their gradient is summed in fp32.
        hidden = self.batches.trained * model.hidden_size * (2 * width + 4)
        return kept + self._block_of_logits(model) + hidden + self._vocabulary_gradient

    def _block_of_logits(self, model: Architecture) -> float:
        columns = CPU_BLOCK_WIDTH if self.hardware.is_cpu else GPU_BLOCK_WIDTH
        columns = min(columns, vocabulary_rows(model, self.role))
        # A cap makes a copy of the block in fp32, and backward another with its slopes.
        return self.batches.trained * columns * (self._on.width + 8 * bool(model.logit_cap))

    def _is_last(self, stage: int) -> bool:
        return stage == self.role.layout.pipeline_model_parallel_size - 1

    @property
    def _vocabulary_gradient(self) -> float:
        """It is built whole, before it is added to the gradients' buffer."""
        model = self.models.trained
        rows = 0 if self.models.adapter else vocabulary_rows(model, self.role)
        return rows * model.hidden_size * self._on.width

    @cached_property
    def _on(self) -> layers.Sharding:
        return self._sharding(self.models.trained)

    def _sharding(self, model: Architecture) -> layers.Sharding:
        layout = self.role.layout
        tp, _, cp, _ = layout.sizes.values()
        is_selective = layout.recompute_granularity == "selective"
        return layers.Sharding(
            model.hidden_size,
            number_bytes(self.role),
            tp=tp,
            sp=tp if layout.sequence_parallel or model.experts else 1,
            cp=cp,
            uses_flash=not self.hardware.is_cpu,
            recomputed=(layout.recompute_modules or ("core_attn",)) if is_selective else (),
        )
