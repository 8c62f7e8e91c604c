"""The pretend GPU's deterministic mode, rounding and random numbers are like CUDA's."""

import re

import pytest
import torch
from torch.nn import functional

from tests.support.pretend_gpu.determinism import REFUSED
from tests.support.ranks import on_ranks

NO_IMPLEMENTATION = re.escape(
    "does not have a deterministic implementation, but you set "
    "'torch.use_deterministic_algorithms(True"
)


def test_the_table_has_all_that_torch_documents():
    text = torch.use_deterministic_algorithms.__doc__.partition("operations will throw a")[2]
    documented = set(re.findall(r"\* :\w+:`[\w.]*\.(\w+)`", text))
    assert "histc" in documented and documented - set(REFUSED) == set()
    assert all(hasattr(torch.ops.aten, name) for names in REFUSED.values() for name in names)


def differentiate(function, x):
    function(x.clone().requires_grad_()).sum().backward()


def zeros(x):
    return torch.zeros_like(x, dtype=torch.long)


NONDETERMINISTIC = [
    lambda x: x.cumsum(0),
    lambda x: x.clone().cumsum_(0),
    lambda x: x.long().cumsum(0, dtype=torch.float32),
    lambda x: x.histc(),
    lambda x: x.median(0),
    lambda x: x.kthvalue(1),
    lambda x: zeros(x)[0].bincount(x[0]),
    lambda x: x.scatter_reduce(0, zeros(x), x, "prod"),
    lambda x: x.clone().put_(zeros(x), x, accumulate=True),
    lambda x: functional.nll_loss(x[None, :, None], zeros(x)[None, :1]),
    lambda x: differentiate(lambda y: functional.pad(y, (1, 1), "reflect"), x),
    lambda x: differentiate(lambda y: functional.interpolate(y[None], 9, mode="linear"), x),
    lambda x: differentiate(lambda y: functional.embedding_bag(zeros(x), y, mode="max"), x),
]
DETERMINISTIC = [
    lambda x: x.long().cumsum(0),
    lambda x: x.median(),
    lambda x: zeros(x)[0].bincount(),
    lambda x: x.scatter_reduce(0, zeros(x), x, "sum"),
    lambda x: functional.cross_entropy(x, zeros(x)[0]),
    lambda x: differentiate(lambda y: functional.embedding_bag(zeros(x), y, mode="sum"), x),
]


def try_the_operators():
    host, card = torch.ones(4, 4), torch.ones(4, 4, device="cuda")
    for function in NONDETERMINISTIC:
        torch.use_deterministic_algorithms(False)
        function(card)
        torch.use_deterministic_algorithms(True, warn_only=True)
        with pytest.warns(UserWarning, match=NO_IMPLEMENTATION):
            function(card)
        torch.use_deterministic_algorithms(True)
        with pytest.raises(RuntimeError, match=NO_IMPLEMENTATION):
            function(card)
        function(host)
    for function in DETERMINISTIC:
        function(card)


def test_deterministic_mode_refuses_the_nondeterministic_operators_on_the_card_only():
    on_ranks(1, try_the_operators, device="pretend")


def multiply_deterministically():
    torch.use_deterministic_algorithms(True)
    x = torch.ones(2, 2, device="cuda")
    try:
        return functional.linear(x, x).sum().item()
    except RuntimeError as error:
        return str(error)


def test_deterministic_products_need_a_workspace_for_cublas():
    def result(config):
        env = {"CUBLAS_WORKSPACE_CONFIG": config}
        return on_ranks(1, multiply_deterministically, device="pretend", env=env)

    assert result(":4096:8") == 8
    assert "it uses CuBLAS" in result("")


def compare_whole_with_pieces():
    def silu_backward(x):
        x = x.clone().requires_grad_()
        return torch.autograd.grad(functional.silu(x).sum(), x)[0]

    functions = [torch.sigmoid, functional.silu, functional.softplus, functional.logsigmoid]
    functions += [functional.gelu, torch.exp, torch.tanh, silu_backward]
    functions += [lambda x: x.clone().sigmoid_(), lambda x: x.abs() ** 0.3]
    x = torch.linspace(-9, 9, 448, device="cuda")
    for function in functions:
        whole = function(x)
        assert torch.equal(whole, torch.cat([function(piece) for piece in x.split(7)])), function
        torch.testing.assert_close(whole.cpu(), function(x.cpu()))


def test_an_elements_bits_do_not_depend_on_its_place():
    on_ranks(1, compare_whole_with_pieces, device="pretend")


def draw_twice():
    hosts, cards = torch.get_rng_state(), torch.cuda.get_rng_state()
    first, second = torch.rand(3, device="cuda"), torch.rand(3, device="cuda")
    torch.cuda.set_rng_state(cards)
    assert torch.equal(torch.rand(3, device="cuda"), first) and not torch.equal(first, second)
    assert torch.equal(torch.get_rng_state(), hosts)


def test_the_card_has_its_own_generator():
    on_ranks(1, draw_twice, device="pretend")
