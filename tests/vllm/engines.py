"""vLLM's `LLM`, in a process of its own, since its CPU worker replaces parts of torch."""

import multiprocessing
import os
import pickle
import tempfile
import traceback
from concurrent.futures import ProcessPoolExecutor
from functools import partial

from tests.vllm.rig import OFFLINE

_SETTINGS = {
    "dtype": "float32",
    "enforce_eager": True,
    "kv_cache_memory_bytes": 1 << 26,
    "max_num_seqs": 8,
    "max_logprobs": -1,
    "enable_prefix_caching": False,
    # The CPU's kernel for RoPE gives wrong results in latent attention without YaRN.
    "compilation_config": {"custom_ops": ["all", "-rotary_embedding"]},
}


class Engines(ProcessPoolExecutor):
    """The process imports vLLM once, and each engine is a fork of it."""

    def __init__(self):
        super().__init__(1, multiprocessing.get_context("spawn"), _import_vllm)

    def log_probs(self, model, samples, adapters=(None,), **settings):
        """Returns those of the responses' tokens, as one list for each adapter's folder.

        An adapter with further settings is a dictionary of them, with the folder as `lora_path`.
        """
        pairs = [(list(one.prompt_tokens), list(one.response_tokens)) for one in samples]
        return self.submit(_in_fork, str(model), pairs, adapters, settings).result()


def _import_vllm():
    os.environ.update(OFFLINE, OMP_NUM_THREADS="1", VLLM_ENABLE_V1_MULTIPROCESSING="0")
    os.environ["VLLM_MLA_DISABLE"] = "1"  # The CPU has its kernel for DeepSeek's own sizes only.
    import vllm.entrypoints.llm
    import vllm.v1.worker.cpu_worker  # noqa: F401


def _in_fork(*arguments):
    with tempfile.TemporaryFile() as file:
        if not (child := os.fork()):
            try:
                pickle.dump(_log_probs(*arguments), file)
            except BaseException:
                pickle.dump(RuntimeError(traceback.format_exc()), file)
            finally:
                file.flush()
                os._exit(0)
        status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        assert status == 0, f"vLLM ended with status {status}"
        file.seek(0)
        found = pickle.load(file)
    if isinstance(found, Exception):
        raise found
    return found


def _log_probs(model, pairs, adapters, settings):
    from vllm import LLM
    from vllm.lora.request import LoRARequest

    engine, found = LLM(model, **_SETTINGS | settings), []
    score = _by_token if settings.get("enable_lora_embedding_modules") else _by_prompt
    for number, adapter in enumerate(adapters, 1):
        request = adapter and LoRARequest(str(number), number, **adapter)
        found.append(score(partial(_generate, engine, request), pairs))
    return found


def _generate(engine, adapter, prompts, **settings):
    from vllm import SamplingParams

    prompts = [{"prompt_token_ids": prompt} for prompt in prompts]
    sampling = SamplingParams(max_tokens=1, detokenize=False, **settings)
    return engine.generate(prompts, sampling, lora_request=adapter, use_tqdm=False)


def _by_prompt(generate, pairs):
    outputs = generate([prompt + response for prompt, response in pairs], prompt_logprobs=0)
    return [
        row[token].logprob
        for (prompt, response), output in zip(pairs, outputs, strict=True)
        for token, row in zip(response, output.prompt_logprobs[len(prompt) :], strict=True)
    ]


def _by_token(generate, pairs):
    """vLLM scores no prompt once the output layer can have an adapter."""
    steps = [(prompt + own[:n], token) for prompt, own in pairs for n, token in enumerate(own)]
    outputs = generate([context for context, _ in steps], logprobs=-1)
    return [
        output.outputs[0].logprobs[0][token].logprob
        for (_, token), output in zip(steps, outputs, strict=True)
    ]
