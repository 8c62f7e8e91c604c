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

// What a sequence's queries see. Its prefix takes the first places, and its own tokens those from
// the next multiple of kLanes on. A query is known by `own`: the count of own tokens up to itself.
struct Sight {
  int64_t shared, window;  // A window of 0 has no limit.

  INLINE int64_t oldest(int64_t own) const {
    const int64_t position = window ? std::max<int64_t>(0, shared + own - window) : 0;
    return position < shared ? position : position - shared + padded(shared);
  }

  // The start of the first page in use. Leaving out whole pages changes the order of no sum.
  INLINE int64_t begin(int64_t own) const { return oldest(own) / kLanes * kLanes; }

  // Hides the keys before the window, the rest of the prefix's last page, and the keys after the
  // query's own. `row` has the scores of `width` places, from `first` on.
  void mask(float* row, int64_t own, int64_t first, int64_t width) const {
    const auto hide = [=](int64_t from, int64_t to) {
      if (to > first) std::fill(row + (std::max(from, first) - first), row + (to - first), -INFINITY);
    };
    hide(first, oldest(own));
    hide(shared, padded(shared));
    hide(padded(shared) + own, first + width);
  }
};

template <typename T>
INLINE float sink_of(const T* sinks, int64_t head) {
  return sinks ? widen(sinks[head]) : -INFINITY;
}

struct Normaliser {
  float top, total;
};

// Turns scores, -inf where masked, into weights that are not yet divided by their total.
// The sink is one more score, which counts only in that total.
inline Normaliser exponentiate(float* scores, int64_t count, float sink) {
  return vectorised([=](auto) {
    const float top = std::max(largest(scores, count), sink);
    float totals[kLanes] = {}, total = 0;
    for (float* page = scores; page < scores + count; page += kLanes) {
#pragma omp simd
      for (int i = 0; i < kLanes; ++i) totals[i] += page[i] = exp_nonpositive(page[i] - top);
    }
    for (const float part : totals) total += part;
    return Normaliser{top, sink == -INFINITY ? total : total + std::exp(sink - top)};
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
