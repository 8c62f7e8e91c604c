// out = x weight^T in bf16, for the few rows of a decode step. torch's linear is the reference.
//
// The rows go in the vector's lanes, so the weight streams through once, as it is stored. Each sum
// runs over the same blocks of columns as oneDNN's, so the trainer computes the same bits.
#include <vector>

#include "common.h"

#if defined(__x86_64__) && !defined(__clang__) && __GNUC__ >= 11
#include <immintrin.h>

#define WITH_BF16 __attribute__((target("avx512f,avx512bw,avx512vl,avx512bf16")))

namespace {

constexpr int64_t kLanes = 16, kOutputs = 8, kPrefetchTiles = 2;

struct Product {
  const uint32_t *pairs, *weight;  // [depth, lanes] and [outputs, depth], of two bf16 each.
  bfloat16* out;
  int64_t rows, lanes, outputs, depth;
};

// kOutputs outputs from `first` on, for kVectors * kLanes rows from `row` on.
template <int kVectors>
WITH_BF16 void multiply_tile(const Product& p, int64_t row, int64_t first) {
  __m512 totals[kOutputs][kVectors] = {};
  const uint32_t *weight = p.weight + first * p.depth, *pairs = p.pairs + row;
  const uintptr_t ahead = reinterpret_cast<uintptr_t>(weight) + 4 * kPrefetchTiles * kOutputs * p.depth;
  const int64_t block = p.depth > 512 ? 512 : 256;
  for (int64_t start = 0; start < p.depth; start += block) {
    __m512 sums[kOutputs][kVectors] = {};
    for (int64_t k = start; k < std::min(p.depth, start + block); ++k, pairs += p.lanes) {
      __builtin_prefetch(reinterpret_cast<const void*>(ahead + 4 * kOutputs * k), 0, 2);
      __m512bh x[kVectors];
#pragma GCC unroll 4
      for (int v = 0; v < kVectors; ++v) x[v] = (__m512bh)_mm512_loadu_si512(pairs + v * kLanes);
#pragma GCC unroll 8
      for (int n = 0; n < kOutputs; ++n) {
        const auto w = (__m512bh)_mm512_set1_epi32(weight[n * p.depth + k]);
#pragma GCC unroll 4
        for (int v = 0; v < kVectors; ++v) sums[n][v] = _mm512_dpbf16_ps(sums[n][v], x[v], w);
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
  alignas(64) uint32_t rounded[kOutputs / 2][kVectors * kLanes];
#pragma GCC unroll 4
  for (int n = 0; n < kOutputs / 2; ++n) {
#pragma GCC unroll 4
    for (int v = 0; v < kVectors; ++v) {
      const auto both = (__m512i)_mm512_cvtne2ps_pbh(totals[2 * n + 1][v], totals[2 * n][v]);
      _mm512_store_si512(rounded[n] + v * kLanes, _mm512_permutexvar_epi16(interleave, both));
    }
  }
  for (int64_t r = 0; r < std::min(kVectors * kLanes, p.rows - row); ++r) {
    const uint32_t line[] = {rounded[0][r], rounded[1][r], rounded[2][r], rounded[3][r]};
    std::memcpy(p.out + (row + r) * p.outputs + first, line, sizeof line);
  }
}

}  // namespace

// With AMX, oneDNN is faster, and rounds otherwise.
EXPORT int64_t has_thin_linear() {
  return instruction_set == kAvx512 && __builtin_cpu_supports("avx512bf16") &&
         !__builtin_cpu_supports("amx-bf16");
}

// x: [rows, width], with width even. weight: [outputs, width], with outputs a multiple of 8.
EXPORT void thin_linear(const uint32_t* x, const uint32_t* weight, bfloat16* out, int64_t rows,
                        int64_t width, int64_t outputs, int64_t /* is_bfloat16 */, int64_t threads) {
  const int64_t depth = width / 2, lanes = (rows + kLanes - 1) / kLanes * kLanes;
  std::vector<uint32_t> storage(depth * lanes + kLanes);
  uint32_t* pairs = storage.data() + (-reinterpret_cast<uintptr_t>(storage.data()) % 64) / 4;
  const Product product{pairs, weight, out, rows, lanes, outputs, depth};
#pragma omp parallel num_threads(threads)
  {
#pragma omp for
    for (int64_t k = 0; k < depth; ++k) {
      for (int64_t r = 0; r < rows; ++r) pairs[k * lanes + r] = x[r * depth + k];
    }
#pragma omp for nowait
    for (int64_t first = 0; first < outputs; first += kOutputs) {
      for (int64_t row = 0; row < lanes;) {
        const int64_t left = (lanes - row) / kLanes, vectors = left == 4 ? 2 : std::min<int64_t>(left, 3);
        (vectors == 3 ? multiply_tile<3> : vectors == 2 ? multiply_tile<2> : multiply_tile<1>)(
            product, row, first);
        row += vectors * kLanes;
      }
    }
  }
}

#else

EXPORT int64_t has_thin_linear() { return 0; }
EXPORT void thin_linear() {}

#endif
