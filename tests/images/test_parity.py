"""Both backends against transformers' published classes, with images."""

from dataclasses import replace
from functools import cache, partial

import numpy as np
import pytest
import torch

from megatron_rl import SamplingParams
from megatron_rl.engine.sequences import Request, Turn
from megatron_rl.record import Record
from megatron_rl.samples import make_groups
from tests.support import reference, vision
from tests.support.backend import CP, EP, GPP, PP, TP, open_backend
from tests.support.marks import slow
from tests.support.ranks import on_ranks
from tests.support.runs import replace_with
from tests.support.steps import Experience, train_step

TEMPERATURE = 0.7
SAMPLING = SamplingParams(max_new_tokens=6, temperature=TEMPERATURE, seed=5)
FLAGS = ["--lr", 0, "--clip-grad", 0, "--rl-default-temperature", TEMPERATURE]
TRAINED = "--train-vision-tower"
RECOMPUTE = ["--recompute-granularity", "full", "--recompute-method", "uniform"]
LAYOUTS = {
    "hf": (1, ["--train-backend", "hf"]),
    "one": (1, []),
    "tp2": (2, [TP, 2]),
    "tp2_sp": (2, [TP, 2, "--sequence-parallel"]),
    "pp2": (2, [PP, 2, "--max-tokens-per-gpu", 64]),
    "cp2": (2, [CP, 2]),
    "ep2": (2, [EP, 2]),
    "dp2_generator_pp2": (2, ["--use-distributed-optimizer", GPP, 2]),
    "recompute": (1, [*RECOMPUTE, "--recompute-num-layers", 1]),
    "small_cache": (1, ["--inference-dynamic-batching-max-requests", 2]),
}


def with_an_observation(generator, prompts):
    """Returns samples that got an image between two turns, as a tool's result."""
    codec, turn = generator.info.codec, Turn(max_new_tokens=3, keeps_pages=True)
    (seen,) = codec.tokenized(make_rows(generator, [vision.rows()[3]]))
    asked = [
        Request(key, one.prompt_tokens, turn, key, images=one.images)
        for key, one in enumerate(prompts)
    ]
    again = [one._replace(tokens=seen.prompt_tokens, images=seen.images) for one in asked]
    turns = [[] for _ in prompts]
    with generator.generating(SAMPLING):
        for requests in (asked, again):
            generator.submit(requests)
            while generator.step(lambda key, turn: turns[key].append(turn)):
                pass
    return [
        replace(
            Record.followed_by(*(one.with_columns(loss_mask=np.int8(1)) for one in own)),
            images=prompt.images + seen.images,
        ).sample()
        for prompt, own in zip(prompts, turns, strict=True)
    ]


def make_rows(generator, rows):
    from megatron_rl import SampleMixin

    return generator.info.codec.tokenized(SampleMixin.to_samples(rows))


def gradients(backend):
    """Under the folder's names, with none for what does not train."""
    trainer = backend.trainer
    if not hasattr(trainer, "architecture"):
        held = ((name, master.grad) for name, master in trainer._masters.items())
        return dict(trainer._form.trained_tensors(trainer.model, held))
    from megatron_rl.backends.megatron.weights.loading import gather_hf_tensors

    found = gather_hf_tensors(trainer.model, trainer.architecture, lambda p: p.main_grad)
    return dict(trainer._form.pack(found) if trainer._form else found)


def observe(folder, flags, plant=None):
    if plant:
        plant()
    with open_backend(folder, *FLAGS, *flags) as (backend, config):
        backend.sync_weights(0)
        prompts = make_rows(backend.generator, vision.rows())
        samples = backend.generate(make_groups(prompts, 2), SAMPLING)
        samples += with_an_observation(backend.generator, prompts[1:3])
        experiences = [Experience(one, n % 3 - 0.8) for n, one in enumerate(samples)]
        metrics = train_step(backend.trainer, experiences, config)
        model = backend.model
        return {
            "experiences": experiences,
            "metrics": metrics,
            "gradients": gradients(backend),
            "encoded": model.tower and model.tower.encoded,
        }


@cache
def observed(folder, layout, *flags, device="cpu"):
    ranks, own = LAYOUTS[layout]
    return on_ranks(ranks, observe, folder, [*own, *flags], device=device)


def errors(seen, folder, *, is_trained, has_gradients=True):
    samples = [one.sample for one in seen["experiences"]]
    expected = vision.published(folder).gradients(seen["experiences"], TEMPERATURE)
    expected = {n: t for n, t in expected.items() if is_trained or not n.startswith(vision.TOWERS)}
    norm = float(torch.cat([one.flatten() for one in expected.values()]).norm())
    found = {
        "generator": vision.log_prob_error(samples, folder, TEMPERATURE),
        "trainer": seen["metrics"]["actor/rollout_logprob_diff"],
        "norm": abs(seen["metrics"]["actor/grad_norm"] / norm - 1),
    }
    if has_gradients:
        found["gradients"] = reference.relative_error(seen["gradients"], expected)
    return found


QUICK = {
    ("smolvlm", "one", False),
    ("smolvlm", "hf", True),
    ("qwen3_vl", "hf", False),
    ("qwen3_vl", "one", False),
    ("qwen3_vl", "tp2_sp", True),
    ("qwen3_vl", "cp2", True),
    ("qwen3_5", "hf", True),
    ("qwen3_5", "pp2", True),
    ("qwen3_5_moe", "ep2", False),
}
CASES = [
    (family, layout, is_trained)
    for family in vision.VISION_FAMILIES
    for layout in LAYOUTS
    for is_trained in (False, True)
    if (layout != "ep2" or "moe" in family) and (layout != "cp2" or "3_5" not in family)
]


