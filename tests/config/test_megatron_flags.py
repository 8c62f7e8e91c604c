"""The tables of Megatron-LM's flags, against the installed megatron-core."""

import argparse
from dataclasses import fields
from importlib.util import find_spec

import pytest

from megatron_rl.config import Config
from megatron_rl.config.peer_flags import COMPANIONS, ONLY_IN_SLIME, PASS_THROUGH, PEER_FLAGS
from megatron_rl.config.settings import flag_name
from tests.support.backend import open_backend
from tests.support.ranks import on_ranks

pytestmark = pytest.mark.megatron


def field_names():
    from megatron.core.distributed import DistributedDataParallelConfig
    from megatron.core.optimizer import OptimizerConfig
    from megatron.core.transformer import TransformerConfig

    kinds = {"transformer": TransformerConfig, "optimizer": OptimizerConfig}
    kinds["ddp"] = DistributedDataParallelConfig
    return {target: {item.name for item in fields(kind)} for target, kind in kinds.items()}


def test_every_pass_through_flag_has_its_field():
    known = on_ranks(1, field_names)
    for name, entry in PASS_THROUGH.items():
        assert all(entry.field in known[target] for target in entry.targets), name


def live_settings(folder, flags):
    with open_backend(folder, *flags) as (backend, _):
        ddp, optimizer = backend.trainer.wrapped[0].ddp_config, backend.trainer.optimizer.config
        return ddp.bucket_size, ddp.grad_reduce_in_fp32, optimizer.apply_wd_to_qk_layernorm


def test_flags_reach_the_live_objects(tiny):
    flags = ["--overlap-grad-reduce", "--ddp-bucket-size=777", "--apply-wd-to-qk-layernorm"]
    flags += ["--bf16", "--grad-reduce-in-bf16"]
    assert on_ranks(1, live_settings, tiny("qwen3"), flags) == (777, False, True)
    assert on_ranks(1, live_settings, tiny("qwen3"), ["--bf16"]) == (None, True, False)


def megatron_lm_switches():
    """Each of Megatron-LM's flags, and whether it is a switch. Old wheels lack the parser."""
    if find_spec("megatron.training") is None:
        return None
    from megatron.training.arguments import add_megatron_arguments

    parser = argparse.ArgumentParser()
    add_megatron_arguments(parser)
    return {name: action.nargs == 0 for action in parser._actions for name in action.option_strings}


def test_spellings_are_megatron_lms():
    theirs = on_ranks(1, megatron_lm_switches)
    if theirs is None:
        pytest.skip("this megatron-core does not ship megatron.training")
    others = ONLY_IN_SLIME | COMPANIONS
    ours = {name: row.parse for name, row in PEER_FLAGS.items() if name not in others}
    for section in (Config().layout, Config().optimizer):
        ours |= {item.name: item.metadata["flag"].parse for item in fields(section)}
    for name in ours:
        assert theirs.get(flag_name(name)) == (ours[name] is None), name
