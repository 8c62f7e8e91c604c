"""What a user gets who sets nothing further, and reads no note."""

import time
from datetime import timedelta
from functools import partial

import pytest
import torch
import torch.distributed as dist
from peft import LoraConfig, get_peft_model
from torch.nn.parallel import DistributedDataParallel

import megatron_rl
from megatron_rl import InputError, Sample, SamplingParams, load_rollouts
from megatron_rl.config import Config, implied
from megatron_rl.config.checks import checked
from megatron_rl.config.flags import parse_flags
from megatron_rl.engine.capacity import Blocks, RankMemory
from megatron_rl.planning.planner import make_plan
from megatron_rl.rollout.driver import drive
from megatron_rl.rollout.tasks import PromptGroups
from tests.support import reference
from tests.support.audits import audit
from tests.support.backend import open_backend
from tests.support.checkpoints import differing_state, iteration
from tests.support.ranks import on_ranks
from tests.support.rows import write_rows
from tests.support.runs import read_metrics, read_weights, replace_with, train, try_train
from tests.support.steps import build_experiences

CAP, EVERY = "--rl-importance-sampling-truncation-coef", "--update-weights-interval"
NEEDED = "--hf-checkpoint m --prompt-data x --rm-type exact --train-iters 1"


def accepted(words):
    return checked(parse_flags(f"{NEEDED} {words}".split()))[0]


def planned(*flags):
    return make_plan(checked(parse_flags(list(map(str, flags))))[0], 1)


@pytest.mark.parametrize(
    ("words", "cap"),
    [
        ("", None),
        (f"{EVERY} 2", 2),
        (f"{EVERY} 2 {CAP} 5", 5),
        (f"{EVERY} 2 --importance-sampling-mode mask", 2),
        (f"{EVERY} 2 --debug-rollout-only", None),
        ("--rollout-num-gpus 1 --rl-generation-lag 1", 2),
    ],
)
def test_older_weights_turn_the_correction_on(words, cap):
    assert accepted(words).loss.rl_importance_sampling_truncation_coef == cap


def recorded_into(folder):
    return ["--save", folder, "--save-debug-rollout-data", folder / "{rollout_id}.parquet"]


@pytest.mark.megatron
def test_a_skipped_sync_is_corrected_in_the_run_and_in_its_replay(run_flags, tiny, tmp_path):
    flags = [*run_flags, "--optimizer=sgd", "--sgd-momentum=0", "--lr=0.3", "--weight-decay=0"]
    flags += ["--clip-grad=0"]
    train(
        *flags,
        EVERY,
        2,
        *recorded_into(tmp_path),
        "--save-hf",
        tmp_path / "{rollout_id}",
        "--save-interval=1",
    )
    before, after = (read_weights(tmp_path / step) for step in "01")
    gradient = {name: (before[name] - after[name]) / 0.3 for name in after}
    model = reference.load(tmp_path / "0")
    experiences, _ = build_experiences(load_rollouts(tmp_path / "1.parquet")[0], Config())
    assert reference.relative_error(gradient, reference.gradients(model, experiences, cap=2)) < 1e-3
    assert reference.relative_error(gradient, reference.gradients(model, experiences)) > 0.1

    replay = ["--load-debug-rollout-data", tmp_path / "{rollout_id}.parquet"]
    assert "correct for that" in train(*flags, *replay, "--save-hf", tmp_path / "again").output
    assert reference.largest_difference(read_weights(tmp_path / "again"), after) == 0


def without_correction(is_checked=False):
    implied.with_importance_correction = lambda config: config
    if not is_checked:
        replace_with("megatron_rl.run.loop:Loop._require_correction", lambda *_: None)


@pytest.mark.slow
@pytest.mark.megatron
def test_stale_tokens_never_train_without_correction(run_flags):
    outcome = try_train(*run_flags, EVERY, 3, prepare=partial(without_correction, True))
    assert outcome.statuses == [1] and "step 2 has tokens from older weights" in outcome.output


@pytest.mark.slow
@pytest.mark.megatron
def test_a_run_that_had_no_correction_resumes_with_it_and_passes_the_audit(run_flags, tmp_path):
    flags = [*run_flags, EVERY, 3, "--audit-trail", "--lr=1e-2", "--save"]
    for name, more in (("a", []), ("b", [CAP, 2])):
        train(*flags, tmp_path / name, prepare=without_correction)
        output = train(*flags, tmp_path / name, "--train-iters=4", *more).output
        assert f"{CAP} None to 2" in output
    corrected = ["actor/importance_weight" in row for row in read_metrics(tmp_path / "a")]
    assert corrected == [False, False, True, True]
    assert differing_state(iteration(tmp_path / "a", 4), iteration(tmp_path / "b", 4)) == []
    assert audit("updates", tmp_path / "a")[0] == 0


@pytest.mark.parametrize(
    "words", ["--grpo-group-size 1", "--rl-default-temperature 0", "--rl-default-top-k 1"]
)
def test_a_run_whose_rewards_could_teach_nothing_is_refused(words):
    with pytest.raises(InputError, match=f"{words} .*every advantage would be 0"):
        accepted(words)
    for other in ("--debug-rollout-only", "--expert-data x", "--opd-teacher-load t", "--lr 0"):
        assert accepted(f"{words} {other}")


