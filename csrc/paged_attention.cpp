// Attention of new tokens over KV pages, read in place, for both prefill and decode.
// megatron_rl/ops/paged_attention.py is the reference, and ops/pages.py describes the spans.
#include "spans.h"

namespace {

struct Shape {
  int64_t kv_heads, queries, dim, window;
  float scale;
  bool decodes;  // Then each span has one token, and none sees another's.
};

// A thread's memory, which it keeps from block to block.
struct Scratch {
  std::vector<float> numbers;
  std::vector<const char*> pieces;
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

// Rows that attend together: those of one span from `first` on, or all of several siblings that
// each have one token. Siblings then read their prefix once.
struct Block {
  const Span* spans;
  int64_t count, first;
};

// Some of a block's rows, and the places from `begin` to `end` that they see in the same pages.
template <typename T>
struct Part {
  Pages<T> pages;
  int64_t row, rows, begin, end;

  INLINE int64_t last_page() const { return (end - 1) / kLanes; }
};

// The keys of several pages, side by side. One page alone gives too few sums to keep a core busy.
template <typename T>
struct KeyPages {
  T* keys[4];

  INLINE KeyPages(const Part<T>& part, int64_t first) {
    for (int i = 0; i < 4; ++i) keys[i] = part.pages.keys_of(std::min(first + i, part.last_page()));
  }

  INLINE Rows<T> from(int64_t row, int64_t column) const {
    return {keys[column / kLanes] + row * kLanes + column % kLanes, 0};
  }
};

// Decoding does little with a page, which may lie anywhere. So it fetches a block's pages ahead of
// their use, at an even pace, and four at a time, which the processor follows as four streams.
class PageFetcher {
 public:
  // `pieces` is scratch. `tile_rows` of a part's rows read its pages together.
  template <typename T>
  PageFetcher(const Part<T>* parts, int64_t count, int64_t dim, int64_t tile_rows,
              std::vector<const char*>& pieces) {
    pieces.clear();
    const int64_t page_bytes = dim * kLanes * sizeof(T);
    const char* pages[kStreams];
    int64_t listed = 0, reads = 0;
    const auto list = [&](const void* page) {
      pages[listed++ % kStreams] = static_cast<const char*>(page);
      // The first pages are needed at once.
      for (int64_t at = 0; listed % kStreams == 0 && listed > kStreams && at < page_bytes; at += kPiece) {
        for (const char* one : pages) pieces.push_back(one + at);
      }
    };
    for (const bool are_keys : {true, false}) {
      for (const Part<T>* part = parts; part < parts + count; ++part) {
        for (int64_t page = part->begin / kLanes; page <= part->last_page(); ++page) {
          list(are_keys ? part->pages.keys_of(page) : part->pages.values_of(page));
          reads += dim * count_of(part->rows, tile_rows);
        }
      }
    }
    while (listed % kStreams) list(pages[listed % kStreams - 1]);
    next_ = pieces.data(), end_ = next_ + pieces.size();
    pace_ = listed * page_bytes / kLine, cost_ = reads * kStreams;
  }

  // A tile is about to read so many times kLanes numbers.
  INLINE void operator()(int64_t reads) {
    if ((owed_ += reads * pace_) > 0 && next_ < end_) {
      owed_ -= cost_;
      for (int i = 0; i < kStreams; ++i) __builtin_prefetch(next_[i] + offset_, 0, 2);
      if ((offset_ += kLine) == kPiece) offset_ = 0, next_ += kStreams;
    }
  }

 private:
  static constexpr int64_t kStreams = 4, kLine = 64, kPiece = 512;  // Any page is whole pieces.

