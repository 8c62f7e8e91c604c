"""On-policy distillation, and a KL reference of its own."""

import json
import shutil
from dataclasses import replace

import pytest
from safetensors.torch import load_file, save_file

from tests.support import batches, reference
from tests.support.audits import audit
from tests.support.backend import CP, EP, PP, TP, gradients, open_backend
from tests.support.checkpoints import differing_state, iteration, timeless_metrics
from tests.support.gradients import MODES
from tests.support.marks import slow
from tests.support.ranks import on_ranks
from tests.support.runs import read_metrics, read_weights, refusal, train
from tests.support.steps import train_step
from tests.support.tiny import EOS, EOT

pytestmark = pytest.mark.megatron

HF = ["--train-backend=hf"]
FROZEN = [
    "--lr=0",
    "--clip-grad=0",
    "--rl-default-temperature=0.6",
    "--rollout-max-response-len=13",
]
WIDER = {"hidden_size": 64, "num_hidden_layers": 3, "vocab_size": 72}


def observe(folder, flags):
    found = {}
    with open_backend(folder, *FROZEN, *flags) as (backend, config):
        trainer, packing = backend.trainer, backend.trainer.packing
        for mode, size in zip(MODES, (1, 3, 4), strict=True):
            trainer.packing = replace(packing, max_samples=size)
            own = replace(config, loss=replace(config.loss, loss_aggregation=mode))
            metrics = train_step(trainer, batches.experiences(), own)
            found[mode] = metrics, gradients(backend)
    return found


@pytest.mark.parametrize(
    ("student", "teacher", "ranks", "flags"),
    [
        (("llama", {}), ("qwen3", WIDER), 1, ["--offload-frozen-models"]),
        slow(("llama", {}), ("glm4_moe", {}), 2, [TP, 2]),
        slow(("llama", {}), ("qwen3", WIDER), 2, []),
        slow(("llama", {}), ("llama", WIDER), 2, [PP, 2, "--offload-frozen-models"]),
        slow(("llama", {}), ("qwen3_next", {}), 4, [TP, 2, PP, 2]),
        slow(("llama", {}), ("deepseek_v3", {}), 2, [CP, 2]),
        slow(("mixtral", {}), ("qwen3_5", {}), 2, [TP, 2, EP, 2]),
        slow(("mixtral", {}), ("gpt_oss", {}), 2, [EP, 2, "--offload-frozen-models"]),
        slow(
            ("llama", {"num_hidden_layers": 4}),
            ("qwen3", WIDER),
            2,
            [PP, 2, "--num-layers-per-virtual-pipeline-stage=1"],
        ),
    ],
)
def test_the_gradient_equals_a_plain_reference(tiny, student, teacher, ranks, flags):
    student, teacher = (tiny(family, **changes) for family, changes in (student, teacher))
    flags = [*flags, "--opd-teacher-load", teacher, "--opd-kl-coef=0.7"]
    found = on_ranks(
        ranks, observe, student, [*flags, "--grpo-kl-beta=0.01", "--ref-load", tiny("qwen2")]
    )
    model, models = reference.load(student), map(reference.load, (teacher, tiny("qwen2")))
    terms = dict(zip(("teacher", "initial"), models, strict=True))
    terms |= {"coef": 0.7, "beta": 0.01, "temperature": 0.6, "max_len": 13}
    for mode, (metrics, ours) in found.items():
        expected = reference.gradients(model, batches.experiences(), mode=mode, **terms)
        assert reference.relative_error(ours, expected) < 1e-4
        assert "actor/teacher_kl" in metrics
    for fault in ({"coef": 0.69}, {"initial": model}, {"teacher": terms["initial"]}):
        wrong = reference.gradients(model, batches.experiences(), mode=mode, **terms | fault)
        assert reference.relative_error(ours, wrong) > 1e-3


