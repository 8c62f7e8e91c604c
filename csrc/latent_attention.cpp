// Attention over pages of latents, for both prefill and decode. All the heads share one key a
// token, and its first numbers are also the value.
// megatron_rl/ops/paged_attention.py is the reference.
//
// The rows fill a vector's lanes here, so that one layout of a page serves both products. The
// softmax is kept up page by page, and so each page is read from memory once.
#include "spans.h"

namespace {

struct Shape {
  int64_t heads, dim, latent;
  float scale;
};

// Floats that start on a cache line, so that no vector straddles two.
class Aligned {
 public:
  void assign_zeros(int64_t count) { lines_.assign(count / kLanes, {}); }
  float* at(int64_t place = 0) { return reinterpret_cast<float*>(lines_.data()) + place; }

 private:
  struct alignas(64) Line {
    float lanes[kLanes];
  };
  std::vector<Line> lines_;
};

// The queries, as a product's right side. Pages lie anywhere, so it also fetches the next one.
template <typename T>
struct Queries {
  Rows<float> by_dim;
  const T* next_page;

  INLINE Rows<float> from(int64_t row, int64_t column) const {
    if (column == 0) __builtin_prefetch(next_page + row * kLanes, 0, 2);
    return by_dim.from(row, column);
  }
};

// A block of rows on its way through a sequence's pages.
class Block {
 public:
  explicit Block(const Shape& shape)
      : shape_(shape), stride_(padded(shape.dim)), width_(padded(shape.latent)) {
    page_.assign_zeros(kLanes * stride_);
  }

  template <typename T>
  void start(const T* query, int64_t rows) {
    rows_ = rows, lanes_ = padded(rows);
    queries_.assign_zeros(shape_.dim * lanes_);
    sums_.assign_zeros(rows * width_);
    std::fill_n(tops_, kBlockRows, -INFINITY);
    std::fill_n(totals_, kBlockRows, 0);
    for (int64_t r = 0; r < rows; ++r) {
      for (int64_t d = 0; d < shape_.dim; ++d) {
        *queries_.at(d * lanes_ + r) = widen(query[r * shape_.dim + d]) * shape_.scale;
      }
    }
  }

  // Attends to a page's first `filled` tokens. Token t is hidden from the first hidden(t) rows.
  template <typename T, typename Hidden>
  void add_page(const T* page, const T* next_page, int64_t filled, Hidden hidden) {
    for (int64_t t = 0; t < filled; ++t) {
      widen_scaled(page_.at(t * stride_), page + t * shape_.dim, shape_.dim, 1);
    }
    std::fill_n(scores_, filled * lanes_, 0);
    vectorised([&](auto isa) {
      const auto queries = [&](int64_t lane) { return Queries<T>{{queries_.at(lane), lanes_}, next_page}; };
      multiply_columns<decltype(isa)>({scores_, lanes_}, {page_.at(), stride_, 1}, queries, filled,
                                      lanes_, shape_.dim);
    });
    for (int64_t t = 0; t < filled; ++t) {
      std::fill_n(scores_ + t * lanes_, std::clamp<int64_t>(hidden(t), 0, rows_), -INFINITY);
    }
    vectorised([&](auto) { weigh(filled); });
    multiply_add({sums_.at(), width_}, {scores_, 1, lanes_}, Rows<float>{page_.at(), stride_},
                 rows_, width_, filled);
  }

  template <typename T>
  void finish(T* out) {
    for (int64_t r = 0; r < rows_; ++r) {
      store_scaled(out + r * shape_.latent, sums_.at(r * width_), shape_.latent, 1 / totals_[r]);
    }
  }

 private:
  // Turns the scores into weights. Where a row has a new top score, its earlier sums shrink.
  INLINE void weigh(int64_t filled) {
    for (int64_t first = 0; first < lanes_; first += kLanes) {
      float tops[kLanes], kept[kLanes], *totals = totals_ + first;
      std::copy_n(tops_ + first, kLanes, tops);
      for (int64_t t = 0; t < filled; ++t) {
        const float* scores = scores_ + t * lanes_ + first;
#pragma omp simd
        for (int i = 0; i < kLanes; ++i) tops[i] = scores[i] > tops[i] ? scores[i] : tops[i];
      }
#pragma omp simd
      for (int i = 0; i < kLanes; ++i) totals[i] *= kept[i] = exp_nonpositive(tops_[first + i] - tops[i]);
      std::copy_n(tops, kLanes, tops_ + first);
      for (int64_t t = 0; t < filled; ++t) {
        float* scores = scores_ + t * lanes_ + first;
#pragma omp simd
        for (int i = 0; i < kLanes; ++i) totals[i] += scores[i] = exp_nonpositive(scores[i] - tops[i]);
      }
      for (int64_t r = first; r < std::min(rows_, first + kLanes); ++r) {
        const float share = kept[r - first];
        if (share == 1) continue;
        float* sums = sums_.at(r * width_);
        for (int64_t j = 0; j < width_; ++j) sums[j] *= share;
      }
    }
  }

  const Shape shape_;
  const int64_t stride_, width_;
  int64_t rows_, lanes_;
  Aligned page_, queries_, sums_;  // [tokens, stride_], [dim, lanes_] and [rows_, width_].
  alignas(64) float scores_[kLanes * kBlockRows], tops_[kBlockRows], totals_[kBlockRows];
};

}  // namespace

// query: [tokens, heads, dim]. key: [tokens, dim]. out: [tokens, heads, latent].
// cache: first the address of the keys [pages, 16, dim]. table: [slots, table_width].
EXPORT void latent_attention(void* query, void* key, void* out, void* const* cache,
                             const int32_t* table, const Span* spans, int64_t span_count,
                             int64_t table_width, int64_t heads, int64_t dim, int64_t latent,
                             double scale, int64_t is_bfloat16, int64_t threads) {
  const auto blocks = row_blocks(spans, span_count, heads);
  with_element_type(is_bfloat16, [&](auto t) {
    const auto key_at = [&](const Span& span, int64_t place) {
      const int64_t page = table[span.slot * table_width + place / kLanes];
      return as(cache[0], t) + (page * kLanes + place % kLanes) * dim;
    };
#pragma omp parallel num_threads(threads)
    {
#pragma omp for
      for (int64_t item = 0; item < span_count; ++item) {
        const Span& span = spans[item];
        for (int64_t i = 0; i < span.count; ++i) {
          std::copy_n(as(key, t) + (span.first + i) * dim, dim,
                      key_at(span, padded(span.shared) + span.cached + i));
        }
      }
      Block block({heads, dim, latent, static_cast<float>(scale)});
#pragma omp for schedule(dynamic) nowait
      for (size_t item = 0; item < blocks.size(); ++item) {
        const Span& span = *blocks[item].first;
        const int64_t first = blocks[item].second, at = span.first * heads + first;
        const int64_t rows = std::min(kBlockRows, span.count * heads - first);
        const int64_t own_start = padded(span.shared), new_start = own_start + span.cached;
        const int64_t end = new_start + (first + rows - 1) / heads + 1;
        block.start(as(query, t) + at * dim, rows);
        for (int64_t start = 0; start < end; start += kLanes) {
          const int64_t filled = std::min(kLanes, (start < own_start ? span.shared : end) - start);
          const int64_t next = start + kLanes < end ? start + kLanes : start;
          block.add_page(key_at(span, start), key_at(span, next), filled,
                         [&](int64_t token) { return (start + token - new_start) * heads - first; });
        }
        block.finish(as(out, t) + at * latent);
      }
    }
  });
}
REPLAYABLE(latent_attention)
