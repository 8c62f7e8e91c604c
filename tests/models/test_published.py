"""Folders as their makers publish them. Each test writes the few fields that matter."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from hypothesis import example, given
from hypothesis import strategies as st
from tokenizers import Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, trainers
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, Qwen2Tokenizer

from megatron_rl.errors import InputError
from megatron_rl.models.codec import Codec
from megatron_rl.models.export import write_model_files
from megatron_rl.models.source import ModelSource
from tests.support.plan_each import outcome_of, plan_each
from tests.support.published import CONFIGS, write_with_tokenizer
from tests.support.runs import read_metrics, read_weights, train
from tests.support.tiny import SHAPE, build_tokenizer

QUESTION = "How many apples are left?"
CORPUS = [QUESTION, "12345 + 678 = 13023,\n\n  so 1 is left.", "Café  crème, 苹果!"]
# The model's type, and the class that its tokenizer's config names.
CLASSES = [
    ("deepseek_v3", "LlamaTokenizerFast"),
    ("llama", "LlamaTokenizerFast"),  # R1-Distill-Llama
    ("qwen2", "LlamaTokenizerFast"),  # R1-Distill-Qwen
    ("qwen3", "Qwen2Tokenizer"),
    ("llama", "GPT2Tokenizer"),  # SmolLM2
    ("mistral", "LlamaTokenizer"),
]
KIMI_K2 = CONFIGS["deepseek-ai/DeepSeek-V3"] | {"model_type": "kimi_k2"}
GEMMA_4 = {
    "model_type": "gemma4",
    "architectures": ["Gemma4ForConditionalGeneration"],
    "text_config": {
        **{"model_type": "gemma4_text", "vocab_size": SHAPE["vocab_size"], "hidden_size": 32},
        **{"num_hidden_layers": 2, "layer_types": ["sliding_attention", "full_attention"]},
        **{"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 8},
        **{"attention_k_eq_v": True, "num_global_key_value_heads": 1, "global_head_dim": 16},
        **{"enable_moe_block": True, "num_experts": 4, "top_k_experts": 2},
        **{"intermediate_size": 32, "moe_intermediate_size": 16, "sliding_window": 4},
        **{"hidden_size_per_layer_input": 0, "final_logit_softcapping": 30.0},
    },
    "vision_config": {
        **{"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "head_dim": 8},
        **{"num_attention_heads": 2, "num_key_value_heads": 2, "position_embedding_size": 16},
    },
}


def write(folder, **files):
    folder.mkdir(exist_ok=True)
    for name, content in files.items():
        (folder / f"{name}.json").write_text(json.dumps(content))
    return folder


def byte_level_tokenizer():
    """Like DeepSeek's, it splits numbers by a rule of its own, and then spells bytes."""
    tokenizer = Tokenizer(models.BPE())
    tokenizer.normalizer = normalizers.Sequence([])
    bytes_ = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    digits = pre_tokenizers.Split(Regex(r"\p{N}{1,3}| ?\p{L}+"), "isolated")
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([digits, bytes_])
    tokenizer.decoder = decoders.ByteLevel()
    alphabet, special = pre_tokenizers.ByteLevel.alphabet(), ["<s>", "</s>", "<|endoftext|>"]
    tokenizer.train_from_iterator(
        CORPUS,
        trainers.BpeTrainer(initial_alphabet=alphabet, special_tokens=special, show_progress=False),
    )
    return tokenizer


