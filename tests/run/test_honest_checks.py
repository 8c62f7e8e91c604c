"""Cases in which a metric, a check or a setting could say that all is well when it is not."""

import pytest

from megatron_rl import InputError, load_rollouts
from megatron_rl.config.flags import parse_flags, to_yaml
from megatron_rl.rewards.graders import GRADERS, Grader
from tests.support import batches, reference
from tests.support.backend import LAYOUTS, gradients, open_backend
from tests.support.ranks import on_ranks
from tests.support.runs import read_metrics, refusal, train
from tests.support.steps import train_step


def never_right():
    GRADERS["exact"] = Grader("exact", lambda text: 0, lambda label: 1)


def never_right_and_a_broken_generator():
    from megatron_rl.backends.megatron.generate import model_runner

    never_right()
    sample = model_runner.sample
    model_runner.sample = lambda logits, *rest: sample(logits * 0, *rest)


@pytest.mark.megatron
@pytest.mark.parametrize("flags", [[], ["--grpo-filter-groups-with-same-reward"]])
def test_a_broken_generator_shows_although_no_sample_has_an_advantage(run_flags, tmp_path, flags):
    for prepare in (never_right, never_right_and_a_broken_generator):
        run = tmp_path / prepare.__name__
        train(*run_flags, *flags, "--train-iters=1", "--save", run, prepare=prepare)
        (row,) = read_metrics(run)
        assert row["actor/grad_norm"] == 0 and row["actor/entropy"] > 0
        assert (row["actor/rollout_logprob_diff"] > 0.1) == (prepare is not never_right)


def step_of(folder, flags, experiences):
    with open_backend(folder, "--lr=0", "--clip-grad=0", *flags) as (backend, config):
        update, tokens = backend.trainer.update, []

        def counting(work):
            tokens.append(sum(plan.trained_tokens for plan, _ in work))
            return update(work)

        backend.trainer.update = counting
        return train_step(backend.trainer, experiences, config), gradients(backend), tokens


def test_a_mean_of_nothing_is_left_out(tiny):
    mix = ["--prompt-data=given", "--expert-data=given"]
    metrics, *_ = on_ranks(1, step_of, tiny("llama"), mix, [])
    names = {name.rpartition("/")[2] for name in metrics}
    assert not names & {"rollout_logprob_diff", "entropy", "ppo_kl", "pg_clipfrac", "nll"}
    assert metrics["actor/grad_norm"] == 0


def test_the_updates_of_a_step_are_of_even_sizes(tiny):
    first = next(e for e in batches.experiences() if len(e.sample.response_tokens) == 1)
    *_, tokens = on_ranks(1, step_of, tiny("llama"), ["--global-batch-size=128"], [first] * 129)
    assert tokens == [65, 64]


@pytest.mark.megatron
@pytest.mark.parametrize(
    ("family", "layout", "flags"),
    [
        ("qwen3", "one", []),
        ("llama", "tp2", ["--sequence-parallel"]),
        pytest.param("llama", "tp2_pp2", [], marks=pytest.mark.slow),
        pytest.param("qwen3", "dp2", ["--context-parallel-size=2"], marks=pytest.mark.slow),
    ],
)
def test_a_padding_token_in_a_prompt_gets_transformers_gradient(tiny, family, layout, flags):
    experiences, (ranks, layout_flags) = batches.experiences(), LAYOUTS[layout]
    folder = tiny(family, pad_token_id=experiences[-1].sample.prompt_tokens[-1])
    _, found, _ = on_ranks(ranks, step_of, folder, [*layout_flags, *flags], experiences)
    expected = reference.gradients(reference.load(folder), experiences)
    assert reference.relative_error(found, expected) < 1e-4
    unpadded = reference.gradients(reference.load(tiny(family)), experiences)
    assert reference.relative_error(found, unpadded) > 1e-2


def refusals_of_options(folder, options):
    from megatron_rl import MegatronGenerator

    with open_backend(folder) as (backend, _):
        config, refused = backend.model.config, []
        for name, value in options:
            before = getattr(config, name)
            setattr(config, name, value)
            try:
                MegatronGenerator(backend.model, folder)
            except InputError as error:
                refused.append(str(error).split()[2])
            setattr(config, name, before)
        return refused


