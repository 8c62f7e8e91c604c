"""The mixin: token boundaries, a full cache, the padded vocabulary and weight sync."""

from dataclasses import replace
from itertools import pairwise

import pytest
import torch

import megatron_rl
from megatron_rl import Sample, SamplingParams
from megatron_rl.errors import RunError
from megatron_rl.samples import make_groups
from tests.support import batches, reference
from tests.support.backend import LAYOUTS, PP, open_backend
from tests.support.marks import slow
from tests.support.ranks import on_ranks
from tests.support.steps import Experience, train_step
from tests.support.tiny import BOS, EOS, EOT, TOKENS

pytestmark = pytest.mark.megatron

SAMPLING = SamplingParams(max_new_tokens=20, seed=3)


def generate(folder, flags, samples, sampling=SAMPLING):
    with open_backend(folder, *flags) as (backend, _):
        backend.sync_weights(0)
        return backend.generate(samples, sampling)


def responses(samples):
    return [sample.response_tokens for sample in samples]


@pytest.mark.parametrize(
    ("ranks", "flags"),
    [
        (1, ["--inference-dynamic-batching-buffer-size-gb", 5 * 4 * 4096 / 2**30]),  # Five pages.
        (1, ["--inference-dynamic-batching-max-requests", 2]),
        (2, [PP, 2, "--inference-dynamic-batching-buffer-size-gb", 7 * 2 * 4096 / 2**30]),
        slow(4, [PP, 4]),
    ],
)
def test_a_batch_too_large_for_the_cache_queues(tiny, ranks, flags):
    folder, samples = tiny("llama", num_hidden_layers=4), make_groups(batches.prompts(), 4)
    expected = on_ranks(1, generate, folder, [], samples)
    assert responses(on_ranks(ranks, generate, folder, flags, samples)) == responses(expected)


def tokens_through_the_model(folder):
    with open_backend(folder, "--no-decode-graphs") as (backend, _):
        counts = []

        def count(module, arguments):
            batch = arguments[0]
            is_padded = hasattr(batch, "slots")  # A decode step's padding has the spare slot.
            real = batch.slots != 0 if is_padded else batch.tokens >= 0
            counts.append(int(real.sum()))

        backend.generator.model.register_forward_pre_hook(count)
        backend.sync_weights(0)
        return backend.generate(make_groups(batches.prompts(), 8), SAMPLING), sum(counts)


def test_each_prompt_is_prefilled_once_and_no_finished_sample_is_decoded(tiny):
    samples, computed = on_ranks(1, tokens_through_the_model, tiny("llama"))
    shared = sum(len(prompt.prompt_tokens) - 1 for prompt in batches.prompts())
    assert computed == shared + sum(len(sample.response_tokens) for sample in samples)


def test_token_boundaries(tiny):
    rows = make_groups([Sample(prompt="1+1=?")], 1500)
    samples = on_ranks(1, generate, tiny("llama"), [], rows, replace(SAMPLING, max_new_tokens=6))
    assert samples[0].prompt_tokens.count(BOS) == 1
    for sample in samples:
        *body, last = sample.response_tokens
        assert not {EOS, EOT} & set(body)
        assert sample.finish_reason == ("stop" if last in (EOS, EOT) else "length")
        assert sample.finish_reason == "stop" or len(body) == 5
        assert sample.response == "".join(TOKENS[t] for t in sample.response_tokens if 3 < t < 61)
    endings = {(len(tokens), tokens[-1]) for tokens in responses(samples)}
    assert {(1, EOS), (1, EOT), (6, EOS), (6, EOT)} <= endings
    a, b = TOKENS.index("a"), TOKENS.index("b")
    assert any((a, b) in pairwise(t) for t in responses(samples))


def test_a_stop_string_ends_the_response_that_completes_it(tiny):
    rows = make_groups([Sample(prompt="1+1=?")], 40)
    free = on_ranks(1, generate, tiny("llama"), [], rows)
    texts = [[TOKENS[t] if t < 61 else "" for t in tokens] for tokens in responses(free)]
    stop = next("".join(text[2:4]) for text in texts if len(text) > 6 and all(text[2:4]))
    stopped = on_ranks(1, generate, tiny("llama"), [], rows, replace(SAMPLING, stop=(stop,)))
    for text, before, after in zip(texts, free, stopped, strict=True):
        ends = [end for end in range(len(text) + 1) if stop in "".join(text[:end])]
        assert after.response_tokens == before.response_tokens[: min(ends, default=None)]
        assert after.finish_reason == ("stop" if ends else before.finish_reason)
    assert responses(stopped) != responses(free)


def with_spare_logits_high(folder, flags):
    flags = [*flags, "--make-vocab-size-divisible-by=128", "--rl-default-temperature=0.6"]
    with open_backend(folder, *flags) as (backend, config):
        layer = backend.model.output_layer
        with torch.no_grad():
            padding = layer.weight[layer.shard.size :]
            padding.copy_(100 * torch.randn_like(padding))
            layer.weight[61:64] *= 4
        backend.sync_weights(0)
        sampling = replace(SAMPLING, temperature=0.6, top_p=0.8)
        samples = backend.generate(make_groups(batches.prompts(), 4), sampling)
        return samples, train_step(backend.trainer, [Experience(s, 1.0) for s in samples], config)


