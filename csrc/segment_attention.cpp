// Causal attention over packed segments that may continue a shared prefix, forward and backward.
// megatron_rl/ops/segment_attention.py is the reference.
#include <atomic>
#include <memory>
#include <vector>

#include "attention.h"

namespace {

struct Segment {
  int64_t start, length, prefix;  // prefix: another segment's place, or -1.
};

struct Shape {
  int64_t kv_heads, queries, dim, window;
  float scale;
};

// One KV head of a root segment, followed by that of one segment that continues it. Each starts
// at a multiple of kLanes, as in the KV cache.
struct Context {
  int64_t dim, capacity;
  std::vector<float> by_token, by_dim, gradient;

  // The odd multiple keeps a column of `by_dim` from falling into a single cache set.
  Context(int64_t dim, int64_t tokens)
      : dim(dim), capacity(tokens | kLanes), by_token(capacity * dim), by_dim(capacity * dim),
        gradient(capacity * dim) {}

  Rows<float> tokens() { return {by_token.data(), dim}; }
  Rows<float> dims() { return {by_dim.data(), capacity}; }
  Rows<float> gradients() { return {gradient.data(), dim}; }

  template <typename T>
  void read(Rows<T> from, int64_t offset, int64_t length) {
    for (int64_t t = offset; t < offset + padded(length); ++t) {
      float* row = tokens().from(t).data;
      if (t < offset + length) {
        widen_scaled(row, from.from(t - offset).data, dim, 1);
      } else {
        std::fill(row, row + dim, 0);
      }
      for (int64_t d = 0; d < dim; ++d) by_dim[d * capacity + t] = row[d];
    }
  }

  template <typename T>
  void move_gradient(Rows<T> to, int64_t offset, int64_t length) {
    for (int64_t t = 0; t < length; ++t) {
      store_scaled(to.from(t).data, gradients().from(offset + t).data, dim, 1);
    }
    std::fill(gradients().from(offset).data, gradients().from(offset + padded(length)).data, 0);
  }
};

// Returns the weighted mean of the weights' gradients.
INLINE float softmax_backward(float* scores, float* d_weights, int64_t count, float log_total) {
  float mean = 0;
#pragma omp simd reduction(+ : mean)
  for (int64_t t = 0; t < count; ++t) {
    scores[t] = exp_nonpositive(scores[t] - log_total);
    mean += scores[t] * d_weights[t];
  }
  for (int64_t t = 0; t < count; ++t) d_weights[t] = scores[t] * (d_weights[t] - mean);
  return mean;
}

// Going forward, `out` is written and the gradients are null. Going backward, it is read as the
// output's gradient.
template <typename T>
struct Tensors {
  T *query, *key, *value, *out, *d_query, *d_key, *d_value, *sinks;
  float *d_sinks, *log_totals;
};

// A root segment, or else all that continue it, for one KV head. Each sums its own gradient of
// the root's keys and values, so that one long prompt and its group can occupy more cores.
template <typename T>
class Family {
 public:
  Family(const Tensors<T>& tensors, const Shape& shape, int64_t head, int64_t tokens)
      : t_(tensors), shape_(shape), head_(head), keys_(shape.dim, tokens), values_(shape.dim, tokens) {}

  void run_root(const Segment& root) { attend(root, 0); }

  void run_continuations(const Segment& root, const std::vector<Segment>& continuations) {
    read(root, 0);
    for (const Segment& segment : continuations) {
      attend(segment, root.length);
      finish(segment, padded(root.length));
    }
  }

  void finish_root(const Segment& root, const Family* continuations) {
    for (int64_t i = 0; continuations && i < root.length * shape_.dim; ++i) {
      keys_.gradient[i] += continuations->keys_.gradient[i];
      values_.gradient[i] += continuations->values_.gradient[i];
    }
    finish(root, 0);
  }

 private:
  Rows<T> kv_rows(T* tensor, const Segment& segment) const {
    return Rows<T>{tensor, shape_.kv_heads * shape_.dim}.from(segment.start, head_ * shape_.dim);
  }

  void read(const Segment& segment, int64_t offset) {
    keys_.read(kv_rows(t_.key, segment), offset, segment.length);
    values_.read(kv_rows(t_.value, segment), offset, segment.length);
  }

  void finish(const Segment& segment, int64_t offset) {
    if (!t_.d_query) return;
    keys_.move_gradient(kv_rows(t_.d_key, segment), offset, segment.length);
    values_.move_gradient(kv_rows(t_.d_value, segment), offset, segment.length);
  }

  void attend(const Segment& segment, int64_t shared) {
    const int64_t offset = padded(shared), queries = shape_.queries, dim = shape_.dim;
    const Sight sight{shared, shape_.window};
    read(segment, offset);
    for (int64_t first = 0; first < segment.length * queries; first += kBlockRows) {
      rows_ = std::min(kBlockRows, segment.length * queries - first);
      begin_ = sight.begin(first / queries + 1);
      width_ = offset + padded((first + rows_ - 1) / queries + 1) - begin_;
      scaled_.resize(rows_ * dim);
      for (int64_t r = 0; r < rows_; ++r) {
        const int64_t token = segment.start + (first + r) / queries;
        places_[r] = (token * shape_.kv_heads + head_) * queries + (first + r) % queries;
        widen_scaled(&scaled_[r * dim], t_.query + places_[r] * dim, dim, shape_.scale);
      }
      scores_.assign(rows_ * width_, 0);
      multiply_add({scores_.data(), width_}, {scaled_.data(), dim, 1}, keys_.dims().from(0, begin_),
                   rows_, width_, dim);
      for (int64_t r = 0; r < rows_; ++r) {
        sight.mask(&scores_[r * width_], (first + r) / queries + 1, begin_, width_);
      }
      sums_.assign(rows_ * dim, 0);
      t_.d_query ? backward() : forward();
    }
  }