@pytest.fixture(scope="module", params=CLASSES, ids="-".join)
def mislabelled(request, tmp_path_factory):
    """The file's own tokenizer, and those that must agree with it."""
    (model_type, name), folder = request.param, tmp_path_factory.mktemp("tokenizer")
    settings = {"tokenizer_class": name, "legacy": True, "add_bos_token": True, "unk_token": None}
    settings |= {"bos_token": "<s>", "eos_token": "</s>"}
    write(folder, config={"model_type": model_type}, tokenizer_config=settings)
    byte_level_tokenizer().save(str(folder / "tokenizer.json"))
    codec, exported = Codec(ModelSource(folder)), tmp_path_factory.mktemp("export")
    write_model_files(exported, codec, torch.float32)
    assert (exported / "tokenizer.json").read_bytes() == (folder / "tokenizer.json").read_bytes()
    others = [codec.tokenizer, Codec(ModelSource(exported)).tokenizer]
    if model_type != "qwen2":  # For that type, transformers disregards the class that is named.
        others.append(AutoTokenizer.from_pretrained(exported))
    return Tokenizer.from_file(str(folder / "tokenizer.json")), others


@given(st.lists(st.sampled_from([*CORPUS, " ", "</s>"]) | st.text(max_size=4)).map("".join))
@example(QUESTION)
def test_the_ids_are_those_of_tokenizer_json(mislabelled, text):
    own, others = mislabelled
    for tokenizer in others:
        assert tokenizer.encode(text) == own.encode(text).ids
        assert tokenizer.decode(own.encode(text).ids) == text


def test_a_class_that_splits_as_the_file_does_is_exported_as_it_came(tmp_path):
    folder = write(tmp_path / "model", config={"model_type": "qwen3"})
    Qwen2Tokenizer().train_new_from_iterator(CORPUS, 300).save_pretrained(folder)
    write_model_files(tmp_path / "export", Codec(ModelSource(folder)), torch.float32)
    stored = (folder / "tokenizer_config.json").read_bytes()
    assert b"Qwen2Tokenizer" in stored
    assert (tmp_path / "export" / "tokenizer_config.json").read_bytes() == stored


@pytest.mark.parametrize("model_type", ["gpt2", "qwen2", "gemma"])
def test_what_a_config_leaves_to_the_class_is_kept(tmp_path, model_type):
    """GPT-2's names no end token. A checkpoint knows its tokenizer by the whole vocabulary."""
    write(tmp_path, config={"model_type": model_type})
    byte_level_tokenizer().save(str(tmp_path / "tokenizer.json"))
    ours, theirs = Codec(ModelSource(tmp_path)).tokenizer, AutoTokenizer.from_pretrained(tmp_path)
    assert ours.eos_token and ours.special_tokens_map == theirs.special_tokens_map
    assert ours.get_vocab() == theirs.get_vocab()


def test_minimax_and_its_export_turn_only_its_rotary_dim(tmp_path):
    """transformers 5.17 reads that key only as a `partial_rotary_factor`."""
    source = ModelSource(write_with_tokenizer(tmp_path, "MiniMaxAI/MiniMax-M2.5"))
    write_model_files(tmp_path / "export", Codec(source), torch.bfloat16)
    for config in source.config, AutoConfig.from_pretrained(tmp_path / "export"):
        with torch.device("meta"):
            assert len(AutoModelForCausalLM.from_config(config).model.rotary_emb.inv_freq) == 32


@pytest.mark.parametrize("name", ["Qwen2Tokenizer", "PreTrainedTokenizerFast"])
def test_added_tokens_alone_are_no_tokenizer(tmp_path, name):
    added = {str(n): {"content": f"<tool_{n}>", "special": False} for n in range(1, 9)}
    settings = {"tokenizer_class": name, "added_tokens_decoder": added}
    write(tmp_path, config={"model_type": "qwen3"}, tokenizer_config=settings)
    with pytest.raises(InputError, match=r"has no tokenizer; add its tokenizer\.json"):
        Codec(ModelSource(tmp_path))


