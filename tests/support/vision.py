"""Tiny vision models, and what transformers' published classes and processors make of them."""

import io
import json
from copy import deepcopy
from functools import cache
from types import SimpleNamespace

import numpy as np
import PIL.Image
import torch
from transformers import AutoConfig, AutoModelForImageTextToText, AutoProcessor, AutoTokenizer
from transformers.core_model_loading import revert_weight_conversion
from transformers.models.idefics3.image_processing_pil_idefics3 import Idefics3ImageProcessorPil
from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import Qwen2VLImageProcessorPil

from tests.support import talkers
from tests.support.tiny import FAMILIES, SHAPE, save_byte_tokenizer

VISION_FAMILIES = ("smolvlm", "qwen3_vl", "qwen3_5", "qwen3_5_moe")
TOWERS = ("model.visual.", "model.vision_model.", "model.connector.")
QWEN_TOKENS = ("<|image_pad|>", "<|video_pad|>", "<|vision_start|>", "<|vision_end|>")
SMOL_TOKENS = ("<image>", "<fake_token_around_image>", "<global-img>")
SMOL_TOKENS += tuple(f"<row_{row}_col_{column}>" for row in (1, 2) for column in (1, 2))
SMOL_TOKENS += ("<end_of_utterance>",)
LOOK = talkers.hermes("look", side=2)
TEMPLATE = (
    "{% if tools %}<|im_start|>system\n{{ tools | map(attribute='function.name') | join(' ') }}"
    "<|im_end|>\n{% endif %}"
    "{% for m in messages %}<|im_start|>{{ m.role }}\n"
    "{% if m.content is string %}{{ m.content }}{% else %}{% for part in m.content %}"
    "{{ part.text if part.type == 'text' else 'IMAGE' }}{% endfor %}{% endif %}"
    "{% for call in m.tool_calls or [] %}<tool_call>{{ call.function | tojson }}</tool_call>"
    "{% endfor %}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def picture(width, height, seed=0):
    pixels = np.random.default_rng([width, height, seed]).integers(0, 256, (height, width, 3))
    return PIL.Image.fromarray(pixels.astype(np.uint8))


def as_bytes(image, kind="PNG", **options):
    file = io.BytesIO()
    image.save(file, kind, **options)
    return file.getvalue()


def rows():
    """Unequal sizes, several in a prompt, equal text with other images, and a row without any."""
    long = "which of these is the brighter one, would you say? " * 2  # A prefix worth reusing.
    return [
        {"prompt": long + "<image>?", "images": [picture(12, 20)]},
        {"prompt": long + "<image>?", "images": [picture(12, 20, seed=1)]},
        {"prompt": "no picture"},
        {"prompt": "<image> or <image>", "images": [picture(28, 8), picture(16, 16)]},
        {"prompt": "and this", "image": picture(9, 11)},
    ]


def write_rows(folder, count=6):
    """Returns a file of prompts, whose images lie beside it."""
    lines = []
    for number in range(count):
        picture(8 + 4 * (number % 3), 16, number).save(folder / f"{number}.png")
        images = [f"{number}.png"] * (number != 2)
        lines.append(json.dumps({"prompt": "what?", "images": images, "label": str(number)}))
    (folder / "rows.jsonl").write_text("\n".join(lines))
    return folder / "rows.jsonl"


def save_seer(folder, family, *, calls=False, template=None):
    """With `calls`, it calls `look` or says a few letters, like the models of `talkers`."""
    is_smol = family == "smolvlm"
    special = ("<|im_end|>", "<|im_start|>", *(SMOL_TOKENS if is_smol else QWEN_TOKENS))
    image = "<image>" if is_smol else "<|vision_start|><|image_pad|><|vision_end|>"
    save_byte_tokenizer(folder, template or TEMPLATE.replace("IMAGE", image), special, [LOOK])
    ids = AutoTokenizer.from_pretrained(folder).convert_tokens_to_ids
    torch.manual_seed(0)
    model = AutoModelForImageTextToText.from_config(_config(family, ids, tied=not calls))
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            parameter.normal_(float(parameter[0]) if "norm" in name else 0.0, 0.15)
        # Without the ban, this model would often sample a placeholder.
        model.lm_head.weight[model.config.image_token_id] *= 1 if calls else 4
    if calls:
        words, kinds = ids(["a", "b"]), torch.full([320], talkers.OTHER)
        kinds[words], kinds[ids(LOOK)] = talkers.WORD, talkers.CALL
        followers = {talkers.OTHER: [ids(LOOK), *words], talkers.WORD: [*words, 256]}
        text = SimpleNamespace(model=model.get_decoder(), lm_head=model.lm_head)
        text.named_parameters = model.named_parameters
        talkers.set_weights(text, kinds, followers | {talkers.CALL: [256]})
    model.save_pretrained(folder)
    if is_smol:
        sizes = {"size": {"longest_edge": 32}, "max_image_size": {"longest_edge": 16}}
        Idefics3ImageProcessorPil(**sizes).save_pretrained(folder)
        whole = {"image_seq_len": 4, "processor_class": "Idefics3Processor"}
        (folder / "processor_config.json").write_text(json.dumps(whole))
    else:
        size = {"shortest_edge": 16, "longest_edge": 512}
        Qwen2VLImageProcessorPil(patch_size=2, size=size).save_pretrained(folder)
    return folder


def _config(family, ids, *, tied):
    text = SHAPE | {"vocab_size": 320, "max_position_embeddings": 2048, "eos_token_id": 256}
    tower = {"hidden_size": 16, "intermediate_size": 24}
    if family == "smolvlm":
        tower |= {"num_hidden_layers": 1, "num_attention_heads": 2}
        return AutoConfig.for_model(
            "idefics3",
            text_config=text | {"model_type": "llama"},
            vision_config=tower | {"image_size": 16, "patch_size": 4},
            **{"scale_factor": 2, "image_token_id": ids("<image>"), "pad_token_id": None},
        )
    tower |= {"depth": 2, "num_heads": 2, "patch_size": 2, "num_position_embeddings": 16}
    rope = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [4, 2, 2]}
    if family == "qwen3_vl":
        text |= {"num_hidden_layers": 4}
        tower |= {"deepstack_visual_indexes": [0, 1]}
    else:
        text |= {key: value for key, value in FAMILIES[family].items() if key != "model_type"}
        rope |= {"partial_rotary_factor": 0.5, "mrope_section": [2, 1, 1]}
    tied = tied and family == "qwen3_5"
    names = ("image", "video", "vision_start", "vision_end")
    return AutoConfig.for_model(
        family,
        text_config=deepcopy(text | {"rope_parameters": rope, "tie_word_embeddings": tied}),
        vision_config=tower | {"out_hidden_size": text["hidden_size"]},
        tie_word_embeddings=tied,
        **{f"{name}_token_id": ids(token) for name, token in zip(names, QWEN_TOKENS, strict=True)},
    )


