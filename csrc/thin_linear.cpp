// out = x weight^T in bf16, with no packed copy of the weight. torch's linear is the reference.
//
// The rows go in the vector's lanes, so the weight streams through as it is stored. Each sum runs
// over the same blocks of columns as oneDNN's, so the trainer computes the same bits.
#include <atomic>
#include <memory>
#include <vector>

#include "common.h"

#if defined(__x86_64__) && !defined(__clang__) && __GNUC__ >= 11
#include <immintrin.h>

#define WITH_BF16 __attribute__((target("avx512f,avx512bw,avx512vl,avx512bf16")))

namespace {

constexpr int64_t kLanes = 16, kOutputs = 8;
// A block of rows stays in the second cache while the weight passes by.
constexpr int64_t kBlockRows = 96;
// A thread takes so many tiles at a time, which fill a cache line of each row of the result.
constexpr int64_t kTilesAtOnce = 4;

// Two bf16 that are neighbours in the depth.
using Pair = uint32_t;
typedef Pair Pairs __attribute__((vector_size(4 * kLanes)));

// Interleaves the first half of the vectors with the second. log2(kCount) rounds turn a matrix.
template <int kCount>
WITH_BF16 INLINE void transpose(Pairs (&vectors)[kCount]) {
  constexpr Pairs kLow{0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5, 21, 6, 22, 7, 23};
#pragma GCC unroll 4
  for (int round = 1; round < kCount; round *= 2) {
    Pairs mixed[kCount];
#pragma GCC unroll 16
    for (int i = 0; i < kCount; ++i) {
      mixed[i] = __builtin_shuffle(vectors[i / 2], vectors[(i + kCount) / 2], kLow + i % 2 * 8);
    }
#pragma GCC unroll 16
    for (int i = 0; i < kCount; ++i) vectors[i] = mixed[i];
  }
}

// The rows that a tile takes, of so many that are left. One vector alone has too few sums.
INLINE int64_t vectors_of_tile(int64_t rows) {
  const int64_t left = count_of(rows, kLanes);
  return left == 4 ? 2 : std::min<int64_t>(left, 3);
}

// turned: for each tile, [depth, its vectors]. Lanes past the last row repeat it.
WITH_BF16 void turn_rows(Pairs* turned, const Pair* x, int64_t rows, int64_t depth) {
  for (int64_t row = 0, vectors; row < rows; row += vectors * kLanes, turned += vectors * depth) {
    vectors = vectors_of_tile(rows - row);
    for (int64_t v = 0; v < vectors; ++v) {
      for (int64_t k = 0; k < depth; k += kLanes) {
        const int64_t count = std::min(kLanes, depth - k);
        Pairs square[kLanes];
#pragma GCC unroll 16
        for (int i = 0; i < kLanes; ++i) {
          const Pair* from = x + std::min(row + v * kLanes + i, rows - 1) * depth + k;
          square[i] = (Pairs)_mm512_maskz_loadu_epi32((1 << count) - 1, from);
        }
        transpose(square);
#pragma GCC unroll 16
        for (int i = 0; i < kLanes; ++i) {
          if (i < count) turned[(k + i) * vectors + v] = square[i];
        }
      }
    }
  }
}

// out[rows, kOutputs], whose rows are `stride` apart.
template <int kVectors>
WITH_BF16 void multiply_tile(bfloat16* out, int64_t stride, const Pairs* turned, const Pair* weight,
                             int64_t rows, int64_t depth) {
  __m512 totals[kOutputs][kVectors] = {};
  const uintptr_t ahead = reinterpret_cast<uintptr_t>(weight) + 4 * kOutputs * depth;
  const int64_t block = depth > 512 ? 512 : 256;
  for (int64_t start = 0; start < depth; start += block) {
    __m512 sums[kOutputs][kVectors] = {};
    for (int64_t k = start; k < std::min(depth, start + block); ++k, turned += kVectors) {
      __builtin_prefetch(reinterpret_cast<const void*>(ahead + 4 * kOutputs * k));
#pragma GCC unroll 8
      for (int n = 0; n < kOutputs; ++n) {
        const auto w = (__m512bh)_mm512_set1_epi32(weight[n * depth + k]);
#pragma GCC unroll 4
        for (int v = 0; v < kVectors; ++v) sums[n][v] = _mm512_dpbf16_ps(sums[n][v], (__m512bh)turned[v], w);
      }
    }
#pragma GCC unroll 8
    for (int n = 0; n < kOutputs; ++n) {
#pragma GCC unroll 4
      for (int v = 0; v < kVectors; ++v) totals[n][v] += sums[n][v];
    }
  }
  const __m512i interleave = _mm512_add_epi32(
      _mm512_mullo_epi32(_mm512_set_epi32(15, 14, 13, 12, 11, 10, 9, 8, 7, 6, 5, 4, 3, 2, 1, 0),
                         _mm512_set1_epi32(0x10001)),
      _mm512_set1_epi32(kLanes << 16));
  Pairs rounded[kVectors][kOutputs / 2];
#pragma GCC unroll 4
  for (int v = 0; v < kVectors; ++v) {
#pragma GCC unroll 4
    for (int n = 0; n < kOutputs / 2; ++n) {
      const auto both = (__m512i)_mm512_cvtne2ps_pbh(totals[2 * n + 1][v], totals[2 * n][v]);
      rounded[v][n] = (Pairs)_mm512_permutexvar_epi16(interleave, both);
    }
    transpose(rounded[v]);
  }
  for (int64_t r = 0; r < std::min(kVectors * kLanes, rows); ++r) {
    std::memcpy(out + r * stride, reinterpret_cast<char*>(rounded) + r * 2 * kOutputs, 2 * kOutputs);
  }
}

// out[rows, outputs], from the outputs `first` to `end`.
void multiply_tiles(bfloat16* out, int64_t outputs, const Pairs* turned, const Pair* weight,
                    int64_t rows, int64_t depth, int64_t first, int64_t end) {
  for (; first < end; first += kOutputs) {
    for (int64_t row = 0, vectors; row < rows; row += vectors * kLanes) {
      vectors = vectors_of_tile(rows - row);
      (vectors == 3 ? multiply_tile<3> : vectors == 2 ? multiply_tile<2> : multiply_tile<1>)(
          out + row * outputs + first, outputs, turned + row / kLanes * depth,
          weight + first * depth, rows - row, depth);
    }
  }
}

// A thread's items. They lie side by side, so that it can fetch ahead.
struct alignas(64) Share {
  std::atomic<int64_t> next;
  int64_t end;
};

}  // namespace

