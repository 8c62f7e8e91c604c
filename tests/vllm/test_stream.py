"""The tensors on their way to vLLM are the model's files' own. These tests need no vLLM."""

from functools import partial

import pytest
import torch
from safetensors.torch import load_file, save_file

from megatron_rl.backends.vllm import requirements
from megatron_rl.run import assembly
from tests.support.marks import slow
from tests.support.runs import read_weights, train
from tests.support.tiny import FAMILIES

pytestmark = pytest.mark.megatron
TP, PP, EP = (f"--{kind}-model-parallel-size=2" for kind in ("tensor", "pipeline", "expert"))
GENERATOR_EP, SPLIT = "--rl-inference-expert-model-parallel-size=1", "--rollout-num-gpus=1"


def _save_the_stream(folder):
    def saving(actor, *others):
        tensors = {name: tensor.cpu().clone() for name, tensor in actor.stream.tensors()}
        if (job := others[-1]).generates:
            assert {n: (t.shape, t.dtype) for n, t in tensors.items()} == actor.stream.shapes
            save_file(tensors, folder / f"{job.everyone.rank}.safetensors")
        job.everyone.barrier()
        raise SystemExit(0)

    requirements.version = lambda _: f"{requirements.RELEASE}.0"
    assembly.with_vllm = saving


def assert_streams(model, flags, folder, ranks, device="cpu"):
    flags = [*flags, "--hf-checkpoint", model, "--rollout-backend=vllm"]
    train(*flags, ranks=ranks, device=device, prepare=partial(_save_the_stream, folder))
    expected, streams = read_weights(model), list(map(load_file, folder.glob("*.safetensors")))
    assert len(streams) == (1 if SPLIT in flags else ranks)
    for found in streams:
        torch.testing.assert_close(found, expected, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("family", "own"),
    [
        ("qwen3_moe", [EP, GENERATOR_EP]),
        slow("qwen3_5", [TP]),
        slow("llama", [PP, "--lora-rank=2"]),
        slow("gpt_oss", [SPLIT]),
    ],
)
def test_in_a_layout(family, own, device, tiny, run_flags, tmp_path):
    flags = [*run_flags, *own, "--weight-sync-bucket-mb=0.02"]
    assert_streams(tiny(family), flags, tmp_path, 2, device)


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["megatron", "hf"])
@pytest.mark.parametrize("family", FAMILIES)
def test_of_every_family(family, backend, tiny, run_flags, tmp_path):
    assert_streams(tiny(family), [*run_flags, f"--train-backend={backend}"], tmp_path, 1)
