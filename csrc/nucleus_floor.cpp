// The lowest logit that top-p keeps. megatron_rl/ops/sampling.py is the reference.
#include <vector>

#include "common.h"

namespace {

INLINE float floor_of_row(const float* logits, int64_t width, float scale, double top_p) {
  const float top = largest(logits, width);
  double total = 0;
#pragma omp simd reduction(+ : total)
  for (int64_t i = 0; i < width; ++i) total += exp_nonpositive((logits[i] - top) * scale);

  // Together, the tokens below this bar weigh less than what top-p drops, so none needs sorting.
  const float bar = top + std::log((1 - top_p) * total / width) / scale;
  std::vector<float> heap;
  for (int64_t i = 0; i < width; ++i) {
    if (logits[i] >= bar) heap.push_back(logits[i]);
  }
  std::make_heap(heap.begin(), heap.end());
  float floor = top;
  for (double mass = 0; mass < top_p * total && !heap.empty(); heap.pop_back()) {
    floor = heap.front();
    mass += exp_nonpositive((floor - top) * scale);
    std::pop_heap(heap.begin(), heap.end());
  }
  return floor;
}

}  // namespace

// logits: fp32 [rows, width]. out: [rows].
EXPORT void nucleus_floor(const float* logits, float* out, int64_t rows, int64_t width, double scale,
                          double top_p, int64_t /* is_bfloat16 */, int64_t threads) {
#pragma omp parallel for num_threads(threads)
  for (int64_t r = 0; r < rows; ++r) {
    out[r] = vectorised([=](auto) { return floor_of_row(logits + r * width, width, scale, top_p); });
  }
}
REPLAYABLE(nucleus_floor)
