// The inner loop of every fp32 product, in tiles that fill the processor's own registers.
//
// Each sum runs through the depth in order, so no tiling, batch or thread count changes its bits.
#pragma once

#if defined(__x86_64__)
#include <immintrin.h>
#endif

#include "common.h"

// Columns come in groups of this many. It is also the tokens in a KV page.
constexpr int64_t kLanes = 16;

template <typename T, int kWidth>
struct VectorOf {
  typedef T Type __attribute__((vector_size(sizeof(T) * kWidth)));
  typedef T Unaligned __attribute__((vector_size(sizeof(T) * kWidth), aligned(4), may_alias));
};

template <typename Floats>
INLINE void widen_vector(Floats& to, const bfloat16* from) {
  constexpr int kWidth = sizeof(Floats) / sizeof(float);
  typename VectorOf<bfloat16, kWidth>::Type halves;
  std::memcpy(&halves, from, sizeof halves);
  to = (Floats)(__builtin_convertvector(halves, typename VectorOf<uint32_t, kWidth>::Type) << 16);
}

#if defined(__x86_64__)
// GCC would widen each half of a vector apart, and then join them.
inline __attribute__((target("avx512f"))) void widen_vector(VectorOf<float, 16>::Type& to,
                                                            const bfloat16* from) {
  const __m256i halves = _mm256_loadu_si256(reinterpret_cast<const __m256i*>(from));
  using Words = VectorOf<uint32_t, 16>::Type;
  to = (VectorOf<float, 16>::Type)((Words)_mm512_maskz_cvtepu16_epi32(0xFFFF, halves) << 16);
}

inline __attribute__((target("avx2"))) void widen_vector(VectorOf<float, 8>::Type& to,
                                                         const bfloat16* from) {
  const __m128i halves = _mm_loadu_si128(reinterpret_cast<const __m128i*>(from));
  to = (VectorOf<float, 8>::Type)_mm256_slli_epi32(_mm256_cvtepu16_epi32(halves), 16);
}
#endif

template <int kWidth>
struct Vector {
  using Floats = typename VectorOf<float, kWidth>::Type;

  static INLINE void load(Floats& to, const float* from) {
    to = *reinterpret_cast<const typename VectorOf<float, kWidth>::Unaligned*>(from);
  }

  static INLINE void load(Floats& to, const bfloat16* from) { widen_vector(to, from); }

  static INLINE void store(float* to, const Floats& from) {
    *reinterpret_cast<typename VectorOf<float, kWidth>::Unaligned*>(to) = from;
  }
};

struct Left {
  const float* data;
  int64_t row_stride, depth_stride;
};

template <typename T>
struct Rows {
  T* data;
  int64_t stride;
  INLINE Rows from(int64_t row, int64_t column = 0) const {
    return {data + row * stride + column, stride};
  }
};

// Three quarters of the registers hold a tile's sums, and the rest hold its operands.
template <typename Isa>
constexpr int kSums = Isa::count * 3 / 4 * Isa::width / kLanes;

template <typename Isa>
constexpr int kTileRows = std::min(6, kSums<Isa>);

// The column groups of a tile with so many rows.
template <typename Isa, int kRows = kTileRows<Isa>>
constexpr int kTileGroups = kSums<Isa> / kRows >= 4 ? 4 : kSums<Isa> / kRows >= 2 ? 2 : 1;

// A tile calls its fetcher at each step of the depth, with the groups that it reads there.
struct NoFetcher {
  INLINE void operator()(int64_t) const {}
};

