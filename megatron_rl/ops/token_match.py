"""`torch.ops.megatron_rl.token_match`: compares two ragged batches, sample by sample."""

import torch
from torch import Tensor

from megatron_rl.ops.native import cpu_kernels, cuda_kernels

# The columns of the result. The first divergence is -1 where the responses are the same.
PROMPTS_EQUAL, MATCHES, DENOMINATOR, FIRST_DIVERGENCE = range(4)


def _token_match(
    a_tokens: Tensor,
    a_offsets: Tensor,
    a_prompt_lengths: Tensor,
    b_tokens: Tensor,
    b_offsets: Tensor,
    b_prompt_lengths: Tensor,
) -> Tensor:
    """int64 [samples, 4]. Sample i is `tokens[offsets[i]:offsets[i + 1]]`, its prompt first."""
    inputs = (a_tokens, a_offsets, a_prompt_lengths, b_tokens, b_offsets, b_prompt_lengths)
    out = _checked_output(*inputs)
    _check_offsets("a", *inputs[:3])
    _check_offsets("b", *inputs[3:])
    library = (cuda_kernels() if out.is_cuda else cpu_kernels()).library
    if library is None or not (out.is_cuda or out.is_cpu):
        return token_match_reference(*inputs)

    dense = [tensor.contiguous() for tensor in inputs]
    arguments = (*(t.data_ptr() for t in (*dense, out)), len(out), a_tokens.element_size())
    if out.is_cpu:
        library.token_match(*arguments, torch.get_num_threads())
        return out
    with torch.cuda.device(out.device):
        stream = torch.cuda.current_stream().cuda_stream
        if problem := library.token_match(*arguments, out.device.index, stream):
            raise RuntimeError(f"the CUDA token match failed: {problem.decode()}")
    return out


def token_match_reference(
    a_tokens: Tensor,
    a_offsets: Tensor,
    a_prompt_lengths: Tensor,
    b_tokens: Tensor,
    b_offsets: Tensor,
    b_prompt_lengths: Tensor,
) -> Tensor:
    def compare(a_starts: Tensor, b_starts: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor]:
        """For each span: how many places agree, and the first that does not, or its length."""
        owner = torch.repeat_interleave(lengths)
        place = torch.arange(len(owner), device=owner.device) - (lengths.cumsum(0) - lengths)[owner]
        differs = a_tokens[a_starts[owner] + place] != b_tokens[b_starts[owner] + place]
        matches = lengths - torch.bincount(owner[differs], minlength=len(lengths))
        return matches, lengths.scatter_reduce(0, owner[differs], place[differs], "amin")

    shared = torch.minimum(a_prompt_lengths, b_prompt_lengths)
    agreeing, _ = compare(a_offsets[:-1], b_offsets[:-1], shared)
    prompts_equal = (agreeing == a_prompt_lengths) & (agreeing == b_prompt_lengths)

    a_starts, b_starts = a_offsets[:-1] + a_prompt_lengths, b_offsets[:-1] + b_prompt_lengths
    a_lengths, b_lengths = a_offsets[1:] - a_starts, b_offsets[1:] - b_starts
    matches, first = compare(a_starts, b_starts, torch.minimum(a_lengths, b_lengths))
    longer = torch.maximum(a_lengths, b_lengths)
    first = torch.where(first == longer, -1, first)
    return torch.stack([prompts_equal.long(), matches, longer, first], dim=1)


def _checked_output(*inputs: Tensor) -> Tensor:
    """Checks what needs no values, so that it also serves as the op's fake."""
    a_tokens, a_offsets, a_prompts, b_tokens, b_offsets, b_prompts = inputs
    if len({tensor.device for tensor in inputs}) > 1:
        raise ValueError(f"all inputs must be on one device, not {[t.device for t in inputs]}")
    if any(tensor.dim() != 1 for tensor in inputs):
        raise ValueError("all inputs must have one dimension")
    if a_tokens.dtype != b_tokens.dtype or a_tokens.dtype not in (torch.int32, torch.int64):
        raise TypeError(
            f"tokens must both be int32 or both int64, not {a_tokens.dtype} and {b_tokens.dtype}"
        )
    if any(t.dtype != torch.int64 for t in (a_offsets, a_prompts, b_offsets, b_prompts)):
        raise TypeError("offsets and prompt lengths must be int64")
    samples = a_prompts.shape[0]
    sizes = [a_offsets.shape[0] - 1, b_offsets.shape[0] - 1, b_prompts.shape[0]]
    if any(size != samples for size in sizes):
        raise ValueError("for n samples, each batch needs n + 1 offsets and n prompt lengths")
    return a_offsets.new_empty((samples, 4))


def _check_offsets(batch: str, tokens: Tensor, offsets: Tensor, prompt_lengths: Tensor) -> None:
    """In numpy, whose calls cost a fraction of torch's on arrays this small."""
    starts, prompts = offsets.cpu().numpy(), prompt_lengths.cpu().numpy()
    if starts[0] < 0 or starts[-1] > len(tokens) or (starts[1:] < starts[:-1]).any():
        raise ValueError(f"{batch}_offsets must not fall, and must lie in 0 to {len(tokens)}")
    if ((prompts < 0) | (prompts > starts[1:] - starts[:-1])).any():
        raise ValueError(f"{batch}_prompt_lengths must lie between 0 and each sample's length")


# Not by custom_op, whose Python wrappers for autograd cost more than a small batch does.
_NAME = "megatron_rl::token_match"
torch.library.define(_NAME, torch.library.infer_schema(_token_match, mutates_args=()))
torch.library.impl(_NAME, "default", _token_match)
torch.library.register_fake(_NAME, _checked_output)
token_match = torch.ops.megatron_rl.token_match.default
