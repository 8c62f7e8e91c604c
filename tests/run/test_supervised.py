"""Supervised fine-tuning and the held-out loss, against transformers."""

import json
from dataclasses import replace
from functools import partial
from types import SimpleNamespace

import pytest
import torch

from megatron_rl import InputError, Sample
from megatron_rl.algorithms.columns import LOG_PROB
from megatron_rl.algorithms.mix import DemonstrationLoss
from megatron_rl.config.checks import check_for_evaluation, checked
from megatron_rl.config.flags import parse_flags
from megatron_rl.planning.planner import make_plan
from megatron_rl.run import assembly, held_out_loss, update
from megatron_rl.util.problems import Problems
from tests.support import batches, reference
from tests.support.audits import audit, set_element
from tests.support.backend import CP, LAYOUTS, PP, gradients, open_backend
from tests.support.checkpoints import differing_state, iteration, timeless_metrics
from tests.support.gradients import FROZEN, OVERLAPPED
from tests.support.marks import slow
from tests.support.ranks import launch, on_ranks
from tests.support.rows import turns, write_rows
from tests.support.runs import command, read_metrics, read_weights, refusal, train
from tests.support.steps import train_step
from tests.support.tiny import BOS, EOT, TOKENS

pytestmark = pytest.mark.megatron

NEEDED = ["--hf-checkpoint=m", "--expert-data=e", "--train-iters=3", "--save=out"]
ROWS = [(f"{n}+{n}?", "abc"[n % 3] * (n * n % 7 + 1)) for n in range(1, 7)]
HELD_OUT = [("7+7?", "b"), ("8+8?", "cccccc", "and?", "aa"), ("9+9?", "aaa")]
# The template's own opening of an answer is not how it writes an earlier one.
OPENING = ["--apply-chat-template-kwargs", '{"opening": "a"}']


def as_sample(texts):
    """Renders a conversation by hand, as the tiny models' template does."""
    tokens, mask = [BOS], [0]
    for place, text in enumerate(texts):
        tokens += [*map(TOKENS.index, f"{'ua'[place % 2]}:{text}"), EOT]
        mask += [0, 0, *[place % 2] * (len(text) + 1)]
    return Sample(prompt_tokens=tokens[:1], response_tokens=tokens[1:], loss_mask=mask[1:])


def mean_nll(model, samples):
    masks = [torch.tensor(s.loss_mask or [1] * len(s.response_tokens)).bool() for s in samples]
    pairs = zip(samples, masks, strict=True)
    return -torch.cat([reference.log_probs(model, s)[mask] for s, mask in pairs]).mean()


def held_out_nll(folder):
    return mean_nll(reference.load(folder), list(map(as_sample, HELD_OUT))).item()


def write_data(folder):
    def write(name, rows):
        return write_rows(folder / name, [{"messages": turns(*texts)} for texts in rows])

    shown, held_out = write("shown.jsonl", ROWS), write("held.jsonl", HELD_OUT)
    return ["--expert-data", shown, "--eval-expert-data", "held", held_out, *OPENING]


@pytest.fixture
def flags(tiny, tmp_path):
    optimizer = ["--lr=1e-2", "--adam-eps=1e-4", "--global-batch-size=4"]
    return ["--hf-checkpoint", tiny("llama"), *write_data(tmp_path), *optimizer]


def kind_a():
    return [replace(e.sample, rollout_log_probs=None) for e in batches.experiences()]


def gradients_by_micro_batch(folder, flags):
    """The last has a planted fault: each micro-batch takes the mean of its own tokens."""

    class OwnMean(DemonstrationLoss):
        def __call__(self, columns):
            return DemonstrationLoss(1, 1 / max(len(columns[LOG_PROB]), 1), False)(columns)

    found = []
    settings = [*FROZEN, "--expert-data=given", "--rollout-temperature=0.6", *flags]
    with open_backend(folder, *settings) as (backend, config):
        for size, rows, is_sound in ((1, 7, 1), (3, 7, 1), (4, 7, 1), (4, 1, 1), (3, 7, 0)):
            update.DemonstrationLoss = DemonstrationLoss if is_sound else OwnMean
            backend.trainer.packing = replace(backend.trainer.packing, max_samples=size)
            metrics = train_step(backend.trainer, [], config, kind_a()[:rows])
            found.append((rows, is_sound, metrics["actor/loss"], gradients(backend)))
    return found


