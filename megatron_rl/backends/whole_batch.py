"""Generation as the mixins offer it: every rank passes all the samples, and gets them all back."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from megatron_rl.backends.protocols import Generator, Requests
from megatron_rl.samples import Completion, Sample, SampleMixin, SamplingParams, by_prompt


def generate_everywhere(
    generator: Generator, rows: Iterable[Sample | Mapping[str, Any]], sampling: SamplingParams
) -> list[Sample]:
    prompts = generator.codec.tokenized(SampleMixin.to_samples(rows))
    if longest := max((len(sample.prompt_tokens) for sample in prompts), default=0):
        # A caller may catch the refusal and go on, so no rank may be left inside this call.
        generator.ranks.agree_on(lambda: generator.check_fits(longest, sampling.max_new_tokens))
    groups = _groups(prompts, generator.replicas.size)
    requests = Requests(list(map(len, groups)), lambda n: [prompts[p] for p in groups[n]])
    own = generator.generate(requests, sampling)
    placed = [pair for n, samples in own.items() for pair in zip(groups[n], samples, strict=True)]
    # A user's labels and metadata need not survive a pickle, so only what was sampled travels.
    outputs = dict(generator.ranks.concatenate([(p, _completion_of(s)) for p, s in placed]))
    return SampleMixin.merge_outputs(prompts, [outputs[place] for place in range(len(prompts))])


def _completion_of(sample: Sample) -> Completion:
    assert sample.finish_reason and sample.policy_version is not None
    return Completion(
        text=sample.response,
        tokens=sample.response_tokens,
        log_probs=sample.rollout_log_probs or (),
        finish_reason=sample.finish_reason,
        policy_version=sample.policy_version,
        routes=sample.routes,
    )


def _groups(samples: Sequence[Sample], replicas: int) -> list[list[int]]:
    """Keeps equal prompts together, so that each is prefilled once, unless a replica would idle."""
    groups = by_prompt(samples)
    return groups if len(groups) >= replicas else [[place] for group in groups for place in group]
