"""Every family in every layout, against transformers in one process."""

import pytest

from tests.support import reference
from tests.support.backend import EVERY_LAYOUT
from tests.support.parity import CHECKS, observed, responses
from tests.support.runs import read_weights
from tests.support.tiny import FAMILIES

pytestmark = pytest.mark.megatron


@pytest.mark.parametrize("layout", EVERY_LAYOUT)
@pytest.mark.parametrize("family", FAMILIES)
class TestFamilyInLayout:
    @pytest.mark.parametrize("check", CHECKS)
    def test_agrees_with_transformers(self, tiny, family, layout, check, device):
        check(observed(tiny(family), layout, device), reference.load(tiny(family)))

    def test_samples_do_not_depend_on_layout_or_batch(self, tiny, family, layout, device):
        seen = observed(tiny(family), layout, device)
        sampled = responses(seen["sampled"])
        assert sampled == responses(observed(tiny(family), "one", "cpu")["sampled"])
        assert responses(seen["alone"]) == sampled[7:8]
        assert len(set(sampled)) > 15, "members of a group must draw different streams"

    def test_weights_come_back_to_the_bit(self, tiny, family, layout, device):
        stored = read_weights(tiny(family))
        assert (
            reference.largest_difference(observed(tiny(family), layout, device)["weights"], stored)
            == 0
        )


@pytest.mark.parametrize(("family", "layout"), [("llama", "one"), ("qwen3", "tp2_pp2")])
def test_torch_references_give_the_same(tiny, family, layout):
    seen = observed(tiny(family), layout, "cpu", kernels=False)
    for check in CHECKS:
        check(seen, reference.load(tiny(family)))
    assert responses(seen["sampled"]) == responses(observed(tiny(family), "one", "cpu")["sampled"])


@pytest.mark.parametrize("check", CHECKS)
def test_each_check_notices_swapped_gate_and_up(tiny, check):
    model = reference.load(tiny("llama"))
    mlp = model.model.layers[1].mlp
    mlp.gate_proj.weight, mlp.up_proj.weight = mlp.up_proj.weight, mlp.gate_proj.weight
    with pytest.raises(AssertionError):
        check(observed(tiny("llama"), "one", "cpu"), model)