def test_a_prompt_template_that_no_demonstration_uses_is_refused(tiny, tmp_path):
    path = write_rows(tmp_path / "a.jsonl", [{"question": "1", "answer": "2"}])
    flags = ["--hf-checkpoint", tiny("llama"), "--expert-data", path, "--train-iters=1"]
    with pytest.raises(InputError, match=r"--prompt-template fits no row .*'qestion'"):
        planned(*flags, "--prompt-template", "add {qestion}")
    shown = planned(*flags, "--prompt-template", "add {question}").demonstrations
    assert shown[0].info.prompt[0]["content"] == "add 1"


def test_a_teachers_context_is_checked_by_tokens_and_not_by_bytes(run_flags, tiny, tmp_path):
    rows = [{"prompt": text, "label": 1} for text in ("ab" * 40, "1" * 70)]  # "ab" is one token.
    teacher = tiny("llama", max_position_embeddings=64)
    flags = ["--prompt-data", write_rows(tmp_path / "a.jsonl", rows), "--opd-teacher-load", teacher]
    with pytest.raises(InputError, match="would have to score 84 tokens"):
        planned(*run_flags, *flags)


def hf_host(folder, **options):
    host = megatron_rl.HFRolloutMixin()
    host.model, host.generator = reference.load(folder), megatron_rl.HFGenerator(folder, **options)
    host.sync_weights(0)
    return host


def responses(host, rows, **options):
    samples = host.generate(rows, SamplingParams(max_new_tokens=8, **options))
    return [sample.response_tokens for sample in samples]


def generate_through_wrappers(folder):
    torch.distributed.init_process_group("gloo")
    host, rows = hf_host(folder), [{"prompt": "1"}] * 4
    plain = responses(host, rows)
    host.model.generation_config.repetition_penalty = 9.0
    host.model = DistributedDataParallel(get_peft_model(host.model, LoraConfig()))
    host.sync_weights(0)
    assert responses(host, rows) == plain


def test_a_wrapper_does_not_bring_back_the_models_generation_settings(tiny):
    on_ranks(1, generate_through_wrappers, tiny("llama"))


def test_a_trainer_that_gives_no_seed_explores_anew_at_each_step(tiny):
    host, rows = hf_host(tiny("llama")), [{"prompt": "1"}] * 4
    plain, seeded = responses(host, rows), responses(host, rows, seed=7)
    assert responses(host, rows) == plain
    host.sync_weights(1)
    assert set(responses(host, rows)).isdisjoint(plain)
    assert responses(host, rows, seed=7) == seeded


def test_samples_without_indices_get_responses_of_their_own(tiny):
    host, samples = hf_host(tiny("llama")), [Sample(prompt="1")] * 4
    found = host.generate(samples, SamplingParams(max_new_tokens=8))
    assert len({sample.response_tokens for sample in found}) == 4
    assert [sample.index for sample in found] == [0] * 4
    assert responses(host, samples[:1]) == [found[0].response_tokens]


def wait_for_a_slow_rank(folder):
    dist.init_process_group("gloo")
    host = hf_host(folder)
    dist.barrier()
    group = dist.new_group(timeout=timedelta(seconds=2))
    host.generator = megatron_rl.HFGenerator(folder, group=group)
    host.sync_weights(0)
    time.sleep(5 * dist.get_rank())
    return responses(host, [{"prompt": "1"}] * 2)


@pytest.mark.slow
def test_a_long_rollout_outlasts_the_timeout_of_the_callers_group(tiny):
    found = on_ranks(2, wait_for_a_slow_rank, tiny("llama"))
    assert found == responses(hf_host(tiny("llama")), [{"prompt": "1"}] * 2)


def long_prompt_first_and_last(folder):
    """The cache holds the long request, but not if it is divided for the short ones."""
    with open_backend(folder) as (backend, _):
        generator, sampling = backend.generator, SamplingParams(max_new_tokens=4)
        needed = generator.cache.footprint.blocks_for(239, 4)
        generator._cache_gb = (
            1.05 * RankMemory(0, generator.cache.block_bytes).bytes_of(needed) / 2**30
        )
        backend.sync_weights(0)
        samples = [Sample(prompt_tokens=(5 + n, 7), index=n) for n in range(24)]
        samples.append(Sample(prompt_tokens=(9,) * 240, index=24))
        found = []
        for order in (samples, samples[::-1]):
            generator._longest.blocks = Blocks()  # As in a new generator.
            requests = PromptGroups([1] * len(order), lambda n, order=order: [order[n]])
            own = drive(generator, requests, sampling).values()
            pairs = generator.info.ranks.concatenate(
                [(r.info.index, r.sample().response_tokens) for (r,) in own]
            )
            found.append(dict(pairs))
        generator._longest.blocks = Blocks()
        return [*found, {s.index: s.response_tokens for s in backend.generate(samples, sampling)}]


@pytest.mark.megatron
def test_a_long_prompt_is_generated_wherever_it_comes(tiny):
    last, first, through_mixin = on_ranks(2, long_prompt_first_and_last, tiny("qwen2"))
    assert len(last) == 25 and last == first == through_mixin
