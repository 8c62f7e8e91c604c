"""Partial rollouts in whole runs, against transformers under the weights of each version."""

from dataclasses import replace
from functools import partial
from itertools import groupby, pairwise
from operator import attrgetter
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from transformers import AutoTokenizer, DynamicCache

from megatron_rl.engine.sequences import Past
from megatron_rl.engine.turns import OpenTurn
from megatron_rl.rollout import slicer
from megatron_rl.run import loop
from tests.support import reference
from tests.support.adapters import load_with_peft
from tests.support.backend import gradients
from tests.support.checkpoints import into
from tests.support.marks import slow
from tests.support.pools import (
    GROUPS,
    PARTIAL,
    POOL,
    SLICE,
    SPLIT,
    STEPS,
    assert_follows_the_rule,
    assert_spans_versions,
    trained,
)
from tests.support.rows import write_rows
from tests.support.runs import train

pytestmark = pytest.mark.megatron

HF, REPLAY, CAP = "--train-backend=hf", "--use-rollout-routing-replay", 2


def keep_gradients(folder, is_hf, fault):
    train_step = loop.train_step

    def keeping(trainer, *others):
        metrics = train_step(trainer, *others)
        if is_hf:
            found = {name: master.grad.clone() for name, master in trainer._masters.items()}
        else:
            found = gradients(SimpleNamespace(model=trainer.model, trainer=trainer))
        torch.save(found, folder / f"gradient_{others[-1]}.pt")
        return metrics

    loop.train_step = keeping
    if fault:
        fault()


def run(partial_run, folder, way, family="llama", more=(), fault=None):
    """Returns each step's samples, and the model of each version."""
    flags = [*partial_run(way, family), *more, *into(folder), "--lr=3e-3", "--clip-grad=0"]
    flags += ["--save-interval=1", "--save-hf", folder / "hf_{rollout_id}"]
    prepare = partial(keep_gradients, folder, HF in more, fault)
    train(*flags, ranks=1 + (SPLIT[0] in more), prepare=prepare)
    folders = [partial_run.model(way, family), *(folder / f"hf_{n}" for n in range(STEPS - 1))]
    return trained(folder), list(map(reference.load, folders))


@torch.no_grad()
def largest_gap(steps, models):
    gaps = []
    for sample in (sample for step in steps for sample in step):
        versions, recorded = map(torch.tensor, (sample.weight_versions, sample.rollout_log_probs))
        assert (versions >= 0).tolist() == list(map(bool, sample.loss_mask or [1] * len(versions)))
        for version in set(sample.weight_versions) - {-1}:
            expected = reference.log_probs(models[version], sample)
            gaps.append((expected - recorded)[versions == version].abs())
    return torch.cat(gaps).max()


def experiences_of(samples):
    """With GRPO's advantages, in which an episode counts once however it forks."""
    experiences = []
    for _, group in groupby(samples, attrgetter("group_index")):
        episodes = [list(own) for _, own in groupby(group, attrgetter("index"))]
        rewards = np.array([segments[0].reward for segments in episodes])
        advantages = (rewards - rewards.mean()) / (rewards.std(ddof=1) + 1e-6)
        for segments, advantage in zip(episodes, advantages.tolist(), strict=True):
            experiences += [SimpleNamespace(sample=one, advantage=advantage) for one in segments]
    return experiences


def assert_gradients_match(folder, steps, models, gradients_of=reference.gradients):
    uncorrected = []
    for step, (samples, model) in enumerate(zip(steps, models, strict=True)):
        found, experiences = torch.load(folder / f"gradient_{step}.pt"), experiences_of(samples)
        if any(experience.advantage for experience in experiences):
            expected = gradients_of(model, experiences, cap=CAP)
            assert reference.relative_error(found, expected) < 1e-4, step
            plain = gradients_of(model, experiences)
            uncorrected.append(reference.relative_error(found, plain))
    assert len(uncorrected) >= 3 and max(uncorrected) > 1e-2


@pytest.mark.parametrize(
    ("way", "family", "more", "rule"),
    [
        ("single", "llama", [], {}),
        ("environment", "llama", [], {}),
        slow("agent", "llama", [], {}),
        slow("single", "llama", [HF], {}),
        slow("agent", "llama", [HF], {}),
        slow("single", "llama", [*SPLIT, "--rl-generation-lag=2"], {"lag": 2}),
        slow("tools", "llama", [*SPLIT, "--rl-generation-lag=1"], {"lag": 1}),
        slow("single", "llama", ["--update-weights-interval=2"], {"interval": 2}),
        slow("single", "gpt_oss", [], {}),  # Its window is shorter than the samples.
        slow("single", "qwen3_5", [], {}),
        slow("environment", "qwen3_5", [], {}),
    ],
    ids=str,
)
def test_log_probs_and_gradients(partial_run, tmp_path, way, family, more, rule):
    steps, models = run(partial_run, tmp_path, way, family, more)
    assert_spans_versions(steps)
    assert_follows_the_rule(steps, **rule)
    assert way != "agent" or any(sample.segment for step in steps for sample in step)
    assert largest_gap(steps, models) < 1e-4
    assert largest_gap(steps, [models[0], *models]) > 1e-2  # The versions do differ.
    assert_gradients_match(tmp_path, steps, models)


