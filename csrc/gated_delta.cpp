// A gated delta layer, token by token: the convolution, the norms and the update of the state.
// megatron_rl/ops/delta_states.py has the formula, and ops/gated_delta.py the reference.
#include <vector>

#include "common.h"

namespace {

constexpr float kLengthEpsilon = 1e-6f;  // LENGTH_EPSILON in megatron_rl/ops/gated_delta.py
constexpr int64_t kUsualConvWidth = 4, kFloatsInLine = 16;

// Convolves `count` channels of one token. A tail's rows are `stride` apart, and a null `tail` is
// zeros. A constant `width` lets the compiler load the taps as whole vectors.
template <typename T, typename Width>
INLINE void convolve(float* out, const T* newest, const T* tail, const T* taps, int64_t count,
                     int64_t stride, Width width) {
  std::fill(out, out + count, 0);
  for (int64_t age = tail ? 0 : width - 1; age < width; ++age) {
    const T* row = age == width - 1 ? newest : tail + age * stride;
#pragma omp simd
    for (int64_t c = 0; c < count; ++c) out[c] += widen(row[c]) * widen(taps[c * width + age]);
  }
#pragma omp simd
  for (int64_t c = 0; c < count; ++c) out[c] *= sigmoid(out[c]);
}

// `to` may be `tail` itself.
template <typename T>
INLINE void shift_tail(T* to, const T* newest, const T* tail, int64_t count, int64_t stride,
                       int64_t rows) {
  for (int64_t age = 0; age < rows; ++age, to += stride) {
    if (age == rows - 1) {
      std::copy_n(newest, count, to);
    } else if (tail) {
      std::copy_n(tail + (age + 1) * stride, count, to);
    } else {
      std::fill_n(to, count, 0);
    }
  }
}

INLINE void set_length(float* vector, int64_t count, float length) {
  float squares = 0;
#pragma omp simd reduction(+ : squares)
  for (int64_t i = 0; i < count; ++i) squares += vector[i] * vector[i];
  const float scale = length / std::sqrt(squares + kLengthEpsilon);
  for (int64_t i = 0; i < count; ++i) vector[i] *= scale;
}

struct Head {
  const float *query, *key, *value;
  float kept, strength;
  int64_t key_dim, value_dim;
};

// The first pass brings the matrix into the cache, where the second finds it. The rows of `from`
// are `stride` apart, and `to` may be `from` itself.
INLINE void update(const Head head, const float* from, int64_t stride, float* to, float* written,
                   float* result) {
  const int64_t width = head.value_dim;
  std::fill(written, written + width, 0);
  for (int64_t i = 0; i < head.key_dim; ++i) {
    const float key = head.key[i], *row = from + i * stride;
#pragma omp simd
    for (int64_t j = 0; j < width; ++j) written[j] += key * row[j];
  }
  for (int64_t j = 0; j < width; ++j) {
    written[j] = head.strength * (head.value[j] - head.kept * written[j]);
    result[j] = 0;
  }
  for (int64_t i = 0; i < head.key_dim; ++i, to += width) {
    const float key = head.key[i], query = head.query[i], *row = from + i * stride;
    // Memory would be idle during this pass, so it fetches the next head's matrix.
    for (int64_t j = 0; j < width; j += kFloatsInLine) {
      __builtin_prefetch(row + head.key_dim * stride + j, 0, 2);
    }
#pragma omp simd
    for (int64_t j = 0; j < width; ++j) {
      const float entry = head.kept * row[j] + key * written[j];
      to[j] = entry;
      result[j] += query * entry;
    }
  }
}

}  // namespace

// mixed: [tokens, channels]. decay, strength: [tokens, value heads]. taps: [channels, conv_width].
// out: [tokens, value heads, value_dim]. Each key head has `group` value heads.
// bounds: [runs + 1], where each run's tokens start. A run has at least one.
// states: the addresses of the matrices [states, value heads, key_dim, value_dim] and of the tails
// [states, conv_width - 1, channels]. A negative source stands for zeros.
EXPORT void gated_delta(void* mixed, const float* decay, const float* strength, void* taps,
                        void* out, void* const* states, const int32_t* sources,
                        const int32_t* targets, const int32_t* bounds, int64_t runs,
                        int64_t key_heads, int64_t group, int64_t key_dim, int64_t value_dim,
                        int64_t conv_width, int64_t is_bfloat16, int64_t threads) {
  const int64_t count = 2 * key_dim + group * value_dim, channels = key_heads * count;
  const int64_t value_heads = key_heads * group, tail_size = (conv_width - 1) * channels;
  const auto matrix = [&](int64_t state, int64_t head) {
    return static_cast<float*>(states[0]) + (state * value_heads + head) * key_dim * value_dim;
  };
#pragma omp parallel num_threads(threads)
  {
    std::vector<float> scratch(count + 3 * value_dim);
    float *query = scratch.data(), *key = query + key_dim, *values = key + key_dim;
    float *written = query + count, *result = written + value_dim, *zeros = result + value_dim;
    const auto step = [&](int64_t row, int64_t key_head, int64_t source, int64_t target) {
      dispatch(is_bfloat16, [&](auto t) {
        const int64_t first = key_head * count;
        const auto* newest = as(mixed, t) + row * channels + first;
        const auto* own_taps = as(taps, t) + first * conv_width;
        const auto* tail = source < 0 ? nullptr : as(states[1], t) + source * tail_size + first;
        if (conv_width == kUsualConvWidth) {
          convolve(query, newest, tail, own_taps, count, channels,
                   std::integral_constant<int64_t, kUsualConvWidth>{});
        } else {
          convolve(query, newest, tail, own_taps, count, channels, conv_width);
        }
        shift_tail(as(states[1], t) + target * tail_size + first, newest, tail, count, channels,
                   conv_width - 1);
        set_length(query, key_dim, 1 / std::sqrt(static_cast<float>(key_dim)));
        set_length(key, key_dim, 1);
        for (int64_t member = 0; member < group; ++member) {
          const int64_t head = key_head * group + member, at = row * value_heads + head;
          const float *value = values + member * value_dim, kept = exp_nonpositive(decay[at]);
          update({query, key, value, kept, strength[at], key_dim, value_dim},
                 source < 0 ? zeros : matrix(source, head), source < 0 ? 0 : value_dim,
                 matrix(target, head), written, result);
          auto* place = as(out, t) + at * value_dim;
          for (int64_t j = 0; j < value_dim; ++j) store(place + j, result[j]);
        }
      });
    };
#pragma omp for schedule(dynamic, 4) nowait
    for (int64_t item = 0; item < runs * key_heads; ++item) {
      const int64_t run = item / key_heads;
      for (int64_t row = bounds[run]; row < bounds[run + 1]; ++row) {
        step(row, item % key_heads, row == bounds[run] ? sources[run] : targets[run], targets[run]);
      }
    }
  }
}
REPLAYABLE(gated_delta)