def test_a_teacher_equal_to_the_student_adds_nothing(tiny):
    folder = tiny("llama")
    metrics, ours = on_ranks(1, observe, folder, ["--opd-teacher-load", folder])["token-mean"]
    expected = reference.gradients(reference.load(folder), batches.experiences(), temperature=0.6)
    assert reference.relative_error(ours, expected) < 1e-5
    assert abs(metrics["actor/teacher_kl"]) < 1e-6


def without_reward(flags):
    return [flag for flag in flags if flag not in ("--rm-type", "exact")]


OTHER_END = 45  # On the second of two tensor-parallel ranks.


def ending_otherwise(model, folder):
    """Returns a copy that gives OTHER_END wherever the model gives EOT, and the reverse."""
    shutil.copytree(model, folder)
    weights = load_file(folder / "model.safetensors")
    weights["lm_head.weight"][[EOT, OTHER_END]] = weights["lm_head.weight"][[OTHER_END, EOT]]
    save_file(weights, folder / "model.safetensors")
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": [EOS, OTHER_END]}))
    return folder


def ended_experiences():
    def ended(sample, end):
        return replace(sample, response_tokens=(*sample.response_tokens[:-1], end))

    pairs = zip(batches.experiences(), (EOT, EOS, 9, EOT, EOT, EOS, OTHER_END), strict=True)
    return [replace(one, sample=ended(one.sample, end)) for one, end in pairs]


def observe_ends(folder, flags):
    from megatron_rl.models.codec import Codec
    from megatron_rl.models.source import ModelSource
    from megatron_rl.planning.frozen_models import plan_frozen_models

    with open_backend(folder, *FROZEN, "--micro-batch-size=2", *flags) as (backend, config):
        frozen = plan_frozen_models(
            config.spec, config.loss, Codec(ModelSource(folder)), backend.job.everyone
        )
        train_step(backend.trainer, ended_experiences(), config, frozen=frozen)
        return gradients(backend)


@pytest.mark.parametrize(
    ("ranks", "flags"), [(1, []), slow(2, []), slow(4, [TP, 2, PP, 2]), slow(2, [CP, 2])]
)
def test_differing_end_tokens_count_as_one(tiny, tmp_path, ranks, flags):
    student = tiny("llama")
    teacher = ending_otherwise(tiny("qwen3", tie_word_embeddings=False), tmp_path / "teacher")
    ours = on_ranks(ranks, observe_ends, student, [*flags, "--opd-teacher-load", teacher])
    terms = {"teacher": reference.load(teacher), "coef": 1, "temperature": 0.6}
    merged, apart = (
        reference.gradients(reference.load(student), ended_experiences(), ends=ends, **terms)
        for ends in ([EOS, EOT, OTHER_END], [])
    )
    assert reference.relative_error(ours, merged) < 1e-4
    assert reference.relative_error(ours, apart) > 1e-2


@pytest.mark.parametrize("backend", [HF, slow([])])
def test_a_model_that_differs_only_in_its_end_token_pulls_nowhere(
    run_flags, tiny, tmp_path, backend
):
    student = tiny("llama", tie_word_embeddings=False)
    other = ending_otherwise(student, tmp_path / "other")
    flags = ["--hf-checkpoint", student, "--opd-teacher-load", other, "--ref-load", other]
    flags += ["--grpo-kl-beta=1", "--lr=0", "--rollout-max-response-len=24"]
    train(*run_flags, *backend, *flags, "--save", tmp_path / "run")
    for row in read_metrics(tmp_path / "run"):
        assert row["rollout/response_length/mean"] < 24
        assert abs(row["actor/teacher_kl"]) < 1e-5 and row["actor/kl_loss"] < 1e-6