// c[kRows, kGroups * kLanes] += a b. Without `adds`, c is overwritten.
template <typename Isa, int kRows, int kGroups, typename Right, typename Fetcher = NoFetcher>
INLINE void multiply_tile(Rows<float> c, Left a, const Right& b, int64_t depth, bool adds = true,
                          Fetcher&& fetcher = {}) {
  using V = Vector<Isa::width>;
  constexpr int kVectors = kGroups * kLanes / Isa::width;
  typename V::Floats sums[kRows][kVectors] = {}, right[kVectors];
  if (adds) {
#pragma GCC unroll 8
    for (int r = 0; r < kRows; ++r) {
#pragma GCC unroll 16
      for (int v = 0; v < kVectors; ++v) V::load(sums[r][v], c.from(r, v * Isa::width).data);
    }
  }
#pragma GCC unroll 4
  for (int64_t k = 0; k < depth; ++k) {
    fetcher(kGroups);
    const float* left = a.data + k * a.depth_stride;
    // Whichever operand is smaller stays in registers while the other passes by.
    if constexpr (kRows < kVectors) {
#pragma GCC unroll 16
      for (int v = 0; v < kVectors; ++v) {
        V::load(right[v], b.from(k, v * Isa::width).data);
#pragma GCC unroll 8
        for (int r = 0; r < kRows; ++r) sums[r][v] += left[r * a.row_stride] * right[v];
      }
    } else {
#pragma GCC unroll 16
      for (int v = 0; v < kVectors; ++v) V::load(right[v], b.from(k, v * Isa::width).data);
#pragma GCC unroll 8
      for (int r = 0; r < kRows; ++r) {
#pragma GCC unroll 16
        for (int v = 0; v < kVectors; ++v) sums[r][v] += left[r * a.row_stride] * right[v];
      }
    }
  }
#pragma GCC unroll 8
  for (int r = 0; r < kRows; ++r) {
#pragma GCC unroll 16
    for (int v = 0; v < kVectors; ++v) V::store(c.from(r, v * Isa::width).data, sums[r][v]);
  }
}

// Calls run(std::integral_constant of `count`), for a count from 1 to kMost.
template <int kMost, typename Run>
void with_constant(int64_t count, Run run) {
  if constexpr (kMost > 1) {
    if (count < kMost) return with_constant<kMost - 1>(count, run);
  }
  run(std::integral_constant<int, kMost>{});
}

// Calls run(rows as a constant, first row) for each tile. The last two tiles share their rows
// evenly, since a tile of one or two rows has too few sums to keep a core busy.
template <typename Isa, typename Run>
void for_row_tiles(int64_t rows, Run run) {
  constexpr int kMost = kTileRows<Isa>;
  for (int64_t first = 0, count; first < rows; first += count) {
    const int64_t left = rows - first;
    count = left <= kMost ? left : left < 2 * kMost ? (left + 1) / 2 : kMost;
    with_constant<kMost>(count, [&](auto tile_rows) { run(tile_rows, first); });
  }
}

// c[rows, columns] += a[rows, depth] b[depth, columns], with columns a multiple of kLanes.
// `columns_from(j)` gives b from its column j on. Without `adds`, c is overwritten.
template <typename Isa, typename Columns, typename Fetcher = NoFetcher>
void multiply_columns(Rows<float> c, Left a, Columns columns_from, int64_t rows,
                      int64_t columns, int64_t depth, bool adds = true, Fetcher&& fetcher = {}) {
  constexpr int64_t kStrip = 4 * kLanes;  // So much of b stays in the cache while all rows use it.
  for (int64_t strip = 0; strip < columns; strip += kStrip) {
    const int64_t end = std::min(columns, strip + kStrip);
    for_row_tiles<Isa>(rows, [&](auto tile_rows, int64_t first) {
      constexpr int kRows = decltype(tile_rows)::value, kMost = kTileGroups<Isa, kRows>;
      const Left left{a.data + first * a.row_stride, a.row_stride, a.depth_stride};
      for (int64_t j = strip; j < end; j += kMost * kLanes) {
        with_constant<kMost>((end - j) / kLanes, [&](auto groups) {
          multiply_tile<Isa, kRows, decltype(groups)::value>(c.from(first, j), left,
                                                             columns_from(j), depth, adds, fetcher);
        });
      }
    });
  }
}
