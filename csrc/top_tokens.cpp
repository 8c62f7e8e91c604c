// The likeliest tokens that a sampler kept. megatron_rl/ops/sampling.py is the reference.
#include <functional>
#include <vector>

#include "common.h"

namespace {

template <typename T>
INLINE void list_row(const T* logits, int64_t width, float cutoff, int64_t count, float scale,
                     float* out) {
  const float top = largest(logits, width);
  float mass = 0, dropped = -INFINITY;
#pragma omp simd reduction(+ : mass) reduction(max : dropped)
  for (int64_t i = 0; i < width; ++i) {
    const float logit = widen(logits[i]), weight = exp_nonpositive((logit - top) * scale);
    mass += logit >= cutoff ? weight : 0;
    const float below = logit >= cutoff ? -INFINITY : logit;
    dropped = below > dropped ? below : dropped;
  }
  out[0] = top * scale + std::log(mass);
  out[1] = dropped;

  // The heap's front is the least likely. Ids are negated, so that of equals the lowest stays.
  std::vector<std::pair<float, int64_t>> heap;
  const std::greater<> order;
  float bar = cutoff;
  for (int64_t i = 0; i < width; ++i) {
    if (!(widen(logits[i]) >= bar)) continue;
    heap.emplace_back(widen(logits[i]), -i);
    std::push_heap(heap.begin(), heap.end(), order);
    if (static_cast<int64_t>(heap.size()) <= count) continue;
    std::pop_heap(heap.begin(), heap.end(), order);
    heap.pop_back();
    bar = heap.front().first;
  }
  std::sort_heap(heap.begin(), heap.end(), order);
  heap.resize(count, {-INFINITY, 0});
  for (int64_t n = 0; n < count; ++n) {
    out[2 + n] = -heap[n].second;
    out[2 + count + n] = heap[n].first;
  }
}

}  // namespace

// logits: [rows, width], with rows `stride` apart. cutoffs: [rows]. out: [rows, 2 + 2 count].
EXPORT void top_tokens(void* logits, const float* cutoffs, float* out, int64_t rows, int64_t width,
                       int64_t stride, int64_t count, double scale, int64_t is_bfloat16,
                       int64_t threads) {
  for_rows(rows, width, is_bfloat16, threads, [&](auto t, int64_t r) {
    list_row(as(logits, t) + r * stride, width, cutoffs[r], count, scale, out + r * (2 + 2 * count));
  });
}
REPLAYABLE(top_tokens)
