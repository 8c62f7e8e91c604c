// Attention of one new token a sequence over KV pages, read in place.
// megatron_rl/ops/paged_attention.py is the reference.
#include <vector>

#include "attention.h"

namespace {

struct Shape {
  int64_t kv_heads, queries, dim, page_count;
};

// The keys of several pages, side by side. One page alone gives too few sums to keep a core busy.
// Pages lie anywhere, so it also fetches their values, and the keys that come next.
template <typename T>
struct KeyPages {
  T *keys[4], *values[4], *next[4];

  INLINE Rows<T> from(int64_t row, int64_t column) const {
    __builtin_prefetch(values[column / kLanes] + row * kLanes, 0, 2);
    __builtin_prefetch(next[column / kLanes] + row * kLanes);
    return {keys[column / kLanes] + row * kLanes, 0};
  }
};

template <typename T>
VECTORISED void score_pages(Rows<float> scores, Left queries, T* keys, T* values,
                            const int32_t* pages, int64_t used, int64_t page_stride, int64_t rows,
                            int64_t dim) {
  const auto place = [&](int64_t p) { return pages[std::min(p, used - 1)] * page_stride; };
  for (int64_t p = 0, count; p < used; p += count) {
    KeyPages<T> right;
    for (int i = 0; i < 4; ++i) {
      right.keys[i] = keys + place(p + i);
      right.values[i] = values + place(p + i);
      right.next[i] = keys + place(p + i + 4);
    }
    const Rows<float> out = scores.from(0, p * kLanes);
    count = std::min<int64_t>(used - p, 4);
    if (count == 4) multiply_columns<4>(out, queries, right, rows, dim);
    if (count == 3) multiply_columns<3>(out, queries, right, rows, dim);
    if (count == 2) multiply_columns<2>(out, queries, right, rows, dim);
    if (count == 1) multiply_columns<1>(out, queries, right, rows, dim);
  }
}

// One sequence's view of one KV head. Its query heads go through together.
template <typename T>
void attend(const T* query, const T* key, const T* value, T* keys, T* values, const int32_t* pages,
            const int32_t* fills, T* out, const Shape& shape, std::vector<float>& scratch) {
  const auto [kv_heads, queries, dim, page_count] = shape;
  const int64_t page_stride = kv_heads * dim * kLanes;
  const int64_t used = std::find(fills, fills + page_count, 0) - fills, width = used * kLanes;

  const int64_t last = pages[used - 1] * page_stride, place = fills[used - 1] - 1;
  for (int64_t d = 0; d < dim; ++d) keys[last + d * kLanes + place] = key[d];
  std::copy(value, value + dim, values + last + place * dim);

  scratch.assign(queries * (2 * dim + width + 1), 0);
  float *scaled = scratch.data(), *sums = scaled + queries * dim, *scores = sums + queries * dim;
  float* totals = scores + queries * width;
  widen_scaled(scaled, query, queries * dim, 1 / std::sqrt(static_cast<float>(dim)));
  score_pages({scores, width}, {scaled, dim, 1}, keys, values, pages, used, page_stride, queries, dim);
  for (int64_t p = 0; p < used; ++p) {
    const Rows<float> page{scores + p * kLanes, width};
    for (int64_t h = 0; h < queries; ++h) {
      std::fill(page.from(h, fills[p]).data, page.from(h, kLanes).data, -INFINITY);
    }
  }
  for (int64_t h = 0; h < queries; ++h) totals[h] = exponentiate(scores + h * width, width).total;
  for (int64_t p = 0; p < used; ++p) {
    multiply_add({sums, dim}, {scores + p * kLanes, width, 1},
                 Rows<T>{values + pages[p] * page_stride, dim}, queries, dim, fills[p]);
  }
  for (int64_t h = 0; h < queries; ++h) {
    store_scaled(out + h * dim, sums + h * dim, dim, 1 / totals[h]);
  }
}

}  // namespace

// query, out: [rows, kv_heads * queries, dim]. key, value: [rows, kv_heads, dim].
// keys: [pages, kv_heads, dim, 16]. values: [pages, kv_heads, 16, dim].
// pages, fills: [rows, page_count].
EXPORT void paged_attention(void* query, void* key, void* value, void* keys, void* values,
                            const int32_t* pages, const int32_t* fills, void* out, int64_t rows,
                            int64_t kv_heads, int64_t queries, int64_t dim, int64_t page_count,
                            int64_t is_bfloat16, int64_t threads) {
  const Shape shape{kv_heads, queries, dim, page_count};
#pragma omp parallel num_threads(threads)
  {
    std::vector<float> scratch;
#pragma omp for schedule(dynamic, 4)
    for (int64_t turn = 0; turn < rows * kv_heads; ++turn) {
      // Head by head, so that a group's shared pages are read from memory once.
      const int64_t item = turn % rows * kv_heads + turn / rows;
      const int64_t table = item / kv_heads * page_count, head = item % kv_heads * dim * kLanes;
      const int64_t q = item * queries * dim, kv = item * dim;
      dispatch(is_bfloat16, [&](auto t) {
        attend(as(query, t) + q, as(key, t) + kv, as(value, t) + kv, as(keys, t) + head,
               as(values, t) + head, pages + table, fills + table, as(out, t) + q, shape, scratch);
      });
    }
  }
}
