// Keyed Gumbel-max over one shard of the vocabulary. megatron_rl/ops/sampling.py is the
// reference, and defines the noise.
#include "common.h"

namespace {

constexpr int64_t kBlock = 256;
constexpr float kBelowOne = 1.0f - 0x1p-24f;

struct Row {
  int64_t width, first_id;
  uint32_t key_low, key_high;
  float inverse_temperature, cutoff;
  bool noisy;
};

INLINE uint32_t scramble(uint32_t h) {
  h = (h ^ (h >> 16)) * 0x7FEB352Du;
  h = (h ^ (h >> 15)) * 0x846CA68Bu;
  return h ^ (h >> 16);
}

INLINE float uniform(uint32_t id, uint32_t key_low, uint32_t key_high) {
  const uint32_t h = scramble(scramble(id ^ key_low) + key_high);
  const float u = (static_cast<float>(static_cast<int32_t>(h >> 1)) + 0.5f) * 0x1p-31f;
  return u < kBelowOne ? u : kBelowOne;
}

template <typename T>
INLINE void draw_row(const T* logits, const Row row, float* out) {
  const float top = largest(logits, row.width), scaled_top = top * row.inverse_temperature;

  // The noise -log(-log(1 - u)) is below -log(u), so a token can win only if its weight
  // exceeds u * bar. That spares the logarithms for all but a few tokens. The top token's
  // noise is above -log(17), which gives the first bar.
  float bar = 1.0f / 17, best_score = -INFINITY;
  int64_t best = 0;
  double total = 0;
  for (int64_t start = 0; start < row.width; start += kBlock) {
    const int count = std::min(kBlock, row.width - start);
    const uint32_t first_id = row.first_id + start;
    float block[kBlock];  // With bf16 in the loop below, GCC would use half of each register.
    for (int i = 0; i < count; ++i) block[i] = widen(logits[start + i]);
    int32_t may_win[kBlock], contenders = 0;
    float block_total = 0;
#pragma omp simd reduction(+ : block_total, contenders)
    for (int i = 0; i < count; ++i) {
      const float weight = exp_nonpositive((block[i] - top) * row.inverse_temperature);
      block_total += weight;
      may_win[i] = weight >= bar * uniform(first_id + i, row.key_low, row.key_high);
      contenders += may_win[i];
    }
    total += block_total;
    for (int i = 0; contenders && i < count; ++i) {
      if (!may_win[i] || block[i] < row.cutoff) continue;
      float score = block[i] * row.inverse_temperature;
      if (row.noisy) score -= std::log(-std::log1p(-uniform(first_id + i, row.key_low, row.key_high)));
      if (score <= best_score) continue;
      best_score = score;
      best = start + i;
      bar = std::max(bar, 0.99f * std::exp(score - scaled_top));
    }
  }
  out[0] = best_score;
  out[1] = row.first_id + best;
  out[2] = widen(logits[best]) * row.inverse_temperature;
  out[3] = scaled_top + std::log(total);
}

}  // namespace

// logits: [rows, width >= 1], rows `stride` apart. keys: [rows, 2]. cutoffs: [rows]. out: [rows, 4].
EXPORT void gumbel_draw(void* logits, const uint32_t* keys, const float* cutoffs, float* out,
                        int64_t rows, int64_t width, int64_t stride, int64_t first_id,
                        double inverse_temperature, int64_t noisy, int64_t is_bfloat16,
                        int64_t threads) {
#pragma omp parallel for num_threads(threads)
  for (int64_t r = 0; r < rows; ++r) {
    const Row row{width, first_id, keys[2 * r], keys[2 * r + 1],
                  static_cast<float>(inverse_temperature), cutoffs[r], noisy != 0};
    dispatch(is_bfloat16, [&](auto t) { draw_row(as(logits, t) + r * stride, row, out + 4 * r); });
  }
}
REPLAYABLE(gumbel_draw)