@pytest.mark.parametrize(
    ("family", "layout"),
    [
        *(("qwen2", name) for name in ("one", "dp2")),
        *(slow("qwen2", name) for name in ("tp2", "pp2", "tp2_pp2", "tp2_dp2", "pp2_dp2")),
        slow("qwen3_moe", "ep2"),
    ],
)
def test_the_gradient_equals_a_plain_reference(tiny, family, layout):
    ranks, layout_flags = LAYOUTS[layout]
    found = on_ranks(ranks, gradients_by_micro_batch, tiny(family), layout_flags)
    model = reference.load(tiny(family))
    for rows, is_sound, logged, gradient in found:
        model.zero_grad()
        (loss := mean_nll(model, kind_a()[:rows])).backward()
        expected = {name: parameter.grad for name, parameter in model.named_parameters()}
        expected = reference.revert_weight_conversion(model, expected)
        assert (reference.relative_error(gradient, expected) < 1e-4) == is_sound
        assert (logged == pytest.approx(loss.item(), abs=1e-5)) == is_sound


def in_small_pieces_and_without_a_generator():
    def build(*arguments, build=assembly._build_actor):
        backend = build(*arguments)
        assert backend.generator is getattr(backend, "sender", None) is None
        return backend

    assembly._build_actor, held_out_loss._ROWS_AT_ONCE = build, 1


@pytest.mark.parametrize(
    ("family", "ranks", "layout"),
    [
        ("llama", 2, ["--train-backend=hf"]),
        ("llama", 2, [PP, 2]),
        slow("llama", 2, OVERLAPPED),
        slow("llama", 2, [CP, 2]),
        slow("llama", 4, [*LAYOUTS["tp2_dp2"][1], "--sequence-parallel"]),
        slow("llama", 4, [PP, 2, "--num-layers-per-virtual-pipeline-stage=1"]),
        slow("qwen3_moe", *LAYOUTS["ep2"]),
    ],
)
def test_a_run_equals_a_plain_loop(tiny, flags, tmp_path, family, ranks, layout):
    folder = tiny(family, num_hidden_layers=4) if ranks == 4 else tiny(family)
    flags += ["--hf-checkpoint", folder, "--fp32", "--no-rollout-shuffle", "--num-epoch=2"]
    flags += ["--save", tmp_path / "run", "--eval-interval=2", *layout]
    output = train(*flags, ranks=ranks, prepare=in_small_pieces_and_without_a_generator).output
    logged, model = read_metrics(tmp_path / "run"), reference.load(folder)
    optimizer = reference.adamw(model, 1e-2)
    assert ["eval/held/loss" in row for row in logged] == [True, False, True, True]
    for step, row in enumerate(logged):
        if step:
            optimizer.zero_grad()
            loss = mean_nll(model, [as_sample((ROWS * 2)[4 * step - 4 + n]) for n in range(4)])
            loss.backward()
            norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            found = [row["actor/loss"], row["actor/grad_norm"]]
            assert found == pytest.approx([loss.item(), norm.item()], rel=1e-3)
            assert row["perf/tokens_per_gpu_per_second"] > 0
            assert not [key for key in row if key.startswith(("rollout/", "exp", "actor/pg_"))]
        if "eval/held/loss" in row:
            expected = mean_nll(model, list(map(as_sample, HELD_OUT))).item()
            assert row["eval/held/loss"] == pytest.approx(expected, rel=1e-4)
    for text in ("<s>u:1+1?<eot>a:[bb<eot>]", "3 supervised, of 4 rows", "step 3/3  loss "):
        assert text in output
    assert "step 2/3  eval/held/loss " in output and "KV cache" not in output


@pytest.mark.parametrize("backend", ["megatron", slow("hf")])
def test_a_resume_is_exact_and_can_be_audited(flags, tmp_path, backend):
    run, unbroken = tmp_path / "run", tmp_path / "unbroken"
    flags += ["--bf16", "--num-epoch=2", "--lr-decay-style=cosine", "--eval-interval=1"]
    flags += ["--audit-trail", "--train-backend", backend]
    train(*flags, "--save", unbroken)
    assert "stopped:" in train(*flags, "--save", run, "--exit-interval=2").output
    train(*flags, "--save", run)
    assert differing_state(iteration(run, 3), iteration(unbroken, 3)) == []
    assert timeless_metrics(run) == timeless_metrics(unbroken)

    status, report = audit("updates", run, "--against", unbroken)
    assert [step["verdict"] for step in report["steps"]] == ["expert data only"] * 3
    assert status == 0 and not (run / "audit_rollouts").exists()
    key = "decoder.final_layernorm.weight" if backend == "megatron" else "model.norm.weight"
    set_element(iteration(run, 3), f"optimizer.state.exp_avg.{key}", 7.0)
    assert audit("updates", run)[0] == 1

    write_rows(tmp_path / "shown.jsonl", [{"messages": turns(*texts)} for texts in ROWS[::-1]])
    assert "the tokens of --expert-data" in refusal(*flags, "--save", run)