@pytest.mark.parametrize("has_both", [True, False])
def test_a_mistral_folder_beside_mistral_common(tiny, tmp_path, has_both):
    """`make test-oldest` installs that library, which would hold numpy back elsewhere."""
    common = pytest.importorskip("mistral_common")
    folder = shutil.copytree(tiny("mistral"), tmp_path / "model")
    tekken = Path(common.__file__).with_name("data") / "tekken_240911.json"
    shutil.copy(tekken, folder / "tekken.json")
    theirs = AutoTokenizer.from_pretrained(folder)
    assert type(theirs).__name__ == "MistralCommonBackend"
    if has_both:
        ours, plain = Codec(ModelSource(folder)), Codec(ModelSource(tiny("mistral")))
        prompt = [{"role": "user", "content": "1+1=?"}]
        assert ours.fingerprint == plain.fingerprint and ours.render(prompt) == plain.render(prompt)
        return
    for name in ("tokenizer.json", "tokenizer_config.json", "chat_template.jinja"):
        (folder / name).unlink()  # As Devstral is published.
    ours = Codec(ModelSource(folder)).tokenizer
    assert ours(CORPUS)["input_ids"] == [theirs.encode(text) for text in CORPUS]
    chat = [{"role": "user", "content": QUESTION}]
    assert ours.apply_chat_template(chat).input_ids == theirs.apply_chat_template(chat).input_ids
    assert (ours.bos_token_id, ours.eos_token_id) == (theirs.bos_token_id, theirs.eos_token_id)


@pytest.mark.parametrize("backend", ["megatron", "hf"])
def test_kimi_k2_is_planned(tmp_path, backend):
    """transformers does not know its type, and then stumbles over its YaRN."""
    build_tokenizer().save_pretrained(tmp_path)
    code = {"AutoTokenizer": ["tokenization_kimi.TikTokenTokenizer", None]}
    write(tmp_path, tokenizer_config={"tokenizer_class": "TikTokenTokenizer", "auto_map": code})
    (tmp_path / "tokenization_kimi.py").write_text("raise SystemExit('it ran')")
    small = {"num_hidden_layers": 2, "first_k_dense_replace": 1, "hidden_size": 256}
    write(tmp_path, config=KIMI_K2 | small | {"vocab_size": 64})
    flags = [f"--train-backend={backend}", "--rollout-max-response-len=8", "--gpu-memory-gb=999"]
    assert outcome_of(tmp_path, *flags) == ("fits", "")


@pytest.mark.slow
def test_gemma_4_trains_on_the_hf_backend(run_flags, tmp_path):
    """Its layers differ in their heads, so its config has no one head_dim."""
    folder = write(tmp_path / "model", config=GEMMA_4)
    torch.manual_seed(0)
    AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(folder)).save_pretrained(folder)
    build_tokenizer().save_pretrained(write(folder, config=GEMMA_4))
    flags = ["--train-backend=hf", "--hf-checkpoint", folder, "--save-hf", tmp_path / "export"]
    train(*run_flags, *flags, "--save", tmp_path / "run")
    assert read_metrics(tmp_path / "run")[-1]["actor/rollout_logprob_diff"] < 1e-5
    before, after = read_weights(folder), read_weights(tmp_path / "export")
    assert before.keys() == after.keys()
    changed = {name for name in before if not torch.equal(before[name], after[name])}
    assert changed >= {name for name in before if "language_model" in name and "_proj" in name}
    assert not [name for name in changed if "vision" in name]


def test_the_survey_tells_a_refusal_from_a_traceback(tmp_path, monkeypatch):
    write(tmp_path / "gemma", config=GEMMA_4)
    flags = ["--rollout-max-response-len=8"]
    assert plan_each(tmp_path, *flags) == {
        ("as it is", "megatron", "refused"): 1,
        ("as it is", "hf", "refused"): 1,
        ("with a stand-in", "megatron", "fits"): 1,
        ("with a stand-in", "hf", "fits"): 1,
    }
    monkeypatch.setattr("megatron_rl.estimate.hf_backend._size", None)
    assert plan_each(tmp_path, *flags)["with a stand-in", "hf", "traceback"] == 1
