// Compares two ragged batches of tokens, sample by sample, in one pass.
#include "token_match.h"

#include "common.h"

namespace {

constexpr int64_t kLineBytes = 64, kPrefetchBytes = 2048;
constexpr int64_t kTokensForThreads = 1 << 16;

// By integer arithmetic, since the address may be past the end. A prefetch never faults.
INLINE void prefetch(const void* base, int64_t bytes) {
  __builtin_prefetch(reinterpret_cast<const void*>(reinterpret_cast<uintptr_t>(base) + bytes));
}

// The whole cache lines in `count` tokens, with one prefetch a line and no sum across lanes.
// Stops at the first line that differs if kUntilDivergence. Returns the tokens that it passed.
template <bool kUntilDivergence, typename T>
INLINE int64_t compare_lines(const T* x, const T* y, int64_t count, int64_t& matches) {
  constexpr int kWidth = kLineBytes / sizeof(T);
  T equal[kWidth] = {};
  int64_t at = 0;
  for (; at + kWidth <= count; at += kWidth) {
    prefetch(x + at, kPrefetchBytes);
    prefetch(y + at, kPrefetchBytes);
    if constexpr (kUntilDivergence) {
      T bits = 0;
#pragma omp simd reduction(| : bits)
      for (int i = 0; i < kWidth; ++i) bits |= x[at + i] ^ y[at + i];
      if (bits) break;
    } else {
#pragma omp simd
      for (int i = 0; i < kWidth; ++i) equal[i] += x[at + i] == y[at + i];
    }
  }
  for (int i = 0; i < kWidth; ++i) matches += equal[i];
  return at;
}

template <typename T>
INLINE void match_sample(Ragged<T> a, Ragged<T> b, int64_t sample, int64_t* out) {
  const T *x = a.tokens + a.offsets[sample], *y = b.tokens + b.offsets[sample];
  const int64_t x_prompt = a.prompt_lengths[sample], y_prompt = b.prompt_lengths[sample];
  out[kPromptsEqual] = x_prompt == y_prompt && std::equal(x, x + x_prompt, y);

  x += x_prompt;
  y += y_prompt;
  const int64_t x_length = a.tokens + a.offsets[sample + 1] - x;
  const int64_t y_length = b.tokens + b.offsets[sample + 1] - y;
  const int64_t common = std::min(x_length, y_length);
  int64_t matches = 0, first = compare_lines<true>(x, y, common, matches);
  first = std::mismatch(x + first, x + common, y + first).first - x;
  int64_t at = first + compare_lines<false>(x + first, y + first, common - first, matches);
  for (; at < common; ++at) matches += x[at] == y[at];
  out[kMatches] = first + matches;
  out[kDenominator] = std::max(x_length, y_length);
  out[kFirstDivergence] = first == out[kDenominator] ? -1 : first;
}

}  // namespace

// out: [samples, 4]. The caller has checked the offsets.
EXPORT void token_match(void* a_tokens, const int64_t* a_offsets, const int64_t* a_prompts,
                        void* b_tokens, const int64_t* b_offsets, const int64_t* b_prompts,
                        int64_t* out, int64_t samples, int64_t token_bytes, int64_t threads) {
  const auto run = [&](auto* t) {
    using T = std::remove_pointer_t<decltype(t)>;
    const Ragged<T> a{as(a_tokens, t), a_offsets, a_prompts}, b{as(b_tokens, t), b_offsets, b_prompts};
#pragma omp parallel for num_threads(threads) schedule(dynamic, 32) if (a_offsets[samples] > kTokensForThreads)
    for (int64_t i = 0; i < samples; ++i) {
      vectorised([&](auto) { match_sample(a, b, i, out + i * kColumns); });
    }
  };
  token_bytes == 4 ? run(static_cast<int32_t*>(nullptr)) : run(static_cast<int64_t*>(nullptr));
}
