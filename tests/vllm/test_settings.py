"""What is settled before vLLM starts. These tests need no vLLM."""

from importlib.metadata import PackageNotFoundError

import pytest

from megatron_rl import InputError
from megatron_rl.backends.vllm import requirements
from megatron_rl.config.checks import checked
from megatron_rl.config.flags import parse_flags
from megatron_rl.planning.planner import make_plan

VLLM, KWARGS = "--rollout-backend=vllm", "--vllm-engine-kwargs"
TP, PP, EP = (f"--rl-inference-{k}-model-parallel-size" for k in ("tensor", "pipeline", "expert"))


@pytest.fixture
def plan(run_flags, tiny, monkeypatch):
    monkeypatch.setattr(requirements, "version", lambda _: f"{requirements.RELEASE}.1")
    flags = [*run_flags, "--hf-checkpoint", tiny("mixtral")]
    return lambda *own, ranks=1: make_plan(checked(parse_flags([*map(str, flags), *own]))[0], ranks)


@pytest.mark.parametrize(
    ("own", "ranks", "cause"),
    [
        ([KWARGS, '{"quantization": "fp8"}'], 1, "needs --rollout-backend vllm"),
        ([VLLM, KWARGS, "[1]"], 1, KWARGS),
        ([VLLM, KWARGS, '{"tensor_parallel_size": 2}'], 1, f"tensor_parallel_size: use {TP}"),
        ([VLLM, KWARGS, '{"generation_config": "auto"}'], 1, "cannot set generation_config"),
        ([VLLM, KWARGS, '{"trust_remote_code": true}'], 1, "cannot set trust_remote_code"),
        ([VLLM, KWARGS, '{"model": "other"}'], 1, "cannot set model: use --hf-checkpoint"),
        ([VLLM, f"{PP}=2"], 2, f"{PP} cannot go with"),
        ([VLLM, f"{TP}=4", f"{EP}=2"], 4, "at TP 4 its EP cannot be 2"),
        ([VLLM, f"{EP}=2"], 2, "crashes under EP on CPUs"),
        ([VLLM, "--train-backend=hf", f"{TP}=2"], 3, "does not divide the 3 ranks"),
        (["--train-backend=hf", f"{TP}=2"], 2, "cannot go with --train-backend hf"),
    ],
)
def test_refusals_name_their_cause(own, ranks, cause, plan):
    with pytest.raises(InputError, match=cause):
        plan(*own, ranks=ranks)


def test_other_arguments_pass_and_a_trainers_pipeline_is_not_the_generators(plan):
    given = [KWARGS, '{"quantization": "fp8", "model_impl": "vllm"}']
    spec = plan(VLLM, *given, "--pipeline-model-parallel-size=2", ranks=2).spec
    assert spec.generator.backend.vllm_engine_kwargs["quantization"] == "fp8"
    assert spec.generator.layout.replicas(2) == 2


@pytest.mark.parametrize(("own", "cap"), [([], None), ([VLLM], 2)])
def test_it_turns_importance_correction_on(own, cap, plan):
    assert plan(*own).config.loss.rl_importance_sampling_truncation_coef == cap


def _absent(name):
    raise PackageNotFoundError(name)


@pytest.mark.parametrize(
    ("version", "cause"), [(_absent, "needs vLLM; pip"), (lambda _: "0.3.6", "and not 0.3.6; pip")]
)
def test_a_missing_or_other_release_is_refused(version, cause, plan, monkeypatch):
    monkeypatch.setattr(requirements, "version", version)
    with pytest.raises(InputError, match=cause):
        plan(VLLM)
    assert not plan().spec.runs_vllm