@pytest.mark.slow
def test_a_resume_may_change_the_layout(flags, tmp_path):
    flags += ["--fp32", "--train-iters=3"]
    train(*flags, "--save", tmp_path / "unbroken")
    flags += ["--save", tmp_path / "run", "--exit-interval=1"]
    for ranks, layout in (LAYOUTS["tp2"], (2, OVERLAPPED), LAYOUTS["pp2"]):
        train(*flags, *layout, ranks=ranks)
    logged, expected = (timeless_metrics(tmp_path / name) for name in ("run", "unbroken"))
    assert logged == [pytest.approx(row, rel=1e-4) for row in expected]


def evaluate(*flags, ranks=1):
    outcome = launch(ranks, command, ["eval", *flags])
    assert outcome.statuses == [0] * ranks, outcome.output
    facts = [line.split(": ") for line in outcome.output.splitlines() if line.startswith("eval/")]
    return {name: float(value) for name, value in facts}


@pytest.fixture(scope="module", params=["megatron", slow("hf")])
def warmed_up(tiny, prompt_file, tmp_path_factory, request):
    """A supervised run that generates for its evaluations, and records them."""
    folder = tmp_path_factory.mktemp("supervised")
    flags = ["--hf-checkpoint", tiny("llama"), "--train-backend", request.param, "--fp32"]
    flags += ["--eval-prompt-data", "held", prompt_file, "--rm-type=exact", "--eval-temperature=0"]
    flags += ["--rollout-max-response-len=3", *write_data(folder), "--lr=1e-2", "--train-iters=5"]
    flags += ["--save-debug-rollout-data", folder / "recorded" / "{rollout_id}.pt"]
    train(*flags, "--save", folder / "run", "--save-hf", folder / "model")
    return SimpleNamespace(folder=folder, backend=request.param, model=folder / "model")


def test_an_evaluation_generates_with_the_current_weights(tiny, warmed_up):
    recorded = warmed_up.folder / "recorded"
    assert sorted(path.stem for path in recorded.iterdir()) == ["eval_0", "eval_5"]

    def is_greedy(row, folder):
        tokens, length = row["tokens"], row["response_length"]
        logits = reference.load(folder)(torch.tensor([tokens])).logits[0]
        return logits.argmax(-1)[-length - 1 : -1].tolist() == tokens[-length:]

    rows = torch.load(recorded / "eval_5.pt")["samples"]
    assert all(is_greedy(row, warmed_up.model) for row in rows)
    assert not all(is_greedy(row, tiny("llama")) for row in rows)


def test_eval_takes_the_runs_config(warmed_up):
    run = warmed_up.folder / "run"
    again = warmed_up.folder / "again" / "{rollout_id}.pt"
    found = evaluate("--config", run / "config.yaml", "--save-debug-rollout-data", again)
    logged = {k: v for k, v in read_metrics(run)[-1].items() if k.startswith("eval/")}
    assert found == pytest.approx(logged, abs=1e-4) and "eval/held/pass@1" in found
    assert found["eval/held/loss"] == pytest.approx(held_out_nll(warmed_up.model), abs=1e-4)


@pytest.mark.parametrize(
    ("family", "layout"),
    [("llama", "one"), slow("llama", "tp2_pp2"), slow("llama", "dp2"), slow("qwen3_moe", "ep2")],
)
def test_eval_needs_no_prompts_and_no_reward(tiny, flags, family, layout):
    ranks, layout_flags = LAYOUTS[layout]
    found = evaluate(*flags, "--hf-checkpoint", tiny(family), "--fp32", *layout_flags, ranks=ranks)
    assert found == pytest.approx({"eval/held/loss": held_out_nll(tiny(family))}, abs=1e-4)


