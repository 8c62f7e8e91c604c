// The arithmetic that training, prefill and decode share.
//
// Every sum runs in an order that depends on nothing but the query's own keys. A token therefore
// gets the same bits in any batch, and the generator's log-probs equal the trainer's.
#pragma once

#include "tiles.h"

// A row is one query head of one token, and so many rows attend together.
constexpr int64_t kBlockRows = 48;

INLINE int64_t padded(int64_t tokens) { return (tokens + kLanes - 1) / kLanes * kLanes; }

// c[rows, columns] += a[rows, depth] b[depth, columns], with columns a multiple of kLanes.
template <typename T>
void multiply_add(Rows<float> c, Left a, Rows<T> b, int64_t rows, int64_t columns, int64_t depth) {
  vectorised([=](auto isa) {
    multiply_columns<decltype(isa)>(
        c, a, [=](int64_t column) { return b.from(0, column); }, rows, columns, depth);
  });
}

// Hides the rest of the prefix's last page, and the keys after the query's own. `row` has the
// prefix's scores, and from the next multiple of kLanes on those of the sequence's own tokens.
inline void mask(float* row, int64_t shared, int64_t visible_own, int64_t width) {
  std::fill(row + shared, row + padded(shared), -INFINITY);
  std::fill(row + padded(shared) + visible_own, row + width, -INFINITY);
}

struct Normaliser {
  float top, total;
};

// Turns scores, -inf where masked, into weights that are not yet divided by their total.
inline Normaliser exponentiate(float* scores, int64_t count) {
  return vectorised([=](auto) {
    const float top = largest(scores, count);
    float totals[kLanes] = {}, total = 0;
    for (float* page = scores; page < scores + count; page += kLanes) {
#pragma omp simd
      for (int i = 0; i < kLanes; ++i) totals[i] += page[i] = exp_nonpositive(page[i] - top);
    }
    for (const float part : totals) total += part;
    return Normaliser{top, total};
  });
}

template <typename T>
void widen_scaled(float* to, const T* from, int64_t count, float scale) {
  vectorised([=](auto) {
    for (int64_t i = 0; i < count; ++i) to[i] = widen(from[i]) * scale;
  });
}

template <typename T>
void store_scaled(T* to, const float* from, int64_t count, float scale) {
  vectorised([=](auto) {
    for (int64_t i = 0; i < count; ++i) store(to + i, from[i] * scale);
  });
}
