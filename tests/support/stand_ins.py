"""What lets the manual's examples run as they are written, in seconds and offline.

`furnish` puts tiny models in a folder under the hub's names, where a folder wins over the hub.
`scale_down` makes a process's runs short. In a Python of your own, such as a notebook's kernel,
start in a furnished folder, with the repository on the path, and run `PREAMBLE` first.
"""

import ast
import json
import zlib
from dataclasses import astuple

import huggingface_hub.constants
import torch
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForSequenceClassification,
    AutoTokenizer,
)

import megatron_rl
from megatron_rl import cli
from megatron_rl.config.flags import parse_flags, to_settings
from megatron_rl.rewards.graders import GRADERS, Grader
from tests.support import talkers
from tests.support.paths import ROOT
from tests.support.published import CONFIGS, write_config
from tests.support.tiny import SHAPE, save_byte_tokenizer

PREAMBLE = "from tests.support.stand_ins import scale_down; scale_down()"
MODELS = ("HuggingFaceTB/SmolLM2-135M-Instruct", "HuggingFaceTB/SmolLM2-360M-Instruct")
# A larger setting is lowered to this. A smaller one stays, so an example may name steps up to 4.
CEILINGS = {
    "train_iters": 4,
    "lr_warmup_iters": 1,
    "grpo_prompts_per_step": 2,
    "grpo_group_size": 4,
    "global_batch_size": 2,
    "rollout_max_response_len": 8,
    "eval_max_response_len": 8,
    "overlong_buffer_len": 4,
}
# As SmolLM2's own, it has no place for tools.
_TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
# As SmolLM2-135M, it takes TP 1 or 3.
_SHAPE = SHAPE | {"num_attention_heads": 3, "num_key_value_heads": 3, "intermediate_size": 96}
_SHAPE |= {"vocab_size": 320, "max_position_embeddings": 8192, "eos_token_id": 256}
_ARGUMENTS = {"int": 1, "float": 1.0, "bool": True}


def furnish(folder, blocks=()):
    """Gives a folder the clone's scripts, the models, and GSM8K's two files in miniature.

    The models answer with digits, and also call each tool that the blocks define.
    """
    for name in ("launch", "examples", "tests"):
        (folder / name).symlink_to(ROOT / name)
    for seed, name in enumerate(MODELS):
        _save_policy(folder / name, _tool_calls(blocks), seed)
    for name in CONFIGS.keys() - set(MODELS):  # Without weights, which is enough to plan a run.
        if any("megatron-rl plan" in block.code for block in blocks):
            write_config(_save_tokenizer(folder / name), name)
    for name, numbers in {"train.jsonl": range(8), "test.jsonl": range(8, 10)}.items():
        rows = [{"question": f"{n} + 0?", "answer": f"Add 0.\n#### {n}"} for n in numbers]
        (folder / name).write_text("".join(json.dumps(row) + "\n" for row in rows))


def save_reward_model(folder):
    config = AutoConfig.for_model("llama", **_SHAPE, num_labels=1)
    AutoModelForSequenceClassification.from_config(config).save_pretrained(_save_tokenizer(folder))


def scale_down():
    """Lowers the settings of `megatron_rl.train` and of the command line to the ceilings."""
    huggingface_hub.constants.HF_HUB_OFFLINE = True
    for name, grader in GRADERS.items():
        GRADERS[name] = _Coin(*astuple(grader))
    main, train = cli.main, getattr(megatron_rl, "train", None)

    def small_main(argv):
        if argv[:1] in (["train"], ["eval"]) and "--help" not in argv:
            lowered = _lowered(_settings(argv[1:])).items()
            argv = [*argv, *(f"--{name.replace('_', '-')}={value}" for name, value in lowered)]
        return main(argv)

    def small_train(**settings):
        stored = _settings([f"--config={settings['config']}"] if "config" in settings else [])
        return train(**settings | _lowered(stored | settings))

    cli.main = small_main
    if train:
        megatron_rl.train = small_train


class _Coin(Grader):
    """Still checks the label, but is right half of the time, so that a random model learns."""

    def __call__(self, response, label):
        super().__call__(response, label)
        return float(zlib.crc32(response.encode()) % 2)


def _settings(flags):
    return {key.replace("-", "_"): value for key, value in to_settings(parse_flags(flags)).items()}


def _lowered(settings):
    # A supervised run refuses the settings of rollouts, even at their defaults.
    is_supervised = settings.get("expert_data") and not settings.get("prompt_data")
    return {
        name: ceiling
        for name, ceiling in CEILINGS.items()
        if (settings.get(name) or 0) > ceiling
        and not (is_supervised and name.startswith(("grpo_", "rollout_")))
    }


def _tool_calls(blocks):
    """A tool is known by the `Args:` of its docstring, from which its schema is made."""
    return [
        talkers.hermes(
            node.name,
            **{
                argument.arg: _ARGUMENTS.get(ast.unparse(argument.annotation), "1")
                for argument in node.args.args
                if argument.annotation
            },
        )
        for block in blocks
        if block.language == "python" and "Args:" in block.code
        for node in ast.walk(ast.parse(block.code))
        if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef)
        and "Args:" in (ast.get_docstring(node) or "")
    ]


def _save_tokenizer(folder, added=()):
    return save_byte_tokenizer(folder, _TEMPLATE, ["<|im_end|>", "<|im_start|>"], added)


def _save_policy(folder, calls, seed):
    ids = AutoTokenizer.from_pretrained(_save_tokenizer(folder, calls)).convert_tokens_to_ids
    digits, calls, end = ids(list("1234")), ids(calls), ids("<|im_end|>")
    kinds = torch.full([_SHAPE["vocab_size"]], talkers.OTHER)
    kinds[digits], kinds[calls] = talkers.WORD, talkers.CALL
    followers = {talkers.OTHER: calls + digits, talkers.WORD: [*digits, end], talkers.CALL: [end]}
    torch.manual_seed(seed)
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model("llama", **_SHAPE))
    talkers.set_weights(model, kinds, followers)
    model.save_pretrained(folder)
