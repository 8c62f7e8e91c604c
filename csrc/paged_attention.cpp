// Attention of one new token a sequence over KV pages, read in place.
// megatron_rl/ops/paged_attention.py is the reference.
#include <algorithm>
#include <cmath>
#include <vector>

#include "common.h"

namespace {

// One sequence's view of one KV head, and the query heads that share it.
struct Task {
  const int32_t *pages, *fills;
  int64_t page_count, page_size, token_stride, queries, dim;
  float scale;
};

// A positive kDim fixes the head size at compile time, so that a head stays in registers.
template <int kDim, typename T>
INLINE void attend_sized(const T* query, const T* keys, const T* values, T* out, const Task task,
                         float* scratch) {
  const int64_t dim = kDim ? kDim : task.dim;
  float* const weights = scratch + 2 * dim;
  float fixed[2 * (kDim ? kDim : 1)];
  float* const __restrict scaled = kDim ? fixed : scratch;
  float* const __restrict sum = scaled + dim;

  for (int64_t head = 0; head < task.queries; ++head) {
    for (int64_t d = 0; d < dim; ++d) scaled[d] = widen(query[head * dim + d]) * task.scale;

    int64_t length = 0;
    float top = -INFINITY;
    for (int64_t p = 0; p < task.page_count; ++p) {
      const T* key = keys + task.pages[p] * task.page_size * task.token_stride;
      for (int32_t t = 0; t < task.fills[p]; ++t, key += task.token_stride) {
        float dot = 0;
#pragma omp simd reduction(+ : dot)
        for (int64_t d = 0; d < dim; ++d) dot += scaled[d] * widen(key[d]);
        weights[length++] = dot;
        top = std::max(top, dot);
      }
    }

    float total = 0;
#pragma omp simd reduction(+ : total)
    for (int64_t t = 0; t < length; ++t) {
      weights[t] = exp_nonpositive(weights[t] - top);
      total += weights[t];
    }

    for (int64_t d = 0; d < dim; ++d) sum[d] = 0;
    const float* weight = weights;
    for (int64_t p = 0; p < task.page_count; ++p) {
      const T* value = values + task.pages[p] * task.page_size * task.token_stride;
      for (int32_t t = 0; t < task.fills[p]; ++t, value += task.token_stride, ++weight) {
#pragma omp simd
        for (int64_t d = 0; d < dim; ++d) sum[d] += *weight * widen(value[d]);
      }
    }
    for (int64_t d = 0; d < dim; ++d) store(out + head * dim + d, sum[d] / total);
  }
}

template <typename T>
INLINE void attend_any(const T* query, const T* keys, const T* values, T* out, const Task& task,
                       float* scratch) {
  if (task.dim == 64) return attend_sized<64>(query, keys, values, out, task, scratch);
  if (task.dim == 128) return attend_sized<128>(query, keys, values, out, task, scratch);
  attend_sized<0>(query, keys, values, out, task, scratch);
}

VECTORISED void attend(const float* query, const float* keys, const float* values, float* out,
                       const Task& task, float* scratch) {
  attend_any(query, keys, values, out, task, scratch);
}

VECTORISED void attend(const bfloat16* query, const bfloat16* keys, const bfloat16* values,
                       bfloat16* out, const Task& task, float* scratch) {
  attend_any(query, keys, values, out, task, scratch);
}

}  // namespace

// query, out: [rows, kv_heads * queries, dim]. keys, values: [pages, page_size, kv_heads, dim].
// pages, fills: [rows, page_count].
EXPORT void paged_attention(const void* query, const void* keys, const void* values,
                            const int32_t* pages, const int32_t* fills, void* out,
                            int64_t is_bfloat16, int64_t rows, int64_t kv_heads, int64_t queries,
                            int64_t dim, int64_t page_count, int64_t page_size, int64_t threads) {
  const float scale = 1 / std::sqrt(static_cast<float>(dim));
#pragma omp parallel num_threads(threads)
  {
    std::vector<float> scratch(2 * dim + page_count * page_size);
#pragma omp for schedule(dynamic, kv_heads)
    for (int64_t item = 0; item < rows * kv_heads; ++item) {
      const int64_t table = item / kv_heads * page_count;
      const int64_t kv = item % kv_heads * dim, q = item * queries * dim;
      const Task task{pages + table, fills + table, page_count, page_size, kv_heads * dim,
                      queries, dim, scale};
      const auto run = [&](auto* typed_out) {
        using T = std::remove_pointer_t<decltype(typed_out)>;
        attend(static_cast<const T*>(query) + q, static_cast<const T*>(keys) + kv,
               static_cast<const T*>(values) + kv, typed_out + q, task, scratch.data());
      };
      is_bfloat16 ? run(static_cast<bfloat16*>(out)) : run(static_cast<float*>(out));
    }
  }
}
