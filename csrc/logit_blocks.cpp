// The softmax's share of the work on one block of logits, forward and backward.
// megatron_rl/ops/log_probs.py has the references.
#include "common.h"

namespace {

template <typename T>
INLINE void summarise_row(const T* logits, int64_t width, int64_t target, float scale, float* out) {
  const float top = largest(logits, width);
  float mass = 0, moment = 0;
#pragma omp simd reduction(+ : mass, moment)
  for (int64_t i = 0; i < width; ++i) {
    const float below = (widen(logits[i]) - top) * scale, weight = exp_nonpositive(below);
    mass += weight;
    moment += weight * below;
  }
  out[0] = top * scale + std::log(mass);
  out[1] = top * scale + moment / mass;
  out[2] = 0 <= target && target < width ? widen(logits[target]) * scale : 0;
}

template <typename T>
INLINE void differentiate_row(T* logits, int64_t width, int64_t target, float scale,
                              const float* terms) {
  const float log_mass = terms[0], mean = terms[1], d_target = terms[2], d_entropy = terms[3];
  const int column = 0 <= target && target < width ? target : -1;
#pragma omp simd
  for (int i = 0; i < static_cast<int>(width); ++i) {
    const float z = widen(logits[i]) * scale;
    const float spread = exp_nonpositive(z - log_mass) * (d_target + d_entropy * (z - mean));
    store(logits + i, scale * ((i == column ? d_target : 0) - spread));
  }
}

}  // namespace

// logits: [rows, width]. columns: [rows]. out: [rows, 3].
EXPORT void summarise_logits(void* logits, const int64_t* columns, float* out, int64_t rows,
                             int64_t width, double scale, int64_t is_bfloat16, int64_t threads) {
  for_row_chunks(rows, is_bfloat16, threads, [&](auto t, int64_t first, int64_t end) {
    for (int64_t r = first; r < end; ++r) {
      summarise_row(as(logits, t) + r * width, width, columns[r], scale, out + 3 * r);
    }
  });
}

// terms: [rows, 4]. Overwrites the logits with their gradient.
EXPORT void differentiate_logits(void* logits, const int64_t* columns, const float* terms,
                                 int64_t rows, int64_t width, double scale, int64_t is_bfloat16,
                                 int64_t threads) {
  for_row_chunks(rows, is_bfloat16, threads, [&](auto t, int64_t first, int64_t end) {
    for (int64_t r = first; r < end; ++r) {
      differentiate_row(as(logits, t) + r * width, width, columns[r], scale, terms + 4 * r);
    }
  });
}
