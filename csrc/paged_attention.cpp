// Attention of new tokens over KV pages, read in place, for both prefill and decode.
// megatron_rl/ops/paged_attention.py is the reference, and ops/pages.py describes the spans.
#include "spans.h"

namespace {

struct Shape {
  int64_t kv_heads, queries, dim, window;
  float scale;
};

// One sequence's pages, for one KV head.
template <typename T>
struct Pages {
  T *keys, *values;
  const int32_t* numbers;
  int64_t stride;

  INLINE T* keys_of(int64_t page) const { return keys + numbers[page] * stride; }
  INLINE T* values_of(int64_t page) const { return values + numbers[page] * stride; }
};

// The keys of several pages, side by side. One page alone gives too few sums to keep a core busy.
// Pages lie anywhere, so in decoding it also fetches their values, and the keys that come next.
template <typename T, bool kFetches>
struct KeyPages {
  T *keys[4], *values[4], *next[4];

  INLINE KeyPages(const Pages<T>& pages, int64_t first, int64_t used) {
    for (int i = 0; i < 4; ++i) {
      keys[i] = pages.keys_of(std::min(first + i, used - 1));
      values[i] = pages.values_of(std::min(first + i, used - 1));
      next[i] = pages.keys_of(std::min(first + i + 4, used - 1));
    }
  }

  INLINE Rows<T> from(int64_t row, int64_t column) const {
    if (kFetches && column % kLanes == 0) {
      __builtin_prefetch(values[column / kLanes] + row * kLanes, 0, 2);
      __builtin_prefetch(next[column / kLanes] + row * kLanes);
    }
    return {keys[column / kLanes] + row * kLanes + column % kLanes, 0};
  }
};

template <typename T>
void store_token(const T* key, const T* value, const Pages<T>& pages, int64_t place, int64_t dim) {
  T* column = pages.keys_of(place / kLanes) + place % kLanes;
  for (int64_t d = 0; d < dim; ++d) column[d * kLanes] = key[d];
  std::copy(value, value + dim, pages.values_of(place / kLanes) + place % kLanes * dim);
}

// Attends with the span's rows from `first` on. `query` and `out` point at the span's first token
// and this KV head's first query head, and `sinks` at that head.
template <typename T>
void attend(const T* query, T* out, const T* sinks, Pages<T> pages, const Span& span,
            int64_t first, const Shape& shape, std::vector<float>& scratch) {
  const int64_t queries = shape.queries, dim = shape.dim;
  const int64_t rows = std::min(kBlockRows, span.count * queries - first);
  const auto visible_own = [&](int64_t r) { return span.cached + (first + r) / queries + 1; };
  const auto place = [&](int64_t r) {
    return ((first + r) / queries * shape.kv_heads * queries + (first + r) % queries) * dim;
  };
  const Sight sight{span.shared, shape.window};
  const int64_t own_start = padded(span.shared), end = own_start + visible_own(rows - 1);
  const int64_t begin = sight.begin(visible_own(0)), width = padded(end) - begin;
  const int64_t used = width / kLanes;
  pages.numbers += begin / kLanes;  // The entries before these may be stale.

  scratch.assign(rows * (2 * dim + width), 0);
  float *scaled = scratch.data(), *sums = scaled + rows * dim, *scores = sums + rows * dim;
  for (int64_t r = 0; r < rows; ++r) {
    widen_scaled(scaled + r * dim, query + place(r), dim, shape.scale);
  }
  const auto score = [=](auto fetches) {
    vectorised([=](auto isa) {
      const auto keys = [=](int64_t column) {
        return KeyPages<T, decltype(fetches)::value>(pages, column / kLanes, used);
      };
      multiply_columns<decltype(isa)>({scores, width}, {scaled, dim, 1}, keys, rows, width, dim);
    });
  };
  span.count == 1 ? score(std::true_type{}) : score(std::false_type{});
  float totals[kBlockRows];
  for (int64_t r = 0; r < rows; ++r) {
    sight.mask(scores + r * width, visible_own(r), begin, width);
    totals[r] = exponentiate(scores + r * width, width, sink_of(sinks, (first + r) % queries)).total;
  }
  for (int64_t start = 0; start < width; start += kLanes) {
    // An empty place may hold anything, even a NaN, so it stays out of the product.
    const int64_t at = begin + start;
    const int64_t filled = std::min(kLanes, (at < own_start ? span.shared : end) - at);
    multiply_add({sums, dim}, {scores + start, width, 1},
                 Rows<T>{pages.values_of(start / kLanes), dim}, rows, dim, filled);
  }
  for (int64_t r = 0; r < rows; ++r) {
    store_scaled(out + place(r), sums + r * dim, dim, 1 / totals[r]);
  }
}

}  // namespace

// query, out: [tokens, kv_heads * queries, dim]. key, value: [tokens, kv_heads, dim].
// cache: the addresses of the keys [pages, kv_heads, dim, 16] and values [pages, kv_heads, 16, dim].
// table: [slots, table_width]. sinks: [kv_heads * queries], or null.
EXPORT void paged_attention(void* query, void* key, void* value, void* out, void* sinks,
                            void* const* cache, const int32_t* table, const Span* spans,
                            int64_t span_count, int64_t table_width, int64_t kv_heads,
                            int64_t queries, int64_t dim, int64_t window, double scale,
                            int64_t is_bfloat16, int64_t threads) {
  const Shape shape{kv_heads, queries, dim, window, static_cast<float>(scale)};
  const auto blocks = row_blocks(spans, span_count, queries);
  const int64_t block_count = blocks.size();
  with_element_type(is_bfloat16, [&](auto t) {
    using T = std::remove_pointer_t<decltype(t)>;
    const auto pages_of = [&](const Span& span, int64_t head) {
      return Pages<T>{as(cache[0], t) + head * dim * kLanes, as(cache[1], t) + head * dim * kLanes,
                      table + span.slot * table_width, kv_heads * dim * kLanes};
    };
#pragma omp parallel num_threads(threads)
    {
#pragma omp for
      for (int64_t item = 0; item < span_count * kv_heads; ++item) {
        const Span& span = spans[item % span_count];
        const int64_t head = item / span_count;
        for (int64_t i = 0; i < span.count; ++i) {
          const int64_t at = ((span.first + i) * kv_heads + head) * dim;
          store_token(as(key, t) + at, as(value, t) + at, pages_of(span, head),
                      padded(span.shared) + span.cached + i, dim);
        }
      }
      std::vector<float> scratch;
      // Head by head, so that a group's shared pages are read from memory once.
#pragma omp for schedule(dynamic, 4) nowait
      for (int64_t item = 0; item < block_count * kv_heads; ++item) {
        const Span& span = *blocks[item % block_count].first;
        const int64_t head = item / block_count, at = (span.first * kv_heads + head) * queries * dim;
        const T* own_sinks = sinks ? as(sinks, t) + head * queries : nullptr;
        attend(as(query, t) + at, as(out, t) + at, own_sinks, pages_of(span, head), span,
               blocks[item % block_count].second, shape, scratch);
      }
    }
  });
}