// With AMX, oneDNN is faster, and rounds otherwise.
EXPORT int64_t has_thin_linear() {
  return instruction_set == kAvx512 && __builtin_cpu_supports("avx512bf16") &&
         !__builtin_cpu_supports("amx-bf16");
}

// x: [rows, width], with width even. weight: [outputs, width], with outputs a multiple of 8.
EXPORT void thin_linear(const Pair* x, const Pair* weight, bfloat16* out, int64_t rows,
                        int64_t width, int64_t outputs, int64_t /* is_bfloat16 */, int64_t threads) {
  constexpr int64_t kStrip = kTilesAtOnce * kOutputs;
  const int64_t depth = width / 2, vectors = count_of(rows, kLanes);
  const int64_t blocks = count_of(rows, kBlockRows), strips = count_of(outputs, kStrip);
  std::vector<Share> shares(threads);
  for (int64_t i = 0; i < threads; ++i) {
    shares[i].next = blocks * strips * i / threads;
    shares[i].end = blocks * strips * (i + 1) / threads;
  }
#pragma omp parallel for num_threads(threads)
  for (int64_t part = 0; part < threads; ++part) {
    const std::unique_ptr<Pair[]> storage(new Pair[(count_of(vectors, blocks) * depth + 1) * kLanes]);
    const auto turned = reinterpret_cast<Pairs*>((reinterpret_cast<uintptr_t>(storage.get()) + 63) / 64 * 64);
    int64_t turned_block = -1;
    // Cores differ in speed from moment to moment, so one that is done helps its neighbour.
    for (Share* share : {&shares[part], &shares[(part + 1) % threads]}) {
      for (int64_t item; (item = share->next++) < share->end;) {
        const int64_t block = item / strips, first = item % strips * kStrip;
        const int64_t top = vectors * block / blocks * kLanes;
        const int64_t height = std::min(rows, vectors * (block + 1) / blocks * kLanes) - top;
        if (std::exchange(turned_block, block) != block) turn_rows(turned, x + top * depth, height, depth);
        multiply_tiles(out + top * outputs, outputs, turned, weight, height, depth, first,
                       std::min(outputs, first + kStrip));
      }
    }
  }
}
REPLAYABLE(thin_linear)

#else

EXPORT int64_t has_thin_linear() { return 0; }
EXPORT void thin_linear() {}

#endif