@pytest.mark.megatron
def test_a_users_model_that_computes_another_function_is_refused(tiny):
    others = {"softmax_scale": 1.0, "window_size": (4, 0), "no_rope_freq": [0, 1]}
    others |= {"activation_func_clamp_value": 7.0, "glu_linear_offset": 1.0}
    others |= {"softmax_type": "off-by-one", "apply_residual_connection_post_layernorm": True}
    harmless = {"softmax_scale": 0.25, "window_size": (255, 0), "no_rope_freq": [0, 0]}
    options = [*others.items(), *harmless.items()]
    assert on_ranks(1, refusals_of_options, tiny("llama"), options) == list(others)


def test_the_offload_is_refused_with_the_precision_aware_optimizer(run_flags):
    flags = ["--rl-offload-optimizer-during-inference", "--use-precision-aware-optimizer"]
    assert "never train" in refusal(*run_flags, *flags, "--use-distributed-optimizer")


def test_evaluation_has_its_own_top_p_and_top_k(run_flags, prompt_file, tmp_path):
    flags = ["--eval-prompt-data", "held", prompt_file, "--n-samples-per-eval-prompt=3"]
    flags += ["--eval-top-k=1", "--eval-top-p=0", "--rollout-top-p=0.9", "--debug-rollout-only"]
    train(*run_flags, *flags, f"--save-debug-rollout-data={tmp_path}/{{rollout_id}}.pt")
    (held, about_held), (_, about) = (load_rollouts(tmp_path / f"{n}.pt") for n in ("eval_0", 0))
    assert len({sample.response_tokens for sample in held[:3]}) == 1
    assert (about_held["sampling"]["top_p"], about["sampling"]["top_p"]) == (0, 0.9)


@pytest.fixture
def config_of(tmp_path):
    def read(text):
        (tmp_path / "run.yaml").write_text(text)
        return parse_flags(["--config", str(tmp_path / "run.yaml")])

    return read


def test_a_config_files_paths_are_expanded_and_its_text_is_not(config_of, monkeypatch):
    monkeypatch.setenv("SCRATCH", "/big")
    config = config_of(
        "hf-checkpoint: m\n"
        "save: $SCRATCH/run\nprompt-data: ['${SCRATCH}/a', $$b]\nsystem-prompt: $SCRATCH # note\n"
        'eval-prompt-data: {held: $SCRATCH/c}\nlr: 1 ## note\nrollout-stop: "\\nthe"'
    )
    assert (config.saving.save, config.data.prompt_data) == ("/big/run", ("/big/a", "$b"))
    assert config.evaluation.eval_prompt_data == (("held", "/big/c"),)
    assert config.data.system_prompt == "$SCRATCH" and config_of(to_yaml(config)) == config


ALIASES = "a0: &a0 [x, x]\n" + "".join(
    f"a{n}: &a{n} [{', '.join([f'*a{n - 1}'] * 9)}]\n" for n in range(1, 12)
)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("save: $NOT_SET_HERE/run", "NOT_SET_HERE in .* is not set"),
        ("save: {dir: runs}", "save cannot be"),
        ("eval-prompt-data: {held: {path: a}}", "eval-prompt-data cannot be"),
        ("eval-prompt-data:\n  held: a\n  held: b", "line 3: held is set twice"),
        ("apply-chat-template-kwargs: {a: 1, a: 2}", "a is set twice"),
        ('system-prompt: "Use \\boxed{}"', "line 1: in double quotes, .boxed"),
        ('system-prompt: "2 \\times 3"', "single quotes"),
        ("system-prompt: End with #### and the number", "line 1: YAML takes a #"),
        ("rollout-stop: ####", "quote the text"),
        ("rollout-stop:\n  - ####", "quote the text"),
        ("prompt-data: [a, null]", "cannot be None"),
        pytest.param(ALIASES, "aliases", id="nested aliases"),
        ("prompt-data: &a [*a]", "aliases"),
        pytest.param("#" * 2**21, "over the limit", id="large"),
    ],
)
def test_a_config_file_that_would_be_misread_is_refused(config_of, text, cause):
    with pytest.raises(InputError, match=cause):
        config_of(text)