@pytest.mark.megatron
@pytest.mark.parametrize(
    "family, layout, is_trained", [case if case in QUICK else slow(*case) for case in CASES]
)
def test_log_probs_and_gradients_are_transformers(seer, family, layout, is_trained):
    seen = observed(seer(family), layout, *[TRAINED] * is_trained)
    # The distributed optimizer leaves a rank only its own part of the summed gradient.
    found = errors(seen, seer(family), is_trained=is_trained, has_gradients="dp2" not in layout)
    assert all(error < 1e-4 for error in found.values()), found


@pytest.mark.gpu
@pytest.mark.slow
@pytest.mark.parametrize("family, layout", [("qwen3_vl", "one"), ("qwen3_5", "tp2_sp")])
@pytest.mark.parametrize("is_trained", [False, True])
def test_the_gpus_path_agrees_too(seer, family, layout, is_trained):
    seen = observed(seer(family), layout, *[TRAINED] * is_trained, device="cuda")
    found = errors(seen, seer(family), is_trained=is_trained)
    assert all(error < 1e-4 for error in found.values()), found


@pytest.mark.parametrize("layout", ["one", "hf"])
def test_a_frozen_tower_sees_each_image_once(seer, layout):
    seen = observed(seer("qwen3_vl"), layout)
    shown = {image for one in seen["experiences"] for image in one.sample.images}
    assert seen["encoded"] == len(shown) == 5


def one_row_of_positions():
    replace_with(
        "megatron_rl.backends.megatron.model.images:rope_axes",
        lambda sections, frequencies: torch.zeros(frequencies, dtype=torch.long),
    )


def positions_of_the_packed_batch():
    from megatron_rl.image_tokens import BatchImages

    add = BatchImages.add

    def spilling(self, row, tokens, images, start, stop):
        earlier = self.shifts[row - 1].copy()
        add(self, row, tokens, images, start, stop)
        self.shifts[row : row + stop - start] += earlier

    BatchImages.add = spilling


def decoding_at_the_caches_index():
    replace_with("megatron_rl.engine.engine:shift_after", lambda images: 0)


def without(target, value):
    replace_with(f"megatron_rl.{target}", lambda *_: value)


def prefixes_by_tokens_alone():
    from megatron_rl.engine import engine

    class ByTokens(dict):
        def get(self, key):
            return next((own for (tokens, _), own in self.items() if tokens == key[0]), None)

    submit = engine.Engine.submit

    def submitting(self, *arguments, **options):
        self._prefixes = ByTokens(self._prefixes)
        return submit(self, *arguments, **options)

    engine.Engine.submit = submitting


def placeholders_allowed():
    replace_with("megatron_rl.ops.log_probs:VocabShard.without_banned", lambda _, x, *rest: x)


def placeholders_only_in_the_trainers_softmax():
    from megatron_rl.ops.log_probs import VocabShard

    ban = VocabShard.without_banned
    VocabShard.without_banned = lambda self, x, first, *own: ban(self, x, first, *own) if own else x


FAULTS = {
    "one row of positions": (one_row_of_positions, "one", "generator"),
    "positions once packed": (positions_of_the_packed_batch, "one", "gradients"),
    "decoding at the cache's index": (decoding_at_the_caches_index, "one", "generator"),
    "a prefix by its tokens": (prefixes_by_tokens_alone, "one", "generator"),
    "a prefix copied past its image": (
        partial(without, "engine.blocks:alike_up_to", 10**6),
        "small_cache",
        "generator",
    ),
    "a tree by its tokens": (
        partial(without, "batch.prefix_trees:alike_up_to", 10**6),
        "one",
        "trainer",
    ),
    "a softmax with the placeholder": (placeholders_only_in_the_trainers_softmax, "one", "trainer"),
    "a tower that gets no gradient": (
        partial(without, "models.vision.tower:Tower.backward", None),
        "one",
        "gradients",
    ),
}


@pytest.mark.long
@pytest.mark.parametrize("fault", FAULTS)
def test_a_planted_fault_is_caught(seer, fault):
    (plant, layout, check), folder = FAULTS[fault], seer("qwen3_vl")
    seen = on_ranks(1, observe, folder, [*LAYOUTS[layout][1], TRAINED], plant)
    assert errors(seen, folder, is_trained=True)[check] > 1e-3


def sampled_tokens(folder, flags, plant):
    if plant:
        plant()
    with open_backend(folder, *flags) as (backend, _):
        backend.sync_weights(0)
        sampling = replace(SAMPLING, max_new_tokens=40, top_p=0.9)
        samples = backend.generate([{"prompt": "a" * n} for n in range(1, 17)], sampling)
        return {token for one in samples for token in one.response_tokens}


@pytest.mark.parametrize("layout", ["one", slow("hf"), slow("tp2")])
def test_the_policy_never_samples_a_placeholder(seer, layout):
    folder, (ranks, flags) = seer("smolvlm"), LAYOUTS[layout]
    (placeholder,) = vision.published(folder).banned
    assert placeholder not in on_ranks(ranks, sampled_tokens, folder, flags, None)
    assert placeholder in on_ranks(ranks, sampled_tokens, folder, flags, placeholders_allowed)