@pytest.mark.parametrize("layout", ["one", "tp2", "dp2"])
def test_padding_rows_get_no_probability(tiny, layout):
    samples, metrics = on_ranks(
        LAYOUTS[layout][0], with_spare_logits_high, tiny("qwen3"), LAYOUTS[layout][1]
    )
    assert 61 <= max(max(tokens) for tokens in responses(samples)) <= 63
    assert metrics["actor/rollout_logprob_diff"] < 1e-4
    model = reference.load(tiny("qwen3"))
    model.lm_head.weight.data[61:64] *= 4
    for sample in samples:
        expected = reference.log_probs(model, sample, 0.6).tolist()
        assert sample.rollout_log_probs == pytest.approx(expected, abs=1e-4)


def sync_twice(folder, flags):
    from megatron_rl.backends.megatron.weights.loading import gather_hf_tensors

    with open_backend(folder, "--lr", 1e-2, *flags) as (backend, config):
        own, trainer, seen = backend.generator.model, backend.trainer, []
        for version in range(2):
            for parameter in own.parameters():
                parameter.data = torch.full_like(parameter, torch.nan)
            backend.sync_weights(version)
            synced = dict(gather_hf_tensors(own, own.architecture))
            weights = dict(trainer.hf_tensors())
            samples = backend.generate(make_groups(batches.prompts(), 2), SAMPLING)
            metrics = train_step(
                trainer, [Experience(s, s.index % 2 - 0.5) for s in samples], config
            )
            seen.append((synced, weights, samples[0].policy_version, metrics))
        return seen


@pytest.mark.parametrize("layout", ["tp2", "dp2", *map(slow, ["one", "pp2", "tp2_pp2"])])
@pytest.mark.parametrize(
    ("family", "flags"),
    [("qwen2", ["--bf16"]), ("llama_biased", ["--use-distributed-optimizer"])],
)
def test_sync_is_exact_before_and_after_an_update(tiny, family, flags, layout):
    ranks, layout_flags = LAYOUTS[layout]
    seen = on_ranks(ranks, sync_twice, tiny(family), [*layout_flags, *flags])
    for version, (synced, weights, policy_version, metrics) in enumerate(seen):
        assert reference.largest_difference(synced, weights) == 0
        assert policy_version == version
        assert metrics["actor/rollout_logprob_diff"] < (0.03 if "--bf16" in flags else 1e-4)
    assert reference.largest_difference(seen[0][0], seen[1][0]) > 1e-3


def misuse(folder):
    messages = []

    def attempt(action):
        with pytest.raises((RunError, megatron_rl.InputError)) as caught:
            action()
        messages.append(str(caught.value))

    with open_backend(folder) as (backend, _):
        attempt(lambda: backend.generate(batches.prompts(), SAMPLING))
        backend.sync_weights(0)
        attempt(lambda: backend.generate([Sample(prompt_tokens=(5, 64))], SAMPLING))
        backend.model.decoder.final_layernorm.weight.data[0] = torch.nan
        attempt(lambda: backend.generate(batches.prompts(), SAMPLING))
        backend.model.decoder.layers[1].self_attention.linear_qkv.bias = None
        attempt(lambda: backend.sync_weights(1))
    return messages


def test_misuse_is_named(tiny):
    unsynced, outside, not_finite, missing = on_ranks(1, misuse, tiny("qwen2"))
    assert "sync_weights" in unsynced
    assert "token id 64" in outside
    assert "not finite" in not_finite
    assert "decoder.layers.1.self_attention.linear_qkv.bias" in missing


def own_host(folder, rows):
    class Host(megatron_rl.MegatronRolloutMixin):
        def __init__(self, model):
            self.model = model
            self.generator = megatron_rl.MegatronGenerator(model, folder)

    with open_backend(folder) as (backend, _):
        host = Host(backend.trainer.wrapped[0])
        host.sync_weights(5)
        return host.generate(rows, SAMPLING), sorted(vars(host))


def test_the_mixin_needs_two_attributes_and_adds_none(tiny):
    rows = [{"prompt": "1+1=?", "topic": "sums"}, {"prompt": "1+1=?"}, {"prompt": "2+2=?"}]
    samples, attributes = on_ranks(2, own_host, tiny("llama"), rows)
    assert attributes == ["generator", "model"]
    assert [sample.policy_version for sample in samples] == [5, 5, 5]
    assert samples[0].metadata == {"topic": "sums"}
    assert samples[0].response_tokens != samples[1].response_tokens


def with_another_setting(folder, setting):
    with open_backend(folder) as (backend, _):
        if setting == "rope":
            backend.model.rotary_pos_emb.inv_freq = backend.model.rotary_pos_emb.inv_freq * 1.01
        else:
            backend.model.config.layernorm_epsilon = 0.5
        with pytest.raises(megatron_rl.InputError) as caught:
            megatron_rl.MegatronGenerator(backend.model, folder)
        return str(caught.value)


@pytest.mark.parametrize(
    ("setting", "cause"), [("rope", "RoPE"), ("eps", "layernorm_epsilon is 0.5")]
)
def test_a_model_that_computes_otherwise_is_refused(tiny, setting, cause):
    assert cause in on_ranks(1, with_another_setting, tiny("llama"), setting)
