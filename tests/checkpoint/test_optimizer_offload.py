"""The optimizer in host memory trains, saves and resumes as the plain distributed one does.

On a CPU both use the same fused AdamW on the same shards, so they must agree to the bit.
"""

import pytest
import torch

from megatron_rl.config.checks import checked
from megatron_rl.config.flags import parse_flags
from megatron_rl.errors import InputError
from tests.support.audits import audit
from tests.support.backend import LAYOUTS, open_backend
from tests.support.checkpoints import differing_state, iteration, manifest, timeless_metrics
from tests.support.ranks import on_ranks
from tests.support.runs import read_metrics, save_at_once, train

pytestmark = pytest.mark.megatron

PLAIN = ["--use-distributed-optimizer"]
WHOLE = [
    "--optimizer-cpu-offload",
    "--overlap-cpu-optimizer-d2h-h2d",
    "--use-precision-aware-optimizer",
]
HALF = ["--optimizer-cpu-offload", "--optimizer-offload-fraction=0.5"]
DURING_INFERENCE = "--rl-offload-optimizer-during-inference"
OVERLAP = ["--overlap-grad-reduce", "--overlap-param-gather", "--async-save"]


@pytest.fixture
def flags(tiny, prompt_file):
    """Three steps of two updates each. Some are clipped, and the rate changes at every step."""
    return [
        *("--hf-checkpoint", tiny("qwen2"), "--prompt-data", prompt_file, "--rm-type=exact"),
        *("--train-iters=3", "--grpo-prompts-per-step=2", "--grpo-group-size=4", "--lr=1e-3"),
        *("--lr-decay-style=cosine", "--global-batch-size=4", "--rollout-max-response-len=8"),
        *("--make-vocab-size-divisible-by=20", "--clip-grad=0.5"),
    ]


def differences(a, b, step, **options):
    """Leaves out the optimizer's class."""
    folders = iteration(a, step), iteration(b, step)
    first, second = (manifest(f)["trainer"]["optimizer"] | {"class": None} for f in folders)
    assert first == second
    return [key for key in differing_state(*folders, **options) if key != "optimizer"]


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


@pytest.mark.parametrize(
    ("layout", "offload", "extra"),
    [
        ("one", [*WHOLE, "--optimizer-offload-fraction=0.5"], ["--bf16"]),
        slow("one", HALF, ["--fp32"]),
        slow("one", [*WHOLE, DURING_INFERENCE], ["--bf16"]),
        slow("one", [*WHOLE, "--optimizer-offload-fraction=0"], ["--bf16"]),
        slow("one", HALF, ["--bf16", "--grad-reduce-in-bf16", "--clip-grad=0"]),
        slow("dp2", WHOLE, ["--fp32"]),
        slow("dp2", HALF, ["--bf16", *OVERLAP]),
        slow("pp2", WHOLE, ["--bf16"]),
        slow("tp2_ep2", WHOLE, ["--bf16", "--sequence-parallel"]),
    ],
)
def test_a_resumed_run_is_the_unbroken_one_without_the_offload(
    flags, tiny, tmp_path, layout, offload, extra
):
    ranks, layout_flags = LAYOUTS[layout]
    flags += [*layout_flags, *extra]
    if "ep2" in layout:
        flags += ["--hf-checkpoint", tiny("qwen3_moe")]
    plain, resumed = tmp_path / "plain", tmp_path / "resumed"
    train(*flags, *PLAIN, "--save", plain, ranks=ranks)
    for _ in range(2):
        train(*flags, *offload, "--save", resumed, "--exit-interval=2", ranks=ranks)
    assert differences(plain, resumed, 3) == []
    assert all(row["actor/grad_norm"] > 0 for row in read_metrics(resumed))
    if "--grad-reduce-in-bf16" not in extra:  # There, the norm is taken before the widening.
        assert timeless_metrics(plain) == timeless_metrics(resumed)
    stored = manifest(iteration(resumed, 3))["trainer"]["optimizer"]
    assert stored["class"].endswith("HybridDeviceOptimizer") and stored["step"] == 6


@pytest.mark.slow
@pytest.mark.parametrize("precision", ["--bf16", "--fp32"])
def test_the_offload_may_be_turned_on_and_off_and_the_layout_changed(flags, tmp_path, precision):
    flags += [precision]
    plain, switched, moved = (tmp_path / name for name in ("plain", "switched", "moved"))
    train(*flags, *PLAIN, "--save", plain)
    for optimizer in (PLAIN, WHOLE, PLAIN):
        train(*flags, *optimizer, "--save", switched, "--exit-interval=1")
    assert differences(plain, switched, 3) == []

    load = ["--load", switched, "--ckpt-step=2", "--save", moved]
    train(*flags, *HALF, *LAYOUTS["tp2"][1], *load, ranks=2, prepare=save_at_once)
    assert differences(switched, moved, 2, same_layout=False) == []


@pytest.mark.slow
@pytest.mark.parametrize("precision", ["--bf16", "--fp32"])
def test_weights_loaded_without_the_optimizer_reach_the_masters(flags, tmp_path, precision):
    flags += [precision]
    train(*flags, "--save", tmp_path / "start", "--exit-interval=2")
    for name, start in [
        ("afresh", ["--load", tmp_path / "start", "--no-load-optim"]),
        ("pretrained", ["--pretrained-checkpoint", tmp_path / "start"]),
    ]:
        plain, offloaded = tmp_path / f"{name}_plain", tmp_path / name
        train(*flags, *start, *PLAIN, "--save", plain)
        train(*flags, *start, *HALF, "--save", offloaded)
        assert differences(plain, offloaded, 3) == []


