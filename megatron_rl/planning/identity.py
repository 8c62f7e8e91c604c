"""What must be the same when a run resumes: its model, its data and its hub names' commits."""

import json
from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any

from megatron_rl.checkpoint.manifest import (
    ADAPTER,
    DEMONSTRATIONS,
    PROCESSOR,
    PROMPTS,
    RENDERING,
    SHUFFLE,
    TASKS,
    TOWER,
    Manifest,
    describe_file,
)
from megatron_rl.checkpoint.store import find_checkpoint
from megatron_rl.config import Config, SavingConfig
from megatron_rl.config.flags import to_settings
from megatron_rl.config.settings import flag_name, names_in
from megatron_rl.data.data_sets import HUB_PREFIX, with_commit
from megatron_rl.errors import InputError
from megatron_rl.models.adapters.files import read_base
from megatron_rl.models.architecture import Architecture
from megatron_rl.models.architecture_flags import as_flags
from megatron_rl.models.hub import find_commit, is_hub_name, split_revision
from megatron_rl.models.layer_specs import Attention, LatentAttention
from megatron_rl.planning.plan import Plan
from megatron_rl.runtime.ranks import Node, Ranks

_INCIDENTAL = ("_name_or_path", "transformers_version", "dtype")
_CODE = ("custom_rm_path", "tools", "environment", "custom_agent_function_path")
# Of the settings of rewards and episodes, these only say how fast the code runs, or may.
_OPERATIONAL = (
    *("rm_concurrency", "rm_timeout", "rm_workers", "episode_workers"),
    *("code_sandbox", "code_timeout", "code_memory_mb"),
    *("tool_timeout", "episode_timeout", "lockstep_episodes"),
)
_KEY = "the commit of "  # In a checkpoint's identity, followed by the name as it was given.


def run_identity(plan: Plan) -> dict[str, Any]:
    """Describes files by their content and not by their paths, since they may move."""
    config, shape = plan.config, {"type": plan.source.config.model_type}
    if config.model.train_backend == "megatron":
        architecture = Architecture.of(plan.source)
        rope = dict(sorted(architecture.rope.parameters.items()))
        shape |= as_flags(architecture) | {"rope": rope, **_unflagged(architecture)}
    else:
        stored = json.loads(plan.source.config.to_json_string(use_diff=False))
        shape |= {name: value for name, value in stored.items() if name not in _INCIDENTAL}
    return {
        "--train-backend": config.model.train_backend,
        **{f"the model's {name}": value for name, value in shape.items()},
        "the tokenizer": plan.codec.fingerprint,
        "the EOS ids": sorted(plan.codec.listed_eos_ids),
        "the precision": "bf16" if config.model.bf16 else "fp32",
        PROMPTS: "none",
        DEMONSTRATIONS: plan.demonstrations.fingerprint if plan.demonstrations else "none",
        RENDERING: 4,
        SHUFFLE: config.data.rollout_shuffle,
        **_prompts(plan),
        "--seed": config.model.seed,
        **({ADAPTER: plan.adapter.description} if plan.adapter else {}),
        **_reference(plan),
        **({TOWER: "trained"} if config.model.train_vision_tower else {}),
        **({PROCESSOR: dict(own)} if (own := config.model.processor_kwargs) else {}),
    }


def _prompts(plan: Plan) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for name, task in plan.tasks.items():
        if task.prompts:
            found[_in_task(PROMPTS, name)] = task.prompts.fingerprint
            found[_in_task(SHUFFLE, name)] = task.config.data.rollout_shuffle
    if plan.config.tasks:
        shares = plan.shares
        found[TASKS] = ", ".join(f"{name} {shares.share(name)}" for name in shares.names)
    return found


def _in_task(key: str, task: str) -> str:
    return f"{key} in the task {task}" if task else key


def sample_identity(config: Config) -> dict[str, Any]:
    """What a saved sample rests on. A run that differs in any of it generates that one anew."""
    return {
        _in_task(key, task): value
        for task, own in config.by_task.items()
        for key, value in _sample_identity(own).items()
    }


def _sample_identity(config: Config) -> dict[str, Any]:
    names = [*names_in(config.reward, config.episodes), "grpo_group_size"]
    names = [name for name in (*names, "use_rollout_routing_replay") if name not in _OPERATIONAL]
    given = to_settings(config)  # With their secrets masked.
    identity = {flag_name(name): given.get(flag_name(name)[2:]) for name in names}
    identity |= {flag_name(name): list(map(_code, config.paths(name))) for name in _CODE}
    listed = {"listed for the loss": config.top_tokens} if config.top_tokens else {}
    sampling = asdict(config.train_sampling) | listed
    return json.loads(json.dumps(identity | {"the sampling": sampling}))


