import os
import shutil
import subprocess
from importlib.util import find_spec
from itertools import accumulate
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from megatron_rl import token_match
from megatron_rl.ops.native import cuda_kernels
from megatron_rl.ops.token_match import token_match_reference
from tests.support.paths import ROOT

pytestmark = pytest.mark.usefixtures("two_threads")

# The pretend GPU cannot run the CUDA library.
DEVICES = ["cpu", pytest.param("cuda", marks=[pytest.mark.gpu, pytest.mark.card])]
SHORT = st.lists(st.sampled_from([0, 1, 2**31 - 1]), max_size=6)


@st.composite
def similar_responses(draw):
    length = draw(st.integers(0, 70) | st.sampled_from([255, 256, 1023, 1024, 1025, 70_001]))
    a = [place % 7 for place in range(length)]
    b = a[: max(0, length - draw(st.integers(0, 2)))]
    for share in draw(st.lists(st.floats(0, 1), max_size=3)) if b else []:
        b[int(share * (len(b) - 1))] = 9
    return (a, b) if draw(st.booleans()) else (b, a)


PROMPTS = st.tuples(SHORT, SHORT) | SHORT.map(lambda prompt: (prompt, prompt)) | similar_responses()
CASES = st.lists(st.tuples(PROMPTS, similar_responses() | st.tuples(SHORT, SHORT)), max_size=5)


def plain_loop(case):
    rows = []
    for (a_prompt, b_prompt), (a, b) in case:
        longer = max(len(a), len(b))
        agree = [i < len(a) and i < len(b) and a[i] == b[i] for i in range(longer)]
        first = agree.index(False) if False in agree else -1
        rows.append([int(a_prompt == b_prompt), sum(agree), longer, first])
    return rows


def as_inputs(case, dtype=torch.int64, device="cpu", skew=0):
    """`skew` starts the tokens off any alignment, and the offsets off 0."""
    inputs = []
    for side in (0, 1):
        rows = [prompts[side] + responses[side] for prompts, responses in case]
        tokens = [5] * 2 * skew + [token for row in rows for token in row]
        inputs += [
            torch.tensor(tokens, dtype=dtype, device=device)[skew:],
            torch.tensor(list(accumulate(map(len, rows), initial=skew)), device=device),
            torch.tensor([len(prompts[side]) for prompts, _ in case], device=device).long(),
        ]
    return inputs


EXAMPLE = [(([1, 2], [1, 2]), ([3, 4, 5], [3, 9, 5, 6])), (([1], [2]), ([], []))]


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("match", [token_match, token_match_reference], ids=["op", "torch"])
@given(CASES, st.sampled_from([torch.int32, torch.int64]), st.integers(0, 3))
def test_equals_a_plain_loop(match, device, case, dtype, skew):
    assert device == "cpu" or cuda_kernels().problem == ""
    assert match(*as_inputs(case, dtype, device, skew)).tolist() == plain_loop(case)


def test_known_values_wide_ids_and_strides():
    inputs = as_inputs(EXAMPLE)
    assert torch.ops.megatron_rl.token_match(*inputs).tolist() == [[1, 2, 4, 1], [0, 0, 0, -1]]
    strided = [tensor.repeat_interleave(2)[::2] for tensor in inputs]
    assert token_match(*strided).tolist() == plain_loop(EXAMPLE)
    assert token_match(*as_inputs([(([], []), ([1], [1 + 2**32]))])).tolist() == [[1, 0, 1, 0]]


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("case", [EXAMPLE, []])
def test_opcheck(device, case):
    report = torch.library.opcheck(token_match, as_inputs(case, device=device))
    assert set(report.values()) == {"SUCCESS"}


@pytest.mark.gpu
@pytest.mark.card
def test_runs_on_the_callers_stream():
    inputs = as_inputs(EXAMPLE, device="cuda")
    stream = torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        assert token_match(*inputs).tolist() == plain_loop(EXAMPLE)


@pytest.mark.parametrize(
    ("place", "value", "cause"),
    [
        (0, torch.zeros(6), "both be int32 or both int64"),
        (0, torch.zeros(6, dtype=torch.int32), "both be int32 or both int64"),
        (0, torch.zeros(6, 1, dtype=torch.int64), "one dimension"),
        (0, torch.zeros(6, dtype=torch.int64, device="meta"), "one device"),
        (1, torch.tensor([0, 5, 6], dtype=torch.int32), "must be int64"),
        (1, torch.tensor([0, 5]), "n \\+ 1 offsets"),
        (1, torch.tensor([0, 5, 7]), "a_offsets"),
        (1, torch.tensor([-1, 5, 6]), "a_offsets"),
        (4, torch.tensor([0, 6, 5]), "b_offsets"),
        (2, torch.tensor([2, 2]), "a_prompt_lengths"),
        (5, torch.tensor([-1, 1]), "b_prompt_lengths"),
    ],
)
def test_bad_inputs_never_reach_the_kernel(place, value, cause):
    inputs = as_inputs(EXAMPLE)
    inputs[place] = value
    with pytest.raises((TypeError, ValueError), match=cause):
        token_match(*inputs)


@pytest.mark.long
def test_clean_under_address_sanitizer(tmp_path):
    sources = [ROOT / "csrc" / "token_match.cpp", ROOT / "tests" / "ops" / "token_match_driver.cpp"]
    flags = [
        "-std=c++17",
        "-O2",
        "-fopenmp",
        "-fsanitize=address,undefined",
        "-fno-sanitize-recover",
    ]
    subprocess.run(["c++", *flags, *sources, "-o", tmp_path / "driver"], check=True)
    env = {**os.environ, "ASAN_OPTIONS": "detect_leaks=0"}
    sound, overrun = (
        subprocess.run([tmp_path / "driver", extra], capture_output=True, text=True, env=env)
        for extra in ("0", "1")
    )
    assert (sound.returncode, sound.stderr) == (0, "")
    assert "heap-buffer-overflow" in overrun.stderr


@pytest.mark.skipif(not (shutil.which("nvcc") or os.environ.get("CI")), reason="needs nvcc")
def test_the_cuda_kernel_is_built_for_ampere_hopper_and_blackwell():
    assert cuda_kernels().problem == ""
    library = find_spec("megatron_rl.ops._cuda_kernels").origin
    # Each kernel image records the options that it was assembled with.
    built = Path(library).read_bytes()
    assert all(f"-arch sm_{number} ".encode() in built for number in (80, 90, 100))
