"""MIX: rollouts and expert samples in one loss."""

import json
from dataclasses import replace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from megatron_rl import InputError
from megatron_rl.algorithms.mix import demonstration_count, demonstration_weight
from megatron_rl.config import MixConfig
from tests.support import batches, reference
from tests.support.backend import LAYOUTS, gradients, open_backend
from tests.support.checkpoints import checkpoint_names, differing_state, iteration
from tests.support.marks import slow
from tests.support.ranks import on_ranks
from tests.support.rows import turns, write_rows
from tests.support.runs import read_metrics, refusal, train
from tests.support.steps import train_step

MIX = ["--prompt-data=given", "--expert-data=given"]


@pytest.mark.parametrize(
    "row",
    [
        {"prompt": "1+1", "response": "2"},
        {"prompt": turns("1+1"), "completion": turns("", "2")[1:]},
        {"question": "1+1", "answer": 2},
        {"messages": turns("1+1", "2", "thanks")},
        {"conversations": [{"from": "human", "value": "1+1"}, {"from": "gpt", "value": "2"}]},
        {"instruction": "1+1", "input": "", "output": "2"},
    ],
)
def test_row_formats(marked, row):
    assert marked(row) == "<s>u:1+1<eot>a:[2<eot>]"


def test_only_the_assistants_turns_are_trained_on(marked):
    row = {"messages": turns("2", "2", "3", "x y")}
    assert marked(row, system_prompt="2") == "<s>s:2<eot>u:2<eot>a:[2<eot>]u:3<eot>a:[x y<eot>]"
    alpaca = {"instruction": "add", "input": "3", "output": "4", "history": [["1", "2"]]}
    assert marked(alpaca) == "<s>u:1<eot>a:[2<eot>]u:add\n\n3<eot>a:[4<eot>]"


def test_an_answer_always_ends_in_eos(marked):
    row = {"prompt": "1+1=", "response": "2"}
    assert marked(row, apply_chat_template=False) == "<s>1+1=[2</s>]"
    bare = "{% for m in messages %}{{ m.content }}\n{% endfor %}"
    assert marked(row, template=bare) == "1+1=\n[2</s>]"


def test_templates_that_rewrite_past_turns(marked):
    system_in_last_turn = (
        "{% for m in messages[1:] %}{% if m.role == 'user' %}"
        "({{ messages[0].content if loop.last }}{{ m.content }})"
        "{% else %} {{ m.content }}</s>{% endif %}{% endfor %}"
    )
    row = {"prompt": "1+1", "response": "2"}
    assert marked(row, system_in_last_turn, system_prompt="hi:") == "(hi:1+1)[ 2</s>]"
    drops_thoughts = (
        "{% for m in messages %}{{ m.content.split('#')[-1] }}<eot>{% endfor %}"
        "{{ '<s>' if add_generation_prompt }}"
    )
    row = {"messages": turns("q", "<s>hm#1", "r", "so#2")}
    assert marked(row, drops_thoughts) == "q<eot><s>[hm#1<eot>] q<eot>1<eot>r<eot><s>[so#2<eot>]"


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ({"prompt": "1+1", "label": "2"}, "no expert columns"),
        ({"messages": turns("1+1")}, "needs an assistant's turn"),
        ({"prompt": "1+1", "response": [1]}, "role and content"),
        ({"messages": turns("", "2")[1:]}, "needs a prompt"),
    ],
)
def test_a_bad_row_is_named(marked, row, cause):
    with pytest.raises(InputError, match=f"e.jsonl, line 1: .*{cause}"):
        marked(row)


