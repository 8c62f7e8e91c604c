"""The Triton kernels compile for real GPUs at real shapes, and fit in them. No GPU is needed."""

import json
import os
import subprocess
import sys

import pytest

from tests.support.paths import ROOT

pytestmark = pytest.mark.triton

# The shared memory that one program may have. sm_86 and sm_89 run much the same code as sm_80, so
# their 99 KB stands in for the A100's 163 KB.
SHARED_BYTES = {80: 99 * 1024, 90: 227 * 1024, 100: 227 * 1024}
# These find their data through addresses, so only our hints tell the compiler of its alignment.
STREAMING = {"attend_to_splits", "attend_to_spans", "_multiply_tiles", "_multiply_rows"}
# So do these, but an adapter of odd rank makes them read an element at a time.
GROUPED = {"_multiply_groups", "_add_outer_products"}


def does_not_fit(kernel, architecture):
    return kernel["spilled"] > 0 or kernel["shared"] > SHARED_BYTES[architecture]


def compile_and_check(architecture, models):
    """Returns the report, once every kernel is known to fit."""
    process = subprocess.run(
        [sys.executable, "-m", "tests.support.triton_launches", str(architecture), models],
        cwd=ROOT,
        env={name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"},
        capture_output=True,
        text=True,
    )
    assert process.returncode == 0, process.stderr
    report = json.loads(process.stdout.splitlines()[-1])
    kernels = report["kernels"]
    assert [kernel for kernel in kernels if does_not_fit(kernel, architecture)] == []
    assert does_not_fit(report["planted"], architecture)
    assert report["recompiled"] == [], "Other batch lengths must reuse the same kernels."
    for kernel in kernels:
        if kernel["name"] in STREAMING and kernel["has_loop"]:  # A shallow product takes one step.
            assert kernel["copies_ahead"] and not kernel["loops_load_16_bits"], kernel
    return report


@pytest.mark.parametrize(
    "architecture",
    [90, *(pytest.param(other, marks=pytest.mark.slow) for other in (80, 100))],
)
@pytest.mark.long
def test_the_kernels_fit(architecture):
    report = compile_and_check(architecture, "qwen3")
    kernels = report["kernels"]
    assert sorted({kernel["name"] for kernel in kernels}) == report["launched"]
    # Only sinks and biases, which these models lack, may be read an element at a time.
    for kernel in kernels:
        if kernel["name"] in STREAMING | GROUPED:
            assert kernel["copies_ahead"] and not kernel["loads_16_bits"], kernel


# The names have no numbers, so that `-k 90` selects only the quick case.
@pytest.mark.slow
@pytest.mark.parametrize("architecture", SHARED_BYTES, ids=["ampere", "hopper", "blackwell"])
def test_the_kernels_fit_at_other_families_shapes(architecture):
    compile_and_check(architecture, "others")
