// fp32 matrix products over a right operand that is packed into panels. torch's is the reference.
//
// A panel is a tile's columns for the whole depth, so a tile reads it straight through.
#include <memory>

#include "tiles.h"

namespace {

// So much of a panel's depth stays in the first cache, and a block of left rows in the second.
constexpr int64_t kMostRows = 156, kMostDepth = 288;

template <typename Isa>
constexpr int64_t kPanel = kTileGroups<Isa> * kLanes;

struct Strided {
  const float* data;
  int64_t lane_stride, depth_stride;
};

// to[depth, kCount] = the first `lanes` lanes of `from`, and zeros after them.
template <int64_t kCount>
void pack(float* __restrict to, Strided from, int64_t lanes, int64_t depth) {
  if (lanes >= kCount && from.lane_stride == 1) {
    for (int64_t k = 0; k < depth; ++k) {
      std::memcpy(to + k * kCount, from.data + k * from.depth_stride, 4 * kCount);
    }
    return;
  }
  if (lanes < kCount) std::fill(to, to + depth * kCount, 0);
  for (int64_t first = 0; first < std::min(lanes, kCount); first += 8) {
    const int64_t count = std::min<int64_t>(std::min(lanes, kCount) - first, 8);
    const float* source = from.data + first * from.lane_stride;
    with_constant<std::min<int64_t>(kCount, 8)>(count, [&](auto fixed) {
      for (int64_t k = 0; k < depth; ++k) {
        for (int i = 0; i < decltype(fixed)::value; ++i) {
          to[k * kCount + first + i] = source[i * from.lane_stride + k * from.depth_stride];
        }
      }
    });
  }
}

// One tile of c, whose last panel may have fewer columns than the tile.
template <typename Isa, int kRows, typename Right>
INLINE void multiply_panel(Rows<float> c, int64_t columns, Left a, const Right& panel,
                           int64_t depth, bool adds) {
  constexpr int64_t kWidth = kPanel<Isa>;
  float spare[kRows * kWidth];
  const bool is_partial = columns < kWidth;
  const Rows<float> tile = is_partial ? Rows<float>{spare, kWidth} : c;
  if (is_partial) std::fill(spare, spare + kRows * kWidth, 0);
  for (int r = 0; is_partial && adds && r < kRows; ++r) {
    std::copy_n(c.from(r).data, columns, tile.from(r).data);
  }
  multiply_tile<Isa, kRows, kTileGroups<Isa>>(tile, a, panel, depth, adds);
  for (int r = 0; is_partial && r < kRows; ++r) {
    std::copy_n(tile.from(r).data, columns, c.from(r).data);
  }
}

// A panel that comes from memory. Each tile that reads it fetches a share of the next panel.
template <int64_t kWidth>
struct StreamedPanel {
  const float* data;
  const char* ahead;
  int64_t bytes_a_step;

  INLINE Rows<const float> from(int64_t row, int64_t column) const {
    if (column % kLanes == 0) __builtin_prefetch(ahead + row * bytes_a_step + 4 * column, 0, 2);
    return {data + row * kWidth + column, kWidth};
  }
};

}  // namespace

EXPORT int64_t panel_width() {
  return vectorised([](auto isa) { return kPanel<decltype(isa)>; });
}

// weight: [outputs, depth]. packed: [panels, depth, panel_width()].
EXPORT void pack_weight(const float* weight, float* packed, int64_t outputs, int64_t depth,
                        int64_t /* is_bfloat16 */, int64_t threads) {
  const int64_t width = panel_width();
#pragma omp parallel for num_threads(threads)
  for (int64_t j = 0; j < outputs; j += width) {
    vectorised([=](auto isa) {
      pack<kPanel<decltype(isa)>>(packed + j * depth, {weight + j * depth, depth, 1}, outputs - j,
                                  depth);
    });
  }
}