@given(st.integers(0, 500), st.integers(0, 99))
def test_the_count_has_no_float_error(rollouts, percent):
    assert demonstration_count(rollouts, percent / 100) == -(-rollouts * percent // (100 - percent))


def test_chords_weight_warms_up_and_decays():
    config = MixConfig(expert_loss_weight=0.9, expert_loss_warmup_iters=2)
    assert demonstration_weight(config, 99) == 0.9
    config = replace(config, expert_loss_decay_iters=3, min_expert_loss_weight=0.1)
    expected = [0, 0.45, 0.9, 0.7, 0.3, 0.1, 0.1]
    assert [demonstration_weight(config, step) for step in range(7)] == pytest.approx(expected)


def expert_samples(count):
    samples = [replace(e.sample, rollout_log_probs=None) for e in reversed(batches.experiences())]
    return samples[:count]


def mixed_gradient(folder, flags, rollouts, experts):
    settings = ["--lr=0", "--clip-grad=0", "--rollout-temperature=0.6", *MIX]
    with open_backend(folder, *settings, "--expert-loss-weight=0.3", *flags) as (backend, config):
        experiences = batches.experiences()[:rollouts]
        metrics = train_step(backend.trainer, experiences, config, expert_samples(experts))
        return metrics, gradients(backend)


@pytest.mark.megatron
@pytest.mark.parametrize(
    ("layout", "flags", "rollouts", "experts"),
    [
        ("one", ["--micro-batch-size=1"], 7, 5),
        ("one", ["--micro-batch-size=3", "--expert-token-weighting=chord"], 7, 5),
        ("dp2", ["--micro-batch-size=4", "--overlap-grad-reduce"], 7, 5),
        ("dp2", [], 1, 5),  # The second rank has only experts.
        ("dp2", [], 7, 1),  # The second rank has only rollouts.
        ("dp2", [], 0, 5),
        ("one", [], 7, 0),
        slow("tp2_pp2", [], 7, 5),
    ],
)
def test_the_gradient_equals_a_plain_reference(tiny, layout, flags, rollouts, experts):
    ranks, layout_flags = LAYOUTS[layout]
    metrics, found = on_ranks(
        ranks, mixed_gradient, tiny("qwen2"), [*layout_flags, *flags], rollouts, experts
    )
    model = reference.load(tiny("qwen2"))
    policy = expert = torch.zeros(())
    if rollouts:
        policy = reference.loss(model, batches.experiences()[:rollouts], temperature=0.6)
    if experts:
        log_probs = torch.cat(
            [
                reference.log_probs(model, s)[
                    torch.tensor(s.loss_mask or [1] * len(s.response_tokens)).bool()
                ]
                for s in expert_samples(experts)
            ]
        )
        p = log_probs.detach().exp()
        expert = -(log_probs * (p * (1 - p) if "chord" in "".join(flags) else 1)).mean()
    loss = 0.7 * policy + 0.3 * expert
    loss.backward()
    assert reference.relative_error(found, {n: p.grad for n, p in model.named_parameters()}) < 1e-4
    logged = [metrics[f"actor/{key}"] for key in ("loss", "usual/loss", "expert/loss")]
    assert logged == pytest.approx([loss.item(), policy.item(), expert.item()], abs=1e-5)


def expert_tokens_by_update(folder):
    flags = [*MIX, "--global-batch-size=4", "--grpo-iterations=2"]
    with open_backend(folder, *flags) as (backend, config):
        update, results = backend.trainer.update, []
        backend.trainer.update = lambda *args: results.append(update(*args)) or results[-1]
        train_step(backend.trainer, batches.experiences(), config, expert_samples(5))
        return [result.report.sizes["expert/nll"] for result in results]


def test_experts_are_split_over_updates_and_reused_across_iterations(tiny):
    assert on_ranks(1, expert_tokens_by_update, tiny("llama")) == [3 + 2 + 0, 13 + 7] * 2


@pytest.mark.megatron
def test_a_mix_run_resumes_with_both_cursors(tiny, tmp_path):
    def problems(count):
        return [
            {"question": f"{n}+{n}?", "answer": f"{n}+{n}={2 * n}\n#### {2 * n}"}
            for n in range(count)
        ]

    flags = ["--hf-checkpoint", tiny("llama"), "--rm-type=gsm8k", "--rollout-max-response-len=8"]
    flags += ["--prompt-data", write_rows(tmp_path / "prompts.jsonl", problems(16)), "--lr=1e-3"]
    flags += ["--expert-data", write_rows(tmp_path / "experts.jsonl", problems(8))]
    flags += ["--grpo-prompts-per-step=4", "--grpo-group-size=4", "--expert-data-ratio=0.5"]
    flags += ["--save-interval=1", "--max-checkpoints-to-keep=2"]
    run = tmp_path / "run"
    for length, step in (("--train-iters=2", 2), ("--num-epoch=1", 4)):
        train(*flags, "--save", run, length)
        cursors = {
            "usual_buffer": {"current_index": 4 * step},
            "expert_buffer": {"current_index": 16 * step},
        }
        expected = {"latest_iteration": step, "sample_strategy_state": cursors}
        assert json.loads((run / "trainer_meta.json").read_text()) == expected

    board = EventAccumulator(str(run / "tensorboard")).Reload()
    for prefix in ("rollout/", "actor/usual/", "actor/expert/", "time/"):
        tags = [tag for tag in board.Tags()["scalars"] if tag.startswith(prefix)]
        assert tags and all([e.step for e in board.Scalars(tag)] == [1, 2, 3, 4] for tag in tags)
    assert {e.value for e in board.Scalars("experience_pipeline/experience_count")} == {16}
    assert checkpoint_names(run) == ["iter_0000003", "iter_0000004"]
    losses = [row["actor/expert/loss"] for row in read_metrics(run)]
    assert losses == sorted(losses, reverse=True)

    train(*flags, "--save", tmp_path / "unbroken", "--num-epoch=1")
    assert differing_state(iteration(run, 4), iteration(tmp_path / "unbroken", 4)) == []
    write_rows(tmp_path / "experts.jsonl", problems(9))
    assert "--expert-data (8 rows" in refusal(*flags, "--save", run, "--num-epoch=2")