@pytest.mark.slow
def test_the_audit_qualifies_an_offloaded_run(flags, tmp_path):
    flags += ["--bf16", *HALF, "--save", tmp_path, "--audit-trail"]
    for _ in range(2):
        train(*flags, "--exit-interval=2")
    status, report = audit("updates", tmp_path)
    assert status == 0, report


class CountsByGroup(torch.optim.Optimizer):
    """AdamW with its step in the groups, as Transformer Engine's and Apex's have it."""

    adam_w_mode = True

    def __init__(self, groups):
        super().__init__(groups, {})

    def step(self, closure=None):
        for group in self.param_groups:
            group["step"] = step = group.get("step", 0) + 1
            first, second = group["betas"]
            for master in group["params"]:
                mean = self.state[master]["exp_avg"].lerp_(master.grad, 1 - first)
                square = self.state[master]["exp_avg_sq"].lerp_(master.grad**2, 1 - second)
                scale = (square / (1 - second**step)).sqrt() + group["eps"]
                change = mean / (1 - first**step) / scale + group["weight_decay"] * master
                master -= group["lr"] * change


def count_by_group_on_the_device():
    import megatron.core.optimizer

    megatron.core.optimizer.Adam = CountsByGroup


@pytest.mark.slow
@pytest.mark.parametrize("fraction", [0, 0.5])
def test_a_device_optimizer_that_counts_by_group_resumes(flags, tmp_path, fraction):
    flags += ["--bf16", *WHOLE, f"--optimizer-offload-fraction={fraction}"]
    options = {"prepare": count_by_group_on_the_device}
    train(*flags, "--save", tmp_path / "unbroken", **options)
    for _ in range(2):
        train(*flags, "--save", tmp_path / "resumed", "--exit-interval=2", **options)
    assert differences(tmp_path / "unbroken", tmp_path / "resumed", 3) == []
    assert manifest(iteration(tmp_path / "resumed", 3))["trainer"]["optimizer"]["step"] == 6


def offloaded_share(folder, flags):
    """Returns the share of the parameters on the host, and their bytes over those foreseen."""
    from megatron_rl.estimate.state import Models, offloaded_bytes

    with open_backend(folder, *flags, *PLAIN, "--bf16") as (backend, config):
        hybrid = backend.trainer.optimizer.chained_optimizers[0].optimizer
        on_host = [master for inner in hybrid.cpu_optimizers for master in inner.state]
        assert not any(master.is_cuda for master in on_host)
        count = sum(master.numel() for master in on_host)
        foreseen = offloaded_bytes(Models(backend.trainer.architecture), config.spec, 1, 0)
        return count / sum(p.numel() for p in hybrid.param_to_inner_param), 16 * count / foreseen


@pytest.mark.slow
@pytest.mark.pretend(kernels=False)
def test_the_fraction_decides_what_lies_on_the_host_and_defaults_to_all(tiny, device):
    assert on_ranks(1, offloaded_share, tiny("qwen2"), WHOLE, device=device) == (1, 1)
    half = [*WHOLE, "--optimizer-offload-fraction=0.5"]
    share, ratio = on_ranks(1, offloaded_share, tiny("qwen2"), half, device=device)
    assert 0.5 <= share < 0.75 and ratio == pytest.approx(2 * share)


@pytest.mark.parametrize(
    ("given", "cause"),
    [
        ([*WHOLE, "--optimizer=sgd"], "--optimizer-cpu-offload needs --optimizer adam"),
        ([*HALF, DURING_INFERENCE], "an --optimizer-offload-fraction below 1"),
        ([*PLAIN, WHOLE[2]], "needs --optimizer-cpu-offload, or a run without --save"),
        ([HALF[1]], "--optimizer-offload-fraction needs --optimizer-cpu-offload"),
        ([WHOLE[0], "--train-backend=hf"], "--optimizer-cpu-offload is for Megatron"),
    ],
)
def test_what_cannot_work_is_refused(flags, tmp_path, given, cause):
    words = [word for word in (*flags, *given, "--save", tmp_path) if "vocab" not in str(word)]
    with pytest.raises(InputError, match=cause):
        checked(parse_flags([str(word) for word in words]))


@pytest.mark.gpu
@pytest.mark.slow
@pytest.mark.parametrize(
    "offload",
    [[*WHOLE, "--bf16", DURING_INFERENCE], [*HALF, "--bf16", "--async-save"], [*HALF, "--fp32"]],
)
@pytest.mark.pretend(kernels=False)
def test_state_comes_back_and_trains_on_a_gpu(flags, tmp_path, offload):
    flags += offload
    first, loaded = tmp_path / "first", tmp_path / "loaded"
    train(*flags, "--save", first, "--exit-interval=2", device="cuda")
    train(*flags, "--load", first, "--save", loaded, prepare=save_at_once, device="cuda")
    assert differences(first, loaded, 2) == []
    train(*flags, "--save", first, device="cuda")
    assert manifest(iteration(first, 3))["trainer"]["optimizer"]["step"] == 6
    assert "decoder.layers.mlp.linear_fc2.weight" in differing_state(
        iteration(first, 2), iteration(first, 3)
    )