// out[rows, outputs] = x[rows, depth] weight^T, for the few rows of a decode step.
// packed: where the packed weight's address is.
EXPORT void packed_linear(const float* x, const float* const* packed, float* out, int64_t rows,
                          int64_t depth, int64_t outputs, int64_t /* is_bfloat16 */,
                          int64_t threads) {
  const int64_t width = panel_width();
#pragma omp parallel for num_threads(threads)
  for (int64_t j = 0; j < outputs; j += width) {
    vectorised([=](auto isa) {
      using Isa = decltype(isa);
      const float* panel = *packed + j * depth;
      const int64_t bytes_a_step = count_of(4 * width, count_of(rows, kTileRows<Isa>));
      const char* ahead = reinterpret_cast<const char*>(panel + width * depth);
      for_row_tiles<Isa>(rows, [&](auto tile_rows, int64_t first) {
        multiply_panel<Isa, decltype(tile_rows)::value>(
            {out + first * outputs + j, outputs}, outputs - j, {x + first * depth, depth, 1},
            StreamedPanel<kPanel<Isa>>{panel, ahead, bytes_a_step}, depth, false);
        ahead += bytes_a_step * depth;
      });
    });
  }
}
REPLAYABLE(packed_linear)

// c[rows, columns] = a[rows, depth] b[depth, columns]. No size is 0, c is contiguous, and the
// others have any strides.
EXPORT void product(const float* a, const float* b, float* c, int64_t rows, int64_t depth,
                    int64_t columns, int64_t a_row_stride, int64_t a_depth_stride,
                    int64_t b_depth_stride, int64_t b_column_stride, int64_t /* is_bfloat16 */,
                    int64_t threads) {
  const int64_t width = panel_width(), panels = count_of(columns, width);
  const int64_t slice = count_of(depth, count_of(depth, kMostDepth));
  // Every thread gets as many blocks, each of whole tiles.
  const int64_t blocks = count_of(rows, kMostRows * threads) * threads;
  const int64_t block_rows = count_of(rows, 6 * blocks) * 6;
  const auto storage = std::unique_ptr<float[]>(new float[panels * width * slice + kLanes]);
  float* right = storage.get() + (-reinterpret_cast<uintptr_t>(storage.get()) % 64) / 4;
#pragma omp parallel num_threads(threads)
  for (int64_t start = 0; start < depth; start += slice) {
    const int64_t steps = std::min(slice, depth - start);
#pragma omp for
    for (int64_t j = 0; j < columns; j += width) {
      const Strided from{b + start * b_depth_stride + j * b_column_stride, b_column_stride,
                         b_depth_stride};
      vectorised([=](auto isa) {
        pack<kPanel<decltype(isa)>>(right + j * steps, from, columns - j, steps);
      });
    }
#pragma omp for schedule(dynamic)
    for (int64_t block = 0; block < blocks; ++block) {
      vectorised([=](auto isa) {
        using Isa = decltype(isa);
        constexpr int kRows = kTileRows<Isa>;
        const int64_t top = block * block_rows, height = std::min(block_rows, rows - top);
        alignas(64) float left[kMostRows * kMostDepth];
        for (int64_t r = 0; r < height; r += kRows) {
          const float* from = a + (top + r) * a_row_stride + start * a_depth_stride;
          pack<kRows>(left + r * steps, {from, a_row_stride, a_depth_stride}, height - r, steps);
        }
        const int64_t lines_a_tile = count_of(width * steps / kLanes * kRows, block_rows);
        for (int64_t j = 0; j < columns; j += width) {
          const float* ahead = right + (j + width) * steps;
          for (int64_t r = 0; r < height; r += kRows) {
            float* tile = c + (top + r) * columns + j;
            for (int64_t i = 0; i < kRows * width; i += kLanes) {
              __builtin_prefetch(tile + (kRows + i / kPanel<Isa>) * columns + i % kPanel<Isa>);
            }
            for (int64_t i = 0; i < lines_a_tile; ++i, ahead += kLanes) {
              __builtin_prefetch(ahead, 0, 2);
            }
            with_constant<kRows>(height - r, [&](auto tile_rows) {
              multiply_panel<Isa, decltype(tile_rows)::value>(
                  {tile, columns}, columns - j, {left + r * steps, 1, kRows},
                  Rows<const float>{right + j * steps, kPanel<Isa>}, steps, start > 0);
            });
          }
        }
      });
    }
  }
}
REPLAYABLE(product)
