"""Each family samples our engine's tokens in vLLM, or is refused."""

import pytest

from tests.support.tiny import FAMILIES, MIXTURES
from tests.vllm.runs import RUN, assert_same_samples, native_runs, with_vllm

pytestmark = [pytest.mark.vllm, pytest.mark.slow]


def fit_for_its_kernels(family):
    sizes = {"hidden_size": 64}
    if family in MIXTURES:
        has_own = "moe_intermediate_size" in FAMILIES[family]
        sizes["moe_intermediate_size" if has_own else "intermediate_size"] = 32
    return sizes


@pytest.mark.parametrize("family", FAMILIES)
def test_a_family(family, tiny, prompt_file, tmp_path_factory, tmp_path):
    model = tiny(family, **fit_for_its_kernels(family))
    flags = ["--hf-checkpoint", model, "--prompt-data", prompt_file, *RUN, "--train-iters=2"]
    with_vllm(tmp_path, *flags)
    assert_same_samples(native_runs(tmp_path_factory)(*flags), tmp_path, 2)
