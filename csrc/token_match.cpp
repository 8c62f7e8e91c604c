// Compares two ragged batches of tokens, sample by sample, in one pass.
#include "token_match.h"

#include "common.h"

namespace {

constexpr int64_t kBlockBytes = 256, kLineBytes = 64;
constexpr int64_t kPrefetchBytes = 2048;  // The processor's own prefetch stops at each page's end.
constexpr int64_t kTokensForThreads = 1 << 16;

// By integer arithmetic, since the address may be past the end. A prefetch never faults.
INLINE void prefetch(const void* base, int64_t bytes) {
  __builtin_prefetch(reinterpret_cast<const void*>(reinterpret_cast<uintptr_t>(base) + bytes));
}

template <typename T>
VECTORISED void match_sample(Ragged<T> a, Ragged<T> b, int64_t sample, int64_t* out) {
  const T *x = a.tokens + a.offsets[sample], *y = b.tokens + b.offsets[sample];
  const int64_t x_prompt = a.prompt_lengths[sample], y_prompt = b.prompt_lengths[sample];
  out[kPromptsEqual] = x_prompt == y_prompt && std::equal(x, x + x_prompt, y);

  x += x_prompt;
  y += y_prompt;
  const int64_t x_length = a.tokens + a.offsets[sample + 1] - x;
  const int64_t y_length = b.tokens + b.offsets[sample + 1] - y;
  const int64_t common = std::min(x_length, y_length);
  constexpr int64_t kBlock = kBlockBytes / sizeof(T);
  int64_t matches = 0, first = -1;
  for (int64_t start = 0; start < common; start += kBlock) {
    const int64_t end = std::min(start + kBlock, common);
    for (int64_t ahead = kPrefetchBytes; ahead < kPrefetchBytes + kBlockBytes; ahead += kLineBytes) {
      prefetch(x + start, ahead);
      prefetch(y + start, ahead);
    }
    T equal = 0;
#pragma omp simd reduction(+ : equal)
    for (int64_t i = start; i < end; ++i) equal += x[i] == y[i];
    matches += equal;
    if (first < 0 && equal < end - start) first = std::mismatch(x + start, x + end, y + start).first - x;
  }
  out[kMatches] = matches;
  out[kDenominator] = std::max(x_length, y_length);
  out[kFirstDivergence] = first < 0 && x_length != y_length ? common : first;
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
    for (int64_t i = 0; i < samples; ++i) match_sample(a, b, i, out + i * kColumns);
  };
  token_bytes == 4 ? run(static_cast<int32_t*>(nullptr)) : run(static_cast<int64_t*>(nullptr));
}
