"""What a page takes for granted. These run in the page's own Python process."""

import shutil

import torch

from megatron_rl import cli
from tests.support.ranks import free_port
from tests.support.stand_ins import MODELS, save_reward_model


def two_runs():
    """The README's run on one rank, and a copy of it."""
    flags = f"--hf-checkpoint {MODELS[0]} --prompt-data train.jsonl --rm-type gsm8k --train-iters 1"
    flags += " --eval-prompt-data gsm8k test.jsonl --save runs/first"
    assert cli.main(["train", *flags.split()]) == 0
    shutil.copytree("runs/first", "runs/second")


def quickstarts_model():
    shutil.copytree(MODELS[1], "runs/quickstart-1/model")


def reward_model():
    save_reward_model("my-reward-model")


def megatrons_groups():
    from megatron.core import parallel_state, tensor_parallel

    address = f"tcp://127.0.0.1:{free_port()}"
    torch.distributed.init_process_group("gloo", address, world_size=1, rank=0)
    parallel_state.initialize_model_parallel()
    tensor_parallel.model_parallel_cuda_manual_seed(0)
    # The page plays episodes, which need a template with a place for tools.
    shutil.copy("examples/calculator/template.jinja", f"{MODELS[0]}/chat_template.jinja")


def population(city: str) -> int:
    """Gives the number of people who live in a city.

    Args:
        city: The city's name.
    """
    return len(city)