def test_a_teacher_alone_trains_both_backends_alike_and_is_audited(run_flags, tiny, tmp_path):
    flags = [*without_reward(run_flags), "--opd-teacher-load", tiny("qwen3"), "--use-opd"]
    flags += ["--grpo-iterations=2", "--audit-trail", "--offload-frozen-models"]
    for name, backend in (("megatron", []), ("hf", HF)):
        run = tmp_path / name
        assert "alone" in train(*flags, *backend, "--save", run, "--save-hf", run / "model").output
        status, report = audit("updates", run)
        assert status == 0 and {step["verdict"] for step in report["steps"]} == {"teacher only"}
        assert all(row["actor/teacher_kl"] > 0.1 for row in read_metrics(run))
    ours, theirs = (read_weights(tmp_path / name / "model") for name in ("megatron", "hf"))
    assert reference.largest_difference(ours, theirs) < 1e-5
    assert reference.largest_difference(ours, read_weights(tiny("llama"))) > 1e-3


@pytest.mark.parametrize(
    ("more", "verdict"), [([], "useful"), slow(["--opd-teacher-only"], "teacher only")]
)
def test_the_audit_tells_the_rewards_from_the_teacher(run_flags, tiny, tmp_path, more, verdict):
    train(
        *run_flags, "--opd-teacher-load", tiny("qwen3"), "--save", tmp_path, "--audit-trail", *more
    )
    status, report = audit("updates", tmp_path)
    assert status == 0 and {step["verdict"] for step in report["steps"]} == {verdict}
    assert 0 < read_metrics(tmp_path)[0]["rollout/reward/mean"] < 1


@pytest.mark.parametrize("backend", [[], slow(HF)])
def test_checkpoints_serve_as_both_and_resume_is_to_the_bit(run_flags, tiny, tmp_path, backend):
    flags, other = [*run_flags, *backend], tmp_path / "other"
    train(*flags, "--hf-checkpoint", tiny("qwen3"), "--save", other, "--save-hf", other / "model")

    def using(model, folder):
        given = ["--opd-teacher-load", model, "--ref-load", model, "--grpo-kl-beta=0.1"]
        return [*flags, *given, "--save", tmp_path / folder]

    train(*using(other / "model", "whole"))
    train(*using(other, "broken"), "--exit-interval=1")
    assert "the weights of --opd-teacher-load" in refusal(*using(tiny("qwen3"), "broken"))
    train(*using(other, "broken"))
    whole, broken = tmp_path / "whole", tmp_path / "broken"
    assert differing_state(iteration(whole, 2), iteration(broken, 2)) == []
    assert timeless_metrics(whole) == timeless_metrics(broken)


def test_what_cannot_work_is_refused(run_flags, tiny, prompt_file, tmp_path):
    changed = shutil.copytree(tiny("qwen3"), tmp_path / "changed")
    stored = json.loads((changed / "tokenizer.json").read_text())
    stored["model"]["vocab"]["!"] = stored["model"]["vocab"].pop("?")
    (changed / "tokenizer.json").write_text(json.dumps(stored))
    teacher, alone, sound = "--opd-teacher-load", without_reward(run_flags), tiny("qwen3")
    for flags, cause in [
        ([*run_flags, teacher, changed], "its tokenizer differs"),
        ([*run_flags, "--ref-load", changed, "--grpo-kl-beta=1"], "--ref-load"),
        ([*run_flags, teacher, tiny("qwen3", vocab_size=62)], "vocab_size of 62"),
        ([*run_flags, teacher, tiny("qwen3", max_position_embeddings=12)], "would have to score"),
        ([*run_flags, teacher, tmp_path / "none"], f"{teacher} {tmp_path}/none: is not a folder"),
        ([*run_flags, "--use-opd"], "--use-opd needs --opd-teacher-load"),
        ([*run_flags, "--ref-load", changed], "--ref-load needs --grpo-kl-beta"),
        ([*alone, teacher, changed, "--grpo-filter-groups-with-same-reward"], "teacher only"),
        ([*alone, teacher, changed, "--load-debug-rollout-data={rollout_id}.pt"], "cannot tell"),
        ([*alone, teacher, sound, "--eval-prompt-data", "a", prompt_file], "a reward to grade"),
    ]:
        assert cause in refusal(*flags)