  float sink(int64_t row) const {
    return sink_of(t_.sinks, places_[row] % (shape_.kv_heads * shape_.queries));
  }

  void forward() {
    const int64_t dim = shape_.dim;
    float totals[kBlockRows];
    for (int64_t r = 0; r < rows_; ++r) {
      const Normaliser normaliser = exponentiate(&scores_[r * width_], width_, sink(r));
      totals[r] = normaliser.total;
      t_.log_totals[places_[r]] = normaliser.top + std::log(normaliser.total);
    }
    multiply_add({sums_.data(), dim}, {scores_.data(), width_, 1}, values_.tokens().from(begin_),
                 rows_, dim, width_);
    for (int64_t r = 0; r < rows_; ++r) {
      store_scaled(t_.out + places_[r] * dim, &sums_[r * dim], dim, 1 / totals[r]);
    }
  }

  void backward() {
    const int64_t dim = shape_.dim;
    d_out_.resize(rows_ * dim);
    for (int64_t r = 0; r < rows_; ++r) {
      widen_scaled(&d_out_[r * dim], t_.out + places_[r] * dim, dim, 1);
    }
    d_scores_.assign(rows_ * width_, 0);
    float *weights = scores_.data(), *d_scores = d_scores_.data();
    multiply_add({d_scores, width_}, {d_out_.data(), dim, 1}, values_.dims().from(0, begin_),
                 rows_, width_, dim);
    vectorised([&](auto) {
      for (int64_t r = 0; r < rows_; ++r) {
        const float log_total = t_.log_totals[places_[r]];
        const float mean = softmax_backward(weights + r * width_, d_scores + r * width_, width_, log_total);
        if (t_.sinks) t_.d_sinks[places_[r]] = -std::exp(sink(r) - log_total) * mean;
      }
    });
    const Rows<float> d_out{d_out_.data(), dim}, scaled{scaled_.data(), dim};
    multiply_add(values_.gradients().from(begin_), {weights, 1, width_}, d_out, width_, dim, rows_);
    multiply_add(keys_.gradients().from(begin_), {d_scores, 1, width_}, scaled, width_, dim, rows_);
    multiply_add({sums_.data(), dim}, {d_scores, width_, 1}, keys_.tokens().from(begin_),
                 rows_, dim, width_);
    for (int64_t r = 0; r < rows_; ++r) {
      store_scaled(t_.d_query + places_[r] * dim, &sums_[r * dim], dim, shape_.scale);
    }
  }

  const Tensors<T> t_;
  const Shape shape_;
  const int64_t head_;
  Context keys_, values_;
  // The block of rows under way, the keys that it sees, and each row's place among all the heads.
  int64_t rows_, begin_, width_, places_[kBlockRows];
  std::vector<float> scaled_, scores_, sums_, d_out_, d_scores_;
};

}  // namespace

// query, out, d_query: [tokens, kv_heads * queries, dim]. The others: [tokens, kv_heads, dim].
// log_totals, d_sinks: [tokens, kv_heads * queries]. The caller sums d_sinks over the tokens.
// sinks: [kv_heads * queries], or null. table: [segment_count, 3].
EXPORT void segment_attention(void* query, void* key, void* value, void* out, void* d_query,
                              void* d_key, void* d_value, float* d_sinks, void* sinks,
                              float* log_totals, const int64_t* table, int64_t segment_count,
                              int64_t kv_heads, int64_t queries, int64_t dim, int64_t window,
                              double scale, int64_t is_bfloat16, int64_t threads) {
  const Shape shape{kv_heads, queries, dim, window, static_cast<float>(scale)};
  std::vector<Segment> segments(segment_count);
  std::memcpy(segments.data(), table, segment_count * sizeof(Segment));
  std::vector<std::vector<Segment>> continuations(segment_count);
  for (const Segment& segment : segments) {
    if (segment.prefix >= 0) continuations[segment.prefix].push_back(segment);
  }
  with_element_type(is_bfloat16, [&](auto t) {
    using T = std::remove_pointer_t<decltype(t)>;
    const Tensors<T> tensors{as(query, t),   as(key, t),   as(value, t),   as(out, t),
                             as(d_query, t), as(d_key, t), as(d_value, t), as(sinks, t),
                             d_sinks,        log_totals};
    std::vector<std::unique_ptr<Family<T>>> halves(2 * segment_count * kv_heads);
    std::vector<std::atomic<int>> finished(segment_count * kv_heads);
#pragma omp parallel for num_threads(threads) schedule(dynamic)
    for (size_t task = 0; task < halves.size(); ++task) {
      const int64_t item = task / 2, head = item % kv_heads;
      const Segment& root = segments[item / kv_heads];
      const std::vector<Segment>& later = continuations[item / kv_heads];
      if (root.prefix >= 0) continue;
      if (task % 2 == 0) {
        halves[task] = std::make_unique<Family<T>>(tensors, shape, head, padded(root.length));
        halves[task]->run_root(root);
      } else if (!later.empty()) {
        int64_t longest = 0;
        for (const Segment& segment : later) longest = std::max(longest, segment.length);
        halves[task] = std::make_unique<Family<T>>(tensors, shape, head, padded(root.length) + padded(longest));
        halves[task]->run_continuations(root, later);
      }
      if (++finished[item] < 2) continue;
      if (d_query) halves[2 * item]->finish_root(root, halves[2 * item + 1].get());
      halves[2 * item] = nullptr;
      halves[2 * item + 1] = nullptr;
    }
  });
}