def test_its_export_and_its_checkpoint_start_the_same_rl_run(warmed_up, run_flags, tmp_path):
    folder = warmed_up.folder
    run_flags += ["--eval-expert-data", "held", folder / "held.jsonl", *OPENING]
    run_flags += ["--train-backend", warmed_up.backend]
    starts = {"--hf-checkpoint": warmed_up.model, "--pretrained-checkpoint": folder / "run"}
    runs = [tmp_path / flag[2:] for flag in starts]
    for run, start in zip(runs, starts.items(), strict=True):
        train(*run_flags, *start, "--save", run, "--save-hf", run / "model")
    assert reference.largest_difference(*(read_weights(run / "model") for run in runs)) == 0
    first, *_, last = read_metrics(runs[1])
    losses = [first["eval/held/loss"], last["eval/held/loss"]]
    assert losses == pytest.approx(
        [held_out_nll(m) for m in (warmed_up.model, run / "model")], 1e-5
    )
    assert last["actor/grad_norm"] > 0 and losses[0] != pytest.approx(losses[1], 1e-5)


@pytest.mark.slow
@pytest.mark.parametrize(
    "placement", [OVERLAPPED, ["--rollout-num-gpus=1", "--rl-generation-lag=1"]]
)
def test_a_held_out_loss_changes_no_rl_run(run_flags, tmp_path, placement):
    held_out, run = write_data(tmp_path)[2:5], partial(train, *run_flags, *placement, ranks=2)
    run(*OPENING, "--save", tmp_path / "plain")
    saving = ["--save", tmp_path / "run", "--save-hf", tmp_path / "model"]
    run(*OPENING, *held_out, "--eval-interval=1", *saving)
    assert differing_state(*(iteration(tmp_path / name, 2) for name in ("run", "plain"))) == []
    found = read_metrics(tmp_path / "run")[-1]["eval/held/loss"]
    assert found == pytest.approx(held_out_nll(tmp_path / "model"), 1e-5)


def test_a_bad_held_out_row_is_refused_before_the_model_loads(flags, tmp_path):
    (tmp_path / "held.jsonl").write_text(json.dumps({"messages": turns("1+1")}))
    with pytest.raises(InputError, match=r"held\.jsonl, line 1: .*assistant's turn"):
        make_plan(parse_flags([*map(str, flags), "--train-iters=1"]), 1)


@pytest.mark.slow
def test_the_built_in_answers_have_a_held_out_split(tiny):
    words = ["--expert-data=builtin:arithmetic", "--eval-expert-data", "a", "builtin:arithmetic"]
    plan = make_plan(parse_flags([f"--hf-checkpoint={tiny('llama')}", *words, "--num-epoch=1"]), 1)
    shown, held_out = (
        {str(rows[n].prompt) for n in range(len(rows))}
        for rows in (plan.demonstrations, plan.held_out["a"])
    )
    assert len(held_out) == 100 and not shown & held_out and plan.steps == -(-len(shown) // 32)


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("--grpo-kl-beta 0.1 --loss-aggregation seq-mean-token-mean", "--loss-aggregation, --grpo"),
        ("--expert-loss-weight 0.5", "add --prompt-data, or leave out --expert-loss-weight"),
        ("--expert-token-weighting chord", "leave out --expert-token-weighting"),
        ("--grpo-iterations 2", "leave out --grpo-iterations"),
        ("--rollout-num-gpus 1", "leave out --rollout-num-gpus"),
        ("--debug-rollout-only", "leave out --debug-rollout-only"),
        ("--eval-prompt-data a x", "choose the reward"),
        ("--eval-expert-data a x --eval-expert-data a y", "must be unique"),
    ],
)
def test_flags_that_would_change_the_training_are_refused(words, cause):
    with pytest.raises(InputError, match=cause):
        checked(parse_flags([*NEEDED, *words.split()]))


@pytest.mark.parametrize(
    "words",
    [
        "--grpo-group-size 1",
        "--rollout-temperature 0",
        "--rm-type math",
        "--rollout-max-prompt-len 9",
        "--label-key q",
        "--eval-interval 2",
        "--eval-top-k 2 --eval-expert-data a x",
        "--rl-inference-tensor-model-parallel-size 2",
        "--save-debug-rollout-data {rollout_id}.pt",
    ],
)
def test_a_flag_without_effect_gets_a_note(words):
    (note,) = checked(parse_flags([*NEEDED, *words.split()]))[1]
    assert "changes nothing" in note


def test_flags_with_an_effect_get_no_note():
    used = "--global-batch-size 999 --eval-expert-data a x --eval-interval 2 --system-prompt hi"
    for more in ("", "--eval-prompt-data a x --rm-type math --rollout-temperature 0"):
        assert checked(parse_flags([*NEEDED, *used.split(), *more.split()]))[1] == []
    words = ["--hf-checkpoint=m", "--eval-expert-data", "a", "x", "--rm-type=math"]
    (note,) = check_for_evaluation(parse_flags(words), Problems())[1]
    assert note.startswith("--rm-type changes nothing")
