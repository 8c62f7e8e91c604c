"""The pretend GPU refuses what CUDA would, and allows what CUDA would."""

import atexit
import copy
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import numpy as np
import pytest
import torch
import torch.distributed as dist

from megatron_rl.runtime.job import _unregistered_group
from tests.support.paths import ROOT
from tests.support.processes import run
from tests.support.ranks import launch, on_ranks

MIXED, CAPTURING = "Expected all tensors to be on the same device", "when stream is capturing"
KEPT = []


def captured(function):
    graph = torch.cuda.CUDAGraph()
    with torch.inference_mode(), torch.cuda.graph(graph):
        result = function()
    return graph, result


class HostTensorInBackward(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x * 2

    @staticmethod
    def backward(ctx, grad):
        return grad * torch.ones(grad.shape)


def join_nccl():
    dist.init_process_group("nccl", store=dist.HashStore(), rank=0, world_size=1)


def change_in_flight(card, host):
    pinned = host.pin_memory()
    pinned.to("cuda", non_blocking=True)
    pinned.add_(1)
    torch.cuda.synchronize()


def wait_for_an_earlier_event(card, host):
    event = torch.cuda.current_stream().record_event()
    arriving = card.to("cpu", non_blocking=True)
    event.synchronize()
    arriving.tolist()


def forget_set_device_in_a_thread(card, host):
    torch.cuda.set_device(1)
    with ThreadPoolExecutor() as pool:
        torch.ones(2, device="cuda") + pool.submit(torch.ones, 2, device="cuda").result()


def launch_triton(card, host):
    from megatron_rl.ops.triton import rowwise

    rowwise.rms_norm(card, host[0], 1e-6)


def bridge_a_host_tensor(card, host):
    group = _unregistered_group(dist.HashStore(), 0, 1, "nccl", timedelta(minutes=1))
    group.allreduce([card]).wait()
    group.allreduce([host]).wait()


def flash(query, offsets_dtype=torch.int32, longest=4):
    offsets = torch.tensor([0, 4], dtype=offsets_dtype, device="cuda")
    torch.ops.aten._flash_attention_forward(
        query, query, query, offsets, offsets, longest, longest, 0.0, True, False
    )


def keep_a_graph_with_a_collective(card):
    join_nccl()
    KEPT.append(captured(lambda: dist.all_reduce(card))[0])


# Each takes a tensor on the card and one on the host.
FAULTS = {
    "sum": (lambda c, h: c + h, MIXED),
    "product": (lambda c, h: c @ h.t(), MIXED),
    "cat": (lambda c, h: torch.cat([c, h]), MIXED),
    "arange": (lambda c, h: c * torch.arange(16), MIXED),
    "host_indexed_by_card": (lambda c, h: h[c[0].long()], MIXED),
    "host_scalar_written": (lambda c, h: h.sum().add_(c.sum()), MIXED),
    "backward": (
        lambda c, h: HostTensorInBackward.apply(c.requires_grad_()).sum().backward(),
        MIXED,
    ),
    "thread": (forget_set_device_in_a_thread, "cuda:1 and cuda:0"),
    "numpy": (lambda c, h: c.numpy(), "can't convert cuda:0"),
    "asarray": (lambda c, h: np.asarray(c), "can't convert cuda:0"),
    "item": (lambda c, h: captured(lambda: c.sum().item()), CAPTURING),
    "tolist": (lambda c, h: captured(c.tolist), CAPTURING),
    "truth": (lambda c, h: captured(lambda: bool(c.any())), CAPTURING),
    "to_host": (lambda c, h: captured(c.cpu), CAPTURING),
    "from_host": (lambda c, h: captured(lambda: torch.tensor([1.0], device="cuda")), CAPTURING),
    "mask": (lambda c, h: captured(lambda: c[c > 0]), CAPTURING),
    "list_index": (lambda c, h: captured(lambda: c[[0, 1]]), CAPTURING),
    "triton": (launch_triton, "cannot be accessed from Triton"),
    "nccl": (lambda c, h: (join_nccl(), dist.all_reduce(h)), "No backend type associated"),
    "nccl_bridge": (bridge_a_host_tensor, "No backend type associated"),
    "pin": (lambda c, h: c.pin_memory(), "only dense CPU tensors can be pinned"),
    "change_in_flight": (change_in_flight, "changed while its copy"),
    "early_read": (lambda c, h: c.to("cpu", non_blocking=True)[0, 0].item(), "before its copy"),
    "earlier_event": (wait_for_an_earlier_event, "before its copy"),
    "signature": (lambda c, h: torch.cuda.mem_get_info(0, 1), "too many positional arguments"),
    "flash_dtype": (lambda c, h: flash(c[:, None]), "only support fp16 and bf16"),
    "flash_strides": (lambda c, h: flash(c.bfloat16()[:, None, ::2]), "contiguous last dimension"),
    "flash_offsets": (lambda c, h: flash(c.bfloat16()[:, None], torch.int64), "dtype int32"),
    "flash_longest": (lambda c, h: flash(c.bfloat16()[:, None], longest=3), "max_seqlen"),
}


def commit_fault(name):
    fault, message = FAULTS[name]
    with pytest.raises((RuntimeError, TypeError, ValueError), match=message):
        fault(torch.ones(4, 16, device="cuda"), torch.ones(4, 16))


@pytest.mark.parametrize("name", FAULTS)
def test_a_fault_is_refused(name):
    on_ranks(1, commit_fault, name, device="pretend")


def fill_by_mask_in_a_graph(card):
    graph, _ = captured(lambda: card.__setitem__(card > 1, 0.0))
    graph.replay()
    return card


def there_and_back(card):
    return card.to("cpu", non_blocking=True).to("cuda", non_blocking=True)


def in_a_thread(card):
    results = []
    thread = threading.Thread(target=lambda: results.append(card + card))
    thread.start()
    thread.join()
    return results[0]


def under_a_default_device(card):
    with torch.device("cuda"):
        return card + torch.ones(2)


def gradient_through_the_host(card):
    (card.requires_grad_().cpu() * torch.tensor([3.0, 4.0])).sum().backward()
    return card.grad


# Each takes [1, 2] on the card, and leaves its result there.
LEGAL = {
    "host_scalar": (lambda card: card + torch.tensor(2.0), [3, 4]),
    "host_index": (lambda card: card[torch.tensor([1])], [2]),
    "fill_by_mask": (fill_by_mask_in_a_graph, [1, 0]),
    "there_and_back": (there_and_back, [1, 2]),
    "thread": (in_a_thread, [2, 4]),
    "default_device": (under_a_default_device, [2, 3]),
    "deepcopy": (copy.deepcopy, [1, 2]),
    "gradient": (gradient_through_the_host, [3, 4]),
}


def make_legal_call(name):
    result = LEGAL[name][0](torch.tensor([1.0, 2.0], device="cuda"))
    return str(result.device), result.tolist()


@pytest.mark.parametrize("name", LEGAL)
def test_a_legal_call_passes(name):
    assert on_ranks(1, make_legal_call, name, device="pretend") == ("cuda:0", LEGAL[name][1])


def capture_and_replay():
    total, weight = torch.zeros(1, device="cuda"), torch.ones(1, device="cuda")
    graph, doubled = captured(lambda: total.add_(weight) * 2)
    assert total.item() == 0 and doubled.isnan().item()
    weight.fill_(3)
    graph.replay()
    assert (total.item(), doubled.item()) == (3, 6)
    weight.data = torch.zeros(1, device="cuda")
    graph.replay()
    assert total.item() == 6
    graph.reset()
    with pytest.raises(RuntimeError, match="without a preceding successful capture"):
        graph.replay()


def test_a_graph_computes_only_at_a_replay_and_on_the_memory_that_it_captured():
    on_ranks(1, capture_and_replay, device="pretend")


def shut_down_beside_a_graph():
    keep_a_graph_with_a_collective(torch.ones(2, device="cuda"))
    dist.destroy_process_group(dist.new_group())  # The graph has nothing of this one's.
    with pytest.raises(RuntimeError, match="NCCL would hang"):
        dist.destroy_process_group()
    KEPT[0].reset()
    dist.destroy_process_group()


def test_a_group_cannot_shut_down_while_a_graph_holds_its_collective():
    on_ranks(1, shut_down_beside_a_graph, device="pretend")


def exit_beside_a_graph(resets):
    keep_a_graph_with_a_collective(torch.ones(2, device="cuda"))
    if resets:
        atexit.register(KEPT[0].reset)


@pytest.mark.parametrize("resets", [False, True])
def test_a_rank_fails_if_such_a_graph_outlives_its_exit_handlers(resets):
    outcome = launch(1, exit_beside_a_graph, resets, device="pretend")
    assert outcome.statuses == [0 if resets else 1]
    assert ("NCCL would hang at exit" in outcome.output) != resets


@pytest.mark.slow
def test_a_command_runs_on_it():
    command = [sys.executable, "-m", "tests.support.pretend_gpu", "megatron_rl", "doctor"]
    done = run(*command, cwd=ROOT, env=None)
    assert done.returncode == 0 and "8 x Pretend H100" in done.stdout, done.stderr
