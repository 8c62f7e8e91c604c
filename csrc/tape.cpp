// Replays a run of a tape's kernel calls without Python, whose code the weights push out of the
// caches between any two calls. Its copies and sums are kernels too, so that the runs are long.
#include "common.h"

// words: for each call, the address of a REPLAYABLE kernel's entry and then its arguments.
EXPORT void replay(const int64_t* words, int64_t calls) {
  for (int64_t call = 0; call < calls; ++call) {
    words += 1 + bits_as<int64_t (*)(const int64_t*)>(words[0])(words + 1);
  }
}

// to, contiguous, and from, strided: [outer, inner, bytes]. The strides are in bytes.
EXPORT void copy_rows(char* to, const char* from, int64_t outer, int64_t inner, int64_t bytes,
                      int64_t outer_stride, int64_t inner_stride, int64_t /* is_bfloat16 */,
                      int64_t threads) {
  for_rows(outer, inner * bytes / 4, false, threads, [&](auto, int64_t i) {
    for (int64_t j = 0; j < inner; ++j) {
      std::memcpy(to + (i * inner + j) * bytes, from + i * outer_stride + j * inner_stride, bytes);
    }
  });
}
REPLAYABLE(copy_rows)

// Both are [rows, width].
EXPORT void add_rows(void* sums, void* terms, int64_t rows, int64_t width, int64_t is_bfloat16,
                     int64_t threads) {
  for_rows(rows, width, is_bfloat16, threads, [&](auto t, int64_t row) {
    const auto to = as(sums, t) + row * width, from = as(terms, t) + row * width;
    for (int64_t i = 0, count = width; i < count; ++i) store(to + i, widen(to[i]) + widen(from[i]));
  });
}
REPLAYABLE(add_rows)
