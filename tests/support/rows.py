"""Rows, through the readers that a run uses."""

import io
import json

import pyarrow as pa
import pyarrow.parquet as pq

from megatron_rl.config import DataConfig, RewardConfig
from megatron_rl.data.demonstrations import read_demonstrations
from megatron_rl.data.prompts import PromptSet
from megatron_rl.models.codec import Codec
from megatron_rl.models.source import ModelSource
from megatron_rl.rewards.suite import RewardSuite
from tests.support.tiny import TEMPLATE, TOKENS


def write_rows(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def parquet(rows):
    content = io.BytesIO()
    pq.write_table(pa.Table.from_pylist(rows), content)
    return content.getvalue()


def turns(*texts):
    return [{"role": ("user", "assistant")[n % 2], "content": t} for n, t in enumerate(texts)]


def codec_for(folder, config, template=None):
    return Codec(
        ModelSource(folder),
        apply_chat_template=config.apply_chat_template,
        template_kwargs=config.apply_chat_template_kwargs,
        chat_template=template,
        continues_final_message=config.continue_final_message,
    )


def load_prompts(tiny, *sources, template=None, held_out=False, **settings):
    config = DataConfig(**settings)
    codec = codec_for(tiny("llama"), config, template)
    rewards = RewardSuite(RewardConfig(rm_type="gsm8k"), {}, codec)
    limit = codec.source.length_limit
    return PromptSet(list(map(str, sources)), config, codec, rewards, limit, 8, held_out=held_out)


def spelled(prompts):
    return "".join(TOKENS[token] for token in prompts[0].prompt_tokens)


def marked_demonstration(tiny, path, template=None, **settings):
    config = DataConfig(**settings)
    codec = codec_for(tiny("llama"), config, template or TEMPLATE.replace("'A'", "'a'"))
    (sample,) = read_demonstrations(str(path), config, codec, codec.source.length_limit, print)
    return " ".join(map(_marked, sample.samples()))


def _marked(segment):
    pairs = zip(segment.response_tokens, segment.loss_mask, strict=True)
    response = "".join(f"[{TOKENS[t]}]" if kept else TOKENS[t] for t, kept in pairs)
    return "".join(TOKENS[t] for t in segment.prompt_tokens) + response.replace("][", "")