class Published:
    """The published class, on one sample at a time. It shares no code with the package."""

    def __init__(self, folder, model=None):
        self.model = model or AutoModelForImageTextToText.from_pretrained(folder, dtype="float32")
        self.tokenizer, self.config = AutoTokenizer.from_pretrained(folder), self.model.config
        self.is_smol = self.config.model_type == "idefics3"
        # Qwen's whole processor needs torchvision, for video.
        kind = AutoProcessor if self.is_smol else Qwen2VLImageProcessorPil
        self.processor = kind.from_pretrained(folder)
        if self.is_smol:  # Or else the pixels depend on whether torchvision is there.
            self.processor.image_processor = Idefics3ImageProcessorPil.from_pretrained(folder)
        self.banned = [self.config.image_token_id]
        self.banned += [] if self.is_smol else [self.config.video_token_id]
        self.model.eval()

    def tokens(self, messages, images, **options):
        options = {"add_generation_prompt": True} | options
        text = self.tokenizer.apply_chat_template(messages, tokenize=False, **options)
        if self.is_smol:
            given = {"images": [images]} if images else {}
            return self.processor(text=text, add_special_tokens=False, **given)["input_ids"][0]
        grids = self.processor(images)["image_grid_thw"] if images else []
        first, *rest = text.split("<|image_pad|>")
        for grid, following in zip(grids, rest, strict=True):
            first += "<|image_pad|>" * (int(np.prod(list(grid))) // 4) + following
        return self.tokenizer.encode(first, add_special_tokens=False)

    def log_probs(self, sample, temperature=1.0):
        tokens = torch.tensor([[*sample.prompt_tokens, *sample.response_tokens]])
        images = [PIL.Image.open(io.BytesIO(image.data)) for image in sample.images]
        inputs = {}
        if images and self.is_smol:
            inputs = self.processor.image_processor([images], return_tensors="pt")
            inputs = {key: inputs[key] for key in ("pixel_values", "pixel_attention_mask")}
        elif images:
            inputs = dict(self.processor(images, return_tensors="pt"))
            inputs["mm_token_type_ids"] = (tokens == self.config.image_token_id).int()
        logits = self.model(tokens, **inputs).logits[0, len(sample.prompt_tokens) - 1 : -1]
        logits = logits.index_fill(1, torch.tensor(self.banned), -torch.inf) / temperature
        return logits.log_softmax(-1)[torch.arange(len(logits)), list(sample.response_tokens)]

    def trained_log_probs(self, sample, temperature=1.0):
        return self.log_probs(sample, temperature)[is_trained(sample)]

    def gradients(self, experiences, temperature):
        """Of the policy's loss on its own samples, under the folder's names."""
        self.model.zero_grad()
        terms = [-e.advantage * self.trained_log_probs(e.sample, temperature) for e in experiences]
        torch.cat(terms).mean().backward()
        found = {name: p.grad.clone() for name, p in self.model.named_parameters()}
        return revert_weight_conversion(self.model, found)


published = cache(Published)


def is_trained(sample):
    return torch.tensor(sample.loss_mask or [1] * len(sample.response_tokens)).bool()


def log_prob_error(samples, folder, temperature=1.0):
    """Returns the largest, of the log-probs that were sampled with."""
    with torch.no_grad():
        errors = [
            torch.tensor(one.rollout_log_probs)[is_trained(one)]
            - published(folder).trained_log_probs(one, temperature)
            for one in samples
        ]
    return float(torch.cat(errors).abs().max())
