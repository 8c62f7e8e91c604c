"""Says what an unknown flag is: a typing error, or a peer's flag that has no place here."""

from collections.abc import Collection
from difflib import SequenceMatcher
from functools import cache
from importlib.resources import files

from megatron_rl.util.text import excerpt

_PEERS = {"Megatron-LM": "megatron_lm_flags.txt", "slime": "slime_flags.txt"}
_ANY_EPISODE = "write it as --tools, an --environment or a --custom-agent-function-path"
# What to do about a peer's flag, where removing it is not all.
_MENDS = {
    "--langrl-env-config": "name its prompts with --prompt-data, and its reward with --rm-type or "
    "--custom-rm-path",
    "--custom-generate-function-path": _ANY_EPISODE,
    "--rollout-function-path": _ANY_EPISODE,
    "--dynamic-sampling-filter-path": "--dynamic-sampling-max-rounds replaces groups of equal "
    "rewards",
    "--disable-grpo-std-normalization": "use --advantage-estimator dr_grpo",
    "--dump-details": "record rollouts with --save-debug-rollout-data",
    "--eval-config": "name each set with --eval-prompt-data NAME PATH",
    "--fp16": "use --bf16",
    "--group-rm": "remove it, as a function with a `samples` parameter gets a group",
    "--offload-train": "use --rl-offload-optimizer-during-inference",
    "--rollout-seed": "--seed keys the prompts' order and the sampling",
    "--wandb-entity": "set WANDB_ENTITY",
    "--wandb-team": "set WANDB_ENTITY",
    "--wandb-key": "set WANDB_API_KEY",
    "--wandb-mode": "set WANDB_MODE",
}


def explain_unknown(name: str, known: Collection[str]) -> tuple[str, str | None]:
    """Returns the problem, and the flag that was probably meant."""
    if name.startswith("--sglang-"):
        return f"{excerpt(name)} is for SGLang, which does not run here; remove it", None
    for peer, listing in _PEERS.items():
        if name[2:] in _listed(listing):
            mend = _MENDS.get(name, "remove it")
            return f"{name} is a {peer} flag that megatron_rl does not support; {mend}", None
    meant = _nearest(name, known)
    return f"unknown flag {excerpt(name)}" + (f"; did you mean {meant}?" if meant else ""), meant


def _nearest(name: str, known: Collection[str]) -> str | None:
    """A likely slip is a letter or two, or one inner word of a long name left out."""
    typed = name.lstrip("-").replace("_", "-").lower()
    allowed = 1 if len(typed) < 4 else 2 if len(typed) < 12 else 3
    near = (flag for flag in known if abs(len(flag[2:]) - len(typed)) <= allowed)
    letters, nearest = min(((_letters_apart(typed, f[2:]), f) for f in near), default=(0, None))
    if nearest and letters <= allowed and nearest.startswith("--no-") == typed.startswith("no-"):
        return nearest
    fuller = [flag for flag in known if _lacks_one_word(typed, flag[2:])]
    return fuller[0] if len(fuller) == 1 else None


def _letters_apart(first: str, second: str) -> int:
    """Counts the letters that only one of the two has. A wrong letter counts twice."""
    shared = sum(block.size for block in SequenceMatcher(None, first, second).get_matching_blocks())
    return len(first) + len(second) - 2 * shared


def _lacks_one_word(typed: str, name: str) -> bool:
    words = name.split("-")
    shorter = ("-".join(words[:n] + words[n + 1 :]) for n in range(1, len(words) - 1))
    return len(words) > 3 and typed in shorter


@cache
def _listed(listing: str) -> set[str]:
    lines = files(__package__).joinpath(listing).read_text().splitlines()
    return {name for line in lines if not line.startswith("#") for name in line.split()}