  const char *const *next_, *const *end_;
  int64_t pace_, cost_, owed_ = 0, offset_ = 0;
};

template <typename T>
void store_key(const T* key, const Pages<T>& pages, int64_t place, int64_t dim) {
  T* column = pages.keys_of(place / kLanes) + place % kLanes;
  for (int64_t d = 0; d < dim; ++d) column[d * kLanes] = key[d];
}

template <typename T>
void store_value(const T* value, const Pages<T>& pages, int64_t place, int64_t dim) {
  std::copy_n(value, dim, pages.values_of(place / kLanes) + place % kLanes * dim);
}

std::vector<Block> blocks_of(const Span* spans, int64_t count, const Shape& shape, int64_t threads) {
  // Every thread should get a few blocks. In a window, siblings see different parts of a prefix.
  const int64_t most_siblings = std::min(kBlockRows / shape.queries, count * shape.kv_heads / (3 * threads));
  std::vector<Block> blocks;
  for (const auto& [span, first] : row_blocks(spans, count, shape.queries)) {
    const bool has_sibling = shape.decodes && span->siblings && !blocks.empty();
    if (has_sibling && !shape.window && blocks.back().count < most_siblings) {
      ++blocks.back().count;
    } else {
      blocks.push_back({span, 1, first});
    }
  }
  return blocks;
}

// They point at a block's first token, and at one KV head or the first of its query heads.
template <typename T>
struct Tensors {
  const T *query, *key, *value, *sinks;
  T* out;
};

// In decoding it also stores the new keys and values, once their pages have been fetched.
template <typename Isa, bool kDecodes, typename T, typename PagesOf>
void attend(const Tensors<T>& tensors, PagesOf pages_of, const Block& block, const Shape& shape,
            Scratch& scratch) {
  const Span& span = block.spans[0];
  const int64_t queries = shape.queries, dim = shape.dim, first = block.first;
  const int64_t rows = std::min(kBlockRows, block.count * span.count * queries - first);
  int64_t places[kBlockRows], visible_own[kBlockRows];
  for (int64_t r = 0, token = first / queries, head = first % queries; r < rows; ++r) {
    places[r] = (token * shape.kv_heads * queries + head) * dim;
    visible_own[r] = block.count > 1 ? block.spans[token].cached + 1 : span.cached + token + 1;
    if (++head == queries) head = 0, ++token;
  }
  const Sight sight{span.shared, shape.window};
  const int64_t own_start = padded(span.shared);
  const int64_t begin = sight.begin(visible_own[0]);  // The table's entries before it may be stale.
  const int64_t width = own_start + padded(*std::max_element(visible_own, visible_own + rows)) - begin;

  // An empty place may hold anything, even a NaN, so the prefix ends where its tokens do.
  Part<T> parts[kBlockRows + 1];
  int64_t part_count = 0;
  if (begin < own_start) parts[part_count++] = {pages_of(span), 0, rows, begin, span.shared};
  for (int64_t i = 0, each = rows / block.count; i < block.count; ++i) {
    parts[part_count++] = {pages_of(block.spans[i]), i * each, each, std::max(begin, own_start),
                           own_start + visible_own[(i + 1) * each - 1]};
  }

  const int64_t first_own = part_count - block.count, token_stride = shape.kv_heads * dim;
  auto fetcher = [&] {
    if constexpr (kDecodes) return PageFetcher(parts, part_count, dim, kTileRows<Isa>, scratch.pieces);
    else return NoFetcher{};
  }();

  std::vector<float>& numbers = scratch.numbers;
  numbers.resize(std::max<size_t>(numbers.size(), rows * (2 * dim + width) + kLanes));
  float* scaled = numbers.data() + (-reinterpret_cast<uintptr_t>(numbers.data()) % 64) / 4;
  const Rows<float> sums{scaled + rows * dim, dim}, scores{scaled + 2 * rows * dim, width};
  for (int64_t r = 0; r < rows; ++r) {
    widen_scaled(scaled + r * dim, tensors.query + places[r], dim, shape.scale);
  }
  for (int64_t i = 0; i < part_count; ++i) {
    const Part<T>& part = parts[i];
    if (kDecodes && i >= first_own) {
      store_key(tensors.key + (i - first_own) * token_stride, part.pages, part.end - 1, dim);
    }
    multiply_columns<Isa>(
        scores.from(part.row, part.begin - begin), {scaled + part.row * dim, dim, 1},
        [&](int64_t column) { return KeyPages<T>(part, (part.begin + column) / kLanes); },
        part.rows, padded(part.end) - part.begin, dim, false, fetcher);
  }
  float totals[kBlockRows];
  for (int64_t r = 0; r < rows; ++r) {
    const int64_t used = own_start + padded(visible_own[r]) - begin;
    const float sink = sink_of(tensors.sinks, (first + r) % queries);
    sight.mask(scores.from(r).data, visible_own[r], begin, kDecodes ? used : width);
    totals[r] = exponentiate(scores.from(r).data, kDecodes ? used : width, sink).total;
  }
  for (int64_t i = 0; i < part_count; ++i) {
    const Part<T>& part = parts[i];
    for (int64_t at = part.begin; at < part.end; at += kLanes) {
      if (kDecodes && i >= first_own && at + kLanes >= part.end) {
        store_value(tensors.value + (i - first_own) * token_stride, part.pages, part.end - 1, dim);
      }
      const Rows<T> values{part.pages.values_of(at / kLanes), dim};
      multiply_columns<Isa>(
          sums.from(part.row), {scores.from(part.row, at - begin).data, width, 1},
          [=](int64_t column) { return values.from(0, column); }, part.rows, dim,
          std::min(kLanes, part.end - at), at > begin, fetcher);
    }
  }
  for (int64_t r = 0; r < rows; ++r) {
    store_scaled(tensors.out + places[r], sums.from(r).data, dim, 1 / totals[r]);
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
                            int64_t decodes, int64_t is_bfloat16, int64_t threads) {
  const Shape shape{kv_heads, queries, dim, window, static_cast<float>(scale), decodes != 0};
  const auto blocks = blocks_of(spans, span_count, shape, threads);
  const int64_t block_count = blocks.size();
  with_element_type(is_bfloat16, [&](auto t) {
    using T = std::remove_pointer_t<decltype(t)>;
    const auto pages_of = [&](const Span& span, int64_t head) {
      return Pages<T>{as(cache[0], t) + head * dim * kLanes, as(cache[1], t) + head * dim * kLanes,
                      table + span.slot * table_width, kv_heads * dim * kLanes};
    };
#pragma omp parallel num_threads(threads)
    {
      if (!decodes) {
#pragma omp for
        for (int64_t item = 0; item < span_count * kv_heads; ++item) {
          const Span& span = spans[item % span_count];
          const int64_t head = item / span_count, place = padded(span.shared) + span.cached;
          for (int64_t i = 0; i < span.count; ++i) {
            const int64_t at = ((span.first + i) * kv_heads + head) * dim;
            store_key(as(key, t) + at, pages_of(span, head), place + i, dim);
            store_value(as(value, t) + at, pages_of(span, head), place + i, dim);
          }
        }
      }
      Scratch scratch;
      // Head by head, so that a prompt's pages are read from memory once.
#pragma omp for schedule(dynamic) nowait
      for (int64_t item = 0; item < block_count * kv_heads; ++item) {
        const Block& block = blocks[item % block_count];
        const int64_t head = item / block_count, at = (block.spans->first * kv_heads + head) * dim;
        const Tensors<T> tensors{as(query, t) + at * queries, as(key, t) + at, as(value, t) + at,
                                 sinks ? as(sinks, t) + head * queries : nullptr,
                                 as(out, t) + at * queries};
        const auto pages = [&](const Span& span) { return pages_of(span, head); };
        const auto run = [&](auto in_decoding) {
          vectorised([&](auto isa) {
            attend<decltype(isa), decltype(in_decoding)::value>(tensors, pages, block, shape, scratch);
          });
        };
        decodes ? run(std::true_type{}) : run(std::false_type{});
      }
    }
  });
}
REPLAYABLE(paged_attention)