@pytest.mark.slow
@pytest.mark.parametrize("backend", [[], [HF]], ids=str)
def test_a_teacher_and_a_reference_score_stale_tokens(partial_run, tiny, tmp_path, backend):
    more = ["--opd-teacher-load", tiny("qwen3"), "--opd-kl-coef=0.3", "--grpo-kl-beta=0.2"]
    steps, models = run(partial_run, tmp_path, "single", more=[*more, *backend])
    assert_spans_versions(steps)
    terms = {"teacher": reference.load(tiny("qwen3")), "coef": 0.3}
    terms |= {"initial": models[0], "beta": 0.2}
    assert_gradients_match(tmp_path, steps, models, partial(reference.gradients, **terms))


@pytest.mark.slow
def test_demonstrations_get_no_importance_weight(partial_run, tmp_path):
    rows = write_rows(tmp_path / "shown.jsonl", [{"prompt": "1+1=", "response": "2 it is"}])
    more = ["--expert-data", rows, "--expert-loss-weight=0.3", "--no-apply-chat-template"]
    steps, models = run(partial_run, tmp_path, "single", more=more)
    assert_spans_versions(steps)
    tokenizer = AutoTokenizer.from_pretrained(partial_run.model("single"))
    response = [*tokenizer.encode("2 it is", add_special_tokens=False), tokenizer.eos_token_id]
    shown = SimpleNamespace(prompt_tokens=tokenizer.encode("1+1="), response_tokens=response)

    def mixed(model, experiences, **terms):
        model.zero_grad()
        policy = reference.loss(model, experiences, **terms)
        (0.7 * policy - 0.3 * reference.log_probs(model, shown).mean()).backward()
        return {name: parameter.grad.clone() for name, parameter in model.named_parameters()}

    assert_gradients_match(tmp_path, steps, models, mixed)


@pytest.mark.slow
@pytest.mark.parametrize(("ranks", "more"), [(1, []), (2, SPLIT), (1, [HF])], ids=str)
def test_each_token_comes_from_the_adapter_of_its_version(partial_run, tmp_path, ranks, more):
    flags = [*partial_run("single"), *more, "--lora-rank=3", "--lr=1e-2", "--save-interval=1"]
    train(*flags, *into(tmp_path), "--save-lora", tmp_path / "lora_{rollout_id}", ranks=ranks)
    base, steps = partial_run.model("single"), trained(tmp_path)
    models = [load_with_peft(base, tmp_path / f"lora_{step}") for step in range(STEPS - 1)]
    models.insert(0, reference.load(base))
    assert_spans_versions(steps)
    assert largest_gap(steps, models) < 1e-4 < 1e-2 < largest_gap(steps, [models[0], *models])


@torch.no_grad()
def routes_of(model, sample):
    tokens = torch.tensor([[*sample.prompt_tokens, *sample.response_tokens[:-1]]])
    logits = torch.stack(model(tokens, output_router_logits=True).router_logits, dim=1)
    return np.sort(logits.topk(model.config.num_experts_per_tok).indices.numpy())


def force_routes(model, samples):
    routes, inputs = {s.prompt_tokens + s.response_tokens: s.routes.array() for s in samples}, []
    model.register_forward_pre_hook(lambda _, args: inputs.append(tuple(args[0][0].tolist())))

    def force(layer, module, args, output):
        experts = torch.cat([torch.tensor(routes[inputs[-1]][:, layer]).long(), output[2][-1:]])
        return output[0], output[0].gather(1, experts).softmax(1), experts

    for layer, block in enumerate(model.model.layers):
        block.mlp.gate.register_forward_hook(partial(force, layer))


