// The token match on a GPU: a block a sample, whose threads read neighbouring tokens.
#include <cuda_runtime.h>

#include "abi.h"
#include "token_match.h"

namespace {

constexpr int kWarp = 32, kThreads = 256;
constexpr int64_t kMaxBlocks = 1 << 16;

struct Tally {
  long long matches, first;
};

__device__ Tally reduce_warp(Tally tally) {
  for (int distance = kWarp / 2; distance > 0; distance /= 2) {
    tally.matches += __shfl_down_sync(0xFFFFFFFF, tally.matches, distance);
    tally.first = min(tally.first, __shfl_down_sync(0xFFFFFFFF, tally.first, distance));
  }
  return tally;
}

template <typename T>
__global__ void match_samples(Ragged<T> a, Ragged<T> b, int64_t samples, int64_t* out) {
  __shared__ Tally warps[kThreads / kWarp];
  for (int64_t sample = blockIdx.x; sample < samples; sample += gridDim.x) {
    const T *x = a.tokens + a.offsets[sample], *y = b.tokens + b.offsets[sample];
    const long long x_prompt = a.prompt_lengths[sample], y_prompt = b.prompt_lengths[sample];
    bool same_prompt = x_prompt == y_prompt;
    for (long long i = threadIdx.x; same_prompt && i < x_prompt; i += kThreads) {
      same_prompt = x[i] == y[i];
    }

    x += x_prompt;
    y += y_prompt;
    const long long x_length = a.tokens + a.offsets[sample + 1] - x;
    const long long y_length = b.tokens + b.offsets[sample + 1] - y;
    const long long common = min(x_length, y_length), longer = max(x_length, y_length);
    Tally tally{0, common};
#pragma unroll 4
    for (long long i = threadIdx.x; i < common; i += kThreads) {
      const bool equal = x[i] == y[i];
      tally.matches += equal;
      tally.first = equal ? tally.first : min(tally.first, i);
    }

    tally = reduce_warp(tally);
    if (threadIdx.x % kWarp == 0) warps[threadIdx.x / kWarp] = tally;
    const bool prompts_equal = __syncthreads_and(same_prompt);
    if (threadIdx.x < kWarp) {
      tally = reduce_warp(threadIdx.x < kThreads / kWarp ? warps[threadIdx.x] : Tally{0, common});
    }
    if (threadIdx.x == 0) {
      int64_t* row = out + sample * kColumns;
      row[kPromptsEqual] = prompts_equal;
      row[kMatches] = tally.matches;
      row[kDenominator] = longer;
      row[kFirstDivergence] = tally.first == longer ? -1 : tally.first;
    }
    __syncthreads();  // The next sample writes `warps` again.
  }
}

}  // namespace

EXPORT int64_t abi_version() { return kAbiVersion; }

// Queues the kernel on the caller's stream. Returns null, or what went wrong.
EXPORT const char* token_match(void* a_tokens, const int64_t* a_offsets, const int64_t* a_prompts,
                               void* b_tokens, const int64_t* b_offsets, const int64_t* b_prompts,
                               int64_t* out, int64_t samples, int64_t token_bytes, int64_t device,
                               void* stream) {
  cudaError_t status = cudaSetDevice(static_cast<int>(device));
  if (status == cudaSuccess && samples > 0) {
    const auto run = [&](auto token) {
      using T = decltype(token);
      const Ragged<T> a{static_cast<T*>(a_tokens), a_offsets, a_prompts};
      const Ragged<T> b{static_cast<T*>(b_tokens), b_offsets, b_prompts};
      const unsigned blocks = samples < kMaxBlocks ? samples : kMaxBlocks;
      match_samples<<<blocks, kThreads, 0, static_cast<cudaStream_t>(stream)>>>(a, b, samples, out);
    };
    token_bytes == 4 ? run(int32_t{}) : run(int64_t{});
    status = cudaGetLastError();
  }
  return status == cudaSuccess ? nullptr : cudaGetErrorString(status);
}
