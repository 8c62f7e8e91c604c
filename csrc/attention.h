// The arithmetic that training, prefill and decode share.
//
// Every sum runs in an order that depends on nothing but the query's own keys. A token therefore
// gets the same bits in any batch, and the generator's log-probs equal the trainer's.
#pragma once

#include "common.h"

constexpr int64_t kLanes = 16;  // Also the tokens in a KV page, and a divisor of the head size.

using Lanes = float __attribute__((vector_size(4 * kLanes)));

INLINE void load(Lanes& lanes, const float* from) { std::memcpy(&lanes, from, sizeof lanes); }
INLINE void load(Lanes& lanes, const bfloat16* from) {
  using Halves = bfloat16 __attribute__((vector_size(2 * kLanes)));
  using Words = uint32_t __attribute__((vector_size(4 * kLanes)));
  Halves halves;
  std::memcpy(&halves, from, sizeof halves);
  const Words bits = __builtin_convertvector(halves, Words) << 16;
  std::memcpy(&lanes, &bits, sizeof lanes);
}

struct Left {
  const float* data;
  int64_t row_stride, depth_stride;
};

template <typename T>
struct Rows {
  T* data;
  int64_t stride;
  Rows from(int64_t row, int64_t column = 0) const { return {data + row * stride + column, stride}; }
};

template <int kRows, int kVectors, typename Right>
INLINE void multiply_tile(Rows<float> c, Left a, const Right& b, int64_t depth) {
  Lanes sums[kRows][kVectors], right[kVectors];
  for (int r = 0; r < kRows; ++r) {
    for (int v = 0; v < kVectors; ++v) load(sums[r][v], c.from(r, v * kLanes).data);
  }
  for (int64_t k = 0; k < depth; ++k) {
#pragma GCC unroll 4
    for (int v = 0; v < kVectors; ++v) load(right[v], b.from(k, v * kLanes).data);
#pragma GCC unroll 4
    for (int r = 0; r < kRows; ++r) {
      const float left = a.data[r * a.row_stride + k * a.depth_stride];
#pragma GCC unroll 4
      for (int v = 0; v < kVectors; ++v) sums[r][v] += left * right[v];
    }
  }
  for (int r = 0; r < kRows; ++r) {
    for (int v = 0; v < kVectors; ++v) {
      std::memcpy(c.from(r, v * kLanes).data, &sums[r][v], sizeof(Lanes));
    }
  }
}

template <int kVectors, typename Right>
INLINE void multiply_columns(Rows<float> c, Left a, const Right& b, int64_t rows, int64_t depth) {
  for (; rows >= 4; rows -= 4, c = c.from(4), a.data += 4 * a.row_stride) {
    multiply_tile<4, kVectors>(c, a, b, depth);
  }
  if (rows == 3) multiply_tile<3, kVectors>(c, a, b, depth);
  if (rows == 2) multiply_tile<2, kVectors>(c, a, b, depth);
  if (rows == 1) multiply_tile<1, kVectors>(c, a, b, depth);
}

// c[rows, columns] += a[rows, depth] b[depth, columns], with columns a multiple of kLanes.
template <typename T>
VECTORISED void multiply_add(Rows<float> c, Left a, Rows<T> b, int64_t rows, int64_t columns,
                             int64_t depth) {
  int64_t j = 0;
  for (; j + 4 * kLanes <= columns; j += 4 * kLanes) {
    multiply_columns<4>(c.from(0, j), a, b.from(0, j), rows, depth);
  }
  for (; j < columns; j += kLanes) multiply_columns<1>(c.from(0, j), a, b.from(0, j), rows, depth);
}

struct Normaliser {
  float top, total;
};

// Turns scores, -inf where masked, into weights that are not yet divided by their total.
template <typename = void>
VECTORISED Normaliser exponentiate(float* scores, int64_t count) {
  float top = -INFINITY, totals[kLanes] = {}, total = 0;
#pragma omp simd reduction(max : top)
  for (int64_t t = 0; t < count; ++t) top = scores[t] > top ? scores[t] : top;
  for (float* page = scores; page < scores + count; page += kLanes) {
#pragma omp simd
    for (int i = 0; i < kLanes; ++i) totals[i] += page[i] = exp_nonpositive(page[i] - top);
  }
  for (const float part : totals) total += part;
  return {top, total};
}

template <typename T>
VECTORISED void widen_scaled(float* to, const T* from, int64_t count, float scale) {
  for (int64_t i = 0; i < count; ++i) to[i] = widen(from[i]) * scale;
}

template <typename T>
VECTORISED void store_scaled(T* to, const float* from, int64_t count, float scale) {
  for (int64_t i = 0; i < count; ++i) store(to + i, from[i] * scale);
}