@pytest.mark.slow
@pytest.mark.parametrize("way", ["single", "tools"])
def test_old_tokens_keep_their_old_routes(partial_run, tmp_path, way):
    steps, models = run(partial_run, tmp_path, way, "mixtral", [REPLAY])
    assert_spans_versions(steps)
    assert largest_gap(steps, models) < 1e-4
    rerouted = 0
    for sample in (sample for step in steps for sample in step):
        # An input is routed by the weights that sample the next token after it.
        versions = [-1] * (len(sample.prompt_tokens) - 1) + list(sample.weight_versions)
        for place in reversed(range(len(versions) - 1)):
            versions[place] = versions[place + (versions[place] < 0)]
        under = {version: routes_of(models[version], sample) for version in set(versions)}
        expected = np.stack([under[version][place] for place, version in enumerate(versions)])
        assert np.array_equal(sample.routes.array(), expected)
        rerouted += not np.array_equal(expected, under[versions[-1]])
    assert rerouted
    for model, samples in zip(models, steps, strict=True):
        force_routes(model, samples)
    assert_gradients_match(tmp_path, steps, models)


@torch.no_grad()
def with_a_surviving_cache(sample, models):
    cache, inputs, log_probs = DynamicCache(), list(sample.prompt_tokens), []
    for token, version in zip(sample.response_tokens, sample.weight_versions, strict=True):
        logits = models[version](torch.tensor([inputs]), past_key_values=cache).logits
        log_probs.append(logits[0, -1].log_softmax(-1)[token].item())
        inputs = [token]
    return replace(sample, rollout_log_probs=tuple(log_probs))


@pytest.mark.slow
def test_a_cache_that_survived_the_sync_would_be_caught(partial_run, tmp_path):
    steps, models = run(partial_run, tmp_path, "single")
    for own, is_caught in ((models, True), ([models[0]] * STEPS, False)):
        stale = [[with_a_surviving_cache(sample, own) for sample in steps[1]]]
        assert (largest_gap(stale, own) > 1e-4) == is_caught


def stamp_whole_turns_anew():
    with_more = OpenTurn.with_more

    def restamped(turn, more):
        return slicer.with_version(with_more(turn, more), more.columns["weight_versions"][-1])

    OpenTurn.with_more = restamped


@pytest.mark.slow
def test_a_wrong_version_is_caught(partial_run, tmp_path):
    steps, models = run(partial_run, tmp_path, "single", fault=stamp_whole_turns_anew)
    assert largest_gap(steps, models) > 1e-2
    with pytest.raises(AssertionError):
        assert_follows_the_rule(steps)


def restart_the_noise():
    """A token's place in the response keys its noise, so this moves the past into the prompt."""
    from_scratch = OpenTurn.from_scratch

    def moved(turn):
        request = from_scratch(turn)
        if past := request.past:
            prompt = (*past.prompt, *past.response[:-1].tolist())
            return request._replace(past=Past(prompt, past.response[-1:]))
        return request

    OpenTurn.from_scratch = moved


def frozen_samples(flags, folder, steps, **options):
    train(*flags, "--lr=0", "--train-iters", steps, *into(folder), **options)
    return {(s.index, s.segment): s for step in trained(folder, steps) for s in step}


def differences_from_synchronous(flags, folder, pool=PARTIAL, **options):
    """While the weights stand still, a cut must change no sample. Also returns the cut ones."""
    whole = frozen_samples(flags, folder / "whole", STEPS + POOL // GROUPS)
    cut = frozen_samples([*flags, *pool], folder / "cut", STEPS, **options)
    assert_spans_versions([cut.values()])
    content = attrgetter("response_tokens", "response", "finish_reason", "messages", "reward")
    return [key for key in cut if content(cut[key]) != content(whole[key])], list(cut.values())


@pytest.mark.slow
@pytest.mark.parametrize(
    ("way", "more", "fault"),
    [("agent", [], None), ("single", [], restart_the_noise)],
)
def test_the_noise_goes_on_where_it_was(partial_run, tmp_path, way, more, fault):
    flags = [*partial_run.synchronous(way), *more]
    assert bool(differences_from_synchronous(flags, tmp_path, prepare=fault)[0]) == bool(fault)


@pytest.mark.slow
@pytest.mark.parametrize("more", [[], [HF]], ids=str)
def test_a_stop_string_may_straddle_a_slices_end_and_a_steps(partial_run, tmp_path, more):
    letters = AutoTokenizer.from_pretrained(partial_run.model("single")).get_vocab()
    letters = sorted(letter for letter in letters if len(letter) == 1 and letter.isalnum())
    stops = [first + second for first in letters[:24] for second in letters[-24:]]
    flags = [*partial_run.synchronous("single"), *more, "--rollout-stop", *stops]
    differing, samples = differences_from_synchronous([*flags, "--grpo-group-size=8"], tmp_path)
    assert not differing
    stopped = [s.weight_versions for s in samples if s.response[-2:] in stops]
    ends = {list(pairwise(own))[-1] for own in stopped if len(own) % SLICE == 1}
    assert {before == last for before, last in ends} == {True, False}
