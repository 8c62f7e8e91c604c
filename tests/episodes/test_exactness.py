"""Episodes that a real generator samples, against transformers on each whole sequence."""

from collections import Counter
from dataclasses import replace
from itertools import groupby
from operator import attrgetter

import pytest
import torch
from transformers import AutoTokenizer
from transformers.utils import get_json_schema

from megatron_rl import Episodes, Sample, SamplingParams
from megatron_rl.config import LossConfig
from megatron_rl.record import Record
from megatron_rl.samples import make_groups
from tests.fixtures import episodes as code
from tests.support import reference
from tests.support.backend import LAYOUTS, gradients, open_backend
from tests.support.gradients import FROZEN, MODES
from tests.support.ranks import on_ranks
from tests.support.scripts import masked
from tests.support.steps import Experience, train_step
from tests.support.talkers import rendered

pytestmark = pytest.mark.megatron

LIMIT = 14
WAYS = {"tools": {"tools": code.TOOLS, "max_turns": 4}, "forks": {"agent": code.forking}}
slow = pytest.mark.slow


def experiences_of(segments):
    episodes = [
        Record.of_segments(list(map(Record.of, own)))
        for _, own in groupby(segments, attrgetter("index"))
    ]
    return [Experience(one, (one.info.index % 3 - 0.8) / 2) for one in episodes]


def play_and_train(folder, way, flags):
    flags = [*FROZEN, "--fp32", f"--rollout-max-response-len={LIMIT}", *flags]
    with open_backend(folder, *flags) as (backend, config):
        backend.sync_weights(0)
        prompts = make_groups([Sample(prompt="Go."), Sample(prompt="Add them up.")], 4)
        sampling = SamplingParams(max_new_tokens=LIMIT, seed=3)
        segments = backend.run_episodes(prompts, sampling, Episodes(**WAYS[way]))
        found, prefilled = {}, backend.generator.counts.prefill_tokens
        for mode in MODES:
            settings = replace(config, loss=LossConfig(loss_aggregation=mode))
            train_step(backend.trainer, experiences_of(segments), settings)
            found[mode] = gradients(backend)
        return segments, found, prefilled


def assert_matches_transformers(folder, segments, found):
    model, experiences = reference.load(folder), experiences_of(segments)
    for sample in segments:
        mask = torch.tensor(sample.loss_mask).bool()
        gaps = reference.log_probs(model, sample) - torch.tensor(sample.rollout_log_probs)
        assert gaps[mask].abs().max() < 1e-4
    for mode, own in found.items():
        expected = reference.gradients(model, experiences, mode=mode, max_len=LIMIT)
        assert reference.relative_error(own, expected) < 1e-4, mode
    unmasked = experiences_of(replace(segment, loss_mask=None) for segment in segments)
    assert reference.relative_error(found[MODES[0]], reference.gradients(model, unmasked)) > 1e-2


@pytest.mark.parametrize(
    "template", ["qwen3", *(pytest.param(n, marks=slow) for n in ("qwen2_5", "glm4moe", "gptoss"))]
)
# A template changes no branch that depends on the device.
@pytest.mark.pretend(kernels=False, only=lambda template, **_: template == "qwen3")
def test_a_real_template(talker, device, template):
    folder = talker(template)
    samples, found, prefilled = on_ranks(1, play_and_train, folder, "tools", [], device=device)
    assert_matches_transformers(folder, samples, found)
    turns = [sum(message["role"] == "assistant" for message in s.messages) for s in samples]
    assert len(set(turns)) > 2
    # Nothing is computed twice. Each turn's last token is computed with what follows it.
    distinct = sum(map(len, {s.prompt_tokens for s in samples}))
    assert prefilled <= distinct + sum(len(masked(s, 0)) for s in samples) + sum(turns)

    tokenizer, schemas = (
        AutoTokenizer.from_pretrained(folder),
        list(map(get_json_schema, code.TOOLS)),
    )
    for sample in samples:
        last_turn = (0, *sample.loss_mask)[::-1].index(0)
        text = tokenizer.decode((sample.prompt_tokens + sample.response_tokens)[:-last_turn])
        assert text == rendered(tokenizer, sample.messages[:-1], schemas)


@pytest.mark.parametrize(
    ("layout", "flags"),
    [
        ("dp2", ["--micro-batch-size=3"]),
        pytest.param("one", ["--micro-batch-size=1"], marks=slow),
        pytest.param("tp2", ["--micro-batch-size=4", "--sequence-parallel"], marks=slow),
        pytest.param("pp2", [], marks=slow),
        pytest.param("tp2_pp2", [], marks=slow),
        pytest.param("ep2", [], marks=slow),
    ],
)
# Each layout takes the pretend GPU a quarter of a minute.
@pytest.mark.pretend(kernels=False, only=lambda layout, **_: layout in ("dp2", "tp2", "pp2"))
def test_forked_episodes_of_unequal_turns_in_any_layout(talker, device, layout, flags):
    (ranks, own), folder = LAYOUTS[layout], talker("example", "mixtral" if "ep" in layout else None)
    arguments = (folder, "forks", [*own, *flags])
    segments, found, _ = on_ranks(ranks, play_and_train, *arguments, device=device)
    assert len(set(Counter(sample.index for sample in segments).values())) > 1
    assert_matches_transformers(folder, segments, found)
    tokenizer = AutoTokenizer.from_pretrained(folder)
    assert any("'a', 'b'" in str(tokenizer.convert_ids_to_tokens(masked(s, 1))) for s in segments)
    assert tokenizer.tokenize("ab") == ["ab"]  # Encoding again would have joined them.


def first_tokens_of_turns(folder):
    with open_backend(folder) as (backend, _):
        backend.sync_weights(0)
        prompts, sampling = (
            make_groups([Sample(prompt="Go.")], 64),
            SamplingParams(max_new_tokens=3),
        )
        played = backend.run_episodes(prompts, sampling, Episodes(tools=code.TOOLS))
        single = backend.generate(played, sampling)
    assert [s.response_tokens[0] for s in single] == [s.response_tokens[0] for s in played]
    return [masked(sample, 1)[::2] for sample in played if 0 in sample.loss_mask]


@slow
def test_a_second_turn_has_noise_of_its_own(talker):
    """Both turns start from nearly one distribution, so the same noise would repeat the call."""
    pairs = on_ranks(1, first_tokens_of_turns, talker("example"))
    assert len(pairs) > 30 and sum(first == second for first, second in pairs) < len(pairs) / 2
