// Shared by the CPU kernels. They take plain pointers and link no torch.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <type_traits>
#include <utility>

#include "abi.h"
#include "isa.h"

using bfloat16 = uint16_t;

template <typename To, typename From>
INLINE To bits_as(From value) {
  static_assert(sizeof(To) == sizeof(From));
  To result;
  std::memcpy(&result, &value, sizeof result);
  return result;
}

INLINE float widen(float value) { return value; }
INLINE float widen(bfloat16 value) { return bits_as<float>(uint32_t{value} << 16); }

INLINE void store(float* place, float value) { *place = value; }
INLINE void store(bfloat16* place, float value) {
  const uint32_t bits = bits_as<uint32_t>(value);
  const uint32_t nearest_even = (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16;
  *place = value == value ? nearest_even : 0x7FC0;
}

// exp(x) for x <= 0, to about 2e-7 relative. Unlike libm's, the compiler can vectorise it.
// A NaN stays a NaN.
INLINE float exp_nonpositive(float x) {
  constexpr float kSmallest = -87.0f, kRounder = 12582912.0f;  // 1.5 * 2^23
  const float bounded = x < kSmallest ? kSmallest : x;
  const float shifted = bounded * 1.44269504f + kRounder;
  const float power = shifted - kRounder;
  const float r = (bounded - power * 0.693359375f) + power * 2.12194440e-4f;  // ln 2, in two parts
  float series = 1.0f / 720;
  series = series * r + 1.0f / 120;
  series = series * r + 1.0f / 24;
  series = series * r + 1.0f / 6;
  series = series * r + 0.5f;
  series = series * r + 1.0f;
  series = series * r + 1.0f;
  const float scale = bits_as<float>((bits_as<uint32_t>(shifted) + 127) << 23);
  return x < kSmallest ? 0.0f : series * scale;
}

INLINE float sigmoid(float x) {
  const float small = exp_nonpositive(-std::fabs(x));
  return (x < 0 ? small : 1) / (1 + small);
}

template <typename T>
INLINE float largest(const T* values, int64_t count) {
  float top = -INFINITY;
#pragma omp simd reduction(max : top)
  for (int64_t i = 0; i < count; ++i) top = widen(values[i]) > top ? widen(values[i]) : top;
  return top;
}

// Calls `run` with a null pointer of the element type.
template <typename Run>
void with_element_type(int64_t is_bfloat16, Run run) {
  is_bfloat16 ? run(static_cast<bfloat16*>(nullptr)) : run(static_cast<float*>(nullptr));
}

// The same, with `run` vectorised.
template <typename Run>
INLINE void dispatch(int64_t is_bfloat16, Run run) {
  vectorised([&](auto) { with_element_type(is_bfloat16, run); });
}

template <typename T>
INLINE T* as(void* pointer, T*) {
  return static_cast<T*>(pointer);
}

INLINE int64_t count_of(int64_t items, int64_t size) { return (items + size - 1) / size; }

// Calls run(type, row) for each row, on all the threads unless the rows have few numbers.
template <typename Run>
void for_rows(int64_t rows, int64_t width, int64_t is_bfloat16, int64_t threads, Run run) {
  const int64_t parts = rows * width >= 2048 * threads ? threads : 1;
#pragma omp parallel for num_threads(threads) if (parts > 1)
  for (int64_t part = 0; part < parts; ++part) {
    dispatch(is_bfloat16, [&](auto type) {
      for (int64_t row = rows * part / parts; row < rows * (part + 1) / parts; ++row) run(type, row);
    });
  }
}

constexpr int64_t kRowsInChunk = 64;

// Calls run(type, first row, end row) for fixed chunks, so no sum depends on the thread count.
template <typename Run>
void for_row_chunks(int64_t rows, int64_t is_bfloat16, int64_t threads, Run run) {
#pragma omp parallel for num_threads(threads) if (rows > kRowsInChunk)
  for (int64_t first = 0; first < rows; first += kRowsInChunk) {
    dispatch(is_bfloat16, [&](auto type) { run(type, first, std::min(rows, first + kRowsInChunk)); });
  }
}

template <typename... Arguments, size_t... kPlaces>
void call_with_words(void (*kernel)(Arguments...), const int64_t* words,
                     std::index_sequence<kPlaces...>) {
  kernel(bits_as<Arguments>(words[kPlaces])...);
}

// Returns how many words the kernel took.
template <typename... Arguments>
int64_t call_with_words(void (*kernel)(Arguments...), const int64_t* words) {
  call_with_words(kernel, words, std::index_sequence_for<Arguments...>{});
  return sizeof...(Arguments);
}

// Gives a kernel the second entry that `replay` calls, which takes the arguments as an array.
#define REPLAYABLE(kernel) \
  EXPORT int64_t kernel##_with_words(const int64_t* words) { return call_with_words(kernel, words); }
