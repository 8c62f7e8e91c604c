import pytest

from megatron_rl.ops.cpu import linear as cpu_linear
from megatron_rl.ops.native import cpu_kernels
from tests.support.ops import BEST_INSTRUCTIONS


@pytest.fixture(scope="module", params=range(BEST_INSTRUCTIONS + 1))
def each_instruction_set(request):
    """The portable code, and each wider version that this processor can run."""
    cpu_kernels().library.use_instruction_set(request.param)
    cpu_linear._ask.cache_clear()
    yield
    cpu_kernels().library.use_instruction_set(BEST_INSTRUCTIONS)
    cpu_linear._ask.cache_clear()
