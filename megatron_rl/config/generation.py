"""The settings of prompts, sampling, rewards and evaluation."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from megatron_rl.config.settings import (
    BUBBLEWRAP,
    Requirement,
    Section,
    bad_set_names,
    choice,
    encoding,
    fraction,
    json_object,
    non_negative,
    path,
    positive,
    positive_int,
    sandbox,
    setting,
    switch,
    text,
    top_k_count,
    url,
    wait,
    weight,
)
from megatron_rl.errors import InputError
from megatron_rl.rows.prompt_template import PromptTemplate

ARITHMETIC = "builtin:arithmetic"
CURRICULUM = ("curriculum_min_reward", "curriculum_max_reward", "curriculum_retry_epochs")


@dataclass(frozen=True)
class DataConfig(Section):
    """Data"""

    prompt_data: tuple[str, ...] = setting(
        (),
        text,
        "files, folders, globs, hf:NAME[@REVISION][:CONFIG][@SPLIT], or builtin:arithmetic",
        metavar="PATH",
        many=True,
    )
    input_key: str | None = setting(None, text, "the prompt's column; default: detected")
    label_key: str | None = setting(None, text, "the label's column; default: detected")
    response_key: str | None = setting(
        None, text, "the column of a demonstration's answer; default: detected"
    )
    multimodal_keys: Mapping[str, Any] | None = setting(
        None, json_object, 'the images\' column or columns: {"image": "photo"}', metavar="JSON"
    )
    data_encoding: str | None = setting(
        None, encoding, "of the text files, such as gbk; default: detected", metavar="NAME"
    )
    prompt_template: str | None = setting(
        None, text, "builds the prompt from columns: 'Reach {target} with {nums}'", metavar="TEXT"
    )
    continue_final_message: bool = switch(
        False, "a prompt's final assistant turn starts the response, and is not dropped"
    )
    chat_template: str | None = setting(
        None, path, "a Jinja template in place of the model's; exports get it too", metavar="FILE"
    )
    apply_chat_template: bool = switch(True, "render prompts with the model's template")
    apply_chat_template_kwargs: Mapping[str, Any] | None = setting(
        None, json_object, "passed to the template", metavar="JSON"
    )
    system_prompt: str | None = setting(None, str, "for prompts that have none", metavar="TEXT")
    rollout_shuffle: bool = switch(True, "shuffle the prompts anew in each epoch")
    rollout_max_prompt_len: int | None = setting(
        None, positive_int, "longer prompts are counted and left out"
    )
    curriculum_min_reward: float | None = setting(
        None, weight, "pass over a prompt whose latest group had no higher mean"
    )
    curriculum_max_reward: float | None = setting(
        None, weight, "pass over a prompt whose latest group had no lower mean"
    )
    curriculum_retry_epochs: int = setting(4, positive_int, "every so many epochs draw all prompts")

    @property
    def curriculum_bounds(self) -> tuple[float, float]:
        least, most = self.curriculum_min_reward, self.curriculum_max_reward
        return -math.inf if least is None else least, math.inf if most is None else most

    @property
    def has_curriculum(self) -> bool:
        return any(map(math.isfinite, self.curriculum_bounds))

    @property
    def keys(self) -> tuple[str | None, str | None]:
        return self.input_key, self.label_key

    @property
    def image_keys(self) -> tuple[str, ...] | None:
        """None leaves the column to be detected, and no names read none."""
        if (names := (self.multimodal_keys or {}).get("image")) is None:
            return None
        return tuple(names) if isinstance(names, list) else (names,)

    def conflicts(self) -> Iterator[str]:
        for kind in sorted((self.multimodal_keys or {}).keys() - {"image"}):
            yield f"--multimodal-keys has {kind!r}, and takes only 'image': no video or audio"
        if not all(isinstance(name, str) for name in self.image_keys or ()):
            yield "--multimodal-keys must give 'image' a column's name, or a list of them"
        if self.curriculum_bounds[0] >= self.curriculum_bounds[1]:
            yield "--curriculum-min-reward must be below --curriculum-max-reward"
        if self.prompt_template:
            try:
                PromptTemplate(self.prompt_template)
            except InputError as malformed:
                yield str(malformed)
            if self.input_key:
                yield "give --input-key or --prompt-template, not both"

    def requirements(self) -> dict[str, Requirement]:
        names = ["system_prompt", "chat_template", "continue_final_message"]
        template = (self.apply_chat_template, "the chat template, which is turned off")
        bound = (self.has_curriculum, "--curriculum-min-reward or --curriculum-max-reward")
        return {
            **dict.fromkeys([*names, "apply_chat_template_kwargs"], template),
            "curriculum_retry_epochs": bound,
        }


@dataclass(frozen=True)
class SamplingConfig(Section):
    """Sampling"""

    rollout_max_response_len: int = setting(512, positive_int, "tokens")
    rl_default_temperature: float = setting(
        1.0, non_negative, "0 is greedy", aliases=("--rollout-temperature",)
    )
    rl_default_top_p: float = setting(0.0, fraction, "0 is off", aliases=("--rollout-top-p",))
    rl_default_top_k: int = setting(-1, top_k_count, "-1 is off", aliases=("--rollout-top-k",))
    rollout_stop: tuple[str, ...] = setting(
        (), text, "strings that end a response, and stay in it", metavar="TEXT", many=True
    )
    inference_dynamic_batching_buffer_size_gb: float | None = setting(
        None, positive, "the most KV cache a rank takes; default: 2, or most of a GPU's free memory"
    )
    inference_dynamic_batching_max_requests: int = setting(
        256, positive_int, "the most sequences that a replica decodes at once"
    )
    decode_graphs: bool = switch(True, "record decode steps and replay them: CUDA graphs on a GPU")


@dataclass(frozen=True)
class RewardConfig(Section):
    """Reward"""

    rm_type: str | None = choice(
        None, ["gsm8k", "math", "exact", "deepscaler", "code", "remote_rm"], "a built-in reward"
    )
    rm_url: str | None = setting(None, url, "where remote_rm posts each sample", metavar="URL")
    code_sandbox: str = setting(
        BUBBLEWRAP, sandbox, "or a SandboxFusion server", metavar="{bubblewrap,URL}"
    )
    code_timeout: int = setting(
        10, positive_int, "seconds of processor time for one input, or for all asserts"
    )
    code_memory_mb: int = setting(1024, positive_int, "for the model's code")
    custom_rm_path: tuple[str, ...] = setting(
        (), path, "FILE.py:NAME or package.module.name; repeatable", metavar="PATH", many=True
    )
    reward_model: str | None = setting(
        None, path, "a sequence classifier that scores the conversation", metavar="NAME_OR_DIR"
    )
    rm_weights: tuple[float, ...] = setting(
        (), weight, "one a reward: --rm-type's first, --reward-model's last", many=True
    )
    failure_reward: float | None = setting(
        None, weight, "for a failed sample; default: the lower of 0 and its group's lowest reward"
    )
    rm_dialect: str | None = choice(None, ["trl", "verl", "slime", "swift"], "default: detected")
    rm_kwargs: Mapping[str, Any] | None = setting(
        None, json_object, "for a factory, class or function; by name for several", metavar="JSON"
    )
    reward_key: str | None = setting(
        None, text, "where a function's dict has its reward; default: score, or reward"
    )
    rm_completions_as_messages: bool = switch(
        False, "give TRL's functions messages even where the row's prompt is text"
    )
    rollout_skip_special_tokens: bool | None = switch(
        None, "leave them out of the text that functions get; default: as their own trainer does"
    )
    rm_concurrency: int = setting(64, positive_int, "async calls or sandboxes at once, on a rank")
    rm_timeout: float = setting(60, wait, "seconds for one call of a function")
    rm_workers: int = setting(1, positive_int, "processes for each function, on each rank")

    @property
    def count(self) -> int:
        """The number of rewards given, without an environment's or an agent's own."""
        return bool(self.rm_type) + len(self.custom_rm_path) + bool(self.reward_model)

    def missing(self, *, episodes_may_score: bool) -> Iterator[str]:
        """Yields what a run that scores samples still has to be told."""
        if not (self.count or episodes_may_score):
            yield (
                "choose the reward with --rm-type gsm8k, math or exact, or with --custom-rm-path "
                "or --reward-model"
            )
        if self.rm_type == "remote_rm" and not self.rm_url:
            yield "--rm-type remote_rm needs --rm-url"
        if self.rm_weights and len(self.rm_weights) != self.count:
            yield f"--rm-weights has {len(self.rm_weights)} values, for {self.count} rewards"

    def requirements(self) -> dict[str, Requirement]:
        function = (self.custom_rm_path, "--custom-rm-path")
        return {
            **dict.fromkeys(["rm_dialect", "rm_kwargs", "rm_completions_as_messages"], function),
            **dict.fromkeys(
                ["code_sandbox", "code_timeout", "code_memory_mb"],
                (self.rm_type == "code", "--rm-type code"),
            ),
            # slime's own functions read it from `args`.
            "rm_url": (self.rm_type == "remote_rm" or self.custom_rm_path, "--rm-type remote_rm"),
        }

    def idle(self) -> dict[str, str]:
        if self.custom_rm_path or self.rm_type == "remote_rm":
            return {}
        unused = ["rm_concurrency", "reward_key", "rollout_skip_special_tokens"]
        why = "no reward is a function" if self.reward_model else "the reward is a built-in grader"
        idle = dict.fromkeys(unused, why)
        if self.rm_type not in ("math", "deepscaler"):
            idle |= dict.fromkeys(["rm_timeout", "rm_workers"], "this reward needs no worker")
        if self.rm_type == "code":
            del idle["rm_concurrency"]
            idle["rm_timeout"] = "the model's code has --code-timeout"
        return idle


@dataclass(frozen=True)
class EvalConfig(Section):
    """Evaluation"""

    eval_prompt_data: tuple[tuple[str, str], ...] = setting(
        (), text, "a held-out set; repeatable", metavar=("NAME", "PATH"), many=True
    )
    eval_interval: int | None = setting(None, positive_int, "steps; the last is always evaluated")
    rl_prompts_per_eval: int | None = setting(
        None, positive_int, "evaluate only each set's first prompts; default: all"
    )
    n_samples_per_eval_prompt: int = setting(1, positive_int, "the n of mean@n")
    eval_temperature: float | None = setting(None, non_negative, "default: training's")
    eval_top_p: float | None = setting(None, fraction, "default: training's")
    eval_top_k: int | None = setting(None, top_k_count, "default: training's")
    eval_max_response_len: int | None = setting(None, positive_int, "default: training's")
    skip_eval_before_train: bool = switch(False, "no evaluation at step 0")
    save_scores: str | None = setting(
        None, path, "eval writes each row with its mean_reward; {name} is its set's", metavar="FILE"
    )

    def conflicts(self) -> Iterator[str]:
        yield from bad_set_names("--eval-prompt-data", self.eval_prompt_data)

    def idle(self) -> dict[str, str]:
        if not self.eval_prompt_data:
            return dict.fromkeys(self.names(), "there is no --eval-prompt-data")
        return {"rl_prompts_per_eval": "--save-scores takes every row"} if self.save_scores else {}

    @property
    def most_prompts(self) -> int | None:
        return None if self.save_scores else self.rl_prompts_per_eval
