"""SmolVLM-256M itself, which this downloads."""

import pytest
from huggingface_hub import snapshot_download

from megatron_rl import SamplingParams
from tests.support import vision
from tests.support.backend import open_backend
from tests.support.ranks import on_ranks

pytestmark = [pytest.mark.slow, pytest.mark.megatron]

SIZE = {"longest_edge": 1024}  # Two tiles and the whole, in place of up to seventeen.


def sampled(folder, image):
    flags = ["--debug-rollout-only", "--processor-kwargs", '{"size": {"longest_edge": 1024}}']
    with open_backend(folder, *flags) as (backend, _):
        backend.sync_weights(0)
        rows = [{"prompt": "What is this?", "image": image}]
        return backend.generate(rows, SamplingParams(max_new_tokens=16))


def test_its_tokens_and_log_probs_are_transformers():
    folder = snapshot_download("HuggingFaceTB/SmolVLM-256M-Instruct", ignore_patterns=["onnx/*"])
    image, published = vision.picture(4, 2).resize((600, 250)), vision.published(folder)
    published.processor.image_processor.size = type(published.processor.image_processor.size)(
        **SIZE
    )
    (sample,) = on_ranks(1, sampled, folder, image)
    parts = [{"type": "image"}, {"type": "text", "text": "What is this?"}]
    assert list(sample.prompt_tokens) == published.tokens(
        [{"role": "user", "content": parts}], [image]
    )
    assert vision.log_prob_error([sample], folder) < 1e-3
