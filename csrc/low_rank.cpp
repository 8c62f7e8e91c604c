// out += (x down^T) up^T in one call, since an adapter's two products are too small to be worth
// a call each in a decode step. torch's products are the reference.
#include <vector>

#include "tiles.h"

namespace {

constexpr int64_t kRowsAtOnce = 18, kColumnsAtOnce = 256;

int64_t padded(int64_t count) { return (count + kLanes - 1) / kLanes * kLanes; }

template <typename Isa, typename T>
void add_to_rows(const T* x, Rows<const T> down, Rows<const T> up, T* out, int64_t rows,
                 int64_t inputs, int64_t rank, int64_t outputs) {
  const int64_t lanes = down.stride;
  std::vector<float> wide(rows * inputs), low(rows * lanes);
  for (int64_t i = 0; i < rows * inputs; ++i) wide[i] = widen(x[i]);
  multiply_columns<Isa>({low.data(), lanes}, {wide.data(), inputs, 1},
                        [=](int64_t j) { return down.from(0, j); }, rows, lanes, inputs);
  for (float& value : low) {  // The trainer rounds it here too.
    T rounded;
    store(&rounded, value);
    value = widen(rounded);
  }
  for (int64_t first = 0; first < outputs; first += kColumnsAtOnce) {
    const int64_t count = std::min(kColumnsAtOnce, outputs - first);
    alignas(64) float sums[kRowsAtOnce][kColumnsAtOnce];
    for (int64_t r = 0; r < rows; ++r) std::fill_n(sums[r], padded(count), 0);
    multiply_columns<Isa>({sums[0], kColumnsAtOnce}, {low.data(), lanes, 1},
                          [=](int64_t j) { return up.from(0, first + j); }, rows, padded(count),
                          rank);
    for (int64_t r = 0; r < rows; ++r) {
      T* row = out + r * outputs + first;
      for (int64_t j = 0; j < count; ++j) store(row + j, widen(row[j]) + sums[r][j]);
    }
  }
}

}  // namespace

// x: [rows, inputs]. down: [inputs, rank] and up: [rank, outputs], with their rows padded to
// multiples of kLanes. out: [rows, outputs].
EXPORT void add_low_rank(void* x, void* down, void* up, void* out, int64_t rows, int64_t inputs,
                         int64_t rank, int64_t outputs, int64_t is_bfloat16, int64_t threads) {
  const int64_t share = std::clamp<int64_t>((rows + threads - 1) / threads, 1, kRowsAtOnce);
#pragma omp parallel for num_threads(threads)
  for (int64_t first = 0; first < rows; first += share) {
    vectorised([=](auto isa) {
      with_element_type(is_bfloat16, [=](auto type) {
        using T = std::remove_pointer_t<decltype(type)>;
        add_to_rows<decltype(isa), T>(as(x, type) + first * inputs, {as(down, type), padded(rank)},
                                      {as(up, type), padded(outputs)},
                                      as(out, type) + first * outputs,
                                      std::min(share, rows - first), inputs, rank, outputs);
      });
    });
  }
}
REPLAYABLE(add_low_rank)