def _code(path: str) -> str:
    """A file may move, and may be edited where it is, so it counts by its content."""
    file, _, name = path.rpartition(":")
    return f"{describe_file(Path(file))['xxh3_128']}:{name}" if Path(file).is_file() else str(path)


def _reference(plan: Plan) -> dict[str, str]:
    """Every start builds the KL reference anew, from the adapter that its flags name."""
    if not (plan.adapter and plan.spec.reference_shares_base):
        return {}
    return {
        "the KL reference, which is the adapter that the run started from": plan.adapter.fingerprint
    }


def _unflagged(model: Architecture) -> dict[str, Any]:
    """Returns what changes the model's results, but neither a checked flag nor a tensor's shape."""
    latent, attention = model.part(LatentAttention), model.part(Attention)
    # Earlier checkpoints have none of these keys, and no model that needs one.
    scale = {"attention's scale": attention.scale} if attention and attention.scale else {}
    local = {"local rope": dict(model.local_rope.parameters)} if model.local_rope else {}
    cap = {"cap on the logits": model.logit_cap} if model.logit_cap else {}
    return {
        **scale,
        **local,
        **cap,
        "windows": model.windows,
        "rotated dimensions": [getattr(layer.mixer, "rope_dim", 0) for layer in model.layer_specs],
        "rope_interleave": latent and latent.interleaved,
        "swiglu_limit": model.experts and model.experts.clamp,
    }


def with_commits(config: Config, ranks: Ranks) -> tuple[Config, dict[str, str]]:
    """Collective. Returns the config with `NAME@COMMIT`s, and what its checkpoints must record.

    Each hub name is tied to one commit, so that all nodes and every resume get the same files.
    """
    names, tasks, identity = Node(ranks, tuple(range(ranks.size))).once(partial(_pin, config))
    return config.changed(**names).changed_by_task(tasks), identity


def _pin(config: Config) -> tuple[dict[str, Any], dict[str, dict[str, Any]], dict[str, str]]:
    """Returns the run's settings to replace, each task's, and the commits."""
    commits, spec = _recorded(config.saving), config.spec
    models = ["hf_checkpoint", *["ref_load", "opd_teacher_load", "critic_load"] * spec.trains]
    names = _pinned(config, models, ["expert_data", "eval_expert_data"], commits)
    in_tasks = (
        (["reward_model"], ["prompt_data", "eval_prompt_data"]) if spec.generates else ([], [])
    )
    tasks = {task: _pinned(own, *in_tasks, commits) for task, own in config.by_task.items()}
    return names, tasks, commits


def _pinned(
    config: Config, models: list[str], data: list[str], commits: dict[str, str]
) -> dict[str, Any]:
    names = {}
    for setting in models:
        if (name := config.get(setting)) and is_hub_name(name):
            try:
                commit = _commit(commits, name, partial(find_commit, _as_adapted(name, config)))
            except InputError as error:
                cause = str(error).removeprefix("--hf-checkpoint")
                raise InputError(flag_name(setting) + cause) from None
            names[setting] = f"{split_revision(name)[0]}@{commit}"
    return names | {setting: _pin_data(config.get(setting), commits) for setting in data}


def _commit(commits: dict[str, str], name: str, find: Callable[[], str]) -> str:
    """`find` asks the hub, and is called only for a name that is new to the run."""
    if _KEY + name not in commits:
        commits[_KEY + name] = find()
    return commits[_KEY + name]


def _as_adapted(name: str, config: Config) -> str:
    """As in PEFT, an adapter's base is at the revision that the adapter names."""
    path = config.adapter.lora_adapter_path
    base, revision = read_base(Path(path)) if path else (None, None)
    return f"{name}@{revision}" if revision and base == name == config.model.hf_checkpoint else name


def _pin_data(value: Any, commits: dict[str, str]) -> Any:
    """Takes a source, several, or pairs of a name and a source. The whole source is recorded."""
    if isinstance(value, tuple):
        return tuple(_pin_data(item, commits) for item in value)
    if value and value.startswith(HUB_PREFIX):
        return _commit(commits, value, partial(with_commit, value))
    return value


def _recorded(saving: SavingConfig) -> dict[str, str]:
    """What is wrong with a checkpoint is said later, when it is opened."""
    for source in filter(None, (saving.save, saving.load)):
        for step in (None, saving.ckpt_step):
            with suppress(InputError):
                if folder := find_checkpoint(Path(source), step):
                    identity = Manifest.read(folder).identity
                    return {key: value for key, value in identity.items() if key.startswith(_KEY)}
    return {}
