"""What the pretend GPU counts."""

import inspect

import torch
import torch.distributed as dist

from tests.support.pretend_gpu import counting
from tests.support.ranks import on_ranks


def count_syncs():
    card, host = torch.ones(3, device="cuda"), torch.ones(3)
    with counting() as counts:
        line = inspect.currentframe().f_lineno
        card.sum().item(), card.tolist(), card.cpu(), card.nonzero()
        host.cuda()
        host.sum().item(), host.pin_memory().cuda(non_blocking=True), card * 2
    card.tolist()
    return line, counts.syncs


def test_syncs_are_counted_by_line():
    line, syncs = on_ranks(1, count_syncs, device="pretend")
    file = "tests/pretend_gpu/test_counts.py"
    assert syncs == {f"{file}:{line + 1}": 4, f"{file}:{line + 2}": 1}


def count_launches():
    from megatron_rl.ops.triton import rowwise

    def step():
        y = rowwise.swiglu(x.t() @ x) + 1
        dist.all_reduce(y)
        return y.view(-1)[:2], torch.empty_like(y), torch.ones(2) * 2

    dist.init_process_group("nccl", store=dist.HashStore(), rank=0, world_size=1)
    x, graph = torch.ones(4, 16, device="cuda"), torch.cuda.CUDAGraph()
    with counting() as eager:
        step()
    with counting() as graphed:
        with torch.cuda.graph(graph):
            step()
        graph.replay()
    graph.reset()
    return eager.launches, graphed.launches


def test_launches_are_counted_by_name_and_a_replay_is_one():
    eager, graphed = on_ranks(1, count_launches, device="pretend")
    assert eager == {"aten.mm": 1, "triton._swiglu": 1, "aten.add": 1, "nccl.allreduce_": 1}
    assert graphed == {"graph.replay": 1}


def double(x):
    return 2 * x


def count_compiled():
    compiled = torch.compile(dynamic=True)(double)
    with counting() as counts:
        results = [compiled(1), compiled(2)]
        with torch.compiler.set_stance("force_eager"):
            results.append(compiled(3))
    return results, counts.compiled


def test_compiled_calls_are_counted_unless_the_stance_forces_eager():
    assert on_ranks(1, count_compiled, device="pretend") == ([2, 4, 6], {"double": 2})
